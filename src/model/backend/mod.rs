//! The layer operations that the decoder is written in, each with its backward pass.
//!
//! candle's automatic differentiation is not used: its fused operations drop gradients without an
//! error, and its matrix product computes gradients for frozen weights.
//!
//! A matrix has one row per token. `onto`, where given, is added to the result and reused for it.

pub mod candle;
pub mod cpu;
pub mod sampling;

use anyhow::Result;
use candle_core::Tensor;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::batch::Batch;
use crate::model::config::AttentionConfig;
use crate::model::generate::{SampleRequests, SampledToken};

/// How frozen weights are held. Sums, activations and whatever is trained are always f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    Bf16,
    F32,
}

pub trait Backend: Send + Sync + Sized + 'static {
    type Matrix: Clone + Send + Sync;
    /// An `[outputs, inputs]` matrix, in the form that multiplies fastest.
    type Weight: Send + Sync;
    type KvCache: KvCache<Self::Matrix>;

    fn limits(&self) -> BatchLimits;
    fn free_bytes(&self) -> Option<u64>;

    fn pack_weight(&self, tensor: &Tensor, precision: Precision) -> Result<Self::Weight>;
    fn to_matrix(&self, tensor: &Tensor) -> Result<Self::Matrix>;
    fn to_tensor(&self, matrix: &Self::Matrix) -> Result<Tensor>;
    /// Hands the rows to `visit` as one slice in main memory, with the distance between rows.
    fn read_rows(&self, matrix: &Self::Matrix, visit: &mut dyn FnMut(&[f32], usize)) -> Result<()>;
    fn zeros(&self, rows: usize, columns: usize) -> Result<Self::Matrix>;

    /// The same values in rows of another length, which divides the present one or is a multiple of it.
    fn reshape(&self, x: &Self::Matrix, columns: usize) -> Result<Self::Matrix>;
    fn embed(&self, table: &Self::Weight, tokens: &[u32]) -> Result<Self::Matrix>;
    fn select_rows(&self, x: &Self::Matrix, rows: &[usize]) -> Result<Self::Matrix>;
    /// Adds row `n` of `x` to row `rows[n]` of `onto`.
    fn add_rows(
        &self,
        x: &Self::Matrix,
        rows: &[usize],
        onto: Self::Matrix,
    ) -> Result<Self::Matrix>;
    fn add_bias(&self, x: Self::Matrix, bias: &Self::Matrix) -> Result<Self::Matrix>;
    /// Its own backward pass, given the same mask.
    fn dropout(
        &self,
        x: &Self::Matrix,
        mask: DropoutMask,
        onto: Option<Self::Matrix>,
    ) -> Result<Self::Matrix>;

    /// `x · weightᵀ`
    fn linear(
        &self,
        x: &Self::Matrix,
        weight: &Self::Weight,
        onto: Option<Self::Matrix>,
    ) -> Result<Self::Matrix>;
    /// `dy · weight`
    fn linear_backward(
        &self,
        dy: &Self::Matrix,
        weight: &Self::Weight,
        onto: Option<Self::Matrix>,
    ) -> Result<Self::Matrix>;
    /// `dyᵀ · x`
    fn weight_grad(&self, dy: &Self::Matrix, x: &Self::Matrix) -> Result<Tensor>;

    fn rms_norm(&self, x: &Self::Matrix, gain: &Self::Matrix, epsilon: f32)
    -> Result<Self::Matrix>;
    fn rms_norm_backward(
        &self,
        x: &Self::Matrix,
        gain: &Self::Matrix,
        epsilon: f32,
        dy: &Self::Matrix,
        onto: Self::Matrix,
    ) -> Result<Self::Matrix>;

    /// `silu(gate) * up`
    fn swiglu(&self, gate: &Self::Matrix, up: &Self::Matrix) -> Result<Self::Matrix>;
    /// The gradients of `gate` and `up`.
    fn swiglu_backward(
        &self,
        gate: Self::Matrix,
        up: Self::Matrix,
        dy: &Self::Matrix,
    ) -> Result<[Self::Matrix; 2]>;

    /// Each row's log-probability of its token, and all the probabilities, from `sharpness * logits`.
    fn log_probs(
        &self,
        logits: Self::Matrix,
        tokens: &[u32],
        sharpness: f32,
    ) -> Result<(Vec<f32>, Self::Matrix)>;
    /// The gradient of those scaled logits, given the gradient of each row's log-probability.
    fn log_probs_backward(
        &self,
        probabilities: Self::Matrix,
        tokens: &[u32],
        dy: &[f32],
    ) -> Result<Self::Matrix>;

    /// A token for each of `asks`. `None` if the logits are not numbers.
    fn sample(
        &self,
        logits: &Self::Matrix,
        asks: &SampleRequests,
    ) -> Result<Option<Vec<SampledToken>>>;

    /// An empty key and value cache.
    fn new_kv_cache(&self, heads: &AttentionConfig, layers: usize) -> Self::KvCache;
}

/// Causal attention over the slots of a key and value cache.
pub trait KvCache<Matrix> {
    /// Called once for each batch, before the other methods.
    fn prepare(&mut self, batch: &Batch) -> Result<()>;
    /// Turns each head by its token's position; by `-1.0` for the backward pass.
    fn apply_rope(&self, x: Matrix, direction: f32) -> Result<Matrix>;
    /// Stores the keys and values, and attends.
    fn attend(&mut self, batch: &Batch, layer: usize, qkv: &[Matrix; 3]) -> Result<Matrix>;
    /// The gradients of the queries, keys and values of a batch in which segment `n` fills slot `n`.
    fn attend_backward(&self, batch: &Batch, qkv: &[Matrix; 3], dy: &Matrix)
    -> Result<[Matrix; 3]>;
}

/// The amounts of work at which a back end is fast without wasting memory.
#[derive(Clone, Copy)]
pub struct BatchLimits {
    /// Tokens in one pass.
    pub max_tokens: usize,
    /// Rows of logits at once.
    pub max_logit_rows: usize,
    /// Sequences decoded together.
    pub max_sequences: usize,
    /// Bytes of keys and values that generation may come to hold.
    pub max_kv_cache_bytes: usize,
}

/// A dropout mask, computed from an element's place instead of being stored.
#[derive(Clone, Copy)]
pub struct DropoutMask {
    pub rate: f32,
    pub seed: u64,
}

impl DropoutMask {
    /// An element is dropped if the fraction of its row's `offset + slope × place` is under the rate.
    /// A whole mask would take longer to make and send to a GPU than the step does.
    #[inline(always)]
    pub fn row_coefficients(self, row: usize) -> [f32; 2] {
        [self.uniform(3 * row), self.uniform(3 * row + 1) * 1024.0]
    }

    pub fn column_values(self, columns: usize) -> Vec<f32> {
        (0..columns).map(|column| self.uniform(3 * column + 2)).collect()
    }

    /// What a kept element is multiplied by, to keep the mean.
    pub fn keep_scale(self) -> f32 {
        (1.0 - self.rate).recip()
    }

    /// From 0 to 1, by the output function of SplitMix64.
    #[inline(always)]
    fn uniform(self, index: usize) -> f32 {
        let mut bits = self.seed.wrapping_add((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (bits >> 40) as f32 / (1 << 24) as f32
    }
}
