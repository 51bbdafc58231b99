//! Finds the equations in a model's working, such as `87-47=40`, and tracks which of the problem's
//! numbers each one has used.

use std::collections::BTreeSet;

use super::Problem;
use super::expression::{Fraction, evaluate, find_all, to_fraction};

/// An equation that a model wrote, which may be false.
pub struct Equation<'a> {
    /// The expression on the left side, as the model wrote it.
    pub left_side: &'a str,
    /// The value of the right side.
    pub result: Fraction,
    /// Whether the two sides are equal.
    pub is_true: bool,
    /// The numbers on the left side.
    operands: Vec<i64>,
}

/// Returns the equation on each line of `text` that has one.
pub fn find_equations(text: &str) -> impl Iterator<Item = Equation<'_>> {
    text.lines().filter_map(parse_equation)
}

/// Reads what comes before the line's first `=` and after its last, if both are plain expressions.
fn parse_equation(line: &str) -> Option<Equation<'_>> {
    let (before, _) = line.split_once('=')?;
    let (_, after) = line.rsplit_once('=')?;
    let before = before.trim_end();
    let result = parse_right_side(after)?;
    let readings = find_all(before).filter_map(|left_side| {
        let prefix = before.strip_suffix(left_side)?;
        // In `1.5+2` or `3 x 4 + 2`, the part that can be parsed is only the end of the expression.
        if prefix.ends_with('.') || prefix.trim_end().ends_with(['x', '^']) {
            return None;
        }
        let left = evaluate(left_side).filter(|left| left.numbers.len() > 1)?;
        let holds = left.value == result;
        Some(Equation { left_side, result, is_true: holds, operands: left.numbers })
    });
    // A leading dash may be a sign or a bullet, so a reading that makes the equation true is preferred.
    readings.max_by_key(|equation| equation.is_true)
}

/// Evaluates the expression at the start of `text`, unless it ends in a decimal such as `3.5`.
fn parse_right_side(text: &str) -> Option<Fraction> {
    // The first two candidates are the two readings of the text's first stretch.
    let (expression, evaluated) =
        find_all(text).take(2).find_map(|candidate| Some((candidate, evaluate(candidate)?)))?;
    let (_, rest) = text.split_once(expression)?;
    let is_decimal =
        rest.strip_prefix('.').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    (!is_decimal).then_some(evaluated.value)
}

/// Every value that a model's working has reached so far.
#[derive(Clone, Default)]
pub struct ReachedValues {
    /// The problem's numbers, in ascending order.
    numbers: Vec<i64>,
    reached: BTreeSet<ReachedValue>,
}

/// A value, with one choice of the problem's numbers that it can have been made from.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ReachedValue {
    value: Fraction,
    /// The numbers that were used, in ascending order.
    used: Vec<i64>,
}

/// How an equation uses the problem's numbers.
#[derive(Debug, PartialEq)]
pub enum NumberUsage {
    /// The equation uses a value that was never reached, or uses a number twice.
    Impossible,
    /// The equation leaves some numbers unused.
    Partial,
    /// The equation uses up all the numbers.
    Complete,
}

impl ReachedValues {
    pub fn new(problem: &Problem) -> Self {
        let given = |&number: &i64| ReachedValue { value: to_fraction(number), used: vec![number] };
        Self { numbers: problem.sorted_nums(), reached: problem.nums.iter().map(given).collect() }
    }

    /// Records the equation's result as reached, without checking its arithmetic.
    pub fn add(&mut self, equation: &Equation) -> NumberUsage {
        // An operand may have been reached in several ways, so every choice of numbers is tracked.
        let mut choices = BTreeSet::from([vec![]]);
        for &operand in &equation.operands {
            let mut extended = BTreeSet::new();
            for source in self.reached.iter().filter(|source| source.value == to_fraction(operand))
            {
                extended.extend(choices.iter().filter_map(|used| self.merge(used, &source.used)));
            }
            choices = extended;
        }
        let usage = if choices.is_empty() {
            NumberUsage::Impossible
        } else if choices.contains(&self.numbers) {
            NumberUsage::Complete
        } else {
            NumberUsage::Partial
        };
        let value = equation.result;
        self.reached.extend(choices.into_iter().map(|used| ReachedValue { value, used }));
        usage
    }

    /// Merges two lists of used numbers. Returns `None` if that takes more copies of a number than
    /// the problem has.
    fn merge(&self, first: &[i64], second: &[i64]) -> Option<Vec<i64>> {
        let mut merged = [first, second].concat();
        merged.sort_unstable();
        // Both lists are sorted, so one pass over the problem's numbers finds them all.
        let mut available = self.numbers.iter();
        merged.iter().all(|number| available.any(|given| given == number)).then_some(merged)
    }
}
