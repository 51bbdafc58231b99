//! Implements RMSNorm over whole rows and over single attention heads, forwards and backwards.
//!
//! ```text
//! x: [rows, columns]    weight: [columns]
//!
//! normalized  = x / √(mean(x²) + eps), row by row
//! y           = normalized * weight
//! grad_weight = the sum of the rows of normalized * grad_y
//! ```

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::loader::WeightLoader;
use super::pass::{PassContext, accumulate_grad};
use crate::model::backend::Backend;
use crate::model::config::NormSpec;
use crate::model::safetensors::Tensors;

/// An RMSNorm whose weight is loaded into the back end `B`.
#[derive(Clone)]
pub struct RmsNorm<B: Backend> {
    /// The name of the weight in a checkpoint, which is also the name of its gradient.
    name: String,
    pub size: usize,
    weight: B::Matrix,
    eps: f32,
}

impl<B: Backend> RmsNorm<B> {
    pub fn load(loader: &WeightLoader<B>, spec: NormSpec) -> Result<Self> {
        let NormSpec { name, size } = spec;
        let weight = loader.load_norm_weight(&name)?;
        Ok(Self { name, size, weight, eps: loader.config.rms_norm_eps })
    }

    pub fn forward(&self, pass: &PassContext<B>, x: &B::Matrix) -> Result<B::Matrix> {
        pass.backend.rms_norm(x, &self.weight, self.eps)
    }

    /// Returns `add_to + grad_x`. If the weight is being trained, its gradient is added to `grads`.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        x: &B::Matrix,
        grad_y: &B::Matrix,
        add_to: B::Matrix,
        grads: &mut Tensors,
    ) -> Result<B::Matrix> {
        let backend = pass.backend;
        if pass.train_all_weights {
            let grad_y = backend.to_tensor(grad_y)?;
            let ones = backend.to_matrix(&Tensor::ones(
                (1, grad_y.dim(1)?),
                DType::F32,
                grad_y.device(),
            )?)?;
            let normalized = backend.to_tensor(&backend.rms_norm(x, &ones, self.eps)?)?;
            accumulate_grad(grads, self.name.clone(), (normalized * grad_y)?.sum(0)?)?;
        }
        backend.rms_norm_backward(x, &self.weight, self.eps, grad_y, add_to)
    }
}

/// An RMSNorm of queries or keys. If its weight is as wide as one head, it is applied to each head
/// separately, by reshaping `[T, width]` to `[T · heads, head_dim]` and back.
#[derive(Clone)]
pub struct HeadNorm<B: Backend> {
    norm: RmsNorm<B>,
    /// The width of all of a token's heads.
    width: usize,
}

impl<B: Backend> HeadNorm<B> {
    pub fn load(loader: &WeightLoader<B>, spec: NormSpec, width: usize) -> Result<Self> {
        Ok(Self { norm: RmsNorm::load(loader, spec)?, width })
    }

    pub fn forward(&self, pass: &PassContext<B>, x: &B::Matrix) -> Result<B::Matrix> {
        let y = self.norm.forward(pass, &pass.backend.reshape(x, self.norm.size)?)?;
        pass.backend.reshape(&y, self.width)
    }

    /// Returns `grad_x`. If the weight is being trained, its gradient is added to `grads`.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        x: &B::Matrix,
        grad_y: &B::Matrix,
        grads: &mut Tensors,
    ) -> Result<B::Matrix> {
        let backend = pass.backend;
        let size = self.norm.size;
        let x = backend.reshape(x, size)?;
        let grad_y = backend.reshape(grad_y, size)?;
        let zeros = backend.zeros(pass.batch.tokens.len() * self.width / size, size)?;
        let grad_x = self.norm.backward(pass, &x, &grad_y, zeros, grads)?;
        backend.reshape(&grad_x, self.width)
    }
}
