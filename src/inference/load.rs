//! Models as stages pass them on: the files of a Hugging Face folder, and one of tunegraph's own.

use std::path::Path;

use crate::engine::{ArtifactKind, Job};
use crate::model::Device;
use crate::model::files::ModelFiles;
use crate::model::{Model, Precision, StoredModel, memory};
use crate::train::reward::RewardModel;
use anyhow::{Context, Result};
use serde_json::json;

pub const MODEL: ArtifactKind = ArtifactKind("model");
pub const REMOTE_MODEL: ArtifactKind = ArtifactKind("remote model");
pub const REWARD_MODEL: ArtifactKind = ArtifactKind("reward model");

const SETTINGS: &str = "tunegraph.json";

pub fn write_precision(folder: &Path, precision: Precision) -> Result<()> {
    Ok(fs_err::write(folder.join(SETTINGS), format!("{}\n", json!({"precision": precision})))?)
}

pub fn precision(files: &ModelFiles) -> Result<Precision> {
    serde_json::from_value(files.json(SETTINGS)?["precision"].take()).context(SETTINGS)
}

pub fn device(job: &Job) -> Result<Device> {
    job.device.parse().map_err(anyhow::Error::msg)
}

pub fn model(job: &Job, input: &str) -> Result<Model> {
    model_from_files(job, &ModelFiles(job.files(input)?))
}

pub fn model_from_files(job: &Job, files: &ModelFiles) -> Result<Model> {
    let (stored, device, precision) = (StoredModel::open(files)?, device(job)?, precision(files)?);
    let bytes = memory::for_weights(&stored.config, precision);
    memory::require(device, bytes, "to load this model", memory::smaller_model(precision))?;
    stored.load(device, precision)
}

/// The input `reward`, if it is given.
pub fn reward_model(job: &Job) -> Result<Option<RewardModel>> {
    job.has("reward")
        .then(|| RewardModel::read(model(job, "reward")?, &ModelFiles(job.files("reward")?)))
        .transpose()
}
