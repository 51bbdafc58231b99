//! The report's "Training" section, which plots the `log` table of each `train.*` stage.

use anyhow::Result;
use indexmap::IndexSet;
use serde_json::Value;

use super::chart::{Chart, DataPoint, DataSeries, SeriesStyle, without_interval};
use super::results::StageResults;
use super::scale::AxisScale;
use super::section::{ReportItem, ReportSection};
use crate::statistics::mean;
use crate::store::Metrics;
use crate::table::Row;

/// A longer curve is downsampled to this many points, by averaging neighbours.
const MAX_POINTS: usize = 120;
/// A validation curve has a dot at each point, unless it has more points than this.
const MAX_DOTS: usize = 40;
/// Only this many arms of a stage are plotted.
const MAX_ARMS: usize = 60;

pub fn training_section(stages: &[StageResults]) -> Result<ReportSection> {
    let mut items = vec![];
    for results in stages.iter().filter(|results| results.op.starts_with("train.")) {
        items.extend(TrainingLogs::read(results)?.figures());
    }
    Ok(ReportSection { title: "Training", items })
}

/// The logs of the first `MAX_ARMS` arms of one training stage.
struct TrainingLogs<'a> {
    stage: &'a str,
    arms: Vec<ArmTrainingLog>,
    has_more_arms: bool,
}

/// The training log of one arm.
struct ArmTrainingLog {
    /// The arm's value on its first axis. Arms that differ only on later axes, such as a seed,
    /// therefore share a colour.
    series_name: String,
    rows: Vec<Row>,
    metrics: Metrics,
}

impl<'a> TrainingLogs<'a> {
    fn read(results: &StageResults<'a>) -> Result<Self> {
        let tables = results.tables("log")?;
        let mut arms = vec![];
        for arm in tables.iter().take(MAX_ARMS) {
            arms.push(ArmTrainingLog {
                series_name: arm.stage.declaration.arm.assignments().next().unwrap_or_default(),
                rows: arm.table.collect(Ok)?,
                metrics: arm.metrics.clone(),
            });
        }
        Ok(Self { stage: results.name, arms, has_more_arms: tables.len() > MAX_ARMS })
    }

    /// Returns a figure for each quantity in the logs, unless no arm has two rows to join.
    fn figures(&self) -> Vec<ReportItem> {
        if self.arms.iter().all(|arm| arm.rows.len() < 2) {
            return vec![];
        }
        let mut figures = vec![];
        if self.has_column("reward") {
            // In RL, the loss says nothing about how well the policy does.
            figures.extend(self.column_figure("reward", "reward"));
            for part in self.reward_parts() {
                figures.extend(self.column_figure(part, &format!("reward for {part}")));
            }
        } else if self.has_column("validation_loss") {
            figures.push(self.validated_loss_figure());
        } else {
            figures.extend(self.column_figure("loss", "loss"));
        }
        figures.extend(self.column_figure("rmse", "validation error"));
        figures.extend(self.column_figure("kl", "KL from the starting model"));
        figures
    }

    /// Returns the columns that hold the parts of the reward, each of which has a metric `first_COLUMN`.
    /// The parameters would not do: a program names its own parts, and a part called `length` is renamed.
    fn reward_parts(&self) -> IndexSet<&str> {
        let mut parts = IndexSet::new();
        for arm in &self.arms {
            parts.extend(arm.metrics.keys().filter_map(|name| name.strip_prefix("first_")));
        }
        parts.shift_remove("reward");
        parts
    }

    /// Returns whether any row has a number in this column.
    fn has_column(&self, column: &str) -> bool {
        let mut rows = self.arms.iter().flat_map(|arm| &arm.rows);
        rows.any(|row| row.get(column).is_some_and(Value::is_number))
    }

