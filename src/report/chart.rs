//! Turns series of numbers into the SVG geometry of a chart, which `page.html` draws.
//!
//! Lengths are in SVG pixels, with the origin at the top left.

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::scale::{AxisScale, AxisTick};
use crate::statistics::Estimate;
use crate::text::shorten;

const WIDTH: f64 = 420.0;
const HEIGHT: f64 = 270.0;
const MARGIN: f64 = 12.0;
/// The space left of the plot area for the ticks and the label of the y axis.
const Y_AXIS_SPACE: f64 = 52.0;
/// The space below the plot area for the ticks and the label of the x axis.
const X_AXIS_SPACE: f64 = 40.0;
/// `page.css` defines this many colours, as the classes `c0` and up.
const COLOUR_COUNT: usize = 12;

/// How a series is drawn. Each name is also a class in `page.css`.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SeriesStyle {
    Line,
    Dashed,
    /// A line, with its interval shaded.
    Band,
    /// Dots, with their intervals as whiskers.
    Dots,
    /// Dots with whiskers, joined by a line.
    Joined,
    /// A ring around each point, to mark it.
    Ring,
}

/// A sequence of points to plot. Series with the same name share a colour and a legend entry.
pub struct DataSeries {
    pub name: String,
    pub style: SeriesStyle,
    pub points: Vec<DataPoint>,
}

/// A value with its interval, at one `x`. It is not drawn if `x` or the value is not finite.
pub struct DataPoint {
    pub x: f64,
    pub y: Estimate,
}

/// Returns an estimate that is drawn with no whisker or band.
pub fn without_interval(mean: f64) -> Estimate {
    Estimate { mean, low: f64::NAN, high: f64::NAN }
}

