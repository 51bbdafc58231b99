//! Looks for a right expression anywhere in a completion, and not only in its answer block.

use super::verifier_query;
use crate::strategies::{SampleSpec, StrategyResult, Trial, first_best};
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::expression::{evaluate, find_all};
use crate::tasks::countdown::verifier::Verdict;

/// Verifies each expression that uses all the numbers. If none is right, the answer block stands.
pub fn parse_multiple(mut trial: Trial, specs: &[SampleSpec], problem: &Problem) -> StrategyResult {
    let uses_all_numbers =
        |found: &&str| evaluate(found).is_some_and(|found| found.numbers == problem.sorted_nums());
    let mut candidates = vec![];
    for sample in trial.sample(specs)? {
        let mut is_right = |expression: &str| {
            trial.count_call(&verifier_query(expression));
            problem.verify(Some(expression)) == Verdict::Right
        };
        let text = sample.completion.text.as_str();
        let found = find_all(text).filter(uses_all_numbers).find(|found| is_right(found));
        let expression = found.or(sample.answer.as_deref());
        candidates.push(((text, expression), f64::from(expression.is_some_and(is_right))));
    }
    let (completion, expression) = first_best(candidates).unwrap_or_default();
    Ok(trial.finish_with(completion, expression))
}
