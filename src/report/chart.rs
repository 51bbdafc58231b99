//! From series of numbers to the shapes of a chart. `page.html` draws them.

use indexmap::IndexSet;
use serde::Serialize;

use super::scale::{Scale, Tick};
use crate::statistics::Estimate;
use crate::table::Row;
use crate::text::shorten;

const WIDTH: f64 = 420.0;
const HEIGHT: f64 = 270.0;
const MARGIN: f64 = 12.0;
const FOR_LABELS: f64 = 52.0;
const BELOW: f64 = 40.0;
/// As many as `page.css` has.
const COLOURS: usize = 12;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stroke {
    Line,
    Dashed,
    /// A line, with its interval shaded.
    Band,
    /// Dots with whiskers.
    Dots,
    /// The same, with a line through them.
    Joined,
}

pub struct Series {
    /// Series of one name share a colour.
    pub name: String,
    pub stroke: Stroke,
    pub points: Vec<(f64, Estimate)>,
}

pub fn exact(mean: f64) -> Estimate {
    Estimate { mean, low: f64::NAN, high: f64::NAN }
}

/// The figure called `name` in a row, with its interval if the row has one.
pub fn estimate_in(row: &Row, name: &str) -> Estimate {
    let [mean, low, high] = ["", "_low", "_high"].map(|suffix| {
        row.get(&format!("{name}{suffix}")).and_then(|value| value.as_f64()).unwrap_or(f64::NAN)
    });
    Estimate { mean, low, high }
}

#[derive(Serialize)]
pub struct Chart {
    width: f64,
    height: f64,
    /// Of the plot within it.
    left: f64,
    right: f64,
    top: f64,
    bottom: f64,
    x_label: String,
    y_label: String,
    x_ticks: Vec<Tick>,
    y_ticks: Vec<Tick>,
    marks: Vec<Mark>,
    legend: Vec<(String, usize, Stroke)>,
}

#[derive(Serialize)]
struct Mark {
    colour: usize,
    stroke: Stroke,
    /// Paths, which may be empty.
    line: String,
    band: String,
    whiskers: String,
    dots: Vec<(f64, f64)>,
}

fn path(points: impl Iterator<Item = (f64, f64)>) -> String {
    points
        .enumerate()
        .map(|(index, (x, y))| format!("{}{x} {y}", if index == 0 { 'M' } else { 'L' }))
        .collect()
}

fn ends(estimate: &Estimate) -> [f64; 3] {
    [estimate.low, estimate.mean, estimate.high]
}

impl Chart {
    /// `x_scale` is one of the constructors of `Scale`.
    pub fn curves(
        [x_label, y_label]: [&str; 2],
        x_scale: fn(&[f64], [f64; 2]) -> Scale,
        series: &[Series],
    ) -> Self {
        let points = || series.iter().flat_map(|series| &series.points);
        let mut chart = Self::frame(HEIGHT, FOR_LABELS, x_label, y_label);
        let x = x_scale(&Vec::from_iter(points().map(|(x, _)| *x)), [chart.left, chart.right]);
        let y = Scale::linear(
            &Vec::from_iter(points().flat_map(|(_, y)| ends(y))),
            [chart.bottom, chart.top],
        );
        let mut names = IndexSet::new();
        for Series { name, stroke, points } in series {
            let (index, is_new) = names.insert_full(name);
            let points = Vec::from_iter(
                points.iter().filter(|(at, value)| at.is_finite() && value.mean.is_finite()),
            );
            let centres = || points.iter().map(|(at, value)| (x.at(*at), y.at(value.mean)));
            let bounded = points.iter().filter(|(_, value)| value.low.is_finite());
            let bounded = bounded.map(|(at, value)| (x.at(*at), y.at(value.low), y.at(value.high)));
            let has_dots = matches!(stroke, Stroke::Dots | Stroke::Joined) || points.len() == 1;
            let outline = bounded
                .clone()
                .map(|(x, low, _)| (x, low))
                .chain(bounded.clone().rev().map(|(x, _, high)| (x, high)));
            chart.marks.push(Mark {
                colour: index % COLOURS,
                stroke: *stroke,
                line: path(centres().filter(|_| *stroke != Stroke::Dots)),
                band: path(outline.filter(|_| *stroke == Stroke::Band)),
                whiskers: bounded
                    .filter(|_| has_dots)
                    .map(|(x, low, high)| format!("M{x} {low}V{high}"))
                    .collect(),
                dots: centres().filter(|_| has_dots).collect(),
            });
            chart.legend.extend(
                (is_new && !name.is_empty()).then(|| (name.clone(), index % COLOURS, *stroke)),
            );
        }
        Self { x_ticks: x.ticks(), y_ticks: y.ticks(), ..chart }
    }

    /// A row for each named figure, with its interval.
    pub fn ranges(x_label: &str, figures: &[(String, Estimate)]) -> Self {
        const ROW: f64 = 22.0;
        let names = Vec::from_iter(figures.iter().map(|(name, _)| shorten(name, 32)));
        let widest = names.iter().map(|name| name.chars().count()).max().unwrap_or(0) as f64 * 6.3;
        let mut chart = Self::frame(
            figures.len() as f64 * ROW + MARGIN + BELOW,
            widest.round() + MARGIN,
            x_label,
            "",
        );
        let x = Scale::linear(
            &Vec::from_iter(figures.iter().flat_map(|(_, value)| ends(value))),
            [chart.left, chart.right],
        );
        let (mut whiskers, mut dots) = (String::new(), vec![]);
        for (index, (label, (_, value))) in names.into_iter().zip(figures).enumerate() {
            let at = chart.top + ROW * (index as f64 + 0.5);
            whiskers.extend(
                value
                    .low
                    .is_finite()
                    .then(|| format!("M{} {at}H{}", x.at(value.low), x.at(value.high))),
            );
            dots.extend(value.mean.is_finite().then(|| (x.at(value.mean), at)));
            chart.y_ticks.push(Tick { at, label });
        }
        let mark = Mark {
            colour: 0,
            stroke: Stroke::Dots,
            line: String::new(),
            band: String::new(),
            whiskers,
            dots,
        };
        Self { x_ticks: x.ticks(), marks: vec![mark], ..chart }
    }

    fn frame(height: f64, left: f64, x_label: &str, y_label: &str) -> Self {
        Self {
            width: WIDTH,
            height,
            left,
            right: WIDTH - MARGIN - 4.0,
            top: MARGIN,
            bottom: height - BELOW,
            x_label: x_label.to_owned(),
            y_label: y_label.to_owned(),
            x_ticks: vec![],
            y_ticks: vec![],
            marks: vec![],
            legend: vec![],
        }
    }
}
