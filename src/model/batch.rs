//! What the decoder reads: a flat run of tokens, cut into segments. There is no padding.
//!
//! Keys and values live in numbered slots. A segment appends its tokens to one slot, and attends to
//! that slot and to the slots of its ancestors, so a prefix that many sequences share is held once.

use std::ops::Range;

#[derive(Default)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub positions: Vec<usize>,
    pub segments: Vec<Segment>,
    spans: Vec<SlotSpan>,
}

pub struct Segment {
    pub slot: usize,
    /// Its tokens in the batch.
    pub rows: Range<usize>,
    /// The tokens that its slot held before. Zero means that the slot starts afresh.
    pub cached_len: usize,
    spans: Range<usize>,
}

/// The first `length` tokens of a slot.
#[derive(Clone, Copy)]
pub struct SlotSpan {
    pub slot: usize,
    pub length: usize,
}

impl Batch {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.segments.clear();
        self.spans.clear();
    }

    /// Appends `tokens` to `slot`, and returns their rows.
    pub fn push(&mut self, slots: &mut KvSlots, slot: usize, tokens: &[u32]) -> Range<usize> {
        let stored = slots.slots[slot].length;
        slots.slots[slot].length += tokens.len();
        let first_span = self.spans.len();
        let lineage = std::iter::successors(Some(slot), |&slot| slots.slots[slot].parent);
        self.spans.extend(lineage.map(|slot| SlotSpan { slot, length: slots.slots[slot].length }));
        self.spans[first_span..].reverse();

        let end: usize = self.spans[first_span..].iter().map(|span| span.length).sum();
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        self.positions.extend(end - tokens.len()..end);
        let spans = first_span..self.spans.len();
        self.segments.push(Segment { slot, rows: rows.clone(), cached_len: stored, spans });
        rows
    }

    /// All that a segment can see, in order of position. Its own tokens come last.
    pub fn context(&self, segment: &Segment) -> &[SlotSpan] {
        &self.spans[segment.spans.clone()]
    }

    pub fn context_length(&self, segment: &Segment) -> usize {
        self.positions[segment.rows.end - 1] + 1
    }
}

/// Which slots are in use, and which slot each continues.
#[derive(Default)]
pub struct KvSlots {
    slots: Vec<Slot>,
    free: Vec<usize>,
}

struct Slot {
    parent: Option<usize>,
    length: usize,
    /// Its children, and its opener until that releases it.
    holders: usize,
}

impl KvSlots {
    /// An empty slot that continues `parent`, which must not grow from here on.
    pub fn open(&mut self, parent: Option<usize>) -> usize {
        if let Some(parent) = parent {
            self.slots[parent].holders += 1;
        }
        let slot = Slot { parent, length: 0, holders: 1 };
        if let Some(index) = self.free.pop() {
            self.slots[index] = slot;
            return index;
        }
        self.slots.push(slot);
        self.slots.len() - 1
    }

    /// Gives a slot up. It is reused once no child needs it.
    pub fn release(&mut self, slot: usize) {
        let mut next = Some(slot);
        while let Some(index) = next {
            self.slots[index].holders -= 1;
            if self.slots[index].holders > 0 {
                return;
            }
            self.free.push(index);
            next = self.slots[index].parent;
        }
    }
}
