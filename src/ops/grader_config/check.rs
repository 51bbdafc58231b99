//! Finds the mistakes in graders' settings before anything runs.

use std::collections::HashSet;

use super::list::GraderList;
use super::part::{GraderKind, GraderPart};
use crate::grading::extract::{Extractor, compile_pattern};
use crate::grading::graders::json::compile_schema;
use crate::inference::prompt_template;
use crate::ops::prelude::*;
use crate::pipeline::{NAME_RULE, is_valid_name};
use crate::table::template::Template;

/// The columns that a part's own column would overwrite, in graded rows or in an RL log.
pub const RESERVED_NAMES: &[&str] = &[
    "accuracy",
    "answer",
    "completion",
    "correct",
    "entropy",
    "extracted",
    "grad_norm",
    "kl",
    "length",
    "loss",
    "lr",
    "messages",
    "prompt",
    "question",
    "ratio",
    "reward",
    "rows",
    "sample",
    "score",
    "step",
    "strategy",
    "tokens",
    "trace",
];

/// Returns the settings that a kind of grader reads besides `name`, `weight`, `threshold` and `extract`.
fn own_settings(kind: GraderKind) -> &'static [&'static str] {
    match kind {
        GraderKind::Match | GraderKind::Contains => &["answer_column", "ignore_case"],
        GraderKind::Number => &["answer_column", "tolerance"],
        GraderKind::Regex => &["pattern"],
        GraderKind::Json => &["answer_column", "schema"],
        GraderKind::ToolCall | GraderKind::RougeL | GraderKind::Chrf => &["answer_column"],
        GraderKind::Expression => &["score"],
        GraderKind::Command => &["run", "files", "timeout"],
        GraderKind::Exact | GraderKind::F1 => &["answer_column", "normalize"],
        GraderKind::Judge => &["answer_column", "prompt", "labels", "max_new_tokens"],
        GraderKind::Countdown | GraderKind::Reward => &[],
    }
}

