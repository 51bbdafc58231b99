//! The back end that is composed from candle's operations, and so runs on any device that candle has.
//!
//! GPUs use it. On the CPU it is the device `portable`, which tests hold the CPU's own kernels
//! against. [`Backend`] gives each operation's shapes and formula.

mod attention;
mod attention_layout;
mod recurrent_on_host;
mod sample;
mod weight;

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};
use candle_nn::ops;
use candle_nn::rotary_emb::rope_thd;

use self::attention::CandleKvCache;
use self::recurrent_on_host::RecurrentCacheOnHost;
use self::weight::CandleWeight;
use super::free_memory::device_free_bytes;
use super::sampling::{SampleRequests, SampledToken};
use super::{Backend, BatchLimits, DropoutMask, Precision, gelu};
use crate::model::batch::RowToken;
use crate::model::config::{Activation, AttentionConfig, DeltaNetConfig};

/// Runs a model on one candle device.
#[derive(Clone)]
pub struct CandleBackend {
    device: Device,
}

impl CandleBackend {
    pub fn new(device: Device) -> Self {
        Self { device }
    }

    /// Returns `tokens` as a `[rows, 1]` tensor, to gather or scatter one logit of each row.
    fn token_column(&self, tokens: &[u32]) -> Result<Tensor> {
        Ok(Tensor::from_slice(tokens, (tokens.len(), 1), &self.device)?)
    }
}

/// Uploads indices as a u32 tensor.
fn index_tensor(rows: impl IntoIterator<Item = usize>, device: &Device) -> Result<Tensor> {
    Ok(Tensor::from_iter(rows.into_iter().map(|row| row as u32), device)?)
}

fn add_optional(x: Tensor, add_to: Option<Tensor>) -> Result<Tensor> {
    match add_to {
        Some(add_to) => Ok((add_to + x)?),
        None => Ok(x),
    }
}

fn softcap(x: &Tensor, cap: f32) -> Result<Tensor> {
    Ok(((x / f64::from(cap))?.tanh()? * f64::from(cap))?)
}

/// Returns `dx` for `softcap`, from its output `y`.
fn softcap_backward(y: &Tensor, cap: f32, dy: &Tensor) -> Result<Tensor> {
    Ok((dy * (1.0 - (y / f64::from(cap))?.sqr()?)?)?)
}

impl Backend for CandleBackend {
    type Matrix = Tensor;
    type Bf16Matrix = Tensor;
    type Weight = CandleWeight;
    type Softmax = Tensor;
    type KvCache = CandleKvCache;
    type RecurrentCache = RecurrentCacheOnHost;

    fn limits(&self) -> BatchLimits {
        if self.device.is_cpu() {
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
        device_free_bytes(&self.device)
    }

    fn max_cache_bytes(&self) -> usize {
        if self.device.is_cpu() { 2 << 30 } else { 4 << 30 }
    }

    fn pack_weight(&self, tensor: &Tensor, precision: Precision) -> Result<CandleWeight> {
        CandleWeight::new(tensor, precision, &self.device)
    }

    fn to_matrix(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.to_device(&self.device)?.to_dtype(DType::F32)?)
    }

    fn to_tensor(&self, matrix: &Tensor) -> Result<Tensor> {
        Ok(matrix.clone())
    }

    fn read_rows(&self, matrix: &Tensor, visit: &mut dyn FnMut(&[f32], usize)) -> Result<()> {
        visit(&matrix.flatten_all()?.to_vec1()?, matrix.dim(1)?);
        Ok(())
    }

