//! A model together with the weights of it that are being trained.

use anyhow::Result;

use super::adamw::{self, AdamW, Group};
use super::state::State;
use crate::model::adapter::Adapter;
use crate::model::checkpoint::Tensors;
use crate::model::config::Config;
use crate::model::network::{Dropout, Learning, Loss, Network};
use crate::model::pack::{Sequence, packs};
use crate::model::score::{Keep, Scores, score};
use crate::model::{Device, Model, Precision, StoredModel, memory};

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

impl Trained {
    fn weights(&mut self) -> &mut Tensors {
        let (Self::Adapter(Adapter { tensors: weights, .. }) | Self::AllWeights(weights)) = self;
        weights
    }
}

impl Learner {
    /// Trains `adapter` on the frozen base of `stored`.
    pub fn with_adapter(
        mut stored: StoredModel,
        adapter: Adapter,
        device: Device,
        precision: Precision,
        settings: adamw::Settings,
    ) -> Result<Self> {
        stored.adapter = Some(adapter.clone());
        let optimiser = AdamW::new(settings);
        Ok(Self {
            model: stored.load(device, precision)?,
            trained: Trained::Adapter(adapter),
            optimiser,
            device,
        })
    }

    /// Trains every weight of `stored` in f32, after adding in any adapter that it has.
    pub fn with_all_weights(
        stored: StoredModel,
        device: Device,
        settings: adamw::Settings,
    ) -> Result<Self> {
        let weights = on_device(stored.merged()?, device)?;
        let network = load(device, &stored.config, &weights)?;
        let model = Model { config: stored.config, tokenizer: stored.tokenizer, network };
        Ok(Self {
            model,
            optimiser: if device.candle()?.is_some() {
                AdamW::beside_the_weights(settings)
            } else {
                AdamW::new(settings)
            },
            trained: Trained::AllWeights(weights),
            device,
        })
    }

    /// The log-probabilities of each sequence's targets, and the gradient of `loss`.
    pub fn gradients(
        &self,
        sequences: &[&Sequence],
        dropout: Option<Dropout>,
        loss: Loss,
    ) -> Result<(Vec<Vec<f32>>, Tensors)> {
        let network = &self.model.network;
        let all_weights = matches!(self.trained, Trained::AllWeights(_));
        let (mut log_probs, mut gradients) = (vec![vec![]; sequences.len()], Tensors::new());
        for (index, pack) in packs(sequences, network.limits().tokens).iter().enumerate() {
            let dropout =
                dropout.map(|dropout| Dropout { seed: dropout.seed.at(index), ..dropout });
            let recompute =
                memory::must_recompute(&self.model.config, pack.batch.tokens.len(), || {
                    network.free_bytes()
                });
            let found = network.learn(
                pack,
                &Learning { all_weights, recompute, dropout, loss },
                &mut gradients,
            )?;
            pack.targets
                .iter()
                .zip(found)
                .for_each(|(target, log_prob)| log_probs[target.sequence].push(log_prob));
        }
        Ok((log_probs, gradients))
    }

    /// Takes one optimiser step, on `others` too, and returns the norm of the gradient.
    pub fn update(&mut self, gradients: Tensors, lr: f64, others: Option<Group>) -> Result<f64> {
        let others = others.map(|Group { weights, lr }| Group { weights, lr });
        let own = Group { weights: self.trained.weights(), lr };
        let norm = self.optimiser.step([own].into_iter().chain(others), gradients)?;
        self.refresh()?;
        Ok(norm)
    }

    pub fn state(&self) -> Result<State> {
        let (Trained::Adapter(Adapter { tensors: weights, .. }) | Trained::AllWeights(weights)) =
            &self.trained;
        Ok(State::default()
            .with("weights", weights.clone())
            .with("optimiser", self.optimiser.state()?))
    }

    pub fn restore(&mut self, state: &mut State) -> Result<()> {
        match &mut self.trained {
            Trained::Adapter(adapter) => adapter.tensors = state.take("weights"),
            Trained::AllWeights(weights) => {
                *weights = on_device(state.take("weights"), self.device)?
            }
        }
        self.optimiser.restore(state.take("optimiser"))?;
        self.refresh()
    }

    /// Gives the network the weights as they are now.
    fn refresh(&mut self) -> Result<()> {
        match &self.trained {
            Trained::Adapter(adapter) => self.model.network.adapt(adapter)?,
            Trained::AllWeights(weights) => {
                self.model.network = load(self.device, &self.model.config, weights)?
            }
        }
        Ok(())
    }

    /// The model as it is now.
    pub fn freeze(&self) -> Result<Frozen> {
        Ok(match &self.trained {
            Trained::Adapter(adapter) => Frozen::Adapter(adapter.clone()),
            Trained::AllWeights(weights) => {
                Frozen::Network(load(self.device, &self.model.config, weights)?)
            }
        })
    }

    pub fn score_as(
        &mut self,
        frozen: &Frozen,
        sequences: &[&Sequence],
        temperature: f32,
        keep: Keep,
    ) -> Result<Vec<Scores>> {
        let (Frozen::Adapter(then), Trained::Adapter(now)) = (frozen, &self.trained) else {
            return score(self.output_layer_of(frozen), sequences, temperature, keep);
        };
        self.model.network.adapt(then)?;
        let scores = score(&*self.model.network, sequences, temperature, keep);
        self.model.network.adapt(now)?;
        scores
    }

    /// A network with the output layer of `frozen`, which no adapter changes.
    pub fn output_layer_of<'a>(&'a self, frozen: &'a Frozen) -> &'a dyn Network {
        match frozen {
            Frozen::Adapter(_) => &*self.model.network,
            Frozen::Network(network) => &**network,
        }
    }
}

/// An earlier state of a learner. An adapter shares the learner's base weights.
pub enum Frozen {
    Adapter(Adapter),
    Network(Box<dyn Network>),
}

fn on_device(weights: Tensors, device: Device) -> Result<Tensors> {
    let Some(device) = device.candle()? else { return Ok(weights) };
    weights.into_iter().map(|(name, weight)| Ok((name, weight.to_device(&device)?))).collect()
}

fn load(device: Device, config: &Config, weights: &Tensors) -> Result<Box<dyn Network>> {
    device.load(config, Precision::F32, &|name| Ok(weights[name].clone()))
}

pub fn count_targets(sequences: &[&Sequence]) -> usize {
    sequences.iter().map(|sequence| sequence.targets.len()).sum()
}

pub fn total(log_probs: &[f32]) -> f64 {
    log_probs.iter().copied().map(f64::from).sum()
}
