//! Implements one transformer layer, which is two blocks on the residual stream.
//!
//! A block has its own file, with its weights, its activations and both passes. `residual.rs` has
//! the norms and the addition that go around every kind of block.

use anyhow::Result;

use super::attention::{AttentionActivations, AttentionBlock};
use super::loader::WeightLoader;
use super::mlp::{MlpActivations, MlpBlock};
use super::pass::PassContext;
use super::residual::BlockOutput;
use crate::model::adapter::LoraAdapter;
use crate::model::backend::Backend;
use crate::model::safetensors::Tensors;

/// The weights of one transformer layer.
#[derive(Clone)]
pub struct DecoderLayer<B: Backend> {
    attention: AttentionBlock<B>,
    mlp: MlpBlock<B>,
}

/// The values from a layer's forward pass that its backward pass needs and cannot cheaply
/// recompute.
pub struct LayerActivations<B: Backend> {
    attention: AttentionActivations<B>,
    mlp: MlpActivations<B>,
}

impl<B: Backend> DecoderLayer<B> {
    pub fn load(loader: &WeightLoader<B>, index: usize) -> Result<Self> {
        Ok(Self {
            attention: AttentionBlock::load(loader, index)?,
            mlp: MlpBlock::load(loader, index)?,
        })
    }

    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        self.attention.set_adapter(backend, adapter)?;
        self.mlp.set_adapter(backend, adapter)
    }

    /// Returns whether any weight of this layer gets a gradient in `pass`.
    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        self.attention.is_trainable(pass) || self.mlp.is_trainable(pass)
    }

    /// Runs the layer on `input`, `[T, D]`, and adds the batch's keys and values to `kv_cache`.
    pub fn forward(
        &self,
        pass: &PassContext<B>,
        kv_cache: &mut B::KvCache,
        input: B::Matrix,
    ) -> Result<BlockOutput<B, LayerActivations<B>>> {
        let attention = self.attention.forward(pass, kv_cache, input)?;
        let mlp = self.mlp.forward(pass, attention.hidden)?;
        let activations =
            LayerActivations { attention: attention.activations, mlp: mlp.activations };
        Ok(BlockOutput { hidden: mlp.hidden, activations })
    }

    /// Does what `forward` does, and saves nothing for a backward pass.
    pub fn forward_no_grad(
        &self,
        pass: &PassContext<B>,
        kv_cache: &mut B::KvCache,
        input: B::Matrix,
    ) -> Result<B::Matrix> {
        self.mlp.forward_no_grad(pass, self.attention.forward_no_grad(pass, kv_cache, input)?)
    }

    /// Adds the batch's keys and values to `kv_cache`, but returns only `rows` of the layer's output,
    /// or `None` if there are no `rows`. Nothing reads the last layer's output at other rows.
    pub fn forward_at_rows(
        &self,
        pass: &PassContext<B>,
        kv_cache: &mut B::KvCache,
        input: &B::Matrix,
        rows: &[usize],
    ) -> Result<Option<B::Matrix>> {
        let hidden = self.attention.forward_at_rows(pass, kv_cache, input, rows)?;
        hidden.map(|hidden| self.mlp.forward_no_grad(pass, hidden)).transpose()
    }

    /// Adds the gradients of this layer's trainable weights to `grads`.
    /// Returns the gradient of the layer's input if `needs_input_grad`, and otherwise `None`.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        kv_cache: &B::KvCache,
        activations: LayerActivations<B>,
        grad_output: B::Matrix,
        needs_input_grad: bool,
        grads: &mut Tensors,
    ) -> Result<Option<B::Matrix>> {
        let LayerActivations { attention, mlp } = activations;
        let grad_mlp_input = self.mlp.backward(pass, mlp, grad_output, grads)?;
        self.attention.backward(pass, kv_cache, attention, grad_mlp_input, needs_input_grad, grads)
    }
}
