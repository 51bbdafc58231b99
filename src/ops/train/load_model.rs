//! Loads a trainer's input `model` for training, and checks that it fits in memory.

use crate::inference::{bases, load};
use crate::model::files::ModelFiles;
use crate::model::{StoredModel, memory};
use crate::ops::prelude::*;
use crate::ops::train::lora_params::LoraChoice;
use crate::train::adamw::AdamWConfig;
use crate::train::trainable_model::TrainableModel;

/// Loads the input `model` for LoRA training or for full fine-tuning, as `lora` says.
pub fn load_trainable_model(
    job: &Job,
    lora: &LoraChoice,
    adamw: AdamWConfig,
) -> Result<TrainableModel> {
    let files = ModelFiles(job.files("model")?);
    let device = load::job_device(job)?;
    let stored = StoredModel::open(&files)?;
    let precision = load::read_precision(&files)?;
    match lora {
        LoraChoice::Params(params) => {
            let adapter = params.initial_adapter(job, &stored)?;
            let base = bases::share_or_load(&stored, &files, device, precision)?;
            TrainableModel::with_adapter(stored, adapter, base, device, adamw)
        }
        LoraChoice::Enabled(_) => {
            if precision.is_quantized() {
                job.note(
                    "`lora: false` trains the stored weights in f32, so the model is not quantised",
                );
            }
            bases::release_idle();
            let bytes = memory::full_training_bytes(&stored.config);
            let hint = "train a LoRA adapter, or use a smaller model";
            memory::ensure_free(device, bytes, "to train every weight", hint)?;
            TrainableModel::with_all_weights(stored, precision, device, adamw)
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
    let model = &trainable.model;
    let bytes = memory::activation_bytes(&model.config, model.network.precision(), max_tokens);
    memory::ensure_free(
        load::job_device(job)?,
        bytes,
        &format!("more for a row of {max_tokens} tokens"),
        &format!("lower {what_to_lower}"),
    )
}
