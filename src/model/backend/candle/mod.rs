//! The layer operations composed from candle's own, so that they run on any device that it has.

mod attention;
mod sample;

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};
use candle_nn::ops;

use self::attention::PooledAttention;
use crate::model::backend::{Backend, BatchLimits, DropoutMask, Precision};
use crate::model::config::AttentionConfig;
use crate::model::generate::{SampleRequests, SampledToken};

pub struct CandleBackend {
    device: Device,
}

impl CandleBackend {
    pub fn new(device: Device) -> Self {
        Self { device }
    }

    fn column(&self, tokens: &[u32]) -> Result<Tensor> {
        Ok(Tensor::from_slice(tokens, (tokens.len(), 1), &self.device)?)
    }
}

fn indices(rows: impl IntoIterator<Item = usize>, device: &Device) -> Result<Tensor> {
    Ok(Tensor::from_iter(rows.into_iter().map(|row| row as u32), device)?)
}

fn added(x: Tensor, onto: Option<Tensor>) -> Result<Tensor> {
    match onto {
        Some(onto) => Ok((onto + x)?),
        None => Ok(x),
    }
}

fn product(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    Ok(x.to_dtype(weight.dtype())?.matmul(weight)?.to_dtype(DType::F32)?)
}

impl Backend for CandleBackend {
    type Matrix = Tensor;
    type Weight = Tensor;
    type KvCache = PooledAttention;

    fn limits(&self) -> BatchLimits {
        if self.device.is_cpu() {
            BatchLimits {
                max_tokens: 1024,
                max_logit_rows: 128,
                max_sequences: 64,
                max_kv_cache_bytes: 2 << 30,
            }
        } else {
            BatchLimits {
                max_tokens: 4096,
                max_logit_rows: 1024,
                max_sequences: 256,
                max_kv_cache_bytes: 4 << 30,
            }
        }
    }

    fn free_bytes(&self) -> Option<u64> {
        crate::model::device::free_bytes(&self.device)
    }

    fn pack_weight(&self, tensor: &Tensor, precision: Precision) -> Result<Tensor> {
        let tensor = tensor.to_device(&self.device)?;
        Ok(match precision {
            Precision::F32 => tensor.to_dtype(DType::F32)?,
            // candle cannot multiply bf16 on the CPU, so there the weights are only rounded.
            Precision::Bf16 if self.device.is_cpu() => {
                tensor.to_dtype(DType::BF16)?.to_dtype(DType::F32)?
            }
            Precision::Bf16 => tensor.to_dtype(DType::BF16)?,
        })
    }

    fn to_matrix(&self, tensor: &Tensor) -> Result<Tensor> {
        self.pack_weight(tensor, Precision::F32)
    }

    fn to_tensor(&self, matrix: &Tensor) -> Result<Tensor> {
        Ok(matrix.clone())
    }

