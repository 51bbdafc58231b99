//! Applies the LM head at the rows that predict a target, fused with the gradient of the loss.
//!
//! Predictions are handled in chunks, so that the logits of all of them never exist at once.
//! `P` is the number of predictions in a chunk, and `mod.rs` defines the other symbols.
//!
//! ```text
//! states        = final_norm(hidden[rows])                                     [P, D]
//! logits        = softcap(logits_scale · states · lm_headᵀ)                    [P, V]
//! probabilities = softmax(logits / temperature)                                [P, V]
//! log_prob      = ln probabilities[token]                                      [P]
//!
//! grad_logits   = grad_log_prob / temperature · (one_hot(token) - probabilities)
//!                 + the loss's logits_grad, if it has one                      [P, V]
//! grad_product  = grad_logits, taken back through the cap and the scale        [P, V]
//! grad_lm_head  = grad_productᵀ · states                                       [V, D]
//! grad_states   = grad_product · lm_head                                       [P, D]
//! ```

use std::slice::Chunks;

use anyhow::Result;
use candle_core::Tensor;

use super::Decoder;
use super::pass::{PassContext, accumulate_grad};
use crate::model::backend::Backend;
use crate::model::config::LM_HEAD;
use crate::model::network::{LogitsGrad, LossGrad};
use crate::model::pack::TargetToken;
use crate::model::safetensors::Tensors;

/// `max_logit_rows` is meant for a vocabulary of up to this size. A larger one gets fewer rows.
const USUAL_VOCAB_SIZE: usize = 160_000;

/// One or more targets that predict the same token from the same row, and so share a row of logits.
type Prediction<'a> = &'a [TargetToken];

/// The forward pass over a chunk of predictions. Every field has one entry or row for each
/// prediction.
pub struct ScoredChunk<B: Backend> {
    /// These count among the pass's output rows.
    rows: Vec<usize>,
    tokens: Vec<u32>,
    pub states: B::Matrix,
    pub log_probs: Vec<f32>,
    softmax: B::Softmax,
    /// The logits, which are kept only if they are capped.
    capped_logits: Option<B::Matrix>,
}

/// The result of running the LM head forwards and backwards over a whole batch.
pub struct LmHeadBackward<B: Backend> {
    /// The log-probability of each target.
    pub log_probs: Vec<f32>,
    /// The gradient of the final norm's output, at the pass's output rows.
    pub grad_states: B::Matrix,
}

impl<B: Backend> Decoder<B> {
    fn lm_head(&self) -> &B::Weight {
        self.untied_lm_head.as_ref().unwrap_or(&self.embedding)
    }

    fn lm_head_name(&self) -> String {
        match self.untied_lm_head {
            Some(_) => LM_HEAD.to_owned(),
            None => self.config.embedding_name(),
        }
    }

    /// Selects `rows` of the last layer's output, and applies the final norm to them.
    pub(super) fn final_states(
        &self,
        pass: &PassContext<B>,
        hidden: &B::Matrix,
        rows: &[usize],
    ) -> Result<B::Matrix> {
        self.final_norm.forward(pass, &self.backend.select_rows(hidden, rows)?, None)
    }

    /// Returns the logits for final hidden states.
    pub(super) fn apply_lm_head(&self, states: &B::Matrix) -> Result<B::Matrix> {
        let mut logits = self.backend.logits(states, self.lm_head())?;
        if self.config.logits_scale != 1.0 {
            logits = self.backend.scale(logits, self.config.logits_scale)?;
        }
        match self.config.logits_softcap {
            Some(cap) => self.backend.softcap(logits, cap),
            None => Ok(logits),
        }
    }

