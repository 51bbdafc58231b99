//! The figures and tables for each operator that evaluates.

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::chart::{Chart, Series, Stroke, estimate_in, exact};
use super::format;
use super::results::{Item, Results, Section};
use super::scale::Scale;
use crate::statistics::{Estimate, estimate, mean};
use crate::table::{Row, Table, cell, to_row};

/// Of one stage's arms, where each would be a figure.
const MOST_FIGURES: usize = 12;

fn of<'a>(all: &'a [Results<'a>], op: &'a str) -> impl Iterator<Item = &'a Results<'a>> {
    all.iter().filter(move |results| results.op == op)
}

fn number(row: &Row, column: &str) -> f64 {
    row.get(column).and_then(Value::as_f64).unwrap_or(f64::NAN)
}

/// A row's values in `columns`. A bare number would say nothing, so it has its column's name.
fn label<'a>(row: &Row, columns: impl IntoIterator<Item = &'a &'a String>) -> String {
    let parts = columns.into_iter().filter_map(|&column| match cell::optional(row, column)? {
        Value::String(text) => Some(text.clone()),
        value => Some(format!("{column}={value}")),
    });
    Vec::from_iter(parts).join(" / ")
}

fn grouped(
    stroke: Stroke,
    points: impl IntoIterator<Item = (String, f64, Estimate)>,
) -> Vec<Series> {
    let mut groups: IndexMap<String, Vec<(f64, Estimate)>> = IndexMap::new();
    points.into_iter().for_each(|(name, x, y)| groups.entry(name).or_default().push((x, y)));
    let series = groups.into_iter().map(|(name, mut points)| {
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        Series { name, stroke, points }
    });
    series.collect()
}

pub fn comparisons(all: &[Results]) -> Result<Section> {
    let mut items = vec![];
    for results in of(all, "eval.compare") {
        let rows = results.rows("data")?;
        let headings = rows.iter().flat_map(|row| row.keys().take_while(|column| *column != "n"));
        let headings = IndexSet::<&String>::from_iter(headings);
        let values = |column: &String| {
            IndexSet::<&Value>::from_iter(
                rows.iter().map(|row| row.get(column).unwrap_or(&Value::Null)),
            )
        };
        let is_swept = |column: &&&String| {
            values(column).len() > 2 && values(column).iter().all(|value| value.is_number())
        };
        let measure = results.arms[0].0.parameters["column"].as_str().unwrap_or("score");
        let (y_label, luck) = (
            format!("mean {measure}"),
            match rows.iter().any(|row| row.contains_key("spread")) {
                true => ", which allow for the luck of both the problems and the runs",
                false => "",
            },
        );
        let chart = match headings.iter().find(is_swept) {
            Some(&swept) => {
                let others = Vec::from_iter(headings.iter().filter(|column| **column != swept));
                let points = rows.iter().map(|row| {
                    (
                        label(row, others.iter().copied()),
                        number(row, swept),
                        estimate_in(row, "mean"),
                    )
                });
                Chart::curves(
                    [swept, &y_label],
                    Scale::of_settings,
                    &grouped(Stroke::Joined, points),
                )
            }
            None => Chart::ranges(
                &y_label,
                &Vec::from_iter(
                    rows.iter().map(|row| (label(row, &headings), estimate_in(row, "mean"))),
                ),
            ),
        };
        items.extend((rows.len() > 2).then(|| {
            Item::figure(results.name, format!("Means with 95% intervals{luck}."), chart)
        }));
        let caption =
            "Means, and differences from the baseline paired by problem, with 95% intervals.";
        items.push(Item::table(results.name, caption, &rows));
    }
    Ok(Section { title: "Comparisons", items })
}

pub fn selections(all: &[Results]) -> Result<Section> {
    let items = of(all, "select.best").map(|results| {
        let metric = cell::display(&results.arms[0].0.parameters["metric"]);
        let caption = format!("The candidates by {metric}. The first is handed on.");
        Ok(Item::table(results.name, caption, &results.rows("ranking")?))
    });
    Ok(Section { title: "Selection", items: items.collect::<Result<_>>()? })
}

