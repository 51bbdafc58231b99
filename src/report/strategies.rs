//! The report's "Strategies" section, which sets each test-time strategy's results against its cost.

use anyhow::Result;
use indexmap::IndexMap;
use serde_json::json;

use super::chart::{
    Chart, DataPoint, DataSeries, SeriesStyle, group_into_series, without_interval,
};
use super::format;
use super::results::{StageResults, number_in, with_operator};
use super::scale::AxisScale;
use super::section::{ReportItem, ReportSection};
use crate::statistics::{estimate_mean, mean};
use crate::store::Metrics;
use crate::table::{Row, Table, cell, to_row};

/// With more arms than this, the chart of strategies is too crowded to show intervals.
const MAX_ARMS_WITH_INTERVALS: usize = 3;

/// What the strategies of a stage are judged by.
#[derive(Clone, Copy, PartialEq, Debug)]
enum Measure {
    Accuracy,
    /// The grader does not tell right from wrong.
    MeanScore,
}

/// One strategy's results. A problem with a null in a column is left out of that list.
#[derive(Default)]
struct StrategyScores {
    correct: Vec<f64>,
    scores: Vec<f64>,
    tokens: Vec<f64>,
}

/// Returns the charts of each `eval.strategies` stage, and tables that cover all of them.
pub fn strategy_section(stages: &[StageResults]) -> Result<ReportSection> {
    let mut items = vec![];
    let mut rows = vec![];
    let mut ceilings = vec![];
    for results in with_operator(stages, "eval.strategies") {
        let arms = results.tables("data")?;
        let scores_by_arm: Vec<_> =
            arms.iter().map(|arm| scores_by_strategy(arm.table.rows()?)).collect::<Result<_>>()?;
        let measure = Measure::of(scores_by_arm.iter().flat_map(IndexMap::values));
        let mut points = vec![];
        for (arm, by_strategy) in arms.iter().zip(scores_by_arm) {
            for (strategy, scores) in by_strategy {
                let values = measure.values(&scores);
                let estimate = estimate_mean(values);
                let tokens = mean(scores.tokens.iter().copied());
                let mut row = to_row(
                    json!({"stage": arm.stage.name, "strategy": strategy, "n": values.len()}),
                )?;
                row.extend(estimate.columns(measure.name()));
                row.insert("tokens".to_owned(), json!(tokens));
                rows.push(row);

                let is_crowded = arms.len() > MAX_ARMS_WITH_INTERVALS;
                let y = if is_crowded { without_interval(estimate.mean) } else { estimate };
                points.push((strategy, DataPoint { x: tokens, y }));
            }
            ceilings.extend(ceiling_row(&arm.stage.name, arm.metrics));
        }
        let series = group_into_series(SeriesStyle::Dots, points);
        items.extend(cost_figure(results.name, measure, &series, arms.len()));
        if let [only_arm] = &results.tables("budgets")?[..] {
            items.extend(token_budget_figure(results.name, measure, &only_arm.table)?);
        }
    }
    if !rows.is_empty() {
        let caption = "Each strategy's result, with its 95% interval, and its tokens per problem.";
        items.push(ReportItem::table("", caption, &rows));
    }
    if !ceilings.is_empty() {
        let caption = "The chance that one of k samples is right. This is a ceiling for choosing among \
            those samples, and not a strategy: it uses the gold answer, which no strategy sees.";
        items.push(ReportItem::table("", caption, &ceilings));
    }
    Ok(ReportSection { title: "Strategies", items })
}

impl Measure {
    /// Chooses accuracy if every row that has a score also says whether it is correct.
    fn of<'a>(mut strategies: impl Iterator<Item = &'a StrategyScores>) -> Self {
        let has_accuracy = strategies.all(|scores| scores.correct.len() >= scores.scores.len());
        if has_accuracy { Self::Accuracy } else { Self::MeanScore }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Accuracy => "accuracy",
            Self::MeanScore => "mean score",
        }
    }

    fn values(self, scores: &StrategyScores) -> &[f64] {
        match self {
            Self::Accuracy => &scores.correct,
            Self::MeanScore => &scores.scores,
        }
    }
}

