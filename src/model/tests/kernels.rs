//! Compares the kernels of every instruction set of this CPU, and those of a GPU, with each other and
//! with candle's own operations.

use candle_core::{DType, Tensor};

use super::family_configs::family_configs;
use super::{
    assert_close, completion_sequence, composed_ops, device_ops, flat_values, random_tensor,
    random_tokens,
};
use crate::model::backend::candle::CandleBackend;
use crate::model::backend::cpu::CpuBackend;
use crate::model::backend::recurrent::DeltaRuleInputs;
use crate::model::backend::{Backend, DropoutMask, KvCache, Precision};
use crate::model::batch::{KvSlots, RowToken, TokenBatch};
use crate::model::config::{Activation, AttentionConfig, DeltaNetConfig, ResidualConfig};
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
    CandleBackend::new(composed_ops())
}

/// bf16 has eight bits, and a result may have been rounded to it a few times.
const BF16_TOLERANCE: f32 = 0.02;

/// Asserts that `run` gives `expected` on each of `device_ops`. `tolerance` is for f32 activations.
fn assert_devices_give(
    expected: &[Tensor],
    precision: Precision,
    tolerance: f32,
    run: impl Fn(&CandleBackend) -> Vec<Tensor>,
) {
    for ops in device_ops(precision) {
        let tolerance = if ops.activation_dtype() == DType::BF16 {
            tolerance.max(BF16_TOLERANCE)
        } else {
            tolerance
        };
        assert_all_close(&run(&CandleBackend::new(ops)), expected, tolerance);
    }
}

/// Returns values that bf16 holds exactly, in the dtype in which the back end has its activations.
fn activations<B: Backend>(backend: &B, name: &str, shape: [usize; 2], spread: f64) -> B::Matrix {
    let values = backend.to_matrix(&(random_tensor(name, &shape) * spread).unwrap()).unwrap();
    backend.widen_bf16(&backend.to_bf16(&values).unwrap()).unwrap()
}

/// Returns a batch whose sequences share prefixes. Two of its segments have a single token.
fn forked_batch(longest: usize) -> TokenBatch {
    let prefix = random_tokens(1, 19);
    let sequences = [
        completion_sequence(&prefix, &random_tokens(2, longest)),
        completion_sequence(&prefix, &random_tokens(3, 34)),
        completion_sequence(&prefix[..3], &[5, 6]),
        completion_sequence(&[1], &[2]),
    ];
    let limits = PackLimits { max_tokens: 1024, max_short_context: usize::MAX };
    pack_sequences(&sequences.each_ref(), limits).remove(0).batch
}

/// Returns batches that prefill a prompt, fork it, decode, and then reuse a slot.
fn decoding_batches(prompt_len: usize) -> [TokenBatch; 4] {
    let mut slots = KvSlots::default();
    let mut batches: [TokenBatch; 4] = Default::default();
    let prompt = slots.open(None, false);
    batches[0].push(&mut slots, prompt, &random_tokens(1, prompt_len));
    let forks = [0; 2].map(|_| slots.open(Some(prompt), false));
    for (batch, lengths) in batches[1..].iter_mut().zip([[1, 17], [1, 1]]) {
        for (slot, length) in forks.into_iter().zip(lengths) {
            batch.push(&mut slots, slot, &random_tokens(2, length));
        }
    }
    slots.release(forks[1]);
    let reused = slots.open(None, false);
    batches[3].push(&mut slots, reused, &[7]);
    batches[3].push(&mut slots, forks[0], &[8, 9]);
    batches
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

/// Returns `dq`, `dk`, `dv` and the output, for a batch whose sequences share prefixes.
fn run_attention<B: Backend>(
    backend: &B,
    config: &AttentionConfig,
    precision: Precision,
) -> Vec<Tensor> {
    let batch = forked_batch(300);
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
                assert_devices_give(&expected, precision, 1e-4, |device| {
                    run_attention(device, &config, precision)
                });
            }
        }
    }
}

/// Returns the output for each of `decoding_batches`, whose prompt is longer than a GPU's tile.
fn run_decoding<B: Backend>(
    backend: &B,
    config: &AttentionConfig,
    precision: Precision,
) -> Vec<Tensor> {
    let mut kv_cache = backend.new_kv_cache(vec![Some(*config)], precision);
    let attend = |(step, batch): (usize, &TokenBatch)| {
        let matrix = |name, columns| {
            activations(backend, &format!("{name}{step}"), [batch.tokens.len(), columns], 2.0)
        };
        kv_cache.prepare(batch).unwrap();
        kv_cache
            .store(batch, 0, &matrix("k", config.kv_size()), &matrix("v", config.kv_size()))
            .unwrap();
        backend
            .to_tensor(&kv_cache.attend(batch, 0, &matrix("q", config.q_size())).unwrap())
            .unwrap()
    };
    decoding_batches(531).iter().enumerate().map(attend).collect()
}

