//! Implements a linear projection with an optional bias and LoRA pair, forwards and backwards.
//!
//! ```text
//! x: [T, in]    W: [out, in]    A: [r, in]    B: [out, r]    s = alpha / r
//!
//! low_rank      = dropout(x) · Aᵀ                               [T, r]
//! y             = x · Wᵀ + bias + low_rank · (s B)ᵀ             [T, out]
//!
//! grad_low_rank = grad_y · (s B)                                [T, r]
//! grad_x        = grad_y · W + dropout(grad_low_rank · A)       [T, in]
//! grad_W        = grad_yᵀ · x
//! grad_bias     = the sum of the rows of grad_y
//! grad_A        = grad_low_rankᵀ · dropout(x)
//! grad_B        = s grad_yᵀ · low_rank
//! ```
//!
//! An argument named `add_to` is added to the result, and its memory is reused for it.

use anyhow::Result;

use super::loader::WeightLoader;
use super::pass::{PassContext, accumulate_grad};
use crate::model::adapter::{LoraAdapter, LoraPair, lora_tensor_names};
use crate::model::backend::{Backend, DropoutMask, Precision};
use crate::model::config::ProjectionSpec;
use crate::model::safetensors::Tensors;

/// A linear projection whose weights are loaded into the back end `B`.
#[derive(Clone)]
pub struct Linear<B: Backend> {
    /// The projection's path in a checkpoint, after which its gradients are named.
    name: String,
    weight: B::Weight,
    bias: Option<B::Matrix>,
    lora: Option<LoraWeights<B>>,
}

/// A projection's LoRA matrices, which are always f32.
#[derive(Clone)]
struct LoraWeights<B: Backend> {
    a: B::Weight,
    /// This is B already multiplied by `scale`.
    scaled_b: B::Weight,
    scale: f64,
}

impl<B: Backend> Linear<B> {
    pub fn load(loader: &WeightLoader<B>, spec: ProjectionSpec) -> Result<Self> {
        let name = spec.name;
        let bias =
            spec.has_bias.then(|| loader.load_vector(&format!("{name}.bias"))).transpose()?;
        let weight = loader.load_weight(&format!("{name}.weight"))?;
        Ok(Self { name, weight, bias, lora: None })
    }

    /// Replaces the LoRA matrices with those of `adapter`, or removes them if it has none for this
    /// projection.
    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        let scale = adapter.scale();
        self.lora = match adapter.pair(&self.name) {
            Some(LoraPair { a, b }) => Some(LoraWeights {
                a: backend.pack_weight(a, Precision::F32)?,
                scaled_b: backend.pack_weight(&(b * scale)?, Precision::F32)?,
                scale,
            }),
            None => None,
        };
        Ok(())
    }

    /// Returns whether any weight of this projection gets a gradient in `pass`.
    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        pass.train_all_weights || self.lora.is_some()
    }

    pub fn forward(
        &self,
        pass: &PassContext<B>,
        x: &B::Matrix,
        add_to: Option<B::Matrix>,
    ) -> Result<B::Matrix> {
        self.add_bias_and_lora(pass, x, pass.backend.linear(x, &self.weight, add_to)?)
    }

    /// Runs several projections of one input, which the back end then prepares only once.
    pub fn forward_each(
        linears: &[Self],
        pass: &PassContext<B>,
        x: &B::Matrix,
    ) -> Result<Vec<B::Matrix>> {
        let weights: Vec<_> = linears.iter().map(|linear| &linear.weight).collect();
        let products = linears.iter().zip(pass.backend.linear_each(x, &weights)?);
        products.map(|(linear, y)| linear.add_bias_and_lora(pass, x, y)).collect()
    }

    fn add_bias_and_lora(
        &self,
        pass: &PassContext<B>,
        x: &B::Matrix,
        mut y: B::Matrix,
    ) -> Result<B::Matrix> {
        let backend = pass.backend;
        if let Some(bias) = &self.bias {
            y = backend.add_bias(y, bias)?;
        }
        let Some(lora) = &self.lora else { return Ok(y) };
        let dropped = self.apply_dropout(pass, x)?;
        let low_rank = backend.linear(dropped.as_ref().unwrap_or(x), &lora.a, None)?;
        backend.linear(&low_rank, &lora.scaled_b, Some(y))
    }

    /// Adds the gradients of the trainable weights to `grads`.
    pub fn accumulate_weight_grads(
        &self,
        pass: &PassContext<B>,
        x: &B::Matrix,
        grad_y: &B::Matrix,
        grads: &mut Tensors,
    ) -> Result<()> {
        let backend = pass.backend;
        let name = &self.name;
        if pass.train_all_weights {
            accumulate_grad(grads, format!("{name}.weight"), backend.weight_grad(grad_y, x)?)?;
            if self.bias.is_some() {
                accumulate_grad(grads, format!("{name}.bias"), backend.to_tensor(grad_y)?.sum(0)?)?;
            }
        }
        let Some(lora) = &self.lora else { return Ok(()) };
        let dropped = self.apply_dropout(pass, x)?;
        let lora_input = dropped.as_ref().unwrap_or(x);
        let low_rank = backend.linear(lora_input, &lora.a, None)?;
        let grad_low_rank = backend.linear_backward(grad_y, &lora.scaled_b, None)?;
        let [a_name, b_name] = lora_tensor_names(name);
        accumulate_grad(grads, a_name, backend.weight_grad(&grad_low_rank, lora_input)?)?;
        accumulate_grad(grads, b_name, (backend.weight_grad(grad_y, &low_rank)? * lora.scale)?)
    }

    /// Returns `grad_x`, the gradient of the projection's input.
    pub fn input_grad(
        &self,
        pass: &PassContext<B>,
        grad_y: &B::Matrix,
        add_to: Option<B::Matrix>,
    ) -> Result<B::Matrix> {
        let backend = pass.backend;
        let grad_x = backend.linear_backward(grad_y, &self.weight, add_to)?;
        let Some(lora) = &self.lora else { return Ok(grad_x) };
        let grad_low_rank = backend.linear_backward(grad_y, &lora.scaled_b, None)?;
        match self.dropout_mask(pass) {
            Some(mask) => {
                let grad_dropped = backend.linear_backward(&grad_low_rank, &lora.a, None)?;
                backend.dropout(&grad_dropped, mask, Some(grad_x))
            }
            None => backend.linear_backward(&grad_low_rank, &lora.a, Some(grad_x)),
        }
    }

    /// Derives this projection's mask from the pass's seed, so that forwards and backwards use the
    /// same one.
    fn dropout_mask(&self, pass: &PassContext<B>) -> Option<DropoutMask> {
        pass.dropout.map(|dropout| DropoutMask {
            rate: dropout.rate,
            seed: dropout.seed.derive(&self.name).to_u64(),
        })
    }

    /// Returns `x` after dropout, or `None` if the pass has no dropout.
    fn apply_dropout(&self, pass: &PassContext<B>, x: &B::Matrix) -> Result<Option<B::Matrix>> {
        self.dropout_mask(pass).map(|mask| pass.backend.dropout(x, mask, None)).transpose()
    }
}
