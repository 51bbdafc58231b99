//! `data.format` converts well-known data set formats to the columns that the other operators read.

use crate::ops::prelude::*;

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

    fn run(&self, job: &mut Job) -> Result<()> {
        let convert = |row: Row| cell::with_columns(&row, self.from.standard_columns(&row)?);
        job.write("data", job.table("data")?.map(convert)?)?;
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
        other => bail!("`from` is `{other}`, and must be human, gpt or system"),
    };
    Ok(message(role, &cell::text(turn, "value")?))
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
