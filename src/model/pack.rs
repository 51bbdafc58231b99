//! Packs whole sequences into batches of bounded size, for training and scoring.

use super::batch::{KvSlots, TokenBatch};
use super::prefix_tree::{PrefixTree, common_prefix_length};

/// A sequence of tokens with its loss mask. A target is a token that is scored or trained on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TokenSequence {
    pub tokens: Vec<u32>,
    /// The positions of the targets, in ascending order. None is 0, as nothing predicts the first
    /// token.
    pub targets: Vec<usize>,
}

impl TokenSequence {
    /// Appends `tokens`, either as targets or only as context.
    pub fn push(&mut self, tokens: &[u32], are_targets: bool) {
        let start = self.tokens.len();
        self.tokens.extend(tokens);
        if are_targets {
            self.targets.extend(start.max(1)..self.tokens.len());
        }
    }

    pub fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.targets.retain(|&position| position < length);
    }

    /// Cuts the sequence into windows for a model that reads `max_length` tokens, as lm-eval does.
    ///
    /// Each target is in one window. A window takes as many targets as it can, and fills the rest of
    /// its length with the tokens before them. A sequence that fits is its own only window.
    pub fn windows(&self, max_length: usize) -> Vec<Self> {
        let mut windows = vec![];
        let mut remaining = &self.targets[..];
        while let Some(&first) = remaining.first() {
            let count = remaining.partition_point(|&position| position - first < max_length);
            let (targets, later) = remaining.split_at(count);
            let last = targets[count - 1];
            // The last target is only predicted, so the model reads the `max_length` tokens before it.
            let start = last.saturating_sub(max_length);
            windows.push(Self {
                tokens: self.tokens[start..=last].to_vec(),
                targets: targets.iter().map(|position| position - start).collect(),
            });
            remaining = later;
        }
        windows
    }

    /// Returns how many tokens the decoder must run on if it has already run on `earlier`.
    pub fn num_inputs_after(&self, earlier: &Self) -> usize {
        self.inputs().len() - common_prefix_length(self.inputs(), earlier.inputs())
    }

    /// Returns the tokens that the decoder must run on, which are those before the last target.
    pub(super) fn inputs(&self) -> &[u32] {
        &self.tokens[..self.targets.last().copied().unwrap_or(0)]
    }
}

/// A token to be predicted from one row of a batch.
#[derive(Clone, Copy)]
pub struct TargetToken {
    pub row: usize,
    pub token: u32,
    /// The index of the target's sequence among those given to `pack_sequences`.
    pub sequence: usize,
    /// The index of the target in that sequence's `targets`.
    pub index: usize,
}

/// A batch of whole sequences, which needs nothing from an earlier batch. Segment `n` fills slot
/// `n`.
pub struct PackedBatch {
    pub batch: TokenBatch,
    /// The targets are sorted by row and then by token, which keeps those of each sequence in
    /// order.
    pub targets: Vec<TargetToken>,
}

impl PackedBatch {
    /// Groups the targets that predict the same token from the same row, as happens in a shared
    /// prefix. Each such group, called a prediction, needs only one row of logits.
    pub fn predictions(&self) -> Vec<&[TargetToken]> {
        self.targets.chunk_by(|a, b| (a.row, a.token) == (b.row, b.token)).collect()
    }
}

/// Packs the sequences that have targets into batches of at most `max_tokens` tokens, in which a
/// shared prefix counts once. A sequence that is longer than that gets a batch of its own.
pub fn pack_sequences(sequences: &[&TokenSequence], max_tokens: usize) -> Vec<PackedBatch> {
    let mut order: Vec<usize> = (0..sequences.len()).collect();
    order.retain(|&index| !sequences[index].targets.is_empty());
    order.sort_by_key(|&index| sequences[index].inputs());

    let mut groups: Vec<Vec<usize>> = vec![];
    let mut previous: &[u32] = &[];
    let mut group_tokens = 0;
    for index in order {
        let inputs = sequences[index].inputs();
        group_tokens += inputs.len() - common_prefix_length(previous, inputs);
        previous = inputs;
        match groups.last_mut() {
            Some(group) if group_tokens <= max_tokens => group.push(index),
            _ => {
                groups.push(vec![index]);
                group_tokens = inputs.len();
            }
        }
    }
    groups.iter().map(|group| pack_group(sequences, group)).collect()
}

/// Builds one batch from the sequences at the indices in `group`, which are sorted by their inputs.
fn pack_group(sequences: &[&TokenSequence], group: &[usize]) -> PackedBatch {
    let inputs: Vec<&[u32]> = group.iter().map(|&index| sequences[index].inputs()).collect();
    let tree = PrefixTree::new(&inputs);
    let mut batch = TokenBatch::default();
    let mut slots = KvSlots::default();
    for node in &tree.nodes {
        let slot = slots.open(node.parent);
        batch.push(&mut slots, slot, node.tokens);
    }

    let mut targets = vec![];
    for (member, &sequence) in group.iter().enumerate() {
        let path = tree.path(member).into_iter();
        let rows: Vec<usize> = path.flat_map(|node| batch.segments[node].rows.clone()).collect();
        let TokenSequence { tokens, targets: positions } = sequences[sequence];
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
