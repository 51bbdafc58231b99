//! Tests each strategy on Countdown, with a scripted model.

use super::config::StrategyKind::*;
use super::config::{DEFAULT_MAX_EXPANSIONS, StrategyConfig};
use crate::model::generate::Completion;
use crate::strategies::{MissingSamples, Sample, SampleCache, SampleSpec, StrategyOutput, Trial};
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::WRONG_MARK;
use crate::tasks::countdown::strategies::read_sample;
use crate::tasks::countdown::verifier::VerdictScores;

/// Makes 24 from 2, 3 and 4. `model` gives a sample's text, tokens and log-probability, and its reward is its length.
fn run(
    strategy: &StrategyConfig,
    token_budget: usize,
    mut model: impl FnMut(&SampleSpec) -> (String, usize, f64),
) -> StrategyOutput {
    let problem = Problem { nums: vec![2, 3, 4], target: 24 };
    let scores = VerdictScores::default();
    let mut samples = SampleCache::new();
    loop {
        match strategy
            .run(Trial::new(&samples, 100).with_token_budget(token_budget), Some(&problem))
        {
            Ok(outcome) => return outcome,
            Err(MissingSamples(specs)) => samples.extend(specs.into_iter().map(|spec| {
                let (text, tokens, log_prob) = model(&spec);
                let reward = Some(text.len() as f64);
                let completion =
                    Completion { text, tokens: vec![0; tokens], log_prob, ..Completion::default() };
                (spec, Sample { reward, ..read_sample(&problem, &scores, completion) })
            })),
        }
    }
}

fn block(text: &str) -> String {
    if text.contains("<answer>") { text.to_owned() } else { format!("<answer>{text}</answer>") }
}

/// A model that gives these answers in turn, each in ten tokens.
fn saying<'a>(answers: &'a [&str]) -> impl FnMut(&SampleSpec) -> (String, usize, f64) + 'a {
    let mut answers = answers.iter();
    move |_| (block(answers.next().unwrap()), 10, -1.0)
}

fn summary(outcome: &StrategyOutput) -> (&str, usize, usize) {
    (outcome.answer.as_deref().unwrap_or("none"), outcome.tokens, outcome.verifier_calls)
}

#[test]
fn each_strategy_picks_by_its_own_rule() {
    let worked = "Try (2*3*4=24), so <answer>2+3+4</answer>";
    for (method, texts, expected) in [
        (Single, &[worked][..], ("2+3+4", 10, 0)),
        (ParseMultiple, &[worked], ("2*3*4", 10, 1)),
        (ParseMultiple, &["12*2 <answer>2+3</answer>"], ("2+3", 10, 1)),
        (Rerank, &["2+3+4", "4*3*2", "2*3*4"], ("4*3*2", 20, 2)),
        (SelfConsistency, &["2*3*4", "2+3+4", "4+3+2"], ("2+3+4", 30, 0)),
        (SelfConsistency, &["what", "what", "2+3"], ("2+3", 30, 0)),
        (SelfConsistency, &["2-3", "2*3*4", "2+3"], ("2-3", 30, 0)),
        (SelfConsistencyVerified, &["2+3+4", "2+3+4", "2*3*4"], ("2*3*4", 30, 2)),
        (SelfConsistencyVerified, &["4*3*2", "2*3*4", "2 * 3 * 4"], ("2*3*4", 30, 2)),
        (ConfidenceTemperature, &["2+3+4", "2*3*4"], ("2*3*4", 20, 2)),
        (ConfidenceTemperature, &["4*3*2", "2*3*4"], ("4*3*2", 20, 2)),
        (AltVerifier, &["2+3+4", "12*2"], ("12*2", 20, 2)),
        (AltVerifier, &["2+3", "2+3+4"], ("2+3+4", 20, 2)),
        (LearnedVerifier, &["2*3*4", "(2+3)+4", "2", "3", "4"], ("(2+3)+4", 50, 0)),
    ] {
        let outcome = run(&StrategyConfig::new(method), usize::MAX, saying(texts));
        assert_eq!(summary(&outcome), expected, "{method:?}");
    }
}

