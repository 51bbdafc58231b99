//! Best-of-n: generates independent samples, and lets a verifier or a reward model choose one.

use super::{SampleSpec, StrategyResult, Trial, first_best};

/// Generates one sample at a time until the verifier accepts one. Failing that, takes the best score.
pub fn until_accepted(mut trial: Trial, specs: &[SampleSpec]) -> StrategyResult {
    let mut scored = vec![];
    for spec in specs {
        let Some(sample) = trial.sample(std::slice::from_ref(spec))?.pop() else { break };
        let verification = trial.verify(sample);
        scored.push((sample, verification.score));
        if verification.is_accepted || !trial.has_calls_left() {
            break;
        }
    }
    Ok(trial.finish(first_best(scored)))
}

/// Generates and verifies all the samples, and takes the first that is accepted, or else the first.
pub fn first_accepted(mut trial: Trial, specs: &[SampleSpec]) -> StrategyResult {
    let samples = trial.sample(specs)?.into_iter();
    let best = first_best(samples.map(|sample| (sample, trial.verify(sample).is_accepted.into())));
    Ok(trial.finish(best))
}

/// Takes the sample that the reward model scores highest.
pub fn highest_reward(mut trial: Trial, specs: &[SampleSpec]) -> StrategyResult {
    let samples = trial.sample(specs)?.into_iter();
    let best = first_best(samples.map(|sample| (sample, sample.reward.unwrap_or(f64::MIN))));
    Ok(trial.finish(best))
}
