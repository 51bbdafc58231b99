//! Runs the forward and backward pass of training, with optional activation checkpointing.
//!
//! The backward pass retraces the forward pass of `mod.rs`, which also defines the symbols:
//!
//! ```text
//! grad_states    = lm_head_backward(loss)                         [T, D]    zero where a row predicts nothing
//! grad_hidden    = final_norm.backward(grad_states)               [T, D]
//! grad_hidden    = layer.backward(grad_hidden), last layer first  [T, D]
//! grad_embedding = the rows of grad_hidden, summed by token id    [V, D]
//! ```
//!
//! It stops at the lowest layer that has anything to train.

use anyhow::Result;

use super::Decoder;
use super::layer::LayerActivations;
use super::lm_head::LmHeadBackward;
use super::pass::{PassContext, accumulate_grad};
use crate::model::backend::Backend;
use crate::model::network::BackwardOptions;
use crate::model::pack::PackedBatch;
use crate::model::safetensors::Tensors;

/// What the forward pass keeps of one layer for the backward pass.
enum SavedForBackward<B: Backend> {
    Activations(LayerActivations<B>),
    /// With activation checkpointing, the activations are recomputed from the layer's input.
    InputOnly(B::Matrix),
}

impl<B: Backend> Decoder<B> {
    /// Implements `Network::forward_backward`.
    pub(super) fn compute_grads(
        &self,
        pack: &PackedBatch,
        options: &BackwardOptions,
        grads: &mut Tensors,
    ) -> Result<Vec<f32>> {
        let BackwardOptions { train_all_weights, checkpointing, dropout, loss } = *options;
        let pass = PassContext {
            train_all_weights,
            dropout,
            keeps_kv_cache: false,
            saves_in_bf16: self.precision.rounds_activations(),
            ..self.start_pass(&pack.batch)?
        };
        let num_frozen = self.layers.iter().take_while(|layer| !layer.is_trainable(&pass)).count();
        let (frozen_layers, upper_layers) = self.layers.split_at(num_frozen);

        let mut kv_cache = self.new_kv_cache();
        let mut hidden = self.forward_no_grad(&pass, &mut kv_cache, frozen_layers)?;
        let mut saved_layers = vec![];
        for layer in upper_layers {
            if checkpointing {
                saved_layers.push(SavedForBackward::InputOnly(hidden.clone()));
                hidden = layer.forward_no_grad(&pass, &mut kv_cache, hidden)?;
            } else {
                let output = layer.forward(&pass, &mut kv_cache, hidden)?;
                hidden = output.hidden;
                saved_layers.push(SavedForBackward::Activations(output.activations));
            }
        }

        let LmHeadBackward { log_probs, grad_states } =
            self.lm_head_backward(&pass, &hidden, &pack.predictions(), loss, grads)?;
        let zeros = self.backend.zeros(pack.batch.tokens.len(), self.config.hidden_size)?;
        let mut grad_hidden =
            self.final_norm.backward(&pass, &hidden, &grad_states, zeros, grads)?;

        for (index, (layer, saved)) in upper_layers.iter().zip(saved_layers).enumerate().rev() {
            let activations = match saved {
                SavedForBackward::Activations(activations) => activations,
                SavedForBackward::InputOnly(input) => {
                    layer.forward(&pass, &mut kv_cache, input)?.activations
                }
            };
            let needs_input_grad = train_all_weights || index > 0;
            match layer.backward(
                &pass,
                &kv_cache,
                activations,
                grad_hidden,
                needs_input_grad,
                grads,
            )? {
                Some(grad_input) => grad_hidden = grad_input,
                None => return Ok(log_probs),
            }
        }
        let grad_embedded = pass.scale(grad_hidden, self.config.embedding_scale)?;
        self.embedding_backward(&pack.batch.tokens, &grad_embedded, grads)?;
        Ok(log_probs)
    }

    /// Adds each row of `grad_hidden` to the gradient of its token's embedding.
    fn embedding_backward(
        &self,
        tokens: &[u32],
        grad_hidden: &B::Matrix,
        grads: &mut Tensors,
    ) -> Result<()> {
        let rows: Vec<usize> = tokens.iter().map(|&token| token as usize).collect();
        let zeros = self.backend.zeros(self.config.vocab_size, self.config.hidden_size)?;
        let grad_embedding = self.backend.add_rows(grad_hidden, &rows, zeros)?;
        accumulate_grad(
            grads,
            self.config.embedding_name(),
            self.backend.to_tensor(&grad_embedding)?,
        )
    }
}
