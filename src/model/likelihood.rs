//! Sums the log-probabilities of sequences' targets, running the decoder once on each prefix.
//!
//! The sequences are arranged in a prefix tree, which is walked depth first and cut into full
//! batches. The KV cache lasts from one batch to the next, so a shared prefix may be of any length.
//! `score` instead packs batches that stand alone, as training needs them.

use anyhow::{Result, ensure};

use super::batch::{KvSlots, RowToken, TokenBatch, reusable_length};
use super::network::{DecodeSession, LOGITS_NOT_NUMBERS, Network};
use super::pack::TokenSequence;
use super::prefix_tree::{PrefixTree, common_prefix_length};

/// Scores one list of sequences after another. The context that a whole list shares, such as
/// few-shot examples, stays in the KV cache for the next list.
pub struct LikelihoodScorer<'a> {
    session: Box<dyn DecodeSession + 'a>,
    max_batch_tokens: usize,
    max_short_context: usize,
    /// How many slots' recurrent states fit in memory, if the model has such states.
    max_states: Option<usize>,
    slots: KvSlots,
    /// The tokens that `context_slot` holds.
    context: Vec<u32>,
    context_slot: usize,

    /// The batch that is being filled.
    batch: TokenBatch,
    batch_targets: Vec<Target>,
    /// The slots that no later batch needs. They cannot be reused until this one has run.
    finished_slots: Vec<usize>,
    /// The sum so far for each sequence of the list.
    totals: Vec<f64>,
}

/// A token to be scored, and the index of the sequence whose total it counts towards.
#[derive(Clone, Copy)]
struct Target {
    /// The place of the token that predicts it: first within its node, and then within its batch.
    row: usize,
    token: u32,
    sequence: usize,
}

/// A node on the path from the tree's root to the sequence that is being added.
struct OpenNode {
    node: usize,
    slot: usize,
}

impl<'a> LikelihoodScorer<'a> {
    pub fn new(network: &'a dyn Network, max_batch_tokens: usize) -> Self {
        let config = network.config();
        let mut slots = KvSlots::default();
        Self {
            session: network.decode_session(),
            max_batch_tokens,
            max_short_context: config.max_short_context(),
            max_states: network.max_cache_bytes().checked_div(config.recurrent_state_bytes()),
            context: vec![],
            context_slot: slots.open(None, false),
            slots,
            batch: TokenBatch::default(),
            batch_targets: vec![],
            finished_slots: vec![],
            totals: vec![],
        }
    }

    /// Returns the sum of the log-probabilities of each sequence's targets.
    pub fn log_likelihoods(&mut self, sequences: &[TokenSequence]) -> Result<Vec<f64>> {
        self.totals = vec![0.0; sequences.len()];
        for is_long in [false, true] {
            let mut order: Vec<usize> = (0..sequences.len()).collect();
            order.retain(|&index| {
                let length = sequences[index].inputs().len();
                length > 0 && (length > self.max_short_context) == is_long
            });
            order.sort_by_key(|&index| sequences[index].inputs());
            self.add_to_totals(sequences, &order, is_long)?;
        }
        Ok(std::mem::take(&mut self.totals))
    }

    /// Scores the sequences at `order`, which are sorted, and are all long contexts or all short.
    fn add_to_totals(
        &mut self,
        sequences: &[TokenSequence],
        order: &[usize],
        is_long: bool,
    ) -> Result<()> {
        let context = shared_context(sequences, order);
        let root_slot = self.set_context(context, is_long)?;
        let inputs: Vec<&[u32]> =
            order.iter().map(|&index| &sequences[index].inputs()[context.len()..]).collect();
        let tree = PrefixTree::new(&inputs);
        let node_targets = targets_by_node(&tree, sequences, order, context.len());

        let mut open: Vec<OpenNode> = vec![];
        for member in 0..order.len() {
            let path = tree.path(member);
            let shared =
                open.iter().zip(&path).take_while(|(open, node)| open.node == **node).count();
            self.finished_slots.extend(open.drain(shared..).map(|open| open.slot));
            if self.max_states.is_some_and(|max| self.finished_slots.len() + path.len() > max) {
                self.run_batch()?;
            }
            for &node in &path[shared..] {
                let parent = open.last().map(|parent| parent.slot).or(root_slot);
                let slot = self.slots.open(parent, is_long);
                self.append(slot, tree.nodes[node].tokens, &node_targets[node])?;
                open.push(OpenNode { node, slot });
            }
        }
        self.finished_slots.extend(open.iter().map(|open| open.slot));
        self.run_batch()
    }

