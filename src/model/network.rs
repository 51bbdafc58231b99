//! The decoder as the rest of the program sees it, whichever back end runs it.

use anyhow::Result;
use candle_core::Tensor;

use super::adapter::Adapter;
use super::backend::BatchLimits;
use super::batch::Batch;
use super::generate::{SampleRequests, SampledToken};
use super::pack::{PackedBatch, TargetToken};
use super::safetensors::Tensors;
use crate::random::Seed;

pub trait Network: Send + Sync {
    fn limits(&self) -> BatchLimits;
    /// Of the memory that it runs in, where that can be told.
    fn free_bytes(&self) -> Option<u64>;
    /// Replaces the adapter, and leaves the base weights where they are.
    fn set_adapter(&mut self, adapter: &Adapter) -> Result<()>;
    /// Tells `visit` of each target, with its log-probability and the state that predicted it.
    fn score(
        &self,
        pack: &PackedBatch,
        temperature: f32,
        visit: &mut dyn FnMut(&TargetToken, f32, &[f32]),
    ) -> Result<()>;
    /// The logits that the output layer gives for rows of such states.
    fn logits(&self, states: &Tensor) -> Result<Tensor>;
    /// Adds the gradient of a loss to `gradients`, and returns each target's log-probability.
    fn forward_backward(
        &self,
        pack: &PackedBatch,
        learning: &BackwardOptions,
        gradients: &mut Tensors,
    ) -> Result<Vec<f32>>;
    /// An empty key and value cache, to decode with.
    fn decode_session(&self) -> Box<dyn DecodeSession + '_>;
}

pub trait DecodeSession {
    /// Reads `batch`, and draws a token for each of `asks` from the logits of `rows`.
    fn step(
        &mut self,
        batch: &Batch,
        rows: &[usize],
        asks: &SampleRequests,
    ) -> Result<Option<Vec<SampledToken>>>;
    /// Reads `batch`, and returns the logits of `rows`.
    #[cfg(test)]
    fn logits(&mut self, batch: &Batch, rows: &[usize]) -> Result<Tensor>;
}

#[derive(Clone, Copy)]
pub struct BackwardOptions<'a> {
    /// Whether the base weights learn. The adapter's always do.
    pub train_all_weights: bool,
    /// Whether to keep only each layer's input, and run the layer again on the way back. The gradient is the same.
    pub checkpointing: bool,
    pub dropout: Option<Dropout>,
    pub loss: LossGrad<'a>,
}

/// A loss, known by its derivatives. Probabilities are those of the logits over `temperature`.
#[derive(Clone, Copy)]
pub struct LossGrad<'a> {
    pub temperature: f32,
    /// The derivative by a target's log-probability, given that log-probability.
    pub log_prob_grad: &'a dyn Fn(&TargetToken, f32) -> f32,
    pub logits_grad: Option<LogitsGrad<'a>>,
}

/// A further term that reads some targets' whole distributions, and gives its gradient by their logits.
/// It must be the same for targets that share a row.
pub type LogitsGrad<'a> = &'a dyn Fn(&[TargetToken], &Tensor) -> Result<Tensor>;

/// Dropout on the input of each LoRA pair.
#[derive(Clone, Copy)]
pub struct Dropout {
    pub rate: f32,
    pub seed: Seed,
}

pub type TensorSource<'a> = &'a (dyn Fn(&str) -> Result<Tensor> + Sync);