    fn read_rows(&self, matrix: &Tensor, visit: &mut dyn FnMut(&[f32], usize)) -> Result<()> {
        visit(&matrix.flatten_all()?.to_vec1()?, matrix.dim(1)?);
        Ok(())
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Tensor> {
        Ok(Tensor::zeros((rows, columns), DType::F32, &self.device)?)
    }

    fn reshape(&self, x: &Tensor, columns: usize) -> Result<Tensor> {
        Ok(x.reshape(((), columns))?)
    }

    fn embed(&self, table: &Tensor, tokens: &[u32]) -> Result<Tensor> {
        Ok(table.index_select(&Tensor::new(tokens, &self.device)?, 0)?.to_dtype(DType::F32)?)
    }

    fn select_rows(&self, x: &Tensor, rows: &[usize]) -> Result<Tensor> {
        Ok(x.index_select(&indices(rows.iter().copied(), &self.device)?, 0)?)
    }

    fn add_rows(&self, x: &Tensor, rows: &[usize], onto: Tensor) -> Result<Tensor> {
        Ok(onto.index_add(&indices(rows.iter().copied(), &self.device)?, x, 0)?)
    }

    fn add_bias(&self, x: Tensor, bias: &Tensor) -> Result<Tensor> {
        Ok(x.broadcast_add(bias)?)
    }

    fn dropout(&self, x: &Tensor, mask: DropoutMask, onto: Option<Tensor>) -> Result<Tensor> {
        let (rows, columns) = x.dims2()?;
        let lines =
            Tensor::from_iter((0..rows).flat_map(|row| mask.row_coefficients(row)), &self.device)?
                .reshape((rows, 2))?;
        let (offset, slope) = (lines.narrow(1, 0, 1)?, lines.narrow(1, 1, 1)?);
        let heights = slope
            .broadcast_mul(&Tensor::new(mask.column_values(columns), &self.device)?)?
            .broadcast_add(&offset)?;
        let kept = (&heights - heights.floor()?)?.ge(mask.rate)?.to_dtype(DType::F32)?;
        added(((x * kept)? * f64::from(mask.keep_scale()))?, onto)
    }

    fn linear(&self, x: &Tensor, weight: &Tensor, onto: Option<Tensor>) -> Result<Tensor> {
        added(product(x, &weight.t()?)?, onto)
    }

    fn linear_backward(
        &self,
        dy: &Tensor,
        weight: &Tensor,
        onto: Option<Tensor>,
    ) -> Result<Tensor> {
        added(product(dy, weight)?, onto)
    }

    fn weight_grad(&self, dy: &Tensor, x: &Tensor) -> Result<Tensor> {
        Ok(dy.t()?.matmul(x)?)
    }

    fn rms_norm(&self, x: &Tensor, gain: &Tensor, epsilon: f32) -> Result<Tensor> {
        Ok(ops::rms_norm(x, &gain.squeeze(0)?, epsilon)?)
    }

    fn rms_norm_backward(
        &self,
        x: &Tensor,
        gain: &Tensor,
        epsilon: f32,
        dy: &Tensor,
        onto: Tensor,
    ) -> Result<Tensor> {
        let rms = (x.sqr()?.mean_keepdim(1)? + f64::from(epsilon))?.sqrt()?;
        let unit = x.broadcast_div(&rms)?;
        let d_unit = dy.broadcast_mul(gain)?;
        let along = unit.broadcast_mul(&(&d_unit * &unit)?.mean_keepdim(1)?)?;
        Ok((onto + (d_unit - along)?.broadcast_div(&rms)?)?)
    }

    fn swiglu(&self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        Ok((gate.silu()? * up)?)
    }

    fn swiglu_backward(&self, gate: Tensor, up: Tensor, dy: &Tensor) -> Result<[Tensor; 2]> {
        let sigmoid = ops::sigmoid(&gate)?;
        let silu = (gate * &sigmoid)?;
        let slope = (&sigmoid + (&silu * (1.0 - &sigmoid)?)?)?;
        Ok([((dy * up)? * slope)?, (dy * silu)?])
    }

    fn log_probs(
        &self,
        logits: Tensor,
        tokens: &[u32],
        sharpness: f32,
    ) -> Result<(Vec<f32>, Tensor)> {
        let all = ops::log_softmax(&(logits * f64::from(sharpness))?, D::Minus1)?;
        Ok((all.gather(&self.column(tokens)?, 1)?.flatten_all()?.to_vec1()?, all.exp()?))
    }

    fn log_probs_backward(
        &self,
        probabilities: Tensor,
        tokens: &[u32],
        dy: &[f32],
    ) -> Result<Tensor> {
        let dy = Tensor::from_slice(dy, (dy.len(), 1), &self.device)?;
        Ok(probabilities.broadcast_mul(&dy.neg()?)?.scatter_add(&self.column(tokens)?, &dy, 1)?)
    }

    fn sample(&self, logits: &Tensor, asks: &SampleRequests) -> Result<Option<Vec<SampledToken>>> {
        sample::sample(logits, asks)
    }

    fn new_kv_cache(&self, heads: &AttentionConfig, layers: usize) -> PooledAttention {
        PooledAttention::new(heads.clone(), layers, self.device.clone())
    }
}
