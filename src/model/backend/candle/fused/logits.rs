//! Log-probabilities, their gradient, and sampling. The logits never leave the device.

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::FusedKernels;
use super::launch::{Grid, MAX_THREADS, launch};
use crate::model::backend::candle::DeviceMatrix;
use crate::model::backend::candle::ops::{LazySoftmax, LogitOps, MatrixOps};
use crate::model::backend::candle::row_map::index_tensor;
use crate::model::backend::sampling::{
    LogNormalizers, SampleRequest, SampleRequests, SampledToken, SoftmaxSums,
};
use crate::model::batch::RowToken;

/// A request needs room for a whole vocabulary of candidates, so a launch has at most this many.
const MAX_REQUESTS_AT_ONCE: usize = 256;
/// A request and a result each have this many numbers, in the order of `cuda/sample.cu`.
const FIELDS: usize = 5;

/// Every integer here is below 2^24, and so is exact in f32.
fn request_fields(request: &SampleRequest, vocab_size: usize) -> [f32; FIELDS] {
    let (row, sampling) = (request.row as f32, request.sampling);
    if !sampling.inv_temperature().is_finite() {
        return [row, 1.0, 1.0, 1.0, 0.0];
    }
    let top_k = sampling.top_k.min(vocab_size) as f32;
    [row, sampling.inv_temperature(), top_k, sampling.top_p as f32, request.uniform as f32]
}

impl LogitOps for FusedKernels {
    fn softmax(&self, logits: DeviceMatrix, inv_temperature: f32) -> Result<LazySoftmax> {
        let (rows, columns) = logits.dims2()?;
        let normalizers = self.empty((rows, 1), DType::F32)?;
        launch!(
            self,
            Grid::for_rows([rows, 1], columns),
            log_sum_exp(&normalizers, &logits, inv_temperature)
        )?;
        Ok(LazySoftmax { logits, inv_temperature, normalizers })
    }

    fn gather_log_probs(&self, softmax: &LazySoftmax, tokens: &[RowToken]) -> Result<Vec<f32>> {
        let LazySoftmax { logits, inv_temperature, normalizers } = softmax;
        let picks = index_tensor(
            tokens.iter().flat_map(|pick| [pick.row, pick.token as usize]),
            &self.device,
        )?;
        let log_probs = self.empty((1, tokens.len()), DType::F32)?;
        let grid = Grid::for_work([tokens.len().div_ceil(MAX_THREADS), 1], tokens.len());
        launch!(
            self,
            grid,
            gather_log_probs(&log_probs, logits, normalizers, *inv_temperature, &picks)
        )?;
        Ok(log_probs.flatten_all()?.to_vec1()?)
    }

    fn log_probs_backward(
        &self,
        softmax: &LazySoftmax,
        tokens: &[u32],
        dy: &[f32],
        dtype: DType,
    ) -> Result<Tensor> {
        let LazySoftmax { logits, inv_temperature, normalizers } = softmax;
        let tokens = Tensor::new(tokens, &self.device)?;
        let dy = Tensor::from_slice(dy, (1, ()), &self.device)?;
        let dx = self.empty(logits.dims2()?, dtype)?;
        launch!(
            self,
            Grid::elementwise(dx.dims2()?),
            log_probs_backward(&dx, logits, normalizers, *inv_temperature, &tokens, &dy)
        )?;
        Ok(dx)
    }

    fn sample(&self, logits: &Tensor, step: &SampleRequests) -> Result<Option<Vec<SampledToken>>> {
        let SampleRequests { requests, vocab_size, record_stats } = *step;
        let mut sampled = Vec::with_capacity(requests.len());
        for requests in requests.chunks(MAX_REQUESTS_AT_ONCE) {
            let fields =
                Vec::from_iter(requests.iter().map(|request| request_fields(request, vocab_size)));
            let is_filtered =
                fields.iter().any(|&[_, _, top_k, top_p, _]| top_k > 0.0 || top_p < 1.0);
            let candidates = is_filtered
                .then(|| self.empty((requests.len(), vocab_size), DType::U32))
                .transpose()?;
            let table = Tensor::from_vec(fields.into_flattened(), ((), FIELDS), &self.device)?;
            let results = self.empty_like(&table)?;
            let grid = Grid::for_rows([requests.len(), 1], vocab_size);
            launch!(
                self,
                grid,
                sample(
                    &results,
                    logits,
                    &table,
                    candidates.as_ref(),
                    vocab_size,
                    usize::from(record_stats)
                )
            )?;

            let results: Vec<f32> = results.flatten_all()?.to_vec1()?;
            for (request, &[token, logit, log_sum_exp, tempered, mean_logit]) in
                requests.iter().zip(results.as_chunks::<FIELDS>().0)
            {
                if !log_sum_exp.is_finite() {
                    return Ok(None);
                }
                let tempered =
                    record_stats.then_some(SoftmaxSums { log_sum_exp: tempered, mean_logit });
                let normalizers = LogNormalizers { log_sum_exp, tempered };
                sampled.push(normalizers.sampled_token(
                    token as u32,
                    logit,
                    request.sampling.inv_temperature(),
                ));
            }
        }
        Ok(Some(sampled))
    }
}
