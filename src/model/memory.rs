//! Whether work will fit in memory. Each estimate is a lower bound, so nothing that fits is refused.

use anyhow::{Result, ensure};

use super::config::ModelConfig;
use super::{Device, Precision};

const F32: u64 = 4;

fn parameters(config: &ModelConfig) -> u64 {
    config.tensor_shapes().iter().map(|(_, shape)| shape.iter().product::<usize>() as u64).sum()
}

pub fn for_weights(config: &ModelConfig, precision: Precision) -> u64 {
    parameters(config) * if precision == Precision::F32 { F32 } else { 2 }
}

/// The backward pass needs a transposed copy of nearly every weight.
pub fn for_adapter(config: &ModelConfig, precision: Precision) -> u64 {
    for_weights(config, precision) * 7 / 4
}

/// The weights, their packed and transposed copies, the gradient and two moments.
pub fn for_all_weights(config: &ModelConfig) -> u64 {
    parameters(config) * F32 * 23 / 4
}

/// What one layer's `Tape` holds.
fn for_tape(config: &ModelConfig, tokens: usize) -> u64 {
    let attention = (config.attention.num_heads + 2 * config.attention.num_kv_heads)
        * config.attention.head_dim;
    (2 * config.hidden_size + attention + 2 * config.intermediate_size) as u64 * tokens as u64 * F32
}

/// With each layer run again on the way back.
pub fn for_activations(config: &ModelConfig, tokens: usize) -> u64 {
    for_tape(config, tokens)
        + (config.num_layers.saturating_sub(1) * config.hidden_size) as u64 * tokens as u64 * F32
}

/// Whether keeping every layer's tape would take over half of what is `free`.
pub fn needs_checkpointing(
    config: &ModelConfig,
    tokens: usize,
    free: impl FnOnce() -> Option<u64>,
) -> bool {
    const NEGLIGIBLE: u64 = 64 << 20;
    const TAKEN_TO_BE_FREE: u64 = 8 << 30;
    let tapes = config.num_layers as u64 * for_tape(config, tokens);
    tapes > NEGLIGIBLE && tapes > free().unwrap_or(TAKEN_TO_BE_FREE) / 2
}

pub fn smaller_model(precision: Precision) -> &'static str {
    match precision {
        Precision::F32 => "load the model with `precision: bf16`, or use a smaller one",
        _ => "use a smaller model",
    }
}

pub fn require(device: Device, bytes: u64, purpose: &str, advice: &str) -> Result<()> {
    let free = device.free_bytes().unwrap_or(u64::MAX);
    let [needed, left] = [bytes, free].map(|bytes| bytes as f64 / 1e9);
    ensure!(
        bytes <= free,
        "this needs at least {needed:.2} GB of memory {purpose}, and {left:.2} GB is free; {advice}"
    );
    Ok(())
}

/// The least of what the machine has free, and of what a container's or a job's limit and `ulimit -v` leave.
pub(super) fn available() -> Option<u64> {
    let number = |path: &str, label: &str| -> Option<u64> {
        let text = std::fs::read_to_string(path).ok()?;
        text.lines()
            .find_map(|line| line.strip_prefix(label))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    let machine =
        (number("/proc/meminfo", "MemAvailable:")? + number("/proc/meminfo", "SwapFree:")?) * 1024;
    let mapped = number("/proc/self/status", "VmSize:").unwrap_or(0) * 1024;
    let address_space =
        number("/proc/self/limits", "Max address space").map(|limit| limit.saturating_sub(mapped));

    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
    let limits = std::path::Path::new(own).ancestors().filter_map(|group| {
        let file = |name: &str| format!("/sys/fs/cgroup{}/{name}", group.display());
        Some(
            number(&file("memory.max"), "")?.saturating_sub(number(&file("memory.stat"), "anon ")?),
        )
    });
    limits.chain(address_space).chain([machine]).min()
}
