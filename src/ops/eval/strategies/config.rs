//! The settings of one test-time strategy. Every strategy is listed here.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::generate::SamplingParams;
use crate::strategies::{SampleSpec, StrategyResult, Trial, best_of_n, confidence, revise, vote};
use crate::tasks::countdown::strategies::{alt_verifier, parse_multiple, tree_search};
use crate::tasks::countdown::{Problem, WRONG_MARK};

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
    Revise,
    TreeSearch,
    LearnedVerifier,
}

impl Method {
    pub const OF_THE_PAPER: [Self; 8] = [
        Self::Single,
        Self::ParseMultiple,
        Self::Rerank,
        Self::SelfConsistency,
        Self::SelfConsistencyVerified,
        Self::Confidence,
        Self::ConfidenceTemperature,
        Self::AltVerifier,
    ];

    /// Its temperatures, and how many samples it draws at each.
    fn usual(self) -> (&'static [f64], usize) {
        match self {
            Self::Single | Self::ParseMultiple => (&[0.6], 1),
            Self::Rerank | Self::Confidence | Self::Revise | Self::LearnedVerifier => (&[0.6], 5),
            Self::TreeSearch => (&[1.0], 4),
            Self::SelfConsistency | Self::SelfConsistencyVerified => (&[0.8], 3),
            Self::ConfidenceTemperature => (&[0.4, 0.8], 1),
            Self::AltVerifier => (&[0.5, 0.9], 1),
        }
    }
}

const TOP_K: usize = 20;
const TOP_P: f64 = 0.95;
const TREE_VERIFIER_CALLS: usize = 8;
pub const EXPANSIONS: usize = 32;

/// A setting that is unset is the strategy's usual one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Strategy {
    /// The strategy.
    #[serde(rename = "use")]
    pub method: Method,
    /// What the results call it. Unset, it is `use`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Samples at each temperature: for `revise` its attempts, and for `tree_search` the proposals for a step.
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
    /// For `rerank`, `revise` and `tree_search`: stop after so many. A repeated expression is no new call. Unset, it is 8 for `tree_search`, and only `samples` limits the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_verifier_calls: Option<usize>,
    /// For `tree_search`: how often it may ask for proposals. Unset, it is 32.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1000))]
    pub max_expansions: Option<usize>,
    /// For `revise`: what follows a wrong answer. Unset, it is `Wrong.` on a line of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub feedback: Option<String>,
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
            max_verifier_calls: None,
            max_expansions: None,
            feedback: None,
        }
    }

    /// The same strategy with every usual setting unset, so that spelling one out changes no key.
    pub fn canonical(self) -> Self {
        let ((temperatures, samples), usual) = (self.method.usual(), Self::new(self.method));
        Self {
            name: self.name.filter(|name| *name != usual.name()),
            samples: self.samples.filter(|given| *given != samples),
            temperature: self.temperature.filter(|given| given != temperatures),
            top_k: self.top_k.filter(|given| *given != TOP_K),
            top_p: self.top_p.filter(|given| *given != TOP_P),
            max_verifier_calls: self
                .max_verifier_calls
                .filter(|&given| Some(given) != usual.most_calls()),
            max_expansions: self.max_expansions.filter(|given| *given != EXPANSIONS),
            feedback: self.feedback.filter(|given| given != WRONG_MARK),
            ..self
        }
    }

    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| {
            serde_json::json!(self.method).as_str().unwrap_or_default().to_owned()
        })
    }

    pub fn uses_verifier(&self) -> bool {
        use Method::*;
        !matches!(self.method, Single | SelfConsistency | Confidence | LearnedVerifier)
    }

    /// A setting that is given, and that its method would ignore.
    pub fn idle_setting(&self) -> Option<&'static str> {
        use Method::*;
        let settings: [(_, _, &[Method]); 4] = [
            ("per_token", self.per_token, &[Confidence]),
            (
                "max_verifier_calls",
                self.max_verifier_calls.is_some(),
                &[Rerank, Revise, TreeSearch],
            ),
            ("max_expansions", self.max_expansions.is_some(), &[TreeSearch]),
            ("feedback", self.feedback.is_some(), &[Revise]),
        ];
        let mut idle = settings
            .into_iter()
            .filter(|(_, given, users)| *given && !users.contains(&self.method));
        idle.next().map(|(name, ..)| name)
    }

    fn most_calls(&self) -> Option<usize> {
        self.max_verifier_calls
            .or((self.method == Method::TreeSearch).then_some(TREE_VERIFIER_CALLS))
    }

    /// How many expressions a guesser may try, to be on equal terms with it.
    pub fn allowance(&self) -> usize {
        match (self.method, self.most_calls()) {
            _ if !self.uses_verifier() => 1,
            (Method::TreeSearch, Some(most)) => most,
            (_, most) => self.sample_specs().len().min(most.unwrap_or(usize::MAX)),
        }
    }

    /// The samples of the bare prompt that it may draw, the coolest first.
    pub fn sample_specs(&self) -> Vec<SampleSpec> {
        let (temperatures, samples) = self.method.usual();
        let mut temperatures = self.temperature.clone().unwrap_or(temperatures.to_vec());
        temperatures.sort_by(f64::total_cmp);
        temperatures.dedup();
        let (top_k, top_p) = (self.top_k.unwrap_or(TOP_K), self.top_p.unwrap_or(TOP_P));
        let at = |temperature| {
            (0..self.samples.unwrap_or(samples)).map(move |index| SampleSpec {
                sampling: SamplingParams { temperature, top_k, top_p },
                index,
                prefix: String::new(),
                one_line: false,
            })
        };
        temperatures.into_iter().flat_map(at).collect()
    }

    /// Returns the strategy's answer, or the samples that it needs before it can continue.
    pub fn run(&self, trial: Trial, problem: &Problem) -> StrategyResult {
        let trial = trial.with_max_verifier_calls(self.most_calls());
        let specs = &self.sample_specs();
        match self.method {
            Method::Single | Method::SelfConsistency => vote::majority(trial, specs),
            Method::SelfConsistencyVerified => vote::verified_majority(trial, specs),
            Method::Rerank => best_of_n::until_accepted(trial, specs),
            Method::ConfidenceTemperature => best_of_n::first_accepted(trial, specs),
            Method::LearnedVerifier => best_of_n::highest_reward(trial, specs),
            Method::Confidence => confidence::most_likely(trial, specs, self.per_token),
            Method::Revise => {
                revise::revise(trial, specs, self.feedback.as_deref().unwrap_or(WRONG_MARK))
            }
            Method::ParseMultiple => parse_multiple::parse_multiple(trial, specs, problem),
            Method::AltVerifier => alt_verifier::alt_verifier(trial, specs, problem),
            Method::TreeSearch => {
                let max_expansions = self.max_expansions.unwrap_or(EXPANSIONS);
                tree_search::tree_search(trial, specs, problem, max_expansions)
            }
        }
    }
}