/// Returns the setting that a kind of grader cannot do without, and an example of it.
fn required_setting(kind: GraderKind) -> Option<(&'static str, &'static str)> {
    match kind {
        GraderKind::Regex => Some(("pattern", r"'^\d+$'")),
        GraderKind::Expression => Some(("score", r#""completion | length < 200""#)),
        GraderKind::Command => Some(("run", "[python, reward.py]")),
        _ => None,
    }
}

impl GraderList {
    /// Checks each part. No part may read one of the `hidden` columns.
    pub fn check(&self, checker: &mut ParamChecker, parameter: &str, hidden: &[&str]) {
        if self.0.is_empty() {
            checker.fail(parameter, format!("`{parameter}` is empty"), "list at least one grader");
        }
        let mut names = HashSet::new();
        for (index, part) in self.0.iter().enumerate() {
            let path = self.path_of(parameter, index);
            check_settings(part, checker, &path);
            check_hidden_columns(part, checker, &path, hidden);
            let Some(name) = part.column_name(self.0.len() == 1) else { continue };
            let at = format!("{path}.name");
            if !is_valid_name(&name) {
                checker.fail(&at, format!("a grader cannot be called `{name}`"), NAME_RULE);
            } else if RESERVED_NAMES.contains(&name.as_str()) || name == part.answer_column() {
                let message =
                    format!("a grader called `{name}` would overwrite the column of that name");
                checker.fail(&at, message, format!("call it `{name}_score`, for example"));
            } else if !names.insert(name.clone()) {
                checker.fail(
                    &at,
                    format!("two graders are called `{name}`"),
                    "give one of them a `name`",
                );
            }
        }
    }
}

fn check_settings(part: &GraderPart, checker: &mut ParamChecker, path: &str) {
    let kind = part.kind.name();
    let given = part.given_settings();
    let allowed =
        [&["use", "name", "weight", "threshold", "extract"], own_settings(part.kind)].concat();
    for setting in given.keys().filter(|setting| !allowed.contains(&setting.as_str())) {
        let message = format!("the grader `{kind}` has no use for `{setting}`");
        checker.fail(&format!("{path}.{setting}"), message, "remove it");
    }
    if let Some((setting, example)) = required_setting(part.kind)
        && !given.contains_key(setting)
    {
        let hint = format!("write it as {{use: {kind}, {setting}: {example}}}");
        checker.fail(path, format!("the grader `{kind}` needs `{setting}`"), hint);
    }
    let mut report = |setting: &str, error: Option<anyhow::Error>, hint: &str| {
        if let Some(error) = error {
            checker.fail(&format!("{path}.{setting}"), format!("{error:#}"), hint);
        }
    };
    let error = part.extract.as_ref().and_then(|extract| Extractor::new(extract).err());
    report("extract", error, r#"for example `last_number`, {after: "Answer:"} or {json: /name}"#);
    let error = part.pattern.as_deref().and_then(|pattern| compile_pattern(pattern).err());
    report("pattern", error, "write it in single quotes, in which YAML leaves backslashes alone");
    let error = part.schema.as_ref().and_then(|schema| compile_schema(schema).err());
    report("schema", error, "a schema looks like {type: object, required: [name]}");
    let error = part.score.as_deref().and_then(|score| Template::expression(score).err());
    report("score", error, r#"an expression looks like "1 - (completion | length) / 2000""#);
    if let Some(program) = part.program() {
        program.check(checker, path);
    }
}

fn check_hidden_columns(
    part: &GraderPart,
    checker: &mut ParamChecker,
    path: &str,
    hidden: &[&str],
) {
    // In a template, these names stand for the sample, whatever columns the row has.
    let is_of_sample = |column: &str| ["completion", "extracted", "trace"].contains(&column);
    let of_row = Vec::from_iter(hidden.iter().copied().filter(|column| !is_of_sample(column)));
    prompt_template::check(checker, &format!("{path}.prompt"), &part.prompt, &of_row);
    let expression = part.score.as_deref().and_then(|score| Template::expression(score).ok());
    let mut read = expression.map(|expression| expression.columns()).unwrap_or_default();
    read.retain(|column| !is_of_sample(column));
    if part.reads_answer() {
        read.insert(part.answer_column().to_owned());
    }
    if let Some(column) = hidden.iter().find(|column| read.contains(**column)) {
        checker.fail(
            path,
            format!("a verifier cannot read `{column}`, since a strategy never sees the gold answer"),
            "use a grader that needs no answer, such as regex, json, expression, command, judge or reward; \
             `pass_at` gives the ceiling that knowing the answer would reach",
        );
    }
}

/// A grader that needs a model, with the words in which errors describe that model.
pub struct GraderModelPort {
    pub kind: GraderKind,
    pub input: &'static str,
    description: &'static str,
    producer: &'static str,
}

pub const MODEL_INPUTS: [GraderModelPort; 2] = [
    GraderModelPort {
        kind: GraderKind::Reward,
        input: "reward",
        description: "a reward model",
        producer: "a `train.reward` stage",
    },
    GraderModelPort {
        kind: GraderKind::Judge,
        input: "judge",
        description: "a judge",
        producer: "a `model.remote` or `model.load` stage",
    },
];

impl GraderModelPort {
    /// Reports this model if the graders in `parameter` need it and it is not connected.
    pub fn check_connected(
        &self,
        checker: &mut ParamChecker,
        parameter: &str,
        graders: &GraderList,
    ) {
        let Self { kind, input, description, producer } = *self;
        if graders.uses(kind) && checker.input_count(input) == 0 {
            let hint = format!("under `inputs`, add `{input}:` with {producer}");
            checker.fail(parameter, format!("this grader needs {description}"), hint);
        }
    }

    /// Reports this model if it is connected, which the caller has found to be of no use.
    pub fn check_not_connected(&self, checker: &mut ParamChecker) {
        let input = self.input;
        if checker.input_count(input) > 0 {
            let message = format!("this grader would not use the input `{input}`");
            checker.fail("grader", message, format!("set `grader: {input}`, or remove the input"));
        }
    }
}
