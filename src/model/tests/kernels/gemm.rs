//! Matrix products and embeddings, in every precision.

use super::*;

/// Runs every operation that uses a weight or the GEMM, and returns their results.
fn run_gemms<B: Backend>(backend: &B, shape: GemmShape, precision: Precision) -> Vec<Tensor> {
    let GemmShape { rows, in_features, out_features } = shape;
    let matrix = |name, columns| backend.to_matrix(&random_tensor(name, &[rows, columns])).unwrap();
    let weight = backend
        .pack_weight(&random_tensor("weight", &[out_features, in_features]), precision)
        .unwrap();
    let x = matrix("x", in_features);
    let dy = matrix("dy", out_features);
    let tensors = ["first", "second"].map(|name| random_tensor(name, &[out_features, in_features]));
    let weights: [B::Weight; 2] =
        backend.pack_weights(&tensors, precision).unwrap().try_into().ok().unwrap();
    let biases = backend.to_matrix(&random_tensor("biases", &[1, 2 * out_features])).unwrap();
    let results = [
        backend.linear(&x, &weight, None),
        backend.linear(&x, &weight, Some(dy.clone())),
        backend.linear_backward(&dy, &weight, None),
        backend.linear_backward(&dy, &weight, Some(x.clone())),
        backend.embed(&weight, &[out_features as u32 - 1, 0]),
        Ok(backend.linear_each(&x, &weights.each_ref(), Some(&biases)).unwrap().remove(1)),
    ];
    let results = results.map(|result| backend.to_tensor(&result.unwrap()).unwrap());
    results.into_iter().chain([backend.weight_grad(&dy, &x, 0.7).unwrap()]).collect()
}

#[test]
fn gemms_match() {
    // The tolerance for bf16 is wide because AVX-512 BF16 rounds the activations too.
    // In int8 and int4 both back ends have the same weights, and only the CPU rounds the activations.
    for (precision, tolerance) in [
        (Precision::F32, 1e-5),
        (Precision::Bf16, 5e-3),
        (Precision::Int8, 0.02),
        (Precision::Int4, 0.02),
    ] {
        for shape in SHAPES {
            let expected = run_gemms(&candle_on_cpu(), shape, precision);
            for cpu in CpuBackend::all_supported() {
                assert_all_close(&run_gemms(&cpu, shape, precision), &expected, tolerance);
            }
            assert_devices_give(&expected, precision, 1e-5, |device| {
                run_gemms(device, shape, precision)
            });
        }
    }
}

#[test]
fn both_back_ends_hold_the_same_quantized_weights() {
    fn rows<B: Backend>(backend: &B, weight: &Tensor, precision: Precision) -> Vec<f32> {
        let weight = backend.pack_weight(weight, precision).unwrap();
        let rows = backend.embed(&weight, &Vec::from_iter(0..70)).unwrap();
        flat_values(&backend.to_tensor(&rows).unwrap())
    }
    for precision in [Precision::Int8, Precision::Int4] {
        for in_features in [3, 128, 256, 700] {
            let weight = random_tensor("weight", &[70, in_features]);
            let expected = rows(&candle_on_cpu(), &weight, precision);
            assert_close(&rows(&CpuBackend::fastest(), &weight, precision), &expected, 1e-5);
        }
    }
}

#[test]
fn a_weight_of_several_slabs_matches() {
    let shape = GemmShape { rows: 2, in_features: 2700, out_features: 1590 };
    for (precision, tolerance) in
        [(Precision::F32, 1e-5), (Precision::Bf16, 5e-3), (Precision::Int4, 0.02)]
    {
        let expected = run_gemms(&candle_on_cpu(), shape, precision);
        for cpu in CpuBackend::all_supported() {
            assert_all_close(&run_gemms(&cpu, shape, precision), &expected, tolerance);
        }
        if precision == Precision::Bf16 {
            assert_devices_give(&expected, precision, 1e-5, |device| {
                run_gemms(device, shape, precision)
            });
        }
    }
}

#[test]
fn a_quantized_weight_of_several_slabs_matches_on_a_device() {
    let weight = random_tensor("weight", &[1590, 2700]);
    fn run<B: Backend>(backend: &B, weight: &Tensor) -> Vec<Tensor> {
        let weight = backend.pack_weight(weight, Precision::Int8).unwrap();
        let [x, dy] = [2700, 1590].map(|columns| activations(backend, "x", [2, columns], 1.0));
        let results = [
            backend.linear(&x, &weight, Some(dy.clone())),
            backend.linear_backward(&dy, &weight, None),
        ];
        results.map(|result| backend.to_tensor(&result.unwrap()).unwrap()).into()
    }
    let device = CandleBackend::new(device_ops(Precision::Int8).remove(0));
    assert_all_close(&run(&device, &weight), &run(&CpuBackend::fastest(), &weight), 0.02);
}

#[test]
fn a_row_of_a_gemm_is_the_same_bytes_in_any_batch() {
    let x = random_tensor("x", &[205, 1601]);
    for cpu in CpuBackend::all_supported() {
        for precision in [Precision::F32, Precision::Bf16, Precision::Int8, Precision::Int4] {
            let weight = cpu.pack_weight(&random_tensor("weight", &[83, 1601]), precision).unwrap();
            let multiply_first = |rows| {
                let x = cpu.to_matrix(&x.narrow(0, 0, rows).unwrap()).unwrap();
                flat_values(&cpu.to_tensor(&cpu.linear(&x, &weight, None).unwrap()).unwrap())
            };
            let whole_batch = multiply_first(205);
            for rows in [1, 2, 3, 6, 7, 9, 32, 97] {
                assert!(multiply_first(rows) == whole_batch[..rows * 83], "{rows} rows");
            }
        }
    }
}
