//! Estimates the memory that a model needs, and refuses work that cannot fit.
//!
//! Each estimate is a lower bound, so nothing that fits is refused.

use anyhow::{Result, ensure};

use super::config::{LM_HEAD, MixerConfig, ModelConfig};
use super::network::Network;
use super::pack::PackLimits;
use super::{Device, Precision};

const F32_BYTES: u64 = 4;

/// Returns the bytes of the weights alone, which is also all that a LoRA adapter's base needs.
/// The table of per-layer embeddings is left out, as it stays on disk.
pub fn weight_bytes(config: &ModelConfig, precision: Precision) -> u64 {
    let embedding = config.embedding_name();
    let on_disk = config.per_layer_tensors().map(|tensors| tensors.table);
    let loaded =
        config.tensor_shapes().into_iter().filter(|(name, _)| on_disk.as_ref() != Some(name));
    let bits = loaded.map(|(name, shape)| {
        let is_embedding = name == embedding || name == LM_HEAD;
        let precision = if is_embedding { precision.of_embeddings() } else { precision };
        shape.iter().product::<usize>() as f64 * precision.bits_per_weight()
    });
    (bits.sum::<f64>() / 8.0) as u64
}

/// Returns the bytes for training every weight: the weights, their packed copies, the gradients, and
/// AdamW's two moments.
pub fn full_training_bytes(config: &ModelConfig) -> u64 {
    let sizes =
        config.tensor_shapes().into_iter().map(|(_, shape)| shape.iter().product::<usize>());
    5 * F32_BYTES * sizes.sum::<usize>() as u64
}

/// Returns the bytes of one token's keys and values in all layers.
pub fn kv_bytes_per_token(config: &ModelConfig, precision: Precision) -> usize {
    let kv_sizes =
        config.layers.iter().filter_map(|layer| Some(layer.cached_attention()?.kv_size()));
    2 * precision.activation_bytes() * kv_sizes.sum::<usize>()
}

/// Returns the bytes that each layer saves of one token for its backward pass.
fn layer_activation_bytes(config: &ModelConfig, precision: Precision) -> impl Iterator<Item = u64> {
    config.layers.iter().map(move |layer| {
        let (exact, rounded) = match &layer.mixer {
            MixerConfig::Attention(block) => (block.heads.q_size(), 2 * block.heads.kv_size()),
            MixerConfig::DeltaNet(block) => (0, block.conv_size() + 2 * block.value_size()),
        };
        let exact = exact + config.hidden_size;
        let rounded = rounded + config.hidden_size + 2 * layer.mlp.intermediate_size;
        exact as u64 * F32_BYTES + (rounded * precision.activation_bytes()) as u64
    })
}

/// Returns the bytes of a training pass's activations with gradient checkpointing: all of one
/// layer's, and the input of every other layer.
pub fn activation_bytes(config: &ModelConfig, precision: Precision, tokens: usize) -> u64 {
    let inputs = ((config.layers.len() - 1) * config.hidden_size) as u64 * F32_BYTES;
    let largest_layer = layer_activation_bytes(config, precision).max().unwrap_or(0);
    (largest_layer + inputs) * tokens as u64
}

/// Returns the limits of one training pass. A large model gets fewer tokens, to bound its activations.
pub fn training_pack_limits(config: &ModelConfig, network: &dyn Network) -> PackLimits {
    /// With fewer tokens, reading and transposing the weights would take a large share of the time.
    const MIN_TOKENS: u64 = 256;
    let bytes_per_token: u64 = layer_activation_bytes(config, network.precision()).sum();
    let fitting = (network.limits().max_activation_bytes / bytes_per_token).max(MIN_TOKENS);
    let limits = network.pack_limits();
    PackLimits { max_tokens: fitting.min(limits.max_tokens as u64) as usize, ..limits }
}

/// Returns whether to use gradient checkpointing. That is when all layers' activations would take
/// over half of the free memory, or when one long row makes them far larger than the model.
pub fn needs_checkpointing(config: &ModelConfig, network: &dyn Network, tokens: usize) -> bool {
    const NEGLIGIBLE_BYTES: u64 = 64 << 20;
    const DEFAULT_FREE_BYTES: u64 = 8 << 30;
    let bytes = layer_activation_bytes(config, network.precision()).sum::<u64>() * tokens as u64;
    let is_huge = || {
        bytes > network.limits().max_activation_bytes
            && bytes > 4 * weight_bytes(config, Precision::Bf16)
    };
    bytes > NEGLIGIBLE_BYTES
        && (is_huge() || bytes > network.free_bytes().unwrap_or(DEFAULT_FREE_BYTES) / 2)
}

/// Returns what to tell a user whose model does not fit at this precision.
pub fn smaller_model_advice(precision: Precision) -> &'static str {
    match precision {
        Precision::F32 => "load the model with `precision: bf16`, or use a smaller one",
        Precision::Bf16 => "load the model with `precision: int8` or `int4`, or use a smaller one",
        Precision::Int8 => "load the model with `precision: int4`, or use a smaller one",
        Precision::Int4 => "use a smaller model",
    }
}

/// Fails if `device` is known to have less than `bytes` free.
///
/// `purpose`, such as "to load this model", and `advice` are parts of the error message.
pub fn ensure_free(device: Device, bytes: u64, purpose: &str, advice: &str) -> Result<()> {
    let free_bytes = device.free_bytes().unwrap_or(u64::MAX);
    let needed_gb = bytes as f64 / 1e9;
    let free_gb = free_bytes as f64 / 1e9;
    ensure!(
        bytes <= free_bytes,
        "this needs at least {needed_gb:.2} GB of memory {purpose}, and {free_gb:.2} GB is free; {advice}"
    );
    Ok(())
}
