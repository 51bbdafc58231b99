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

use anyhow::{Context, Result};

use super::loader::WeightLoader;
use super::pass::{PassContext, accumulate_grad};
use crate::model::adapter::{LoraAdapter, LoraPair, lora_tensor_names};
use crate::model::backend::{Backend, DropoutMask};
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

/// A projection's LoRA matrices.
#[derive(Clone)]
struct LoraWeights<B: Backend> {
    a: B::Weight,
    /// This is B already multiplied by `scale`.
    scaled_b: B::Weight,
    scale: f64,
}

impl<B: Backend> Linear<B> {
    pub fn load(loader: &WeightLoader<B>, spec: ProjectionSpec) -> Result<Self> {
        Self::load_each(loader, &[spec])?.pop().context("a projection has no weight")
    }

    /// Loads projections of one input, for `forward_each`.
    pub fn load_each(loader: &WeightLoader<B>, specs: &[ProjectionSpec]) -> Result<Vec<Self>> {
        let weights =
            loader.load_weights(specs.iter().map(|spec| format!("{}.weight", spec.name)))?;
        let load = |(spec, weight): (&ProjectionSpec, B::Weight)| {
            let bias = Self::load_biases(loader, std::slice::from_ref(spec))?;
            Ok(Self { name: spec.name.clone(), weight, bias, lora: None })
        };
        specs.iter().zip(weights).map(load).collect()
    }

    /// Loads the biases of `specs` as one row. Either all of them have a bias, or none has.
    pub fn load_biases(
        loader: &WeightLoader<B>,
        specs: &[ProjectionSpec],
    ) -> Result<Option<B::Matrix>> {
        let names = specs.iter().map(|spec| format!("{}.bias", spec.name));
        specs[0].has_bias.then(|| loader.load_vectors(names)).transpose()
    }

    /// Replaces the LoRA matrices with those of `adapter`, or removes them if it has none for this
    /// projection.
    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        let scale = adapter.scale();
        self.lora = match adapter.pair(&self.name) {
            Some(LoraPair { a, b }) => Some(LoraWeights {
                a: backend.pack_lora(a, 1.0)?,
                scaled_b: backend.pack_lora(b, scale)?,
                scale,
            }),
            None => None,
        };
        Ok(())
    }

    /// Returns whether any weight of this projection gets a gradient in `pass`.
    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        pass.settings.train_all_weights || self.lora.is_some()
    }

    pub fn forward(
        &self,
        pass: &PassContext<B>,
        x: &B::Matrix,
        add_to: Option<B::Matrix>,
    ) -> Result<B::Matrix> {
        let mut y = pass.backend.linear(x, &self.weight, add_to)?;
        if let Some(bias) = &self.bias {
            y = pass.backend.add_bias(y, bias)?;
        }
        self.add_lora(pass, x, y)
    }

    /// Runs several projections of one input, which the back end then prepares only once.
    pub fn forward_each(
        linears: &[Self],
        biases: Option<&B::Matrix>,
        pass: &PassContext<B>,
        x: &B::Matrix,
    ) -> Result<Vec<B::Matrix>> {
        let weights: Vec<_> = linears.iter().map(|linear| &linear.weight).collect();
        let products = linears.iter().zip(pass.backend.linear_each(x, &weights, biases)?);
        products.map(|(linear, y)| linear.add_lora(pass, x, y)).collect()
    }

    fn add_lora(&self, pass: &PassContext<B>, x: &B::Matrix, y: B::Matrix) -> Result<B::Matrix> {
        let backend = pass.backend;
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
        if pass.settings.train_all_weights {
            accumulate_grad(grads, format!("{name}.weight"), backend.weight_grad(grad_y, x, 1.0)?)?;
            if self.bias.is_some() {
                accumulate_grad(grads, format!("{name}.bias"), backend.sum_rows(grad_y, None)?)?;
            }
        }
        let Some(lora) = &self.lora else { return Ok(()) };
        let dropped = self.apply_dropout(pass, x)?;
        let lora_input = dropped.as_ref().unwrap_or(x);
        let low_rank = backend.linear(lora_input, &lora.a, None)?;
        let grad_low_rank = backend.linear_backward(grad_y, &lora.scaled_b, None)?;
        let [a_name, b_name] = lora_tensor_names(name);
        accumulate_grad(grads, a_name, backend.weight_grad(&grad_low_rank, lora_input, 1.0)?)?;
        accumulate_grad(grads, b_name, backend.weight_grad(grad_y, &low_rank, lora.scale)?)
    }

    /// Does both halves of the backward pass, and returns `grad_x`. `x` is asked for only if a
    /// weight is trained.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        x: impl FnOnce() -> Result<B::Matrix>,
        grad_y: &B::Matrix,
        grads: &mut Tensors,
    ) -> Result<B::Matrix> {
        if self.is_trainable(pass) {
            self.accumulate_weight_grads(pass, &x()?, grad_y, grads)?;
        }
        self.input_grad(pass, grad_y, None)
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
        pass.settings.dropout.map(|dropout| DropoutMask {
            rate: dropout.rate,
            seed: dropout.seed.derive(&self.name).to_u64(),
        })
    }

    /// Returns `x` after dropout, or `None` if the pass has no dropout.
    fn apply_dropout(&self, pass: &PassContext<B>, x: &B::Matrix) -> Result<Option<B::Matrix>> {
        self.dropout_mask(pass).map(|mask| pass.backend.dropout(x, mask, None)).transpose()
    }
}
