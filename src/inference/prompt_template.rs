//! A prompt as a parameter: a template, or a list of messages that hold templates.

use std::collections::BTreeSet;

use crate::engine::ParamChecker;
use crate::model::text::rows;
use crate::model::text::tokenizer::Prompt;
use crate::table::template::Template;
use crate::table::{Row, cell, to_row};
use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum PromptTemplate {
    Text(String),
    Messages(Vec<Row>),
}

impl PromptTemplate {
    pub fn or_default(own: &Option<Self>, usual: &str) -> Self {
        own.clone().unwrap_or_else(|| Self::Text(usual.to_owned()))
    }

    pub fn render(&self, row: &Row) -> Result<Prompt> {
        let fill = |text: &str| -> Result<String> {
            Ok(cell::display(&Template::new(text)?.value(row)?).into_owned())
        };
        let filled = match self {
            Self::Text(text) => fill(text).map(Value::from),
            Self::Messages(messages) => (messages.iter())
                .map(|one| cell::with(one, json!({"content": fill(&cell::text(one, "content")?)?})))
                .collect(),
        };
        rows::prompt(&to_row(json!({"prompt": filled.context("the prompt's template")?}))?)
    }

    /// The columns that it reads.
    fn columns(&self) -> Result<BTreeSet<String>> {
        let texts = match self {
            Self::Text(text) => vec![text.into()],
            Self::Messages(messages) => (messages.iter())
                .map(|one| cell::text(one, "role").and(cell::text(one, "content")))
                .collect::<Result<_>>()?,
        };
        let columns = texts.iter().map(|text| Ok(Template::new(text)?.columns()));
        Ok(columns.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }
}

/// Reports a prompt that is no template, or that reads one of the `hidden` columns.
pub fn check(
    checker: &mut ParamChecker,
    parameter: &str,
    wording: &Option<PromptTemplate>,
    hidden: &[&str],
) {
    match wording.as_ref().map(PromptTemplate::columns) {
        Some(Err(error)) => checker.fail(
            parameter,
            error.to_string(),
            "write a template such as \"Q: {{ question }}\", or a list of {role, content}",
        ),
        Some(Ok(read)) => {
            if let Some(column) = hidden.iter().find(|column| read.contains(**column)) {
                checker.fail(
                    parameter,
                    format!("this prompt cannot read `{column}`: a gate never sees the gold answer or its grade"),
                    "the answer that is being judged is `completion`",
                );
            }
        }
        None => {}
    }
}