#[test]
fn attention_from_the_cache_matches() {
    for (num_heads, num_kv_heads, head_dim, softcap, sliding_window) in
        [(4, 2, 64, None, None), (3, 1, 7, Some(1.5), Some(21)), (1, 1, 515, None, Some(300))]
    {
        let config = AttentionConfig {
            num_heads,
            num_kv_heads,
            head_dim,
            scale: 0.1,
            softcap,
            sliding_window,
        };
        for precision in [Precision::F32, Precision::Bf16] {
            let expected = run_decoding(&CpuBackend::fastest(), &config, precision);
            assert_devices_give(&expected, precision, 1e-4, |device| {
                run_decoding(device, &config, precision)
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

/// Returns the results of the convolution and of the delta rule for each of `batches`, and with
/// `wants_grads` their gradients.
fn run_delta_net<B: Backend>(
    backend: &B,
    config: DeltaNetConfig,
    batches: &[TokenBatch],
    wants_grads: bool,
) -> Vec<Tensor> {
    let mut cache = backend.new_recurrent_cache(config);
    let weight = activations(backend, "conv", [config.conv_kernel_size, config.conv_size()], 1.0);
    // Some heads forget almost everything at each token, and some almost nothing.
    let [a_log, dt_bias] = ["a_log", "dt_bias"]
        .map(|name| activations(backend, name, [1, config.num_value_heads], 3.0));
    let key_spread = (config.key_head_dim as f64).sqrt().recip();
    let mut results = vec![];
    for (step, batch) in batches.iter().enumerate() {
        let matrix = |name, columns, spread| {
            activations(backend, &format!("{name}{step}"), [batch.tokens.len(), columns], spread)
        };
        let x = matrix("x", config.conv_size(), 2.0);
        let qkv = [
            matrix("q", config.key_size(), 1.0),
            matrix("k", config.key_size(), key_spread),
            matrix("v", config.value_size(), 1.0),
        ];
        let [a, b] = ["a", "b"].map(|name| matrix(name, config.num_value_heads, 3.0));
        let inputs = DeltaRuleInputs { qkv: &qkv, a: &a, b: &b, a_log: &a_log, dt_bias: &dt_bias };
        cache.prepare(batch).unwrap();
        results.push(cache.convolve(batch, 0, &x, &weight).unwrap());
        results.push(cache.delta_rule(batch, 0, inputs).unwrap());
        if wants_grads {
            results.extend(
                cache
                    .convolve_backward(&x, &weight, matrix("dx", config.conv_size(), 1.0))
                    .unwrap(),
            );
            let grads = cache
                .delta_rule_backward(batch, inputs, &matrix("dy", config.value_size(), 1.0))
                .unwrap();
            results.extend(grads.qkv.into_iter().chain([grads.a, grads.b, grads.a_log]));
        }
    }
    results.iter().map(|result| backend.to_tensor(result).unwrap()).collect()
}

#[test]
fn gated_delta_net_matches() {
    for (num_key_heads, num_value_heads, key_head_dim, value_head_dim, conv_kernel_size) in
        [(2, 4, 7, 18, 4), (1, 1, 133, 3, 2), (1, 2, 2, 131, 5)]
    {
        let residual = ResidualConfig::pre_norm("");
        let config = DeltaNetConfig {
            residual,
            num_key_heads,
            num_value_heads,
            key_head_dim,
            value_head_dim,
            conv_kernel_size,
        };
        for (batches, wants_grads) in
            [(&[forked_batch(70)][..], true), (&decoding_batches(2), false)]
        {
            let expected = run_delta_net(&CpuBackend::fastest(), config, batches, wants_grads);
            for cpu in CpuBackend::all_supported() {
                assert_all_close(
                    &run_delta_net(&cpu, config, batches, wants_grads),
                    &expected,
                    1e-4,
                );
            }
            for precision in [Precision::F32, Precision::Bf16] {
                assert_devices_give(&expected, precision, 1e-4, |device| {
                    run_delta_net(device, config, batches, wants_grads)
                });
            }
        }
    }
}
