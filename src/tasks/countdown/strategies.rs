//! Test-time strategies: which samples each one draws, and which answer it picks from them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Problem;
use super::expression::{Fraction, evaluate, find_all, whole};
use super::verifier::{Scores, Verdict, answer};
use crate::model::generate::{Completion, Sampling};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Single,
    ParseMultiple,
    Rerank,
    SelfConsistency,
    SelfConsistencyVerified,
    Confidence,
    ConfidenceTemperature,
    AltVerifier,
}

impl Method {
    pub const ALL: [Self; 8] = [
        Self::Single,
        Self::ParseMultiple,
        Self::Rerank,
        Self::SelfConsistency,
        Self::SelfConsistencyVerified,
        Self::Confidence,
        Self::ConfidenceTemperature,
        Self::AltVerifier,
    ];

    /// The paper's temperatures, and how many samples it draws at each.
    fn usual(self) -> (&'static [f64], usize) {
        match self {
            Self::Single | Self::ParseMultiple => (&[0.6], 1),
            Self::Rerank | Self::Confidence => (&[0.6], 5),
            Self::SelfConsistency | Self::SelfConsistencyVerified => (&[0.8], 3),
            Self::ConfidenceTemperature => (&[0.4, 0.8], 1),
            Self::AltVerifier => (&[0.5, 0.9], 1),
        }
    }
}

const TOP_K: usize = 20;
const TOP_P: f64 = 0.95;

/// A setting that is unset is the paper's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Strategy {
    /// The strategy.
    #[serde(rename = "use")]
    pub method: Method,
    /// What the results call it. Unset, it is `use`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Samples at each temperature.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10_000))]
    pub samples: Option<usize>,
    /// One temperature, or a list of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1), inner(range(min = 0)))]
    pub temperature: Option<Vec<f64>>,
    /// Unset, it is 20. 0 keeps every token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<usize>,
    /// Unset, it is 0.95.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    pub top_p: Option<f64>,
    /// For `confidence`: compare the mean log-probability of a token, and not the sum.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub per_token: bool,
}

/// Which sample of a problem. Strategies that want the same one share it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ticket {
    pub sampling: Sampling,
    pub index: usize,
}

pub struct Sample {
    pub ticket: Ticket,
    pub completion: Completion,
    /// A reward model's score, where there is one.
    pub reward: Option<f64>,
}

pub struct Pick<'a> {
    pub completion: &'a str,
    pub expression: Option<&'a str>,
    /// What the strategy would have spent alone.
    pub tokens: usize,
}

impl Strategy {
    pub fn new(method: Method) -> Self {
        Self {
            method,
            name: None,
            samples: None,
            temperature: None,
            top_k: None,
            top_p: None,
            per_token: false,
        }
    }

    /// The same strategy with every usual setting unset, so that spelling one out changes no key.
    pub fn canonical(self) -> Self {
        let ((temperatures, samples), usual_name) =
            (self.method.usual(), Self::new(self.method).name());
        Self {
            name: self.name.filter(|name| *name != usual_name),
            samples: self.samples.filter(|given| *given != samples),
            temperature: self.temperature.filter(|given| given != temperatures),
            top_k: self.top_k.filter(|given| *given != TOP_K),
            top_p: self.top_p.filter(|given| *given != TOP_P),
            ..self
        }
    }

    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| {
            serde_json::json!(self.method).as_str().unwrap_or_default().to_owned()
        })
    }

    pub fn uses_verifier(&self, has_reward_model: bool) -> bool {
        match self.method {
            Method::Single | Method::SelfConsistency | Method::Confidence => false,
            Method::Rerank => !has_reward_model,
            _ => true,
        }
    }

    /// All that it may draw, the coolest first.
    pub fn tickets(&self) -> Vec<Ticket> {
        let (temperatures, samples) = self.method.usual();
        let mut temperatures = self.temperature.clone().unwrap_or(temperatures.to_vec());
        temperatures.sort_by(f64::total_cmp);
        temperatures.dedup();
        let (top_k, top_p) = (self.top_k.unwrap_or(TOP_K), self.top_p.unwrap_or(TOP_P));
        let at = |temperature| {
            (0..self.samples.unwrap_or(samples)).map(move |index| Ticket {
                sampling: Sampling { temperature, top_k, top_p },
                index,
            })
        };
        temperatures.into_iter().flat_map(at).collect()
    }

    /// The samples that it uses from `pool`, and those that it needs next.
    pub fn gather<'a>(
        &self,
        problem: &Problem,
        pool: &'a [Sample],
        has_reward_model: bool,
    ) -> (Vec<&'a Sample>, Vec<Ticket>) {
        let stops_early = self.method == Method::Rerank && !has_reward_model;
        let (mut used, mut needed) = (vec![], vec![]);
        for ticket in self.tickets() {
            let found = pool.iter().find(|sample| sample.ticket == ticket);
            used.extend(found);
            needed.extend(found.is_none().then_some(ticket));
            if stops_early
                && found.is_none_or(|sample| {
                    problem.verdict(answer(&sample.completion.text)) == Verdict::Right
                })
            {
                break;
            }
        }
        (used, needed)
    }

    /// `None` if there are no samples. Ties go to the earliest.
    pub fn pick<'a>(
        &self,
        problem: &Problem,
        samples: &[&'a Sample],
        scores: &Scores,
    ) -> Option<Pick<'a>> {
        let is_right = |expression: Option<&str>| problem.verdict(expression) == Verdict::Right;
        let read = |sample: &&'a Sample| {
            let text = sample.completion.text.as_str();
            let found = (self.method == Method::ParseMultiple)
                .then(|| find_all(text).find(|found| is_right(Some(found))));
            found.flatten().or(answer(text))
        };
        let answers: Vec<Option<&str>> = samples.iter().map(read).collect();
        let values: Vec<Option<Fraction>> =
            answers.iter().map(|answer| Some(evaluate((*answer)?)?.value)).collect();
        let unspaced =
            |index: usize| answers[index].map(|answer| answer.replace(char::is_whitespace, ""));
        let votes = |agrees: &dyn Fn(usize) -> bool| {
            (0..samples.len()).filter(|&other| agrees(other)).count() as f64
        };

        let merit = |index: usize| {
            let (Sample { completion, reward, .. }, answer) = (samples[index], answers[index]);
            match self.method {
                Method::Single => 0.0,
                Method::ParseMultiple | Method::ConfidenceTemperature => {
                    f64::from(is_right(answer))
                }
                Method::Rerank => reward.unwrap_or(scores.of(problem.verdict(answer))),
                Method::SelfConsistency => {
                    votes(&|other| values[other].is_some() && values[other] == values[index])
                }
                Method::SelfConsistencyVerified => {
                    votes(&|other| is_right(answers[other]) && unspaced(other) == unspaced(index))
                }
                Method::Confidence if self.per_token => {
                    completion.log_prob / completion.tokens.len() as f64
                }
                Method::Confidence => completion.log_prob,
                Method::AltVerifier => answer.and_then(evaluate).map_or(0.0, |evaluated| {
                    2.0 + 10.0 * f64::from(evaluated.value == whole(problem.target))
                        + f64::from(evaluated.numbers == problem.sorted())
                }),
            }
        };
        let (best, _) = (0..samples.len())
            .map(|index| (index, merit(index)))
            .reduce(|best, next| if next.1 > best.1 { next } else { best })?;
        let tokens = samples.iter().map(|sample| sample.completion.tokens.len()).sum();
        Some(Pick { completion: &samples[best].completion.text, expression: answers[best], tokens })
    }
}
