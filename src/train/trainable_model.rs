//! Joins a model, the weights of it that are trained, and their optimiser.

use anyhow::Result;

use super::adamw::{AdamW, AdamWConfig, ParamGroup};
use super::state::TrainingState;
use crate::model::adapter::LoraAdapter;
use crate::model::config::ModelConfig;
use crate::model::network::{BackwardOptions, LoraDropout, LossGrad, Network};
use crate::model::pack::{TokenSequence, pack_sequences};
use crate::model::safetensors::Tensors;
use crate::model::score::{SequenceScores, WantedScores, score};
use crate::model::{Device, Model, Precision, StoredModel, memory};

/// A model in training. Between calls, `model` always runs with the present `weights`.
pub struct TrainableModel {
    pub model: Model,
    pub weights: TrainableWeights,
    optimiser: AdamW,
    device: Device,
}

/// The f32 master copy of the weights that the optimiser updates.
pub enum TrainableWeights {
    /// A LoRA adapter is trained on a frozen base.
    Adapter(LoraAdapter),
    /// The whole model is fine-tuned.
    AllWeights(Tensors),
}

/// A frozen copy of a [`TrainableModel`], such as the reference policy of DPO and RL.
pub enum ReferenceModel {
    /// Only the adapter is copied. It runs on the trained model's base weights.
    Adapter(LoraAdapter),
    /// The whole network is copied, because every weight is trained.
    Network(Box<dyn Network>),
}

/// The result of a forward and a backward pass over some sequences.
pub struct BackwardOutput {
    /// The log-probability of each target token, indexed by `[sequence][target]`.
    pub log_probs: Vec<Vec<f32>>,
    /// The gradient of each trained weight, by name.
    pub grads: Tensors,
}

impl TrainableWeights {
    pub fn tensors(&self) -> &Tensors {
        match self {
            Self::Adapter(adapter) => &adapter.tensors,
            Self::AllWeights(weights) => weights,
        }
    }

    fn tensors_mut(&mut self) -> &mut Tensors {
        match self {
            Self::Adapter(adapter) => &mut adapter.tensors,
            Self::AllWeights(weights) => weights,
        }
    }
}

impl TrainableModel {
    /// Prepares to train `adapter` on `base`, which holds the frozen weights of `stored`.
    pub fn with_adapter(
        mut stored: StoredModel,
        adapter: LoraAdapter,
        base: Box<dyn Network>,
        device: Device,
        adamw: AdamWConfig,
    ) -> Result<Self> {
        stored.adapter = Some(adapter.clone());
        Ok(Self {
            model: stored.on_base(base)?,
            weights: TrainableWeights::Adapter(adapter),
            optimiser: AdamW::on_host(adamw),
            device,
        })
    }

    /// Prepares to train every weight of `stored` in f32, after merging any adapter that it has.
    pub fn with_all_weights(
        stored: StoredModel,
        device: Device,
        adamw: AdamWConfig,
    ) -> Result<Self> {
        let weights = move_to_device(stored.merged_weights()?, device)?;
        let network = load_network(device, &stored.config, &weights)?;
        let model = Model { config: stored.config, tokenizer: stored.tokenizer, network };
        let runs_on_candle = device.open_in_candle()?.is_some();
        let optimiser =
            if runs_on_candle { AdamW::on_device(adamw) } else { AdamW::on_host(adamw) };
        Ok(Self { model, weights: TrainableWeights::AllWeights(weights), optimiser, device })
    }

    /// Runs `sequences` forward and backward, in as many passes as they need, and sums the gradients.
    pub fn forward_backward(
        &self,
        sequences: &[&TokenSequence],
        dropout: Option<LoraDropout>,
        loss: LossGrad,
    ) -> Result<BackwardOutput> {
        let network = &self.model.network;
        let train_all_weights = matches!(self.weights, TrainableWeights::AllWeights(_));
        let mut log_probs = vec![vec![]; sequences.len()];
        let mut grads = Tensors::new();
        let config = &self.model.config;
        let packs = pack_sequences(sequences, memory::training_pack_limits(config, &**network));
        for (index, pack) in packs.iter().enumerate() {
            let dropout =
                dropout.map(|dropout| LoraDropout { seed: dropout.seed.at(index), ..dropout });
            let tokens = pack.batch.tokens.len();
            let checkpointing = memory::needs_checkpointing(config, &**network, tokens);
            let options = BackwardOptions { train_all_weights, checkpointing, dropout, loss };
            let pack_log_probs = network.forward_backward(pack, &options, &mut grads)?;
            for (target, log_prob) in pack.targets.iter().zip(pack_log_probs) {
                log_probs[target.sequence].push(log_prob);
            }
        }
        Ok(BackwardOutput { log_probs, grads })
    }

