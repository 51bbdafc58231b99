//! Holds the requests that are waiting to start, and prefills each prefix that they share only
//! once.

use std::ops::Range;

use super::GenerationRequest;
use crate::model::batch::{KvSlots, TokenBatch};
use crate::model::prefix_tree::PrefixTree;

/// A queue of groups of requests. The requests in a group have the same prompt, and start together.
pub struct RequestQueue<'a> {
    /// The indices of the requests, sorted by prompt, so that those with a common prefix are
    /// adjacent.
    order: Vec<usize>,
    /// Each group is a range of `order`.
    groups: Vec<Range<usize>>,
    next_group: usize,
    /// The tree of each group's prompt without its last token, which is the input of the first
    /// decode step.
    tree: PrefixTree<'a>,
    /// There is one entry for each node of `tree`.
    prefixes: Vec<CachedPrefix>,
    is_long_context: bool,
}

/// The state in the KV cache of one node of the prefix tree.
#[derive(Clone, Default)]
struct CachedPrefix {
    /// The slot that holds the node's tokens, once they have been prefilled.
    slot: Option<usize>,
    /// How many groups that have not started need this node. The queue releases the slot when none
    /// do.
    waiting_groups: usize,
}

impl<'a> RequestQueue<'a> {
    /// Queues the requests at `order`, whose prompts must all be long contexts or all be short ones.
    pub fn new(
        requests: &[GenerationRequest<'a>],
        mut order: Vec<usize>,
        is_long_context: bool,
        max_group_size: usize,
    ) -> Self {
        let prefill_tokens = |index: usize| {
            let prompt = requests[index].prompt;
            &prompt[..prompt.len() - 1]
        };
        order.sort_by_key(|&index| (prefill_tokens(index), requests[index].prompt.last()));

        let mut groups: Vec<Range<usize>> = vec![];
        let same_prompt_runs = order.chunk_by(|&a, &b| requests[a].prompt == requests[b].prompt);
        for group in same_prompt_runs.flat_map(|run| run.chunks(max_group_size)) {
            let start = groups.last().map_or(0, |last| last.end);
            groups.push(start..start + group.len());
        }

        let prefills: Vec<&[u32]> =
            groups.iter().map(|group| prefill_tokens(order[group.start])).collect();
        let tree = PrefixTree::new(&prefills);
        let mut prefixes = vec![CachedPrefix::default(); tree.nodes.len()];
        for group in 0..groups.len() {
            for node in tree.path(group) {
                prefixes[node].waiting_groups += 1;
            }
        }
        Self { order, groups, next_group: 0, tree, prefixes, is_long_context }
    }

    /// Returns the request indices of the next group, or `None` if the queue is empty.
    pub fn peek_group(&self) -> Option<&[usize]> {
        self.groups.get(self.next_group).map(|group| &self.order[group.clone()])
    }

    /// Removes the next group, and adds to `batch` the part of its prompt that is not cached yet.
    /// Returns a new slot that continues the prompt, for the group to decode into.
    pub fn prefill_group(&mut self, batch: &mut TokenBatch, slots: &mut KvSlots) -> usize {
        let path = self.tree.path(self.next_group);
        self.next_group += 1;

        let mut parent = None;
        for &node in &path {
            let prefix = &mut self.prefixes[node];
            if prefix.slot.is_none() {
                let slot = slots.open(parent, self.is_long_context);
                batch.push(slots, slot, self.tree.nodes[node].tokens);
                prefix.slot = Some(slot);
            }
            parent = prefix.slot;
        }
        let decode_slot = slots.open(parent, self.is_long_context);

        for node in path {
            let prefix = &mut self.prefixes[node];
            prefix.waiting_groups -= 1;
            if prefix.waiting_groups == 0
                && let Some(slot) = prefix.slot
            {
                slots.release(slot);
            }
        }
        decode_slot
    }
}
