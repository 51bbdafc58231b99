use crate::model::text::rows::example;
use crate::model::text::tokenizer::TrainingExample;
use crate::ops::prelude::*;
use crate::ops::train::offline_trainer::OfflineTrainer;
use crate::train::epochs::Objective;
use crate::train::learner::TrainableModel;
use crate::train::sft;

/// Supervised fine-tuning on `prompt` and `completion`, or `messages`, or `text`.
///
/// Only completions and the assistant's turns count. `log` has a row for each step. The metric `loss`
/// is the mean over the last tenth of the steps.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Sft {}

impl OfflineTrainer for Sft {
    const NAME: &str = "train.sft";
    const LR: f64 = 2e-4;
    const NEEDS: &str = "a completion or an assistant's turn";
    const METRICS: &[&str] = &["loss"];

    fn read(row: &Row) -> Result<Vec<TrainingExample>> {
        Ok(vec![example(row)?])
    }

    fn objective(&self, _: &TrainableModel) -> Result<Box<dyn Objective>> {
        Ok(Box::new(sft::Sft))
    }
}
