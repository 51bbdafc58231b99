//! Edits a starter pipeline so that it reads the columns of a user's file. The edits keep its comments.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::columns::{ColumnSummary, FileSummary};
use crate::text::{counted, quoted};

const TEXT_PIPELINE: &str = include_str!("../../../../pipelines/sft-text.yaml");
const INSTRUCT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const ONE_COLUMN: &str = "this starter needs a column of inputs and a column of answers";

/// A starter pipeline that is being fitted to a data file.
pub struct AdaptedPipeline<'a> {
    pub text: String,
    /// What to tell the user about the choices that were made.
    pub notes: Vec<String>,
    file: &'a FileSummary,
    /// The columns that the templates read.
    used: Vec<&'a ColumnSummary>,
}

impl<'a> AdaptedPipeline<'a> {
    pub fn new(text: &str, file: &'a FileSummary) -> Self {
        Self { text: text.to_owned(), notes: vec![], file, used: vec![] }
    }

    /// Adapts `sft.yaml` to pairs, conversations or plain text.
    pub fn fit_sft(&mut self) -> Result<()> {
        let conversations = || self.file.columns.values();
        let has_prompt = self.file.column("prompt").is_some();
        if let Some(column) =
            conversations().find(|column| column.is_list_with("role") && !has_prompt)
        {
            let name = &column.variable;
            self.set_param("model", json!(INSTRUCT_MODEL));
            self.set_param("prompt", json!(format!("{{{{ {name}[:-1] }}}}")));
            self.set_param("completion", json!(format!("{{{{ {name}[-1].content }}}}")));
            return self.learn_last_turn(column);
        }
        if let Some(column) = conversations().find(|column| column.is_list_with("from")) {
            let name = &column.variable;
            let turns = format!(
                "{{% for turn in {name}[:-1] %}}{{{{ turn['from'] }}}}: {{{{ turn.value }}}}\n{{% endfor %}}"
            );
            self.set_param("prompt", json!(format!("{turns}{{{{ {name}[-1]['from'] }}}}:")));
            self.set_param("completion", json!(format!(" {{{{ {name}[-1].value }}}}")));
            return self.learn_last_turn(column);
        }
        let input = self.file.input().context("the file has only ids")?;
        let Some(output) = self.file.output(input, false) else {
            self.text = TEXT_PIPELINE.to_owned();
            self.set_param("text", json!(placeholder(input)));
            self.notes.push(format!("the model learns to continue `{}`", input.variable));
            self.used = vec![input];
            return Ok(());
        };
        self.use_pair(input, output);
        let mut prompt = format!("Input: {}", placeholder(input));
        if let Some(context) = self.file.column("input").filter(|_| input.variable == "instruction")
        {
            // Alpaca's `input` is often empty.
            prompt += &format!(
                "{{% if {0} | default('', true) %}}\n{{{{ {0} }}}}{{% endif %}}",
                context.variable
            );
        }
        if input.is_list_with("role") {
            self.set_param("model", json!(INSTRUCT_MODEL));
            self.set_param("prompt", json!(format!("{{{{ {} }}}}", input.variable)));
            self.set_param("completion", json!(placeholder(output)));
        } else {
            self.set_param("prompt", json!(prompt + "\nOutput:"));
            self.set_param("completion", json!(format!(" {}", placeholder(output))));
        }
        self.fit_generation(output);
        if output.example.is_object() {
            self.text = self.text.replace("grader: f1", "grader: json");
        }
        if self.file.column("rejected").is_some() {
            self.notes.push(
                "`rejected` is not used; `train.dpo` in place of `train.sft` learns from it"
                    .to_owned(),
            );
        }
        if output.is_label() {
            self.notes.push(format!(
                "`{}` looks like a label; `tunegraph init classify --data FILE` trains a classifier instead",
                output.variable
            ));
        }
        Ok(())
    }

    /// Adapts `tool-calls.yaml`, which needs a stage more for ShareGPT's form.
    pub fn fit_tool_calls(&mut self) -> Result<()> {
        let conversation =
            self.file.conversation().context("this starter needs a column `messages`")?;
        self.used = vec![conversation];
        if conversation.is_list_with("from") {
            let stage = "  chats:\n    op: data.format\n    inputs: {data: rows}\n    with: {from: sharegpt}\n  split:\n";
            self.text =
                self.text.replace("{data: rows}", "{data: chats}").replacen("  split:\n", stage, 1);
        }
        self.notes.push(format!(
            "the model learns every reply in `{}`, and is graded on its tool calls",
            conversation.variable
        ));
        Ok(())
    }

