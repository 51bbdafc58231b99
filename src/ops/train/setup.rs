//! What every trainer of a language model does first and last: choose what learns, and store it.

use std::collections::BTreeSet;

use crate::inference::load;
use crate::model::adapter::Adapter;
use crate::model::files::{self, ModelFiles};
use crate::model::{Precision, StoredModel, memory, write_weights};
use crate::ops::prelude::*;
use crate::text::quoted;
use crate::train::adamw;
use crate::train::learner::{TrainableModel, TrainableWeights};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Adam {
    /// AdamW's weight decay. Biases and gains have none.
    #[schemars(range(min = 0))]
    weight_decay: f64,
    /// AdamW's two decay rates.
    #[schemars(inner(range(min = 0, max = 0.999_999)))]
    betas: [f64; 2],
}

impl Default for Adam {
    fn default() -> Self {
        Self { weight_decay: 0.01, betas: [0.9, 0.999] }
    }
}

impl Adam {
    pub fn clipped(&self, max_grad_norm: f64) -> adamw::AdamWConfig {
        adamw::AdamWConfig { betas: self.betas, weight_decay: self.weight_decay, max_grad_norm }
    }
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Lora {
    Switch(bool),
    Settings(Settings),
}

#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Settings {
    /// The adapter's inner width.
    #[schemars(range(min = 1, max = 4096))]
    rank: usize,
    /// The adapter is scaled by `alpha` / `rank`.
    #[schemars(extend("exclusiveMinimum" = 0))]
    alpha: f64,
    /// On the adapter's input, in SFT only.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    dropout: f64,
    /// The projections to adapt, or `all-linear` for all seven.
    #[schemars(length(min = 1))]
    targets: BTreeSet<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            rank: 8,
            alpha: 32.0,
            dropout: 0.0,
            targets: ["q_proj", "v_proj"].map(str::to_owned).into(),
        }
    }
}

impl Default for Lora {
    fn default() -> Self {
        Self::Settings(Settings::default())
    }
}

impl Lora {
    /// Reads `true` as the defaults, so that both have one key.
    pub fn read<'de, D: serde::Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        Self::deserialize(reader)
            .map(|lora| if matches!(lora, Self::Switch(true)) { Self::default() } else { lora })
    }

    pub fn dropout(&self) -> f64 {
        if let Self::Settings(settings) = self { settings.dropout } else { 0.0 }
    }

    /// Loads the input `model`. An adapter that it has is continued.
    pub fn learner(&self, job: &mut Job, optimiser: adamw::AdamWConfig) -> Result<TrainableModel> {
        let (files, device) = (ModelFiles(job.files("model")?), load::device(job)?);
        let stored = StoredModel::open(&files)?;
        let Self::Settings(settings) = self else {
            let bytes = memory::for_all_weights(&stored.config);
            memory::require(
                device,
                bytes,
                "to train every weight",
                "train a LoRA adapter, or use a smaller model",
            )?;
            return TrainableModel::with_all_weights(stored, device, optimiser);
        };
        let precision = load::precision(&files)?;
        let bytes = memory::for_adapter(&stored.config, precision);
        memory::require(device, bytes, "to train this model", memory::smaller_model(precision))?;
        let targets = Vec::from_iter(settings.targets.iter().cloned());
        let mut adapter = Adapter::new(
            &stored.config,
            settings.rank,
            settings.alpha,
            &targets,
            job.seed("adapter")?,
        )?;
        if let Some(given) = &stored.adapter {
            let is_unset = Settings { dropout: 0.0, ..settings.clone() } == Settings::default();
            if !is_unset
                && (given.rank, given.alpha, given.targets())
                    != (adapter.rank, adapter.alpha, adapter.targets())
            {
                let shape = format!(
                    "rank {}, alpha {}, on {}",
                    given.rank,
                    given.alpha,
                    quoted(given.targets())
                );
                job.note(format!(
                    "the model's own adapter ({shape}) was continued, and \
                     not one as `lora` describes"
                ));
            }
            adapter = given.clone();
        }
        TrainableModel::with_adapter(stored, adapter, device, precision, optimiser)
    }
}

/// Fails unless there is memory for a step on a row of `longest` tokens. `setting` is what governs that.
pub fn check_room(
    job: &Job,
    learner: &TrainableModel,
    longest: usize,
    setting: &str,
) -> Result<()> {
    let bytes = memory::for_activations(&learner.model.config, longest);
    memory::require(
        load::device(job)?,
        bytes,
        &format!("more for a row of {longest} tokens"),
        &format!("lower {setting}"),
    )
}

/// Writes the outputs `model` and `log`.
pub fn store(job: &mut Job, learner: &TrainableModel, log: Vec<Row>) -> Result<()> {
    job.write("log", log.into_iter().map(Ok))?;
    let folder = job.folder("model")?;
    match &learner.trained {
        TrainableWeights::Adapter(adapter) => {
            adapter.write(&folder, None)?;
            job.inherit("model", "model", |_| true)
        }
        TrainableWeights::AllWeights(weights) => {
            write_weights(&ModelFiles(job.files("model")?), weights, &folder)?;
            // Rounding to bf16 would undo the smaller changes.
            load::write_precision(&folder, Precision::F32)?;
            job.inherit("model", "model", |name| files::TEXT_FILES.contains(&name))
        }
    }
}
