//! Compares each CPU kernel with the candle back end, on every instruction set that this CPU has.

use candle_core::Tensor;

use super::{assert_close, completion_sequence, flat_values, random_tensor, random_tokens};
use crate::model::backend::candle::CandleBackend;
use crate::model::backend::cpu::CpuBackend;
use crate::model::backend::{Backend, DropoutMask, KvCache, Precision};
use crate::model::config::{Activation, AttentionConfig};
use crate::model::pack::{PackLimits, pack_sequences};

/// The sizes of a linear layer and of its batch.
#[derive(Clone, Copy)]
struct GemmShape {
    rows: usize,
    in_features: usize,
    out_features: usize,
}

/// These fall on either side of every tile size and block size.
const SHAPES: [GemmShape; 9] = [
    GemmShape { rows: 1, in_features: 1, out_features: 1 },
    GemmShape { rows: 1, in_features: 577, out_features: 99 },
    GemmShape { rows: 2, in_features: 15, out_features: 33 },
    GemmShape { rows: 3, in_features: 64, out_features: 16 },
    GemmShape { rows: 5, in_features: 17, out_features: 49 },
    GemmShape { rows: 7, in_features: 769, out_features: 31 },
    GemmShape { rows: 13, in_features: 33, out_features: 1601 },
    GemmShape { rows: 97, in_features: 1601, out_features: 47 },
    GemmShape { rows: 205, in_features: 130, out_features: 290 },
];

fn candle_on_cpu() -> CandleBackend {
    CandleBackend::new(candle_core::Device::Cpu)
}

fn assert_all_close(actual: &[Tensor], expected: &[Tensor], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert_close(&flat_values(actual), &flat_values(expected), tolerance);
    }
}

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
    }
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

/// Runs every operation that works row by row, and returns their results.
fn run_rowwise<B: Backend>(backend: &B, rows: usize, columns: usize) -> Vec<Tensor> {
    let matrix = |name, rows| {
        backend.to_matrix(&(random_tensor(name, &[rows, columns]) * 6.0).unwrap()).unwrap()
    };
    let x = matrix("x", rows);
    let y = matrix("y", rows);
    let dy = matrix("dy", rows);
    let weight = matrix("gain", 1);
    let tokens: Vec<u32> = (0..rows).map(|row| (row * 7 % columns) as u32).collect();
    let (log_probs, probabilities) = backend.log_probs(x.clone(), &tokens, 1.7).unwrap();
    let glu_results =
        [Activation::Silu, Activation::GeluTanh, Activation::Sigmoid].map(|activation| {
            let [d_gate, d_up] =
                backend.glu_backward(activation, x.clone(), y.clone(), dy.clone()).unwrap();
            [backend.glu(activation, &x, &y), Ok(d_gate), Ok(d_up)]
        });
    let capped = backend.softcap(x.clone(), 2.5).unwrap();
    let joined = backend.concat_columns(&[x.clone(), y.clone()]).unwrap();
    let parts = backend.split_columns(joined.clone(), &[1, 2 * columns - 1]).unwrap();
    let results = [
        backend.rms_norm(&x, &weight, 1e-5, Some(y.clone())),
        backend.rms_norm_backward(&x, &weight, 1e-5, &dy, Some(y.clone())),
        backend.rms_norm(&joined, &weight, 1e-5, None),
        backend.reshape(joined.clone(), columns),
        backend.softcap_backward(&capped, 2.5, dy.clone()),
        Ok(capped),
        Ok(joined),
        backend.add(x.clone(), &y),
        backend.scale(x.clone(), 0.3),
        backend.widen_bf16(&backend.to_bf16(&x).unwrap()),
        backend.log_probs_backward(
            probabilities,
            &tokens,
            &flat_values(&random_tensor("slopes", &[rows])),
        ),
        backend.add_bias(x.clone(), &weight),
        backend.dropout(&x, DropoutMask { rate: 0.4, seed: 3 }, Some(y.clone())),
        backend.select_rows(&x, &[rows - 1, 0, 0]),
        backend.add_rows(&x, &vec![0; rows], y.clone()),
    ];
    let results = (results.into_iter().chain(glu_results.into_iter().flatten()))
        .map(Result::unwrap)
        .chain(parts)
        .map(|result| backend.to_tensor(&result).unwrap());
    let log_probs = Tensor::new(log_probs, &candle_core::Device::Cpu).unwrap();
    results.chain([log_probs, backend.sum_rows(&x, Some(&y)).unwrap()]).collect()
}

