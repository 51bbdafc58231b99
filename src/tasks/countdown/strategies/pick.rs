//! The strategies that draw whole, independent samples and pick one. Ties go to the earliest.

use super::trial::unspaced;
use super::{Method, Outcome, Sample, Strategy, Trial, Wanted};
use crate::tasks::countdown::expression::{Fraction, evaluate, find_all, whole};
use crate::tasks::countdown::verifier::{Verdict, answer};

fn first_best<T>(candidates: impl IntoIterator<Item = (T, f64)>) -> Option<T> {
    let best =
        candidates.into_iter().reduce(|best, next| if next.1 > best.1 { next } else { best });
    best.map(|(candidate, _)| candidate)
}

/// Draws one sample at a time until one is right, and failing that takes the best score.
pub fn first_right(strategy: &Strategy, mut trial: Trial) -> Result<Outcome, Wanted> {
    let mut scored = vec![];
    for ticket in strategy.tickets() {
        let Some(sample) = trial.draw(vec![ticket])?.pop() else { break };
        let text = sample.completion.text.as_str();
        let verdict = trial.verdict(answer(text));
        scored.push((text, trial.scores.of(verdict)));
        if verdict == Verdict::Right || !trial.has_calls_left() {
            break;
        }
    }
    Ok(trial.end(first_best(scored).unwrap_or_default()))
}

struct Candidate<'a> {
    sample: &'a Sample,
    expression: Option<&'a str>,
    value: Option<Fraction>,
    /// Its expression without spaces, if the strategy may ask the verifier and that is right.
    right: Option<String>,
}

/// Draws all its samples at once, and ranks them by its method's rule.
pub fn best(strategy: &Strategy, mut trial: Trial) -> Result<Outcome, Wanted> {
    let (problem, mut candidates) = (trial.problem, vec![]);
    for sample in trial.draw(strategy.tickets())? {
        let text = sample.completion.text.as_str();
        let mut expression = answer(text);
        if strategy.method == Method::ParseMultiple {
            let mut whole_ones = find_all(text).filter(|found| {
                evaluate(found).is_some_and(|found| found.numbers == problem.sorted())
            });
            expression = whole_ones
                .find(|found| trial.verdict(Some(found)) == Verdict::Right)
                .or(expression);
        }
        let is_right = strategy.uses_verifier() && trial.verdict(expression) == Verdict::Right;
        let value = expression.and_then(evaluate).map(|evaluated| evaluated.value);
        let right = expression.filter(|_| is_right).map(unspaced);
        candidates.push(Candidate { sample, expression, value, right });
    }

    let votes = |agrees: &dyn Fn(&Candidate) -> bool| {
        candidates.iter().filter(|other| agrees(other)).count() as f64
    };
    let merit = |one: &Candidate| {
        let Sample { completion, reward, .. } = one.sample;
        match strategy.method {
            Method::SelfConsistency => {
                votes(&|other| other.value.is_some() && other.value == one.value)
            }
            Method::SelfConsistencyVerified => {
                votes(&|other| other.right.is_some() && other.right == one.right)
            }
            Method::Confidence if strategy.per_token => {
                completion.log_prob / completion.tokens.len() as f64
            }
            Method::Confidence => completion.log_prob,
            Method::LearnedVerifier => reward.unwrap_or(f64::MIN),
            Method::AltVerifier => one.expression.and_then(evaluate).map_or(0.0, |evaluated| {
                2.0 + 10.0 * f64::from(evaluated.value == whole(problem.target))
                    + f64::from(evaluated.numbers == problem.sorted())
            }),
            _ => f64::from(one.right.is_some()),
        }
    };
    Ok(match first_best(candidates.iter().map(|one| (one, merit(one)))) {
        Some(best) => trial.end_with(&best.sample.completion.text, best.expression),
        None => trial.end(""),
    })
}
