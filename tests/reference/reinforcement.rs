//! Compares RLOO, GRPO and DPO with TRL, and PPO with plain PyTorch, on one fixed rollout.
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
use crate::train::dpo::Dpo;
use crate::train::epochs::Objective;
use crate::train::losses::policy_loss;
use crate::train::rl::grpo::{self, GrpoAlgorithm, LossAveraging};
use crate::train::rl::tests::{tiny_ppo, tiny_settings};
use crate::train::rl::{Episode, RlAlgorithm, RlSettings, Rollout, ppo::PpoAlgorithm, rloo};
use crate::train::trainable_model::{ReferenceModel, TrainableModel};

const SCORES: [f64; 8] = [1.0, 0.1, 0.1, 0.0, 0.0, 1.0, 1.0, 0.1];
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
    let completion = [random_tokens(9 + index as u64, 1 + index), vec![0]].concat();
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
    let completion = Completion { token_stats, ..Completion::default() };
    Episode { prompt_index, completion, sequence, score: SCORES[index], reference }
}

impl FixedBatch {
    fn new() -> Self {
        let tiny = TinyModel::new("llama");
        let adamw = AdamWConfig { betas: [0.9, 0.999], weight_decay: 0.01, max_grad_norm: 0.5 };
        let learner = TrainableModel::with_adapter(
            tiny.stored(),
            tiny.adapter(),
            test_device(),
            Precision::F32,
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
            settings: RlSettings { kl_coef: 0.05, ..tiny_settings(1, LR) },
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
        request["batch"] = json!({
            "folder": self.tiny.folder(),
            "prompts": prompts,
            "completions": completions,
            "scores": SCORES,
        });
        python("reinforcement.py", &request)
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

#[test]
#[ignore = "needs Python"]
fn rloo_agrees_with_trl() {
    // The loss is 0 at a ratio of 1, so it is compared at other ratios, some of them clipped.
    let log_ratios = [0.5, -0.4, 0.1, 0.3, -0.1, -0.6, 0.05, 0.0];
    let mut batch = FixedBatch::new();
    let expected = batch.run_python(json!({"job": "rloo", "log_ratios": log_ratios}));
    let advantages = rloo::advantages(&batch.episodes, &batch.settings);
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
    for (average, loss_type) in
        [(LossAveraging::Tokens, "dapo"), (LossAveraging::Completions, "grpo")]
    {
        let mut batch = FixedBatch::new();
        let expected = batch.run_python(json!({"job": "grpo", "loss_type": loss_type}));
        let advantages = grpo::advantages(&batch.episodes, &batch.settings);
        assert_within("GRPO's advantages", advantages, &expected["advantages"], 1e-4);
        let metrics = batch.optimise(&mut GrpoAlgorithm { epochs: 3, clip: 0.2, average });
        assert!(metrics["clip_fraction"] > 0.1);
        let compared = [metrics["loss"], metrics["grad_norm"]];
        assert_within("GRPO's loss and gradient norm", compared, &expected["figures"], 1e-3);
        assert_within(
            "log-probabilities after GRPO",
            batch.log_probs(),
            &expected["log_probs"],
            1e-3,
        );
    }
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
