//! Chooses the sample that the model itself finds most likely.

use super::{Sample, SampleSpec, StrategyResult, Trial, first_best};

/// Takes the highest log-probability: the sum over tokens, or with `per_token` their mean.
pub fn most_likely(mut trial: Trial, specs: &[SampleSpec], per_token: bool) -> StrategyResult {
    let log_prob = |Sample { completion, .. }: &Sample| match per_token {
        true => completion.log_prob / completion.tokens.len() as f64,
        false => completion.log_prob,
    };
    let samples = trial.sample(specs)?.into_iter();
    Ok(trial.finish(first_best(samples.map(|sample| (sample, log_prob(sample))))))
}
