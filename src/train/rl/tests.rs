//! Runs the RL loop with each algorithm on a tiny model.

use std::cell::RefCell;

use rand::seq::SliceRandom;

use super::grpo::{GrpoAlgorithm, LossAveraging, RewardScaling};
use super::paper::WeightedLikelihood;
use super::ppo::PpoAlgorithm;
use super::rloo::RlooAlgorithm;
use super::*;
use crate::model::generate::LogProbAndEntropy;
use crate::model::tests::{
    TinyModel, completion_sequence, exact_precision, flat_values, random_tokens, test_device,
};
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

/// Returns GRPO as its parameters' defaults have it, but with two updates on each rollout.
pub fn tiny_grpo() -> GrpoAlgorithm {
    GrpoAlgorithm {
        epochs: 2,
        clip_low: 0.2,
        clip_high: 0.2,
        average: LossAveraging::Tokens,
        scale_rewards: RewardScaling::Group,
        mask_truncated: false,
    }
}

pub fn every_algorithm() -> [Box<dyn RlAlgorithm>; 4] {
    [
        Box::new(RlooAlgorithm),
        Box::new(tiny_grpo()),
        Box::new(tiny_ppo()),
        Box::new(WeightedLikelihood { epochs: 1 }),
    ]
}

/// Returns settings for rollouts of four prompts, each with four short completions.
pub fn tiny_settings(steps: usize, lr: f64) -> RlSettings<'static> {
    RlSettings {
        steps,
        prompts_per_step: 4,
        max_revisits: 0,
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

/// Returns the tiny model with an adapter to train.
pub fn tiny_learner(tiny: &TinyModel) -> TrainableModel {
    let adamw = AdamWConfig { betas: [0.9, 0.999], weight_decay: 0.0, max_grad_norm: 1.0 };
    let base = tiny.stored().load_base(test_device(), exact_precision()).unwrap();
    TrainableModel::with_adapter(tiny.stored(), tiny.adapter(), base, test_device(), adamw).unwrap()
}

/// Trains an adapter on the tiny model, shows each step to `inspect`, and returns the log.
pub fn train_tiny(
    algorithm: &mut dyn RlAlgorithm,
    reward_fn: RewardFn,
    settings: &RlSettings,
    inspect: &mut dyn FnMut(&RlStepLog, &[Episode]),
) -> Vec<RlStepLog> {
    let tiny = TinyModel::new("llama");
    let mut learner = tiny_learner(&tiny);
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
            inspect(line, episodes);
            log.push(line.clone());
            Ok(())
        },
    )
    .unwrap();
    log
}

fn scored(score: f64) -> Reward {
    Reward { score: Some(score), ..Reward::default() }
}

fn reward_digits(requests: &[RewardRequest]) -> Result<Vec<Reward>> {
    let count_digits = |text: &str| text.chars().filter(char::is_ascii_digit).count() as f64;
    Ok(requests.iter().map(|request| scored(count_digits(request.completion) / 4.0)).collect())
}

fn mean_reward(steps: &[RlStepLog]) -> f64 {
    mean(steps.iter().map(|step| step.reward.unwrap()))
}

#[test]
fn each_algorithm_learns_to_write_digits_unless_the_reward_is_shuffled() {
    let rng = RefCell::new(Seed::new(0).rng());
    let shuffled_reward = |requests: &[RewardRequest]| {
        let mut rewards = reward_digits(requests)?;
        rewards.shuffle(&mut *rng.borrow_mut());
        Ok(rewards)
    };
    let algorithms: [fn() -> Box<dyn RlAlgorithm>; 3] =
        [|| Box::new(RlooAlgorithm), || Box::new(tiny_ppo()), || Box::new(tiny_grpo())];
    let settings = tiny_settings(80, 5e-3);
    for new_algorithm in algorithms {
        let real = train_tiny(&mut *new_algorithm(), &reward_digits, &settings, &mut |_, _| ());
        let before = mean_reward(&real[..10]);
        let after = mean_reward(&real[70..]);
        // Shuffled rewards make the policy a random walk, which drifts to digits in about one run of 25.
        let control_after = mean((0..3).map(|_| {
            let control =
                train_tiny(&mut *new_algorithm(), &shuffled_reward, &settings, &mut |_, _| ());
            mean_reward(&control[70..])
        }));
        assert!(
            before < 0.3 && after > 0.7 && control_after < 0.3,
            "the reward went from {before} to {after}, and to {control_after} when shuffled"
        );
    }
}