#[test]
fn rowwise_kernels_match() {
    for GemmShape { rows, out_features: columns, .. } in SHAPES {
        let expected = run_rowwise(&candle_on_cpu(), rows, columns);
        for cpu in CpuBackend::all_supported() {
            assert_all_close(&run_rowwise(&cpu, rows, columns), &expected, 2e-5);
        }
    }
}

/// Returns `dq`, `dk`, `dv` and the output, for a batch whose sequences share prefixes.
fn run_attention<B: Backend>(
    backend: &B,
    config: &AttentionConfig,
    precision: Precision,
) -> Vec<Tensor> {
    let prefix = random_tokens(1, 19);
    let sequences = [
        completion_sequence(&prefix, &random_tokens(2, 300)),
        completion_sequence(&prefix, &random_tokens(3, 34)),
        completion_sequence(&prefix[..3], &[5, 6]),
        completion_sequence(&[1], &[2]),
    ];
    let limits = PackLimits { max_tokens: 1024, max_short_context: usize::MAX };
    let batch = pack_sequences(&sequences.each_ref(), limits).remove(0).batch;
    let matrix = |name, heads| {
        let tensor = random_tensor(name, &[batch.tokens.len(), heads * config.head_dim]);
        backend.to_matrix(&(tensor * 2.0).unwrap()).unwrap()
    };
    let mut kv_cache = backend.new_kv_cache(vec![Some(*config)], precision);
    kv_cache.prepare(&batch).unwrap();
    // A wide head is rotated only in part.
    let cos_sin = random_tensor("cos_sin", &[batch.tokens.len(), config.head_dim.min(18)]);
    let cos_sin = backend.to_matrix(&cos_sin).unwrap();
    let (q, k) = (matrix("q", config.num_heads), matrix("k", config.num_kv_heads));
    let (q, k) = backend.apply_rope(q, Some(k), &cos_sin, config.head_dim, 1.0).unwrap();
    let (q, _) = backend.apply_rope(q, None, &cos_sin, config.head_dim, -1.0).unwrap();
    let (k, v) = (k.unwrap(), matrix("v", config.num_kv_heads));
    kv_cache.store(&batch, 0, &k, &v).unwrap();
    let output = kv_cache.attend(&batch, 0, &q).unwrap();
    let grads =
        kv_cache.attend_backward(&batch, 0, [&q, &k, &v], &matrix("dy", config.num_heads)).unwrap();
    grads.iter().chain([&output]).map(|result| backend.to_tensor(result).unwrap()).collect()
}

#[test]
fn attention_matches() {
    for (num_heads, num_kv_heads, head_dim) in [(1, 1, 2), (7, 1, 18), (9, 3, 64), (2, 2, 34)] {
        for (softcap, sliding_window) in [
            (None, None),
            (Some(1.5), None),
            (None, Some(2)),
            (Some(1.5), Some(21)),
            (None, Some(130)),
        ] {
            let config = AttentionConfig {
                num_heads,
                num_kv_heads,
                head_dim,
                scale: 0.2,
                softcap,
                sliding_window,
            };
            for precision in [Precision::F32, Precision::Bf16] {
                let expected = run_attention(&candle_on_cpu(), &config, precision);
                for cpu in CpuBackend::all_supported() {
                    assert_all_close(&run_attention(&cpu, &config, precision), &expected, 1e-4);
                }
            }
        }
    }
}
