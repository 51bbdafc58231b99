//! Tests of Countdown's verifier, generator, traces and equation checks.

use std::collections::HashSet;

use super::equations::{NumberUsage, ReachedValues, find_equations};
use super::generator::{ProblemRanges, generate_problems};
use super::traces::{AttemptOrder, TraceStyle, build_trace};
use super::verifier::{Verdict, VerdictScores, extract_answer};
use super::{Problem, WRONG_MARK, expression};
use crate::random::Seed;

fn problem(nums: &[i64], target: i64) -> Problem {
    Problem { nums: nums.to_vec(), target }
}

fn style(order: AttemptOrder) -> TraceStyle {
    TraceStyle { order, dead_ends: 3, miss_rate: 0.5, revision_rate: 0.0 }
}

#[test]
fn the_verifier_is_exact_and_takes_any_spelling_of_the_four_operations() {
    for (text, nums, target) in [
        ("8/(3-8/3)", &[3, 3, 8, 8][..], 24),
        ("(9 − 5)\n× 12 ÷ 2", &[2, 5, 9, 12], 24),
        ("-3+10", &[3, 10], 7),
    ] {
        assert_eq!(problem(nums, target).verify(Some(text)), Verdict::Right, "{text}");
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
        assert_ne!(problem(nums, target).verify(Some(text)), Verdict::Right, "{text}");
    }
}

#[test]
fn the_last_whole_answer_block_is_scored() {
    let score = |completion| {
        VerdictScores::default().score_for(problem(&[4, 6], 24).verify(extract_answer(completion)))
    };
    assert_eq!(score("<answer>4+6</answer> no, <answer>\n4*6\n</answer> <answer>6"), 1.0);
    assert_eq!(score("<answer>4*6</answer><answer>4+6</answer>"), 0.1);
    assert_eq!(score("4*6"), 0.0);
}

#[test]
fn generated_problems_are_distinct_and_every_line_of_their_traces_is_true() {
    let ranges = ProblemRanges { sizes: &[3, 3, 3, 4, 5, 6], numbers: 1..=30, targets: 10..=100 };
    let generated: Vec<Problem> =
        generate_problems(ranges, Seed::new(0)).take(200).map(Result::unwrap).collect();
    let distinct: HashSet<_> =
        generated.iter().map(|problem| (problem.sorted_nums(), problem.target)).collect();
    assert_eq!(distinct.len(), 200);
    for order in [AttemptOrder::SumsFirst, AttemptOrder::Varied, AttemptOrder::Greedy] {
        let mut all = String::new();
        for problem in generated.iter().chain([&problem(&[3, 3, 8, 8], 24)]) {
            let text =
                build_trace(problem, style(order), Seed::new(0)).unwrap().unwrap().completion;
            assert_eq!(problem.verify(extract_answer(&text)), Verdict::Right, "{text}");
            assert!(text.matches(" no\n").count() <= 3);
            for line in text.lines().filter(|line| line.contains('=')) {
                let (working, check) = line.split_once(' ').unwrap_or((line, ""));
                let values: Vec<_> = working
                    .split('=')
                    .map(|side| expression::evaluate(side).unwrap().value)
                    .collect();
                assert!(values.iter().all(|value| *value == values[0]), "{text}");
                let is_target = values[0] == expression::to_fraction(problem.target);
                assert!(check.is_empty() || (check == "yes") == is_target, "{text}");
            }
            all += &text;
        }
        assert!(["+", "-", "*", "/", " no\n"].iter().all(|part| all.contains(part)));
    }
}