#[test]
fn only_prompts_whose_scores_differ_are_revisited_and_new_ones_keep_their_order() {
    // Even prompts always score 1, and the samples of odd ones score 0 and 1 in turn.
    let reward_fn = |requests: &[RewardRequest]| {
        let score = |(index, request): (usize, &RewardRequest)| {
            scored(if request.prompt_index % 2 == 0 { 1.0 } else { (index % 2) as f64 })
        };
        Ok(requests.iter().enumerate().map(score).collect())
    };
    let batches = |max_revisits| {
        let mut batches: Vec<Vec<usize>> = vec![];
        let settings = RlSettings { max_revisits, ..tiny_settings(6, 0.0) };
        train_tiny(&mut RlooAlgorithm, &reward_fn, &settings, &mut |_, episodes| {
            batches.push(episodes.iter().step_by(4).map(|episode| episode.prompt_index).collect());
        });
        batches
    };
    let revisiting = batches(2);
    let mut new_prompts = revisiting[0].clone();
    for pair in revisiting.windows(2) {
        let odd = Vec::from_iter(pair[0].iter().copied().filter(|index| index % 2 == 1).take(2));
        new_prompts.extend(pair[1].strip_suffix(&odd[..]).unwrap());
    }
    assert!(new_prompts.len() < 20 && batches(0).concat().starts_with(&new_prompts));
}

#[test]
fn with_no_learning_rate_the_ratio_is_1_and_the_kl_0() {
    let settings = tiny_settings(3, 0.0);
    for step in train_tiny(&mut RlooAlgorithm, &reward_digits, &settings, &mut |_, _| ()) {
        assert!(step.kl.abs() < 1e-5);
        assert!((step.metrics["ratio"] - 1.0).abs() < 1e-5);
        assert!(step.entropy > 0.0);
    }
    for step in train_tiny(&mut tiny_ppo(), &reward_digits, &settings, &mut |_, _| ()) {
        assert!(step.kl.abs() < 1e-5);
        assert!(step.metrics["approx_kl"] < 1e-10);
        assert_eq!(step.metrics["clip_fraction"], 0.0);
    }
}

