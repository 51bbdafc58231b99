use crate::ops::prelude::*;

/// Adds tunegraph's columns to a data set that has a well-known shape.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Format {
    /// `alpaca` gives `prompt` and `completion`; `alpaca_chat` and `sharegpt` give `messages`; the rest give `question`, `answer` and `type`.
    from: Shape,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Shape {
    Alpaca,
    AlpacaChat,
    Sharegpt,
    Hotpotqa,
    Sciq,
    Sciqag,
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Those of `columns` that hold something, with a blank line between them.
fn paragraphs(row: &Row, columns: &[&str]) -> String {
    let texts = columns.iter().filter_map(|column| cell::optional(row, column)).map(cell::display);
    texts.filter(|text| !text.trim().is_empty()).collect::<Vec<_>>().join("\n\n")
}

fn system(row: &Row) -> Option<Value> {
    Some(paragraphs(row, &["system"]))
        .filter(|text| !text.is_empty())
        .map(|text| message("system", &text))
}

fn sharegpt_turn(turn: &Value) -> Result<Value> {
    let turn = turn.as_object().context("it must be a map with `from` and `value`")?;
    let role = match &*cell::text(turn, "from")?.to_lowercase() {
        "human" | "user" => "user",
        "gpt" | "chatgpt" | "assistant" | "model" | "bard" | "bing" => "assistant",
        "system" => "system",
        other => bail!("`from` is `{other}`, and must be human, gpt or system"),
    };
    Ok(message(role, &cell::text(turn, "value")?))
}

impl Shape {
    fn columns(self, row: &Row) -> Result<Value> {
        let question = |question: &str, answer: &str, kind: &str| -> Result<Value> {
            let kind = cell::optional(row, "type").cloned().unwrap_or(kind.into());
            Ok(json!({
                "question": cell::text(row, question)?,
                "answer": cell::text(row, answer)?,
                "type": kind,
            }))
        };
        let output = || cell::text(row, "instruction").and(cell::text(row, "output"));
        match self {
            Self::Alpaca => Ok(json!({
                "prompt": paragraphs(row, &["system", "instruction", "input"]) + "\n\n",
                "completion": output()?,
            })),
            Self::AlpacaChat => {
                let turns = [
                    message("user", &paragraphs(row, &["instruction", "input"])),
                    message("assistant", &output()?),
                ];
                Ok(json!({"messages": Vec::from_iter(system(row).into_iter().chain(turns))}))
            }
            Self::Sharegpt => {
                let turns = cell::list(row, "conversations")?.iter().zip(1..);
                let turns = turns.map(|(turn, number)| {
                    sharegpt_turn(turn).with_context(|| format!("turn {number}"))
                });
                Ok(json!({
                    "messages": system(row).map(Ok).into_iter().chain(turns).collect::<Result<Vec<_>>>()?,
                }))
            }
            Self::Hotpotqa => question("question", "answer", "bridge"),
            Self::Sciq => question(
                "question",
                if row.contains_key("answer") { "answer" } else { "correct_answer" },
                "factual",
            ),
            Self::Sciqag => question("Q", "A", "factual"),
        }
    }
}

impl Operator for Format {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.format", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let convert = |row: Row| cell::with(&row, self.from.columns(&row)?);
        job.write("data", job.table("data")?.map(convert)?).map(drop)
    }
}
