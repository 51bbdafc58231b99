//! Estimates the memory that a model needs, and refuses work that cannot fit.
//!
//! Each estimate is a lower bound, so nothing that fits is refused.

use anyhow::{Result, ensure};

use super::config::ModelConfig;
use super::{Device, Precision};

const F32_BYTES: u64 = 4;
const BF16_BYTES: u64 = 2;

fn count_parameters(config: &ModelConfig) -> u64 {
    config.tensor_shapes().iter().map(|(_, shape)| shape.iter().product::<usize>() as u64).sum()
}

/// Returns the bytes of the weights alone, which is what inference needs.
pub fn weight_bytes(config: &ModelConfig, precision: Precision) -> u64 {
    count_parameters(config) * if precision == Precision::F32 { F32_BYTES } else { BF16_BYTES }
}

/// Returns the bytes for training a LoRA adapter: the weights, and the transposed copy of nearly
/// every weight that the backward pass needs.
pub fn lora_training_bytes(config: &ModelConfig, precision: Precision) -> u64 {
    weight_bytes(config, precision) * 7 / 4
}

/// Returns the bytes for training every weight: the weights, their packed and transposed copies, the
/// gradients, and AdamW's two moments.
pub fn full_training_bytes(config: &ModelConfig) -> u64 {
    count_parameters(config) * F32_BYTES * 23 / 4
}

/// Returns the bytes of the activations that each layer saves for its backward pass.
fn layer_activation_bytes(config: &ModelConfig, tokens: usize) -> impl Iterator<Item = u64> {
    config.layers.iter().map(move |layer| {
        let heads = &layer.attention.heads;
        let qkv_size = heads.q_size() + 2 * heads.kv_size();
        let floats_per_token = 2 * config.hidden_size + qkv_size + 2 * layer.mlp.intermediate_size;
        floats_per_token as u64 * tokens as u64 * F32_BYTES
    })
}

/// Returns the bytes of a training pass's activations with gradient checkpointing: all of one
/// layer's, and the input of every other layer.
pub fn activation_bytes(config: &ModelConfig, tokens: usize) -> u64 {
    let inputs_per_token = (config.layers.len() - 1) * config.hidden_size;
    let largest_layer = layer_activation_bytes(config, tokens).max().unwrap_or(0);
    largest_layer + inputs_per_token as u64 * tokens as u64 * F32_BYTES
}

/// Returns whether to use gradient checkpointing, which is when all layers' activations would take
/// over half of the free memory. `free_bytes` is not called if the activations are small.
pub fn needs_checkpointing(
    config: &ModelConfig,
    tokens: usize,
    free_bytes: impl FnOnce() -> Option<u64>,
) -> bool {
    const NEGLIGIBLE_BYTES: u64 = 64 << 20;
    const DEFAULT_FREE_BYTES: u64 = 8 << 30;
    let bytes: u64 = layer_activation_bytes(config, tokens).sum();
    bytes > NEGLIGIBLE_BYTES && bytes > free_bytes().unwrap_or(DEFAULT_FREE_BYTES) / 2
}

/// Returns what to tell a user whose model does not fit at this precision.
pub fn smaller_model_advice(precision: Precision) -> &'static str {
    match precision {
        Precision::F32 => "load the model with `precision: bf16`, or use a smaller one",
        _ => "use a smaller model",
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
