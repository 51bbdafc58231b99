//! The layer operations that the decoder is written in, each with its backward pass.
//!
//! There are two implementations: `cpu`, and `candle` for GPUs. A new operation is a method of
//! [`Backend`], written for both, and a test in `model/tests/kernels/` that compares the two.
//!
//! candle's automatic differentiation is not used: its fused operations drop gradients without an
//! error, and its matrix product computes gradients for frozen weights.
//!
//! Conventions:
//! - A matrix has one row per token. It is f32 on the CPU, and may be bf16 on a GPU.
//! - `x` is an operation's input and `y` its output. `dx` and `dy` are the gradients of the loss
//!   with respect to them, and have the same shapes.
//! - `add_to` has the result's shape. It is added to the result, which may reuse its memory.

pub mod candle;
pub mod cpu;
mod dropout;
pub mod free_memory;
mod out_of_memory;
mod precision;
pub mod recurrent;
pub mod sampling;

use anyhow::Result;
use candle_core::{Device, Tensor};

pub use self::dropout::DropoutMask;
pub use self::out_of_memory::OutOfDeviceMemory;
pub use self::precision::Precision;
use self::recurrent::RecurrentCache;
use self::sampling::{SampleRequests, SampledToken};
use crate::model::batch::{RowToken, TokenBatch};
use crate::model::config::{Activation, AttentionConfig, DeltaNetConfig, Rope};

