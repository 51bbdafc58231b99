//! A small network from a frozen model's hidden state to one number. It is the reward model's head,
//! and PPO's critic.
//!
//! ```text
//! hidden_states [rows, hidden_size] → LayerNorm → Linear → (ReLU → Linear)* → predictions [rows]
//! ```
//!
//! In training, dropout comes before each linear layer. The head runs on the CPU, and gets its
//! gradients from candle's automatic differentiation.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, Var};
use rand::Rng;

use crate::model::network::LoraDropout;
use crate::model::safetensors::Tensors;
use crate::random::Seed;

const NORM_WEIGHT: &str = "head.norm.weight";
const NORM_BIAS: &str = "head.norm.bias";

fn weight_name(layer: usize) -> String {
    format!("head.{layer}.weight")
}

fn bias_name(layer: usize) -> String {
    format!("head.{layer}.bias")
}

/// An MLP with one output. It has a weight and a bias for its norm and for each linear layer.
#[derive(Clone)]
pub struct ScalarHead {
    pub weights: Tensors,
}

/// The result of a [`ScalarHead`]'s forward and backward pass.
pub struct HeadBackwardOutput {
    pub predictions: Vec<f32>,
    /// The gradient of each of the head's weights, by name.
    pub grads: Tensors,
}

impl ScalarHead {
    /// Initialises a head. Its last layer starts at zero, and so does every prediction.
    pub fn new(in_features: usize, hidden_sizes: &[usize], seed: Seed) -> Result<Self> {
        let zeros = |size: usize| Tensor::zeros(size, DType::F32, &Device::Cpu);
        let mut weights = Tensors::from([
            (NORM_WEIGHT.to_owned(), zeros(in_features)?.ones_like()?),
            (NORM_BIAS.to_owned(), zeros(in_features)?),
        ]);
        let sizes = [&[in_features], hidden_sizes, &[1]].concat();
        for (layer, &[fan_in, fan_out]) in sizes.array_windows().enumerate() {
            let is_last = layer == hidden_sizes.len();
            let bound = if is_last { 0.0 } else { (fan_in as f32).sqrt().recip() };
            let mut rng = seed.at(layer).rng();
            let values = (0..fan_in * fan_out).map(|_| bound * rng.random_range(-1.0..1.0f32));
            let weight = Tensor::from_iter(values, &Device::Cpu)?.reshape((fan_out, fan_in))?;
            weights.insert(weight_name(layer), weight);
            weights.insert(bias_name(layer), zeros(fan_out)?);
        }
        Ok(Self { weights })
    }

    /// Returns a prediction for each row of `hidden_states`, which holds its rows end to end.
    pub fn predict(&self, hidden_states: &[f32]) -> Result<Vec<f32>> {
        Ok(forward(&self.weights, hidden_states, None)?.to_vec1()?)
    }

    /// Predicts, and backpropagates a loss. `prediction_grad(row, prediction)` must return the loss's
    /// derivative with respect to that prediction.
    pub fn forward_backward(
        &self,
        hidden_states: &[f32],
        dropout: Option<LoraDropout>,
        prediction_grad: impl Fn(usize, f32) -> f32,
    ) -> Result<HeadBackwardOutput> {
        let mut variables = Tensors::new();
        for (name, weight) in &self.weights {
            variables.insert(name.clone(), Var::from_tensor(weight)?.into_inner());
        }
        let output = forward(&variables, hidden_states, dropout)?;
        let predictions: Vec<f32> = output.to_vec1()?;

        let output_grads = predictions
            .iter()
            .enumerate()
            .map(|(row, &prediction)| prediction_grad(row, prediction));
        let output_grads = Tensor::from_iter(output_grads, &Device::Cpu)?;
        // `output_grads` is a constant here, so this sum has the same gradient as the loss.
        let mut grad_store = (output * output_grads)?.sum_all()?.backward()?;
        let grads = variables
            .into_iter()
            .filter_map(|(name, variable)| Some((name, grad_store.remove(&variable)?.detach())))
            .collect();
        Ok(HeadBackwardOutput { predictions, grads })
    }
}

fn forward(
    weights: &Tensors,
    hidden_states: &[f32],
    dropout: Option<LoraDropout>,
) -> Result<Tensor> {
    let get = |name: &str| weights.get(name).with_context(|| format!("the head has no `{name}`"));
    let norm_weight = get(NORM_WEIGHT)?;
    let hidden_size = norm_weight.dim(0)?;
    let rows = hidden_states.len() / hidden_size;
    let mut x = Tensor::from_slice(hidden_states, (rows, hidden_size), &Device::Cpu)?;
    // candle's fused norm passes no gradient, so its weight and bias are applied apart from it.
    x = candle_nn::ops::layer_norm(
        &x,
        &norm_weight.ones_like()?,
        &norm_weight.zeros_like()?,
        1e-5,
    )?;
    x = x.broadcast_mul(norm_weight)?.broadcast_add(get(NORM_BIAS)?)?;
    // Each layer has two tensors, and so does the norm.
    let num_layers = (weights.len() / 2).saturating_sub(1);
    for layer in 0..num_layers {
        if layer > 0 {
            x = x.relu()?;
        }
        if let Some(LoraDropout { rate, seed }) = dropout {
            let mut rng = seed.at(layer).rng();
            let mask =
                (0..x.elem_count()).map(|_| f32::from(rng.random::<f32>() >= rate) / (1.0 - rate));
            x = (&x * Tensor::from_iter(mask, &Device::Cpu)?.reshape(x.shape())?)?;
        }
        x = x.matmul(&get(&weight_name(layer))?.t()?)?.broadcast_add(get(&bias_name(layer))?)?;
    }
    Ok(x.squeeze(1)?)
}
