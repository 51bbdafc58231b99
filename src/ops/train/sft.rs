//! `train.sft` runs supervised fine-tuning. Its parameters are all in `offline_trainer.rs`.

use crate::engine::InputCheck;
use crate::inference::corrections::{BLANK_COMPLETIONS, RICH_CHATS, TOKENIZERS};
use crate::inference::training_rows::{RowFormat, SFT_ROWS};
use crate::ops::prelude::*;
use crate::ops::train::offline_trainer::OfflineTrainer;
use crate::train::epochs::Objective;
use crate::train::sft;
use crate::train::trainable_model::TrainableModel;

/// Runs supervised fine-tuning (SFT) on `prompt` and `completion`, on `messages`, or on `text`.
///
/// Prompts are masked, so the loss covers only completions and assistant turns, as `data.tokenize`
/// shows. `log` has one row per step. The metric `loss` is the mean over the last 10% of the steps.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct TrainSft {}

impl OfflineTrainer for TrainSft {
    const NAME: &str = "train.sft";
    const DEFAULT_LR: f64 = 2e-4;
    const CORRECTED_INPUTS: &[InputCheck] = &[RICH_CHATS, BLANK_COMPLETIONS, TOKENIZERS];
    const USES_DROPOUT: bool = true;
    const METRICS: &[&str] = &["loss"];

    fn row_format(&self) -> RowFormat {
        SFT_ROWS
    }

    fn objective(&self, _: &Job, _: &TrainableModel) -> Result<Box<dyn Objective>> {
        Ok(Box::new(sft::Sft))
    }
}
