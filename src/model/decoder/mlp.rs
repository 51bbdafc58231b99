//! Implements a layer's gated MLP, forwards and backwards. `mod.rs` defines the symbols.
//!
//! ```text
//! gate, up = gate_proj(block_input), up_proj(block_input)     [T, F]
//! gated    = activation(gate) * up                            [T, F]
//! output   = down_proj(gated)                                 [T, D]
//! ```
//!
//! The backward pass takes these lines in reverse. It recomputes `block_input` and `gated`, which
//! are cheap, and only when a trainable projection needs them.

use anyhow::{Context, Result};

use super::input_projections::{InputProjections, into_array};
use super::linear::Linear;
use super::loader::WeightLoader;
use super::pass::PassContext;
use super::residual::{BlockOutput, Residual};
use super::saved::SavedActivation;
use crate::model::adapter::LoraAdapter;
use crate::model::backend::Backend;
use crate::model::config::Activation;
use crate::model::safetensors::Tensors;

/// The weights of an MLP block.
#[derive(Clone)]
pub struct MlpBlock<B: Backend> {
    residual: Residual<B>,
    gate_up: InputProjections<B>,
    activation: Activation,
    down_proj: Linear<B>,
}

/// What the block's forward pass saves for its backward pass.
pub struct MlpActivations<B: Backend> {
    input: SavedActivation<B>,
    gate: SavedActivation<B>,
    up: SavedActivation<B>,
    post_norm_input: Option<B::Matrix>,
}

impl<B: Backend> MlpBlock<B> {
    pub fn load(loader: &WeightLoader<B>, layer: usize) -> Result<Self> {
        let config = loader.config.layers[layer].mlp;
        let projections = loader.config.mlp_projections(layer);
        Ok(Self {
            residual: Residual::load(loader, layer, config.residual)?,
            gate_up: InputProjections::load(loader, &projections.inputs)?,
            activation: config.activation,
            down_proj: Linear::load(loader, projections.output)?,
        })
    }

    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        self.gate_up.set_adapter(backend, adapter)?;
        self.down_proj.set_adapter(backend, adapter)
    }

    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        self.gate_up.is_trainable(pass) || self.down_proj.is_trainable(pass)
    }

    pub fn forward(
        &self,
        pass: &PassContext<B>,
        input: B::Matrix,
    ) -> Result<BlockOutput<B, MlpActivations<B>>> {
        let [gate, up] = into_array(self.gate_up.forward(pass, &self.residual, &input)?)?;
        let gated = pass.backend.glu(self.activation, &gate, &up)?;
        let BlockOutput { hidden, activations: post_norm_input } =
            self.residual.add_output(pass, &self.down_proj, &gated, input.clone())?;
        let save = |x| SavedActivation::new(pass, x);
        let (input, gate, up) = (save(input)?, save(gate)?, save(up)?);
        Ok(BlockOutput { hidden, activations: MlpActivations { input, gate, up, post_norm_input } })
    }

    pub fn forward_no_grad(&self, pass: &PassContext<B>, input: B::Matrix) -> Result<B::Matrix> {
        let [gate, up] = into_array(self.gate_up.forward(pass, &self.residual, &input)?)?;
        let gated = pass.backend.glu(self.activation, &gate, &up)?;
        Ok(self.residual.add_output(pass, &self.down_proj, &gated, input)?.hidden)
    }

    /// Adds the gradients of the trainable weights to `grads`, and returns that of the input.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        activations: MlpActivations<B>,
        grad_hidden: B::Matrix,
        grads: &mut Tensors,
    ) -> Result<B::Matrix> {
        let backend = pass.backend;
        let MlpActivations { input, gate, up, post_norm_input } = activations;
        let (input, gate, up) = (input.restore(pass)?, gate.restore(pass)?, up.restore(pass)?);

        let grad_output = self.residual.output_grad(pass, post_norm_input, &grad_hidden, grads)?;
        let gated = || backend.glu(self.activation, &gate, &up);
        let grad_gated = self.down_proj.backward(pass, gated, &grad_output, grads)?;
        drop(grad_output);
        let grad_gate_up = backend.glu_backward(self.activation, gate, up, grad_gated)?.into();
        (self.gate_up.backward(
            pass,
            &self.residual,
            &input,
            grad_gate_up,
            Some(grad_hidden),
            grads,
        )?)
        .context("the MLP gave no gradient")
    }
}
