//! Runs the RL loop with each algorithm on a tiny model.

use std::cell::RefCell;

use super::grpo::{GrpoAlgorithm, LossAveraging};
use super::ppo::PpoAlgorithm;
use super::rloo::RlooAlgorithm;
use super::*;
use crate::model::Precision;
use crate::model::tests::{TinyModel, random_tokens, test_device};
use crate::train::adamw::AdamWConfig;
use crate::train::head::ScalarHead;
use crate::train::schedule::LrSchedule;

/// Returns PPO with a critic that fits the tiny model.
pub fn tiny_ppo() -> PpoAlgorithm {
    PpoAlgorithm {
        critic: ScalarHead::new(60, &[16], Seed::new(0)).unwrap(),
        epochs: 2,
        minibatches: 2,
        gamma: 1.0,
        lambda: 0.95,
        clip: 0.2,
        value_clip: 0.2,
        value_weight: 0.1,
        value_lr: 1e-2,
    }
}

/// Returns settings for rollouts of four prompts, each with four short completions.
pub fn tiny_settings(steps: usize, lr: f64) -> RlSettings<'static> {
    RlSettings {
        steps,
        prompts_per_step: 4,
        group_size: 4,
        lr_scheduler: LrScheduler { peak: lr, schedule: LrSchedule::Constant, warmup: 0.0 },
        kl_coef: 0.001,
        sampling: SamplingParams { temperature: 0.8, top_k: 0, top_p: 1.0 },
        max_new_tokens: 4,
        stop: &[],
        missing_eos_penalty: 0.0,
        seed: Seed::new(0),
    }
}

/// Trains an adapter on the tiny model, shows each rollout to `inspect`, and returns the log.
fn train_tiny(
    algorithm: &mut dyn RlAlgorithm,
    reward_fn: RewardFn,
    settings: &RlSettings,
    inspect: &mut dyn FnMut(&[Episode]),
) -> Vec<RlStepLog> {
    let tiny = TinyModel::new("llama");
    let adamw = AdamWConfig { betas: [0.9, 0.999], weight_decay: 0.0, max_grad_norm: 1.0 };
    let mut learner = TrainableModel::with_adapter(
        tiny.stored(),
        tiny.adapter(),
        test_device(),
        Precision::Bf16,
        adamw,
    )
    .unwrap();
    // Each prompt starts with an EOS token, which must not count as the end of its completion.
    let prompts: Vec<RlPrompt> = (0..8)
        .map(|seed| RlPrompt {
            tokens: [vec![0], random_tokens(seed, 3)].concat(),
            eos_tokens: (0..9).collect(),
            gold: None,
        })
        .collect();
    let mut log = vec![];
    train(
        &mut learner,
        algorithm,
        &prompts,
        reward_fn,
        settings,
        None,
        &mut |line, episodes, _| {
            inspect(episodes);
            log.push(line.clone());
            Ok(())
        },
    )
    .unwrap();
    log
}

fn reward_digits(completions: &[(usize, &str)]) -> Result<Vec<f64>> {
    Ok(completions
        .iter()
        .map(|(_, text)| text.chars().filter(char::is_ascii_digit).count() as f64 / 4.0)
        .collect())
}

fn mean_reward(steps: &[RlStepLog]) -> f64 {
    mean(steps.iter().map(|step| step.reward))
}

#[test]
fn each_algorithm_learns_to_write_digits_unless_the_reward_is_shuffled() {
    let rng = RefCell::new(Seed::new(0).rng());
    let shuffled_reward = |completions: &[(usize, &str)]| {
        let mut scores = reward_digits(completions)?;
        scores.shuffle(&mut *rng.borrow_mut());
        Ok(scores)
    };
    let algorithms: [fn() -> Box<dyn RlAlgorithm>; 3] = [
        || Box::new(RlooAlgorithm),
        || Box::new(tiny_ppo()),
        || Box::new(GrpoAlgorithm { epochs: 2, clip: 0.2, average: LossAveraging::Tokens }),
    ];
    let settings = tiny_settings(80, 5e-3);
    for new_algorithm in algorithms {
        let real = train_tiny(&mut *new_algorithm(), &reward_digits, &settings, &mut |_| ());
        let control = train_tiny(&mut *new_algorithm(), &shuffled_reward, &settings, &mut |_| ());
        let before = mean_reward(&real[..10]);
        let after = mean_reward(&real[70..]);
        let control_after = mean_reward(&control[70..]);
        assert!(
            before < 0.3 && after > 0.7 && control_after < 0.3,
            "the reward went from {before} to {after}, and to {control_after} when shuffled"
        );
    }
}

#[test]
fn with_no_learning_rate_the_ratio_is_1_and_the_kl_0() {
    let settings = tiny_settings(3, 0.0);
    for step in train_tiny(&mut RlooAlgorithm, &reward_digits, &settings, &mut |_| ()) {
        assert!(step.kl.abs() < 1e-5);
        assert!((step.metrics["ratio"] - 1.0).abs() < 1e-5);
        assert!(step.entropy > 0.0);
    }
    for step in train_tiny(&mut tiny_ppo(), &reward_digits, &settings, &mut |_| ()) {
        assert!(step.kl.abs() < 1e-5);
        assert!(step.metrics["approx_kl"] < 1e-10);
        assert_eq!(step.metrics["clip_fraction"], 0.0);
    }
}

#[test]
fn the_missing_eos_penalty_looks_at_the_completion_alone_and_falls_on_its_last_token() {
    let settings = RlSettings { missing_eos_penalty: 3.0, ..tiny_settings(4, 0.0) };
    let always_one = |completions: &[(usize, &str)]| Ok(vec![1.0; completions.len()]);
    // An untrained critic predicts 0, so with a lambda of 0 each token's return is its own reward.
    let untrained = PpoAlgorithm { lambda: 0.0, ..tiny_ppo() };
    let mut saw_ended = false;
    let mut saw_cut_off = false;
    train_tiny(&mut tiny_ppo(), &always_one, &settings, &mut |episodes| {
        for estimate in untrained.estimate_advantages(episodes, 0.0).unwrap() {
            let tokens = &estimate.episode.completion.tokens;
            let last = tokens.len() - 1;
            let ended = tokens[last] < 9;
            let mut expected = vec![0.0; tokens.len()];
            expected[last] = if ended { 1.0 } else { -2.0 };
            assert_eq!(estimate.returns, expected);
            saw_ended |= ended;
            saw_cut_off |= !ended;
        }
    });
    assert!(saw_ended && saw_cut_off);
}
