//! Compares RLOO, GRPO and DPO with TRL, and PPO and distillation with plain PyTorch, on one fixed rollout.
//!
//! The other half of each test is in `reinforcement.py`.

use serde_json::{Value, json};

use super::{assert_within, python};
use crate::model::generate::{Completion, LogProbAndEntropy};
use crate::model::network::Network;
use crate::model::pack::TokenSequence;
use crate::model::score::{WantedScores, score};
use crate::model::tests::{
    TinyModel, completion_sequence, random_tensor, random_tokens, test_device,
};
use crate::model::{Precision, safetensors};
use crate::random::Seed;
use crate::statistics::mean;
use crate::train::StepMetrics;
use crate::train::adamw::AdamWConfig;
use crate::train::distill::Distillation;
use crate::train::dpo::Dpo;
use crate::train::epochs::Objective;
use crate::train::losses::policy_loss;
use crate::train::rl::grpo::{GrpoAlgorithm, LossAveraging, RewardScaling};
use crate::train::rl::tests::{tiny_grpo, tiny_ppo, tiny_settings};
use crate::train::rl::{Episode, RlAlgorithm, RlSettings, Rollout, ppo::PpoAlgorithm, rloo};
use crate::train::trainable_model::{ReferenceModel, TrainableModel};

const SCORES: [f64; 8] = [1.0, 0.1, 0.1, 0.0, 0.0, 1.0, 1.0, 0.1];
/// These completions are cut off, so they lack the EOS token.
const TRUNCATED: [usize; 2] = [2, 5];
const MAX_NEW_TOKENS: usize = 12;
const LR: f64 = 5e-3;
/// This must be the sampling temperature of `tiny_settings`.
const TEMPERATURE: f32 = 0.8;

/// A rollout of two prompts with four completions each, and the models to train on it. The policy
/// has an adapter, and the reference has none.
struct FixedBatch {
    tiny: TinyModel,
    learner: TrainableModel,
    reference: ReferenceModel,
    episodes: Vec<Episode>,
    settings: RlSettings<'static>,
}

/// Makes up the episode at `index`, as if `policy` had sampled it.
fn fixed_episode(index: usize, policy: &dyn Network, reference: &dyn Network) -> Episode {
    let prompt_index = index / 4;
    let prompt = random_tokens(prompt_index as u64, 3 + prompt_index);
    let cut_off = TRUNCATED.contains(&index);
    let last_token = if cut_off { 50 } else { 0 };
    let completion = [random_tokens(9 + index as u64, 1 + index), vec![last_token]].concat();
    let sequence = completion_sequence(&prompt, &completion);
    let score_under = |network: &dyn Network| {
        score(network, &[&sequence], TEMPERATURE, WantedScores::HiddenStates).unwrap().remove(0)
    };
    let token_stats = score_under(policy)
        .log_probs
        .into_iter()
        .map(|log_prob| LogProbAndEntropy { log_prob, entropy: 0.0 })
        .collect();
    let reference = score_under(reference);
    let completion = Completion { token_stats, cut_off, ..Completion::default() };
    Episode {
        prompt_index,
        completion,
        sequence,
        score: Some(SCORES[index]),
        parts: Default::default(),
        reference,
    }
}

impl FixedBatch {
    fn new() -> Self {
        let tiny = TinyModel::new("llama");
        let adamw = AdamWConfig { betas: [0.9, 0.999], weight_decay: 0.01, max_grad_norm: 0.5 };
        let learner = TrainableModel::with_adapter(
            tiny.stored(),
            tiny.adapter(),
            tiny.stored().load_base(test_device(), Precision::F32).unwrap(),
            test_device(),
            adamw,
        )
        .unwrap();
        let reference = tiny.stored().load(test_device(), Precision::F32).unwrap().network;
        let episodes = (0..SCORES.len())
            .map(|index| fixed_episode(index, &*learner.model.network, &*reference))
            .collect();
        Self {
            tiny,
            learner,
            reference: ReferenceModel::Network(reference),
            episodes,
            settings: RlSettings {
                kl_coef: 0.05,
                max_new_tokens: MAX_NEW_TOKENS,
                ..tiny_settings(1, LR)
            },
        }
    }

