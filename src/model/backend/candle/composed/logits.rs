//! Log-probabilities and their gradient.

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::{ComposedOps, sample};
use crate::model::backend::candle::DeviceMatrix;
use crate::model::backend::candle::ops::{LazySoftmax, LogitOps};
use crate::model::backend::candle::row_map::index_tensor;
use crate::model::backend::sampling::{SampleRequests, SampledToken};
use crate::model::batch::RowToken;

fn all_log_probs(softmax: &LazySoftmax) -> Result<Tensor> {
    Ok((&*softmax.logits * f64::from(softmax.inv_temperature))?
        .broadcast_sub(&softmax.normalizers)?)
}

impl LogitOps for ComposedOps {
    fn softmax(&self, logits: DeviceMatrix, inv_temperature: f32) -> Result<LazySoftmax> {
        let normalizers = (&*logits * f64::from(inv_temperature))?.log_sum_exp(1)?.unsqueeze(1)?;
        Ok(LazySoftmax { logits, inv_temperature, normalizers })
    }

    fn gather_log_probs(&self, softmax: &LazySoftmax, tokens: &[RowToken]) -> Result<Vec<f32>> {
        let vocab_size = softmax.logits.dim(1)?;
        let indices =
            tokens.iter().map(|&RowToken { row, token }| row * vocab_size + token as usize);
        let log_probs = all_log_probs(softmax)?.flatten_all()?;
        Ok(log_probs.index_select(&index_tensor(indices, &self.device)?, 0)?.to_vec1()?)
    }

    fn log_probs_backward(
        &self,
        softmax: &LazySoftmax,
        tokens: &[u32],
        dy: &[f32],
        dtype: DType,
    ) -> Result<Tensor> {
        let vocabulary = Tensor::arange(0, softmax.logits.dim(1)? as u32, &self.device)?;
        let one_hot = vocabulary.broadcast_eq(&Tensor::new(tokens, &self.device)?.unsqueeze(1)?)?;
        let difference = (one_hot.to_dtype(DType::F32)? - all_log_probs(softmax)?.exp()?)?;
        Ok(difference
            .broadcast_mul(&Tensor::new(dy, &self.device)?.unsqueeze(1)?)?
            .to_dtype(dtype)?)
    }

    fn sample(
        &self,
        logits: &Tensor,
        requests: &SampleRequests,
    ) -> Result<Option<Vec<SampledToken>>> {
        sample::sample(logits, requests)
    }
}
