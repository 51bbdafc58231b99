//! The report's sections for the operators that evaluate, compare and select.

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::chart::{Chart, DataPoint, DataSeries, SeriesStyle, without_interval};
use super::format;
use super::results::{ArmResult, ArmTable, StageResults};
use super::scale::AxisScale;
use super::section::{ReportItem, ReportSection};
use crate::statistics::{Estimate, estimate_mean, mean};
use crate::table::{Row, Table, cell, to_row};

/// Where each arm of a stage gets its own figure, only this many are drawn.
const MAX_FIGURES_PER_STAGE: usize = 12;
/// With more arms than this, the chart of strategies is too crowded to show intervals.
const MAX_ARMS_WITH_INTERVALS: usize = 3;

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

/// Returns the charts of each `eval.strategies` stage, and one table that covers all of them.
pub fn strategy_section(stages: &[StageResults]) -> Result<ReportSection> {
    let mut items = vec![];
    let mut rows = vec![];
    for results in with_operator(stages, "eval.strategies") {
        let arms = results.tables("data")?;
        let mut points = vec![];
        for ArmTable { stage, table } in &arms {
            for (strategy, scores) in scores_by_strategy(table)? {
                let accuracy = estimate_mean(&scores.correct);
                let tokens = mean(scores.tokens);
                let count = scores.correct.len();
                let mut row =
                    to_row(json!({"stage": stage.name, "strategy": strategy, "n": count}))?;
                row.extend(
                    accuracy.named_values("accuracy").map(|(name, value)| (name, value.into())),
                );
                row.insert("tokens".to_owned(), json!(tokens));
                rows.push(row);

                let is_crowded = arms.len() > MAX_ARMS_WITH_INTERVALS;
                let y = if is_crowded { without_interval(accuracy.mean) } else { accuracy };
                points.push((strategy, DataPoint { x: tokens, y }));
            }
        }
        let series = group_into_series(SeriesStyle::Dots, points);
        if series.len() > 1 {
            let caption = match arms.len() {
                1 => "Accuracy against cost for each strategy, with 95% intervals.",
                _ => "Accuracy against cost for each strategy, with a dot for each arm.",
            };
            let chart =
                Chart::xy_plot("tokens per problem", "accuracy", AxisScale::linear, &series);
            items.push(ReportItem::figure(results.name, caption, chart));
        }
        if let [only_arm] = &results.tables("budgets")?[..] {
            items.extend(token_budget_figure(results.name, &only_arm.table)?);
        }
    }
    if !rows.is_empty() {
        let caption =
            "Each strategy's accuracy, with its 95% interval, and its tokens per problem.";
        items.push(ReportItem::table("", caption, &rows));
    }
    Ok(ReportSection { title: "Strategies", items })
}

/// One strategy's results, with an entry in each list for each problem.
#[derive(Default)]
struct StrategyScores {
    correct: Vec<f64>,
    tokens: Vec<f64>,
}

fn scores_by_strategy(table: &Table) -> Result<IndexMap<String, StrategyScores>> {
    let mut by_strategy: IndexMap<String, StrategyScores> = IndexMap::new();
    table.collect(|row| {
        let scores = by_strategy.entry(cell::text(&row, "strategy")?.into_owned()).or_default();
        scores.correct.push(cell::number(&row, "correct")?);
        scores.tokens.push(cell::number(&row, "tokens")?);
        Ok(())
    })?;
    Ok(by_strategy)
}

/// Plots accuracy against the token budget. It returns `None` if there is only one strategy, or if
/// the budget makes no difference to any.
fn token_budget_figure(stage: &str, budgets: &Table) -> Result<Option<ReportItem>> {
    let points = budgets.collect(|row| {
        let strategy = cell::text(&row, "strategy")?.into_owned();
        let accuracy = without_interval(number_in(&row, "accuracy"));
        Ok((strategy, DataPoint { x: number_in(&row, "budget"), y: accuracy }))
    })?;
    let series = group_into_series(SeriesStyle::Joined, points);
    let is_flat = |series: &DataSeries| {
        series.points.iter().all(|point| point.y.mean == series.points[0].y.mean)
    };
    if series.len() < 2 || series.iter().all(is_flat) {
        return Ok(None);
    }
    let x_label = "tokens allowed per problem";
    let chart = Chart::xy_plot(x_label, "accuracy", AxisScale::with_ticks_at_values, &series);
    let caption =
        "Each strategy's accuracy when it is cut off after generating the same number of tokens.";
    Ok(Some(ReportItem::figure(stage, caption, chart)))
}

/// Returns a chart for each arm of an `eval.threshold_sweep`, and a table of the chosen thresholds.
pub fn threshold_section(stages: &[StageResults]) -> Result<ReportSection> {
    let mut items = vec![];
    let mut choices = vec![];
    for results in with_operator(stages, "eval.threshold_sweep") {
        for ArmTable { stage, table } in results.tables("data")?.iter().take(MAX_FIGURES_PER_STAGE)
        {
            items.push(threshold_figure(&stage.name, table)?);
        }
        for ArmTable { stage, table } in results.tables("choice")? {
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

/// Returns one table, with a row for each arm of each `eval.grade` stage.
pub fn grade_section(stages: &[StageResults]) -> ReportSection {
    let arms = with_operator(stages, "eval.grade").flat_map(|results| &results.arms);
    let rows: Vec<Row> = arms.map(grade_row).collect();
    let mut items = vec![];
    if !rows.is_empty() {
        let caption = "Mean scores, overall and by group, with 95% intervals.";
        items.push(ReportItem::table("", caption, &rows));
    }
    ReportSection { title: "Grades", items }
}

/// Returns an arm's row count and scores. The metric `GROUP/score` becomes the column `GROUP`.
fn grade_row(arm: &ArmResult) -> Row {
    let mut row = Row::new();
    row.insert("stage".to_owned(), json!(arm.stage.name));
    for (name, value) in format::metrics_row(&arm.record.metrics) {
        if name.contains("score") || name == "rows" {
            row.insert(name.replace("/score", ""), value);
        }
    }
    row
}

fn with_operator<'a>(
    stages: &'a [StageResults<'a>],
    op: &'a str,
) -> impl Iterator<Item = &'a StageResults<'a>> {
    stages.iter().filter(move |results| results.op == op)
}

/// Returns the number in a column, or NaN if there is none.
fn number_in(row: &Row, column: &str) -> f64 {
    row.get(column).and_then(Value::as_f64).unwrap_or(f64::NAN)
}

/// Returns the number in a column, with the interval in `COLUMN_low` and `COLUMN_high` if any.
fn estimate_in(row: &Row, column: &str) -> Estimate {
    Estimate {
        mean: number_in(row, column),
        low: number_in(row, &format!("{column}_low")),
        high: number_in(row, &format!("{column}_high")),
    }
}

/// Groups points by the series name that comes with each, and sorts each series by `x`.
fn group_into_series(
    style: SeriesStyle,
    named_points: impl IntoIterator<Item = (String, DataPoint)>,
) -> Vec<DataSeries> {
    let mut groups: IndexMap<String, Vec<DataPoint>> = IndexMap::new();
    for (name, point) in named_points {
        groups.entry(name).or_default().push(point);
    }
    let mut series = vec![];
    for (name, mut points) in groups {
        points.sort_by(|a, b| a.x.total_cmp(&b.x));
        series.push(DataSeries { name, style, points });
    }
    series
}
