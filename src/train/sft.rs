//! Supervised fine-tuning. A step's loss is the mean over all target tokens of its rows, so how
//! those rows are divided into passes changes nothing.

use anyhow::Result;

use super::Figures;
use super::epochs::{Lesson, Objective};
use super::learner::{Learner, count_targets, total};
use crate::model::network::{Dropout, Loss};
use crate::model::pack::Sequence;
use crate::model::score::{Keep, score};

pub struct Sft;

impl Objective for Sft {
    fn loss(&self, learner: &mut Learner, rows: &[&Sequence]) -> Result<f64> {
        let scores = score(&*learner.model.network, rows, 1.0, Keep::LogProbs)?;
        Ok(-scores.iter().map(|scores| total(&scores.log_probs)).sum::<f64>()
            / count_targets(rows) as f64)
    }

    fn gradients(
        &self,
        learner: &mut Learner,
        rows: &[&Sequence],
        dropout: Option<Dropout>,
    ) -> Result<Lesson> {
        let slope = -1.0 / count_targets(rows) as f64;
        let loss = Loss { temperature: 1.0, slope: &|_, _| slope as f32, whole: None };
        let (log_probs, gradients) = learner.gradients(rows, dropout, loss)?;
        Ok(Lesson { loss: slope * total(&log_probs.concat()), gradients, figures: Figures::new() })
    }
}
