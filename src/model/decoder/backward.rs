//! Runs the forward and backward pass of training, with optional activation checkpointing.
//!
//! The backward pass retraces the forward pass of `mod.rs`, which also defines the symbols:
//!
//! ```text
//! grad_states    = lm_head_backward(loss)                         [P, D]
//! grad_hidden    = final_norm.backward(grad_states)               [P, D]
//! grad_hidden    = layer.backward(grad_hidden), last layer first  [T, D] in the end
//! grad_embedding = the rows of grad_hidden, summed by token id    [V, D]
//! ```
//!
//! It stops at the lowest layer that has anything to train.

use std::collections::BTreeMap;

use anyhow::Result;

use super::layer::LayerActivations;
use super::lm_head::LmHeadBackward;
use super::pass::{PassContext, PassGrads, PassSettings, accumulate_embedding_grad};
use super::{Decoder, run_layers};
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
        let saves_in_bf16 = self.precision.rounds_activations();
        let settings =
            PassSettings { train_all_weights, dropout, keeps_cache: false, saves_in_bf16 };
        let output_rows = pack.predicting_rows();
        let mut cache = self.new_cache();
        let (pass, mut hidden) =
            self.start_pass(&mut cache, &pack.batch, &output_rows, settings)?;
        let trains_inputs =
            self.per_layer_embedding.iter().any(|embedding| embedding.is_trainable(&pass));
        let frozen =
            self.layers.iter().take_while(|layer| !trains_inputs && !layer.is_trainable(&pass));
        let (frozen_layers, upper_layers) = self.layers.split_at(frozen.count());

        hidden = run_layers(&pass, &mut cache, frozen_layers, hidden)?;
        let mut saved_layers = vec![];
        for layer in upper_layers {
            if checkpointing {
                saved_layers.push(SavedForBackward::InputOnly(hidden.clone()));
                hidden = layer.forward_no_grad(&pass, &mut cache, hidden)?;
            } else {
                let output = layer.forward(&pass, &mut cache, hidden)?;
                hidden = output.hidden;
                saved_layers.push(SavedForBackward::Activations(output.activations));
            }
        }

        let LmHeadBackward { log_probs, grad_states } =
            self.lm_head_backward(&pass, &hidden, &pack.predictions(), loss, grads)?;
        let mut grad_hidden =
            Some(self.final_norm.backward(&pass, &hidden, &grad_states, None, grads)?);
        let mut grads =
            PassGrads { weights: grads, shared_kv: BTreeMap::new(), per_layer_inputs: vec![] };
        for (index, (layer, saved)) in upper_layers.iter().zip(saved_layers).enumerate().rev() {
            let Some(grad_output) = grad_hidden.take() else { break };
            let activations = match saved {
                SavedForBackward::Activations(activations) => activations,
                SavedForBackward::InputOnly(input) => {
                    layer.forward(&pass, &mut cache, input)?.activations
                }
            };
            let needs_input_grad = train_all_weights || index > 0;
            grad_hidden = layer.backward(
                &pass,
                &mut cache,
                activations,
                grad_output,
                needs_input_grad,
                &mut grads,
            )?;
        }
        self.embedding_backward(&pass, grad_hidden.filter(|_| train_all_weights), &mut grads)?;
        Ok(log_probs)
    }

    /// `grad_hidden` is the gradient of the first layer's input, if the embedding is trained.
    fn embedding_backward(
        &self,
        pass: &PassContext<B>,
        mut grad_hidden: Option<B::Matrix>,
        grads: &mut PassGrads<B>,
    ) -> Result<()> {
        if let Some(per_layer) =
            self.per_layer_embedding.as_ref().filter(|embedding| embedding.is_trainable(pass))
        {
            let through_inputs = per_layer.backward(pass, self.embed(pass)?, grads)?;
            grad_hidden =
                grad_hidden.map(|grad| self.backend.add(grad, &through_inputs)).transpose()?;
        }
        let Some(grad_hidden) = grad_hidden else { return Ok(()) };
        let grad_rows = pass.scale(grad_hidden, self.config.embedding_scale)?;
        let shape = [self.config.vocab_size, self.config.hidden_size];
        accumulate_embedding_grad(
            pass,
            self.config.embedding_name(),
            shape,
            &grad_rows,
            grads.weights,
        )
    }
}