pub fn strategies(all: &[Results]) -> Result<Section> {
    let (mut items, mut rows) = (vec![], vec![]);
    for results in of(all, "eval.strategies") {
        let (mut points, tables) = (vec![], results.tables("data")?);
        for (step, table) in &tables {
            let mut groups: IndexMap<String, (Vec<f64>, Vec<f64>)> = IndexMap::new();
            table.collect(|row| {
                let (correct, tokens) =
                    groups.entry(cell::text(&row, "strategy")?.into_owned()).or_default();
                correct.push(cell::number(&row, "correct")?);
                tokens.push(cell::number(&row, "tokens")?);
                Ok(())
            })?;
            for (strategy, (correct, tokens)) in groups {
                let (accuracy, tokens) = (estimate(&correct), mean(tokens));
                let mut row =
                    to_row(json!({"stage": step.name, "strategy": strategy, "n": correct.len()}))?;
                row.extend(accuracy.named("accuracy").map(|(name, value)| (name, value.into())));
                rows.push(cell::with(&row, json!({"tokens": tokens}))?);
                let is_crowded = tables.len() > 3;
                points.push((
                    strategy,
                    tokens,
                    if is_crowded { exact(accuracy.mean) } else { accuracy },
                ));
            }
        }
        let series = grouped(Stroke::Dots, points);
        let caption = match tables.len() {
            1 => "Accuracy against cost for each strategy, with 95% intervals.",
            _ => "Accuracy against cost for each strategy, with a dot for each arm.",
        };
        let chart = (series.len() > 1)
            .then(|| Chart::curves(["tokens per problem", "accuracy"], Scale::linear, &series));
        items.extend(chart.map(|chart| Item::figure(results.name, caption, chart)));
        if let [(_, budgets)] = &results.tables("budgets")?[..] {
            items.extend(at_equal_tokens(results.name, budgets)?);
        }
    }
    items.extend((!rows.is_empty()).then(|| {
        Item::table(
            "",
            "Each strategy's accuracy, with its 95% interval, and its tokens per problem.",
            &rows,
        )
    }));
    Ok(Section { title: "Strategies", items })
}

/// `None` unless some strategy has more to gain from more tokens.
fn at_equal_tokens(stage: &str, budgets: &Table) -> Result<Option<Item>> {
    let points = budgets.collect(|row| {
        let strategy = cell::text(&row, "strategy")?.into_owned();
        Ok((strategy, number(&row, "budget"), exact(number(&row, "accuracy"))))
    })?;
    let series = grouped(Stroke::Joined, points);
    let rises = |one: &Series| one.points.iter().any(|(_, at)| at.mean != one.points[0].1.mean);
    Ok((series.len() > 1 && series.iter().any(rises)).then(|| {
        let axes = ["tokens allowed per problem", "accuracy"];
        let caption = "Each strategy's accuracy when it is cut off after generating the same number of tokens.";
        Item::figure(stage, caption, Chart::curves(axes, Scale::of_settings, &series))
    }))
}

pub fn thresholds(all: &[Results]) -> Result<Section> {
    let (mut items, mut choices) = (vec![], vec![]);
    for results in of(all, "eval.threshold_sweep") {
        for (step, table) in results.tables("data")?.into_iter().take(MOST_FIGURES) {
            let points = table.collect(|row| {
                Ok((
                    cell::text(&row, "gate")?.into_owned(),
                    number(&row, "search_rate"),
                    estimate_in(&row, "accuracy"),
                ))
            })?;
            let mut series = grouped(Stroke::Band, points);
            for other in series.iter_mut().skip(1) {
                other.stroke = Stroke::Dashed;
            }
            let chart =
                Chart::curves(["share of questions searched", "accuracy"], Scale::linear, &series);
            let caption = "The gate at each threshold, with its 95% interval, between searching at random and an oracle.";
            items.push(Item::figure(&step.name, caption, chart));
        }
        for (step, table) in results.tables("choice")? {
            choices
                .extend(table.collect(|row| {
                    cell::with(&to_row(json!({"stage": step.name}))?, row.into())
                })?);
        }
    }
    let caption = "Each threshold was chosen on validation questions, and is measured here on the others. \
        The gain is over searching as often at random.";
    items.extend((!choices.is_empty()).then(|| Item::table("", caption, &choices)));
    Ok(Section { title: "Accuracy against searches", items })
}

pub fn grades(all: &[Results]) -> Result<Section> {
    let rows = of(all, "eval.grade").flat_map(|results| &results.arms).map(|(step, record)| {
        let scores = format::row(&record.metrics)
            .into_iter()
            .filter(|(name, _)| name.contains("score") || name == "rows");
        let scores = scores.map(|(name, value)| (name.replace("/score", ""), value));
        [("stage".to_owned(), json!(step.name))].into_iter().chain(scores).collect()
    });
    let rows: Vec<Row> = rows.collect();
    let items = (!rows.is_empty())
        .then(|| Item::table("", "Mean scores, in all and by group, with 95% intervals.", &rows));
    Ok(Section { title: "Grades", items: items.into_iter().collect() })
}
