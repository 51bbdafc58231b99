//! Computes the frequencies of rotary position embeddings (RoPE), with Llama 3's scaling.

use std::f32::consts::TAU;

use anyhow::{Result, bail};
use candle_transformers::models::llama::Llama3RopeConfig;
use serde::Deserialize;
use serde_json::Value;

const DEFAULT_THETA: f32 = 10_000.0;

/// Returns the angle per position of each pair `i` in a head: `theta^(-2i / head_dim)` before
/// scaling.
///
/// `parameters` is the config's `rope_parameters` or `rope_scaling`, or null if it has neither.
/// A `rope_theta` in there takes precedence over `top_level_theta`.
pub fn inv_freq(
    parameters: &Value,
    top_level_theta: Option<f32>,
    head_dim: usize,
) -> Result<Vec<f32>> {
    let nested_theta = parameters["rope_theta"].as_f64().map(|theta| theta as f32);
    let theta = nested_theta.or(top_level_theta).unwrap_or(DEFAULT_THETA);
    let unscaled =
        (0..head_dim / 2).map(|pair| theta.powf((2 * pair) as f32 / head_dim as f32).recip());
    match parameters["rope_type"].as_str().or(parameters["type"].as_str()).unwrap_or("default") {
        "default" => Ok(unscaled.collect()),
        "llama3" => {
            let scaling = Llama3RopeConfig::deserialize(parameters)?;
            Ok(unscaled.map(|frequency| scale_for_llama3(frequency, &scaling)).collect())
        }
        other => bail!("rotary scaling of type `{other}` is not supported"),
    }
}

/// Divides a low frequency by `factor`, keeps a high one, and interpolates between the two.
/// Low and high are measured in full rotations over the context that the model was first trained
/// on.
fn scale_for_llama3(frequency: f32, scaling: &Llama3RopeConfig) -> f32 {
    let rotations = scaling.original_max_position_embeddings as f32 * frequency / TAU;
    let band = scaling.high_freq_factor - scaling.low_freq_factor;
    let unscaled_share = ((rotations - scaling.low_freq_factor) / band).clamp(0.0, 1.0);
    frequency * (unscaled_share + (1.0 - unscaled_share) / scaling.factor)
}
