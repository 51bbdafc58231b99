//! All that a strategy can do with a problem: draw samples and have things checked, on a budget.
//!
//! A strategy is a plain function of the samples drawn so far. It stops at the first that is
//! missing, and is run again when that has been drawn, together with those of every other problem.

use std::collections::{HashMap, HashSet};
use std::hash::{Hash, Hasher};

use crate::model::generate::{Completion, Sampling};
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::verifier::{Scores, Verdict, answer};

/// Which sample of a problem. Strategies that want the same one share it.
#[derive(Clone, Debug, PartialEq)]
pub struct Ticket {
    pub sampling: Sampling,
    pub index: usize,
    /// What the model reads after the prompt, as if it had written it.
    pub after: String,
    pub one_line: bool,
}

/// No setting of a sample is ever NaN.
impl Eq for Ticket {}

impl Hash for Ticket {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.index, &self.after).hash(state);
    }
}

/// Every sample that has been drawn for one problem.
pub type Pool = HashMap<Ticket, Sample>;

pub struct Sample {
    pub completion: Completion,
    /// A reward model's score, where a strategy wants one.
    pub reward: Option<f64>,
}

#[derive(Debug)]
pub struct Wanted(pub Vec<Ticket>);

#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub completion: String,
    pub expression: Option<String>,
    /// What the strategy would have spent alone.
    pub tokens: usize,
    pub verifier_calls: usize,
    /// Steps short of a whole expression whose arithmetic was checked.
    pub step_checks: usize,
}

pub struct Trial<'a> {
    pub problem: &'a Problem,
    pub scores: &'a Scores,
    /// The longest completion.
    pub max_new_tokens: usize,
    pub step_checks: usize,
    pool: &'a Pool,
    tokens: usize,
    most_tokens: usize,
    is_spent: bool,
    verified: HashSet<String>,
    most_calls: usize,
}

impl<'a> Trial<'a> {
    pub fn new(
        problem: &'a Problem,
        pool: &'a Pool,
        scores: &'a Scores,
        max_new_tokens: usize,
    ) -> Self {
        Self {
            problem,
            scores,
            max_new_tokens,
            step_checks: 0,
            pool,
            tokens: 0,
            most_tokens: usize::MAX,
            is_spent: false,
            verified: HashSet::new(),
            most_calls: usize::MAX,
        }
    }

    /// As if generation were cut off for good after `most_tokens`.
    pub fn within(self, most_tokens: usize) -> Self {
        Self { most_tokens, ..self }
    }

    pub(super) fn limit_calls(&mut self, most: Option<usize>) {
        self.most_calls = most.unwrap_or(usize::MAX);
    }

    /// The samples of `tickets`, as far as the tokens last.
    pub fn draw(&mut self, tickets: Vec<Ticket>) -> Result<Vec<&'a Sample>, Wanted> {
        if self.is_spent {
            return Ok(vec![]);
        }
        let pool = self.pool;
        let missing =
            Vec::from_iter(tickets.iter().filter(|&ticket| !pool.contains_key(ticket)).cloned());
        if !missing.is_empty() {
            return Err(Wanted(missing));
        }
        let affordable = tickets.iter().map(|ticket| &pool[ticket]).take_while(|sample| {
            self.tokens += sample.completion.tokens.len();
            self.is_spent = self.tokens > self.most_tokens;
            !self.is_spent
        });
        Ok(affordable.collect())
    }

    pub(super) fn has_calls_left(&self) -> bool {
        self.verified.len() < self.most_calls
    }

    pub(super) fn can_verify(&self, expression: &str) -> bool {
        self.has_calls_left() || self.verified.contains(&unspaced(expression))
    }

    /// Counts the comparison of `expression` with the target, unless that has been made before.
    pub(super) fn count_call(&mut self, expression: &str) {
        self.verified.insert(unspaced(expression));
    }

    pub(super) fn verdict(&mut self, expression: Option<&str>) -> Verdict {
        expression.into_iter().for_each(|expression| self.count_call(expression));
        self.problem.verdict(expression)
    }

    /// Ends with the answer that `completion` gives.
    pub(super) fn end(self, completion: &str) -> Outcome {
        self.end_with(completion, answer(completion))
    }

    pub(super) fn end_with(self, completion: &str, expression: Option<&str>) -> Outcome {
        Outcome {
            completion: completion.to_owned(),
            expression: expression.map(str::to_owned),
            tokens: self.tokens.min(self.most_tokens),
            verifier_calls: self.verified.len(),
            step_checks: self.step_checks,
        }
    }
}

pub(super) fn unspaced(expression: &str) -> String {
    expression.replace(char::is_whitespace, "")
}
