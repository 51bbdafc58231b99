use std::cell::RefCell;

use candle_core::{D, Tensor, Var};

use super::grpo::{Average, Grpo};
use super::paper::kl_gradient;
use super::ppo::Ppo;
use super::rloo::Rloo;
use super::*;
use crate::model::Precision;
use crate::model::tests::{Tiny, assert_close, random, tokens, values};
use crate::train::adamw;
use crate::train::head::ScalarHead;
use crate::train::schedule::LrSchedule;

pub fn ppo() -> Ppo {
    let critic = ScalarHead::new(60, &[16], Seed::new(0)).unwrap();
    Ppo {
        critic,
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

pub fn settings(steps: usize, lr: f64) -> RlSettings<'static> {
    RlSettings {
        steps,
        prompts_per_step: 4,
        samples: 4,
        rate: LrScheduler { peak: lr, schedule: LrSchedule::Constant, warmup: 0.0 },
        kl: 0.001,
        sampling: SamplingParams { temperature: 0.8, top_k: 0, top_p: 1.0 },
        max_new_tokens: 4,
        stop: &[],
        missing_eos_penalty: 0.0,
        seed: Seed::new(0),
    }
}

fn run(
    algorithm: &mut dyn RlAlgorithm,
    grade: RewardFn,
    settings: &RlSettings,
    report: &mut dyn FnMut(&RlStepLog, &[Episode]),
) -> Vec<RlStepLog> {
    let (tiny, optimiser) = (
        Tiny::new("llama"),
        adamw::AdamWConfig { betas: [0.9, 0.999], weight_decay: 0.0, max_grad_norm: 1.0 },
    );
    let mut learner = TrainableModel::with_adapter(
        tiny.stored(),
        tiny.adapter(),
        crate::model::tests::device(),
        Precision::Bf16,
        optimiser,
    )
    .unwrap();
    // Each prompt holds the end token.
    let tasks = (0..8).map(|seed| RlPrompt {
        tokens: [vec![0], tokens(seed, 3)].concat(),
        eos_tokens: (0..9).collect(),
        gold: None,
    });
    let mut log = vec![];
    train(
        &mut learner,
        algorithm,
        &Vec::from_iter(tasks),
        grade,
        settings,
        None,
        &mut |line, episodes, _| {
            report(line, episodes);
            log.push(line.clone());
            Ok(())
        },
    )
    .unwrap();
    log
}

fn digits(answers: &[(usize, &str)]) -> Result<Vec<f64>> {
    Ok(answers
        .iter()
        .map(|(_, text)| text.chars().filter(char::is_ascii_digit).count() as f64 / 4.0)
        .collect())
}

#[test]
fn each_trainer_learns_to_write_digits_unless_the_reward_is_shuffled() {
    let rng = RefCell::new(Seed::new(0).rng());
    let shuffled = |answers: &[(usize, &str)]| {
        let mut scores = digits(answers)?;
        scores.shuffle(&mut *rng.borrow_mut());
        Ok(scores)
    };
    let trainers: [fn() -> Box<dyn RlAlgorithm>; 3] = [
        || Box::new(Rloo),
        || Box::new(ppo()),
        || Box::new(Grpo { epochs: 2, clip: 0.2, average: Average::Tokens }),
    ];
    for trainer in trainers {
        let [real, control] = [&digits as RewardFn, &shuffled].map(|grade| {
            let log = run(&mut *trainer(), grade, &settings(80, 5e-3), &mut |_, _| ());
            [&log[..10], &log[70..]].map(|steps| mean(steps.iter().map(|step| step.reward)))
        });
        assert!(
            real[0] < 0.3 && real[1] > 0.7 && control[1] < 0.3,
            "{real:?}, and {control:?} when shuffled"
        );
    }
}

#[test]
fn with_no_learning_rate_the_ratio_is_1_and_the_kl_0() {
    for step in run(&mut Rloo, &digits, &settings(3, 0.0), &mut |_, _| ()) {
        assert!(
            step.kl.abs() < 1e-5
                && (step.metrics["ratio"] - 1.0).abs() < 1e-5
                && step.entropy > 0.0
        );
    }
    for step in run(&mut ppo(), &digits, &settings(3, 0.0), &mut |_, _| ()) {
        assert!(
            step.kl.abs() < 1e-5
                && step.metrics["approx_kl"] < 1e-10
                && step.metrics["clip_fraction"] == 0.0
        );
    }
}

#[test]
fn the_missing_eos_penalty_looks_at_the_completion_alone_and_falls_on_its_last_token() {
    let settings = RlSettings { missing_eos_penalty: 3.0, ..settings(4, 0.0) };
    let (untrained, mut seen) = (Ppo { lambda: 0.0, ..ppo() }, [0, 0]);
    run(&mut ppo(), &|answers| Ok(vec![1.0; answers.len()]), &settings, &mut |_, episodes| {
        for estimated in untrained.estimate(episodes, 0.0).unwrap() {
            let tokens = &estimated.episode.completion.tokens;
            let ended = tokens[tokens.len() - 1] < 9;
            assert_eq!(
                estimated.returns,
                [vec![0.0; tokens.len() - 1], vec![if ended { 1.0 } else { -2.0 }]].concat()
            );
            seen[usize::from(ended)] += 1;
        }
    });
    assert!(seen[0] > 0 && seen[1] > 0);
}

#[test]
fn the_exact_kl_gradient_is_what_differentiation_gives() {
    let (logits, reference) =
        (Var::from_tensor(&random("p", &[3, 11])).unwrap(), random("q", &[3, 11]));
    let log = |logits: &Tensor| candle_nn::ops::log_softmax(logits, D::Minus1).unwrap();
    let p = log(&logits).exp().unwrap();
    let divergence = (&p * (log(&logits) - log(&reference)).unwrap()).unwrap().sum_all().unwrap();
    let expected = values(divergence.backward().unwrap().get(&logits).unwrap());
    assert_close(&values(&kl_gradient(&p, &reference).unwrap()), &expected, 1e-5);
}
