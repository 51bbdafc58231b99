//! Places the stages in layers from top to bottom, each as near as it can be to its neighbours.

use serde::Serialize;

use super::outline::Node;
use crate::statistics::mean;

const HEIGHT: f64 = 36.0;
const LAYER: f64 = 62.0;
const GAP: f64 = 14.0;
const SWEEPS: usize = 12;

#[derive(Serialize)]
pub struct Diagram {
    width: f64,
    height: f64,
    boxes: Vec<Shape>,
    edges: Vec<String>,
}

#[derive(Serialize)]
struct Shape {
    /// Of the middle of its top.
    x: f64,
    y: f64,
    width: f64,
    title: String,
    op: &'static str,
    state: String,
    detail: String,
}

impl Diagram {
    pub fn new(nodes: &[Node]) -> Self {
        let mut readers = vec![vec![]; nodes.len()];
        nodes.iter().enumerate().for_each(|(index, node)| {
            node.inputs.iter().for_each(|&input| readers[input].push(index))
        });
        let depths = depths(nodes, &readers);
        let widths = Vec::from_iter(nodes.iter().map(|node| {
            (node.title().chars().count() as f64 * 7.6)
                .max(node.state.op.len() as f64 * 5.6)
                .round()
                + 18.0
        }));
        let mut layers = vec![vec![]; depths.iter().max().map_or(0, |deepest| deepest + 1)];
        depths.iter().enumerate().for_each(|(index, &depth)| layers[depth].push(index));

        let mut centres = vec![0.0; nodes.len()];
        for sweep in 0..SWEEPS {
            for layer in &mut layers {
                let wanted = |index: usize| {
                    let others = nodes[index]
                        .inputs
                        .iter()
                        .chain(readers[index].iter().filter(|_| sweep > 0));
                    Some(mean(others.map(|&other| centres[other])))
                        .filter(|x: &f64| x.is_finite())
                        .unwrap_or(centres[index])
                };
                let mut placed = Vec::from_iter(layer.iter().map(|&index| (index, wanted(index))));
                placed.sort_by(|a, b| a.1.total_cmp(&b.1));
                spread(&mut placed, &widths);
                placed.iter().for_each(|&(index, x)| centres[index] = x);
            }
        }

        let left = (0..nodes.len())
            .map(|index| centres[index] - widths[index] / 2.0)
            .fold(f64::MAX, f64::min)
            - 1.0;
        let boxes = Vec::from_iter(nodes.iter().enumerate().map(|(index, node)| Shape {
            x: (centres[index] - left).round(),
            y: depths[index] as f64 * LAYER + 1.0,
            width: widths[index],
            title: node.title(),
            op: node.state.op,
            state: node.state.word(),
            detail: node.mixed.clone().unwrap_or(node.state.reason.clone()),
        }));
        let edges = nodes.iter().zip(&boxes).flat_map(|(node, to)| {
            node.inputs.iter().map(|&input| {
                let (from, bend) = (&boxes[input], LAYER - HEIGHT);
                let start = from.y + HEIGHT;
                format!(
                    "M{} {start}C{} {} {} {} {} {}",
                    from.x,
                    from.x,
                    start + bend,
                    to.x,
                    to.y - bend,
                    to.x,
                    to.y
                )
            })
        });
        let width = boxes.iter().map(|shape| shape.x + shape.width / 2.0).fold(0.0, f64::max) + 2.0;
        Self {
            width,
            height: layers.len() as f64 * LAYER - (LAYER - HEIGHT) + 2.0,
            edges: edges.collect(),
            boxes,
        }
    }
}

/// Each stage is below its inputs. One with more readers than inputs sinks to just above the first of them.
fn depths(nodes: &[Node], readers: &[Vec<usize>]) -> Vec<usize> {
    let mut depths: Vec<usize> = vec![];
    for node in nodes {
        depths.push(node.inputs.iter().map(|&input| depths[input] + 1).max().unwrap_or(0));
    }
    for index in
        (0..nodes.len()).rev().filter(|&index| readers[index].len() >= nodes[index].inputs.len())
    {
        depths[index] =
            readers[index].iter().map(|&reader| depths[reader] - 1).min().unwrap_or(depths[index]);
    }
    depths
}

/// Moves boxes apart until none overlap: the mean of pushing them right and of pushing them left.
fn spread(placed: &mut [(usize, f64)], widths: &[f64]) {
    let apart = |at: usize| (widths[placed[at - 1].0] + widths[placed[at].0]) / 2.0 + GAP;
    let mut right = Vec::from_iter(placed.iter().map(|(_, x)| *x));
    let mut left = right.clone();
    for at in 1..placed.len() {
        right[at] = right[at].max(right[at - 1] + apart(at));
        let back = placed.len() - at;
        left[back - 1] = left[back - 1].min(left[back] - apart(back));
    }
    placed.iter_mut().enumerate().for_each(|(at, (_, x))| *x = (left[at] + right[at]) / 2.0);
}
