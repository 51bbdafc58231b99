//! The steps from which the candle back end is built, each on tensors that are on its device.
//!
//! `fused` has a kernel for each, and `composed` has all but paged attention in candle's own
//! operations. A step that is named after a method of [`Backend`] has its formula there.
//!
//! A matrix is f32 or bf16, and may be a view of some columns of another. A result has the dtype of
//! the step's first input, or of `dy`, unless a `dtype` is given. Only a tensor that is passed by value
//! may be overwritten.
//!
//! [`Backend`]: crate::model::backend::Backend

use std::ops::Range;

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};

use super::DeviceMatrix;
use super::attention_layout::{PaddedBlock, PagedQueries};
use super::row_map::RowMap;
use super::weight::QuantizedTensors;
use crate::model::backend::DropoutMask;
use crate::model::backend::recurrent::RecurrentCache;
use crate::model::backend::sampling::{SampleRequests, SampledToken};
use crate::model::batch::{RowToken, TokenBatch};
use crate::model::config::{Activation, AttentionConfig, DeltaNetConfig, Rope};

pub trait TensorOps:
    MatrixOps + RowOps + LogitOps + AttentionOps + OptimiserOps + Send + Sync
{
    fn new_recurrent_cache(&self, config: DeltaNetConfig) -> Box<dyn RecurrentCache<DeviceMatrix>>;
}

/// Memory, copies and products.
pub trait MatrixOps {
    fn device(&self) -> &Device;
    fn activation_dtype(&self) -> DType;
    /// Returns whether `gemm` takes a weight of this dtype without first making a copy of it.
    fn multiplies(&self, dtype: DType) -> bool;
    /// Returns a matrix of arbitrary values, for the caller to overwrite.
    fn empty(&self, shape: (usize, usize), dtype: DType) -> Result<Tensor>;
    fn zeros(&self, shape: (usize, usize), dtype: DType) -> Result<Tensor> {
        Ok(Tensor::zeros(shape, dtype, self.device())?)
    }
    /// Returns `scale * x + other` in new memory. `other` may have a single row.
    fn combine(
        &self,
        x: &Tensor,
        scale: f32,
        other: Option<&Tensor>,
        dtype: DType,
    ) -> Result<Tensor>;
    fn concat(&self, parts: &[&Tensor], dim: usize, dtype: DType) -> Result<Tensor>;
    /// Returns `scale * a · b`, for two matrices or two stacks of them. Either may be transposed.
    fn gemm(&self, a: &Tensor, b: &Tensor, scale: f32, out: GemmOutput) -> Result<Tensor>;
    fn select_rows(&self, x: &Tensor, rows: &Tensor, dtype: DType) -> Result<Tensor>;
    fn add_rows(&self, x: &Tensor, rows: &RowMap, add_to: Tensor) -> Result<Tensor>;
    fn sum_rows(&self, x: &Tensor, factors: Option<&Tensor>) -> Result<Tensor>;
    /// Returns rows of a quantised weight, in the dtype of activations.
    fn dequantize(&self, weight: &QuantizedTensors, rows: WeightRows) -> Result<Tensor>;

    /// Returns `x` in `dtype`, and copies it only if it has another.
    fn cast(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        if x.dtype() == dtype { Ok(x.clone()) } else { self.combine(x, 1.0, None, dtype) }
    }
}

pub enum GemmOutput {
    New(DType),
    AddTo(Tensor),
}

pub enum WeightRows<'a> {
    Range(Range<usize>),
    Indices(&'a Tensor),
}

