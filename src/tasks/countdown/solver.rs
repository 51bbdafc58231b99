//! A depth-first search that joins two numbers at a time.

use std::collections::HashSet;
use std::rc::Rc;

use super::Problem;
use super::expression::{Fraction, Operation, whole};

/// With more numbers than this, a search that fails takes minutes.
pub const MOST_NUMBERS: usize = 6;

#[derive(Clone)]
pub struct Term {
    pub value: Fraction,
    pub parts: Option<Rc<(Term, Operation, Term)>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Steps {
    /// Every step gives a whole number that is not negative, as in the game.
    Whole,
    Any,
}

impl Term {
    /// `None` if `steps` does not allow the result.
    pub fn join(&self, operation: Operation, right: &Self, steps: Steps) -> Option<Self> {
        let value = operation.apply(self.value, right.value)?;
        let is_allowed = steps == Steps::Any || (value.is_integer() && *value.numer() >= 0);
        is_allowed
            .then(|| Self { value, parts: Some(Rc::new((self.clone(), operation, right.clone()))) })
    }

    /// The greater less the smaller.
    pub fn difference(&self, other: &Self) -> Option<Self> {
        self.join(Operation::Subtract, other, Steps::Whole)
            .or_else(|| other.join(Operation::Subtract, self, Steps::Whole))
    }
}

impl Problem {
    /// Its numbers, the largest first.
    pub(super) fn terms(&self) -> Vec<Term> {
        self.sorted()
            .into_iter()
            .rev()
            .map(|number| Term { value: whole(number), parts: None })
            .collect()
    }

    pub(super) fn solve(&self, steps: Steps) -> Option<Term> {
        search(self.terms(), whole(self.target), steps, &mut HashSet::new())
    }

    pub(super) fn solve_by_sums(&self) -> Option<Term> {
        sums(&self.terms()).into_iter().find(|sum| sum.value == whole(self.target))
    }

    /// `sums` if + and − are enough, and `products` if × or ÷ is needed. `None` with no solution, or too many numbers to tell.
    pub fn operations(&self) -> Option<&'static str> {
        if self.nums.len() > MOST_NUMBERS {
            return None;
        }
        let by_sums = self.solve_by_sums().map(|_| "sums");
        by_sums.or_else(|| {
            self.solve(Steps::Whole).or_else(|| self.solve(Steps::Any)).map(|_| "products")
        })
    }
}

/// Every way to subtract or add each number in turn, never going below zero. Differences come first:
/// they solve more problems, and a small model needs more practice at them.
pub fn sums(terms: &[Term]) -> Vec<Term> {
    let Some((last, before)) = terms.split_last().filter(|(_, before)| !before.is_empty()) else {
        return terms.to_vec();
    };
    let both = |sum: Term| [sum.difference(last), sum.join(Operation::Add, last, Steps::Whole)];
    sums(before).into_iter().flat_map(both).flatten().collect()
}

/// Each way to replace two of `terms` by what they make, with the result first.
pub fn moves(terms: &[Term], steps: Steps) -> impl Iterator<Item = Vec<Term>> {
    let pairs =
        move || (0..terms.len()).flat_map(|left| (0..terms.len()).map(move |right| (left, right)));
    Operation::ALL.into_iter().flat_map(move |operation| {
        let commutes = matches!(operation, Operation::Add | Operation::Multiply);
        pairs().filter(move |(left, right)| left < right || (left > right && !commutes)).filter_map(
            move |(left, right)| {
                let joined = terms[left].join(operation, &terms[right], steps)?;
                let rest = (0..terms.len()).filter(|index| ![left, right].contains(index));
                Some([joined].into_iter().chain(rest.map(|index| terms[index].clone())).collect())
            },
        )
    })
}

fn search(
    mut terms: Vec<Term>,
    target: Fraction,
    steps: Steps,
    seen: &mut HashSet<Vec<(i128, i128)>>,
) -> Option<Term> {
    if terms.len() == 1 {
        return terms.pop().filter(|term| term.value == target);
    }
    let mut values: Vec<_> = terms.iter().map(|term| term.value.into_raw()).collect();
    values.sort_unstable();
    if terms.len() > 2 && !seen.insert(values) {
        return None;
    }
    moves(&terms, steps).find_map(|next| search(next, target, steps, seen))
}
