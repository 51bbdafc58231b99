use serde_json::{Value, json};

use super::{assert_within, python};
use crate::model::generate::{Completion, TokenStats};
use crate::model::score::{ScoreOutput, score};
use crate::model::tests::{Tiny, random, sequence, tokens};
use crate::model::{Precision, safetensors};
use crate::random::Seed;
use crate::statistics::mean;
use crate::train::dpo::Dpo;
use crate::train::epochs::Objective;
use crate::train::learner::{ReferenceModel, TrainableModel};
use crate::train::rl::arithmetic::policy_loss;
use crate::train::rl::grpo::{self, Average, Grpo};
use crate::train::rl::tests::{ppo, settings};
use crate::train::rl::{Episode, RlAlgorithm, RlSettings, Rollout, ppo::Ppo, rloo};
use crate::train::{StepMetrics, adamw};

const SCORES: [f64; 8] = [1.0, 0.1, 0.1, 0.0, 0.0, 1.0, 1.0, 0.1];
const LR: f64 = 5e-3;

/// Two prompts with four completions each. The policy has an adapter, and the reference has none.
struct FixedBatch {
    tiny: Tiny,
    learner: TrainableModel,
    reference: ReferenceModel,
    episodes: Vec<Episode>,
    settings: RlSettings<'static>,
}

impl FixedBatch {
    fn new() -> Self {
        let (tiny, optimiser) = (
            Tiny::new("llama"),
            adamw::AdamWConfig { betas: [0.9, 0.999], weight_decay: 0.01, max_grad_norm: 0.5 },
        );
        let learner = TrainableModel::with_adapter(
            tiny.stored(),
            tiny.adapter(),
            crate::model::tests::device(),
            Precision::F32,
            optimiser,
        )
        .unwrap();
        let reference =
            tiny.stored().load(crate::model::tests::device(), Precision::F32).unwrap().network;
        let episode = |(index, reward): (usize, f64)| {
            let sequence = sequence(
                &tokens(index as u64 / 4, 3 + index / 4),
                &[tokens(9 + index as u64, 1 + index), vec![0]].concat(),
            );
            let [policy, reference] = [&learner.model.network, &reference].map(|network| {
                score(&**network, &[&sequence], 0.8, ScoreOutput::HiddenStates).unwrap().remove(0)
            });
            let draws = policy
                .log_probs
                .iter()
                .map(|&log_prob| TokenStats { log_prob, entropy: 0.0 })
                .collect();
            Episode {
                prompt_index: index / 4,
                completion: Completion { token_stats: draws, ..Completion::default() },
                sequence,
                score: reward,
                reference,
            }
        };
        let episodes = SCORES.into_iter().enumerate().map(episode).collect();
        Self {
            tiny,
            learner,
            reference: ReferenceModel::Network(reference),
            episodes,
            settings: RlSettings { kl: 0.05, ..settings(1, LR) },
        }
    }

    fn ask(&self, mut request: Value) -> Value {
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

    fn log_probs(&self) -> Vec<f32> {
        let sequences = Vec::from_iter(self.episodes.iter().map(|episode| &episode.sequence));
        score(&*self.learner.model.network, &sequences, 0.8, ScoreOutput::LogProbs)
            .unwrap()
            .into_iter()
            .flat_map(|scores| scores.log_probs)
            .collect()
    }
}

#[test]
#[ignore = "needs Python"]
fn rloo_agrees_with_trl() {
    // The loss is 0 at a ratio of 1, so it is compared at others, some of them clipped.
    let (mut batch, log_ratios) = (FixedBatch::new(), [0.5, -0.4, 0.1, 0.3, -0.1, -0.6, 0.05, 0.0]);
    let theirs = batch.ask(json!({"job": "rloo", "log_ratios": log_ratios}));
    let advantages = rloo::advantages(&batch.episodes, &batch.settings);
    let loss = mean(
        advantages
            .iter()
            .zip(log_ratios)
            .map(|(&advantage, log_ratio)| policy_loss(log_ratio, advantage, 0.2).loss),
    );
    assert_within("advantages", advantages, &theirs["advantages"], 1e-4);
    assert_within(
        "loss and gradient norm",
        [loss, batch.optimise(&mut rloo::Rloo)["grad_norm"]],
        &theirs["figures"],
        1e-3,
    );
    assert_within(
        "log-probabilities after the step",
        batch.log_probs(),
        &theirs["log_probs"],
        1e-3,
    );
}

#[test]
#[ignore = "needs Python"]
fn grpo_agrees_with_trl() {
    for (average, loss_type) in [(Average::Tokens, "dapo"), (Average::Completions, "grpo")] {
        let mut batch = FixedBatch::new();
        let theirs = batch.ask(json!({"job": "grpo", "loss_type": loss_type}));
        let advantages = grpo::advantages(&batch.episodes, &batch.settings);
        assert_within("GRPO's advantages", advantages, &theirs["advantages"], 1e-4);
        let figures = batch.optimise(&mut Grpo { epochs: 3, clip: 0.2, average });
        assert!(figures["clip_fraction"] > 0.1);
        let compared = [figures["loss"], figures["grad_norm"]];
        assert_within("GRPO's loss and gradient norm", compared, &theirs["figures"], 1e-3);
        assert_within(
            "log-probabilities after GRPO",
            batch.log_probs(),
            &theirs["log_probs"],
            1e-3,
        );
    }
}

#[test]
#[ignore = "needs Python"]
fn dpo_agrees_with_trl() {
    let mut batch = FixedBatch::new();
    let theirs = batch.ask(json!({"job": "dpo"}));
    let reference = std::mem::replace(&mut batch.reference, batch.learner.freeze().unwrap());
    let pairs = Vec::from_iter(batch.episodes.iter().map(|episode| &episode.sequence));
    let lesson = Dpo { beta: 0.1, reference }.gradients(&mut batch.learner, &pairs, None).unwrap();
    let compared = [lesson.loss, batch.learner.update(lesson.gradients, LR, None).unwrap()];
    assert_within("DPO's loss and gradient norm", compared, &theirs["figures"], 1e-3);
    assert_within("log-probabilities after DPO", batch.log_probs(), &theirs["log_probs"], 1e-3);
}

#[test]
#[ignore = "needs Python"]
fn ppo_agrees_with_pytorch() {
    let (mut batch, mut ppo) = (FixedBatch::new(), Ppo { epochs: 3, minibatches: 1, ..ppo() });
    for (name, tensor) in &mut ppo.critic.weights {
        *tensor = (random(name, tensor.dims()) * 0.4).unwrap();
    }
    safetensors::save(&ppo.critic.weights, &batch.tiny.folder().join("critic.weights")).unwrap();
    let theirs = batch.ask(json!({"job": "ppo"}));
    let advantages = ppo
        .estimate(&batch.episodes, batch.settings.kl)
        .unwrap()
        .into_iter()
        .flat_map(|one| one.advantages);
    assert_within("advantages", advantages, &theirs["advantages"], 1e-4);
    let figures = batch.optimise(&mut ppo);
    assert!(figures["clip_fraction"] > 0.1);
    let compared =
        ["policy_loss", "value_loss", "clip_fraction", "grad_norm"].map(|name| figures[name]);
    assert_within("losses, clip fraction and gradient norm", compared, &theirs["figures"], 1e-3);
    assert_within(
        "log-probabilities after three epochs",
        batch.log_probs(),
        &theirs["log_probs"],
        1e-3,
    );
}
