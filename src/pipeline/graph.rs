//! Finds the cycles and the topological order of a graph of dependencies.

use petgraph::Direction;
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::DfsPostOrder;

/// The dependencies among stages, or among parameters. A node is an index in file order, and an
/// edge leads from a node to one that it depends on.
pub struct DependencyGraph(DiGraph<(), (), usize>);

impl DependencyGraph {
    /// Builds a graph from edges of the form `(dependent, dependency)`.
    pub fn new(node_count: usize, edges: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut graph = DiGraph::default();
        for _ in 0..node_count {
            graph.add_node(());
        }
        graph.extend_with_edges(edges);
        Self(graph)
    }

    /// Returns each group of nodes that depend on one another, with its nodes in ascending order.
    pub fn cycles(&self) -> Vec<Vec<usize>> {
        let mut cycles = vec![];
        for mut component in kosaraju_scc(&self.0) {
            if component.len() > 1 || self.0.contains_edge(component[0], component[0]) {
                component.sort_unstable();
                cycles.push(component.into_iter().map(NodeIndex::index).collect());
            }
        }
        cycles
    }

    /// Returns `targets` and their transitive dependencies. Each node comes after its dependencies,
    /// and the targets otherwise keep their order.
    pub fn topological_order(&self, targets: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let mut search = DfsPostOrder::empty(&self.0);
        let mut order = vec![];
        for target in targets {
            search.move_to(NodeIndex::new(target));
            while let Some(node) = search.next(&self.0) {
                order.push(node.index());
            }
        }
        order
    }

    /// Returns the direct dependencies of `node`, once for each edge.
    pub fn dependencies(&self, node: usize) -> impl Iterator<Item = usize> {
        self.0.neighbors(NodeIndex::new(node)).map(NodeIndex::index)
    }

    /// Returns the nodes that depend directly on `node`, once for each edge.
    pub fn dependents(&self, node: usize) -> impl Iterator<Item = usize> {
        self.0.neighbors_directed(NodeIndex::new(node), Direction::Incoming).map(NodeIndex::index)
    }
}
