//! Arranges token sequences in a radix tree, so that a prefix that they share is computed only
//! once.

use std::ops::Range;

/// A radix tree over token sequences. In `nodes`, a parent always comes before its children.
pub struct PrefixTree<'a> {
    pub nodes: Vec<PrefixNode<'a>>,
    /// The node in which each sequence ends. An empty sequence has none.
    last_nodes: Vec<Option<usize>>,
}

/// A non-empty run of tokens that follows the tokens of its parent.
pub struct PrefixNode<'a> {
    pub parent: Option<usize>,
    pub tokens: &'a [u32],
}

/// Sequences whose first `depth` tokens are the same and are already in the tree, ending in
/// `parent`.
struct PendingSubtree {
    sequences: Range<usize>,
    depth: usize,
    parent: Option<usize>,
}

pub fn common_prefix_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl<'a> PrefixTree<'a> {
    /// Builds the tree of `sorted`, which must be in lexicographic order.
    pub fn new(sorted: &[&'a [u32]]) -> Self {
        let mut tree = Self { nodes: vec![], last_nodes: vec![None; sorted.len()] };
        let mut pending =
            vec![PendingSubtree { sequences: 0..sorted.len(), depth: 0, parent: None }];
        while let Some(PendingSubtree { sequences, depth, parent }) = pending.pop() {
            let mut run_start = sequences.start;
            for run in sorted[sequences].chunk_by(|a, b| a.get(depth) == b.get(depth)) {
                let sequences = run_start..run_start + run.len();
                run_start = sequences.end;
                if run[0].len() == depth {
                    tree.last_nodes[sequences].fill(parent);
                    continue;
                }
                // The run is sorted, so all of it shares whatever its first and last sequences
                // share.
                let end =
                    depth + common_prefix_length(&run[0][depth..], &run[run.len() - 1][depth..]);
                pending.push(PendingSubtree {
                    sequences,
                    depth: end,
                    parent: Some(tree.nodes.len()),
                });
                tree.nodes.push(PrefixNode { parent, tokens: &run[0][depth..end] });
            }
        }
        tree
    }

    /// Returns the nodes whose tokens make up a sequence, starting from the root.
    pub fn path(&self, sequence: usize) -> Vec<usize> {
        let upwards =
            std::iter::successors(self.last_nodes[sequence], |&node| self.nodes[node].parent);
        let mut path: Vec<usize> = upwards.collect();
        path.reverse();
        path
    }
}
