//! The report's "Training" section, which plots the `log` table of each `train.*` stage.

use anyhow::Result;
use serde_json::Value;

use super::chart::{Chart, DataPoint, DataSeries, SeriesStyle, without_interval};
use super::results::StageResults;
use super::scale::AxisScale;
use super::section::{ReportItem, ReportSection};
use crate::statistics::mean;
use crate::table::Row;

/// The columns of a log that are plotted, each with its label.
const PLOTTED_COLUMNS: [(&str, &str); 5] = [
    ("loss", "loss"),
    ("validation_loss", "validation loss"),
    ("rmse", "validation error"),
    ("reward", "reward"),
    ("kl", "KL from the starting model"),
];
/// A longer curve is downsampled to this many points, by averaging neighbours.
const MAX_POINTS: usize = 120;
/// Only this many arms of a stage are plotted.
const MAX_ARMS: usize = 60;

pub fn training_section(stages: &[StageResults]) -> Result<ReportSection> {
    let mut items = vec![];
    for results in stages.iter().filter(|results| results.op.starts_with("train.")) {
        let logs = TrainingLogs::read(results)?;
        for (column, label) in PLOTTED_COLUMNS {
            // In RL, the loss says nothing about how well the policy does.
            let is_policy_loss = column == "loss" && logs.has_column("reward");
            if logs.has_column(column) && !is_policy_loss {
                items.extend(logs.figure(results.name, column, label));
            }
        }
    }
    Ok(ReportSection { title: "Training", items })
}

/// The logs of the first `MAX_ARMS` arms of one training stage.
struct TrainingLogs {
    arms: Vec<ArmTrainingLog>,
    has_more_arms: bool,
}

/// The training log of one arm.
struct ArmTrainingLog {
    /// The arm's value on its first axis. Arms that differ only on later axes, such as a seed,
    /// therefore share a colour.
    series_name: String,
    rows: Vec<Row>,
}

impl TrainingLogs {
    fn read(results: &StageResults) -> Result<Self> {
        let tables = results.tables("log")?;
        let mut arms = vec![];
        for arm in tables.iter().take(MAX_ARMS) {
            let series_name = arm.stage.declaration.arm.assignments().next().unwrap_or_default();
            arms.push(ArmTrainingLog { series_name, rows: arm.table.collect(Ok)? });
        }
        Ok(Self { arms, has_more_arms: tables.len() > MAX_ARMS })
    }

    /// Returns whether any row has a number in this column.
    fn has_column(&self, column: &str) -> bool {
        let mut rows = self.arms.iter().flat_map(|arm| &arm.rows);
        rows.any(|row| row.get(column).is_some_and(Value::is_number))
    }

    /// Plots one column with a line for each arm, unless no arm has two points to join.
    fn figure(&self, stage: &str, column: &str, label: &str) -> Option<ReportItem> {
        let x_column = if self.has_column("step") { "step" } else { "epoch" };
        let mut series = vec![];
        let mut max_window = 1;
        for arm in &self.arms {
            let points = arm.points(x_column, column);
            let window = points.len().div_ceil(MAX_POINTS).max(1);
            max_window = max_window.max(window);
            series.push(DataSeries {
                name: arm.series_name.clone(),
                style: SeriesStyle::Line,
                points: points.chunks(window).map(mean_point).collect(),
            });
        }
        if series.iter().all(|series| series.points.len() < 2) {
            return None;
        }

        let mut caption = format!("The {label} by {x_column}.");
        if max_window > 1 {
            caption += &format!(" Each point is the mean of up to {max_window} logged values.");
        }
        if self.arms.len() > 1 {
            caption += " Each line is one arm of the matrix.";
        }
        if self.has_more_arms {
            caption += &format!(" Only the first {MAX_ARMS} arms are drawn.");
        }
        let chart = Chart::xy_plot(x_column, label, AxisScale::linear, &series);
        Some(ReportItem::figure(stage, caption, chart))
    }
}

impl ArmTrainingLog {
    /// Returns a point for each row that has a number in both columns.
    fn points(&self, x_column: &str, y_column: &str) -> Vec<DataPoint> {
        let point = |row: &Row| {
            let x = row.get(x_column)?.as_f64()?;
            let y = row.get(y_column)?.as_f64()?;
            Some(DataPoint { x, y: without_interval(y) })
        };
        self.rows.iter().filter_map(point).collect()
    }
}

fn mean_point(points: &[DataPoint]) -> DataPoint {
    DataPoint {
        x: mean(points.iter().map(|point| point.x)),
        y: without_interval(mean(points.iter().map(|point| point.y.mean))),
    }
}