/// The operations of a decoder layer on one kind of device.
pub trait Backend: Clone + Send + Sync + Sized + 'static {
    /// Activations or their gradients: `[rows, columns]`, on the device.
    type Matrix: Clone + Send + Sync;
    /// A matrix that is rounded to bf16, to be kept in half the memory.
    type Bf16Matrix;
    /// An `[out_features, in_features]` matrix, in the layout that multiplies fastest. Clones share
    /// their memory.
    type Weight: Clone + Send + Sync;
    /// What `log_probs` keeps of its logits for the backward pass.
    type Softmax;
    type KvCache: KvCache<Self::Matrix>;

    fn limits(&self) -> BatchLimits;
    /// Returns the device's free memory, or `None` if the system does not report it.
    fn free_bytes(&self) -> Option<u64>;
    /// Returns the size to which generation may let the KV cache and the recurrent states grow.
    fn max_cache_bytes(&self) -> usize;

    fn pack_weight(&self, tensor: &Tensor, precision: Precision) -> Result<Self::Weight>;
    /// Packs weights that read the same input, for `linear_each`.
    fn pack_weights(&self, tensors: &[Tensor], precision: Precision) -> Result<Vec<Self::Weight>> {
        tensors.iter().map(|tensor| self.pack_weight(tensor, precision)).collect()
    }
    /// Packs `scale` times one of an adapter's f32 matrices.
    fn pack_lora(&self, tensor: &Tensor, scale: f64) -> Result<Self::Weight> {
        self.pack_weight(&(tensor * scale)?, Precision::F32)
    }
    fn to_matrix(&self, tensor: &Tensor) -> Result<Self::Matrix>;
    fn to_tensor(&self, matrix: &Self::Matrix) -> Result<Tensor>;
    /// Calls `visit` once, with all rows as one slice in main memory, and the stride between them.
    fn read_rows(&self, matrix: &Self::Matrix, visit: &mut dyn FnMut(&[f32], usize)) -> Result<()>;
    fn to_bf16(&self, x: &Self::Matrix) -> Result<Self::Bf16Matrix>;
    fn widen_bf16(&self, x: &Self::Bf16Matrix) -> Result<Self::Matrix>;
    fn zeros(&self, rows: usize, columns: usize) -> Result<Self::Matrix>;
    /// Returns a `[1, columns]` matrix in which every element is `value`.
    fn constant_row(&self, columns: usize, value: f32) -> Result<Self::Matrix> {
        self.to_matrix(&Tensor::full(value, (1, columns), &Device::Cpu)?)
    }

    /// Returns the same values in rows of `columns`, which must divide the present width or be a
    /// multiple of it.
    fn reshape(&self, x: Self::Matrix, columns: usize) -> Result<Self::Matrix>;
    /// Returns `[tokens, hidden_size]`: each token's row of the `[vocab_size, hidden_size]` table.
    fn embed(&self, table: &Self::Weight, tokens: &[u32]) -> Result<Self::Matrix>;
    /// Returns a matrix whose row `n` is row `rows[n]` of `x`.
    fn select_rows(&self, x: &Self::Matrix, rows: &[usize]) -> Result<Self::Matrix>;
    /// Adds row `n` of `x` to row `rows[n]` of `add_to`. This is the backward pass of `select_rows`.
    fn add_rows(
        &self,
        x: &Self::Matrix,
        rows: &[usize],
        add_to: Self::Matrix,
    ) -> Result<Self::Matrix>;
    /// Cuts `x` into matrices of these `widths`, which add up to its own.
    fn split_columns(&self, x: Self::Matrix, widths: &[usize]) -> Result<Vec<Self::Matrix>>;
    /// Puts `parts` side by side. This is the backward pass of `split_columns`.
    fn concat_columns(&self, parts: &[Self::Matrix]) -> Result<Self::Matrix>;
    /// Returns `x + y`.
    fn add(&self, x: Self::Matrix, y: &Self::Matrix) -> Result<Self::Matrix>;
    /// Returns `factor * x`.
    fn scale(&self, x: Self::Matrix, factor: f32) -> Result<Self::Matrix>;
    /// Returns the sum of the rows of `x * factors`, or of `x` alone, as an f32 vector.
    fn sum_rows(&self, x: &Self::Matrix, factors: Option<&Self::Matrix>) -> Result<Tensor>;
    /// Adds the `[1, columns]` bias to every row of `x`.
    fn add_bias(&self, x: Self::Matrix, bias: &Self::Matrix) -> Result<Self::Matrix>;
    /// Applies dropout. The backward pass is the same call on `dy`, with the same mask.
    fn dropout(
        &self,
        x: &Self::Matrix,
        mask: DropoutMask,
        add_to: Option<Self::Matrix>,
    ) -> Result<Self::Matrix>;

    /// Returns `y = x · weightᵀ`, from `[tokens, in_features]` to `[tokens, out_features]`.
    fn linear(
        &self,
        x: &Self::Matrix,
        weight: &Self::Weight,
        add_to: Option<Self::Matrix>,
    ) -> Result<Self::Matrix>;
    /// Returns `linear` of `x` for each of `weights`, which come from one call of `pack_weights`.
    /// `biases` has all of their biases in one row.
    fn linear_each(
        &self,
        x: &Self::Matrix,
        weights: &[&Self::Weight],
        biases: Option<&Self::Matrix>,
    ) -> Result<Vec<Self::Matrix>>;
    /// Returns `linear` of the final hidden states, always in f32.
    fn logits(&self, states: &Self::Matrix, lm_head: &Self::Weight) -> Result<Self::Matrix> {
        self.linear(states, lm_head, None)
    }
    /// Returns `dx = dy · weight`, from `[tokens, out_features]` to `[tokens, in_features]`.
    fn linear_backward(
        &self,
        dy: &Self::Matrix,
        weight: &Self::Weight,
        add_to: Option<Self::Matrix>,
    ) -> Result<Self::Matrix>;
    /// Returns `scale * dyᵀ · x`, the f32 gradient of a linear layer's weight.
    fn weight_grad(&self, dy: &Self::Matrix, x: &Self::Matrix, scale: f64) -> Result<Tensor>;

    /// Returns `y = x / sqrt(mean(x²) + eps) * weight`. `weight` is one row, and each part of a row
    /// of `x` that is as wide as it, such as a head, is normalised by itself.
    fn rms_norm(
        &self,
        x: &Self::Matrix,
        weight: &Self::Matrix,
        eps: f32,
        add_to: Option<Self::Matrix>,
    ) -> Result<Self::Matrix>;
    /// Returns `dx` for `rms_norm`.
    fn rms_norm_backward(
        &self,
        x: &Self::Matrix,
        weight: &Self::Matrix,
        eps: f32,
        dy: &Self::Matrix,
        add_to: Option<Self::Matrix>,
    ) -> Result<Self::Matrix>;

    /// Returns `[tokens, rotary_dim]`: the cosine of each pair's angle, and then the sines.
    fn rope_table(&self, rope: &Rope, batch: &TokenBatch) -> Result<Self::Matrix> {
        self.to_matrix(&rope_table_on_host(rope, batch)?)
    }
    /// Rotates the start of each head by its token's row of `rope_table`, in the queries and in any
    /// keys. `direction` is `1.0` in the forward pass and `-1.0` in the backward pass.
    fn apply_rope(
        &self,
        q: Self::Matrix,
        k: Option<Self::Matrix>,
        cos_sin: &Self::Matrix,
        head_dim: usize,
        direction: f32,
    ) -> Result<(Self::Matrix, Option<Self::Matrix>)>;

    /// Returns `y = activation(gate) * up`. All three have one shape.
    fn glu(
        &self,
        activation: Activation,
        gate: &Self::Matrix,
        up: &Self::Matrix,
    ) -> Result<Self::Matrix>;
    /// Returns `[d_gate, d_up]` for `glu`.
    fn glu_backward(
        &self,
        activation: Activation,
        gate: Self::Matrix,
        up: Self::Matrix,
        dy: Self::Matrix,
    ) -> Result<[Self::Matrix; 2]>;

    /// Returns `y = cap * tanh(x / cap)`.
    fn softcap(&self, x: Self::Matrix, cap: f32) -> Result<Self::Matrix>;
    /// Returns `dx` for `softcap`, from its output `y`.
    fn softcap_backward(
        &self,
        y: &Self::Matrix,
        cap: f32,
        dy: Self::Matrix,
    ) -> Result<Self::Matrix>;

    /// Takes the softmax of `inv_temperature * logits`, which are `[rows, vocab_size]`.
    ///
    /// Returns the log-probability of `tokens[n]` in each row `n`.
    fn log_probs(
        &self,
        logits: Self::Matrix,
        tokens: &[u32],
        inv_temperature: f32,
    ) -> Result<(Vec<f32>, Self::Softmax)>;
    fn probabilities(&self, softmax: &Self::Softmax) -> Result<Tensor>;
    /// Returns `dy * (one_hot(token) - probabilities)` for each row, which is the gradient of the
    /// scaled logits. `dy` is the gradient of each row's log-probability.
    fn log_probs_backward(
        &self,
        softmax: Self::Softmax,
        tokens: &[u32],
        dy: &[f32],
    ) -> Result<Self::Matrix>;

    /// Returns the log-probability of each of `tokens` in its row of `logits`. Unlike `log_probs`,
    /// it takes any number of tokens in a row, and keeps nothing for a backward pass.
    fn gather_log_probs(&self, logits: &Self::Matrix, tokens: &[RowToken]) -> Result<Vec<f32>>;

    /// Samples one token for each request. Returns `None` if the logits are NaN or overflow.
    fn sample(
        &self,
        logits: &Self::Matrix,
        requests: &SampleRequests,
    ) -> Result<Option<Vec<SampledToken>>>;

    /// Returns an empty KV cache, given the attention of each layer that has keys and values.
    fn new_kv_cache(
        &self,
        layers: Vec<Option<AttentionConfig>>,
        precision: Precision,
    ) -> Self::KvCache;
    fn new_recurrent_cache(&self, config: DeltaNetConfig) -> Box<dyn RecurrentCache<Self::Matrix>>;
}

