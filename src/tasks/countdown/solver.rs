//! Solves Countdown problems by a depth-first search that combines two numbers at a time.

use std::collections::HashSet;
use std::rc::Rc;

use super::Problem;
use super::expression::{Fraction, Operation, to_fraction};

/// With more numbers than this, a search that fails takes minutes.
pub const MAX_NUMBERS: usize = 6;

/// An expression tree with its value.
#[derive(Clone)]
pub struct ExprTree {
    pub value: Fraction,
    /// The last operation of the expression, or `None` for a plain number.
    pub root: Option<Rc<BinaryNode>>,
}

/// An operation with the two expressions that it combines.
pub struct BinaryNode {
    pub left: ExprTree,
    pub operation: Operation,
    pub right: ExprTree,
}

/// Which intermediate results a solution may have.
#[derive(Clone, Copy, PartialEq)]
pub enum IntermediateValueRule {
    /// Every step gives a whole number that is not negative, as in the game.
    WholeNumbers,
    /// A step may give a fraction or a negative number.
    AnyValue,
}

impl ExprTree {
    pub fn number(value: Fraction) -> Self {
        Self { value, root: None }
    }

    /// Returns `self operation right`, or `None` if that has no value or `rule` does not allow it.
    pub fn combine(
        &self,
        operation: Operation,
        right: &Self,
        rule: IntermediateValueRule,
    ) -> Option<Self> {
        let value = operation.apply(self.value, right.value)?;
        let is_allowed =
            rule == IntermediateValueRule::AnyValue || (value.is_integer() && *value.numer() >= 0);
        if !is_allowed {
            return None;
        }
        let root = BinaryNode { left: self.clone(), operation, right: right.clone() };
        Some(Self { value, root: Some(Rc::new(root)) })
    }

    /// Adds two whole numbers.
    pub fn sum(&self, other: &Self) -> Option<Self> {
        self.combine(Operation::Add, other, IntermediateValueRule::WholeNumbers)
    }

    /// Subtracts the smaller of two whole numbers from the greater.
    pub fn difference(&self, other: &Self) -> Option<Self> {
        self.combine(Operation::Subtract, other, IntermediateValueRule::WholeNumbers).or_else(
            || other.combine(Operation::Subtract, self, IntermediateValueRule::WholeNumbers),
        )
    }
}

impl Problem {
    /// Returns the problem's numbers as expressions, largest first.
    pub(super) fn terms(&self) -> Vec<ExprTree> {
        self.sorted_nums()
            .into_iter()
            .rev()
            .map(|number| ExprTree::number(to_fraction(number)))
            .collect()
    }

    pub(super) fn solve(&self, rule: IntermediateValueRule) -> Option<ExprTree> {
        search(self.terms(), to_fraction(self.target), rule, &mut HashSet::new())
    }

    /// Finds a solution in whole numbers if there is one, and otherwise any solution.
    pub(super) fn solve_preferring_whole_numbers(&self) -> Option<ExprTree> {
        self.solve(IntermediateValueRule::WholeNumbers)
            .or_else(|| self.solve(IntermediateValueRule::AnyValue))
    }

    /// Finds a solution that only adds and subtracts.
    pub(super) fn solve_by_sums(&self) -> Option<ExprTree> {
        sums_and_differences(&self.terms())
            .into_iter()
            .find(|sum| sum.value == to_fraction(self.target))
    }

    /// Returns `sums` if + and − are enough to solve the problem, and `products` if × or ÷ is needed.
    /// Returns `None` if it has no solution, or too many numbers to search.
    pub fn required_operations(&self) -> Option<&'static str> {
        if self.nums.len() > MAX_NUMBERS {
            return None;
        }
        if self.solve_by_sums().is_some() {
            return Some("sums");
        }
        self.solve_preferring_whole_numbers().map(|_| "products")
    }
}

/// Returns every way to subtract or add each term in turn, never going below zero.
///
/// Differences come first, because they solve more problems and a small model needs more practice
/// at them.
pub fn sums_and_differences(terms: &[ExprTree]) -> Vec<ExprTree> {
    let Some((last, earlier)) = terms.split_last().filter(|(_, earlier)| !earlier.is_empty())
    else {
        return terms.to_vec();
    };
    let extend = |partial: ExprTree| [partial.difference(last), partial.sum(last)];
    sums_and_differences(earlier).into_iter().flat_map(extend).flatten().collect()
}

/// Returns each list that results from combining two of `terms`, with the new term first.
pub fn next_states(
    terms: &[ExprTree],
    rule: IntermediateValueRule,
) -> impl Iterator<Item = Vec<ExprTree>> {
    Operation::ALL.into_iter().flat_map(move |operation| {
        operand_pairs(terms.len(), operation).filter_map(move |(left, right)| {
            let combined = terms[left].combine(operation, &terms[right], rule)?;
            let unused = (0..terms.len()).filter(|&index| index != left && index != right);
            Some([combined].into_iter().chain(unused.map(|index| terms[index].clone())).collect())
        })
    })
}

/// Returns the indices of left and right operands. An operation that commutes gets only one order.
fn operand_pairs(count: usize, operation: Operation) -> impl Iterator<Item = (usize, usize)> {
    let commutes = matches!(operation, Operation::Add | Operation::Multiply);
    (0..count)
        .flat_map(move |left| (0..count).map(move |right| (left, right)))
        .filter(move |(left, right)| left < right || (left > right && !commutes))
}

/// Combines `terms` into `target`. `visited` has the sorted values of the states that have been
/// searched, each as a numerator and a denominator.
fn search(
    mut terms: Vec<ExprTree>,
    target: Fraction,
    rule: IntermediateValueRule,
    visited: &mut HashSet<Vec<(i128, i128)>>,
) -> Option<ExprTree> {
    if terms.len() == 1 {
        return terms.pop().filter(|term| term.value == target);
    }
    let mut values: Vec<_> = terms.iter().map(|term| term.value.into_raw()).collect();
    values.sort_unstable();
    if terms.len() > 2 && !visited.insert(values) {
        return None;
    }
    next_states(&terms, rule).find_map(|next| search(next, target, rule, visited))
}
