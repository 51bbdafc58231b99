//! Worked solutions to learn from. Each line is one operation, and one that uses up the numbers is
//! checked against the target. After a `no` the search goes back to an earlier result.

use anyhow::{Result, ensure};
use rand::Rng;
use rand::seq::{IteratorRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::expression::{Fraction, Operation, whole};
use super::solver::{MOST_NUMBERS, Steps, Term, moves, sums};
use super::{Problem, WRONG_MARK};
use crate::random::Seed;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    SumsFirst,
    Varied,
    Greedy,
}

#[derive(Clone, Copy)]
pub struct Style {
    pub order: Order,
    /// The most failed attempts.
    pub dead_ends: usize,
    /// The chance that a further attempt is a near miss.
    pub miss_rate: f64,
    /// The chance that the trace starts after wrong answers.
    pub revision_rate: f64,
}

#[derive(Debug, PartialEq)]
pub struct Trace {
    /// Wrong answers, each with its working and its mark. They are to be read, and not learned.
    pub rejected: String,
    pub completion: String,
}

/// Random expressions from which the near misses are chosen. Three numbers make about thirty.
const WANDERS: usize = 64;
/// A model that revises is often wrong several times running, and should have seen that.
const MISS_RATE_IN_REVISIONS: f64 = 0.6;

/// `None` if the problem has no solution. A problem's trace does not depend on any other's.
pub fn trace(problem: &Problem, style: Style, seed: Seed) -> Result<Option<Trace>> {
    ensure!(
        problem.nums.len() <= MOST_NUMBERS,
        "it has {} numbers, and the solver takes at most {MOST_NUMBERS}",
        problem.nums.len()
    );
    let target = whole(problem.target);
    let mut attempts = match style.order {
        Order::SumsFirst | Order::Varied => sums(&problem.terms()),
        Order::Greedy => Vec::from_iter(greedy(problem.terms(), target)),
    };
    let Some(solution) = (attempts.iter().find(|attempt| attempt.value == target).cloned())
        .or_else(|| problem.solve_by_sums())
        .or_else(|| problem.solve(Steps::Whole))
        .or_else(|| problem.solve(Steps::Any))
    else {
        return Ok(None);
    };
    let seed = seed.derive(format!("{problem:?}"));
    let (mut rng, mut revising) = (seed.rng(), seed.derive("revision").rng());
    let revises = revising.random_bool(style.revision_rate);
    let miss_rate = if revises { MISS_RATE_IN_REVISIONS } else { style.miss_rate };
    match style.order {
        Order::SumsFirst => {}
        Order::Varied => attempts = near_misses(problem, style.dead_ends, miss_rate, &mut rng),
        Order::Greedy => {
            if revises {
                attempts.retain(|attempt| attempt.value != target);
            }
            let mut misses = near_misses(problem, style.dead_ends, miss_rate, &mut rng);
            misses.retain(|miss| attempts.iter().all(|attempt| attempt.value != miss.value));
            attempts.extend(misses);
        }
    }
    let failed = attempts.iter().take_while(|attempt| attempt.value != target);
    let failed = Vec::from_iter(failed.take(style.dead_ends));

    let (mut lines, mut rejected) = (vec![], 0);
    for (index, attempt) in failed.iter().enumerate() {
        if revises && (index + 1 == failed.len() || revising.random_bool(0.5)) {
            // A model's wrong answer comes of claiming the target, so this one does too.
            work_out(&Term { value: target, ..(*attempt).clone() }, Some("yes"), &mut lines);
            lines.push(format!("<answer>{}</answer>{WRONG_MARK}", spell(attempt)));
            rejected = lines.len();
        } else {
            work_out(attempt, Some("no"), &mut lines);
        }
    }
    work_out(&solution, Some("yes"), &mut lines);
    Ok(Some(Trace {
        rejected: lines[..rejected].concat(),
        completion: format!("{}<answer>{}</answer>", lines[rejected..].concat(), spell(&solution)),
    }))
}

/// Adds the next number if the target is above both it and the sum so far, and otherwise takes their
/// difference. That solves any three numbers that + and − can, by comparisons that a small model learns fast.
fn greedy(terms: Vec<Term>, target: Fraction) -> Option<Term> {
    let mut terms = terms.into_iter();
    let first = terms.next()?;
    terms.try_fold(first, |sum, next| match target > sum.value.max(next.value) {
        true => sum.join(Operation::Add, &next, Steps::Whole),
        false => sum.difference(&next),
    })
}

/// Some of the wrong expressions that come nearest to the target, in random order.
fn near_misses(problem: &Problem, most: usize, miss_rate: f64, rng: &mut ChaCha8Rng) -> Vec<Term> {
    let mut misses = sums(&problem.terms());
    misses.extend((0..WANDERS).filter_map(|_| wander(problem.terms(), rng)));
    misses.retain(|miss| miss.value != whole(problem.target));
    misses.sort_by_key(|miss| (miss.value.numer().abs_diff(problem.target.into()), miss.value));
    misses.dedup_by_key(|miss| miss.value);
    misses.truncate((0..misses.len().min(most)).take_while(|_| rng.random_bool(miss_rate)).count());
    misses.shuffle(rng);
    misses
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
