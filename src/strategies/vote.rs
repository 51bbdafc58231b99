//! Majority voting, also called self-consistency: takes the answer that most samples give.

use std::collections::HashMap;

use super::{Sample, SampleSpec, StrategyResult, Trial, first_best};

/// Takes the most common answer.
pub fn majority(mut trial: Trial, specs: &[SampleSpec]) -> StrategyResult {
    let samples = trial.sample(specs)?;
    let votes: Vec<_> = samples.iter().map(|sample| sample.vote.as_deref()).collect();
    Ok(trial.finish(winner(&samples, &votes)))
}

/// Takes the most common answer among those that the verifier accepts.
pub fn verified_majority(mut trial: Trial, specs: &[SampleSpec]) -> StrategyResult {
    let samples = trial.sample(specs)?;
    let mut votes = vec![];
    for sample in &samples {
        let verification = trial.verify(sample);
        let vote = verification.answer_key.as_deref().or(sample.vote.as_deref());
        votes.push(vote.filter(|_| verification.is_accepted));
    }
    Ok(trial.finish(winner(&samples, &votes)))
}

/// Returns the first sample whose vote is the most common, or the first sample if none has a vote.
fn winner<'a>(samples: &[&'a Sample], votes: &[Option<&str>]) -> Option<&'a Sample> {
    let mut counts: HashMap<&str, f64> = HashMap::new();
    for vote in votes.iter().flatten() {
        *counts.entry(vote).or_default() += 1.0;
    }
    let counts = votes.iter().map(|vote| vote.map_or(0.0, |vote| counts[vote]));
    first_best(samples.iter().copied().zip(counts))
}
