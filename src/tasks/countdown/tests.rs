use super::generator::{Ranges, problems};
use super::strategies::{Method, Sample, Strategy};
use super::traces::{Order, Style, trace};
use super::verifier::{Scores, Verdict, answer};
use super::{Problem, expression};
use crate::model::generate::Completion;
use crate::random::Seed;

fn problem(nums: &[i64], target: i64) -> Problem {
    Problem { nums: nums.to_vec(), target }
}

#[test]
fn the_verifier_is_exact_and_takes_any_spelling_of_the_four_operations() {
    for (text, nums, target) in [
        ("8/(3-8/3)", &[3, 3, 8, 8][..], 24),
        ("(9 − 5)\n× 12 ÷ 2", &[2, 5, 9, 12], 24),
        ("-3+10", &[3, 10], 7),
    ] {
        assert_eq!(problem(nums, target).verdict(Some(text)), Verdict::Right, "{text}");
    }
}

#[test]
fn the_verifier_refuses_cheats() {
    let deep = format!("{}7{}", "(".repeat(400), ")".repeat(400));
    for (text, nums, target) in [
        ("2**5+3", &[2, 5, 3][..], 35),
        ("97//10+4", &[97, 10, 4], 13),
        ("2.5*4", &[2, 5, 4], 10),
        ("50+1/99/98/97", &[50, 1, 99, 98, 97], 50),
        ("24", &[4, 6], 24),
        ("4*6*1", &[4, 6], 24),
        ("4+4", &[4, 6], 8),
        ("4(6)", &[4, 6], 24),
        ("5/(3-3)", &[5, 3, 3], 0),
        ("99999999999999999999999", &[9], 9),
        (&deep, &[7], 7),
    ] {
        assert_ne!(problem(nums, target).verdict(Some(text)), Verdict::Right, "{text}");
    }
}

#[test]
fn the_last_whole_answer_block_is_scored() {
    let score = |completion| Scores::default().of(problem(&[4, 6], 24).verdict(answer(completion)));
    assert_eq!(score("<answer>4+6</answer> no, <answer>\n4*6\n</answer> <answer>6"), 1.0);
    assert_eq!(score("<answer>4*6</answer><answer>4+6</answer>"), 0.1);
    assert_eq!(score("4*6"), 0.0);
}

#[test]
fn generated_problems_are_distinct_and_every_line_of_their_traces_is_true() {
    let ranges = Ranges { sizes: &[3, 3, 3, 4, 5, 6], numbers: 1..=30, targets: 10..=100 };
    let made: Vec<Problem> = problems(ranges, Seed::new(0)).take(200).map(Result::unwrap).collect();
    assert_eq!(
        std::collections::HashSet::<_>::from_iter(
            made.iter().map(|made| (made.sorted(), made.target))
        )
        .len(),
        200
    );
    for order in [Order::SumsFirst, Order::Varied] {
        let mut all = String::new();
        for problem in made.iter().chain([&problem(&[3, 3, 8, 8], 24)]) {
            let text = trace(problem, Style { order, dead_ends: 3, miss_rate: 0.5 }, Seed::new(0))
                .unwrap()
                .unwrap();
            assert_eq!(problem.verdict(answer(&text)), Verdict::Right, "{text}");
            assert!(text.matches(" no\n").count() <= 3);
            for line in text.lines().filter(|line| line.contains('=')) {
                let (working, check) = line.split_once(' ').unwrap_or((line, ""));
                let values = Vec::from_iter(
                    working.split('=').map(|stage| expression::evaluate(stage).unwrap().value),
                );
                assert!(values.iter().all(|value| *value == values[0]), "{text}");
                let is_target = values[0] == expression::whole(problem.target);
                assert!(check.is_empty() || (check == "yes") == is_target, "{text}");
            }
            all += &text;
        }
        assert!(["+", "-", "*", "/", " no\n"].iter().all(|part| all.contains(part)));
    }
}

