//! Each operation of the fused back end against the portable one, on every instruction set here.

use super::*;
use crate::model::backend::{Backend, DropoutMask, KvCache};
use crate::model::config::AttentionConfig;
use crate::model::pack::pack_sequences;

/// Rows, inputs and outputs: either side of every tile and block size.
const SHAPES: [(usize, usize, usize); 9] = [
    (1, 1, 1),
    (1, 577, 99),
    (2, 15, 33),
    (3, 64, 16),
    (5, 17, 49),
    (7, 769, 31),
    (13, 33, 1601),
    (97, 1601, 47),
    (205, 130, 290),
];

fn portable() -> CandleBackend {
    CandleBackend::new(candle_core::Device::Cpu)
}

fn compare(found: Vec<Tensor>, expected: &[Tensor], tolerance: f32) {
    assert_eq!(found.len(), expected.len());
    found
        .iter()
        .zip(expected)
        .for_each(|(found, expected)| assert_close(&values(found), &values(expected), tolerance));
}

fn products<B: Backend>(
    backend: &B,
    (rows, inputs, outputs): (usize, usize, usize),
    precision: Precision,
) -> Vec<Tensor> {
    let matrix = |name, columns| backend.to_matrix(&random(name, &[rows, columns])).unwrap();
    let weight = backend.pack_weight(&random("weight", &[outputs, inputs]), precision).unwrap();
    let (x, dy) = (matrix("x", inputs), matrix("dy", outputs));
    let results = [
        backend.linear(&x, &weight, None),
        backend.linear(&x, &weight, Some(dy.clone())),
        backend.linear_backward(&dy, &weight, None),
        backend.linear_backward(&dy, &weight, Some(x.clone())),
        backend.embed(&weight, &[outputs as u32 - 1, 0]),
    ];
    let results = results.map(|result| backend.to_tensor(&result.unwrap()).unwrap());
    results.into_iter().chain([backend.weight_grad(&dy, &x).unwrap()]).collect()
}

#[test]
fn products_match() {
    // AVX-512 rounds the activations to bf16 too.
    for (precision, tolerance) in [(Precision::F32, 1e-5), (Precision::Bf16, 5e-3)] {
        for shape in SHAPES {
            let expected = products(&portable(), shape, precision);
            CpuBackend::every()
                .iter()
                .for_each(|cpu| compare(products(cpu, shape, precision), &expected, tolerance));
        }
    }
}

#[test]
fn a_row_of_a_product_is_the_same_bytes_in_any_batch() {
    let x = random("x", &[205, 1601]);
    for (cpu, precision) in CpuBackend::every()
        .into_iter()
        .flat_map(|cpu| [(cpu, Precision::F32), (cpu, Precision::Bf16)])
    {
        let weight = cpu.pack_weight(&random("weight", &[83, 1601]), precision).unwrap();
        let first = |rows| {
            let x = cpu.to_matrix(&x.narrow(0, 0, rows).unwrap()).unwrap();
            values(&cpu.to_tensor(&cpu.linear(&x, &weight, None).unwrap()).unwrap())
        };
        let all = first(205);
        [1, 2, 3, 6, 7, 9, 32, 97]
            .into_iter()
            .for_each(|rows| assert!(first(rows) == all[..rows * 83], "{rows} rows"));
    }
}

fn row_operations<B: Backend>(backend: &B, rows: usize, columns: usize) -> Vec<Tensor> {
    let matrix =
        |name, rows| backend.to_matrix(&(random(name, &[rows, columns]) * 6.0).unwrap()).unwrap();
    let (x, y, dy, gain) =
        (matrix("x", rows), matrix("y", rows), matrix("dy", rows), matrix("gain", 1));
    let tokens = Vec::from_iter((0..rows).map(|row| (row * 7 % columns) as u32));
    let (log_probs, probabilities) = backend.log_probs(x.clone(), &tokens, 1.7).unwrap();
    let [d_gate, d_up] = backend.swiglu_backward(x.clone(), y.clone(), &dy).unwrap();
    let results = [
        backend.rms_norm(&x, &gain, 1e-5),
        backend.rms_norm_backward(&x, &gain, 1e-5, &dy, y.clone()),
        backend.swiglu(&x, &y),
        Ok(d_gate),
        Ok(d_up),
        backend.log_probs_backward(probabilities, &tokens, &values(&random("slopes", &[rows]))),
        backend.add_bias(x.clone(), &gain),
        backend.dropout(&x, DropoutMask { rate: 0.4, seed: 3 }, Some(y.clone())),
        backend.select_rows(&x, &[rows - 1, 0, 0]),
        backend.add_rows(&x, &vec![0; rows], y.clone()),
    ];
    let results = results.map(|result| backend.to_tensor(&result.unwrap()).unwrap());
    results
        .into_iter()
        .chain([Tensor::new(log_probs, &candle_core::Device::Cpu).unwrap()])
        .collect()
}

#[test]
fn row_operations_match() {
    for (rows, _, columns) in SHAPES {
        let expected = row_operations(&portable(), rows, columns);
        CpuBackend::every()
            .iter()
            .for_each(|cpu| compare(row_operations(cpu, rows, columns), &expected, 2e-5));
    }
}

fn attend<B: Backend>(backend: &B, heads: &AttentionConfig) -> Vec<Tensor> {
    let (stem, long) = (tokens(1, 19), tokens(2, 300));
    let rows = [
        sequence(&stem, &long),
        sequence(&stem, &tokens(3, 34)),
        sequence(&stem[..3], &[5, 6]),
        sequence(&[1], &[2]),
    ];
    let batch = pack_sequences(&rows.each_ref(), 1024).remove(0).batch;
    let matrix = |name, count| {
        backend
            .to_matrix(
                &(random(name, &[batch.tokens.len(), count * heads.head_dim]) * 2.0).unwrap(),
            )
            .unwrap()
    };
    let mut attention = backend.new_kv_cache(heads, 1);
    attention.prepare(&batch).unwrap();
    let q = attention.apply_rope(matrix("q", heads.num_heads), 1.0).unwrap();
    let qkv = [
        q,
        attention.apply_rope(matrix("k", heads.num_kv_heads), -1.0).unwrap(),
        matrix("v", heads.num_kv_heads),
    ];
    let attended = attention.attend(&batch, 0, &qkv).unwrap();
    let gradients =
        attention.attend_backward(&batch, &qkv, &matrix("dy", heads.num_heads)).unwrap();
    gradients.iter().chain([&attended]).map(|result| backend.to_tensor(result).unwrap()).collect()
}

#[test]
fn attention_matches() {
    for (queries, keys, width) in [(1, 1, 2), (7, 1, 18), (9, 3, 64), (2, 2, 34)] {
        let heads = AttentionConfig {
            num_heads: queries,
            num_kv_heads: keys,
            head_dim: width,
            inv_freq: (0..width / 2).map(|pair| 0.7f32.powi(pair as i32)).collect(),
        };
        let expected = attend(&portable(), &heads);
        CpuBackend::every().iter().for_each(|cpu| compare(attend(cpu, &heads), &expected, 1e-4));
    }
}
