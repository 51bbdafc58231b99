//! Defines the interface through which the rest of the program runs the decoder, on any back end.

use anyhow::Result;
use candle_core::Tensor;

use super::adapter::LoraAdapter;
use super::backend::sampling::{SampleRequests, SampledToken};
use super::backend::{BatchLimits, Precision};
use super::batch::{RowToken, TokenBatch};
use super::config::ModelConfig;
use super::pack::{PackLimits, PackedBatch, TargetToken};
use super::safetensors::Tensors;
use crate::random::Seed;

/// What a user is told when a model's output is NaN or infinite.
pub const LOGITS_NOT_NUMBERS: &str =
    "the model's logits are not numbers: its weights are damaged, or its training diverged";

/// A decoder whose weights are loaded on a device. This trait hides the type of its back end.
pub trait Network: Send + Sync {
    fn config(&self) -> &ModelConfig;

    fn limits(&self) -> BatchLimits;

    fn precision(&self) -> Precision;

    fn pack_limits(&self) -> PackLimits {
        PackLimits {
            max_tokens: self.limits().max_tokens,
            max_short_context: self.config().max_short_context(),
        }
    }

    /// Returns the free memory of the network's device, if it can be measured.
    fn free_bytes(&self) -> Option<u64>;

    /// Returns the size to which generation may let the KV cache and the recurrent states grow.
    fn max_cache_bytes(&self) -> usize;

    /// Replaces the adapter without reloading the base weights.
    fn set_adapter(&mut self, adapter: &LoraAdapter) -> Result<()>;

    /// Returns a network that shares this one's base weights, and may be given another adapter.
    fn share(&self) -> Box<dyn Network>;

    /// Returns whether another network that shares these base weights exists.
    fn is_shared(&self) -> bool;

    /// Calls `visit` with each target, its log-probability, and the final hidden state that
    /// predicted it. The state is empty unless `wants_states`.
    fn score(
        &self,
        pack: &PackedBatch,
        temperature: f32,
        wants_states: bool,
        visit: &mut dyn FnMut(&TargetToken, f32, &[f32]),
    ) -> Result<()>;

    /// Applies the LM head to final hidden states: `[rows, hidden_size]` to `[rows, vocab_size]`.
    fn logits(&self, hidden_states: &Tensor) -> Result<Tensor>;

    /// Adds the gradients of a loss to `grads`, and returns the log-probability of each of
    /// `pack.targets`.
    fn forward_backward(
        &self,
        pack: &PackedBatch,
        options: &BackwardOptions,
        grads: &mut Tensors,
    ) -> Result<Vec<f32>>;

    /// Starts a session with an empty KV cache.
    fn decode_session(&self) -> Box<dyn DecodeSession + '_>;
}

/// A network together with the KV cache that it keeps from one batch to the next.
pub trait DecodeSession {
    /// Runs `batch`, and samples a token for each of `requests`, whose `row` is an index into
    /// `rows`. Returns `None` if the logits are not numbers. `visit_logits` is given each of `rows`.
    fn step(
        &mut self,
        batch: &TokenBatch,
        rows: &[usize],
        requests: &SampleRequests,
        visit_logits: Option<LogitsVisitor>,
    ) -> Result<Option<Vec<SampledToken>>>;

    /// Runs `batch`, and returns the log-probability of each of `tokens`, which are sorted by row.
    /// Logits are computed once for each row that they name, and for no other.
    fn log_probs(&mut self, batch: &TokenBatch, tokens: &[RowToken]) -> Result<Vec<f32>>;

    /// Gives up the keys, values and recurrent states of a slot that is no longer used.
    fn free_slot(&mut self, slot: usize);

    /// Runs `batch`, and returns the logits of `rows`.
    #[cfg(test)]
    fn logits(&mut self, batch: &TokenBatch, rows: &[usize]) -> Result<Tensor>;
}

/// A function that takes the index of a row, and its logits.
pub type LogitsVisitor<'a> = &'a mut dyn FnMut(usize, &[f32]);

/// The loss of one forward and backward pass, and how the pass is to be run.
#[derive(Clone, Copy)]
pub struct BackwardOptions<'a> {
    /// Whether the base weights get gradients. An adapter's weights always do.
    pub train_all_weights: bool,
    /// Whether to use activation checkpointing, which keeps only each layer's input and recomputes
    /// the rest in the backward pass. It saves memory, and does not change the gradients.
    pub checkpointing: bool,
    pub dropout: Option<LoraDropout>,
    pub loss: LossGrad<'a>,
}

/// A loss, given as its derivatives. All probabilities here are `softmax(logits / temperature)`.
#[derive(Clone, Copy)]
pub struct LossGrad<'a> {
    pub temperature: f32,
    /// Takes a target and its log-probability, and returns `∂loss / ∂log_prob`.
    pub log_prob_grad: &'a dyn Fn(&TargetToken, f32) -> f32,
    pub logits_grad: Option<LogitsGrad<'a>>,
}

/// The gradient of an extra loss term that needs whole distributions, such as an exact KL
/// divergence.
///
/// It takes groups of targets that share a row of logits, and their probabilities, `[groups, vocab_size]`.
/// It returns `∂loss / ∂logits` in the same shape, for one target of each group.
pub type LogitsGrad<'a> = &'a dyn Fn(&[&[TargetToken]], &Tensor) -> Result<Tensor>;

/// The dropout that is applied to the input of each LoRA A matrix.
#[derive(Clone, Copy)]
pub struct LoraDropout {
    pub rate: f32,
    pub seed: Seed,
}
