//! Requests that have not started, and the prompts that they will share.

use std::ops::Range;

use super::GenerationRequest;
use crate::model::batch::{Batch, KvSlots};
use crate::model::prefix_tree::PrefixTree;

pub struct Queue<'a> {
    /// Requests in the order of their prompts, so that those with a common prefix start together.
    order: Vec<usize>,
    /// Runs of `order` with one prompt.
    groups: Vec<Range<usize>>,
    started: usize,
    /// Each group's prompt but for its last token, which the group's own slot takes.
    tree: PrefixTree<'a>,
    /// For each node: its slot once it has been read, and how many groups have yet to build on it.
    nodes: Vec<(Option<usize>, usize)>,
}

impl<'a> Queue<'a> {
    pub fn new(requests: &[GenerationRequest<'a>], largest_group: usize) -> Self {
        let stem = |request: usize| &requests[request].prompt[..requests[request].prompt.len() - 1];
        let mut order: Vec<usize> = (0..requests.len()).collect();
        order.sort_by_key(|&request| (stem(request), requests[request].prompt.last()));
        let mut groups: Vec<Range<usize>> = vec![];
        let runs = order.chunk_by(|&a, &b| requests[a].prompt == requests[b].prompt);
        for group in runs.flat_map(|run| run.chunks(largest_group)) {
            let start = groups.last().map_or(0, |last| last.end);
            groups.push(start..start + group.len());
        }

        let stems: Vec<&[u32]> = groups.iter().map(|group| stem(order[group.start])).collect();
        let tree = PrefixTree::new(&stems);
        let mut nodes = vec![(None, 0); tree.nodes.len()];
        (0..groups.len()).flat_map(|group| tree.path(group)).for_each(|node| nodes[node].1 += 1);
        Self { order, groups, started: 0, tree, nodes }
    }

    /// The requests of the next group.
    pub fn peek(&self) -> Option<&[usize]> {
        self.groups.get(self.started).map(|group| &self.order[group.clone()])
    }

    /// Adds what is still unread of the next group's prompt to `batch`, and opens a slot after it.
    pub fn start(&mut self, batch: &mut Batch, slots: &mut KvSlots) -> usize {
        let path = self.tree.path(self.started);
        self.started += 1;
        let mut parent = None;
        for &node in &path {
            parent = Some(*self.nodes[node].0.get_or_insert_with(|| {
                let slot = slots.open(parent);
                batch.push(slots, slot, self.tree.nodes[node].tokens);
                slot
            }));
        }
        let own = slots.open(parent);
        for node in path {
            self.nodes[node].1 -= 1;
            if let (Some(slot), 0) = self.nodes[node] {
                slots.release(slot);
            }
        }
        own
    }
}
