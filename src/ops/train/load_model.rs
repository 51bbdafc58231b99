//! This file loads a trainer's input `model` for training, and checks that it fits in memory.

use crate::inference::load;
use crate::model::files::ModelFiles;
use crate::model::{StoredModel, memory};
use crate::ops::prelude::*;
use crate::ops::train::lora_params::LoraChoice;
use crate::train::adamw::AdamWConfig;
use crate::train::learner::TrainableModel;

/// Loads the input `model` for LoRA training or for full fine-tuning, as `lora` says.
pub fn load_trainable_model(
    job: &mut Job,
    lora: &LoraChoice,
    adamw: AdamWConfig,
) -> Result<TrainableModel> {
    let files = ModelFiles(job.files("model")?);
    let device = load::device(job)?;
    let stored = StoredModel::open(&files)?;
    match lora {
        LoraChoice::Params(params) => {
            let precision = load::precision(&files)?;
            let bytes = memory::for_adapter(&stored.config, precision);
            memory::require(
                device,
                bytes,
                "to train this model",
                memory::smaller_model(precision),
            )?;
            let adapter = params.initial_adapter(job, &stored)?;
            TrainableModel::with_adapter(stored, adapter, device, precision, adamw)
        }
        LoraChoice::Enabled(_) => {
            let bytes = memory::for_all_weights(&stored.config);
            let hint = "train a LoRA adapter, or use a smaller model";
            memory::require(device, bytes, "to train every weight", hint)?;
            TrainableModel::with_all_weights(stored, device, adamw)
        }
    }
}

/// Fails unless the activations of a sequence of `max_tokens` fit in memory. The error advises the
/// user to lower `what_to_lower`.
pub fn check_activation_memory(
    job: &Job,
    trainable: &TrainableModel,
    max_tokens: usize,
    what_to_lower: &str,
) -> Result<()> {
    let bytes = memory::for_activations(&trainable.model.config, max_tokens);
    memory::require(
        load::device(job)?,
        bytes,
        &format!("more for a row of {max_tokens} tokens"),
        &format!("lower {what_to_lower}"),
    )
}
