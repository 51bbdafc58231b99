//! One strategy's attempt at one problem, with its budgets of tokens and of verifier calls.
//!
//! A strategy is a pure function of the samples generated so far. It returns early when one is missing.
//! The missing samples of all problems are then generated in one batch, and the strategy is run again.

use std::collections::HashSet;

use super::{Sample, SampleCache, SampleSpec, Verification};

/// The samples that a strategy needs before it can continue.
#[derive(Debug)]
pub struct MissingSamples(pub Vec<SampleSpec>);

/// A strategy's final answer, and what the strategy would have spent if it shared no samples.
#[derive(Debug, Default, PartialEq)]
pub struct StrategyOutput {
    pub completion: String,
    /// The text that is graded: the last attempt in a revised `completion`, and otherwise all of it.
    pub final_attempt: Option<String>,
    pub answer: Option<String>,
    pub tokens: usize,
    pub verifier_calls: usize,
    /// How many intermediate steps were checked. These are not verifier calls.
    pub step_checks: usize,
}

pub type StrategyResult = Result<StrategyOutput, MissingSamples>;

/// Gives a strategy its samples, and keeps count of what it spends.
pub struct Trial<'a> {
    pub max_new_tokens: usize,
    pub step_checks: usize,
    samples: &'a SampleCache,
    tokens: usize,
    token_budget: usize,
    verifier_queries: HashSet<String>,
    max_verifier_calls: usize,
}

impl<'a> Trial<'a> {
    pub fn new(samples: &'a SampleCache, max_new_tokens: usize) -> Self {
        Self {
            max_new_tokens,
            step_checks: 0,
            samples,
            tokens: 0,
            token_budget: usize::MAX,
            verifier_queries: HashSet::new(),
            max_verifier_calls: usize::MAX,
        }
    }

    /// Makes the trial behave as if generation stopped for good after `token_budget` tokens.
    pub fn with_token_budget(self, token_budget: usize) -> Self {
        Self { token_budget, ..self }
    }

    pub fn with_max_verifier_calls(self, max_calls: Option<usize>) -> Self {
        Self { max_verifier_calls: max_calls.unwrap_or(usize::MAX), ..self }
    }

    /// Returns the samples for `specs`, up to the first one that the token budget does not cover.
    pub fn sample(&mut self, specs: &[SampleSpec]) -> Result<Vec<&'a Sample>, MissingSamples> {
        if self.tokens > self.token_budget {
            return Ok(vec![]);
        }
        let samples = self.samples;
        let missing: Vec<_> =
            specs.iter().filter(|&spec| !samples.contains_key(spec)).cloned().collect();
        if !missing.is_empty() {
            return Err(MissingSamples(missing));
        }
        let affordable = specs.iter().map(|spec| &samples[spec]).take_while(|sample| {
            self.tokens += sample.completion.tokens.len();
            self.tokens <= self.token_budget
        });
        Ok(affordable.collect())
    }

    pub fn has_calls_left(&self) -> bool {
        self.verifier_queries.len() < self.max_verifier_calls
    }

    /// Whether the budget allows `query`. A repeated query is always allowed.
    pub fn can_verify(&self, query: &str) -> bool {
        self.has_calls_left() || self.verifier_queries.contains(query)
    }

    /// Counts a call to the verifier, unless the same query has been made before.
    pub fn count_call(&mut self, query: &str) {
        self.verifier_queries.insert(query.to_owned());
    }

    /// Returns what the verifier says about `sample`, and counts the call.
    pub fn verify<'s>(&mut self, sample: &'s Sample) -> &'s Verification {
        if let Some(query) = &sample.verification.query {
            self.count_call(query);
        }
        &sample.verification
    }

    /// Ends the trial with the `chosen` sample, or with no answer.
    pub fn finish(self, chosen: Option<&Sample>) -> StrategyOutput {
        match chosen {
            Some(sample) => self.finish_with(&sample.completion.text, sample.answer.as_deref()),
            None => StrategyOutput { final_attempt: None, ..self.finish_with("", None) },
        }
    }

    pub fn finish_with(self, completion: &str, answer: Option<&str>) -> StrategyOutput {
        StrategyOutput {
            completion: completion.to_owned(),
            final_attempt: Some(completion.to_owned()),
            answer: answer.map(str::to_owned),
            tokens: self.tokens.min(self.token_budget),
            verifier_calls: self.verifier_queries.len(),
            step_checks: self.step_checks,
        }
    }
}