    /// Sends `request` and this batch to the Python half, and returns its results.
    fn run_python(&self, mut request: Value) -> Value {
        let adapter = self.tiny.folder().join("adapter");
        std::fs::create_dir(&adapter).unwrap();
        self.tiny.adapter().write(&adapter, None).unwrap();
        let parts = self
            .episodes
            .iter()
            .map(|episode| episode.sequence.tokens.split_at(episode.sequence.targets[0]));
        let (prompts, completions): (Vec<_>, Vec<_>) = parts.unzip();
        let scores: Vec<Option<f64>> = self.episodes.iter().map(|episode| episode.score).collect();
        request["batch"] = json!({
            "folder": self.tiny.folder(),
            "prompts": prompts,
            "completions": completions,
            "scores": scores,
        });
        python("reinforcement.py", &request)
    }

    /// Takes the score of one episode of the first group, and of all but one of the second.
    fn without_some_scores(mut self) -> Self {
        for index in [1, 4, 5, 7] {
            self.episodes[index].score = None;
        }
        self
    }

    fn optimise(&mut self, algorithm: &mut dyn RlAlgorithm) -> StepMetrics {
        let Self { episodes, reference, settings, .. } = self;
        let rollout =
            Rollout { episodes, prompts: &[], reference, settings, lr: LR, seed: Seed::new(0) };
        algorithm.optimise(&mut self.learner, &rollout).unwrap()
    }

    /// Returns the policy's present log-probability of every completion token.
    fn log_probs(&self) -> Vec<f32> {
        let sequences: Vec<&TokenSequence> =
            self.episodes.iter().map(|episode| &episode.sequence).collect();
        score(&*self.learner.model.network, &sequences, TEMPERATURE, WantedScores::LogProbs)
            .unwrap()
            .into_iter()
            .flat_map(|scores| scores.log_probs)
            .collect()
    }
}

/// Writes a missing advantage as TRL does.
fn or_zeros(advantages: Vec<Option<f64>>) -> Vec<f64> {
    advantages.into_iter().map(|advantage| advantage.unwrap_or(0.0)).collect()
}

#[test]
#[ignore = "needs Python"]
fn rloo_agrees_with_trl() {
    compare_rloo(FixedBatch::new());
    compare_rloo(FixedBatch::new().without_some_scores());
}

fn compare_rloo(mut batch: FixedBatch) {
    // The loss is 0 at a ratio of 1, so it is compared at other ratios, some of them clipped.
    let log_ratios = [0.5, -0.4, 0.1, 0.3, -0.1, -0.6, 0.05, 0.0];
    let expected = batch.run_python(json!({"job": "rloo", "log_ratios": log_ratios}));
    let advantages = or_zeros(rloo::advantages(&batch.episodes, &batch.settings));
    let loss = mean(
        advantages
            .iter()
            .zip(log_ratios)
            .map(|(&advantage, log_ratio)| policy_loss(log_ratio, advantage, 0.2).loss),
    );
    assert_within("advantages", advantages, &expected["advantages"], 1e-4);
    assert_within(
        "loss and gradient norm",
        [loss, batch.optimise(&mut rloo::RlooAlgorithm)["grad_norm"]],
        &expected["figures"],
        1e-3,
    );
    assert_within(
        "log-probabilities after the step",
        batch.log_probs(),
        &expected["log_probs"],
        1e-3,
    );
}

#[test]
#[ignore = "needs Python"]
fn grpo_agrees_with_trl() {
    compare_grpo(FixedBatch::new(), tiny_grpo(), json!({"loss_type": "dapo"}));
    let as_in_paper = GrpoAlgorithm { average: LossAveraging::Completions, ..tiny_grpo() };
    compare_grpo(FixedBatch::new(), as_in_paper, json!({"loss_type": "grpo"}));
}

#[test]
#[ignore = "needs Python"]
fn dr_grpo_and_dapo_agree_with_trl() {
    let dr_grpo = GrpoAlgorithm {
        average: LossAveraging::Constant,
        scale_rewards: RewardScaling::None,
        ..tiny_grpo()
    };
    compare_grpo(
        FixedBatch::new(),
        dr_grpo,
        json!({"loss_type": "dr_grpo", "scale_rewards": "none"}),
    );
    let dapo = GrpoAlgorithm { clip_high: 0.28, mask_truncated: true, ..tiny_grpo() };
    let config =
        json!({"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": true});
    compare_grpo(FixedBatch::new(), dapo, config);
}

#[test]
#[ignore = "needs Python"]
fn grpo_with_missing_scores_and_batch_scaling_agrees_with_trl() {
    // TRL applies the KL penalty even to a sample with no score, so this comparison has none.
    let mut batch = FixedBatch::new().without_some_scores();
    batch.settings.kl_coef = 0.0;
    let grpo = GrpoAlgorithm { scale_rewards: RewardScaling::Batch, ..tiny_grpo() };
    compare_grpo(batch, grpo, json!({"loss_type": "dapo", "scale_rewards": "batch", "beta": 0}));
}

