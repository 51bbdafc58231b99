//! Implements RMSNorm, forwards and backwards. A norm whose weight is as wide as one head treats
//! each head as a row of its own.
//!
//! ```text
//! x: [rows, columns]    weight: [columns]
//!
//! normalized  = x / √(mean(x²) + eps), row by row
//! y           = normalized * weight
//! grad_weight = the sum of the rows of normalized * grad_y
//! ```

use anyhow::Result;

use super::loader::WeightLoader;
use super::pass::{PassContext, accumulate_grad};
use crate::model::backend::Backend;
use crate::model::config::NormSpec;
use crate::model::safetensors::Tensors;

/// An RMSNorm whose weight is loaded into the back end `B`.
#[derive(Clone)]
pub struct RmsNorm<B: Backend> {
    /// The name of the weight in a checkpoint and of its gradient, unless the weight is a constant.
    name: Option<String>,
    size: usize,
    weight: B::Matrix,
    eps: f32,
}

impl<B: Backend> RmsNorm<B> {
    pub fn load(loader: &WeightLoader<B>, spec: NormSpec) -> Result<Self> {
        let weight = loader.load_norm_weight(&spec)?;
        Ok(Self { name: Some(spec.name), size: spec.size, weight, eps: loader.config.rms_norm_eps })
    }

    /// Returns a norm that has no weight to train, and multiplies by `factor` instead.
    pub fn constant(backend: &B, size: usize, factor: f32, eps: f32) -> Result<Self> {
        Ok(Self { name: None, size, weight: backend.constant_row(size, factor)?, eps })
    }

    pub fn forward(
        &self,
        pass: &PassContext<B>,
        x: &B::Matrix,
        add_to: Option<B::Matrix>,
    ) -> Result<B::Matrix> {
        pass.backend.rms_norm(x, &self.weight, self.eps, add_to)
    }

    /// Returns `add_to + grad_x`. If the weight is being trained, its gradient is added to `grads`.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        x: &B::Matrix,
        grad_y: &B::Matrix,
        add_to: Option<B::Matrix>,
        grads: &mut Tensors,
    ) -> Result<B::Matrix> {
        let backend = pass.backend;
        if let Some(name) = self.name.as_ref().filter(|_| pass.settings.train_all_weights) {
            let normalized =
                backend.rms_norm(x, &backend.constant_row(self.size, 1.0)?, self.eps, None)?;
            let by_head = backend.sum_rows(&normalized, Some(grad_y))?.reshape(((), self.size))?;
            accumulate_grad(grads, name.clone(), by_head.sum(0)?)?;
        }
        backend.rms_norm_backward(x, &self.weight, self.eps, grad_y, add_to)
    }
}
