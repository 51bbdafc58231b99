//! Loads the models that stages pass to each other.
//!
//! A model artifact holds the files of a Hugging Face folder, and a `tunegraph.json` with its
//! precision.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::engine::{ArtifactKind, Job};
use crate::model::files::{CONFIG, ModelFiles};
use crate::model::network::Network;
use crate::model::{Device, Model, Precision, StoredModel, memory};
use crate::train::reward::RewardModel;

pub const MODEL: ArtifactKind = ArtifactKind("model");
pub const REMOTE_MODEL: ArtifactKind = ArtifactKind("remote model");
pub const REWARD_MODEL: ArtifactKind = ArtifactKind("reward model");

pub const SETTINGS_FILE: &str = "tunegraph.json";

/// Records the precision in which later stages are to load the model in `folder`.
pub fn write_precision(folder: &Path, precision: Precision) -> Result<()> {
    let settings = json!({"precision": precision});
    Ok(fs_err::write(folder.join(SETTINGS_FILE), format!("{settings}\n"))?)
}

/// Reads the precision that `write_precision` recorded.
pub fn read_precision(files: &ModelFiles) -> Result<Precision> {
    serde_json::from_value(files.json(SETTINGS_FILE)?["precision"].take()).context(SETTINGS_FILE)
}

/// Returns the device on which the job is to run.
pub fn job_device(job: &Job) -> Result<Device> {
    job.device.parse().map_err(anyhow::Error::msg)
}

/// Loads the local model that is connected to the stage's `input`.
pub fn model_from_input(job: &Job, input: &str) -> Result<Model> {
    model_from_files(job, &ModelFiles(job.files(input)?))
}

/// Loads a model onto the job's device, after checking that its weights fit in the free memory.
pub fn model_from_files(job: &Job, files: &ModelFiles) -> Result<Model> {
    SharedBases::new(job_device(job)?).load(files)
}

/// Loads models onto one device, and keeps a single copy of the base weights that they share.
pub struct SharedBases {
    device: Device,
    loaded: Vec<(BaseIdentity, Box<dyn Network>)>,
}

/// A base's precision, its config and the paths of its weights.
type BaseIdentity = (Precision, Value, Vec<PathBuf>);

impl SharedBases {
    pub fn new(device: Device) -> Self {
        Self { device, loaded: vec![] }
    }

    pub fn count(&self) -> usize {
        self.loaded.len()
    }

    pub fn load(&mut self, files: &ModelFiles) -> Result<Model> {
        let stored = StoredModel::open(files)?;
        let precision = read_precision(files)?;
        let identity = (
            precision,
            files.json(CONFIG)?,
            files.base_weight_shards().map(Path::to_owned).collect(),
        );
        if let Some((_, base)) = self.loaded.iter().find(|(other, _)| *other == identity) {
            return stored.on_base(base.share());
        }
        let bytes = memory::weight_bytes(&stored.config, precision);
        let advice = memory::smaller_model_advice(precision);
        memory::ensure_free(self.device, bytes, "to load this model", advice)?;
        let base = stored.load_base(self.device, precision)?;
        self.loaded.push((identity, base.share()));
        stored.on_base(base)
    }
}

/// Loads the reward model that is connected to the stage's `reward` input, if there is one.
pub fn reward_model(job: &Job) -> Result<Option<RewardModel>> {
    if !job.has_input("reward") {
        return Ok(None);
    }
    let encoder = model_from_input(job, "reward")?;
    RewardModel::read(encoder, &ModelFiles(job.files("reward")?)).map(Some)
}
