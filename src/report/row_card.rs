//! Shows one row of a table as a card, with the cells that say what a model was asked, wrote and scored.

use indexmap::IndexSet;
use serde::Serialize;
use serde_json::Value;

use super::format;
use super::results::ArmTable;
use crate::table::{Row, cell};
use crate::text::shorten;

const MAX_TEXT_CHARS: usize = 4000;
const MAX_SHORT_CHARS: usize = 80;
/// The first of these columns that a row has is shown as its prompt.
const PROMPT_COLUMNS: [&str; 4] = ["question", "prompt", "messages", "text"];
/// These columns are shown together on one line, before the parts of the score.
const SHORT_COLUMNS: [&str; 8] =
    ["step", "strategy", "type", "correct", "score", "reward", "confidence", "tokens"];

/// The cards that are shown for one arm of a stage.
#[derive(Serialize)]
pub struct CardGroup {
    pub stage: String,
    /// How the rows were picked.
    pub summary: String,
    /// Whether the stage is an evaluation. A section starts with the last such stage unfolded.
    pub is_graded: bool,
    pub cards: Vec<RowCard>,
}

/// The cells of one row that are worth showing.
#[derive(Serialize)]
pub struct RowCard {
    text_fields: Vec<CardField>,
    short_fields: Vec<CardField>,
}

/// One cell, under its column's name.
#[derive(Serialize)]
struct CardField {
    name: String,
    text: String,
}

/// The columns that the cards of one table show below the prompt.
pub struct CardLayout {
    text_columns: IndexSet<String>,
    short_columns: IndexSet<String>,
}

impl CardLayout {
    pub fn new(op: &str, arm: &ArmTable) -> Self {
        let answer_columns = arm.grader_settings("answer_column");
        let text_columns = text_columns(op, &arm.stage.parameters, &answer_columns);
        let mut short_columns: IndexSet<String> = SHORT_COLUMNS.map(str::to_owned).into();
        if op == "eval.grade" || op.starts_with("train.") {
            // A part that a program names is not among the parameters, but it has a metric.
            short_columns.extend(arm.metrics.keys().filter(|name| *name != "rows").cloned());
        } else {
            short_columns.extend(arm.grader_settings("name"));
        }
        Self { text_columns, short_columns }
    }

    pub fn card(&self, row: &Row) -> RowCard {
        let texts = self.text_columns.iter().map(String::as_str);
        let texts = self.prompt_column(row).into_iter().chain(texts);
        let shorts = self.short_columns.iter();
        RowCard {
            text_fields: texts.filter_map(|column| text_field(row, column)).collect(),
            short_fields: shorts.filter_map(|column| short_field(row, column)).collect(),
        }
    }

    /// Returns the column that holds the prompt. Without a usual one, it is the first other text.
    fn prompt_column<'a>(&self, row: &'a Row) -> Option<&'a str> {
        let is_unshown = |column: &&str| {
            !self.text_columns.contains(*column) && !self.short_columns.contains(*column)
        };
        let usual = PROMPT_COLUMNS.into_iter().filter(|column| text_field(row, column).is_some());
        let others = row.iter().filter(|(_, value)| value.is_string());
        usual.chain(others.map(|(column, _)| column.as_str())).find(is_unshown)
    }
}

impl RowCard {
    /// Adds the row's place in its table. `index` counts from 0.
    pub fn numbered(mut self, index: usize) -> Self {
        let field = CardField { name: "row".to_owned(), text: (index + 1).to_string() };
        self.short_fields.insert(0, field);
        self
    }
}

/// Returns the columns that hold what the model gave and what it should have given.
fn text_columns(op: &str, parameters: &Value, answer_columns: &[String]) -> IndexSet<String> {
    let columns = match op {
        "eval.choices" => vec!["choices", "prediction", "answer"],
        "eval.classification" => {
            let answer = parameters["answer"].as_str().unwrap_or("answer");
            match parameters["prediction"].as_str() {
                Some(prediction) => vec![prediction, answer],
                None => vec!["completion", "prediction", answer],
            }
        }
        _ => {
            let mut columns = vec!["completion", "extracted", "answer"];
            columns.extend(answer_columns.iter().map(String::as_str));
            columns.extend(["trace", "comment", "score_error"]);
            columns
        }
    };
    columns.into_iter().map(str::to_owned).collect()
}

/// Returns a cell as a block of text, unless it is missing or empty. An empty completion, prediction
/// or extraction is kept, because it shows that there was nothing to grade.
fn text_field(row: &Row, column: &str) -> Option<CardField> {
    let text = shorten_middle(cell::display(row.get(column)?).trim(), MAX_TEXT_CHARS);
    let is_shown = !text.is_empty() || ["completion", "prediction", "extracted"].contains(&column);
    is_shown.then(|| CardField { name: column.to_owned(), text })
}

fn short_field(row: &Row, column: &str) -> Option<CardField> {
    let value = cell::optional(row, column)?;
    let text = match value.as_f64() {
        Some(number) => format::number(number),
        None => shorten(cell::display(value).trim(), MAX_SHORT_CHARS),
    };
    (!text.is_empty()).then(|| CardField { name: column.to_owned(), text })
}

/// Cuts the middle out of a long text. The end is kept, since a few-shot prompt's question and a
/// completion's answer are there.
fn shorten_middle(text: &str, max_chars: usize) -> String {
    let length = text.chars().count();
    if length <= max_chars {
        return text.to_owned();
    }
    let kept = max_chars / 2;
    let start: String = text.chars().take(kept).collect();
    let end: String = text.chars().skip(length - kept).collect();
    format!("{start}\n… {} characters left out …\n{end}", length - 2 * kept)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::table::to_row;

    fn fields(op: &str, parameters: Value, row: Value) -> Vec<String> {
        let text_columns = text_columns(op, &parameters, &["gold".to_owned()]);
        let layout = CardLayout { text_columns, short_columns: ["score".to_owned()].into() };
        let card = layout.card(&to_row(row).unwrap());
        let fields = card.text_fields.iter().chain(&card.short_fields);
        fields.map(|field| format!("{}={}", field.name, field.text)).collect()
    }

    #[test]
    fn a_card_shows_the_columns_that_its_stage_graded() {
        let row = json!({"label": "a", "review": "Good.", "guess": "b", "answer": "x", "score": 0});
        let named = json!({"prediction": "guess", "answer": "label"});
        assert_eq!(
            fields("eval.classification", named, row),
            ["review=Good.", "guess=b", "label=a", "score=0"]
        );
        let row = json!({"prompt": "Q", "choices": ["x", "y"], "answer": 1, "prediction": "x"});
        assert_eq!(
            fields("eval.choices", json!({}), row),
            ["prompt=Q", r#"choices=["x","y"]"#, "prediction=x", "answer=1"]
        );
        let row = json!({"question": "Q", "completion": "c", "extracted": null, "gold": 1234.5});
        assert_eq!(
            fields("eval.grade", json!({}), row),
            ["question=Q", "completion=c", "extracted=", "gold=1234.5"]
        );
    }

    #[test]
    fn a_long_text_keeps_both_ends() {
        assert_eq!(shorten_middle("éabcdefgñ", 4), "éa\n… 5 characters left out …\ngñ");
        assert_eq!(shorten_middle("éabñ", 4), "éabñ");
    }
}
