//! Which stages read which. A stage is known by its position in the file.

use petgraph::Direction;
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::DfsPostOrder;

/// Edges lead from a stage to those that it reads.
pub struct Graph(DiGraph<(), (), usize>);

impl Graph {
    pub fn new(stages: usize, reads: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut graph = DiGraph::default();
        for _ in 0..stages {
            graph.add_node(());
        }
        graph.extend_with_edges(reads);
        Self(graph)
    }

    /// Each group of stages that wait for one another.
    pub fn cycles(&self) -> Vec<Vec<usize>> {
        let groups = kosaraju_scc(&self.0)
            .into_iter()
            .filter(|group| group.len() > 1 || self.0.contains_edge(group[0], group[0]));
        let sorted = groups.map(|mut group| {
            group.sort_unstable();
            group.into_iter().map(NodeIndex::index).collect()
        });
        sorted.collect()
    }

    /// `targets` and all that they need, each after its inputs and otherwise in the order given.
    pub fn order(&self, targets: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut search = DfsPostOrder::empty(&self.0);
        let mut order = vec![];
        for target in targets {
            search.move_to(NodeIndex::new(target));
            order.extend(std::iter::from_fn(|| search.next(&self.0)).map(NodeIndex::index));
        }
        order
    }

    /// Once for each time that `stage` reads them.
    pub fn inputs(&self, stage: usize) -> impl Iterator<Item = usize> {
        self.0.neighbors(NodeIndex::new(stage)).map(NodeIndex::index)
    }

    /// Once for each input that reads `stage`.
    pub fn readers(&self, stage: usize) -> impl Iterator<Item = usize> {
        self.0.neighbors_directed(NodeIndex::new(stage), Direction::Incoming).map(NodeIndex::index)
    }
}
