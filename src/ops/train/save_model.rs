//! Saves a trained language model as a stage's output.

use crate::inference::load;
use crate::model::files::{self, ModelFiles};
use crate::model::{Precision, write_weights};
use crate::ops::prelude::*;
use crate::train::trainable_model::{TrainableModel, TrainableWeights};

/// Writes the output `model`. Only the trained weights are written: the files that training did not
/// change are shared with the input `model`.
pub fn save_trained_model(job: &mut Job, trainable: &TrainableModel) -> Result<()> {
    let folder = job.output_folder("model")?;
    match &trainable.weights {
        TrainableWeights::Adapter(adapter) => {
            adapter.write(&folder, None)?;
            job.inherit_files("model", "model", |_| true)
        }
        TrainableWeights::AllWeights(weights) => {
            write_weights(&ModelFiles(job.files("model")?), weights, &folder)?;
            // Later stages must load f32, since rounding to bf16 would undo small updates.
            load::write_precision(&folder, Precision::F32)?;
            job.inherit_files("model", "model", |name| files::TEXT_FILES.contains(&name))
        }
    }
}
