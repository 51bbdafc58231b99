//! Gives each layer an embedding of its own, forwards and backwards. `mod.rs` defines the symbols.
//!
//! With `L` layers whose embeddings are `E` wide, a pass first computes them all:
//!
//! ```text
//! projected = projection(embedded) / √D                            [T, L·E]
//! inputs    = (norm(projected) + table[tokens] · √E) / √2          [T, L·E]
//! ```
//!
//! Each layer then ends with a third block, which takes its own part of `inputs`:
//!
//! ```text
//! gated  = activation(gate(x)) * input                             [T, E]
//! output = projection(gated)                                       [T, D]
//! ```

use std::f32::consts::FRAC_1_SQRT_2;
use std::sync::Arc;

use anyhow::Result;

use super::linear::Linear;
use super::loader::WeightLoader;
use super::norm::RmsNorm;
use super::pass::{PassContext, PassGrads, accumulate_embedding_grad};
use super::residual::{BlockOutput, Residual};
use super::saved::SavedActivation;
use crate::model::adapter::LoraAdapter;
use crate::model::backend::Backend;
use crate::model::config::{Activation, ResidualConfig};
use crate::model::weight_source::LookupTable;

/// The weights that turn a token into the inputs of all layers.
#[derive(Clone)]
pub struct PerLayerEmbedding<B: Backend> {
    table_name: String,
    /// The table is a large share of the model, so it stays on disk unless it is trained.
    table: Arc<LookupTable>,
    vocab_size: usize,
    /// This has the width of one layer's input, once for each layer.
    widths: Vec<usize>,
    projection: Linear<B>,
    projection_scale: f32,
    norm: RmsNorm<B>,
}

impl<B: Backend> PerLayerEmbedding<B> {
    pub fn load(loader: &WeightLoader<B>) -> Result<Option<Self>> {
        let config = loader.config;
        let Some(tensors) = config.per_layer_tensors() else { return Ok(None) };
        Ok(Some(Self {
            table: loader.source.lookup_table(&tensors.table)?.into(),
            table_name: tensors.table,
            vocab_size: config.vocab_size,
            widths: vec![tensors.norm.size; config.layers.len()],
            projection: Linear::load(loader, tensors.projection)?,
            projection_scale: (config.hidden_size as f32).sqrt().recip(),
            norm: RmsNorm::load(loader, tensors.norm)?,
        }))
    }

    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        self.projection.set_adapter(backend, adapter)
    }

    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        self.projection.is_trainable(pass)
    }

    /// Returns each layer's input.
    pub fn forward(&self, pass: &PassContext<B>, embedded: &B::Matrix) -> Result<Vec<B::Matrix>> {
        let rows = pass.backend.to_matrix(&self.table.rows(&pass.batch.tokens)?)?;
        let sum = self.norm.forward(
            pass,
            &self.project(pass, embedded)?,
            Some(pass.scale(rows, self.table_scale())?),
        )?;
        pass.backend.split_columns(pass.scale(sum, FRAC_1_SQRT_2)?, &self.widths)
    }

    /// Takes the gradients of all layers' inputs out of `grads`, and returns that of `embedded`.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        embedded: B::Matrix,
        grads: &mut PassGrads<B>,
    ) -> Result<B::Matrix> {
        let by_layer = Vec::from_iter(grads.per_layer_inputs.drain(..).rev());
        let grad_sum = pass.scale(pass.backend.concat_columns(&by_layer)?, FRAC_1_SQRT_2)?;
        let grad_projected = self.norm.backward(
            pass,
            &self.project(pass, &embedded)?,
            &grad_sum,
            None,
            grads.weights,
        )?;
        if pass.settings.train_all_weights {
            let shape = [self.vocab_size, self.widths.iter().sum()];
            let grad_rows = pass.scale(grad_sum, self.table_scale())?;
            accumulate_embedding_grad(
                pass,
                self.table_name.clone(),
                shape,
                &grad_rows,
                grads.weights,
            )?;
        }
        let grad_product = pass.scale(grad_projected, self.projection_scale)?;
        self.projection.backward(pass, || Ok(embedded), &grad_product, grads.weights)
    }

    fn project(&self, pass: &PassContext<B>, embedded: &B::Matrix) -> Result<B::Matrix> {
        pass.scale(self.projection.forward(pass, embedded, None)?, self.projection_scale)
    }

    fn table_scale(&self) -> f32 {
        (self.widths[0] as f32).sqrt()
    }
}