#[test]
fn an_unsolvable_problem_has_no_trace_and_a_small_range_runs_out() {
    let style = Style { order: Order::Varied, dead_ends: 3, miss_rate: 0.5 };
    assert_eq!(trace(&problem(&[1, 1, 1], 50), style, Seed::new(0)).unwrap(), None);
    let few = problems(Ranges { sizes: &[3], numbers: 1..=1, targets: 3..=3 }, Seed::new(0));
    assert_eq!(Vec::from_iter(few.take(2).map(|problem| problem.is_ok())), [true, false]);
}

/// Samples for making 24 from 2, 3 and 4, as their text, tokens and log-probability.
fn pool(strategy: &Strategy, drawn: &[(&str, usize, f64)]) -> Vec<Sample> {
    let completions = drawn.iter().map(|&(text, tokens, log_prob)| {
        let text = if text.contains("<answer>") {
            text.to_owned()
        } else {
            format!("<answer>{text}</answer>")
        };
        Completion { text, tokens: vec![0; tokens], log_prob, ..Completion::default() }
    });
    strategy
        .tickets()
        .into_iter()
        .zip(completions)
        .map(|(ticket, completion)| Sample { ticket, completion, reward: None })
        .collect()
}

fn picked(strategy: &Strategy, drawn: &[(&str, usize, f64)]) -> (String, usize) {
    let (problem, pool) = (problem(&[2, 3, 4], 24), pool(strategy, drawn));
    let (samples, needed) = strategy.gather(&problem, &pool, false);
    assert_eq!(needed, []);
    let pick = strategy.pick(&problem, &samples, &Scores::default()).unwrap();
    (pick.expression.unwrap().to_owned(), pick.tokens)
}

#[test]
fn each_strategy_picks_by_its_own_rule() {
    use Method::*;
    let worked = "Try (2*3*4=24), so <answer>2+3+4</answer>";
    for (method, texts, expected, samples_spent) in [
        (Single, &[worked][..], "2+3+4", 1),
        (ParseMultiple, &[worked], "2*3*4", 1),
        (ParseMultiple, &["12*2 <answer>2+3</answer>"], "2+3", 1),
        (Rerank, &["2+3+4", "4*3*2", "2*3*4"], "4*3*2", 2),
        (SelfConsistency, &["2*3*4", "2+3+4", "4+3+2"], "2+3+4", 3),
        (SelfConsistency, &["what", "what", "2+3"], "2+3", 3),
        (SelfConsistency, &["2-3", "2*3*4", "2+3"], "2-3", 3),
        (SelfConsistencyVerified, &["2+3+4", "2+3+4", "2*3*4"], "2*3*4", 3),
        (SelfConsistencyVerified, &["4*3*2", "2*3*4", "2 * 3 * 4"], "2*3*4", 3),
        (ConfidenceTemperature, &["2+3+4", "2*3*4"], "2*3*4", 2),
        (ConfidenceTemperature, &["4*3*2", "2*3*4"], "4*3*2", 2),
        (AltVerifier, &["2+3+4", "12*2"], "12*2", 2),
        (AltVerifier, &["2+3", "2+3+4"], "2+3+4", 2),
    ] {
        let drawn = Vec::from_iter(texts.iter().map(|&text| (text, 10, -1.0)));
        assert_eq!(
            picked(&Strategy::new(method), &drawn),
            (expected.to_owned(), 10 * samples_spent),
            "{method:?}"
        );
    }
}

#[test]
fn confidence_takes_the_likeliest_by_sum_or_by_mean() {
    let drawn =
        [("2*3*4", 5, -9.0), ("2", 2, -2.0), ("3", 30, -3.0), ("4", 5, -9.0), ("5", 5, -9.0)];
    let by_sum = Strategy::new(Method::Confidence);
    assert_eq!(picked(&by_sum, &drawn).0, "2");
    assert_eq!(picked(&Strategy { per_token: true, ..by_sum }, &drawn).0, "3");
}
