//! Follows the validation loss, to keep the weights at its lowest and to stop once it no longer falls.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::state::TrainingState;
use crate::model::safetensors::Tensors;

/// In a checkpoint, this tensor holds the best step, its loss, and the validations since.
const PROGRESS_TENSOR: &str = "early_stopping";
/// In a checkpoint, this part holds the weights after the best step.
const BEST_WEIGHTS_PART: &str = "best_weights";

/// Which weights a run ends with: those of its last step, or those with the lowest validation loss.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Keep {
    Last,
    Best,
}

/// The lowest validation loss so far, and how long ago it was.
pub struct EarlyStopping {
    keep: Keep,
    patience: Option<usize>,
    /// This is 0 until a validation gives a finite loss.
    best_step: usize,
    best_loss: f64,
    /// These are empty unless `keep` is `Best`.
    best_weights: Tensors,
    validations_since_best: usize,
}

/// The weights after the step with the lowest validation loss.
pub struct BestCheckpoint {
    pub step: usize,
    pub weights: Tensors,
}

impl EarlyStopping {
    pub fn new(keep: Keep, patience: Option<usize>) -> Self {
        Self {
            keep,
            patience,
            best_step: 0,
            best_loss: f64::INFINITY,
            best_weights: Tensors::new(),
            validations_since_best: 0,
        }
    }

    /// Records the validation after `step`. A loss that only equals the best is no improvement.
    pub fn record(&mut self, step: usize, loss: f64, weights: &Tensors) -> Result<()> {
        self.validations_since_best += 1;
        if loss < self.best_loss {
            self.best_step = step;
            self.best_loss = loss;
            self.validations_since_best = 0;
            if self.keep == Keep::Best {
                // The copy is in main memory, so that it takes none of a GPU's.
                for (name, weight) in weights {
                    self.best_weights.insert(name.clone(), weight.to_device(&Device::Cpu)?);
                }
            }
        }
        Ok(())
    }

    pub fn should_stop(&self) -> bool {
        self.patience.is_some_and(|patience| self.validations_since_best >= patience)
    }

    /// Returns the weights to end with, unless the last ones are to be kept.
    pub fn into_best(self) -> Option<BestCheckpoint> {
        (self.keep == Keep::Best && self.best_step > 0)
            .then_some(BestCheckpoint { step: self.best_step, weights: self.best_weights })
    }

    /// Adds to a checkpoint what `restore` needs.
    pub fn add_to(&self, mut state: TrainingState) -> Result<TrainingState> {
        if self.is_active() {
            let progress =
                [self.best_step as f64, self.best_loss, self.validations_since_best as f64];
            state.0.insert(PROGRESS_TENSOR.to_owned(), Tensor::new(&progress, &Device::Cpu)?);
        }
        Ok(state.with_part(BEST_WEIGHTS_PART, self.best_weights.clone()))
    }

    /// Takes what `add_to` added out of a checkpoint.
    pub fn restore(&mut self, state: &mut TrainingState) -> Result<()> {
        if !self.is_active() {
            return Ok(());
        }
        let progress = state.0.remove(PROGRESS_TENSOR).and_then(|tensor| tensor.to_vec1().ok());
        let [best_step, best_loss, validations_since_best]: [f64; 3] = progress
            .and_then(|values| values.try_into().ok())
            .context("the checkpoint has no best step")?;
        self.best_step = best_step as usize;
        self.best_loss = best_loss;
        self.validations_since_best = validations_since_best as usize;
        self.best_weights = state.take_part(BEST_WEIGHTS_PART);
        Ok(())
    }

    /// Returns whether validation can change the run. If not, checkpoints hold nothing of this.
    fn is_active(&self) -> bool {
        self.keep == Keep::Best || self.patience.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lower_loss_is_the_best_and_restarts_the_count() {
        let mut stopping = EarlyStopping::new(Keep::Best, Some(3));
        let mut stops = vec![];
        for (step, loss) in (1u32..).zip([f64::NAN, 2.0, 3.0, 1.0, 1.0, f64::NAN, 1.5]) {
            let weights = Tensors::from([("w".into(), Tensor::new(step, &Device::Cpu).unwrap())]);
            stopping.record(step as usize, loss, &weights).unwrap();
            stops.push(stopping.should_stop());
        }
        assert_eq!(stops, [false, false, false, false, false, false, true]);
        let best = stopping.into_best().unwrap();
        assert_eq!((best.step, best.weights["w"].to_scalar::<u32>().unwrap()), (4, 4));
    }

    #[test]
    fn by_default_a_checkpoint_neither_gains_nor_needs_anything() {
        let mut stopping = EarlyStopping::new(Keep::Last, None);
        let weights = Tensors::from([("w".into(), Tensor::new(1u32, &Device::Cpu).unwrap())]);
        stopping.record(1, 1.0, &weights).unwrap();
        let mut state = stopping.add_to(TrainingState::default()).unwrap();
        assert!(state.0.is_empty());
        stopping.restore(&mut state).unwrap();
        assert!(EarlyStopping::new(Keep::Best, None).restore(&mut state).is_err());
    }
}