#[test]
fn the_missing_eos_penalty_looks_at_the_completion_alone_and_falls_on_its_last_token() {
    let settings = RlSettings { missing_eos_penalty: 3.0, ..tiny_settings(4, 0.0) };
    let always_one = |requests: &[RewardRequest]| Ok(vec![scored(1.0); requests.len()]);
    // An untrained critic predicts 0, so with a lambda of 0 each token's return is its own reward.
    let untrained = PpoAlgorithm { lambda: 0.0, ..tiny_ppo() };
    let mut saw_ended = false;
    let mut saw_cut_off = false;
    train_tiny(&mut tiny_ppo(), &always_one, &settings, &mut |_, episodes| {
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

/// Makes up an episode of three tokens from `seed`, as if `learner` had sampled it.
fn made_up_episode(learner: &TrainableModel, seed: u64, reward: Option<f64>) -> Episode {
    let sequence = completion_sequence(&random_tokens(0, 2), &random_tokens(seed, 3));
    let network = &*learner.model.network;
    let mut reference =
        score(network, &[&sequence], 0.8, WantedScores::HiddenStates).unwrap().remove(0);
    let token_stats = (reference.log_probs.iter())
        .map(|&log_prob| LogProbAndEntropy { log_prob, entropy: 0.0 })
        .collect();
    // The reference differs from the policy, so that the KL penalty has a gradient.
    for log_prob in &mut reference.log_probs {
        *log_prob -= 0.5;
    }
    let completion = Completion { token_stats, ..Completion::default() };
    Episode {
        prompt_index: 0,
        completion,
        sequence,
        score: reward,
        parts: IndexMap::new(),
        reference,
    }
}

/// Returns the weights after an update on groups of three episodes, which `seeds` make up.
fn weights_after(
    algorithm: &mut dyn RlAlgorithm,
    scores: &[Option<f64>],
    seeds: &[u64],
) -> Vec<f32> {
    let tiny = TinyModel::new("llama");
    let mut learner = tiny_learner(&tiny);
    let episodes: Vec<Episode> = (seeds.iter().zip(scores))
        .map(|(&seed, &reward)| made_up_episode(&learner, seed, reward))
        .collect();
    let rollout = Rollout {
        episodes: &episodes,
        prompts: &[RlPrompt { tokens: vec![], eos_tokens: vec![], gold: None }],
        reference: &learner.freeze().unwrap(),
        settings: &RlSettings { group_size: 3, kl_coef: 0.1, ..tiny_settings(1, 1e-2) },
        lr: 1e-2,
        seed: Seed::new(0),
    };
    algorithm.optimise(&mut learner, &rollout).unwrap();
    learner.state().unwrap().take_part("weights").values().flat_map(flat_values).collect()
}

#[test]
fn what_an_unscored_sample_says_changes_no_weight_and_it_is_not_a_0() {
    for index in 0..every_algorithm().len() {
        let after = |middle_score: Option<f64>, middle_seed: u64| {
            let scores = [Some(1.0), middle_score, Some(0.5)];
            weights_after(&mut *every_algorithm()[index], &scores, &[1, middle_seed, 3])
        };
        let unscored = after(None, 2);
        assert!(unscored == after(None, 9), "algorithm {index}");
        assert!(unscored != after(Some(0.0), 2), "algorithm {index}");
    }
}

#[test]
fn a_lone_score_in_its_group_has_no_effect_in_rloo_and_grpo() {
    for algorithm in [&mut RlooAlgorithm as &mut dyn RlAlgorithm, &mut tiny_grpo()] {
        let mut after = |first: f64, lone: f64| {
            let scores = [Some(first), Some(0.0), Some(0.5), None, Some(lone), None];
            weights_after(algorithm, &scores, &[1, 2, 3, 4, 5, 6])
        };
        let weights = after(1.0, 1.0);
        assert!(weights == after(1.0, -1.0));
        assert!(weights != after(-1.0, 1.0));
    }
}

#[test]
fn a_step_with_no_score_makes_no_update_even_with_a_penalty() {
    let settings =
        RlSettings { prompts_per_step: 1, missing_eos_penalty: 1.0, ..tiny_settings(2, 0.1) };
    let no_score = |requests: &[RewardRequest]| Ok(vec![Reward::default(); requests.len()]);
    for mut algorithm in every_algorithm() {
        for step in train_tiny(&mut *algorithm, &no_score, &settings, &mut |_, _| ()) {
            assert!(step.reward.is_none() && step.metrics.is_empty() && step.kl.abs() < 1e-5);
            assert_eq!(step.unscored, NonZeroUsize::new(4));
        }
    }
}

#[test]
fn too_few_rewards_and_rewards_that_are_not_finite_are_errors() {
    let requests = [RewardRequest { prompt_index: 6, completion: "" }];
    let error = |rewards: &[Reward]| check_rewards(&requests, rewards).unwrap_err().to_string();
    assert!(error(&[]).contains("0 rewards to 1 samples"));
    assert!(error(&[scored(f64::NAN)]).contains("NaN to a sample of row 7"));
    let parts = IndexMap::from([("format".to_owned(), f64::INFINITY)]);
    assert!(error(&[Reward { parts, ..scored(1.0) }]).contains("inf to a sample of row 7"));
}
