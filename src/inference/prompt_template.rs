//! Checks and renders the prompt templates that operators take as parameters.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::engine::ParamChecker;
use crate::model::text::prompt::Prompt;
use crate::model::text::rows;
use crate::table::template::Template;
use crate::table::{Row, cell, to_row};

// A prompt with placeholders for a row's columns: either one template, or a list of messages whose
// `content` is a template. This is not a doc comment, as that would go into every operator's
// schema.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum PromptTemplate {
    Text(String),
    Messages(Vec<Row>),
}

impl PromptTemplate {
    /// Returns the template that the user gave, or else `default` as a text template.
    pub fn or_default(given: &Option<Self>, default: &str) -> Self {
        given.clone().unwrap_or_else(|| Self::Text(default.to_owned()))
    }

    /// Fills in the template with the columns of `row`.
    pub fn render(&self, row: &Row) -> Result<Prompt> {
        let rendered = match self {
            Self::Text(text) => render_text(text, row).map(Value::from),
            Self::Messages(messages) => {
                messages.iter().map(|message| render_message(message, row)).collect()
            }
        };
        let rendered = rendered.context("the prompt's template")?;
        rows::prompt_from_row(&to_row(json!({"prompt": rendered}))?)
    }

    /// Returns the columns that the template reads. Fails if the template is malformed.
    fn columns(&self) -> Result<BTreeSet<String>> {
        let mut texts = vec![];
        match self {
            Self::Text(text) => texts.push(text.into()),
            Self::Messages(messages) => {
                for message in messages {
                    cell::text(message, "role")?;
                    texts.push(cell::text(message, "content")?);
                }
            }
        }
        let mut columns = BTreeSet::new();
        for text in &texts {
            columns.extend(Template::new(text)?.columns());
        }
        Ok(columns)
    }
}

fn render_text(template: &str, row: &Row) -> Result<String> {
    Ok(cell::display(&Template::new(template)?.evaluate(row)?).into_owned())
}

fn render_message(message: &Row, row: &Row) -> Result<Row> {
    let content = render_text(&cell::text(message, "content")?, row)?;
    cell::with_columns(message, json!({"content": content}))
}

/// Reports a `template` that is malformed, or that reads one of the `forbidden_columns`.
pub fn check(
    checker: &mut ParamChecker,
    parameter: &str,
    template: &Option<PromptTemplate>,
    forbidden_columns: &[&str],
) {
    let Some(template) = template else { return };
    match template.columns() {
        Err(error) => checker.fail(
            parameter,
            error.to_string(),
            "write a template such as \"Q: {{ question }}\", or a list of {role, content}",
        ),
        Ok(columns) => {
            if let Some(column) = forbidden_columns.iter().find(|column| columns.contains(**column))
            {
                checker.fail(
                    parameter,
                    format!("this prompt cannot read `{column}`: a gate or a verifier never sees the gold answer or its grade"),
                    "the answer that is being judged is `completion`",
                );
            }
        }
    }
}
