//! Curves from the `log` of whatever trains.

use anyhow::Result;
use serde_json::Value;

use super::chart::{Chart, Series, Stroke, exact};
use super::results::{Item, Results, Section};
use super::scale::Scale;
use crate::statistics::mean;
use crate::table::Row;

/// A column, and what it is called.
const DRAWN: [(&str, &str); 5] = [
    ("loss", "loss"),
    ("validation_loss", "validation loss"),
    ("rmse", "validation error"),
    ("reward", "reward"),
    ("kl", "KL from the starting model"),
];
const MOST_POINTS: usize = 120;
const MOST_ARMS: usize = 60;

pub fn curves(all: &[Results]) -> Result<Section> {
    let mut items = vec![];
    for results in all.iter().filter(|results| results.op.starts_with("train.")) {
        let tables = results.tables("log")?;
        let logs = tables.iter().take(MOST_ARMS).map(|(step, table)| {
            // Arms that differ only in later axes, such as a seed, share a colour.
            Ok((step.stage.arm.parts().next().unwrap_or_default(), table.collect(Ok)?))
        });
        let logs: Vec<(String, Vec<Row>)> = logs.collect::<Result<_>>()?;
        let has = |column: &str| {
            logs.iter()
                .flat_map(|(_, rows)| rows)
                .any(|row| row.get(column).is_some_and(Value::is_number))
        };
        let x = if has("step") { "step" } else { "epoch" };
        // A policy's loss says nothing of how well it does.
        for (column, name) in DRAWN
            .into_iter()
            .filter(|&(column, _)| has(column) && !(column == "loss" && has("reward")))
        {
            let mut most_averaged = 1;
            let series = Vec::from_iter(logs.iter().map(|(arm, rows)| {
                let points = Vec::from_iter(
                    rows.iter()
                        .filter_map(|row| row.get(x)?.as_f64().zip(row.get(column)?.as_f64())),
                );
                let averaged = points.len().div_ceil(MOST_POINTS).max(1);
                most_averaged = most_averaged.max(averaged);
                let means = points.chunks(averaged).map(|near| {
                    (
                        mean(near.iter().map(|point| point.0)),
                        exact(mean(near.iter().map(|point| point.1))),
                    )
                });
                Series { name: arm.clone(), stroke: Stroke::Line, points: means.collect() }
            }));
            if series.iter().all(|series| series.points.len() < 2) {
                continue;
            }
            let mut caption = format!("The {name} by {x}.");
            caption.extend(
                (most_averaged > 1)
                    .then(|| format!(" A point is the mean of up to {most_averaged}.")),
            );
            caption.extend((logs.len() > 1).then_some(" A line for each arm."));
            caption.extend(
                (logs.len() < tables.len())
                    .then(|| format!(" Only the first {MOST_ARMS} are drawn.")),
            );
            items.push(Item::figure(
                results.name,
                caption,
                Chart::curves([x, name], Scale::linear, &series),
            ));
        }
    }
    Ok(Section { title: "Training", items })
}
