//! Writes traces that try the expressions nearest to the target, in a random order that favours simple ones.
//!
//! A near miss is the solution for a neighbouring target, so a failed attempt teaches a model what to try
//! as well as how to check it. A division is rounded, and checked by multiplying back:
//!
//! ```text
//! 85/28=3 needs 84 no
//! 85-29=56
//! 56/28=2 needs 56
//! 2+70=72 yes
//! <answer>(85-29)/28+70</answer>
//! ```

use std::rc::Rc;

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use rand::Rng;
use rand_chacha::ChaCha8Rng;

use super::Problem;
use super::expression::{Fraction, Operation, to_fraction};
use super::solver::{BinaryNode, ExprTree, IntermediateValueRule, sums_and_differences};
use super::traces::{step_text, to_infix};

/// Every expression is listed, and six numbers have millions.
const MAX_NUMBERS: usize = 5;
/// An attempt's weight falls by a factor of e with each such distance from the target.
const DISTANCE_SCALE: f64 = 6.0;
/// How much likelier an attempt is if it only adds and subtracts.
const SUMS_WEIGHT: f64 = 20.0;
/// Most divisions leave a remainder, so at full weight they would fill the traces.
const REMAINDER_WEIGHT: f64 = 0.05;

/// Returns a trace with at most `max_dead_ends` failed attempts, or `None` if there is no solution.
pub fn nearest_trace(
    problem: &Problem,
    max_dead_ends: usize,
    rng: &mut ChaCha8Rng,
) -> Result<Option<String>> {
    ensure!(
        problem.nums.len() <= MAX_NUMBERS,
        "it has {} numbers, and `order: nearest` takes at most {MAX_NUMBERS}",
        problem.nums.len()
    );
    let target = to_fraction(problem.target);
    // Sorting by the log-weight plus Gumbel noise draws the attempts by weight, without replacement.
    let mut ranked: Vec<(f64, ExprTree)> = (distinct_attempts(problem).into_iter())
        .map(|attempt| (log_weight(&attempt, target) - (-rng.random::<f64>().ln()).ln(), attempt))
        .collect();
    ranked.sort_by(|(a, _), (b, _)| b.total_cmp(a));

    let solves = |attempt: &ExprTree| attempt.value == target && is_exact(attempt);
    let found = ranked.iter().map(|(_, attempt)| attempt).find(|attempt| solves(attempt));
    let Some(solution) = found.cloned().or_else(|| problem.solve(IntermediateValueRule::AnyValue))
    else {
        return Ok(None);
    };
    let misses = ranked.iter().map(|(_, attempt)| attempt).take_while(|attempt| !solves(attempt));
    let dead_ends: String =
        misses.take(max_dead_ends).map(|miss| format!("{} no\n", working(miss))).collect();
    Ok(Some(format!(
        "{dead_ends}{} yes\n<answer>{}</answer>",
        working(&solution),
        to_infix(&solution)
    )))
}

/// Returns the simplest expression for each value, and one for each working that ends in a remainder.
fn distinct_attempts(problem: &Problem) -> Vec<ExprTree> {
    let mut expressions = sums_and_differences(&problem.terms());
    list_expressions(&problem.terms(), &mut expressions);
    let (mut exact, mut rounded): (Vec<_>, Vec<_>) = expressions.into_iter().partition(is_exact);
    exact.sort_by_cached_key(complexity);
    rounded.sort_by_key(|tree| tree.value.numer().abs_diff(problem.target.into()));
    let mut distinct = IndexMap::new();
    for tree in exact {
        distinct.entry(tree.value.to_string()).or_insert(tree);
    }
    for tree in rounded {
        distinct.entry(working(&tree)).or_insert(tree);
    }
    distinct.into_values().collect()
}

/// Appends every expression of `terms` in whole numbers, with each quotient rounded.
fn list_expressions(terms: &[ExprTree], expressions: &mut Vec<ExprTree>) {
    if let [only] = terms {
        expressions.push(only.clone());
    }
    for (i, first) in terms.iter().enumerate() {
        for (j, second) in terms.iter().enumerate().skip(i + 1) {
            let product =
                first.combine(Operation::Multiply, second, IntermediateValueRule::WholeNumbers);
            let results = [
                first.difference(second),
                first.sum(second),
                rounded_quotient(first, second),
                product,
            ];
            for result in results.into_iter().flatten() {
                let unused = (0..terms.len()).filter(|&k| k != i && k != j);
                let next = [result].into_iter().chain(unused.map(|k| terms[k].clone()));
                list_expressions(&Vec::from_iter(next), expressions);
            }
        }
    }
}

/// Divides the greater of two numbers by the smaller, to the nearest whole number.
fn rounded_quotient(a: &ExprTree, b: &ExprTree) -> Option<ExprTree> {
    let (left, right) = if a.value >= b.value { (a, b) } else { (b, a) };
    let value = Operation::Divide.apply(left.value, right.value)?.round();
    let root =
        BinaryNode { left: left.clone(), operation: Operation::Divide, right: right.clone() };
    Some(ExprTree { value, root: Some(Rc::new(root)) })
}

/// Returns each operation of `tree` with its result, in the order in which they are worked out.
fn steps(tree: &ExprTree) -> Vec<(&BinaryNode, Fraction)> {
    let Some(node) = &tree.root else { return vec![] };
    [steps(&node.left), steps(&node.right), vec![(&**node, tree.value)]].concat()
}

fn has_remainder(node: &BinaryNode, result: Fraction) -> bool {
    node.operation == Operation::Divide && result * node.right.value != node.left.value
}

fn is_exact(tree: &ExprTree) -> bool {
    steps(tree).into_iter().all(|(node, result)| !has_remainder(node, result))
}

/// Orders the ways to reach one value: by their uses of × and ÷, then by whether two results are
/// combined, and then by their greatest product.
fn complexity(tree: &ExprTree) -> (usize, bool, Option<Fraction>) {
    let steps = steps(tree);
    let products = steps.iter().filter(|(node, _)| node.operation == Operation::Multiply);
    (
        steps.iter().filter(|(node, _)| node.operation.binds_tightly()).count(),
        steps.iter().any(|(node, _)| node.left.root.is_some() && node.right.root.is_some()),
        products.map(|&(_, result)| result).max(),
    )
}

fn log_weight(attempt: &ExprTree, target: Fraction) -> f64 {
    let distance = attempt.value.numer().abs_diff(*target.numer()) as f64;
    let weight = match complexity(attempt).0 {
        0 => SUMS_WEIGHT,
        count if is_exact(attempt) => 1.0 / count as f64,
        count => REMAINDER_WEIGHT / count as f64,
    };
    weight.ln() - distance / DISTANCE_SCALE
}

/// Writes a line for each operation, and stops at a division that leaves a remainder.
fn working(tree: &ExprTree) -> String {
    let mut lines = vec![];
    for (node, result) in steps(tree) {
        let line = step_text(node, result);
        lines.push(match node.operation {
            Operation::Divide => format!("{line} needs {}", result * node.right.value),
            _ => line,
        });
        if has_remainder(node, result) {
            break;
        }
    }
    lines.join("\n")
}