    /// Takes one optimiser step, and returns the norm of the model's gradient before clipping.
    ///
    /// `extra_group`, such as PPO's critic, is updated too, and `grads` must hold its gradients.
    pub fn optimiser_step(
        &mut self,
        grads: Tensors,
        lr: f64,
        extra_group: Option<ParamGroup>,
    ) -> Result<f64> {
        let mut groups = vec![ParamGroup { weights: self.weights.tensors_mut(), lr }];
        if let Some(group) = extra_group {
            groups.push(group);
        }
        let grad_norm = self.optimiser.step(groups, grads)?;
        self.sync_network()?;
        Ok(grad_norm)
    }

    /// Returns the weights and the optimiser's state, for a checkpoint.
    pub fn state(&self) -> Result<TrainingState> {
        Ok(TrainingState::default()
            .with_part("weights", self.weights.tensors().clone())
            .with_part("optimiser", self.optimiser.state()?))
    }

    /// Takes the weights and the optimiser's state out of a checkpoint.
    pub fn restore(&mut self, state: &mut TrainingState) -> Result<()> {
        self.optimiser.restore(state.take_part("optimiser"))?;
        self.set_weights(state.take_part("weights"))
    }

    /// Replaces the trained weights by an earlier copy of them.
    pub fn set_weights(&mut self, saved: Tensors) -> Result<()> {
        match &mut self.weights {
            TrainableWeights::Adapter(adapter) => adapter.tensors = saved,
            TrainableWeights::AllWeights(weights) => *weights = move_to_device(saved, self.device)?,
        }
        self.sync_network()
    }

    /// Gives the network the trained weights as they are now.
    fn sync_network(&mut self) -> Result<()> {
        match &self.weights {
            TrainableWeights::Adapter(adapter) => self.model.network.set_adapter(adapter)?,
            TrainableWeights::AllWeights(weights) => {
                self.model.network = load_network(self.device, &self.model.config, weights)?
            }
        }
        Ok(())
    }

    /// Returns a copy of the model as it is now, which later steps do not change.
    pub fn freeze(&self) -> Result<ReferenceModel> {
        Ok(match &self.weights {
            TrainableWeights::Adapter(adapter) => ReferenceModel::Adapter(adapter.clone()),
            TrainableWeights::AllWeights(weights) => {
                ReferenceModel::Network(load_network(self.device, &self.model.config, weights)?)
            }
        })
    }

    /// Scores `sequences` under `reference`. An adapter is swapped into this model for the call.
    pub fn score_reference(
        &mut self,
        reference: &ReferenceModel,
        sequences: &[&TokenSequence],
        temperature: f32,
        output: WantedScores,
    ) -> Result<Vec<SequenceScores>> {
        let (ReferenceModel::Adapter(frozen_adapter), TrainableWeights::Adapter(trained_adapter)) =
            (reference, &self.weights)
        else {
            return score(self.network_of(reference), sequences, temperature, output);
        };
        self.model.network.set_adapter(frozen_adapter)?;
        let scores = score(&*self.model.network, sequences, temperature, output);
        self.model.network.set_adapter(trained_adapter)?;
        scores
    }

    /// Returns the network that holds the base weights of `reference`, without its adapter swapped
    /// in. Its output layer is the reference's, since no adapter changes that layer.
    pub fn network_of<'a>(&'a self, reference: &'a ReferenceModel) -> &'a dyn Network {
        match reference {
            ReferenceModel::Adapter(_) => &*self.model.network,
            ReferenceModel::Network(network) => &**network,
        }
    }
}

fn move_to_device(weights: Tensors, device: Device) -> Result<Tensors> {
    let Some(device) = device.open_in_candle()? else { return Ok(weights) };
    weights.into_iter().map(|(name, weight)| Ok((name, weight.to_device(&device)?))).collect()
}

fn load_network(
    device: Device,
    config: &ModelConfig,
    weights: &Tensors,
) -> Result<Box<dyn Network>> {
    device.load(config, Precision::F32, &|name: &str| Ok(weights[name].clone()))
}

/// Counts the tokens that the loss is taken on.
pub fn count_targets(sequences: &[&TokenSequence]) -> usize {
    sequences.iter().map(|sequence| sequence.targets.len()).sum()
}

/// Returns the log-probability of a whole sequence from those of its tokens, summed in f64.
pub fn sum_log_probs(log_probs: &[f32]) -> f64 {
    log_probs.iter().copied().map(f64::from).sum()
}
