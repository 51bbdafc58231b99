//! Joins a block to the residual stream, with whichever norms and scale the layer has.
//!
//! ```text
//! block_input  = pre_norm(x)                             [T, D]
//! block_output = output_projection(…)                    [T, D]
//! x            = x + scale · post_norm(block_output)     [T, D]
//! ```

use std::borrow::Cow;

use anyhow::Result;

use super::linear::Linear;
use super::loader::WeightLoader;
use super::norm::RmsNorm;
use super::pass::PassContext;
use crate::model::backend::Backend;
use crate::model::config::ResidualConfig;
use crate::model::safetensors::Tensors;

/// The norms and the scale around one block.
#[derive(Clone)]
pub struct Residual<B: Backend> {
    pre_norm: Option<RmsNorm<B>>,
    post_norm: Option<RmsNorm<B>>,
    scale: f32,
}

/// The result of a forward pass through a block or a whole layer.
pub struct BlockOutput<B: Backend, Activations> {
    /// The residual stream afterwards, `[T, D]`.
    pub hidden: B::Matrix,
    pub activations: Activations,
}

impl<B: Backend> Residual<B> {
    pub fn load(loader: &WeightLoader<B>, layer: usize, config: ResidualConfig) -> Result<Self> {
        let load_norm = |name| RmsNorm::load(loader, loader.config.layer_norm(layer, name));
        Ok(Self {
            pre_norm: config.pre_norm.map(load_norm).transpose()?,
            post_norm: config.post_norm.map(load_norm).transpose()?,
            scale: config.scale,
        })
    }

    pub fn block_input<'x>(
        &self,
        pass: &PassContext<B>,
        x: &'x B::Matrix,
    ) -> Result<Cow<'x, B::Matrix>> {
        Ok(match &self.pre_norm {
            Some(norm) => Cow::Owned(norm.forward(pass, x, None)?),
            None => Cow::Borrowed(x),
        })
    }

    /// Applies a block's output `projection` to `inner`, and adds the result to the stream `x`.
    /// The activation is the input of the post-norm, if there is one.
    pub fn add_output(
        &self,
        pass: &PassContext<B>,
        projection: &Linear<B>,
        inner: &B::Matrix,
        x: B::Matrix,
    ) -> Result<BlockOutput<B, Option<B::Matrix>>> {
        if self.post_norm.is_none() && self.scale == 1.0 {
            let hidden = projection.forward(pass, inner, Some(x))?;
            return Ok(BlockOutput { hidden, activations: None });
        }
        let output = projection.forward(pass, inner, None)?;
        let Some(norm) = &self.post_norm else {
            let hidden = pass.backend.add(pass.scale(output, self.scale)?, &x)?;
            return Ok(BlockOutput { hidden, activations: None });
        };
        let hidden = if self.scale == 1.0 {
            norm.forward(pass, &output, Some(x))?
        } else {
            pass.backend.add(pass.scale(norm.forward(pass, &output, None)?, self.scale)?, &x)?
        };
        Ok(BlockOutput { hidden, activations: Some(output) })
    }

    /// Returns the gradient of the block's output, given that of the stream after the block.
    pub fn output_grad<'x>(
        &self,
        pass: &PassContext<B>,
        post_norm_input: Option<B::Matrix>,
        grad_hidden: &'x B::Matrix,
        grads: &mut Tensors,
    ) -> Result<Cow<'x, B::Matrix>> {
        let mut grad = Cow::Borrowed(grad_hidden);
        if self.scale != 1.0 {
            grad = Cow::Owned(pass.scale(grad.into_owned(), self.scale)?);
        }
        if let Some((norm, input)) = self.post_norm.as_ref().zip(post_norm_input) {
            grad = Cow::Owned(norm.backward(pass, &input, &grad, None, grads)?);
        }
        Ok(grad)
    }

    /// Returns the gradient of the stream `x` before the block, which is the sum of what comes back
    /// through the block and of `grad_hidden`, which passes it by.
    pub fn input_grad(
        &self,
        pass: &PassContext<B>,
        x: &B::Matrix,
        grad_block_input: &B::Matrix,
        grad_hidden: B::Matrix,
        grads: &mut Tensors,
    ) -> Result<B::Matrix> {
        match &self.pre_norm {
            Some(norm) => norm.backward(pass, x, grad_block_input, Some(grad_hidden), grads),
            None => pass.backend.add(grad_hidden, grad_block_input),
        }
    }
}
