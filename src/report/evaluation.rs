//! The report's sections for the operators that compare results and choose among them.

use anyhow::Result;
use indexmap::IndexSet;
use serde_json::{Value, json};

use super::chart::{Chart, DataPoint, SeriesStyle, group_into_series};
use super::results::{ArmTable, StageResults, estimate_in, number_in, with_operator};
use super::scale::AxisScale;
use super::section::{ReportItem, ReportSection};
use crate::statistics::Estimate;
use crate::table::{Row, Table, cell, to_row};

/// Where each arm of a stage gets its own figure, only this many are drawn.
const MAX_FIGURES_PER_STAGE: usize = 12;

/// Returns a table for each `eval.compare` stage, after a chart if it has more than two rows.
pub fn comparison_section(stages: &[StageResults]) -> Result<ReportSection> {
    let mut items = vec![];
    for results in with_operator(stages, "eval.compare") {
        let rows = results.rows("data")?;
        if rows.len() > 2 {
            let caption = if rows.iter().any(|row| row.contains_key("spread")) {
                "Means with 95% intervals, which account for variation between problems and \
                 between runs."
            } else {
                "Means with 95% intervals."
            };
            let measure = results.arms[0].stage.parameters["column"].as_str().unwrap_or("score");
            let chart = comparison_chart(&rows, &format!("mean {measure}"));
            items.push(ReportItem::figure(results.name, caption, chart));
        }
        let caption = "Means and differences from the baseline, with 95% intervals. The differences \
            are paired by problem.";
        items.push(ReportItem::table(results.name, caption, &rows));
    }
    Ok(ReportSection { title: "Comparisons", items })
}

/// Plots the means against a swept parameter if there is one, and otherwise one below another.
fn comparison_chart(rows: &[Row], mean_label: &str) -> Chart {
    // The columns before `n` say which result a row is about.
    let mut label_columns: IndexSet<&String> =
        rows.iter().flat_map(|row| row.keys().take_while(|column| *column != "n")).collect();
    let Some(swept) = label_columns.iter().copied().find(|column| is_swept(rows, column)) else {
        let means: Vec<(String, Estimate)> = rows
            .iter()
            .map(|row| (row_label(row, &label_columns), estimate_in(row, "mean")))
            .collect();
        return Chart::forest_plot(mean_label, &means);
    };
    label_columns.shift_remove(swept);
    let points = rows.iter().map(|row| {
        let point = DataPoint { x: number_in(row, swept), y: estimate_in(row, "mean") };
        (row_label(row, &label_columns), point)
    });
    let series = group_into_series(SeriesStyle::Joined, points);
    Chart::xy_plot(swept, mean_label, AxisScale::with_ticks_at_values, &series)
}

/// Returns whether the column holds only numbers, and more than two distinct ones.
fn is_swept(rows: &[Row], column: &str) -> bool {
    let values: IndexSet<&Value> =
        rows.iter().map(|row| row.get(column).unwrap_or(&Value::Null)).collect();
    values.len() > 2 && values.iter().all(|value| value.is_number())
}

/// Joins a row's values in `columns`. A bare number would say nothing, so it gets its column's name.
fn row_label(row: &Row, columns: &IndexSet<&String>) -> String {
    let mut parts = vec![];
    for column in columns {
        match cell::optional(row, column) {
            Some(Value::String(text)) => parts.push(text.clone()),
            Some(value) => parts.push(format!("{column}={value}")),
            None => {}
        }
    }
    parts.join(" / ")
}

/// Returns the ranking of each `select.best` stage.
pub fn selection_section(stages: &[StageResults]) -> Result<ReportSection> {
    let mut items = vec![];
    for results in with_operator(stages, "select.best") {
        let metric = cell::display(&results.arms[0].stage.parameters["metric"]);
        let caption = format!("The candidates, ranked by {metric}. The first one is selected.");
        items.push(ReportItem::table(results.name, caption, &results.rows("ranking")?));
    }
    Ok(ReportSection { title: "Selection", items })
}

/// Returns a chart for each arm of an `eval.threshold_sweep`, and a table of the chosen thresholds.
pub fn threshold_section(stages: &[StageResults]) -> Result<ReportSection> {
    let mut items = vec![];
    let mut choices = vec![];
    for results in with_operator(stages, "eval.threshold_sweep") {
        for ArmTable { stage, table, .. } in
            results.tables("data")?.iter().take(MAX_FIGURES_PER_STAGE)
        {
            items.push(threshold_figure(&stage.name, table)?);
        }
        for ArmTable { stage, table, .. } in results.tables("choice")? {
            let label = to_row(json!({"stage": stage.name}))?;
            choices.extend(table.collect(|row| cell::with_columns(&label, row.into()))?);
        }
    }
    if !choices.is_empty() {
        let caption = "Each threshold was chosen on the validation questions, and is measured here \
            on the remaining ones. The gain is relative to searching equally often, but at random.";
        items.push(ReportItem::table("", caption, &choices));
    }
    Ok(ReportSection { title: "Accuracy against searches", items })
}

fn threshold_figure(stage: &str, sweep: &Table) -> Result<ReportItem> {
    let points = sweep.collect(|row| {
        let gate = cell::text(&row, "gate")?.into_owned();
        Ok((
            gate,
            DataPoint { x: number_in(&row, "search_rate"), y: estimate_in(&row, "accuracy") },
        ))
    })?;
    let mut series = group_into_series(SeriesStyle::Band, points);
    // The gate under test comes first, and the random gate and the oracle follow it.
    for baseline in series.iter_mut().skip(1) {
        baseline.style = SeriesStyle::Dashed;
    }
    let chart =
        Chart::xy_plot("share of questions searched", "accuracy", AxisScale::linear, &series);
    let caption = "The gate's accuracy at each threshold, with its 95% interval. The dashed lines \
        show searching at random, and an oracle that knows when a search helps.";
    Ok(ReportItem::figure(stage, caption, chart))
}
