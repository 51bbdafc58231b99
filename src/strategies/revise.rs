//! Sequential revision: the model is told that its answer is wrong, and continues writing.

use super::{Sample, SampleSpec, StrategyResult, Trial};

/// Makes one attempt for each of `specs` until the verifier accepts one. `feedback` follows a wrong answer.
pub fn revise(mut trial: Trial, specs: &[SampleSpec], feedback: &str) -> StrategyResult {
    let mut transcript = String::new();
    let mut last_answered: Option<&Sample> = None;
    for (attempt, spec) in specs.iter().enumerate() {
        let prefix = if attempt == 0 { String::new() } else { transcript.clone() + feedback };
        let sample = trial.sample(&[SampleSpec { prefix: prefix.clone(), ..spec.clone() }])?.pop();
        // A sample has no tokens when the transcript has filled the model's context.
        let Some(sample) = sample.filter(|sample| !sample.completion.tokens.is_empty()) else {
            break;
        };
        transcript = prefix + &sample.completion.text;
        if sample.answer.is_some() {
            last_answered = Some(sample);
        }
        let is_accepted = last_answered.is_some_and(|sample| trial.verify(sample).is_accepted);
        if is_accepted || !trial.has_calls_left() {
            break;
        }
    }
    Ok(trial.finish_with(&transcript, last_answered.and_then(|sample| sample.answer.as_deref())))
}
