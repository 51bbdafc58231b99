//! `train.distill` trains on a teacher's probabilities. Most of its parameters are in `offline_trainer.rs`.

use crate::engine::InputCheck;
use crate::inference::load;
use crate::inference::training_rows::{RowFormat, SFT_ROWS};
use crate::model::files::ModelFiles;
use crate::model::text::rows::{example_from_prompt, prompt_from_row};
use crate::model::text::tokenizer::Tokenizer;
use crate::ops::prelude::*;
use crate::ops::train::offline_trainer::OfflineTrainer;
use crate::train::distill::Distillation;
use crate::train::epochs::Objective;
use crate::train::trainable_model::TrainableModel;

/// Trains `model` to give the probabilities that `teacher` gives, at each token of a completion.
///
/// It reads rows as `train.sft` does, with the chat template of `model`. The loss is KL(teacher ‖ student),
/// times the square of `temperature`. The two must have the same tokenizer. `log` also has
/// `teacher_cross_entropy`, the teacher's own loss on each step's completions.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TrainDistill {
    /// Both models' logits are divided by this. A higher value gives more weight to unlikely tokens.
    #[schemars(extend("exclusiveMinimum" = 0))]
    temperature: f64,
    /// Whether the student samples its own completion of each prompt, at temperature 1, in place of
    /// the row's. Rows then need only a prompt.
    on_policy: bool,
    /// The most tokens in such a sample.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
}

impl Default for TrainDistill {
    fn default() -> Self {
        Self { temperature: 1.0, on_policy: false, max_new_tokens: 128 }
    }
}

/// A sample takes the place of the completion, which only marks where the prompt ends.
const PROMPT_ROWS: RowFormat = RowFormat {
    read_examples: |row| Ok(vec![example_from_prompt(prompt_from_row(row)?, "?")]),
    requirement: "a prompt",
};

impl OfflineTrainer for TrainDistill {
    const NAME: &str = "train.distill";
    const DEFAULT_LR: f64 = 2e-4;
    const OTHER_MODELS: &[&str] = &["teacher"];
    const CORRECTED_INPUTS: &[InputCheck] = &[];
    const USES_DROPOUT: bool = true;
    const METRICS: &[&str] = &["loss"];

    fn row_format(&self) -> RowFormat {
        if self.on_policy { PROMPT_ROWS } else { SFT_ROWS }
    }

    fn max_sampled_tokens(&self) -> usize {
        if self.on_policy { self.max_new_tokens } else { 0 }
    }

    fn check(&self, checker: &mut ParamChecker) {
        if !self.on_policy {
            checker.warn_unused(&["max_new_tokens"], "without `on_policy`");
        }
    }

    fn objective(&self, job: &Job, trainable: &TrainableModel) -> Result<Box<dyn Objective>> {
        let files = ModelFiles(job.files("teacher")?);
        if let Some(part) = trainable.model.tokenizer.first_difference(&Tokenizer::load(&files)?)? {
            bail!(
                "the tokenizers of `model` and `teacher` differ in their `{part}`, so their probabilities cannot be compared; \
                 use a teacher of the same family, or run `train.sft` on the teacher's samples"
            );
        }
        Ok(Box::new(Distillation {
            teacher: load::model_from_files(job, &files)?,
            temperature: self.temperature,
            sample_length: self.on_policy.then_some(self.max_new_tokens),
        }))
    }
}
