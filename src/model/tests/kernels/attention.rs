//! Attention, in training and from the KV cache.

use super::*;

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
