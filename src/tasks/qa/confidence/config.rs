//! The parameters of a confidence gate, and the checks that are made on them before a run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::GOLD_COLUMNS;
use crate::engine::ParamChecker;
use crate::grading;
use crate::inference::prompt_template::{self, PromptTemplate};
use crate::table::cell;

/// The parameters that say how an answer's confidence is computed.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ConfidenceConfig {
    /// `sentiment` scores the evaluator's comment. `judge` asks the evaluator for a score. `logprob` is the answer's own probability. `margin` and `entropy` read how sure `generator` was of the answer's first 20 tokens, and `agreement` is the answer's mean F1 with its other samples; all three need the row's `prompt`. `prior` is the mean score in `graded`. `benefit` is (1 − b) / 2, where `gate` predicts that a search adds b. Defaults to `benefit`, `prior` or `sentiment` if that method's input is given, and otherwise to `logprob`.
    method: Option<ConfidenceMethod>,
    /// The evaluator's prompt. It cannot read `answer` or `score`. Defaults to the prompt of `distill.examples`, or for `judge` to a request for a score.
    pub(super) prompt: Option<PromptTemplate>,
    /// How many comments are sampled for each answer. The confidence is their mean sentiment, and `comment` is the one nearest to that mean. For `agreement`, it is the number of other answers.
    #[schemars(range(min = 1, max = 1000))]
    pub(super) samples: usize,
    /// The temperature of the samples. Defaults to 0 for a single comment, and otherwise to 1.
    #[schemars(range(min = 0))]
    pub(super) temperature: Option<f64>,
    /// The limit on a reply's tokens, including its reasoning trace.
    #[schemars(range(min = 1))]
    pub(super) max_new_tokens: usize,
    /// Texts that end a sample.
    #[schemars(inner(length(min = 1)))]
    pub(super) stop: Vec<String>,
    /// The prompt that asks a language model for the sentiment of `comment`.
    pub(super) sentiment_prompt: Option<PromptTemplate>,
    /// The word that means 1 and the word that means 0, for a local language model. Defaults to `positive` and `negative`, or for `judge` to `yes` and `no`.
    #[schemars(inner(length(min = 1)))]
    pub(super) labels: Option<[String; 2]>,
}

/// A way to compute an answer's confidence.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum ConfidenceMethod {
    Sentiment,
    Logprob,
    Judge,
    Prior,
    Benefit,
    Margin,
    Entropy,
    Agreement,
}

impl ConfidenceMethod {
    fn required_input(self) -> Option<&'static str> {
        match self {
            Self::Sentiment | Self::Judge => Some("evaluator"),
            Self::Prior => Some("graded"),
            Self::Benefit => Some("gate"),
            Self::Margin | Self::Entropy | Self::Agreement => Some("generator"),
            Self::Logprob => None,
        }
    }

    fn uses_input(self, input: &str) -> bool {
        self.required_input() == Some(input) || (self == Self::Sentiment && input == "sentiment")
    }
}

impl Default for ConfidenceConfig {
    fn default() -> Self {
        Self {
            method: None,
            prompt: None,
            samples: 1,
            temperature: None,
            max_new_tokens: 1024,
            stop: vec![],
            sentiment_prompt: None,
            labels: None,
        }
    }
}

impl ConfidenceConfig {
    /// Returns the method that the user set, or else the one that the stage's inputs imply.
    pub(super) fn resolve_method(&self, has_input: impl Fn(&str) -> bool) -> ConfidenceMethod {
        match self.method {
            Some(method) => method,
            None if has_input("gate") => ConfidenceMethod::Benefit,
            None if has_input("graded") => ConfidenceMethod::Prior,
            None if has_input("evaluator") => ConfidenceMethod::Sentiment,
            None => ConfidenceMethod::Logprob,
        }
    }

    /// Returns whether the user set `method: prior`.
    pub fn is_prior(&self) -> bool {
        self.method == Some(ConfidenceMethod::Prior)
    }

    /// Checks that the inputs suit the method, and that no prompt reads a gold column. `prefix` is the
    /// path from the stage's `with` to these parameters, such as `gate.`. `gate_inputs` are the inputs
    /// that the stage has only for its gate.
    pub fn check(&self, checker: &mut ParamChecker, prefix: &str, gate_inputs: &[&str]) {
        let method = self.resolve_method(|input| checker.input_count(input) > 0);
        let method_path = format!("{prefix}method");
        let name = cell::display(&json!(method)).into_owned();
        if let Some(input) = method.required_input()
            && checker.input_count(input) == 0
        {
            let message = format!("the method `{name}` needs the input `{input}`");
            checker.fail(&method_path, message, format!("under `inputs`, add `{input}:`"));
        }
        for input in gate_inputs {
            if checker.input_count(input) > 0 && !method.uses_input(input) {
                let message = format!("the method `{name}` would not use the input `{input}`");
                checker.fail(&method_path, message, "remove the input, or set another `method`");
            }
        }
        if !method.uses_input("evaluator") {
            let mut unused = vec!["prompt", "labels", "sentiment_prompt"];
            if method != ConfidenceMethod::Agreement {
                unused.extend(["samples", "temperature", "stop"]);
            }
            for parameter in unused {
                checker.warn_unused(
                    &[&format!("{prefix}{parameter}")],
                    &format!("with the method `{name}`"),
                );
            }
        }
        prompt_template::check(checker, &format!("{prefix}prompt"), &self.prompt, &GOLD_COLUMNS);
        prompt_template::check(
            checker,
            &format!("{prefix}sentiment_prompt"),
            &self.sentiment_prompt,
            &grading::GOLD_COLUMNS,
        );
    }
}