/// The block that mixes a layer's own embedding into the residual stream.
#[derive(Clone)]
pub struct PerLayerBlock<B: Backend> {
    layer: usize,
    size: usize,
    /// Whether the stream has only the pass's output rows by now.
    has_only_output_rows: bool,
    activation: Activation,
    residual: Residual<B>,
    gate: Linear<B>,
    projection: Linear<B>,
}

/// What the block's forward pass saves for its backward pass.
pub struct PerLayerActivations<B: Backend> {
    /// The stream before the block, which is kept only if `gate` is trainable.
    input: Option<SavedActivation<B>>,
    gate: B::Matrix,
    post_norm_input: Option<B::Matrix>,
}

impl<B: Backend> PerLayerBlock<B> {
    pub fn load(loader: &WeightLoader<B>, layer: usize) -> Result<Option<Self>> {
        let Some([gate, projection]) = loader.config.per_layer_projections(layer) else {
            return Ok(None);
        };
        Ok(Some(Self {
            layer,
            size: gate.out_features,
            has_only_output_rows: layer >= loader.config.last_caching_layer(),
            activation: loader.config.layers[layer].mlp.activation,
            residual: Residual::load(loader, layer, ResidualConfig::PER_LAYER_INPUT)?,
            gate: Linear::load(loader, gate)?,
            projection: Linear::load(loader, projection)?,
        }))
    }

    pub fn set_adapter(&mut self, backend: &B, adapter: &LoraAdapter) -> Result<()> {
        self.gate.set_adapter(backend, adapter)?;
        self.projection.set_adapter(backend, adapter)
    }

    pub fn is_trainable(&self, pass: &PassContext<B>) -> bool {
        self.gate.is_trainable(pass) || self.projection.is_trainable(pass)
    }

    pub fn forward(
        &self,
        pass: &PassContext<B>,
        x: B::Matrix,
    ) -> Result<BlockOutput<B, PerLayerActivations<B>>> {
        let gate = self.gate.forward(pass, &x, None)?;
        let input = self
            .gate
            .is_trainable(pass)
            .then(|| SavedActivation::new(pass, x.clone()))
            .transpose()?;
        let gated = pass.backend.glu(self.activation, &gate, &self.own_embedding(pass)?)?;
        let BlockOutput { hidden, activations: post_norm_input } =
            self.residual.add_output(pass, &self.projection, &gated, x)?;
        Ok(BlockOutput {
            hidden,
            activations: PerLayerActivations { input, gate, post_norm_input },
        })
    }

    /// Adds the gradients of the trainable weights and of the layer's own embedding to `grads`, and
    /// returns that of the stream before the block.
    pub fn backward(
        &self,
        pass: &PassContext<B>,
        PerLayerActivations { input, gate, post_norm_input }: PerLayerActivations<B>,
        grad_hidden: B::Matrix,
        grads: &mut PassGrads<B>,
    ) -> Result<B::Matrix> {
        let own = self.own_embedding(pass)?;
        let grad_output =
            self.residual.output_grad(pass, post_norm_input, &grad_hidden, grads.weights)?;
        let gated = || pass.backend.glu(self.activation, &gate, &own);
        let grad_gated = self.projection.backward(pass, gated, &grad_output, grads.weights)?;
        drop(grad_output);
        let [grad_gate, mut grad_own] =
            pass.backend.glu_backward(self.activation, gate, own, grad_gated)?;
        if self.has_only_output_rows {
            grad_own = pass.to_all_rows(grad_own, self.size)?;
        }
        grads.per_layer_inputs.push(grad_own);
        if let Some(input) = input {
            self.gate.accumulate_weight_grads(
                pass,
                &input.restore(pass)?,
                &grad_gate,
                grads.weights,
            )?;
        }
        self.gate.input_grad(pass, &grad_gate, Some(grad_hidden))
    }

    fn own_embedding(&self, pass: &PassContext<B>) -> Result<B::Matrix> {
        let all_rows = pass.per_layer_inputs[self.layer].clone();
        if self.has_only_output_rows { pass.to_output_rows(all_rows) } else { Ok(all_rows) }
    }
}
