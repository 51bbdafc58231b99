//! Worked solutions to learn from. Each line is one operation, and one that uses up the numbers is
//! checked against the target. After a `no` the search goes back to an earlier result.

use anyhow::{Result, ensure};
use rand::Rng;
use rand::seq::{IteratorRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Problem;
use super::expression::{Operation, whole};
use super::solver::{MOST_NUMBERS, Steps, Term, moves};
use crate::random::Seed;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    SumsFirst,
    Varied,
}

#[derive(Clone, Copy)]
pub struct Style {
    pub order: Order,
    /// The most failed attempts.
    pub dead_ends: usize,
    /// In varied order, the chance that an attempt fails.
    pub miss_rate: f64,
}

/// Random expressions from which the near misses are chosen. Three numbers make about thirty.
const WANDERS: usize = 64;

/// `None` if the problem has no solution. A problem's trace does not depend on any other's.
pub fn trace(problem: &Problem, style: Style, seed: Seed) -> Result<Option<String>> {
    ensure!(
        problem.nums.len() <= MOST_NUMBERS,
        "it has {} numbers, and the solver takes at most {MOST_NUMBERS}",
        problem.nums.len()
    );
    let target = whole(problem.target);
    let mut attempts = sums(&problem.terms());
    let by_sums = attempts.iter().find(|attempt| attempt.value == target).cloned();
    let Some(solution) =
        by_sums.or_else(|| problem.solve(Steps::Whole)).or_else(|| problem.solve(Steps::Any))
    else {
        return Ok(None);
    };
    if style.order == Order::Varied {
        let mut rng = seed.of(format!("{problem:?}")).rng();
        attempts.extend((0..WANDERS).filter_map(|_| wander(problem.terms(), &mut rng)));
        attempts.retain(|attempt| attempt.value != target);
        attempts.sort_by_key(|attempt| {
            (attempt.value.numer().abs_diff(problem.target.into()), attempt.value)
        });
        attempts.dedup_by_key(|attempt| attempt.value);
        attempts.truncate(
            (0..attempts.len().min(style.dead_ends))
                .take_while(|_| rng.random_bool(style.miss_rate))
                .count(),
        );
        attempts.shuffle(&mut rng);
    }
    let failed =
        attempts.iter().take_while(|attempt| attempt.value != target).take(style.dead_ends);
    let mut lines = vec![];
    for (attempt, check) in failed.map(|attempt| (attempt, "no")).chain([(&solution, "yes")]) {
        work_out(attempt, Some(check), &mut lines);
    }
    Ok(Some(format!("{}<answer>{}</answer>", lines.concat(), spell(&solution))))
}

/// Every way to subtract or add each number in turn, never going below zero. Differences come first:
/// they solve more problems, and a small model needs more practice at them.
fn sums(terms: &[Term]) -> Vec<Term> {
    let Some((last, before)) = terms.split_last().filter(|(_, before)| !before.is_empty()) else {
        return terms.to_vec();
    };
    let both = |sum: Term| {
        let difference = sum
            .join(Operation::Subtract, last, Steps::Whole)
            .or_else(|| last.join(Operation::Subtract, &sum, Steps::Whole));
        [difference, sum.join(Operation::Add, last, Steps::Whole)]
    };
    sums(before).into_iter().flat_map(both).flatten().collect()
}

/// A random expression in whole steps, unless it only adds and subtracts.
fn wander(mut terms: Vec<Term>, rng: &mut ChaCha8Rng) -> Option<Term> {
    while terms.len() > 1 {
        terms = moves(&terms, Steps::Whole).choose(rng)?;
    }
    terms.pop().filter(|term| spell(term).contains(['*', '/']))
}

/// Adds lines such as `9-5=4` and `4*6=24 yes`, but for results that are there already.
fn work_out(term: &Term, check: Option<&str>, lines: &mut Vec<String>) {
    let Some((left, operation, right)) = term.parts.as_deref() else { return };
    let [left, right] = [left, right].map(|side| {
        work_out(side, None, lines);
        Term { value: side.value, parts: None }
    });
    let step = Term { value: term.value, parts: Some((left, *operation, right).into()) };
    let ending = check.map(|check| format!(" {check}")).unwrap_or_default();
    let line = format!("{}={}{ending}\n", spell(&step), term.value);
    if check.is_some() || !lines.contains(&line) {
        lines.push(line);
    }
}

fn spell(term: &Term) -> String {
    let Some((left, operation, right)) = term.parts.as_deref() else {
        return term.value.to_string();
    };
    let side = |side: &Term, is_right: bool| {
        let inner = side
            .parts
            .as_ref()
            .map(|parts| parts.1)
            .or((!side.value.is_integer()).then_some(Operation::Divide));
        let needs_brackets = inner.map_or(is_right && *side.value.numer() < 0, |inner| {
            (operation.binds_tightly() && !inner.binds_tightly())
                || (is_right && inner.binds_tightly() == operation.binds_tightly())
        });
        if needs_brackets { format!("({})", spell(side)) } else { spell(side) }
    };
    format!("{}{}{}", side(left, false), operation.symbol(), side(right, true))
}
