//! Writes worked solutions to Countdown problems, for a model to be fine-tuned on.
//!
//! Each line is one operation. A line that uses up the numbers ends in `yes` if it makes the target.
//! Otherwise it ends in `no`, and the search goes back to an earlier result:
//!
//! ```text
//! 9-5=4
//! 4-3=1 no
//! 4+3=7 yes
//! <answer>9-5+3</answer>
//! ```

use std::rc::Rc;

use anyhow::{Result, ensure};
use rand::Rng;
use rand::seq::{IteratorRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::expression::{Fraction, Operation, to_fraction};
use super::nearest::nearest_trace;
use super::solver::{
    BinaryNode, ExprTree, IntermediateValueRule, MAX_NUMBERS, next_states, sums_and_differences,
};
use super::{Problem, WRONG_MARK};
use crate::random::Seed;

/// Which attempts a trace makes before its solution.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AttemptOrder {
    // The trace tries + and − in a fixed order, before × and ÷.
    SumsFirst,
    // The trace tries near misses with all four operations, in random order.
    Varied,
    // The trace tries `greedy_attempt`, and then near misses.
    Greedy,
    // `nearest_trace` writes the trace.
    Nearest,
}

/// The settings that decide how much searching and revising a trace shows.
#[derive(Clone, Copy)]
pub struct TraceStyle {
    pub order: AttemptOrder,
    /// The limit on failed attempts.
    pub dead_ends: usize,
    /// The chance of each further near miss.
    pub miss_rate: f64,
    /// The chance that the trace gives wrong answers first, and then revises them.
    pub revision_rate: f64,
}

/// A worked solution to one problem.
#[derive(Debug, PartialEq)]
pub struct SolutionTrace {
    /// Wrong answers, each after its working and before `WRONG_MARK`. They belong in the prompt, so
    /// that the model reads them but is not trained on them.
    pub rejected: String,
    /// The text to train on, which ends in a right answer.
    pub completion: String,
}

/// How many random expressions the near misses are chosen from. Three numbers make about thirty.
const NEAR_MISS_CANDIDATES: usize = 64;
/// A model that revises is often wrong several times running, and should have seen that in training.
const MISS_RATE_IN_REVISIONS: f64 = 0.6;

/// Returns a trace, or `None` if the problem has no solution. It depends on no other problem.
pub fn build_trace(
    problem: &Problem,
    style: TraceStyle,
    seed: Seed,
) -> Result<Option<SolutionTrace>> {
    ensure!(
        problem.nums.len() <= MAX_NUMBERS,
        "it has {} numbers, and the solver takes at most {MAX_NUMBERS}",
        problem.nums.len()
    );
    let target = to_fraction(problem.target);
    let seed = seed.derive(format!("{problem:?}"));
    let mut rng = seed.rng();
    let mut attempts = match style.order {
        AttemptOrder::Nearest => {
            let trace = nearest_trace(problem, style.dead_ends, &mut rng)?;
            return Ok(
                trace.map(|completion| SolutionTrace { rejected: String::new(), completion })
            );
        }
        AttemptOrder::SumsFirst | AttemptOrder::Varied => sums_and_differences(&problem.terms()),
        AttemptOrder::Greedy => greedy_attempt(problem.terms(), target).into_iter().collect(),
    };
    let solution = attempts
        .iter()
        .find(|attempt| attempt.value == target)
        .cloned()
        .or_else(|| problem.solve_by_sums())
        .or_else(|| problem.solve_preferring_whole_numbers());
    let Some(solution) = solution else { return Ok(None) };

    let mut revision_rng = seed.derive("revision").rng();
    let revises = revision_rng.random_bool(style.revision_rate);
    let miss_rate = if revises { MISS_RATE_IN_REVISIONS } else { style.miss_rate };
    match style.order {
        AttemptOrder::SumsFirst | AttemptOrder::Nearest => {}
        AttemptOrder::Varied => {
            attempts = near_misses(problem, style.dead_ends, miss_rate, &mut rng)
        }
        AttemptOrder::Greedy => {
            if revises {
                attempts.retain(|attempt| attempt.value != target);
            }
            let mut misses = near_misses(problem, style.dead_ends, miss_rate, &mut rng);
            misses.retain(|miss| attempts.iter().all(|attempt| attempt.value != miss.value));
            attempts.extend(misses);
        }
    }
    let num_failed = attempts.iter().take_while(|attempt| attempt.value != target).count();
    let dead_ends = &attempts[..num_failed.min(style.dead_ends)];
    Ok(Some(write_trace(dead_ends, &solution, revises.then_some(revision_rng))))
}

