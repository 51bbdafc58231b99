//! Runs the projections that read a block's input, whether they are separate or fused into one.
//!
//! A fused projection is kept whole, because PEFT gives it a single LoRA pair.

use anyhow::{Context, Result};

use super::linear::Linear;
use super::loader::WeightLoader;
use super::pass::PassContext;
use crate::model::adapter::LoraAdapter;
use crate::model::backend::Backend;
use crate::model::config::ProjectionSpec;
use crate::model::safetensors::Tensors;

/// `N` projections of one input, such as the queries, keys and values.
#[derive(Clone)]
pub struct InputProjections<B: Backend, const N: usize> {
    /// There are `N` of these, or one if they are fused.
    linears: Vec<Linear<B>>,
    /// The width of each part of a fused projection. It is empty if they are separate.
    fused_widths: Vec<usize>,
}

/// The gradient of the output of each of an `InputProjections`' linear layers.
pub struct ProjectionGrads<B: Backend>(Vec<B::Matrix>);

impl<B: Backend, const N: usize> InputProjections<B, N> {
    pub fn load(loader: &WeightLoader<B>, specs: Vec<ProjectionSpec>) -> Result<Self> {
        let fused_widths = specs[0].fused_parts.iter().map(|(_, width)| *width).collect();
        let linears = specs.into_iter().map(|spec| Linear::load(loader, spec));
        Ok(Self { linears: linears.collect::<Result<_>>()?, fused_widths })
    }

    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        self.linears.iter_mut().try_for_each(|linear| linear.set_adapter(backend, adapter))
    }

    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        self.linears.iter().any(|linear| linear.is_trainable(pass))
    }

    pub fn forward(&self, pass: &PassContext<B>, x: &B::Matrix) -> Result<[B::Matrix; N]> {
        let mut outputs = Linear::forward_each(&self.linears, pass, x)?;
        if !self.fused_widths.is_empty() {
            outputs = pass.backend.split_columns(&outputs[0], &self.fused_widths)?;
        }
        outputs.try_into().ok().context("the block has the wrong number of projections")
    }

    /// Arranges the gradients of what `forward` returned for the two methods below.
    pub fn output_grads(
        &self,
        pass: &PassContext<B>,
        grad_outputs: [B::Matrix; N],
    ) -> Result<ProjectionGrads<B>> {
        Ok(ProjectionGrads(if self.fused_widths.is_empty() {
            grad_outputs.into()
        } else {
            vec![pass.backend.concat_columns(&grad_outputs)?]
        }))
    }

    /// Adds the gradients of the trainable weights to `grads`.
    pub fn accumulate_weight_grads(
        &self,
        pass: &PassContext<B>,
        x: &B::Matrix,
        grad_outputs: &ProjectionGrads<B>,
        grads: &mut Tensors,
    ) -> Result<()> {
        (self.linears.iter().zip(&grad_outputs.0))
            .try_for_each(|(linear, grad)| linear.accumulate_weight_grads(pass, x, grad, grads))
    }

    /// Returns the gradient of the input, summed over the projections.
    pub fn input_grad(
        &self,
        pass: &PassContext<B>,
        grad_outputs: &ProjectionGrads<B>,
    ) -> Result<B::Matrix> {
        let mut sum = None;
        for (linear, grad) in self.linears.iter().zip(&grad_outputs.0) {
            sum = Some(linear.input_grad(pass, grad, sum)?);
        }
        sum.context("the block has no projections")
    }
}
