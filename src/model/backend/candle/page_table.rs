//! Gives the tokens of each slot of the KV cache their rows in its pools, a page at a time.

use crate::model::batch::BatchSegment;

pub const PAGE_TOKENS: usize = 16;

/// A token has the same row in the pools of all layers.
#[derive(Default)]
pub struct PageTable {
    /// For each slot, its pages in order.
    slot_pages: Vec<Vec<usize>>,
    /// The pages that were used before, and are free again.
    free_pages: Vec<usize>,
    /// The number of pages that have ever been given out.
    num_pages: usize,
}

impl PageTable {
    /// Returns how many rows a pool needs.
    pub fn num_rows(&self) -> usize {
        self.num_pages * PAGE_TOKENS
    }

    /// Returns the row of the token at `index` in `slot`.
    pub fn row(&self, slot: usize, index: usize) -> usize {
        self.slot_pages[slot][index / PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS
    }

    /// Gives the segment's slot exactly the pages that it needs once the segment is in it.
    pub fn make_room(&mut self, segment: &BatchSegment) {
        self.slot_pages.resize(self.slot_pages.len().max(segment.slot + 1), vec![]);
        let needed = (segment.cached_len + segment.rows.len()).div_ceil(PAGE_TOKENS);
        let pages = &mut self.slot_pages[segment.slot];
        self.free_pages.extend(pages.drain(needed.min(pages.len())..));
        while pages.len() < needed {
            let page = self.free_pages.pop().unwrap_or(self.num_pages);
            self.num_pages = self.num_pages.max(page + 1);
            pages.push(page);
        }
    }

    pub fn free_slot(&mut self, slot: usize) {
        self.free_pages
            .extend(self.slot_pages.get_mut(slot).map(std::mem::take).unwrap_or_default());
    }
}
