//! Packs whole sequences into batches of bounded size, for training and scoring.

use anyhow::Result;

use super::OutOfDeviceMemory;
use super::batch::{KvSlots, TokenBatch};
use super::prefix_tree::{PrefixTree, common_prefix_length};

/// A sequence of tokens with its loss mask. A target is a token that is scored or trained on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TokenSequence {
    pub tokens: Vec<u32>,
    /// The positions of the targets, in ascending order. None is 0, as nothing predicts the first
    /// token.
    pub targets: Vec<usize>,
    /// Whether this is a later reply of the same example as the sequence before it. A chat template
    /// that rewrites earlier turns needs a sequence for each reply.
    pub continues_example: bool,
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

    /// Returns the positions of each stretch of consecutive targets.
    pub fn target_runs(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        self.targets.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len())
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
                continues_example: false,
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

    /// Returns the rows that predict a target, in ascending order.
    pub fn predicting_rows(&self) -> Vec<usize> {
        self.targets.chunk_by(|a, b| a.row == b.row).map(|targets| targets[0].row).collect()
    }
}

/// Splits `sequences` into the runs that are each one example.
pub fn examples<'a, 's>(
    sequences: &'a [&'s TokenSequence],
) -> impl Iterator<Item = &'a [&'s TokenSequence]> {
    sequences.chunk_by(|_, next| next.continues_example)
}

/// The sizes that decide which sequences may share a batch.
#[derive(Clone, Copy)]
pub struct PackLimits {
    /// The most tokens in a batch, in which a shared prefix counts once.
    pub max_tokens: usize,
    /// Longer inputs are packed apart from the others. See `ModelConfig::max_short_context`.
    pub max_short_context: usize,
}

/// Sequences that go into one batch whatever their length, so that their prefix is computed once.
struct Bundle {
    sequences: Vec<usize>,
    /// The tokens that the sequences need, with what each shares with the one before counted once.
    num_tokens: usize,
    is_long_context: bool,
}

/// Packs the sequences that have targets into batches. A sequence or an example that has more than
/// `max_tokens` gets a batch of its own.
pub fn pack_sequences(sequences: &[&TokenSequence], limits: PackLimits) -> Vec<PackedBatch> {
    let first_inputs = |bundle: &Bundle| sequences[bundle.sequences[0]].inputs();
    let mut bundles = bundle_examples(sequences, limits);
    bundles.sort_by_key(|bundle| (bundle.is_long_context, first_inputs(bundle)));

    let mut groups: Vec<Bundle> = vec![];
    let mut previous: &[u32] = &[];
    for bundle in bundles {
        let inputs = first_inputs(&bundle);
        let new_tokens = bundle.num_tokens - common_prefix_length(previous, inputs);
        previous = inputs;
        match groups.last_mut() {
            Some(group)
                if group.num_tokens + new_tokens <= limits.max_tokens
                    && group.is_long_context == bundle.is_long_context =>
            {
                group.sequences.extend(bundle.sequences);
                group.num_tokens += new_tokens;
            }
            _ => groups.push(bundle),
        }
    }
    groups.into_iter().map(|group| pack_group(sequences, group)).collect()
}

/// Packs `sequences`, and returns what `run` makes of all the batches. If the device runs out of
/// memory, `run` starts again with batches of half the size, until they cannot be made smaller.
pub fn run_packed<T>(
    sequences: &[&TokenSequence],
    mut limits: PackLimits,
    mut run: impl FnMut(&[PackedBatch]) -> Result<T>,
) -> Result<T> {
    loop {
        let packs = pack_sequences(sequences, limits);
        let largest = packs.iter().map(|pack| pack.batch.tokens.len()).max().unwrap_or(0);
        match run(&packs) {
            // A batch that is above the limit holds a single sequence or example.
            Err(error)
                if OutOfDeviceMemory::caused(&error)
                    && (1..=limits.max_tokens).contains(&largest) =>
            {
                limits.max_tokens = largest / 2;
            }
            result => return result,
        }
    }
}

/// Bundles the replies of each example. To bound memory, a bundle ends before it passes both
/// `max_tokens` and twice the length of its last sequence.
fn bundle_examples(sequences: &[&TokenSequence], limits: PackLimits) -> Vec<Bundle> {
    let mut bundles: Vec<Bundle> = vec![];
    for (index, sequence) in sequences.iter().enumerate() {
        if sequence.targets.is_empty() {
            continue;
        }
        let length = sequence.inputs().len();
        let is_long_context = length > limits.max_short_context;
        if sequence.continues_example
            && let Some(bundle) = bundles.last_mut()
            && let Some(&last) = bundle.sequences.last()
            && let num_tokens = bundle.num_tokens + sequence.num_inputs_after(sequences[last])
            && num_tokens <= limits.max_tokens.max(2 * length)
            && bundle.is_long_context == is_long_context
        {
            bundle.sequences.push(index);
            bundle.num_tokens = num_tokens;
        } else {
            bundles.push(Bundle { sequences: vec![index], num_tokens: length, is_long_context });
        }
    }
    bundles
}

/// Builds one batch from the sequences of `bundle`.
fn pack_group(sequences: &[&TokenSequence], bundle: Bundle) -> PackedBatch {
    let mut group = bundle.sequences;
    group.sort_by_key(|&index| sequences[index].inputs());
    let inputs: Vec<&[u32]> = group.iter().map(|&index| sequences[index].inputs()).collect();
    let tree = PrefixTree::new(&inputs);
    let mut batch = TokenBatch::default();
    let mut slots = KvSlots::default();
    for node in &tree.nodes {
        let slot = slots.open(node.parent, bundle.is_long_context);
        batch.push(&mut slots, slot, node.tokens);
    }

    let mut targets = vec![];
    for (member, &sequence) in group.iter().enumerate() {
        let path = tree.path(member).into_iter();
        let rows: Vec<usize> = path.flat_map(|node| batch.segments[node].rows.clone()).collect();
        let TokenSequence { tokens, targets: positions, .. } = sequences[sequence];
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