/// Compares three updates by `grpo` with TRL's, whose `GRPOConfig` has the arguments in `config`.
fn compare_grpo(mut batch: FixedBatch, grpo: GrpoAlgorithm, mut config: Value) {
    config["max_completion_length"] = MAX_NEW_TOKENS.into();
    let expected = batch.run_python(json!({"job": "grpo", "config": config}));
    let advantages = or_zeros(grpo.advantages(&batch.episodes, batch.settings.group_size));
    assert_within("GRPO's advantages", advantages, &expected["advantages"], 1e-4);
    let metrics = batch.optimise(&mut GrpoAlgorithm { epochs: 3, ..grpo });
    assert!(metrics["clip_fraction"] > 0.1);
    let compared = [metrics["loss"], metrics["grad_norm"]];
    assert_within("GRPO's loss and gradient norm", compared, &expected["figures"], 1e-3);
    assert_within("log-probabilities after GRPO", batch.log_probs(), &expected["log_probs"], 1e-3);
}

#[test]
#[ignore = "needs Python"]
fn dpo_agrees_with_trl() {
    let mut batch = FixedBatch::new();
    let expected = batch.run_python(json!({"job": "dpo"}));
    let reference = std::mem::replace(&mut batch.reference, batch.learner.freeze().unwrap());
    let pairs: Vec<&TokenSequence> =
        batch.episodes.iter().map(|episode| &episode.sequence).collect();
    let step =
        Dpo { beta: 0.1, reference }.loss_and_grads(&mut batch.learner, &pairs, None).unwrap();
    let compared = [step.loss, batch.learner.optimiser_step(step.grads, LR, None).unwrap()];
    assert_within("DPO's loss and gradient norm", compared, &expected["figures"], 1e-3);
    assert_within("log-probabilities after DPO", batch.log_probs(), &expected["log_probs"], 1e-3);
}

#[test]
#[ignore = "needs Python"]
fn ppo_agrees_with_pytorch() {
    let mut batch = FixedBatch::new();
    let mut ppo = PpoAlgorithm { epochs: 3, minibatches: 1, ..tiny_ppo() };
    for (name, tensor) in &mut ppo.critic.weights {
        *tensor = (random_tensor(name, tensor.dims()) * 0.4).unwrap();
    }
    safetensors::save(&ppo.critic.weights, &batch.tiny.folder().join("critic.weights")).unwrap();
    let expected = batch.run_python(json!({"job": "ppo"}));
    let advantages = ppo
        .estimate_advantages(&batch.episodes, batch.settings.kl_coef)
        .unwrap()
        .into_iter()
        .flat_map(|estimate| estimate.advantages);
    assert_within("advantages", advantages, &expected["advantages"], 1e-4);
    let metrics = batch.optimise(&mut ppo);
    assert!(metrics["clip_fraction"] > 0.1);
    let compared =
        ["policy_loss", "value_loss", "clip_fraction", "grad_norm"].map(|name| metrics[name]);
    assert_within("losses, clip fraction and gradient norm", compared, &expected["figures"], 1e-3);
    assert_within(
        "log-probabilities after three epochs",
        batch.log_probs(),
        &expected["log_probs"],
        1e-3,
    );
}

#[test]
#[ignore = "needs Python"]
fn distillation_agrees_with_pytorch() {
    let mut batch = FixedBatch::new();
    let tiny_teacher = TinyModel::new("qwen3");
    let expected = batch.run_python(json!({"job": "distill", "teacher": tiny_teacher.folder()}));
    let teacher = tiny_teacher.stored().load(test_device(), Precision::F32).unwrap();
    let sequences = Vec::from_iter(batch.episodes.iter().map(|episode| &episode.sequence));
    let objective = Distillation { teacher, temperature: 2.0, sample_length: None };
    let step = objective.loss_and_grads(&mut batch.learner, &sequences, None).unwrap();
    let compared = [step.loss, batch.learner.optimiser_step(step.grads, LR, None).unwrap()];
    assert_within("distillation's loss and gradient norm", compared, &expected["figures"], 1e-5);
    assert_within(
        "log-probabilities after distillation",
        batch.log_probs(),
        &expected["log_probs"],
        1e-3,
    );
}