    fn x_column(&self) -> &'static str {
        if self.has_column("step") { "step" } else { "epoch" }
    }

    /// Plots one column with a line for each arm, if the logs have it.
    fn column_figure(&self, column: &str, label: &str) -> Option<ReportItem> {
        if !self.has_column(column) {
            return None;
        }
        let mut caption = format!("The {label} by {}.", self.x_column());
        if self.arms.len() > 1 {
            caption += " Each line is one arm of the matrix.";
        }
        caption += &self.averaging_remark(column, "point");
        Some(self.figure(label, caption, &self.curves(column)))
    }

    /// Plots the training and the validation loss together, with a ring at each arm's best step.
    fn validated_loss_figure(&self) -> ReportItem {
        let mut training = self.curves("loss");
        let mut validation = self.curves("validation_loss");
        let has_dots = validation.iter().all(|curve| curve.points.len() <= MAX_DOTS);
        for curve in &mut validation {
            curve.style = if has_dots { SeriesStyle::Joined } else { SeriesStyle::Dashed };
        }
        let mut caption =
            format!("The loss by {}, in training and in validation.", self.x_column());
        let mut ring_name = "best step".to_owned();
        if let [only_arm] = &self.arms[..] {
            training[0].name = "training".to_owned();
            validation[0].name = "validation".to_owned();
            if let Some(step) = only_arm.metrics.get("best_step") {
                ring_name = format!("best step: {step}");
            }
        } else {
            let marks = if has_dots { "dots" } else { "dashes" };
            caption += &format!(" Each arm of the matrix has a line, and {marks} for validation.");
        }
        caption += &self.averaging_remark("loss", "training point");
        caption += &self.averaging_remark("validation_loss", "validation point");

        let mut series: Vec<DataSeries> = training.into_iter().chain(validation).collect();
        let points: Vec<DataPoint> =
            self.arms.iter().filter_map(ArmTrainingLog::best_point).collect();
        if !points.is_empty() {
            series.push(DataSeries { name: ring_name, style: SeriesStyle::Ring, points });
        }
        self.figure("loss", caption, &series)
    }

    /// Returns a line for each arm, of at most `MAX_POINTS` points.
    fn curves(&self, column: &str) -> Vec<DataSeries> {
        let curve = |arm: &ArmTrainingLog| {
            let points = arm.points(self.x_column(), column);
            DataSeries {
                name: arm.series_name.clone(),
                style: SeriesStyle::Line,
                points: points.chunks(window_size(&points)).map(mean_point).collect(),
            }
        };
        self.arms.iter().map(curve).collect()
    }

    /// Returns a sentence for the caption if a curve of this column is downsampled, and otherwise nothing.
    fn averaging_remark(&self, column: &str, point: &str) -> String {
        let windows = self.arms.iter().map(|arm| window_size(&arm.points(self.x_column(), column)));
        match windows.max() {
            Some(window @ 2..) => {
                format!(" Each {point} is the mean of up to {window} logged values.")
            }
            _ => String::new(),
        }
    }

    fn figure(&self, y_label: &str, mut caption: String, series: &[DataSeries]) -> ReportItem {
        if self.has_more_arms {
            caption += &format!(" Only the first {MAX_ARMS} arms are drawn.");
        }
        let chart = Chart::xy_plot(self.x_column(), y_label, AxisScale::linear, series);
        ReportItem::figure(self.stage, caption, chart)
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

    /// Returns the validation loss at the metric `best_step`.
    fn best_point(&self) -> Option<DataPoint> {
        let best_step = *self.metrics.get("best_step")?;
        self.points("step", "validation_loss").into_iter().find(|point| point.x == best_step)
    }
}

/// Returns how many neighbours are averaged into one point.
fn window_size(points: &[DataPoint]) -> usize {
    points.len().div_ceil(MAX_POINTS).max(1)
}

fn mean_point(points: &[DataPoint]) -> DataPoint {
    DataPoint {
        x: mean(points.iter().map(|point| point.x)),
        y: without_interval(mean(points.iter().map(|point| point.y.mean))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Returns the figures of one arm, as `page.html` gets them.
    fn figures(rows: Value, metrics: Value) -> Vec<Value> {
        let arm = ArmTrainingLog {
            series_name: String::new(),
            rows: serde_json::from_value(rows).unwrap(),
            metrics: serde_json::from_value(metrics).unwrap(),
        };
        let logs = TrainingLogs { stage: "t", arms: vec![arm], has_more_arms: false };
        logs.figures().iter().map(|figure| json!(figure)).collect()
    }

    #[test]
    fn both_losses_share_a_chart_with_a_ring_at_the_best_step() {
        let row = |step: usize| {
            let validation_loss = [None, Some(2.0), None, Some(1.0), None, Some(1.5)][step - 1];
            json!({"step": step, "loss": 3.0 / step as f64, "validation_loss": validation_loss})
        };
        let figures = figures((1..=6).map(row).collect(), json!({"best_step": 4}));
        assert_eq!(figures.len(), 1);
        let chart = &figures[0]["chart"];
        let legend: Vec<&Value> = (0..3).map(|index| &chart["legend"][index]["name"]).collect();
        assert_eq!(legend, ["training", "validation", "best step: 4"]);
        let validation_dots = chart["series"][1]["dots"].as_array().unwrap();
        assert_eq!(validation_dots.len(), 3);
        assert_eq!(chart["series"][2]["dots"], json!([validation_dots[1]]));
    }

    #[test]
    fn a_single_validation_is_a_dot() {
        let rows = json!([{"step": 1, "loss": 3}, {"step": 2, "loss": 2, "validation_loss": 2.5}]);
        let series = &figures(rows, json!({}))[0]["chart"]["series"];
        assert_eq!(series.as_array().unwrap().len(), 2);
        assert_eq!(series[1]["dots"].as_array().unwrap().len(), 1);
    }

    #[test]
    fn each_part_of_a_reward_has_a_curve_that_skips_its_nulls() {
        let rows = json!([
            {"step": 1, "loss": 0, "reward": 0.1, "right": 0, "late": null, "kl": 0},
            {"step": 2, "loss": 0, "reward": 0.2, "right": null, "late": null, "kl": 0},
            {"step": 3, "loss": 0, "reward": 0.9, "right": 1, "late": 1, "kl": 0},
        ]);
        let figures = figures(
            rows,
            json!({"first_reward": 0.1, "first_late": 1, "first_right": 0, "right": 1}),
        );
        let labels: Vec<&Value> =
            figures.iter().map(|figure| &figure["chart"]["y_label"]).collect();
        assert_eq!(
            labels,
            ["reward", "reward for late", "reward for right", "KL from the starting model"]
        );
        let line = figures[2]["chart"]["series"][0]["line"].as_str().unwrap();
        assert_eq!(line.matches('L').count(), 1);
    }
}
