//! The settings of one test-time strategy. Every strategy is listed here.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::generate::SamplingParams;
use crate::strategies::{SampleSpec, StrategyResult, Trial, best_of_n, confidence, revise, vote};
use crate::tasks::countdown::strategies::{alt_verifier, parse_multiple, tree_search};
use crate::tasks::countdown::{Problem, WRONG_MARK};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StrategyKind {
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

impl StrategyKind {
    pub const IN_THE_PAPER: [Self; 8] = [
        Self::Single,
        Self::ParseMultiple,
        Self::Rerank,
        Self::SelfConsistency,
        Self::SelfConsistencyVerified,
        Self::Confidence,
        Self::ConfidenceTemperature,
        Self::AltVerifier,
    ];

    /// Returns the default temperatures, and the default number of samples at each.
    fn default_sampling(self) -> (&'static [f64], usize) {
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

const DEFAULT_TOP_K: usize = 20;
const DEFAULT_TOP_P: f64 = 0.95;
const DEFAULT_TREE_VERIFIER_CALLS: usize = 8;
pub const DEFAULT_MAX_EXPANSIONS: usize = 32;

/// A strategy with its settings. Each setting has a default that depends on the strategy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StrategyConfig {
    /// The strategy to run.
    #[serde(rename = "use")]
    pub method: StrategyKind,
    /// Its name in the results. Defaults to `use`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The number of samples at each temperature. These are attempts for `revise`, and proposals for each step for `tree_search`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10_000))]
    pub samples: Option<usize>,
    /// One temperature, or a list of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1), inner(range(min = 0)))]
    pub temperature: Option<Vec<f64>>,
    /// Defaults to 20. 0 keeps every token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<usize>,
    /// Defaults to 0.95.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    pub top_p: Option<f64>,
    /// For `confidence`: compare the mean log-probability of a token, instead of the sum.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub per_token: bool,
    /// For `rerank`, `revise` and `tree_search`: the limit on verifier calls. A repeated answer is not a new call. Defaults to 8 for `tree_search`, and to no limit for the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_verifier_calls: Option<usize>,
    /// For `tree_search`: the maximum number of nodes to expand. Defaults to 32.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1000))]
    pub max_expansions: Option<usize>,
    /// For `revise`: the text that follows a wrong answer, or in a chat the user's next message. Defaults to `Wrong.` on a line of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub feedback: Option<String>,
}

// A strategy under `strategies`, with its defaults left unset.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(from = "NameOrSettings", into = "NameOrSettings")]
pub struct StrategyEntry(pub StrategyConfig);

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
enum NameOrSettings {
    Name(StrategyKind),
    Settings(StrategyConfig),
}

impl From<NameOrSettings> for StrategyEntry {
    fn from(form: NameOrSettings) -> Self {
        match form {
            NameOrSettings::Name(method) => Self(StrategyConfig::new(method)),
            NameOrSettings::Settings(strategy) => Self(strategy.canonical()),
        }
    }
}

impl From<StrategyEntry> for NameOrSettings {
    fn from(StrategyEntry(strategy): StrategyEntry) -> Self {
        if strategy == StrategyConfig::new(strategy.method) {
            Self::Name(strategy.method)
        } else {
            Self::Settings(strategy)
        }
    }
}

impl StrategyConfig {
    pub fn new(method: StrategyKind) -> Self {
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

    /// Unsets every setting that has its default value, so that writing a default out changes no cache key.
    pub fn canonical(self) -> Self {
        let (temperatures, samples) = self.method.default_sampling();
        let default = Self::new(self.method);
        Self {
            name: self.name.filter(|name| *name != default.name()),
            samples: self.samples.filter(|given| *given != samples),
            temperature: self.temperature.filter(|given| given != temperatures),
            top_k: self.top_k.filter(|given| *given != DEFAULT_TOP_K),
            top_p: self.top_p.filter(|given| *given != DEFAULT_TOP_P),
            max_verifier_calls: self
                .max_verifier_calls
                .filter(|&given| Some(given) != default.verifier_call_limit()),
            max_expansions: self.max_expansions.filter(|given| *given != DEFAULT_MAX_EXPANSIONS),
            feedback: self.feedback.filter(|given| given != WRONG_MARK),
            ..self
        }
    }

    pub fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| {
            serde_json::json!(self.method).as_str().unwrap_or_default().to_owned()
        })
    }

    pub fn needs_countdown(&self) -> bool {
        use StrategyKind::*;
        matches!(self.method, ParseMultiple | AltVerifier | TreeSearch)
    }

    pub fn uses_verifier(&self) -> bool {
        use StrategyKind::*;
        !matches!(self.method, Single | SelfConsistency | Confidence | LearnedVerifier)
    }

    /// Returns a setting that is given although this strategy would ignore it.
    pub fn unused_setting(&self) -> Option<&'static str> {
        use StrategyKind::*;
        let settings: [(_, _, &[StrategyKind]); 4] = [
            ("per_token", self.per_token, &[Confidence]),
            (
                "max_verifier_calls",
                self.max_verifier_calls.is_some(),
                &[Rerank, Revise, TreeSearch],
            ),
            ("max_expansions", self.max_expansions.is_some(), &[TreeSearch]),
            ("feedback", self.feedback.is_some(), &[Revise]),
        ];
        let mut unused = settings
            .into_iter()
            .filter(|(_, given, users)| *given && !users.contains(&self.method));
        unused.next().map(|(name, ..)| name)
    }

    fn verifier_call_limit(&self) -> Option<usize> {
        self.max_verifier_calls
            .or((self.method == StrategyKind::TreeSearch).then_some(DEFAULT_TREE_VERIFIER_CALLS))
    }

    /// Returns how many expressions random guessing may try, for a fair comparison with this strategy.
    pub fn guess_budget(&self) -> usize {
        match (self.method, self.verifier_call_limit()) {
            _ if !self.uses_verifier() => 1,
            (StrategyKind::TreeSearch, Some(limit)) => limit,
            (_, limit) => self.sample_specs().len().min(limit.unwrap_or(usize::MAX)),
        }
    }

    /// Returns the samples of the prompt that the strategy may use, lowest temperature first.
    pub fn sample_specs(&self) -> Vec<SampleSpec> {
        let (temperatures, samples) = self.method.default_sampling();
        let mut temperatures = self.temperature.clone().unwrap_or(temperatures.to_vec());
        temperatures.sort_by(f64::total_cmp);
        temperatures.dedup();
        let top_k = self.top_k.unwrap_or(DEFAULT_TOP_K);
        let top_p = self.top_p.unwrap_or(DEFAULT_TOP_P);
        let at = |temperature| {
            (0..self.samples.unwrap_or(samples)).map(move |index| SampleSpec {
                sampling: SamplingParams { temperature, top_k, top_p },
                index,
                history: vec![],
                one_line: false,
            })
        };
        temperatures.into_iter().flat_map(at).collect()
    }

    /// Returns the strategy's answer, or the samples that it needs before it can continue.
    pub fn run(&self, trial: Trial, countdown: Option<&Problem>) -> StrategyResult {
        let trial = trial.with_max_verifier_calls(self.verifier_call_limit());
        let specs = &self.sample_specs();
        match self.method {
            StrategyKind::Single | StrategyKind::SelfConsistency => vote::majority(trial, specs),
            StrategyKind::SelfConsistencyVerified => vote::verified_majority(trial, specs),
            StrategyKind::Rerank => best_of_n::until_accepted(trial, specs),
            StrategyKind::ConfidenceTemperature => best_of_n::first_accepted(trial, specs),
            StrategyKind::LearnedVerifier => best_of_n::highest_reward(trial, specs),
            StrategyKind::Confidence => confidence::most_likely(trial, specs, self.per_token),
            StrategyKind::Revise => {
                revise::revise(trial, specs, self.feedback.as_deref().unwrap_or(WRONG_MARK))
            }
            StrategyKind::ParseMultiple | StrategyKind::AltVerifier | StrategyKind::TreeSearch => {
                // `check` refuses these strategies on any other task.
                let Some(problem) = countdown else { return Ok(trial.finish(None)) };
                let max_expansions = self.max_expansions.unwrap_or(DEFAULT_MAX_EXPANSIONS);
                match self.method {
                    StrategyKind::ParseMultiple => {
                        parse_multiple::parse_multiple(trial, specs, problem)
                    }
                    StrategyKind::AltVerifier => alt_verifier::alt_verifier(trial, specs, problem),
                    _ => tree_search::tree_search(trial, specs, problem, max_expansions),
                }
            }
        }
    }
}
