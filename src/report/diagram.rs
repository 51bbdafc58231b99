//! Lays out the report's diagram of the pipeline, in layers from top to bottom.
//!
//! Within a layer it uses the barycentre heuristic: each box moves repeatedly to the mean position
//! of its neighbours. All lengths are in SVG pixels.

use serde::Serialize;

use super::stage_graph::StageNode;
use crate::statistics::mean;

/// `page.html` draws the boxes with this same height.
const BOX_HEIGHT: f64 = 36.0;
/// The distance from the top of one layer to the top of the next.
const LAYER_PITCH: f64 = 62.0;
const LAYER_GAP: f64 = LAYER_PITCH - BOX_HEIGHT;
/// The least horizontal space between two boxes.
const BOX_GAP: f64 = 14.0;
const BOX_PADDING: f64 = 18.0;
/// The estimated width of a character in a box's title.
const TITLE_CHAR_WIDTH: f64 = 7.6;
/// The estimated width of a character in the operator's name, whose font is smaller.
const OP_CHAR_WIDTH: f64 = 5.6;
/// The number of passes over all layers.
const SWEEPS: usize = 12;

/// The laid-out diagram, which `page.html` draws.
#[derive(Serialize)]
pub struct PipelineDiagram {
    width: f64,
    height: f64,
    boxes: Vec<StageBox>,
    /// The SVG path of each edge.
    edges: Vec<String>,
}

/// The box of one stage. `x` and `y` are the middle of its top side.
#[derive(Serialize)]
struct StageBox {
    x: f64,
    y: f64,
    width: f64,
    title: String,
    op: &'static str,
    status: String,
    tooltip: String,
}

/// The position that a box would take if there were no others in its layer.
struct BoxPosition {
    node: usize,
    centre: f64,
}

impl PipelineDiagram {
    /// Lays out `nodes`, which must be in topological order.
    pub fn new(nodes: &[StageNode]) -> Self {
        let mut readers = vec![vec![]; nodes.len()];
        for (index, node) in nodes.iter().enumerate() {
            for &input in &node.inputs {
                readers[input].push(index);
            }
        }
        let depths = assign_depths(nodes, &readers);
        let mut layers = vec![vec![]; depths.iter().max().map_or(0, |deepest| deepest + 1)];
        for (index, &depth) in depths.iter().enumerate() {
            layers[depth].push(index);
        }
        let widths: Vec<f64> = nodes.iter().map(box_width).collect();
        let centres = assign_centres(nodes, &readers, &layers, &widths);

        // A margin of one pixel keeps the boxes' outlines inside the picture.
        let left_sides = centres.iter().zip(&widths).map(|(centre, width)| centre - width / 2.0);
        let left = left_sides.fold(f64::MAX, f64::min) - 1.0;
        let mut boxes = vec![];
        for (index, node) in nodes.iter().enumerate() {
            boxes.push(StageBox {
                x: (centres[index] - left).round(),
                y: depths[index] as f64 * LAYER_PITCH + 1.0,
                width: widths[index],
                title: node.title(),
                op: node.outcome.op,
                status: node.outcome.status_label(),
                tooltip: node.mixed_statuses.clone().unwrap_or(node.outcome.reason.clone()),
            });
        }
        let mut edges = vec![];
        for (node, to) in nodes.iter().zip(&boxes) {
            edges.extend(node.inputs.iter().map(|&input| edge_path(&boxes[input], to)));
        }
        let right_sides = boxes.iter().map(|stage| stage.x + stage.width / 2.0);
        Self {
            width: right_sides.fold(0.0, f64::max) + 2.0,
            height: layers.len() as f64 * LAYER_PITCH - LAYER_GAP + 2.0,
            boxes,
            edges,
        }
    }
}

fn box_width(node: &StageNode) -> f64 {
    let title_width = node.title().chars().count() as f64 * TITLE_CHAR_WIDTH;
    let op_width = node.outcome.op.len() as f64 * OP_CHAR_WIDTH;
    title_width.max(op_width).round() + BOX_PADDING
}

/// Returns a cubic Bézier curve from the bottom of one box to the top of another.
fn edge_path(from: &StageBox, to: &StageBox) -> String {
    let bottom = from.y + BOX_HEIGHT;
    let first_control = format!("{} {}", from.x, bottom + LAYER_GAP);
    let second_control = format!("{} {}", to.x, to.y - LAYER_GAP);
    format!("M{} {bottom}C{first_control} {second_control} {} {}", from.x, to.x, to.y)
}

/// Returns each node's layer, which is below those of its inputs. A node with at least as many
/// readers as inputs then moves down to just above its highest reader, which shortens the edges.
fn assign_depths(nodes: &[StageNode], readers: &[Vec<usize>]) -> Vec<usize> {
    let mut depths: Vec<usize> = vec![];
    for node in nodes {
        depths.push(node.inputs.iter().map(|&input| depths[input] + 1).max().unwrap_or(0));
    }
    for index in (0..nodes.len()).rev() {
        if readers[index].len() >= nodes[index].inputs.len() {
            let above_readers = readers[index].iter().map(|&reader| depths[reader] - 1).min();
            depths[index] = above_readers.unwrap_or(depths[index]);
        }
    }
    depths
}

/// Returns the horizontal centre of each node's box.
fn assign_centres(
    nodes: &[StageNode],
    readers: &[Vec<usize>],
    layers: &[Vec<usize>],
    widths: &[f64],
) -> Vec<f64> {
    let mut centres = vec![0.0; nodes.len()];
    for sweep in 0..SWEEPS {
        for layer in layers {
            let mut positions = vec![];
            for &node in layer {
                // In the first sweep, the readers have no position yet.
                let placed_readers: &[usize] = if sweep > 0 { &readers[node] } else { &[] };
                let neighbours = nodes[node].inputs.iter().chain(placed_readers);
                let barycentre = mean(neighbours.map(|&neighbour| centres[neighbour]));
                // The mean of no neighbours is NaN, and such a box stays where it is.
                let centre = if barycentre.is_finite() { barycentre } else { centres[node] };
                positions.push(BoxPosition { node, centre });
            }
            positions.sort_by(|a, b| a.centre.total_cmp(&b.centre));
            for (position, centre) in positions.iter().zip(remove_overlaps(&positions, widths)) {
                centres[position.node] = centre;
            }
        }
    }
    centres
}

/// Returns centres at which the boxes, which are sorted from left to right, do not overlap. Each is
/// the mean of two layouts: one pushes overlapping boxes to the right, and the other to the left.
fn remove_overlaps(positions: &[BoxPosition], widths: &[f64]) -> Vec<f64> {
    let min_distance_to_previous = |index: usize| {
        (widths[positions[index - 1].node] + widths[positions[index].node]) / 2.0 + BOX_GAP
    };
    let mut right: Vec<f64> = positions.iter().map(|position| position.centre).collect();
    let mut left = right.clone();
    for index in 1..positions.len() {
        right[index] = right[index].max(right[index - 1] + min_distance_to_previous(index));
    }
    for index in (1..positions.len()).rev() {
        left[index - 1] = left[index - 1].min(left[index] - min_distance_to_previous(index));
    }
    left.iter().zip(&right).map(|(left, right)| (left + right) / 2.0).collect()
}
