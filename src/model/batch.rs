//! Lays out the input of one forward pass: a flat run of tokens, cut into segments, with no
//! padding.
//!
//! The KV cache is divided into numbered slots, and a slot may continue a parent slot. A segment
//! appends its tokens to one slot, and attends to that slot and its ancestors. A prefix that many
//! sequences share is therefore computed and cached only once.

use std::ops::Range;

use super::prefix_tree::common_prefix_length;

/// The tokens of one forward pass. Token `n` is row `n` of every activation matrix.
#[derive(Default)]
pub struct TokenBatch {
    pub tokens: Vec<u32>,
    /// The position of each token in its own sequence.
    pub positions: Vec<usize>,
    pub segments: Vec<BatchSegment>,
    /// The contexts of all the segments, one after another.
    spans: Vec<SlotSpan>,
}

/// Consecutive tokens of one sequence, which are appended to one slot of the KV cache.
pub struct BatchSegment {
    pub slot: usize,
    /// The rows of the batch that hold the segment's tokens.
    pub rows: Range<usize>,
    /// How many tokens the slot held before this segment. Zero means that any old contents are
    /// discarded.
    pub cached_len: usize,
    /// Whether the sequence is too long for LongRoPE's short frequencies.
    pub is_long_context: bool,
    /// The part of the batch's `spans` that is this segment's context.
    spans: Range<usize>,
}

/// The first `length` tokens of a slot of the KV cache.
#[derive(Clone, Copy)]
pub struct SlotSpan {
    pub slot: usize,
    pub length: usize,
}

/// A token that may follow one row of a batch, and whose log-probability is wanted.
#[derive(Clone, Copy)]
pub struct RowToken {
    pub row: usize,
    pub token: u32,
}

impl TokenBatch {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.segments.clear();
        self.spans.clear();
    }

    /// Adds a segment that appends `tokens` to `slot`, and returns its rows.
    pub fn push(&mut self, slots: &mut KvSlots, slot: usize, tokens: &[u32]) -> Range<usize> {
        let cached_len = slots.slots[slot].length;
        slots.slots[slot].length += tokens.len();
        let first_span = self.spans.len();
        let lineage = std::iter::successors(Some(slot), |&slot| slots.slots[slot].parent);
        self.spans.extend(lineage.map(|slot| SlotSpan { slot, length: slots.slots[slot].length }));
        self.spans[first_span..].reverse();

        let context_length: usize = self.spans[first_span..].iter().map(|span| span.length).sum();
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        self.positions.extend(context_length - tokens.len()..context_length);
        let spans = first_span..self.spans.len();
        let is_long_context = slots.slots[slot].is_long_context;
        let segment = BatchSegment { slot, rows: rows.clone(), cached_len, is_long_context, spans };
        self.segments.push(segment);
        rows
    }

    /// Returns the spans that a segment attends to, in order of position. Its own slot comes last.
    pub fn context_spans(&self, segment: &BatchSegment) -> &[SlotSpan] {
        &self.spans[segment.spans.clone()]
    }

    /// Returns the slot that holds the token before a segment's first, if there is such a token.
    pub fn previous_slot(&self, segment: &BatchSegment) -> Option<usize> {
        if segment.cached_len > 0 {
            return Some(segment.slot);
        }
        let mut ancestors = self.context_spans(segment).iter().rev().skip(1);
        ancestors.find(|span| span.length > 0).map(|span| span.slot)
    }

    /// Returns how many tokens the segment's last token attends to, including itself.
    pub fn context_length(&self, segment: &BatchSegment) -> usize {
        self.positions[segment.rows.end - 1] + 1
    }
}

/// The allocator of KV cache slots. It only does the bookkeeping: the back end holds the keys and
/// values.
#[derive(Default)]
pub struct KvSlots {
    slots: Vec<SlotState>,
    free: Vec<usize>,
}

/// The bookkeeping for one slot, which is free when `ref_count` is zero.
struct SlotState {
    parent: Option<usize>,
    length: usize,
    /// The number of child slots, plus one until whoever opened the slot releases it.
    ref_count: usize,
    is_long_context: bool,
}

impl KvSlots {
    /// Allocates an empty slot that continues `parent`. The parent must not grow afterwards.
    ///
    /// With LongRoPE, long sequences have other keys than short ones from their first token on. So
    /// `is_long_context` must be the same for a slot and its parent.
    pub fn open(&mut self, parent: Option<usize>, is_long_context: bool) -> usize {
        if let Some(parent) = parent {
            self.slots[parent].ref_count += 1;
        }
        let slot = SlotState { parent, length: 0, ref_count: 1, is_long_context };
        if let Some(index) = self.free.pop() {
            self.slots[index] = slot;
            return index;
        }
        self.slots.push(slot);
        self.slots.len() - 1
    }

    pub fn is_long_context(&self, slot: usize) -> bool {
        self.slots[slot].is_long_context
    }

    /// Forgets all but the first `length` tokens of a slot, which must have no children.
    /// `reusable_length` finds that length.
    pub fn truncate(&mut self, slot: usize, length: usize) {
        self.slots[slot].length = length;
    }

    /// Gives up a slot. It becomes free for reuse once no child slot needs it.
    pub fn release(&mut self, slot: usize) {
        let mut next = Some(slot);
        while let Some(index) = next {
            self.slots[index].ref_count -= 1;
            if self.slots[index].ref_count > 0 {
                return;
            }
            self.free.push(index);
            next = self.slots[index].parent;
        }
    }
}

/// Returns how many of the `cached` tokens of a slot need not be run again for `tokens`.
///
/// A recurrent state cannot be taken back to an earlier token, so it is reused whole or not at all.
pub fn reusable_length(cached: &[u32], tokens: &[u32], is_recurrent: bool) -> usize {
    let shared = common_prefix_length(cached, tokens);
    if is_recurrent && shared < cached.len() { 0 } else { shared }
}
