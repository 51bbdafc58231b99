//! The back end for GPUs. candle keeps the device and its memory, and `ops` lists the steps on them.
//!
//! | Device     | Steps                                                                |
//! |------------|----------------------------------------------------------------------|
//! | `cuda:N`   | `fused`: the kernels in `cuda/`, and cuBLAS for the products         |
//! | `portable` | `fused`: the same kernels and launches, emulated on the CPU          |
//! | `metal`    | `composed`: candle's own operations, in f32                          |
//!
//! Activations are bf16, unless the model is f32 or the card cannot multiply bf16. Sums, logits and
//! trained weights are f32. [`Backend`] gives each operation's shapes and formula.

mod attention;
mod attention_layout;
pub mod composed;
pub mod fused;
mod kv_cache;
pub mod ops;
mod page_table;
mod row_map;
mod weight;

use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};

use self::composed::ComposedOps;
use self::fused::FusedKernels;
use self::kv_cache::PagedKvCache;
use self::ops::{GemmOutput, LazySoftmax, NO_TOKEN, TensorOps};
use self::row_map::{RowMap, index_tensor};
use self::weight::CandleWeight;
use super::free_memory::device_free_bytes;
use super::recurrent::RecurrentCache;
use super::sampling::{SampleRequests, SampledToken};
use super::{Backend, BatchLimits, DropoutMask, Precision};
use crate::model::batch::{RowToken, TokenBatch};
use crate::model::config::{Activation, AttentionConfig, DeltaNetConfig, Rope};

/// A matrix whose memory no other tensor covers, so whoever has the only `Arc` may overwrite it.
pub type DeviceMatrix = Arc<Tensor>;

/// Returns the steps that suit `device`, for a model of this `precision`.
pub fn tensor_ops(device: Device, precision: Precision) -> Result<Arc<dyn TensorOps>> {
    Ok(if device.is_metal() {
        Arc::new(ComposedOps::new(device)?)
    } else {
        Arc::new(FusedKernels::new(device, precision)?)
    })
}

/// Runs a model on one candle device.
#[derive(Clone)]
pub struct CandleBackend {
    ops: Arc<dyn TensorOps>,
}

impl CandleBackend {
    pub fn new(ops: Arc<dyn TensorOps>) -> Self {
        Self { ops }
    }

    /// Returns a tensor that may be overwritten. It is a copy if `x` is shared.
    fn exclusive(&self, x: DeviceMatrix) -> Result<Tensor> {
        Arc::try_unwrap(x).or_else(|shared| self.ops.combine(&shared, 1.0, None, shared.dtype()))
    }

    fn converted(&self, x: &DeviceMatrix, dtype: DType) -> Result<DeviceMatrix> {
        if x.dtype() == dtype { Ok(x.clone()) } else { self.ops.cast(x, dtype).map(Arc::new) }
    }

    fn gemm_output(&self, add_to: Option<DeviceMatrix>) -> Result<GemmOutput> {
        Ok(match add_to {
            Some(sum) => GemmOutput::AddTo(self.exclusive(sum)?),
            None => GemmOutput::New(self.ops.activation_dtype()),
        })
    }
}

impl Backend for CandleBackend {
    type Matrix = DeviceMatrix;
    type Bf16Matrix = DeviceMatrix;
    type Weight = CandleWeight;
    type Softmax = LazySoftmax;
    type KvCache = PagedKvCache;

    fn limits(&self) -> BatchLimits {
        if self.ops.device().is_cpu() {
            BatchLimits {
                max_tokens: 1024,
                max_activation_bytes: 640 << 20,
                max_logit_rows: 128,
                max_sequences: 64,
            }
        } else {
            BatchLimits {
                max_tokens: 4096,
                max_activation_bytes: u64::MAX,
                max_logit_rows: 1024,
                max_sequences: 256,
            }
        }
    }

    fn free_bytes(&self) -> Option<u64> {
        device_free_bytes(self.ops.device())
    }