    /// Splits `predictions` into as few chunks of similar size as `max_logit_rows` allows.
    pub(super) fn split_into_chunks<'a, T>(&self, predictions: &'a [T]) -> Chunks<'a, T> {
        let max_logits = self.backend.limits().max_logit_rows * USUAL_VOCAB_SIZE;
        let max_rows = (max_logits / self.config.vocab_size.max(USUAL_VOCAB_SIZE)).max(1);
        let num_chunks = predictions.len().div_ceil(max_rows).max(1);
        predictions.chunks(predictions.len().div_ceil(num_chunks).max(1))
    }

    pub(super) fn score_chunk(
        &self,
        pass: &PassContext<B>,
        hidden: &B::Matrix,
        chunk: &[Prediction],
        temperature: f32,
    ) -> Result<ScoredChunk<B>> {
        let output_index =
            |targets: &Prediction| pass.output_rows.partition_point(|&row| row < targets[0].row);
        let rows: Vec<usize> = chunk.iter().map(output_index).collect();
        let tokens: Vec<u32> = chunk.iter().map(|targets| targets[0].token).collect();
        let states = self.final_states(pass, hidden, &rows)?;
        let logits = self.apply_lm_head(&states)?;
        let capped_logits = self.config.logits_softcap.map(|_| logits.clone());
        let (log_probs, softmax) = self.backend.log_probs(logits, &tokens, temperature.recip())?;
        Ok(ScoredChunk { rows, tokens, states, log_probs, softmax, capped_logits })
    }

    /// Scores `predictions`, and backpropagates `loss` through the LM head.
    /// If the head is being trained, its gradient is added to `grads`.
    pub(super) fn lm_head_backward(
        &self,
        pass: &PassContext<B>,
        hidden: &B::Matrix,
        predictions: &[Prediction],
        loss: LossGrad,
        grads: &mut Tensors,
    ) -> Result<LmHeadBackward<B>> {
        let backend = &self.backend;
        let mut grad_states = backend.zeros(pass.output_rows.len(), self.config.hidden_size)?;
        let mut log_probs = vec![];
        for chunk in self.split_into_chunks(predictions) {
            let scored = self.score_chunk(pass, hidden, chunk, loss.temperature)?;
            let mut grad_log_probs = vec![];
            for (targets, &log_prob) in chunk.iter().zip(&scored.log_probs) {
                let grad: f32 =
                    targets.iter().map(|target| (loss.log_prob_grad)(target, log_prob)).sum();
                grad_log_probs.push(grad / loss.temperature);
                log_probs.extend(std::iter::repeat_n(log_prob, targets.len()));
            }
            // This comes first, because `log_probs_backward` consumes the softmax.
            let extra_grad = loss
                .logits_grad
                .map(|logits_grad| self.extra_logits_grad(chunk, &scored.softmax, logits_grad))
                .transpose()?;
            let mut grad_logits =
                backend.log_probs_backward(scored.softmax, &scored.tokens, &grad_log_probs)?;
            if let Some(extra_grad) = extra_grad {
                grad_logits = backend.add(grad_logits, &backend.to_matrix(&extra_grad)?)?;
            }
            if let Some((cap, logits)) = self.config.logits_softcap.zip(scored.capped_logits) {
                grad_logits = backend.softcap_backward(&logits, cap, grad_logits)?;
            }
            let grad_product = pass.scale(grad_logits, self.config.logits_scale)?;
            if pass.settings.train_all_weights {
                let grad_lm_head = backend.weight_grad(&grad_product, &scored.states, 1.0)?;
                accumulate_grad(grads, self.lm_head_name(), grad_lm_head)?;
            }
            let grad_chunk_states = backend.linear_backward(&grad_product, self.lm_head(), None)?;
            grad_states = backend.add_rows(&grad_chunk_states, &scored.rows, grad_states)?;
        }
        Ok(LmHeadBackward { log_probs, grad_states })
    }

    /// Calls `logits_grad`, and multiplies each row of the result by the number of targets that share it.
    fn extra_logits_grad(
        &self,
        chunk: &[Prediction],
        softmax: &B::Softmax,
        logits_grad: LogitsGrad,
    ) -> Result<Tensor> {
        let grad = logits_grad(chunk, &self.backend.probabilities(softmax)?)?;
        let counts = chunk.iter().map(|targets| targets.len() as f32);
        Ok(grad.broadcast_mul(&Tensor::from_iter(counts, grad.device())?.unsqueeze(1)?)?)
    }
}