/// The steps that work on each row by itself.
pub trait RowOps {
    fn dropout(&self, x: &Tensor, mask: DropoutMask, add_to: Option<&Tensor>) -> Result<Tensor>;
    fn rms_norm(
        &self,
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        add_to: Option<&Tensor>,
    ) -> Result<Tensor>;
    fn rms_norm_backward(
        &self,
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        dy: &Tensor,
        add_to: Option<&Tensor>,
    ) -> Result<Tensor>;
    fn rope_table(&self, rope: &Rope, batch: &TokenBatch) -> Result<Tensor>;
    fn apply_rope(
        &self,
        q: &Tensor,
        k: Option<&Tensor>,
        cos_sin: &Tensor,
        head_dim: usize,
        direction: f32,
    ) -> Result<(Tensor, Option<Tensor>)>;
    fn glu(&self, activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Tensor>;
    fn glu_backward(
        &self,
        activation: Activation,
        gate: &Tensor,
        up: &Tensor,
        dy: &Tensor,
    ) -> Result<[Tensor; 2]>;
    fn softcap(&self, x: &Tensor, cap: f32) -> Result<Tensor>;
    fn softcap_backward(&self, y: &Tensor, cap: f32, dy: &Tensor) -> Result<Tensor>;
}

/// `softmax(inv_temperature * logits)`, which is never held as a matrix.
pub struct LazySoftmax {
    pub logits: DeviceMatrix,
    pub inv_temperature: f32,
    /// Each row's `log_sum_exp(inv_temperature * logits)`, as `[rows, 1]`.
    pub normalizers: Tensor,
}

/// A token that is in no vocabulary.
pub const NO_TOKEN: u32 = u32::MAX;

pub trait LogitOps {
    fn softmax(&self, logits: DeviceMatrix, inv_temperature: f32) -> Result<LazySoftmax>;
    fn gather_log_probs(&self, softmax: &LazySoftmax, tokens: &[RowToken]) -> Result<Vec<f32>>;
    fn log_probs_backward(
        &self,
        softmax: &LazySoftmax,
        tokens: &[u32],
        dy: &[f32],
        dtype: DType,
    ) -> Result<Tensor>;
    fn sample(
        &self,
        logits: &Tensor,
        requests: &SampleRequests,
    ) -> Result<Option<Vec<SampledToken>>>;
}

/// The steps around attention's products. `attention.rs` has the shapes.
pub trait AttentionOps {
    /// Writes row `n` of the keys and of the values to row `rows[n]` of their pools, in place.
    fn store_kv(&self, pools: &[Tensor; 2], kv: [&Tensor; 2], rows: &Tensor) -> Result<()>;
    /// Returns the `rows` of `x`, which are `length` for each tile, as `[tiles * heads * length, head_dim]`
    /// in the dtype of activations.
    fn gather_heads(
        &self,
        x: &Tensor,
        rows: &RowMap,
        length: usize,
        head_dim: usize,
    ) -> Result<Tensor>;
    /// Adds what has the shape of the result of `gather_heads` to the rows that it came from.
    fn scatter_heads(
        &self,
        padded: &Tensor,
        rows: &RowMap,
        length: usize,
        add_to: Tensor,
    ) -> Result<Tensor>;
    /// Turns `[tiles * num_heads * query_len, context_len]` products into probabilities, in the dtype of
    /// activations.
    fn masked_softmax(
        &self,
        scores: &Tensor,
        block: &PaddedBlock,
        config: &AttentionConfig,
    ) -> Result<Tensor>;
    /// Returns `[probs, d_scores]`, in the dtype of activations.
    fn masked_softmax_backward(
        &self,
        scores: &Tensor,
        d_probs: &Tensor,
        block: &PaddedBlock,
        config: &AttentionConfig,
    ) -> Result<[Tensor; 2]>;

    fn has_paged_attention(&self, _config: &AttentionConfig) -> bool {
        false
    }
    /// Attends from single tokens straight to the pools, and writes their rows of `y`.
    fn paged_attention(
        &self,
        _y: Tensor,
        _q: &Tensor,
        _pools: &[Tensor; 2],
        _queries: &PagedQueries,
        _config: &AttentionConfig,
    ) -> Result<Tensor> {
        bail!("this device has no paged attention")
    }
}

/// The scalars in one weight's AdamW update at one step. `train/adamw.rs` has the formulas.
#[derive(Clone, Copy)]
pub struct AdamStepScalars {
    /// The factor that clips the gradient.
    pub clip_coef: f32,
    /// `lr / (1 - beta1^t)`
    pub step_size: f32,
    /// `1 - lr * weight_decay`
    pub decay_factor: f32,
    pub one_minus_beta1: f32,
    pub one_minus_beta2: f32,
    /// `sqrt(1 - beta2^t)`
    pub bias_correction2_sqrt: f32,
    pub eps: f32,
}

/// These take contiguous f32 tensors of any shape.
pub trait OptimiserOps {
    /// Returns the sum of the squares of each, in one copy from the device.
    fn squared_norms(&self, grads: &[Tensor]) -> Result<Vec<f32>>;
    /// Returns the new weight, and updates `[exp_avg, exp_avg_sq]`, whose memory must not be shared.
    fn adamw_step(
        &self,
        weight: &Tensor,
        grad: &Tensor,
        moments: &mut [Tensor; 2],
        scalars: AdamStepScalars,
    ) -> Result<Tensor>;
}
