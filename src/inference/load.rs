//! Loads the models that stages pass to each other.
//!
//! A model artifact holds the files of a Hugging Face folder, and a `tunegraph.json` with its
//! precision.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use super::bases;
use crate::engine::{ArtifactKind, Job};
use crate::model::files::ModelFiles;
use crate::model::{Device, Model, Precision, StoredModel};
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
    model_on_device(files, job_device(job)?)
}

/// Loads a model, whose base weights are shared with every other model that has the same.
pub fn model_on_device(files: &ModelFiles, device: Device) -> Result<Model> {
    let stored = StoredModel::open(files)?;
    let base = bases::share_or_load(&stored, files, device, read_precision(files)?)?;
    stored.on_base(base)
}

/// Loads the reward model that is connected to the stage's `reward` input, if there is one.
pub fn reward_model(job: &Job) -> Result<Option<RewardModel>> {
    if !job.has_input("reward") {
        return Ok(None);
    }
    let encoder = model_from_input(job, "reward")?;
    RewardModel::read(encoder, &ModelFiles(job.files("reward")?)).map(Some)
}
