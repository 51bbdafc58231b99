//! `train.dpo` trains on preference pairs. Most of its parameters are in `offline_trainer.rs`.

use crate::engine::InputCheck;
use crate::inference::training_rows::RowFormat;
use crate::model::text::rows::example_from_column;
use crate::ops::prelude::*;
use crate::ops::train::offline_trainer::OfflineTrainer;
use crate::train::dpo;
use crate::train::epochs::Objective;
use crate::train::trainable_model::TrainableModel;

/// Runs direct preference optimisation (DPO) on `prompt`, `chosen` and `rejected`.
///
/// The input model is the reference model. Each column is text or a list of messages. `chosen` and
/// `rejected` may be whole conversations, which need no `prompt`. `data.pairs` makes such rows from
/// graded samples. The metrics `loss` and `accuracy` (the fraction of pairs in which `chosen` has the
/// higher implicit reward) are means over the last 10% of the steps.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TrainDpo {
    /// DPO's β. A higher value keeps the model closer to the reference model.
    #[schemars(extend("exclusiveMinimum" = 0))]
    beta: f64,
}

impl Default for TrainDpo {
    fn default() -> Self {
        Self { beta: 0.1 }
    }
}

impl OfflineTrainer for TrainDpo {
    const NAME: &str = "train.dpo";
    const DEFAULT_LR: f64 = 1e-5;
    const CORRECTED_INPUTS: &[InputCheck] = corrections::PROMPTS;
    const USES_DROPOUT: bool = false;
    const METRICS: &[&str] = &["loss", "accuracy"];

    fn row_format(&self) -> RowFormat {
        RowFormat {
            read_examples: |row| {
                Ok(vec![example_from_column(row, "chosen")?, example_from_column(row, "rejected")?])
            },
            requirement: "a `chosen` and a `rejected` that differ",
        }
    }

    fn objective(&self, _: &Job, trainable: &TrainableModel) -> Result<Box<dyn Objective>> {
        Ok(Box::new(dpo::Dpo { beta: self.beta, reference: trainable.freeze()? }))
    }
}