/// Groups points by the series name that comes with each, and sorts each series by `x`.
pub fn group_into_series(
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

/// A laid-out chart. `left`, `right`, `top` and `bottom` are the edges of its plot area.
#[derive(Serialize)]
pub struct Chart {
    width: f64,
    height: f64,
    left: f64,
    right: f64,
    top: f64,
    bottom: f64,
    x_label: String,
    y_label: String,
    x_ticks: Vec<AxisTick>,
    y_ticks: Vec<AxisTick>,
    series: Vec<SeriesShapes>,
    legend: Vec<LegendEntry>,
}

/// The shapes that draw one series. The strings are SVG paths, and are empty if the style has no
/// such part.
#[derive(Serialize)]
struct SeriesShapes {
    colour: usize,
    style: SeriesStyle,
    line: String,
    band: String,
    whiskers: String,
    dots: Vec<PixelPoint>,
}

/// A series' name, with the colour and style of its swatch.
#[derive(Serialize)]
struct LegendEntry {
    name: String,
    colour: usize,
    style: SeriesStyle,
}

/// A position within a chart.
#[derive(Serialize)]
struct PixelPoint {
    x: f64,
    y: f64,
}

impl Chart {
    /// Plots series against a numeric x axis. `make_x_scale` is a constructor of `AxisScale`.
    pub fn xy_plot(
        x_label: &str,
        y_label: &str,
        make_x_scale: fn(&[f64], [f64; 2]) -> AxisScale,
        all_series: &[DataSeries],
    ) -> Self {
        let mut chart = Self::empty(HEIGHT, Y_AXIS_SPACE, x_label, y_label);
        let points = || all_series.iter().flat_map(|series| &series.points);
        let x_values: Vec<f64> = points().map(|point| point.x).collect();
        let y_values: Vec<f64> = points().flat_map(|point| mean_and_bounds(&point.y)).collect();
        let x_scale = make_x_scale(&x_values, [chart.left, chart.right]);
        let y_scale = AxisScale::linear(&y_values, [chart.bottom, chart.top]);

        let mut names = IndexSet::new();
        for series in all_series {
            let (index, is_new_name) = names.insert_full(&series.name);
            let colour = index % COLOUR_COUNT;
            chart.series.push(SeriesShapes::new(series, colour, &x_scale, &y_scale));
            if is_new_name && !series.name.is_empty() {
                let name = series.name.clone();
                chart.legend.push(LegendEntry { name, colour, style: series.style });
            }
        }
        Self { x_ticks: x_scale.into_ticks(), y_ticks: y_scale.into_ticks(), ..chart }
    }

    /// Plots each named estimate on its own row, as a dot with a horizontal whisker.
    pub fn forest_plot(x_label: &str, estimates: &[(String, Estimate)]) -> Self {
        const ROW_HEIGHT: f64 = 22.0;
        const MAX_LABEL_CHARS: usize = 32;
        const LABEL_CHAR_WIDTH: f64 = 6.3;

        let labels: Vec<String> =
            estimates.iter().map(|(name, _)| shorten(name, MAX_LABEL_CHARS)).collect();
        let longest_label = labels.iter().map(|label| label.chars().count()).max().unwrap_or(0);
        let left = (longest_label as f64 * LABEL_CHAR_WIDTH).round() + MARGIN;
        let height = estimates.len() as f64 * ROW_HEIGHT + MARGIN + X_AXIS_SPACE;
        let mut chart = Self::empty(height, left, x_label, "");
        let values: Vec<f64> =
            estimates.iter().flat_map(|(_, estimate)| mean_and_bounds(estimate)).collect();
        let scale = AxisScale::linear(&values, [chart.left, chart.right]);

        let mut shapes = SeriesShapes::empty(0, SeriesStyle::Dots);
        for (row, (label, (_, estimate))) in labels.into_iter().zip(estimates).enumerate() {
            let y = chart.top + ROW_HEIGHT * (row as f64 + 0.5);
            if estimate.low.is_finite() {
                let low = scale.position(estimate.low);
                let high = scale.position(estimate.high);
                shapes.whiskers += &format!("M{low} {y}H{high}");
            }
            if estimate.mean.is_finite() {
                shapes.dots.push(PixelPoint { x: scale.position(estimate.mean), y });
            }
            chart.y_ticks.push(AxisTick { position: y, label });
        }
        Self { x_ticks: scale.into_ticks(), series: vec![shapes], ..chart }
    }

    fn empty(height: f64, left: f64, x_label: &str, y_label: &str) -> Self {
        Self {
            width: WIDTH,
            height,
            left,
            right: WIDTH - MARGIN - 4.0,
            top: MARGIN,
            bottom: height - X_AXIS_SPACE,
            x_label: x_label.to_owned(),
            y_label: y_label.to_owned(),
            x_ticks: vec![],
            y_ticks: vec![],
            series: vec![],
            legend: vec![],
        }
    }
}

impl SeriesShapes {
    fn empty(colour: usize, style: SeriesStyle) -> Self {
        Self {
            colour,
            style,
            line: String::new(),
            band: String::new(),
            whiskers: String::new(),
            dots: vec![],
        }
    }

    fn new(series: &DataSeries, colour: usize, x_scale: &AxisScale, y_scale: &AxisScale) -> Self {
        let mut means = vec![];
        let mut lows = vec![];
        let mut highs = vec![];
        for point in &series.points {
            if !point.x.is_finite() || !point.y.mean.is_finite() {
                continue;
            }
            let x = x_scale.position(point.x);
            means.push(PixelPoint { x, y: y_scale.position(point.y.mean) });
            if point.y.low.is_finite() {
                lows.push(PixelPoint { x, y: y_scale.position(point.y.low) });
                highs.push(PixelPoint { x, y: y_scale.position(point.y.high) });
            }
        }

        let mut shapes = Self::empty(colour, series.style);
        if !matches!(series.style, SeriesStyle::Dots | SeriesStyle::Ring) {
            shapes.line = polyline_path(&means);
        }
        if series.style == SeriesStyle::Band {
            shapes.band = polyline_path(lows.iter().chain(highs.iter().rev()));
        }
        // A single point gets a dot in any style, because a line through it would be invisible.
        if shapes.line.is_empty() || series.style == SeriesStyle::Joined || means.len() == 1 {
            for (low, high) in lows.iter().zip(&highs) {
                shapes.whiskers += &format!("M{} {}V{}", low.x, low.y, high.y);
            }
            shapes.dots = means;
        }
        shapes
    }
}

/// Returns the SVG path that joins the points with straight lines.
fn polyline_path<'a>(points: impl IntoIterator<Item = &'a PixelPoint>) -> String {
    let mut path = String::new();
    for PixelPoint { x, y } in points {
        let command = if path.is_empty() { 'M' } else { 'L' };
        path += &format!("{command}{x} {y}");
    }
    path
}

fn mean_and_bounds(estimate: &Estimate) -> [f64; 3] {
    [estimate.low, estimate.mean, estimate.high]
}
