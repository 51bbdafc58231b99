//! Gated DeltaNet's convolution and delta rule.

use super::*;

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