    /// On a GPU this is a third of the free memory. The pools are copied when they grow, and a pass
    /// needs room too.
    fn max_cache_bytes(&self) -> usize {
        let free_bytes = self.free_bytes().filter(|_| !self.ops.device().is_cpu());
        free_bytes.map_or(2 << 30, |bytes| bytes as usize / 3)
    }

    fn pack_weight(&self, tensor: &Tensor, precision: Precision) -> Result<CandleWeight> {
        self.pack_weights(std::slice::from_ref(tensor), precision)?
            .pop()
            .context("no weight was packed")
    }

    fn pack_weights(&self, tensors: &[Tensor], precision: Precision) -> Result<Vec<CandleWeight>> {
        CandleWeight::pack_each(&*self.ops, tensors, precision)
    }

    fn pack_lora(&self, tensor: &Tensor, scale: f64) -> Result<CandleWeight> {
        let on_device = tensor.to_device(self.ops.device())?.contiguous()?;
        self.ops
            .combine(&on_device, scale as f32, None, self.ops.activation_dtype())
            .map(CandleWeight::from_values)
    }

    fn to_matrix(&self, tensor: &Tensor) -> Result<DeviceMatrix> {
        let widened = tensor.to_dtype(DType::F32)?.contiguous()?;
        if widened.device().same_device(self.ops.device()) {
            return self.ops.combine(&widened, 1.0, None, DType::F32).map(Arc::new);
        }
        Ok(widened.to_device(self.ops.device())?.into())
    }

    fn to_tensor(&self, matrix: &DeviceMatrix) -> Result<Tensor> {
        self.ops.combine(matrix, 1.0, None, DType::F32)
    }

    fn read_rows(&self, matrix: &DeviceMatrix, visit: &mut dyn FnMut(&[f32], usize)) -> Result<()> {
        visit(&self.to_tensor(matrix)?.flatten_all()?.to_vec1()?, matrix.dim(1)?);
        Ok(())
    }

    fn to_bf16(&self, x: &DeviceMatrix) -> Result<DeviceMatrix> {
        self.converted(x, DType::BF16)
    }

