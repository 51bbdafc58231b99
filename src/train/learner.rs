//! A model together with the weights of it that are being trained.

use anyhow::Result;

use super::adamw::{self, AdamW};
use crate::model::adapter::Adapter;
use crate::model::checkpoint::Tensors;
use crate::model::network::{Device, Dropout, Learning};
use crate::model::pack::{Sequence, packs};
use crate::model::{Model, Precision, StoredModel};

pub struct Learner {
    pub model: Model,
    pub trained: Trained,
    optimiser: AdamW,
    device: Device,
}

pub enum Trained {
    Adapter(Adapter),
    AllWeights(Tensors),
}

impl Learner {
    /// Trains `adapter` on the frozen base of `stored`.
    pub fn with_adapter(mut stored: StoredModel, adapter: Adapter, device: Device, precision: Precision, settings: adamw::Settings) -> Result<Self> {
        stored.adapter = Some(adapter.clone());
        let optimiser = AdamW::new(settings, &adapter.tensors);
        Ok(Self { model: stored.load(device, precision)?, trained: Trained::Adapter(adapter), optimiser, device })
    }

    /// Trains every weight of `stored` in f32, after adding in any adapter that it has.
    pub fn with_all_weights(stored: StoredModel, device: Device, settings: adamw::Settings) -> Result<Self> {
        let weights = stored.merged()?;
        let network = device.load(&stored.config, Precision::F32, &|name| Ok(weights[name].clone()))?;
        let model = Model { config: stored.config, tokenizer: stored.tokenizer, network };
        Ok(Self { model, optimiser: AdamW::new(settings, &weights), trained: Trained::AllWeights(weights), device })
    }

    /// The mean loss over all targets of `sequences`, and its gradient.
    pub fn gradients(&self, sequences: &[&Sequence], dropout: Option<Dropout>) -> Result<(f64, Tensors)> {
        let network = &self.model.network;
        let targets = count_targets(sequences);
        let all_weights = matches!(self.trained, Trained::AllWeights(_));
        let (mut sum, mut gradients) = (0.0, Tensors::new());
        for (index, pack) in packs(sequences, network.limits().tokens).iter().enumerate() {
            let dropout = dropout.map(|dropout| Dropout { seed: dropout.seed.at(index), ..dropout });
            let learning = Learning { all_weights, dropout, weight: -1.0 / targets as f32 };
            sum += total(&network.learn(pack, &learning, &mut gradients)?);
        }
        Ok((-sum / targets as f64, gradients))
    }

    /// The mean loss over all targets of `sequences`.
    pub fn loss(&self, sequences: &[&Sequence]) -> Result<f64> {
        let network = &self.model.network;
        let packs = packs(sequences, network.limits().tokens);
        let sum = packs.iter().map(|pack| Ok(total(&network.log_probs(pack)?))).sum::<Result<f64>>()?;
        Ok(-sum / count_targets(sequences) as f64)
    }

    /// Takes one optimiser step, and returns the norm of the gradient.
    pub fn update(&mut self, gradients: Tensors, lr: f64) -> Result<f64> {
        match &mut self.trained {
            Trained::Adapter(adapter) => {
                let norm = self.optimiser.step(&mut adapter.tensors, gradients, lr)?;
                self.model.network.adapt(adapter)?;
                Ok(norm)
            }
            Trained::AllWeights(weights) => {
                let norm = self.optimiser.step(weights, gradients, lr)?;
                self.model.network = self.device.load(&self.model.config, Precision::F32, &|name| Ok(weights[name].clone()))?;
                Ok(norm)
            }
        }
    }
}

pub fn count_targets(sequences: &[&Sequence]) -> usize {
    sequences.iter().map(|sequence| sequence.targets.len()).sum()
}

fn total(log_probs: &[f32]) -> f64 {
    log_probs.iter().copied().map(f64::from).sum()
}
