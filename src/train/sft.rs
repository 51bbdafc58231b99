//! Supervised fine-tuning. A step's loss is the mean over all target tokens of its rows, so how
//! those rows are divided into passes changes nothing.

use anyhow::Result;

use super::StepMetrics;
use super::epochs::{Objective, StepOutput};
use super::learner::{TrainableModel, count_targets, sum_log_probs};
use crate::model::network::{Dropout, LossGrad};
use crate::model::pack::Sequence;
use crate::model::score::{ScoreOutput, score};

pub struct Sft;

impl Objective for Sft {
    fn loss(&self, learner: &mut TrainableModel, rows: &[&Sequence]) -> Result<f64> {
        let scores = score(&*learner.model.network, rows, 1.0, ScoreOutput::LogProbs)?;
        Ok(-scores.iter().map(|scores| sum_log_probs(&scores.log_probs)).sum::<f64>()
            / count_targets(rows) as f64)
    }

    fn gradients(
        &self,
        learner: &mut TrainableModel,
        rows: &[&Sequence],
        dropout: Option<Dropout>,
    ) -> Result<StepOutput> {
        let slope = -1.0 / count_targets(rows) as f64;
        let loss =
            LossGrad { temperature: 1.0, log_prob_grad: &|_, _| slope as f32, logits_grad: None };
        let (log_probs, gradients) = learner.gradients(rows, dropout, loss)?;
        Ok(StepOutput {
            loss: slope * sum_log_probs(&log_probs.concat()),
            gradients,
            metrics: StepMetrics::new(),
        })
    }
}