    pub fn fit_classify(&mut self) -> Result<()> {
        let input = self.file.input().context(ONE_COLUMN)?;
        let output = self.file.output(input, true).context(ONE_COLUMN)?;
        self.use_pair(input, output);
        self.set_param("text", json!(placeholder(input)));
        // A stray space must not make a class of its own.
        self.set_param("label", json!(placeholder(output).replace(" }}", " | trim }}")));
        Ok(())
    }

    pub fn fit_math(&mut self) -> Result<()> {
        let input = self.file.input().context(ONE_COLUMN)?;
        let output = self.file.output(input, false).context(ONE_COLUMN)?;
        self.use_pair(input, output);
        self.set_param("question", json!(placeholder(input)));
        let name = &output.variable;
        let solution = match output.example.as_str() {
            Some(text) if text.contains("####") => {
                format!("{{{{ {name} | regex_replace('<<.*?>>', '') }}}}")
            }
            Some(text) if text.trim().contains(' ') => placeholder(output),
            _ => format!("#### {}", placeholder(output)),
        };
        self.set_param("solution", json!(solution));
        Ok(())
    }

    /// Points the pipeline at the file, and adds what its columns need: new names, and a filter for empty cells.
    pub fn read_from(&mut self, path: &str) -> Result<()> {
        self.set_param("data", json!(path));
        let renames = self.file.renames(&self.used);
        if !renames.is_empty() {
            let load = r#"with: {source: "${data}""#;
            self.text =
                self.text.replace(load, &format!("{load}, rename: {}", as_yaml(&json!(renames))));
        }
        let with_gaps = self.used.iter().filter(|column| column.filled_rows < self.file.rows);
        let with_gaps: Vec<&str> = with_gaps.map(|column| column.variable.as_str()).collect();
        if !with_gaps.is_empty() {
            let conditions: Vec<_> = with_gaps
                .iter()
                .map(|name| format!("{name} | default(none) not in [none, '']"))
                .collect();
            let filter = format!(
                "  rows:\n    op: data.filter\n    inputs: {{data: all_rows}}\n    with: {{where: {}}}\n  all_rows:\n",
                json!(conditions.join(" and "))
            );
            self.text = self.text.replacen("\n  rows:\n", &format!("\n{filter}"), 1);
            self.notes.push(format!(
                "the stage `rows` leaves out the rows in which {} is empty",
                quoted(with_gaps)
            ));
        }
        let usable_rows = self.used.iter().map(|column| column.filled_rows).min().unwrap_or(0);
        ensure!(usable_rows > 0, "no row has the columns that the pipeline needs");
        if usable_rows < 20 {
            let rows = counted(usable_rows, "row");
            self.notes.push(format!(
                "the file has only {rows}, which may be too few to hold some out for testing"
            ));
        }
        Ok(())
    }

    fn use_pair(&mut self, input: &'a ColumnSummary, output: &'a ColumnSummary) {
        self.used = vec![input, output];
        self.notes.push(format!(
            "the model reads `{}` and writes `{}`; to change that, edit the templates under `params`",
            input.variable, output.variable
        ));
    }

    fn learn_last_turn(&mut self, conversation: &'a ColumnSummary) -> Result<()> {
        self.used = vec![conversation];
        self.fit_generation(conversation);
        self.notes.push(format!(
            "the model learns the last turn of each conversation in `{}`",
            conversation.variable
        ));
        Ok(())
    }

    /// Lets the model write answers as long as those in `output`, and on several lines if they have several.
    fn fit_generation(&mut self, output: &ColumnSummary) {
        self.set_param("max_new_tokens", json!((output.max_chars / 2).clamp(64, 512)));
        if output.has_line_breaks {
            self.set_param("stop", json!([]));
        }
    }

    /// Replaces the value of an entry under `params`, and keeps the comment that follows it.
    fn set_param(&mut self, name: &str, value: Value) {
        let prefix = format!("  {name}: ");
        let Some(line) = self.text.lines().find(|line| line.starts_with(&prefix)) else { return };
        let comment = line.find("   # ").map_or("", |start| &line[start..]);
        self.text = self.text.replacen(line, &format!("{prefix}{}{comment}", as_yaml(&value)), 1);
    }
}

/// Returns the template that gives a column as text.
fn placeholder(column: &ColumnSummary) -> String {
    let name = &column.variable;
    match &column.example {
        _ if column.is_list_with("content") => format!("{{{{ {name}[-1].content }}}}"),
        Value::Array(_) | Value::Object(_) => format!("{{{{ {name} | tojson }}}}"),
        _ => format!("{{{{ {name} }}}}"),
    }
}

/// Spells a value as JSON, which YAML reads. `${` is escaped, so that it is not taken for a parameter.
fn as_yaml(value: &Value) -> String {
    value.to_string().replace("${", "$${")
}
