use crate::model::text::rows::example_from_column;
use crate::model::text::tokenizer::TrainingExample;
use crate::ops::prelude::*;
use crate::ops::train::offline_trainer::OfflineTrainer;
use crate::train::dpo;
use crate::train::epochs::Objective;
use crate::train::learner::TrainableModel;

/// Direct preference optimisation on `prompt`, `chosen` and `rejected`, against the model as it was given.
///
/// Each is text or a list of messages. `chosen` and `rejected` may be whole conversations, which need no `prompt`.
/// `data.pairs` makes such rows from graded samples. The metrics `loss` and `accuracy` (the share of pairs whose chosen side
/// has gained on the other) are means over the last tenth of the steps.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Dpo {
    /// The higher it is, the nearer the model stays to where it started.
    #[schemars(extend("exclusiveMinimum" = 0))]
    beta: f64,
}

impl Default for Dpo {
    fn default() -> Self {
        Self { beta: 0.1 }
    }
}

impl OfflineTrainer for Dpo {
    const NAME: &str = "train.dpo";
    const LR: f64 = 1e-5;
    const NEEDS: &str = "a `chosen` and a `rejected` that differ";
    const METRICS: &[&str] = &["loss", "accuracy"];

    fn read(row: &Row) -> Result<Vec<TrainingExample>> {
        Ok(vec![example_from_column(row, "chosen")?, example_from_column(row, "rejected")?])
    }

    fn objective(&self, learner: &TrainableModel) -> Result<Box<dyn Objective>> {
        Ok(Box::new(dpo::Dpo { beta: self.beta, reference: learner.freeze()? }))
    }
}
