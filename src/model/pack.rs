//! Whole sequences laid out for training or scoring, in batches of bounded size.

use super::batch::{Batch, KvSlots};
use super::prefix_tree::{PrefixTree, shared_length};

/// Tokens, and those among them whose log-probability counts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    /// Ascending positions, none of them 0: nothing predicts a first token.
    pub targets: Vec<usize>,
}

impl Sequence {
    pub fn push(&mut self, tokens: &[u32], counted: bool) {
        let start = self.tokens.len();
        self.tokens.extend(tokens);
        if counted {
            self.targets.extend(start.max(1)..self.tokens.len());
        }
    }

    pub fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.targets.retain(|&position| position < length);
    }

    /// What the decoder must read: nothing from the last target on affects a target.
    fn inputs(&self) -> &[u32] {
        &self.tokens[..self.targets.last().copied().unwrap_or(0)]
    }
}

/// A token to be predicted from one row of a batch.
#[derive(Clone, Copy)]
pub struct TargetToken {
    pub row: usize,
    pub token: u32,
    /// Which of the caller's sequences it is from, and which of that one's targets it is.
    pub sequence: usize,
    pub index: usize,
}

/// A batch that holds all of its own context: segment `n` fills slot `n`.
pub struct PackedBatch {
    pub batch: Batch,
    /// By row and then by token, which keeps each sequence's in order.
    pub targets: Vec<TargetToken>,
}

impl PackedBatch {
    /// The targets in groups that predict one token from one row, as samples that begin alike do.
    pub fn predictions(&self) -> Vec<&[TargetToken]> {
        self.targets.chunk_by(|a, b| (a.row, a.token) == (b.row, b.token)).collect()
    }
}

/// Packs of at most `most_tokens` tokens, unless one sequence alone has more.
pub fn pack_sequences(sequences: &[&Sequence], most_tokens: usize) -> Vec<PackedBatch> {
    let mut order: Vec<usize> = (0..sequences.len()).collect();
    order.retain(|&index| !sequences[index].targets.is_empty());
    order.sort_by_key(|&index| sequences[index].inputs());

    let mut groups: Vec<Vec<usize>> = vec![];
    let (mut previous, mut size): (&[u32], usize) = (&[], 0);
    for index in order {
        let inputs = sequences[index].inputs();
        size += inputs.len() - shared_length(previous, inputs);
        previous = inputs;
        match groups.last_mut() {
            Some(group) if size <= most_tokens => group.push(index),
            _ => {
                groups.push(vec![index]);
                size = inputs.len();
            }
        }
    }
    groups.iter().map(|group| pack(sequences, group)).collect()
}

fn pack(sequences: &[&Sequence], group: &[usize]) -> PackedBatch {
    let inputs: Vec<&[u32]> = group.iter().map(|&index| sequences[index].inputs()).collect();
    let tree = PrefixTree::new(&inputs);
    let (mut batch, mut slots) = (Batch::default(), KvSlots::default());
    for node in &tree.nodes {
        let slot = slots.open(node.parent);
        batch.push(&mut slots, slot, node.tokens);
    }

    let mut targets = vec![];
    for (member, &sequence) in group.iter().enumerate() {
        let path = tree.path(member).into_iter();
        let rows: Vec<usize> = path.flat_map(|node| batch.segments[node].rows.clone()).collect();
        let Sequence { tokens, targets: positions } = sequences[sequence];
        targets.extend(positions.iter().enumerate().map(|(index, &position)| TargetToken {
            row: rows[position - 1],
            token: tokens[position],
            sequence,
            index,
        }));
    }
    targets.sort_by_key(|target| (target.row, target.token));
    PackedBatch { batch, targets }
}
