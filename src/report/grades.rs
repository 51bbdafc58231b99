//! The report's "Grades" section, with the metrics of the stages that grade or score rows.

use serde_json::json;

use super::format;
use super::results::{StageResults, with_operator};
use super::section::{ReportItem, ReportSection};
use crate::store::Metrics;
use crate::table::Row;

/// An operator whose stages share a table.
struct MetricTable {
    op: &'static str,
    caption: &'static str,
    /// Turns an arm's metrics into the columns of its row.
    columns: fn(&Metrics) -> Row,
}

const TABLES: [MetricTable; 4] = [
    MetricTable {
        op: "eval.grade",
        caption: "Mean scores, overall, for each part of the grader and by group, with 95% intervals.",
        columns: |metrics| overall_and_by_group(metrics, "score"),
    },
    MetricTable {
        op: "eval.classification",
        caption: "Classification accuracy with its 95% interval, the mean of the classes' F1, and the \
            invented labels, which are no row's answer.",
        columns: |metrics| named_columns(metrics, &["rows", "accuracy", "macro_f1", "invented"]),
    },
    MetricTable {
        op: "eval.choices",
        caption: "How often the likeliest choice is right, overall and by group, with 95% intervals. For \
            accuracy_norm, each choice's log-probability is divided by its length.",
        columns: |metrics| overall_and_by_group(metrics, "accuracy"),
    },
    MetricTable {
        op: "model.score",
        caption: "How well each model predicts the text. Lower is better. Perplexity is per token, so \
            it cannot be compared across tokenizers, as the other two can.",
        columns: |metrics| {
            named_columns(metrics, &["rows", "perplexity", "word_perplexity", "bits_per_byte"])
        },
    },
];

/// Returns a table for each operator, with a row for each arm of each of its stages.
pub fn grade_section(stages: &[StageResults]) -> ReportSection {
    let mut items = vec![];
    for MetricTable { op, caption, columns } in TABLES {
        let mut rows = vec![];
        for arm in with_operator(stages, op).flat_map(|results| &results.arms) {
            let mut row = Row::new();
            row.insert("stage".to_owned(), json!(arm.stage.name));
            row.extend(columns(&arm.record.metrics));
            // A stage that only predicts has no metric but its count of rows.
            if row.keys().any(|name| name != "stage" && name != "rows") {
                rows.push(row);
            }
        }
        if !rows.is_empty() {
            items.push(ReportItem::table("", caption, &rows));
        }
    }
    ReportSection { title: "Grades", items }
}

/// Returns the metrics of these names, with their intervals.
fn named_columns(metrics: &Metrics, names: &[&str]) -> Row {
    let mut all = format::metrics_row(metrics);
    let names =
        names.iter().flat_map(|name| ["", "_low", "_high"].map(|end| format!("{name}{end}")));
    names.filter_map(|name| all.remove_entry(&name)).collect()
}

/// Returns the overall metrics, and then each `GROUP/METRIC`. That becomes the column `GROUP`, unless
/// the name is taken.
fn overall_and_by_group(metrics: &Metrics, metric: &str) -> Row {
    let all = format::metrics_row(metrics);
    let mut row = all.clone();
    row.retain(|name, _| !name.contains('/'));
    for (name, value) in all {
        if let Some((group, suffix)) = name.rsplit_once(&format!("/{metric}"))
            && ["", "_low", "_high"].contains(&suffix)
        {
            let is_taken = group == "stage" || metrics.contains_key(group);
            row.insert(if is_taken { name } else { format!("{group}{suffix}") }, value);
        }
    }
    row
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the headings and cells that the table of `op` shows for these metrics.
    fn shown(op: &str, metrics: serde_json::Value) -> Vec<String> {
        let table = TABLES.iter().find(|table| table.op == op).unwrap();
        let row = (table.columns)(&serde_json::from_value(metrics).unwrap());
        let columns = format::columns(&[row]);
        columns.iter().map(|column| format!("{} {}", column.name, column.cells[0])).collect()
    }

    #[test]
    fn grades_show_parts_counts_and_groups() {
        let metrics = json!({
            "rows": 9, "score": 0.5, "format": 1, "format_low": 0.7, "format_high": 1,
            "easy/score": 0.75, "easy/format": 1, "format/score": 0.25, "not_extracted": 2,
        });
        let overall = ["rows 9", "score 0.500", "format 1.000 [0.700, 1.000]", "not_extracted 2"];
        let groups = ["easy 0.750", "format/score 0.250"];
        assert_eq!(shown("eval.grade", metrics), [&overall[..], &groups].concat());
    }

    #[test]
    fn other_stages_show_their_headline_metrics() {
        let metrics = json!({
            "accuracy": 0.5, "accuracy_low": 0.25, "accuracy_high": 0.75,
            "macro_f1": 0.4, "invented": 3, "cat/f1": 0.1, "perplexity": 21.5, "bits_per_byte": 0.9,
        });
        let accuracy = "accuracy 0.500 [0.250, 0.750]";
        let choices = json!({
            "accuracy": 0.5, "accuracy_norm": 0.6, "law/accuracy": 0.3, "law/accuracy_norm": 0.4,
        });
        assert_eq!(
            shown("eval.choices", choices),
            ["accuracy 0.500", "accuracy_norm 0.600", "law 0.300"]
        );
        assert_eq!(
            shown("eval.classification", metrics.clone()),
            [accuracy, "macro_f1 0.400", "invented 3"]
        );
        assert_eq!(shown("model.score", metrics), ["perplexity 21.5", "bits_per_byte 0.900"]);
    }
}
