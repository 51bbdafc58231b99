//! A small network from a frozen model's state to one number: LayerNorm, and a narrowing MLP.
//! It is the reward model's head and PPO's critic.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, Var};
use rand::Rng;

use crate::model::network::Dropout;
use crate::model::safetensors::Tensors;
use crate::random::Seed;

const GAIN: &str = "head.norm.weight";
const SHIFT: &str = "head.norm.bias";

#[derive(Clone)]
pub struct ScalarHead {
    pub weights: Tensors,
}

fn layer_names(layer: usize) -> [String; 2] {
    ["weight", "bias"].map(|part| format!("head.{layer}.{part}"))
}

impl ScalarHead {
    /// The last layer starts at zero, and so does every prediction.
    pub fn new(inputs: usize, hidden: &[usize], seed: Seed) -> Result<Self> {
        let zeros = |size: usize| Tensor::zeros(size, DType::F32, &Device::Cpu);
        let mut weights = Tensors::from([
            (GAIN.to_owned(), zeros(inputs)?.ones_like()?),
            (SHIFT.to_owned(), zeros(inputs)?),
        ]);
        let widths = [&[inputs], hidden, &[1]].concat();
        for (layer, &[inputs, outputs]) in widths.array_windows().enumerate() {
            let bound = if layer < hidden.len() { (inputs as f32).sqrt().recip() } else { 0.0 };
            let mut rng = seed.at(layer).rng();
            let weight = Tensor::from_iter(
                (0..inputs * outputs).map(|_| bound * rng.random_range(-1.0..1.0f32)),
                &Device::Cpu,
            )?;
            weights.extend(
                layer_names(layer)
                    .into_iter()
                    .zip([weight.reshape((outputs, inputs))?, zeros(outputs)?]),
            );
        }
        Ok(Self { weights })
    }

    /// `states` holds one state after another.
    pub fn predict(&self, states: &[f32]) -> Result<Vec<f32>> {
        Ok(forward(&self.weights, states, None)?.to_vec1()?)
    }

    /// The predictions, and the gradient of a loss whose derivative by prediction `n` is `slope(n, it)`.
    pub fn gradients(
        &self,
        states: &[f32],
        dropout: Option<Dropout>,
        slope: impl Fn(usize, f32) -> f32,
    ) -> Result<(Vec<f32>, Tensors)> {
        let tracked = self
            .weights
            .iter()
            .map(|(name, weight)| Ok((name.clone(), Var::from_tensor(weight)?.into_inner())));
        let tracked: Tensors = tracked.collect::<Result<_>>()?;
        let output = forward(&tracked, states, dropout)?;
        let predictions: Vec<f32> = output.to_vec1()?;
        let slopes = Tensor::from_iter(
            predictions.iter().enumerate().map(|(index, &value)| slope(index, value)),
            &Device::Cpu,
        )?;
        let mut found = (output * slopes)?.sum_all()?.backward()?;
        let gradients = tracked
            .into_iter()
            .filter_map(|(name, weight)| Some((name, found.remove(&weight)?.detach())));
        Ok((predictions, gradients.collect()))
    }
}

fn forward(weights: &Tensors, states: &[f32], dropout: Option<Dropout>) -> Result<Tensor> {
    let weight =
        |name: &str| weights.get(name).with_context(|| format!("the head has no `{name}`"));
    let width = weight(GAIN)?.dim(0)?;
    let mut x = Tensor::from_slice(states, (states.len() / width, width), &Device::Cpu)?;
    // The fused norm passes no gradient, so the gain and the shift are applied apart from it.
    x = candle_nn::ops::layer_norm(
        &x,
        &weight(GAIN)?.ones_like()?,
        &weight(GAIN)?.zeros_like()?,
        1e-5,
    )?;
    x = x.broadcast_mul(weight(GAIN)?)?.broadcast_add(weight(SHIFT)?)?;
    for layer in 0..(weights.len() / 2).saturating_sub(1) {
        if layer > 0 {
            x = x.relu()?;
        }
        if let Some(Dropout { rate, seed }) = dropout {
            let mut rng = seed.at(layer).rng();
            let factors =
                (0..x.elem_count()).map(|_| f32::from(rng.random::<f32>() >= rate) / (1.0 - rate));
            x = (&x * Tensor::from_iter(factors, &Device::Cpu)?.reshape(x.shape())?)?;
        }
        let [matrix, bias] = layer_names(layer);
        x = x.matmul(&weight(&matrix)?.t()?)?.broadcast_add(weight(&bias)?)?;
    }
    Ok(x.squeeze(1)?)
}