fn rope_table_on_host(rope: &Rope, batch: &TokenBatch) -> Result<Tensor> {
    let width = rope.rotary_dim();
    let mut table = vec![0.0; batch.tokens.len() * width];
    for segment in &batch.segments {
        for row in segment.rows.clone() {
            let cos_sin = &mut table[row * width..][..width];
            rope.write_cos_sin(batch.positions[row], segment.is_long_context, cos_sin);
        }
    }
    Ok(Tensor::from_vec(table, (batch.tokens.len(), width), &Device::Cpu)?)
}

/// A KV cache, and causal attention over it. Prefill, decode and training all use the same calls.
///
/// `q`, the output and `dy` are `[tokens, num_heads * head_dim]`. `k` and `v` are
/// `[tokens, num_kv_heads * head_dim]`. `model/batch.rs` explains slots and segments.
pub trait KvCache<Matrix> {
    /// Lays out a batch. It must be called once for each batch, before the other methods.
    fn prepare(&mut self, batch: &TokenBatch) -> Result<()>;
    /// Gives up the memory of a slot that is no longer used.
    fn free_slot(&mut self, slot: usize);
    /// Forgets a layer's keys and values, when no later batch will attend to them.
    fn clear_layer(&mut self, layer: usize);
    /// Appends the batch's keys and values to the layer's cache.
    fn store(&mut self, batch: &TokenBatch, layer: usize, k: &Matrix, v: &Matrix) -> Result<()>;
    /// Returns `softmax(scale * q · kᵀ) · v` over the layer's cache, with its soft cap and sliding
    /// window. The batch must have been stored.
    fn attend(&mut self, batch: &TokenBatch, layer: usize, q: &Matrix) -> Result<Matrix>;
    /// Returns `[dq, dk, dv]`. Segment `n` of the batch must fill slot `n`, as it does in training.
    fn attend_backward(
        &mut self,
        batch: &TokenBatch,
        layer: usize,
        qkv: [&Matrix; 3],
        dy: &Matrix,
    ) -> Result<[Matrix; 3]>;
}

/// The batch sizes at which a back end is fast without wasting memory.
#[derive(Clone, Copy)]
pub struct BatchLimits {
    /// The most tokens in one forward pass.
    pub max_tokens: usize,
    /// The size that a training pass's saved activations should stay within.
    pub max_activation_bytes: u64,
    /// The most rows of logits that exist at once.
    pub max_logit_rows: usize,
    /// The most sequences that are decoded together.
    pub max_sequences: usize,
}

/// GELU's tanh approximation equals `x * sigmoid(LINEAR * x + CUBIC * x³)`.
mod gelu {
    /// This is `2 √(2 / π)`.
    pub const LINEAR: f32 = 1.595_769;
    pub const CUBIC: f32 = 0.044_715 * LINEAR;
}
