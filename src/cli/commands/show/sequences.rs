//! Lays out the rows of `data.tokenize` as their text, with the trained parts marked.

use console::style;
use serde::Deserialize;

use crate::cli::terminal::printable;
use crate::table::{Row, cell};
use crate::text::counted;

const MARK_OPEN: &str = "⟦";
const MARK_CLOSE: &str = "⟧";
/// The other columns, such as `row` and the axes of a matrix, go in a sequence's heading.
const SEQUENCE_COLUMNS: [&str; 5] = ["text", "input_ids", "trained", "trained_spans", "loss_mask"];

#[derive(Deserialize)]
struct TokenizedRow {
    text: String,
    trained_spans: Vec<(usize, usize)>,
    loss_mask: Vec<u8>,
}

/// Returns the marked text of `rows`, or `None` if they are not tokenized sequences.
pub fn marked_sequences(rows: &[Row]) -> Option<String> {
    let blocks: Vec<String> = rows.iter().map(marked_sequence).collect::<Option<_>>()?;
    Some(format!("{}\nThe loss covers the text in {MARK_OPEN} {MARK_CLOSE}.", blocks.join("\n")))
}

fn marked_sequence(row: &Row) -> Option<String> {
    let TokenizedRow { text, trained_spans, loss_mask } = TokenizedRow::deserialize(row).ok()?;
    let labels = row.iter().filter(|(name, _)| !SEQUENCE_COLUMNS.contains(&name.as_str()));
    let labels: Vec<String> =
        labels.map(|(name, value)| format!("{name} {}", cell::display(value))).collect();
    let heading = format!(
        "── {}: {}, {} trained",
        printable(&labels.join(", ")),
        counted(loss_mask.len(), "token"),
        loss_mask.iter().filter(|&&is_trained| is_trained == 1).count()
    );

    let characters: Vec<char> = text.chars().collect();
    let part = |start, end| Some(printable(&String::from_iter(characters.get(start..end)?)));
    let mut marked = String::new();
    let mut position = 0;
    for (start, end) in trained_spans {
        let trained = format!("{MARK_OPEN}{}{MARK_CLOSE}", part(start, end)?);
        marked += &format!("{}{}", part(position, start)?, style(trained).green());
        position = end;
    }
    marked += &part(position, characters.len())?;
    Some(format!("{}\n{}\n", style(heading).bold(), marked.trim_end_matches('\n')))
}
