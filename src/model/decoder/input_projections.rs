//! Runs the projections that read a block's input, whether they are separate or fused into one.
//!
//! A fused projection is kept whole, because PEFT gives it a single LoRA pair.

use anyhow::{Context, Result};

use super::linear::Linear;
use super::loader::WeightLoader;
use super::pass::PassContext;
use super::residual::Residual;
use crate::model::adapter::LoraAdapter;
use crate::model::backend::Backend;
use crate::model::config::ProjectionSpec;
use crate::model::safetensors::Tensors;

/// The projections of one input, such as the queries, keys and values.
#[derive(Clone)]
pub struct InputProjections<B: Backend> {
    /// There is only one of these if they are fused.
    linears: Vec<Linear<B>>,
    biases: Option<B::Matrix>,
    /// The width of each part of a fused projection. It is empty if they are separate.
    fused_widths: Vec<usize>,
}

/// Turns a list of a known length into an array.
pub fn into_array<T, const N: usize>(parts: Vec<T>) -> Result<[T; N]> {
    parts.try_into().ok().context("the block has the wrong number of projections")
}

impl<B: Backend> InputProjections<B> {
    pub fn load(loader: &WeightLoader<B>, specs: &[ProjectionSpec]) -> Result<Self> {
        Ok(Self {
            linears: Linear::load_each(loader, specs)?,
            biases: Linear::load_biases(loader, specs)?,
            fused_widths: specs[0].fused_parts.iter().map(|(_, width)| *width).collect(),
        })
    }

    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        self.linears.iter_mut().try_for_each(|linear| linear.set_adapter(backend, adapter))
    }

    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        self.linears.iter().any(|linear| linear.is_trainable(pass))
    }

    /// Returns each projection of the block's input, which `residual` makes from the stream `x`.
    pub fn forward(
        &self,
        pass: &PassContext<B>,
        residual: &Residual<B>,
        x: &B::Matrix,
    ) -> Result<Vec<B::Matrix>> {
        let block_input = residual.block_input(pass, x)?;
        let mut outputs =
            Linear::forward_each(&self.linears, self.biases.as_ref(), pass, &block_input)?;
        if self.fused_widths.is_empty() {
            return Ok(outputs);
        }
        pass.backend.split_columns(outputs.remove(0), &self.fused_widths)
    }

    /// Adds the gradients of the trainable weights to `grads`, given those of what `forward`
    /// returned. If `grad_hidden` is the gradient of the stream after the block, it returns that of
    /// the stream `x` before it.
    ///
    /// It recomputes the block's input, which is cheap, and only if a trainable projection needs it.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        residual: &Residual<B>,
        x: &B::Matrix,
        mut grad_outputs: Vec<B::Matrix>,
        grad_hidden: Option<B::Matrix>,
        grads: &mut Tensors,
    ) -> Result<Option<B::Matrix>> {
        if !self.fused_widths.is_empty() {
            grad_outputs = vec![pass.backend.concat_columns(&grad_outputs)?];
        }
        if self.is_trainable(pass) {
            let block_input = residual.block_input(pass, x)?;
            for (linear, grad) in self.linears.iter().zip(&grad_outputs) {
                linear.accumulate_weight_grads(pass, &block_input, grad, grads)?;
            }
        }
        let Some(grad_hidden) = grad_hidden else { return Ok(None) };
        let mut sum = None;
        for (linear, grad) in self.linears.iter().zip(&grad_outputs) {
            sum = Some(linear.input_grad(pass, grad, sum)?);
        }
        sum.map(|sum| residual.input_grad(pass, x, &sum, grad_hidden, grads)).transpose()
    }
}
