//! `data.format` converts well-known data set formats to the columns that the other operators read.

use crate::engine::InputCheck;
use crate::model::text::messages::REASONING_FIELDS;
use crate::model::text::tool_calls::{self, ToolCall};
use crate::ops::prelude::*;

/// Finds ShareGPT turns with weights, tool calls or thinking, and Alpaca's `history`, which
/// version 1 dropped.
const RICH_TURNS: InputCheck = InputCheck {
    name: "rich turns",
    files: &[crate::engine::ROWS_FILE],
    is_affected: |files| {
        corrections::has_row(files, |row| {
            let turns = cell::list(row, "conversations").unwrap_or_default();
            cell::is_given(row, "history")
                || turns
                    .iter()
                    .filter_map(Value::as_object)
                    .any(|turn| kept_fields(turn).next().is_some())
        })
    },
};

/// Adds tunegraph's standard columns to a data set in a well-known format.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DataFormat {
    /// The input's format. `alpaca` adds `prompt` and `completion`. `alpaca_chat` and `sharegpt` add
    /// `messages`. The others add `question`, `answer` and `type`.
    from: DatasetFormat,
}

/// The column layout of a well-known data set.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum DatasetFormat {
    Alpaca,
    AlpacaChat,
    Sharegpt,
    Hotpotqa,
    Sciq,
    Sciqag,
}

impl Operator for DataFormat {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.format", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        matches!(self.from, DatasetFormat::Sharegpt | DatasetFormat::AlpacaChat)
            .then_some(Correction { version: 2, checks: &[RICH_TURNS] })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let mut notes = RowNotes::default();
        let convert = |row: Row| {
            let drops_history =
                matches!(self.from, DatasetFormat::Alpaca) && cell::is_given(&row, "history");
            notes.add_if(
                drops_history,
                "`history` is left out of the prompt; `from: alpaca_chat` keeps it",
            );
            cell::with_columns(&row, self.from.standard_columns(&row)?)
        };
        job.write("data", job.table("data")?.map(convert)?)?;
        job.note_rows(notes);
        Ok(())
    }
}

impl DatasetFormat {
    /// Returns the columns to add to a row of this format.
    fn standard_columns(self, row: &Row) -> Result<Value> {
        match self {
            Self::Alpaca => alpaca_columns(row),
            Self::AlpacaChat => alpaca_chat_columns(row),
            Self::Sharegpt => sharegpt_columns(row),
            Self::Hotpotqa => qa_columns(row, "question", "answer", "bridge"),
            Self::Sciq => {
                let answer = if row.contains_key("answer") { "answer" } else { "correct_answer" };
                qa_columns(row, "question", answer, "factual")
            }
            Self::Sciqag => qa_columns(row, "Q", "A", "factual"),
        }
    }
}

fn alpaca_columns(row: &Row) -> Result<Value> {
    // Of the columns that make up the prompt, only this one is required.
    cell::text(row, "instruction")?;
    Ok(json!({
        "prompt": join_paragraphs(row, &["system", "instruction", "input"]) + "\n\n",
        "completion": cell::text(row, "output")?,
    }))
}

fn alpaca_chat_columns(row: &Row) -> Result<Value> {
    // Of the columns that make up the prompt, only this one is required.
    cell::text(row, "instruction")?;
    let mut messages: Vec<Value> = system_message(row).into_iter().collect();
    if cell::is_given(row, "history") {
        let history = Vec::<[String; 2]>::deserialize(&row["history"]).ok();
        for [question, reply] in
            history.context("`history` must be a list of pairs, each a question and its reply")?
        {
            messages.extend([message("user", &question), message("assistant", &reply)]);
        }
    }
    messages.push(message("user", &join_paragraphs(row, &["instruction", "input"])));
    messages.push(message("assistant", &cell::text(row, "output")?));
    Ok(json!({"messages": messages}))
}

fn sharegpt_columns(row: &Row) -> Result<Value> {
    let mut messages: Vec<Value> = system_message(row).into_iter().collect();
    for (turn, number) in cell::list(row, "conversations")?.iter().zip(1..) {
        messages.push(sharegpt_message(turn).with_context(|| format!("turn {number}"))?);
    }
    Ok(json!({"messages": messages}))
}

fn sharegpt_message(turn: &Value) -> Result<Value> {
    let turn = turn.as_object().context("it must be a map with `from` and `value`")?;
    let role = match &*cell::text(turn, "from")?.to_lowercase() {
        "human" | "user" => "user",
        "gpt" | "chatgpt" | "assistant" | "model" | "bard" | "bing" => "assistant",
        "system" => "system",
        "observation" | "tool" => "tool",
        "function_call" => {
            let calls = tool_calls::from_text(&cell::display(cell::required(turn, "value")?), &[]);
            let calls = calls
                .filter(|calls| !calls.is_empty())
                .context("`value` must be a call, as JSON with `name` and `arguments`")?;
            let calls: Vec<Value> = calls.iter().map(ToolCall::to_json).collect();
            return Ok(with_kept_fields(
                json!({"role": "assistant", "content": "", "tool_calls": calls}),
                turn,
            ));
        }
        other => bail!(
            "`from` is `{other}`, and must be human, gpt, system, function_call or observation"
        ),
    };
    Ok(with_kept_fields(message(role, &cell::text(turn, "value")?), turn))
}

/// Returns the fields of a ShareGPT turn that mean the same in a message.
fn kept_fields(turn: &Row) -> impl Iterator<Item = (&'static str, &Value)> {
    let names = ["weight", "tool_calls"].into_iter().chain(REASONING_FIELDS);
    names.filter_map(|name| Some((name, cell::optional(turn, name)?)))
}

fn with_kept_fields(mut message: Value, turn: &Row) -> Value {
    for (name, value) in kept_fields(turn) {
        message[name] = value.clone();
    }
    message
}

fn qa_columns(
    row: &Row,
    question_column: &str,
    answer_column: &str,
    default_type: &str,
) -> Result<Value> {
    Ok(json!({
        "question": cell::text(row, question_column)?,
        "answer": cell::text(row, answer_column)?,
        "type": cell::optional(row, "type").cloned().unwrap_or(default_type.into()),
    }))
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Returns the row's `system` column as a message, unless it is missing or blank.
fn system_message(row: &Row) -> Option<Value> {
    let text = join_paragraphs(row, &["system"]);
    (!text.is_empty()).then(|| message("system", &text))
}

/// Joins the text of `columns` with blank lines, and skips any that is missing or blank.
fn join_paragraphs(row: &Row, columns: &[&str]) -> String {
    let texts = columns.iter().filter_map(|column| cell::optional(row, column)).map(cell::display);
    texts.filter(|text| !text.trim().is_empty()).collect::<Vec<_>>().join("\n\n")
}