#[test]
fn a_nearest_trace_checks_each_division_and_stops_at_a_remainder() {
    let ranges = ProblemRanges { sizes: &[3, 4], numbers: 1..=99, targets: 10..=100 };
    let generated = generate_problems(ranges, Seed::new(0)).take(100).map(Result::unwrap);
    let value = |text| expression::evaluate(text).unwrap().value;
    let trace =
        |problem: &Problem| build_trace(problem, style(AttemptOrder::Nearest), Seed::new(0));
    let mut num_remainders = 0;
    let traces =
        Vec::from_iter(generated.map(|one| (trace(&one).unwrap().unwrap().completion, one)));
    for (text, problem) in &traces {
        assert_eq!(problem.verify(extract_answer(text)), Verdict::Right, "{text}");
        assert!(text.matches(" no\n").count() <= 3 && text.matches(" yes\n").count() == 1);
        for line in text.lines().filter(|line| line.contains('=')) {
            let words = Vec::from_iter(line.split([' ', '=']));
            let is_true = value(words[0]) == value(words[1]);
            if let Some((_, divisor)) = words[0].split_once('/') {
                assert_eq!(value(words[3]), value(words[1]) * value(divisor), "{text}");
                assert!(is_true || line.ends_with(" no"), "{text}");
                num_remainders += usize::from(!is_true);
            } else {
                assert!(is_true, "{text}");
            }
        }
    }
    assert!(num_remainders > 0);
    let by_fractions = problem(&[3, 3, 8, 8], 24);
    let text = trace(&by_fractions).unwrap().unwrap().completion;
    assert_eq!(by_fractions.verify(extract_answer(&text)), Verdict::Right, "{text}");
    assert_eq!(trace(&problem(&[1, 1, 1], 50)).unwrap(), None);
    assert!(trace(&problem(&[1; 6], 6)).unwrap_err().to_string().contains("at most 5"));
}

#[test]
fn an_unsolvable_problem_has_no_trace_and_a_small_range_runs_out() {
    assert_eq!(
        build_trace(&problem(&[1, 1, 1], 50), style(AttemptOrder::Varied), Seed::new(0)).unwrap(),
        None
    );
    let few = generate_problems(
        ProblemRanges { sizes: &[3], numbers: 1..=1, targets: 3..=3 },
        Seed::new(0),
    );
    let are_ok: Vec<bool> = few.take(2).map(|problem| problem.is_ok()).collect();
    assert_eq!(are_ok, [true, false]);
}

fn three_number_problems() -> impl Iterator<Item = Problem> {
    let ranges = ProblemRanges { sizes: &[3], numbers: 1..=99, targets: 10..=100 };
    generate_problems(ranges, Seed::new(0)).take(200).map(Result::unwrap)
}

#[test]
fn the_greedy_attempt_solves_all_three_numbers_that_sums_can() {
    for problem in three_number_problems() {
        let text = build_trace(&problem, style(AttemptOrder::Greedy), Seed::new(0))
            .unwrap()
            .unwrap()
            .completion;
        assert_eq!(
            text.contains(" no\n"),
            problem.required_operations() == Some("products"),
            "{text}"
        );
    }
}

#[test]
fn a_revision_reads_only_wrong_answers_and_learns_only_a_right_one() {
    let style = TraceStyle { revision_rate: 1.0, ..style(AttemptOrder::Greedy) };
    let mut revisions = 0;
    for problem in three_number_problems() {
        let trace = build_trace(&problem, style, Seed::new(0)).unwrap().unwrap();
        for attempt in trace.rejected.split_terminator(WRONG_MARK) {
            assert_eq!(problem.verify(extract_answer(attempt)), Verdict::RightNumbers, "{attempt}");
            revisions += 1;
        }
        assert_eq!(problem.verify(extract_answer(&trace.completion)), Verdict::Right);
        assert!(find_equations(&trace.completion).all(|equation| equation.is_true), "{trace:?}");
    }
    assert!(revisions > 100);
}

#[test]
fn equations_are_found_in_prose_too() {
    let holds = |text| find_equations(text).map(|equation| equation.is_true).collect::<Vec<_>>();
    assert_eq!(holds("40+33=73 yes\n9*7=61"), [true, false]);
    assert_eq!(holds("- Step 2: (9 − 5) × 3 = 4 × 3 = 12.\n-2+26=24"), [true, true]);
    assert_eq!(holds("x = y\n7/2=3.5\n3 x 4 + 2 = 14\n1.5+2=4"), [false; 0]);
}

#[test]
fn a_step_may_use_each_number_and_earlier_result_once() {
    use NumberUsage::*;
    let mut working = ReachedValues::new(&problem(&[9, 5, 5], 20));
    let steps = "9-5=4\n4+9=13\n6+5=11\n4*5=20\n5+5=10\n10+4=14";
    let usages: Vec<_> = find_equations(steps).map(|equation| working.add(&equation)).collect();
    assert_eq!(usages, [Partial, Impossible, Impossible, Complete, Partial, Impossible]);
}

#[test]
fn a_guess_is_right_as_often_as_its_spellings_allow() {
    // Of the 8 expressions over two numbers, 2 add them.
    assert!((problem(&[4, 6], 10).guess_accuracy() - 0.25).abs() < 0.03);
    assert_eq!(problem(&[1, 1, 1], 50).guess_accuracy(), 0.0);
}