fn scores_by_strategy(
    rows: impl Iterator<Item = Result<Row>>,
) -> Result<IndexMap<String, StrategyScores>> {
    let mut by_strategy: IndexMap<String, StrategyScores> = IndexMap::new();
    for row in rows {
        let row = row?;
        let scores = by_strategy.entry(cell::text(&row, "strategy")?.into_owned()).or_default();
        scores.correct.extend(cell::number(&row, "correct").ok());
        scores.scores.extend(cell::number(&row, "score").ok());
        scores.tokens.push(cell::number(&row, "tokens")?);
    }
    Ok(by_strategy)
}

/// Returns an arm's metrics `pass@K`, if it has any.
fn ceiling_row(stage: &str, metrics: &Metrics) -> Option<Row> {
    let mut row = Row::new();
    row.insert("stage".to_owned(), json!(stage));
    for (name, value) in metrics.iter().filter(|(name, _)| format::is_ceiling(name)) {
        row.insert(format!("{name} (ceiling)"), json!(value));
    }
    (row.len() > 1).then_some(row)
}

/// Plots the strategies against their tokens. It returns `None` if there is only one.
fn cost_figure(
    stage: &str,
    measure: Measure,
    series: &[DataSeries],
    arm_count: usize,
) -> Option<ReportItem> {
    if series.len() < 2 {
        return None;
    }
    let detail = if arm_count == 1 { "95% intervals" } else { "a dot for each arm" };
    let caption = format!("Each strategy's {} against its cost, with {detail}.", measure.name());
    let chart = Chart::xy_plot("tokens per problem", measure.name(), AxisScale::linear, series);
    Some(ReportItem::figure(stage, caption, chart))
}

/// Plots the strategies against the token budget. It returns `None` if there is only one, or if the
/// budget makes no difference to any.
fn token_budget_figure(
    stage: &str,
    measure: Measure,
    budgets: &Table,
) -> Result<Option<ReportItem>> {
    let points = budgets.collect(|row| {
        let strategy = cell::text(&row, "strategy")?.into_owned();
        // The column `accuracy` holds the mean score if the grader does not tell right from wrong.
        let y = without_interval(number_in(&row, "accuracy"));
        Ok((strategy, DataPoint { x: number_in(&row, "budget"), y }))
    })?;
    let series = group_into_series(SeriesStyle::Joined, points);
    let is_flat = |series: &DataSeries| {
        series.points.iter().all(|point| point.y.mean.total_cmp(&series.points[0].y.mean).is_eq())
    };
    if series.len() < 2 || series.iter().all(is_flat) {
        return Ok(None);
    }
    let x_label = "tokens allowed per problem";
    let chart = Chart::xy_plot(x_label, measure.name(), AxisScale::with_ticks_at_values, &series);
    let caption = format!(
        "Each strategy's {} when it is cut off after generating the same number of tokens.",
        measure.name()
    );
    Ok(Some(ReportItem::figure(stage, caption, chart)))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[track_caller]
    fn assert_measured(grades: &[Value], expected: Measure, values: &[f64]) {
        let shared = to_row(json!({"strategy": "vote", "tokens": 4})).unwrap();
        let rows = grades.iter().map(|grade| cell::with_columns(&shared, grade.clone()));
        let by_strategy = scores_by_strategy(rows).unwrap();
        assert_eq!(Measure::of(by_strategy.values()), expected);
        assert_eq!(expected.values(&by_strategy["vote"]), values);
    }

    #[test]
    fn without_correct_the_mean_score_is_shown_and_a_null_is_not_a_zero() {
        let unscored = json!({"score": null, "correct": null});
        let wrong = json!({"score": 0.1, "correct": false});
        assert_measured(&[wrong, unscored.clone()], Measure::Accuracy, &[0.0]);
        let partial = [json!({"score": 0.5}), json!({"score": 0.2, "correct": null}), unscored];
        assert_measured(&partial, Measure::MeanScore, &[0.5, 0.2]);
    }
}
