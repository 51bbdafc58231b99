//! The output layer, only at the rows that predict a target, and fused with the loss.

use anyhow::Result;
use candle_core::Tensor;

use super::{Decoder, Pass, accumulate};
use crate::model::backend::Backend;
use crate::model::network::{LogitsGrad, LossGrad};
use crate::model::pack::TargetToken;
use crate::model::safetensors::Tensors;

/// Some predictions, each with one row of every matrix here.
pub struct Chunk<'a, B: Backend> {
    predictions: &'a [&'a [TargetToken]],
    rows: Vec<usize>,
    tokens: Vec<u32>,
    pub states: B::Matrix,
    log_probs: Vec<f32>,
    probabilities: B::Matrix,
}

impl<B: Backend> Chunk<'_, B> {
    pub fn scored(&self) -> impl Iterator<Item = (&[TargetToken], f32)> {
        self.predictions.iter().copied().zip(self.log_probs.iter().copied())
    }

    fn whole_gradient(&self, backend: &B, whole: LogitsGrad) -> Result<Tensor> {
        let firsts = Vec::from_iter(self.predictions.iter().map(|targets| targets[0]));
        let once = whole(&firsts, &backend.to_tensor(&self.probabilities)?)?;
        let counts = self.predictions.iter().map(|targets| targets.len() as f32);
        Ok(once.broadcast_mul(&Tensor::from_iter(counts, once.device())?.unsqueeze(1)?)?)
    }
}

impl<B: Backend> Decoder<B> {
    /// Scores a few predictions at a time, so that the logits of all of them never exist together.
    pub(super) fn chunks<'a>(
        &'a self,
        pass: &'a Pass<B>,
        hidden: &'a B::Matrix,
        predictions: &'a [&'a [TargetToken]],
        temperature: f32,
    ) -> impl Iterator<Item = Result<Chunk<'a, B>>> {
        let count = predictions.len().div_ceil(self.backend.limits().max_logit_rows).max(1);
        predictions.chunks(predictions.len().div_ceil(count).max(1)).map(move |predictions| {
            let (rows, tokens): (Vec<_>, Vec<_>) =
                predictions.iter().map(|targets| (targets[0].row, targets[0].token)).unzip();
            let states = self.norm.forward(pass, &self.backend.select_rows(hidden, &rows)?)?;
            let logits = self.backend.linear(&states, self.head().1, None)?;
            let (log_probs, probabilities) =
                self.backend.log_probs(logits, &tokens, temperature.recip())?;
            Ok(Chunk { predictions, rows, tokens, states, log_probs, probabilities })
        })
    }

    /// Adds the output layer's gradient, and returns the targets' log-probabilities with the
    /// gradient of the final norm's output.
    pub(super) fn head_backward(
        &self,
        pass: &Pass<B>,
        hidden: &B::Matrix,
        predictions: &[&[TargetToken]],
        loss: LossGrad,
        gradients: &mut Tensors,
    ) -> Result<(Vec<f32>, B::Matrix)> {
        let (backend, (head_name, head)) = (&self.backend, self.head());
        let mut d_states = backend.zeros(pass.batch.tokens.len(), self.config.hidden_size)?;
        let mut log_probs = vec![];
        for chunk in self.chunks(pass, hidden, predictions, loss.temperature) {
            let chunk = chunk?;
            let mut slopes = vec![];
            for (targets, log_prob) in chunk.scored() {
                let slope: f32 =
                    targets.iter().map(|target| (loss.log_prob_grad)(target, log_prob)).sum();
                slopes.push(slope / loss.temperature);
                log_probs.extend(std::iter::repeat_n(log_prob, targets.len()));
            }
            let whole =
                loss.logits_grad.map(|whole| chunk.whole_gradient(backend, whole)).transpose()?;
            let mut d_logits =
                backend.log_probs_backward(chunk.probabilities, &chunk.tokens, &slopes)?;
            if let Some(whole) = whole {
                d_logits = backend.to_matrix(&(backend.to_tensor(&d_logits)? + whole)?)?;
            }
            if pass.all_weights {
                let gradient = backend.weight_grad(&d_logits, &chunk.states)?;
                accumulate(gradients, head_name.to_owned(), gradient)?;
            }
            let d_chunk = backend.linear_backward(&d_logits, head, None)?;
            d_states = backend.add_rows(&d_chunk, &chunk.rows, d_states)?;
        }
        Ok((log_probs, d_states))
    }
}
