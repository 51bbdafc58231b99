//! Joins a model, the weights of it that are trained, and their optimiser.

use anyhow::Result;
use candle_core::DType;

use super::adamw::{AdamW, AdamWConfig, ParamGroup};
use super::state::TrainingState;
use crate::model::adapter::LoraAdapter;
use crate::model::config::ModelConfig;
use crate::model::network::{BackwardOptions, LoraDropout, LossGrad, Network};
use crate::model::pack::{PackedBatch, TokenSequence, run_packed};
use crate::model::safetensors::Tensors;
use crate::model::score::{SequenceScores, WantedScores, score};
use crate::model::{Device, Model, OutOfDeviceMemory, Precision, StoredModel, memory};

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
        mut adapter: LoraAdapter,
        base: Box<dyn Network>,
        device: Device,
        adamw: AdamWConfig,
    ) -> Result<Self> {
        adapter.tensors = move_to_device(adapter.tensors, device)?;
        stored.adapter = Some(adapter.clone());
        Ok(Self {
            model: stored.on_base(base)?,
            weights: TrainableWeights::Adapter(adapter),
            optimiser: new_optimiser(adamw, device)?,
            device,
        })
    }

    /// Prepares to train every weight of `stored` in f32, after merging any adapter that it has.
    /// A device with bf16 activations multiplies by a rounded copy, unless `precision` is f32.
    pub fn with_all_weights(
        stored: StoredModel,
        precision: Precision,
        device: Device,
        adamw: AdamWConfig,
    ) -> Result<Self> {
        let weights = move_to_device(stored.merged_weights()?, device)?;
        let is_mixed =
            device.tensor_ops(precision)?.is_some_and(|ops| ops.activation_dtype() == DType::BF16);
        let precision = if is_mixed { Precision::Bf16 } else { Precision::F32 };
        let network = load_network(device, &stored.config, precision, &weights)?;
        let model = Model { config: stored.config, tokenizer: stored.tokenizer, network };
        let optimiser = new_optimiser(adamw, device)?;
        Ok(Self { model, weights: TrainableWeights::AllWeights(weights), optimiser, device })
    }

    /// Runs `sequences` forward and backward, in as many passes as they need, and sums the gradients.
    ///
    /// A device that runs out of memory gets smaller passes, and then gradient checkpointing.
    pub fn forward_backward(
        &self,
        sequences: &[&TokenSequence],
        dropout: Option<LoraDropout>,
        loss: LossGrad,
    ) -> Result<BackwardOutput> {
        let limits = memory::training_pack_limits(&self.model.config, &*self.model.network);
        let train_all_weights = matches!(self.weights, TrainableWeights::AllWeights(_));
        let attempt = |checkpointing| {
            let options = BackwardOptions { train_all_weights, checkpointing, dropout, loss };
            run_packed(sequences, limits, |packs| self.run_passes(packs, sequences.len(), options))
        };
        attempt(false).or_else(|error| {
            if OutOfDeviceMemory::caused(&error) { attempt(true) } else { Err(error) }
        })
    }

    /// A pass gets checkpointing if `options` has it, or if it seems to need it.
    fn run_passes(
        &self,
        packs: &[PackedBatch],
        num_sequences: usize,
        options: BackwardOptions,
    ) -> Result<BackwardOutput> {
        let Model { config, network, .. } = &self.model;
        let mut log_probs = vec![vec![]; num_sequences];
        let mut grads = Tensors::new();
        for (index, pack) in packs.iter().enumerate() {
            let dropout = options
                .dropout
                .map(|dropout| LoraDropout { seed: dropout.seed.at(index), ..dropout });
            let checkpointing = options.checkpointing
                || memory::needs_checkpointing(config, &**network, pack.batch.tokens.len());
            let options = BackwardOptions { checkpointing, dropout, ..options };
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
        *self.weights.tensors_mut() = move_to_device(saved, self.device)?;
        self.sync_network()
    }

    /// Gives the network the trained weights as they are now.
    fn sync_network(&mut self) -> Result<()> {
        match &self.weights {
            TrainableWeights::Adapter(adapter) => self.model.network.set_adapter(adapter)?,
            TrainableWeights::AllWeights(weights) => {
                self.model.network = self.network_with(weights)?
            }
        }
        Ok(())
    }

    /// On a GPU this copies each weight once, within the device.
    fn network_with(&self, weights: &Tensors) -> Result<Box<dyn Network>> {
        load_network(self.device, &self.model.config, self.model.network.precision(), weights)
    }

    /// Returns a copy of the model as it is now, which later steps do not change.
    pub fn freeze(&self) -> Result<ReferenceModel> {
        Ok(match &self.weights {
            TrainableWeights::Adapter(adapter) => ReferenceModel::Adapter(adapter.clone()),
            TrainableWeights::AllWeights(weights) => {
                ReferenceModel::Network(self.network_with(weights)?)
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

fn new_optimiser(config: AdamWConfig, device: Device) -> Result<AdamW> {
    Ok(match device.tensor_ops(Precision::F32)? {
        Some(ops) => AdamW::on_device(config, ops),
        None => AdamW::on_host(config),
    })
}

fn move_to_device(weights: Tensors, device: Device) -> Result<Tensors> {
    let Some(device) = device.open_in_candle()? else { return Ok(weights) };
    weights.into_iter().map(|(name, weight)| Ok((name, weight.to_device(&device)?))).collect()
}

fn load_network(
    device: Device,
    config: &ModelConfig,
    precision: Precision,
    weights: &Tensors,
) -> Result<Box<dyn Network>> {
    device.load(config, precision, &|name: &str| Ok(weights[name].clone()))
}

/// Counts the tokens that the loss is taken on.
pub fn count_targets(sequences: &[&TokenSequence]) -> usize {
    sequences.iter().map(|sequence| sequence.targets.len()).sum()
}

/// Returns the log-probability of a whole sequence from those of its tokens, summed in f64.
pub fn sum_log_probs(log_probs: &[f32]) -> f64 {
    log_probs.iter().copied().map(f64::from).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tests::{
        TinyModel, assert_close, completion_sequence, flat_values, random_tokens,
    };

    /// Returns the gradients and the scores of six rows of 40 tokens, on a card with this much room.
    fn run_with_memory(max_allocation_bytes: usize) -> Result<[Vec<f32>; 2]> {
        let tiny = TinyModel::new("llama");
        let adamw = AdamWConfig { betas: [0.9, 0.999], weight_decay: 0.0, max_grad_norm: 1.0 };
        let base = tiny.on_small_card(max_allocation_bytes);
        let learner = TrainableModel::with_adapter(
            tiny.stored(),
            tiny.adapter(),
            base,
            Device::Portable,
            adamw,
        )?;
        let sequences =
            Vec::from_iter((0..6).map(|seed| completion_sequence(&[], &random_tokens(seed, 40))));
        let sequences = Vec::from_iter(&sequences);
        let loss = LossGrad { temperature: 1.0, log_prob_grad: &|_, _| 1.0, logits_grad: None };
        let grads = learner.forward_backward(&sequences, None, loss)?.grads;
        let scores = score(&*learner.model.network, &sequences, 1.0, WantedScores::LogProbs)?;
        Ok([
            grads.values().flat_map(flat_values).collect(),
            scores.into_iter().flat_map(|scores| scores.log_probs).collect(),
        ])
    }

    #[test]
    fn a_full_gpu_gets_smaller_passes_or_says_what_to_change() {
        // The attention scores of one row take 37 kB, and those of all rows 225 kB.
        let [grads, scores] = run_with_memory(usize::MAX).unwrap();
        let [grads_in_parts, scores_in_parts] = run_with_memory(50_000).unwrap();
        assert_close(&grads_in_parts, &grads, 1e-5);
        assert_close(&scores_in_parts, &scores, 1e-5);
        let error = run_with_memory(30_000).unwrap_err().to_string();
        assert!(error.contains("ran out of memory; use shorter rows"), "{error}");
    }
}
