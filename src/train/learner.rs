//! A model together with the weights of it that are being trained.

use anyhow::Result;

use super::adamw::{self, AdamW, ParamGroup};
use super::state::TrainingState;
use crate::model::adapter::Adapter;
use crate::model::config::ModelConfig;
use crate::model::network::{BackwardOptions, Dropout, LossGrad, Network};
use crate::model::pack::{Sequence, pack_sequences};
use crate::model::safetensors::Tensors;
use crate::model::score::{ScoreOutput, SequenceScores, score};
use crate::model::{Device, Model, Precision, StoredModel, memory};

pub struct TrainableModel {
    pub model: Model,
    pub trained: TrainableWeights,
    optimiser: AdamW,
    device: Device,
}

pub enum TrainableWeights {
    Adapter(Adapter),
    AllWeights(Tensors),
}

impl TrainableWeights {
    fn weights(&mut self) -> &mut Tensors {
        let (Self::Adapter(Adapter { tensors: weights, .. }) | Self::AllWeights(weights)) = self;
        weights
    }
}

impl TrainableModel {
    /// Trains `adapter` on the frozen base of `stored`.
    pub fn with_adapter(
        mut stored: StoredModel,
        adapter: Adapter,
        device: Device,
        precision: Precision,
        settings: adamw::AdamWConfig,
    ) -> Result<Self> {
        stored.adapter = Some(adapter.clone());
        let optimiser = AdamW::new(settings);
        Ok(Self {
            model: stored.load(device, precision)?,
            trained: TrainableWeights::Adapter(adapter),
            optimiser,
            device,
        })
    }

    /// Trains every weight of `stored` in f32, after adding in any adapter that it has.
    pub fn with_all_weights(
        stored: StoredModel,
        device: Device,
        settings: adamw::AdamWConfig,
    ) -> Result<Self> {
        let weights = on_device(stored.merged_weights()?, device)?;
        let network = load(device, &stored.config, &weights)?;
        let model = Model { config: stored.config, tokenizer: stored.tokenizer, network };
        Ok(Self {
            model,
            optimiser: if device.candle()?.is_some() {
                AdamW::beside_the_weights(settings)
            } else {
                AdamW::new(settings)
            },
            trained: TrainableWeights::AllWeights(weights),
            device,
        })
    }

    /// The log-probabilities of each sequence's targets, and the gradient of `loss`.
    pub fn gradients(
        &self,
        sequences: &[&Sequence],
        dropout: Option<Dropout>,
        loss: LossGrad,
    ) -> Result<(Vec<Vec<f32>>, Tensors)> {
        let network = &self.model.network;
        let all_weights = matches!(self.trained, TrainableWeights::AllWeights(_));
        let (mut log_probs, mut gradients) = (vec![vec![]; sequences.len()], Tensors::new());
        for (index, pack) in
            pack_sequences(sequences, network.limits().max_tokens).iter().enumerate()
        {
            let dropout =
                dropout.map(|dropout| Dropout { seed: dropout.seed.at(index), ..dropout });
            let recompute =
                memory::needs_checkpointing(&self.model.config, pack.batch.tokens.len(), || {
                    network.free_bytes()
                });
            let found = network.forward_backward(
                pack,
                &BackwardOptions {
                    train_all_weights: all_weights,
                    checkpointing: recompute,
                    dropout,
                    loss,
                },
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
    pub fn update(
        &mut self,
        gradients: Tensors,
        lr: f64,
        others: Option<ParamGroup>,
    ) -> Result<f64> {
        let others = others.map(|ParamGroup { weights, lr }| ParamGroup { weights, lr });
        let own = ParamGroup { weights: self.trained.weights(), lr };
        let norm = self.optimiser.step([own].into_iter().chain(others), gradients)?;
        self.refresh()?;
        Ok(norm)
    }

    pub fn state(&self) -> Result<TrainingState> {
        let (TrainableWeights::Adapter(Adapter { tensors: weights, .. })
        | TrainableWeights::AllWeights(weights)) = &self.trained;
        Ok(TrainingState::default()
            .with("weights", weights.clone())
            .with("optimiser", self.optimiser.state()?))
    }

    pub fn restore(&mut self, state: &mut TrainingState) -> Result<()> {
        match &mut self.trained {
            TrainableWeights::Adapter(adapter) => adapter.tensors = state.take("weights"),
            TrainableWeights::AllWeights(weights) => {
                *weights = on_device(state.take("weights"), self.device)?
            }
        }
        self.optimiser.restore(state.take("optimiser"))?;
        self.refresh()
    }

    /// Gives the network the weights as they are now.
    fn refresh(&mut self) -> Result<()> {
        match &self.trained {
            TrainableWeights::Adapter(adapter) => self.model.network.set_adapter(adapter)?,
            TrainableWeights::AllWeights(weights) => {
                self.model.network = load(self.device, &self.model.config, weights)?
            }
        }
        Ok(())
    }

    /// The model as it is now.
    pub fn freeze(&self) -> Result<ReferenceModel> {
        Ok(match &self.trained {
            TrainableWeights::Adapter(adapter) => ReferenceModel::Adapter(adapter.clone()),
            TrainableWeights::AllWeights(weights) => {
                ReferenceModel::Network(load(self.device, &self.model.config, weights)?)
            }
        })
    }

    pub fn score_as(
        &mut self,
        frozen: &ReferenceModel,
        sequences: &[&Sequence],
        temperature: f32,
        keep: ScoreOutput,
    ) -> Result<Vec<SequenceScores>> {
        let (ReferenceModel::Adapter(then), TrainableWeights::Adapter(now)) =
            (frozen, &self.trained)
        else {
            return score(self.output_layer_of(frozen), sequences, temperature, keep);
        };
        self.model.network.set_adapter(then)?;
        let scores = score(&*self.model.network, sequences, temperature, keep);
        self.model.network.set_adapter(now)?;
        scores
    }

    /// A network with the output layer of `frozen`, which no adapter changes.
    pub fn output_layer_of<'a>(&'a self, frozen: &'a ReferenceModel) -> &'a dyn Network {
        match frozen {
            ReferenceModel::Adapter(_) => &*self.model.network,
            ReferenceModel::Network(network) => &**network,
        }
    }
}

/// An earlier state of a learner. An adapter shares the learner's base weights.
pub enum ReferenceModel {
    Adapter(Adapter),
    Network(Box<dyn Network>),
}

fn on_device(weights: Tensors, device: Device) -> Result<Tensors> {
    let Some(device) = device.candle()? else { return Ok(weights) };
    weights.into_iter().map(|(name, weight)| Ok((name, weight.to_device(&device)?))).collect()
}

fn load(device: Device, config: &ModelConfig, weights: &Tensors) -> Result<Box<dyn Network>> {
    device.load(config, Precision::F32, &|name| Ok(weights[name].clone()))
}

pub fn count_targets(sequences: &[&Sequence]) -> usize {
    sequences.iter().map(|sequence| sequence.targets.len()).sum()
}

pub fn sum_log_probs(log_probs: &[f32]) -> f64 {
    log_probs.iter().copied().map(f64::from).sum()
}
