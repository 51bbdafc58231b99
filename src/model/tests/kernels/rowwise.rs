//! The kernels that work on each row by itself.

use super::*;

/// Runs every operation that works row by row, and returns their results.
fn run_rowwise<B: Backend>(backend: &B, rows: usize, columns: usize) -> Vec<Tensor> {
    let matrix = |name, rows| activations(backend, name, [rows, columns], 6.0);
    let x = matrix("x", rows);
    let y = matrix("y", rows);
    let dy = matrix("dy", rows);
    let weight = matrix("gain", 1);
    let tokens: Vec<u32> = (0..rows).map(|row| (row * 7 % columns) as u32).collect();
    let (log_probs, probabilities) = backend.log_probs(x.clone(), &tokens, 1.7).unwrap();
    let all_probabilities = backend.probabilities(&probabilities).unwrap();
    let picks = [0, columns as u32 - 1].map(|token| RowToken { row: rows - 1, token });
    let log_probs = [log_probs, backend.gather_log_probs(&x, &picks).unwrap()].concat();
    let glu_results =
        [Activation::Silu, Activation::GeluTanh, Activation::Sigmoid].map(|activation| {
            let [d_gate, d_up] =
                backend.glu_backward(activation, x.clone(), y.clone(), dy.clone()).unwrap();
            [backend.glu(activation, &x, &y), Ok(d_gate), Ok(d_up)]
        });
    // Only logits are capped, and they are always f32.
    let logits = backend.to_matrix(&backend.to_tensor(&x).unwrap()).unwrap();
    let capped = backend.softcap(logits, 2.5).unwrap();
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
    results.chain([log_probs, all_probabilities, backend.sum_rows(&x, Some(&y)).unwrap()]).collect()
}

#[test]
fn rowwise_kernels_match() {
    // The last is wider than one block of a GPU's threads.
    for (rows, columns) in
        SHAPES.map(|shape| (shape.rows, shape.out_features)).into_iter().chain([(2, 4500)])
    {
        let expected = run_rowwise(&candle_on_cpu(), rows, columns);
        for cpu in CpuBackend::all_supported() {
            assert_all_close(&run_rowwise(&cpu, rows, columns), &expected, 2e-5);
        }
        for precision in [Precision::F32, Precision::Bf16] {
            assert_devices_give(&expected, precision, 2e-5, |device| {
                run_rowwise(device, rows, columns)
            });
        }
    }
}

#[test]
fn rope_tables_match() {
    fn table<B: Backend>(backend: &B, rope: &crate::model::config::Rope) -> Vec<Tensor> {
        let (mut batch, mut slots) = (TokenBatch::default(), KvSlots::default());
        for is_long_context in [false, true] {
            let slot = slots.open(None, is_long_context);
            batch.push(&mut slots, slot, &random_tokens(1, 40));
        }
        vec![backend.to_tensor(&backend.rope_table(rope, &batch).unwrap()).unwrap()]
    }
    for (_, config) in family_configs() {
        for rope in crate::model::families::describe(&config).unwrap().ropes() {
            assert_devices_give(
                &table(&CpuBackend::fastest(), rope),
                Precision::F32,
                1e-6,
                |device| table(device, rope),
            );
        }
    }
}