    /// Caches `context`, reusing what it shares with the last one. Returns its slot, unless it is empty.
    fn set_context(&mut self, context: &[u32], is_long: bool) -> Result<Option<usize>> {
        if context.is_empty() {
            return Ok(None);
        }
        if self.slots.is_long_context(self.context_slot) != is_long {
            self.slots.release(self.context_slot);
            self.context_slot = self.slots.open(None, is_long);
            self.context.clear();
        }
        let reused = reusable_length(&self.context, context, self.max_states.is_some());
        self.slots.truncate(self.context_slot, reused);
        self.append(self.context_slot, &context[reused..], &[])?;
        self.context = context.to_vec();
        Ok(Some(self.context_slot))
    }

    /// Adds `tokens` to the batch, and runs the batch whenever it is full.
    fn append(&mut self, slot: usize, tokens: &[u32], targets: &[Target]) -> Result<()> {
        let mut start = 0;
        while start < tokens.len() {
            let end = tokens.len().min(start + self.max_batch_tokens - self.batch.tokens.len());
            let rows = self.batch.push(&mut self.slots, slot, &tokens[start..end]);
            for target in targets.iter().filter(|target| (start..end).contains(&target.row)) {
                self.batch_targets.push(Target { row: rows.start + target.row - start, ..*target });
            }
            if self.batch.tokens.len() == self.max_batch_tokens {
                self.run_batch()?;
            }
            start = end;
        }
        Ok(())
    }

    fn run_batch(&mut self) -> Result<()> {
        if !self.batch.tokens.is_empty() {
            // Each total is then summed in order of position, however the batches are cut.
            self.batch_targets.sort_by_key(|target| target.row);
            let tokens: Vec<RowToken> = (self.batch_targets.iter())
                .map(|&Target { row, token, .. }| RowToken { row, token })
                .collect();
            let log_probs = self.session.log_probs(&self.batch, &tokens)?;
            for (target, log_prob) in self.batch_targets.drain(..).zip(log_probs) {
                ensure!(log_prob.is_finite(), LOGITS_NOT_NUMBERS);
                self.totals[target.sequence] += f64::from(log_prob);
            }
            self.batch.clear();
        }
        for slot in self.finished_slots.drain(..) {
            self.slots.release(slot);
        }
        Ok(())
    }
}

/// Returns the longest prefix that the sequences at `order` share, and that predicts no target.
fn shared_context<'a>(sequences: &'a [TokenSequence], order: &[usize]) -> &'a [u32] {
    let contexts = order.iter().map(|&index| {
        let TokenSequence { tokens, targets, .. } = &sequences[index];
        &tokens[..targets[0] - 1]
    });
    contexts.reduce(|a, b| &a[..common_prefix_length(a, b)]).unwrap_or_default()
}

/// Returns the targets that each node predicts. `tree` holds the inputs of the sequences at `order`,
/// without their first `context_length` tokens.
fn targets_by_node(
    tree: &PrefixTree,
    sequences: &[TokenSequence],
    order: &[usize],
    context_length: usize,
) -> Vec<Vec<Target>> {
    let mut node_targets = vec![vec![]; tree.nodes.len()];
    for (member, &sequence) in order.iter().enumerate() {
        let TokenSequence { tokens, targets, .. } = &sequences[sequence];
        let mut positions = targets.iter().copied().peekable();
        let mut start = context_length;
        for node in tree.path(member) {
            let end = start + tree.nodes[node].tokens.len();
            while let Some(position) = positions.next_if(|&position| position <= end) {
                let row = position - 1 - start;
                node_targets[node].push(Target { row, token: tokens[position], sequence });
            }
            start = end;
        }
    }
    node_targets
}
