//! Token sequences as a tree, in which each run of tokens that they share stands once.

use std::ops::Range;

pub struct PrefixTree<'a> {
    pub nodes: Vec<Node<'a>>,
    /// The node in which each sequence ends; none for an empty sequence.
    ends: Vec<Option<usize>>,
}

pub struct Node<'a> {
    pub parent: Option<usize>,
    pub tokens: &'a [u32],
}

pub fn shared_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl<'a> PrefixTree<'a> {
    /// `sorted` must be in lexical order. A parent comes before its children in `nodes`.
    pub fn new(sorted: &[&'a [u32]]) -> Self {
        let mut tree = Self { nodes: vec![], ends: vec![None; sorted.len()] };
        // Sequences that agree on their first `depth` tokens, which end in `parent`.
        let mut pending: Vec<(Range<usize>, usize, Option<usize>)> =
            vec![(0..sorted.len(), 0, None)];
        while let Some((members, depth, parent)) = pending.pop() {
            let mut first = members.start;
            for run in sorted[members].chunk_by(|a, b| a.get(depth) == b.get(depth)) {
                let members = first..first + run.len();
                first = members.end;
                if run[0].len() == depth {
                    tree.ends[members].fill(parent);
                    continue;
                }
                let end = depth + shared_length(&run[0][depth..], &run[run.len() - 1][depth..]);
                pending.push((members, end, Some(tree.nodes.len())));
                tree.nodes.push(Node { parent, tokens: &run[0][depth..end] });
            }
        }
        tree
    }

    /// The nodes that spell a sequence, first token first.
    pub fn path(&self, sequence: usize) -> Vec<usize> {
        let upwards = std::iter::successors(self.ends[sequence], |&node| self.nodes[node].parent);
        let mut path: Vec<usize> = upwards.collect();
        path.reverse();
        path
    }
}
