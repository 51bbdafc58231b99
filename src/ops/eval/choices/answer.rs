//! Finds the choices that a row's `answer` names, by their text or by their index.
//!
//! An answer that is no whole number is a choice's text. A whole number could be either, and one row
//! cannot tell which. So a table's numbers are all read in one way: the one that fits every row.

use crate::ops::prelude::*;
use crate::table::Table;
use crate::text::{shorten, suggest};

/// How an answer names a choice.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AnswerKind {
    Text,
    Index,
}

/// Reads a table's answers.
pub enum AnswerReader {
    /// The user has said what every answer is.
    Given(AnswerKind),
    /// This is what the answers that are whole numbers were found to be.
    Inferred(AnswerKind),
}

impl AnswerReader {
    /// Finds how the whole numbers among the answers in `data` are meant.
    pub fn infer(data: &Table, choices_of: impl Fn(&Row) -> Result<Vec<String>>) -> Result<Self> {
        // Each of these describes the first row of its kind.
        let mut not_text = None;
        let mut not_index = None;
        let mut ambiguous = None;
        let mut index = 0;
        data.collect(|row| {
            let choices = choices_of(&row)?;
            for answer in answers(&row).iter().filter(|answer| whole_number(answer).is_some()) {
                let place = || format!("{answer} in {}", data.describe_row(index));
                match (find_text(answer, &choices), find_index(answer, &choices)) {
                    (Err(_), Err(error)) => return Err(error),
                    (Err(_), Ok(_)) => _ = not_text.get_or_insert_with(place),
                    (Ok(_), Err(_)) => _ = not_index.get_or_insert_with(place),
                    (Ok(by_text), Ok(by_index)) if by_text == by_index => {}
                    (Ok(_), Ok(by_index)) => {
                        let other = shorten(&choices[by_index], 60);
                        ambiguous.get_or_insert_with(|| {
                            format!("{} is one choice's text, and the index of {other:?}", place())
                        });
                    }
                }
            }
            index += 1;
            Ok(())
        })?;
        match (not_text, not_index, ambiguous) {
            (Some(index), Some(text), _) => bail!(
                "the answer {index} can only be a choice's index, and {text} only its text; \
                 give them all in one way, with indices from 0"
            ),
            (None, None, Some(ambiguous)) => {
                bail!("the answer {ambiguous}; set `answer_is` to `text` or `index`")
            }
            (Some(_), None, _) => Ok(Self::Inferred(AnswerKind::Index)),
            (None, ..) => Ok(Self::Inferred(AnswerKind::Text)),
        }
    }

    /// Returns the indices of the right choices. There are none if the row has no answer.
    pub fn right_choices(&self, row: &Row, choices: &[String]) -> Result<Vec<usize>> {
        let find = |answer: &Value| match self {
            Self::Given(AnswerKind::Index) => find_index(answer, choices),
            Self::Inferred(AnswerKind::Index) if whole_number(answer).is_some() => {
                find_index(answer, choices)
            }
            _ => find_text(answer, choices),
        };
        answers(row).iter().map(find).collect()
    }
}

/// Returns the row's answer, or each of them if it is a list.
fn answers(row: &Row) -> &[Value] {
    match cell::optional(row, "answer") {
        None => &[],
        Some(Value::Array(answers)) => answers,
        Some(answer) => std::slice::from_ref(answer),
    }
}

/// Reads a whole number, text that spells one, or a boolean.
fn whole_number(answer: &Value) -> Option<i64> {
    cell::as_integers(&json!([answer]))?.pop()
}

/// Returns the first choice with this text, or else the first that differs only in surrounding space.
fn find_text(answer: &Value, choices: &[String]) -> Result<usize> {
    let text = cell::display(answer);
    let exact = choices.iter().position(|choice| *choice == text);
    exact.or_else(|| choices.iter().position(|choice| choice.trim() == text.trim())).with_context(
        || {
            let text = shorten(&text, 60);
            let hint = suggest(&text, choices.iter().map(|choice| shorten(choice, 60)));
            format!("the answer {text:?} is not one of the choices; {hint}")
        },
    )
}

fn find_index(answer: &Value, choices: &[String]) -> Result<usize> {
    let index = whole_number(answer).and_then(|number| usize::try_from(number).ok());
    index.filter(|&index| index < choices.len()).with_context(|| {
        format!(
            "the answer {} is not a choice's index, which runs from 0 to {}; `data.map` can change it",
            shorten(&answer.to_string(), 60),
            choices.len() - 1
        )
    })
}