    fn to_bf16(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.to_dtype(DType::BF16)?)
    }

    fn widen_bf16(&self, x: &Tensor) -> Result<Tensor> {
        self.to_matrix(x)
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(Tensor::zeros((rows, columns), DType::F32, &self.device)?)
    }

    fn reshape(&self, x: Tensor, columns: usize) -> Result<Tensor> {
        Ok(x.reshape(((), columns))?)
    }

    fn embed(&self, table: &CandleWeight, tokens: &[u32]) -> Result<Tensor> {
        table.select_rows(&Tensor::new(tokens, &self.device)?)
    }

    fn select_rows(&self, x: &Tensor, rows: &[usize]) -> Result<Tensor> {
        Ok(x.index_select(&index_tensor(rows.iter().copied(), &self.device)?, 0)?)
    }

    fn add_rows(&self, x: &Tensor, rows: &[usize], add_to: Tensor) -> Result<Tensor> {
        Ok(add_to.index_add(&index_tensor(rows.iter().copied(), &self.device)?, x, 0)?)
    }

    fn split_columns(&self, x: Tensor, widths: &[usize]) -> Result<Vec<Tensor>> {
        let mut parts = vec![];
        let mut start = 0;
        for &width in widths {
            parts.push(x.narrow(1, start, width)?.contiguous()?);
            start += width;
        }
        Ok(parts)
    }

    fn concat_columns(&self, parts: &[Tensor]) -> Result<Tensor> {
        Ok(Tensor::cat(parts, 1)?.contiguous()?)
    }

    fn add(&self, x: Tensor, y: &Tensor) -> Result<Tensor> {
        Ok((x + y)?)
    }

    fn scale(&self, x: Tensor, factor: f32) -> Result<Tensor> {
        Ok((x * f64::from(factor))?)
    }

    fn sum_rows(&self, x: &Tensor, factors: Option<&Tensor>) -> Result<Tensor> {
        Ok(factors.map_or(Ok(x.clone()), |factors| x * factors)?.sum(0)?)
    }

    fn add_bias(&self, x: Tensor, bias: &Tensor) -> Result<Tensor> {
        Ok(x.broadcast_add(bias)?)
    }

    fn dropout(&self, x: &Tensor, mask: DropoutMask, add_to: Option<Tensor>) -> Result<Tensor> {
        let (rows, columns) = x.dims2()?;
        let kept = (0..rows).flat_map(|row| mask.kept_in_row(row).take(columns)).map(u8::from);
        let kept = Tensor::from_iter(kept, &self.device)?
            .reshape((rows, columns))?
            .to_dtype(DType::F32)?;
        add_optional(((x * kept)? * f64::from(mask.keep_scale()))?, add_to)
    }

    fn linear(&self, x: &Tensor, weight: &CandleWeight, add_to: Option<Tensor>) -> Result<Tensor> {
        add_optional(weight.forward(x)?, add_to)
    }

    fn linear_each(
        &self,
        x: &Tensor,
        weights: &[&CandleWeight],
        biases: Option<&Tensor>,
    ) -> Result<Vec<Tensor>> {
        let mut outputs = vec![];
        let mut first = 0;
        for weight in weights {
            let y = weight.forward(x)?;
            let width = y.dim(1)?;
            outputs.push(match biases {
                Some(biases) => y.broadcast_add(&biases.narrow(1, first, width)?)?,
                None => y,
            });
            first += width;
        }
        Ok(outputs)
    }

    fn linear_backward(
        &self,
        dy: &Tensor,
        weight: &CandleWeight,
        add_to: Option<Tensor>,
    ) -> Result<Tensor> {
        add_optional(weight.backward(dy)?, add_to)
    }

    fn weight_grad(&self, dy: &Tensor, x: &Tensor, scale: f64) -> Result<Tensor> {
        Ok((dy.t()?.matmul(x)? * scale)?)
    }

    fn rms_norm(
        &self,
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        add_to: Option<Tensor>,
    ) -> Result<Tensor> {
        let y = ops::rms_norm(&x.reshape(((), weight.dim(1)?))?, &weight.squeeze(0)?, eps)?;
        add_optional(y.reshape(x.shape())?, add_to)
    }

    fn rms_norm_backward(
        &self,
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        dy: &Tensor,
        add_to: Option<Tensor>,
    ) -> Result<Tensor> {
        let parts = x.reshape(((), weight.dim(1)?))?;
        let rms = (parts.sqr()?.mean_keepdim(1)? + f64::from(eps))?.sqrt()?;
        let normed = parts.broadcast_div(&rms)?;
        let d_normed = dy.reshape(parts.shape())?.broadcast_mul(weight)?;
        // Normalising removes the part of the gradient that only changes the row's length.
        let projection = normed.broadcast_mul(&(&d_normed * &normed)?.mean_keepdim(1)?)?;
        add_optional((d_normed - projection)?.broadcast_div(&rms)?.reshape(x.shape())?, add_to)
    }

    fn apply_rope(
        &self,
        q: Tensor,
        k: Option<Tensor>,
        cos_sin: &Tensor,
        head_dim: usize,
        direction: f32,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let rotate = |x: Tensor| apply_rope(&x, cos_sin, head_dim, direction);
        Ok((rotate(q)?, k.map(rotate).transpose()?))
    }

    fn glu(&self, activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        let activated = match activation {
            Activation::Silu => gate.silu()?,
            Activation::Sigmoid => ops::sigmoid(gate)?,
            // candle's own `gelu` loses the small values of negative inputs.
            Activation::GeluTanh => (ops::sigmoid(&gelu_inner(gate)?)? * gate)?,
        };
        Ok((activated * up)?)
    }

    fn glu_backward(
        &self,
        activation: Activation,
        gate: Tensor,
        up: Tensor,
        dy: Tensor,
    ) -> Result<[Tensor; 2]> {
        // SiLU and GELU are `gate * sigmoid(inner)`. For SiLU, `inner` is `gate` itself.
        let (inner, inner_grad) = match activation {
            Activation::Sigmoid => {
                let sigmoid = ops::sigmoid(&gate)?;
                let d_up = (dy * &sigmoid)?;
                return Ok([((&d_up * up)? * (1.0 - sigmoid)?)?, d_up]);
            }
            Activation::Silu => (gate.clone(), None),
            Activation::GeluTanh => {
                let inner_grad =
                    gate.sqr()?.affine((3.0 * gelu::CUBIC).into(), gelu::LINEAR.into())?;
                (gelu_inner(&gate)?, Some(inner_grad))
            }
        };
        let sigmoid = ops::sigmoid(&inner)?;
        let activated = (gate * &sigmoid)?;
        let mut through_sigmoid = (&activated * (1.0 - &sigmoid)?)?;
        if let Some(inner_grad) = inner_grad {
            through_sigmoid = (through_sigmoid * inner_grad)?;
        }
        Ok([((&dy * up)? * (sigmoid + through_sigmoid)?)?, (dy * activated)?])
    }

    fn softcap(&self, x: Tensor, cap: f32) -> Result<Tensor> {
        softcap(&x, cap)
    }

    fn softcap_backward(&self, y: &Tensor, cap: f32, dy: Tensor) -> Result<Tensor> {
        softcap_backward(y, cap, &dy)
    }

    fn log_probs(
        &self,
        logits: Tensor,
        tokens: &[u32],
        inv_temperature: f32,
    ) -> Result<(Vec<f32>, Tensor)> {
        let log_probs = ops::log_softmax(&(logits * f64::from(inv_temperature))?, D::Minus1)?;
        let of_tokens =
            log_probs.gather(&self.token_column(tokens)?, 1)?.flatten_all()?.to_vec1()?;
        Ok((of_tokens, log_probs.exp()?))
    }

    fn probabilities(&self, softmax: &Tensor) -> Result<Tensor> {
        Ok(softmax.clone())
    }

    fn log_probs_backward(
        &self,
        probabilities: Tensor,
        tokens: &[u32],
        dy: &[f32],
    ) -> Result<Tensor> {
        let dy = Tensor::from_slice(dy, (dy.len(), 1), &self.device)?;
        Ok(probabilities.broadcast_mul(&dy.neg()?)?.scatter_add(
            &self.token_column(tokens)?,
            &dy,
            1,
        )?)
    }

    fn gather_log_probs(&self, logits: &Tensor, tokens: &[RowToken]) -> Result<Vec<f32>> {
        let vocab_size = logits.dim(1)?;
        let indices =
            tokens.iter().map(|&RowToken { row, token }| row * vocab_size + token as usize);
        let log_probs = ops::log_softmax(logits, D::Minus1)?.flatten_all()?;
        Ok(log_probs.index_select(&index_tensor(indices, &self.device)?, 0)?.to_vec1()?)
    }

    fn sample(
        &self,
        logits: &Tensor,
        requests: &SampleRequests,
    ) -> Result<Option<Vec<SampledToken>>> {
        sample::sample(logits, requests)
    }

    fn new_kv_cache(
        &self,
        layers: Vec<Option<AttentionConfig>>,
        precision: Precision,
    ) -> CandleKvCache {
        let dtype = if precision.rounds_activations() { DType::BF16 } else { DType::F32 };
        CandleKvCache::new(layers, dtype, self.device.clone())
    }

    fn new_recurrent_cache(&self, config: DeltaNetConfig) -> RecurrentCacheOnHost {
        RecurrentCacheOnHost::new(config, self.device.clone())
    }
}

fn apply_rope(x: &Tensor, cos_sin: &Tensor, head_dim: usize, direction: f32) -> Result<Tensor> {
    let (tokens, rotary_dim) = cos_sin.dims2()?;
    let pairs = rotary_dim / 2;
    let cos = cos_sin.narrow(1, 0, pairs)?.contiguous()?;
    let sin = (cos_sin.narrow(1, pairs, pairs)? * f64::from(direction))?;
    let heads = x.reshape((1, tokens, (), head_dim))?;
    let mut rotated = rope_thd(&heads.narrow(3, 0, rotary_dim)?.contiguous()?, &cos, &sin)?;
    if rotary_dim < head_dim {
        let rest = heads.narrow(3, rotary_dim, head_dim - rotary_dim)?.contiguous()?;
        rotated = Tensor::cat(&[rotated, rest], 3)?;
    }
    Ok(rotated.reshape(x.shape())?)
}

/// Returns the argument of the sigmoid in GELU's tanh approximation.
fn gelu_inner(x: &Tensor) -> Result<Tensor> {
    Ok((x * x.sqr()?.affine(gelu::CUBIC.into(), gelu::LINEAR.into())?)?)
}