    fn widen_bf16(&self, x: &DeviceMatrix) -> Result<DeviceMatrix> {
        self.converted(x, self.ops.activation_dtype())
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<DeviceMatrix> {
        self.ops.zeros((rows, columns), self.ops.activation_dtype()).map(Arc::new)
    }

    fn constant_row(&self, columns: usize, value: f32) -> Result<DeviceMatrix> {
        Ok((self.ops.zeros((1, columns), DType::F32)? + f64::from(value))?.into())
    }

    fn reshape(&self, x: DeviceMatrix, columns: usize) -> Result<DeviceMatrix> {
        let whole = if x.is_contiguous() {
            self.exclusive(x)?
        } else {
            self.ops.combine(&x, 1.0, None, x.dtype())?
        };
        Ok(whole.reshape(((), columns))?.into())
    }

    fn embed(&self, table: &CandleWeight, tokens: &[u32]) -> Result<DeviceMatrix> {
        table.select_rows(&*self.ops, &Tensor::new(tokens, self.ops.device())?).map(Arc::new)
    }

    fn select_rows(&self, x: &DeviceMatrix, rows: &[usize]) -> Result<DeviceMatrix> {
        if rows.iter().copied().eq(0..x.dim(0)?) {
            return Ok(x.clone());
        }
        self.ops
            .select_rows(x, &index_tensor(rows.iter().copied(), self.ops.device())?, x.dtype())
            .map(Arc::new)
    }

    fn add_rows(
        &self,
        x: &DeviceMatrix,
        rows: &[usize],
        add_to: DeviceMatrix,
    ) -> Result<DeviceMatrix> {
        self.ops
            .add_rows(x, &RowMap::new(rows.to_vec(), self.ops.device())?, self.exclusive(add_to)?)
            .map(Arc::new)
    }

    fn split_columns(&self, x: DeviceMatrix, widths: &[usize]) -> Result<Vec<DeviceMatrix>> {
        let whole = self.exclusive(x)?;
        let mut first = 0;
        let take_columns = |&width: &usize| {
            first += width;
            Ok(whole.narrow(1, first - width, width)?.into())
        };
        widths.iter().map(take_columns).collect()
    }

    fn concat_columns(&self, parts: &[DeviceMatrix]) -> Result<DeviceMatrix> {
        self.ops
            .concat(&Vec::from_iter(parts.iter().map(Arc::as_ref)), 1, parts[0].dtype())
            .map(Arc::new)
    }

    fn add(&self, x: DeviceMatrix, y: &DeviceMatrix) -> Result<DeviceMatrix> {
        self.ops.combine(&x, 1.0, Some(y), x.dtype()).map(Arc::new)
    }

    fn scale(&self, x: DeviceMatrix, factor: f32) -> Result<DeviceMatrix> {
        self.ops.combine(&x, factor, None, x.dtype()).map(Arc::new)
    }

    fn sum_rows(&self, x: &DeviceMatrix, factors: Option<&DeviceMatrix>) -> Result<Tensor> {
        self.ops.sum_rows(x, factors.map(Arc::as_ref))
    }

    fn add_bias(&self, x: DeviceMatrix, bias: &DeviceMatrix) -> Result<DeviceMatrix> {
        self.add(x, bias)
    }

    fn dropout(
        &self,
        x: &DeviceMatrix,
        mask: DropoutMask,
        add_to: Option<DeviceMatrix>,
    ) -> Result<DeviceMatrix> {
        self.ops.dropout(x, mask, add_to.as_deref()).map(Arc::new)
    }

    fn linear(
        &self,
        x: &DeviceMatrix,
        weight: &CandleWeight,
        add_to: Option<DeviceMatrix>,
    ) -> Result<DeviceMatrix> {
        weight.forward(&*self.ops, x, self.gemm_output(add_to)?).map(Arc::new)
    }

    fn linear_each(
        &self,
        x: &DeviceMatrix,
        weights: &[&CandleWeight],
        biases: Option<&DeviceMatrix>,
    ) -> Result<Vec<DeviceMatrix>> {
        let widths = Vec::from_iter(weights.iter().map(|weight| weight.out_features()));
        let mut y = match weights[0] {
            CandleWeight::Float { stack, .. } => {
                self.linear(x, &CandleWeight::from_values(stack.clone()), None)?
            }
            CandleWeight::Quantized(_) => {
                let parts: Vec<_> = weights
                    .iter()
                    .map(|weight| self.linear(x, weight, None))
                    .collect::<Result<_>>()?;
                if biases.is_none() {
                    return Ok(parts);
                }
                self.concat_columns(&parts)?
            }
        };
        if let Some(biases) = biases {
            y = self.add_bias(y, biases)?;
        }
        self.split_columns(y, &widths)
    }

    fn logits(&self, states: &DeviceMatrix, lm_head: &CandleWeight) -> Result<DeviceMatrix> {
        lm_head.forward(&*self.ops, states, GemmOutput::New(DType::F32)).map(Arc::new)
    }

    fn linear_backward(
        &self,
        dy: &DeviceMatrix,
        weight: &CandleWeight,
        add_to: Option<DeviceMatrix>,
    ) -> Result<DeviceMatrix> {
        weight.backward(&*self.ops, dy, self.gemm_output(add_to)?).map(Arc::new)
    }

    fn weight_grad(&self, dy: &DeviceMatrix, x: &DeviceMatrix, scale: f64) -> Result<Tensor> {
        self.ops.gemm(&dy.t()?, x, scale as f32, GemmOutput::New(DType::F32))
    }

    fn rms_norm(
        &self,
        x: &DeviceMatrix,
        weight: &DeviceMatrix,
        eps: f32,
        add_to: Option<DeviceMatrix>,
    ) -> Result<DeviceMatrix> {
        self.ops.rms_norm(x, weight, eps, add_to.as_deref()).map(Arc::new)
    }

    fn rms_norm_backward(
        &self,
        x: &DeviceMatrix,
        weight: &DeviceMatrix,
        eps: f32,
        dy: &DeviceMatrix,
        add_to: Option<DeviceMatrix>,
    ) -> Result<DeviceMatrix> {
        self.ops.rms_norm_backward(x, weight, eps, dy, add_to.as_deref()).map(Arc::new)
    }

    fn rope_table(&self, rope: &Rope, batch: &TokenBatch) -> Result<DeviceMatrix> {
        self.ops.rope_table(rope, batch).map(Arc::new)
    }

    fn apply_rope(
        &self,
        q: DeviceMatrix,
        k: Option<DeviceMatrix>,
        cos_sin: &DeviceMatrix,
        head_dim: usize,
        direction: f32,
    ) -> Result<(DeviceMatrix, Option<DeviceMatrix>)> {
        let (q, k) = self.ops.apply_rope(&q, k.as_deref(), cos_sin, head_dim, direction)?;
        Ok((q.into(), k.map(Arc::new)))
    }

    fn glu(
        &self,
        activation: Activation,
        gate: &DeviceMatrix,
        up: &DeviceMatrix,
    ) -> Result<DeviceMatrix> {
        self.ops.glu(activation, gate, up).map(Arc::new)
    }

    fn glu_backward(
        &self,
        activation: Activation,
        gate: DeviceMatrix,
        up: DeviceMatrix,
        dy: DeviceMatrix,
    ) -> Result<[DeviceMatrix; 2]> {
        Ok(self.ops.glu_backward(activation, &gate, &up, &dy)?.map(Arc::new))
    }

    fn softcap(&self, x: DeviceMatrix, cap: f32) -> Result<DeviceMatrix> {
        self.ops.softcap(&x, cap).map(Arc::new)
    }

    fn softcap_backward(
        &self,
        y: &DeviceMatrix,
        cap: f32,
        dy: DeviceMatrix,
    ) -> Result<DeviceMatrix> {
        self.ops.softcap_backward(y, cap, &dy).map(Arc::new)
    }

    fn log_probs(
        &self,
        logits: DeviceMatrix,
        tokens: &[u32],
        inv_temperature: f32,
    ) -> Result<(Vec<f32>, LazySoftmax)> {
        let softmax = self.ops.softmax(logits, inv_temperature)?;
        let tokens =
            Vec::from_iter(tokens.iter().enumerate().map(|(row, &token)| RowToken { row, token }));
        Ok((self.ops.gather_log_probs(&softmax, &tokens)?, softmax))
    }

    fn probabilities(&self, softmax: &LazySoftmax) -> Result<Tensor> {
        // Without a token, the gradient is the probabilities times `-dy`.
        let rows = softmax.logits.dim(0)?;
        self.ops.log_probs_backward(softmax, &vec![NO_TOKEN; rows], &vec![-1.0; rows], DType::F32)
    }

    fn log_probs_backward(
        &self,
        softmax: LazySoftmax,
        tokens: &[u32],
        dy: &[f32],
    ) -> Result<DeviceMatrix> {
        self.ops.log_probs_backward(&softmax, tokens, dy, self.ops.activation_dtype()).map(Arc::new)
    }

    fn gather_log_probs(&self, logits: &DeviceMatrix, tokens: &[RowToken]) -> Result<Vec<f32>> {
        self.ops.gather_log_probs(&self.ops.softmax(logits.clone(), 1.0)?, tokens)
    }

    fn sample(
        &self,
        logits: &DeviceMatrix,
        requests: &SampleRequests,
    ) -> Result<Option<Vec<SampledToken>>> {
        self.ops.sample(logits, requests)
    }

    fn new_kv_cache(
        &self,
        layers: Vec<Option<AttentionConfig>>,
        precision: Precision,
    ) -> PagedKvCache {
        let dtype = if precision.rounds_activations() { DType::BF16 } else { DType::F32 };
        PagedKvCache::new(self.ops.clone(), layers, dtype)
    }

    fn new_recurrent_cache(&self, config: DeltaNetConfig) -> Box<dyn RecurrentCache<DeviceMatrix>> {
        self.ops.new_recurrent_cache(config)
    }
}
