//! Worked solutions to learn from. Each line tries one expression, works it out a step at a time and
//! checks it against the target. After a `no` the search goes back to the numbers.

use anyhow::{Result, ensure};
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

/// `None` if the problem has no solution. A problem's trace does not depend on any other's.
pub fn trace(problem: &Problem, order: Order, dead_ends: usize, seed: Seed) -> Result<Option<String>> {
    ensure!(problem.nums.len() <= MOST_NUMBERS, "it has {} numbers, and the solver takes at most {MOST_NUMBERS}", problem.nums.len());
    let target = whole(problem.target);
    let mut attempts = sums(&problem.terms());
    let by_sums = attempts.iter().find(|attempt| attempt.value == target).cloned();
    let Some(solution) = by_sums.or_else(|| problem.solve(Steps::Whole)).or_else(|| problem.solve(Steps::Any)) else {
        return Ok(None);
    };
    if order == Order::Varied {
        let mut rng = seed.of(format!("{problem:?}")).rng();
        attempts.extend(wander(problem.terms(), &mut rng).filter(|attempt| attempt.value != target));
        if attempts.iter().all(|attempt| attempt.value != target) {
            attempts.push(solution.clone());
        }
        attempts.shuffle(&mut rng);
    }
    let failed = attempts.iter().take_while(|attempt| attempt.value != target).take(dead_ends);
    let lines: String = failed.map(|attempt| working(attempt) + " no\n").collect();
    Ok(Some(format!("{lines}{} yes\n<answer>{}</answer>", working(&solution), spell(&solution))))
}

/// Every way to add or subtract each number in turn, never going below zero.
fn sums(terms: &[Term]) -> Vec<Term> {
    let Some((last, before)) = terms.split_last().filter(|(_, before)| !before.is_empty()) else { return terms.to_vec() };
    let both = |sum: Term| {
        let difference = sum.join(Operation::Subtract, last, Steps::Whole).or_else(|| last.join(Operation::Subtract, &sum, Steps::Whole));
        [sum.join(Operation::Add, last, Steps::Whole), difference]
    };
    sums(before).into_iter().flat_map(both).flatten().collect()
}

/// A random expression whose first step multiplies or divides.
fn wander(terms: Vec<Term>, rng: &mut ChaCha8Rng) -> Option<Term> {
    let is_tight = |next: &Vec<Term>| next[0].parts.as_ref().is_some_and(|parts| parts.1.binds_tightly());
    let mut terms = moves(&terms, Steps::Whole).filter(is_tight).choose(rng)?;
    while terms.len() > 1 {
        terms = moves(&terms, Steps::Whole).choose(rng)?;
    }
    terms.pop()
}

/// Such as `(9-5)*6=4*6=24`.
fn working(term: &Term) -> String {
    let mut stages: Vec<String> = std::iter::successors(Some(term.clone()), simplified).map(|stage| spell(&stage)).collect();
    // A division that leaves a fraction reads the same before and after.
    stages.dedup();
    stages.join("=")
}

/// With its first innermost operation carried out.
fn simplified(term: &Term) -> Option<Term> {
    let (left, operation, right) = &**term.parts.as_ref()?;
    let parts = simplified(left).map(|left| (left, *operation, right.clone()));
    let parts = parts.or_else(|| simplified(right).map(|right| (left.clone(), *operation, right)));
    Some(Term { value: term.value, parts: parts.map(Into::into) })
}

fn spell(term: &Term) -> String {
    let Some((left, operation, right)) = term.parts.as_deref() else { return term.value.to_string() };
    let side = |side: &Term, is_right: bool| {
        let inner = side.parts.as_ref().map(|parts| parts.1).or((!side.value.is_integer()).then_some(Operation::Divide));
        let needs_brackets = inner.map_or(is_right && *side.value.numer() < 0, |inner| {
            inner.binds_tightly() < operation.binds_tightly() || (is_right && inner.binds_tightly() == operation.binds_tightly())
        });
        if needs_brackets { format!("({})", spell(side)) } else { spell(side) }
    };
    format!("{}{}{}", side(left, false), operation.symbol(), side(right, true))
}
