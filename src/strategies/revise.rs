//! Sequential revision: the model is told that its answer is wrong, and continues writing.

use super::{Sample, SampleSpec, StrategyOutput, StrategyResult, Trial};

/// Makes one attempt for each of `specs` until the verifier accepts one. `feedback` follows a wrong answer.
pub fn revise(mut trial: Trial, specs: &[SampleSpec], feedback: &str) -> StrategyResult {
    let mut history: Vec<String> = vec![];
    // The latest attempt that gave an answer, or else the latest attempt.
    let mut latest: Option<&Sample> = None;
    for spec in specs {
        let mut context = history.clone();
        context.extend((!history.is_empty()).then(|| feedback.to_owned()));
        let sample =
            trial.sample(&[SampleSpec { history: context.clone(), ..spec.clone() }])?.pop();
        // A sample has no tokens when the history has filled the model's context.
        let Some(sample) = sample.filter(|sample| !sample.completion.tokens.is_empty()) else {
            break;
        };
        history = context;
        history.push(sample.completion.text.clone());
        let answered = latest.filter(|latest| latest.answer.is_some() && sample.answer.is_none());
        let attempt = *latest.insert(answered.unwrap_or(sample));
        if trial.verify(attempt).is_accepted || !trial.has_calls_left() {
            break;
        }
    }
    Ok(StrategyOutput { completion: history.concat(), ..trial.finish(latest) })
}