#[test]
fn confidence_takes_the_likeliest_by_sum_or_by_mean() {
    let drawn =
        [("2*3*4", 5, -9.0), ("2", 2, -2.0), ("3", 30, -3.0), ("4", 5, -9.0), ("5", 5, -9.0)];
    for (per_token, expected) in [(false, "2"), (true, "3")] {
        let outcome =
            run(&StrategyConfig { per_token, ..StrategyConfig::new(Confidence) }, 100, |spec| {
                let (text, tokens, log_prob) = drawn[spec.index];
                (block(text), tokens, log_prob)
            });
        assert_eq!(summary(&outcome).0, expected);
    }
}

#[test]
fn a_strategy_stops_when_its_tokens_or_its_calls_run_out() {
    let (rerank, answers) = (StrategyConfig::new(Rerank), ["2+3", "2 + 3", "3+4", "2*3*4"]);
    let within = |tokens| run(&rerank, tokens, saying(&answers));
    assert_eq!(summary(&within(9)), ("none", 9, 0));
    assert_eq!(summary(&within(39)), ("2+3", 39, 2));
    assert_eq!(summary(&within(40)), ("2*3*4", 40, 3));
    let limited = StrategyConfig { max_verifier_calls: Some(2), ..rerank.clone() };
    assert_eq!(summary(&run(&limited, 100, saying(&answers))), ("2+3", 30, 2));
    assert_eq!([rerank.guess_budget(), limited.guess_budget()], [5, 2]);
}

#[test]
fn revise_goes_on_from_its_own_wrong_answers() {
    let (mut read, mut model) = (vec![], saying(&["2+3", "3+4", "2*3*4"]));
    let outcome = run(&StrategyConfig::new(Revise), 100, |spec| {
        read.push(spec.history.concat());
        model(spec)
    });
    let [first, second] = ["2+3", "3+4"].map(|answer| block(answer) + WRONG_MARK);
    assert_eq!(read, [String::new(), first.clone(), first + &second]);
    assert_eq!(summary(&outcome), ("2*3*4", 30, 3));
    assert_eq!(outcome.completion, read[2].clone() + &block("2*3*4"));
}

/// Its likeliest first lines slip or invent a number, and its likeliest claim is false.
fn stepping(spec: &SampleSpec) -> (String, usize, f64) {
    let lines: [(&str, f64); 4] = match spec.history.concat().as_str() {
        "" => [("4+3=8\n", 0.4), ("6+6=12\n", 0.3), ("4+3=7\n", 0.2), ("4*3=12\n", 0.1)],
        "4+3=7\n" => [("7*2=24 yes\n", 0.9); 4],
        "4*3=12\n" => [("12*2=24 yes\n", 0.9); 4],
        "4*3=12\n12*2=24 yes\n" => [("<answer>4*3*2</answer>", 0.9); 4],
        pruned => panic!("it went on after {pruned:?}"),
    };
    let (line, probability) = lines[spec.index % 4];
    (line.to_owned(), 1, probability.ln())
}

#[test]
fn tree_search_prunes_false_steps_and_pays_for_each_claim_of_the_target() {
    let tree = StrategyConfig::new(TreeSearch);
    let outcome = run(&tree, 100, stepping);
    assert_eq!(outcome.completion, "4*3=12\n12*2=24 yes\n<answer>4*3*2</answer>");
    assert_eq!((summary(&outcome), outcome.step_checks), (("4*3*2", 16, 3), 3));
    let with_calls = |calls| {
        run(&StrategyConfig { max_verifier_calls: Some(calls), ..tree.clone() }, 100, stepping)
    };
    assert_eq!(summary(&with_calls(2)), ("4*3*2", 16, 2));
    assert_eq!(summary(&with_calls(1)), ("none", 8, 1));
}

#[test]
fn tree_search_finds_nothing_that_the_model_does_not_propose() {
    let outcome =
        run(&StrategyConfig::new(TreeSearch), usize::MAX, |_| ("2+3=5\n".to_owned(), 1, 0.0));
    assert_eq!(summary(&outcome), ("none", 4 * DEFAULT_MAX_EXPANSIONS, 0));
}