/// Writes the failed attempts and then the solution. With `revision_rng`, the last failed attempt and
/// about half of the others are given as answers, and marked wrong.
fn write_trace(
    dead_ends: &[ExprTree],
    solution: &ExprTree,
    mut revision_rng: Option<ChaCha8Rng>,
) -> SolutionTrace {
    let mut lines = vec![];
    let mut num_rejected_lines = 0;
    for (index, attempt) in dead_ends.iter().enumerate() {
        let is_last = index + 1 == dead_ends.len();
        let is_answered = revision_rng.as_mut().is_some_and(|rng| is_last || rng.random_bool(0.5));
        if is_answered {
            // A model gives a wrong answer after falsely claiming the target, so this trace does too.
            let false_claim = ExprTree { value: solution.value, ..attempt.clone() };
            write_steps(&false_claim, Some("yes"), &mut lines);
            lines.push(format!("<answer>{}</answer>{WRONG_MARK}", to_infix(attempt)));
            num_rejected_lines = lines.len();
        } else {
            write_steps(attempt, Some("no"), &mut lines);
        }
    }
    write_steps(solution, Some("yes"), &mut lines);
    let (rejected, kept) = lines.split_at(num_rejected_lines);
    SolutionTrace {
        rejected: rejected.concat(),
        completion: format!("{}<answer>{}</answer>", kept.concat(), to_infix(solution)),
    }
}

/// Adds each number if the target is above both it and the result so far, and otherwise takes their
/// difference.
///
/// This solves any three numbers that + and − can solve, by comparisons that a small model learns fast.
fn greedy_attempt(terms: Vec<ExprTree>, target: Fraction) -> Option<ExprTree> {
    let mut terms = terms.into_iter();
    let mut result = terms.next()?;
    for term in terms {
        result = if target > result.value.max(term.value) {
            result.sum(&term)?
        } else {
            result.difference(&term)?
        };
    }
    Some(result)
}

/// Returns up to `max_misses` of the wrong expressions that come nearest to the target, in random order.
fn near_misses(
    problem: &Problem,
    max_misses: usize,
    miss_rate: f64,
    rng: &mut ChaCha8Rng,
) -> Vec<ExprTree> {
    let mut misses = sums_and_differences(&problem.terms());
    misses.extend((0..NEAR_MISS_CANDIDATES).filter_map(|_| random_product(problem.terms(), rng)));
    misses.retain(|miss| miss.value != to_fraction(problem.target));
    misses.sort_by_key(|miss| (miss.value.numer().abs_diff(problem.target.into()), miss.value));
    misses.dedup_by_key(|miss| miss.value);
    let mut count = 0;
    while count < misses.len().min(max_misses) && rng.random_bool(miss_rate) {
        count += 1;
    }
    misses.truncate(count);
    misses.shuffle(rng);
    misses
}

/// Combines `terms` at random, in whole numbers. Returns `None` if the result uses neither × nor ÷.
fn random_product(mut terms: Vec<ExprTree>, rng: &mut ChaCha8Rng) -> Option<ExprTree> {
    while terms.len() > 1 {
        terms = next_states(&terms, IntermediateValueRule::WholeNumbers).choose(rng)?;
    }
    terms.pop().filter(|term| to_infix(term).contains(['*', '/']))
}

/// Appends a line for each operation in `tree`, such as `9-5=4`. The last line ends in `verdict`, as
/// in `4*6=24 yes`. An intermediate line that is already there is not repeated.
fn write_steps(tree: &ExprTree, verdict: Option<&str>, lines: &mut Vec<String>) {
    let Some(node) = &tree.root else { return };
    write_steps(&node.left, None, lines);
    write_steps(&node.right, None, lines);
    let ending = verdict.map(|verdict| format!(" {verdict}")).unwrap_or_default();
    let line = format!("{}{ending}\n", step_text(node, tree.value));
    if verdict.is_some() || !lines.contains(&line) {
        lines.push(line);
    }
}

/// Writes one operation on the values of its operands, such as `9-5=4`.
pub(super) fn step_text(node: &BinaryNode, result: Fraction) -> String {
    let step = BinaryNode {
        left: ExprTree::number(node.left.value),
        operation: node.operation,
        right: ExprTree::number(node.right.value),
    };
    format!("{}={result}", to_infix(&ExprTree { value: result, root: Some(Rc::new(step)) }))
}

/// Writes `tree` without spaces, and with brackets only where its structure needs them.
pub(super) fn to_infix(tree: &ExprTree) -> String {
    let Some(node) = &tree.root else { return tree.value.to_string() };
    let write_operand = |operand: &ExprTree, is_right: bool| {
        let text = to_infix(operand);
        if needs_brackets(operand, node.operation, is_right) { format!("({text})") } else { text }
    };
    let left = write_operand(&node.left, false);
    let right = write_operand(&node.right, true);
    format!("{left}{}{right}", node.operation.symbol())
}

/// Returns whether `operand` needs brackets on the left or the right of `outer`.
fn needs_brackets(operand: &ExprTree, outer: Operation, is_right: bool) -> bool {
    let inner = match &operand.root {
        Some(node) => node.operation,
        // A fraction is written as a division.
        None if !operand.value.is_integer() => Operation::Divide,
        None => return is_right && *operand.value.numer() < 0,
    };
    (outer.binds_tightly() && !inner.binds_tightly())
        || (is_right && inner.binds_tightly() == outer.binds_tightly())
}
