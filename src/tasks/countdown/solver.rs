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
