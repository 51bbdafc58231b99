//! `train.sft` runs supervised fine-tuning. Its parameters are all in `offline_trainer.rs`.

use crate::model::text::prompt::TrainingExample;
use crate::model::text::rows::example_from_row;
use crate::ops::prelude::*;
use crate::ops::train::offline_trainer::OfflineTrainer;
use crate::train::epochs::Objective;
use crate::train::sft;
use crate::train::trainable_model::TrainableModel;

/// Runs supervised fine-tuning (SFT) on `prompt` and `completion`, on `messages`, or on `text`.
///
/// Prompts are masked, so the loss covers only completions and assistant turns. `log` has one row per
/// step. The metric `loss` is the mean over the last 10% of the steps.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct TrainSft {}

impl OfflineTrainer for TrainSft {
    const NAME: &str = "train.sft";
    const DEFAULT_LR: f64 = 2e-4;
    const ROW_REQUIREMENT: &str = "a completion or an assistant's turn";
    const METRICS: &[&str] = &["loss"];

    fn read_examples(row: &Row) -> Result<Vec<TrainingExample>> {
        Ok(vec![example_from_row(row)?])
    }

    fn objective(&self, _: &TrainableModel) -> Result<Box<dyn Objective>> {
        Ok(Box::new(sft::Sft))
    }
}
