//! The paper's alternative verifier, which ranks samples by a score that gives partial credit.

use crate::strategies::{SampleSpec, StrategyResult, Trial, first_best};
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::expression::{evaluate, to_fraction};

/// Gives 2 for a valid expression, 10 more if it makes the target, and 1 more if it uses the right numbers.
pub fn alt_verifier(mut trial: Trial, specs: &[SampleSpec], problem: &Problem) -> StrategyResult {
    let samples = trial.sample(specs)?;
    let scored = samples.into_iter().map(|sample| {
        // The score compares the expression with the target, so it counts as a verifier call.
        trial.verify(sample);
        let score = sample.answer.as_deref().and_then(evaluate).map_or(0.0, |evaluated| {
            2.0 + 10.0 * f64::from(evaluated.value == to_fraction(problem.target))
                + f64::from(evaluated.numbers == problem.sorted_nums())
        });
        (sample, score)
    });
    let best = first_best(scored);
    Ok(trial.finish(best))
}
