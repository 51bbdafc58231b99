//! Groups a batch's segments into padded blocks, and builds the indices and masks for attending them.

use std::cmp::Reverse;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::index_tensor;
use crate::model::batch::{BatchSegment, TokenBatch};
use crate::model::config::AttentionConfig;

/// candle reads this index as a row of zeros, and skips it when adding.
const PADDING_INDEX: usize = u32::MAX as usize;
/// The most attention scores held at once, unless one segment alone has more.
const MAX_SCORES: usize = 1 << 27;

/// The indices for one batch, which all layers with the same `config` share.
pub struct BatchLayout {
    pub config: AttentionConfig,
    /// The pool row for each element of the batch's keys, `[tokens, num_kv_heads * head_dim]`.
    pub write_rows: Tensor,
    pub blocks: Vec<PaddedBlock>,
    /// For each row of the batch, its index among the padded queries of all blocks.
    pub unpad_rows: Tensor,
}

/// Segments that attend together, padded to one query length and one context length.
pub struct PaddedBlock {
    pub num_segments: usize,
    /// The batch row of each query, `[segments * query_len]`.
    pub query_rows: Tensor,
    /// The pool row of each key, `[segments * context_len]`.
    pub key_rows: Tensor,
    /// `[segments, 1, group_rows, context_len]`: 0 where a key is visible, and otherwise -∞.
    pub mask: Tensor,
}

/// What a layout is built from.
pub struct LayoutBuilder<'a> {
    pub config: AttentionConfig,
    pub batch: &'a TokenBatch,
    /// For each slot, the pool rows of its tokens in order. They include the batch's tokens.
    pub slot_rows: &'a [Vec<usize>],
    pub device: &'a Device,
}

impl LayoutBuilder<'_> {
    /// `pool_rows` has the pool row of each token of the batch.
    pub fn build(&self, pool_rows: &[usize]) -> Result<BatchLayout> {
        let write_rows = index_tensor(pool_rows.iter().copied(), self.device)?
            .unsqueeze(1)?
            .broadcast_as((pool_rows.len(), self.config.kv_size()))?
            .contiguous()?;

        let mut segments: Vec<&BatchSegment> = self.batch.segments.iter().collect();
        segments.sort_by_key(|segment| Reverse(segment.rows.len()));
        let mut blocks = vec![];
        let mut unpad_rows = vec![0; self.batch.tokens.len()];
        let mut padded_len = 0;
        for group in self.group_segments(&segments) {
            let query_len = group[0].rows.len();
            for segment in group {
                for (row, padded_row) in segment.rows.clone().zip(padded_len..) {
                    unpad_rows[row] = padded_row;
                }
                padded_len += query_len;
            }
            blocks.push(self.build_block(group)?);
        }
        let unpad_rows = index_tensor(unpad_rows, self.device)?;
        Ok(BatchLayout { config: self.config, write_rows, blocks, unpad_rows })
    }

    /// Groups the batch's segments, longest first, into those that share a block.
    fn group_segments<'s>(
        &self,
        longest_first: &'s [&'s BatchSegment],
    ) -> Vec<&'s [&'s BatchSegment]> {
        let max_context_len = self.batch.positions.iter().max().map_or(1, |last| last + 1);
        let mut groups = vec![];
        let mut rest = longest_first;
        while let Some(first) = rest.first() {
            let query_len = first.rows.len();
            // No segment is padded to four times its length or more.
            let similar = rest.partition_point(|segment| 4 * segment.rows.len() > query_len);
            let fitting = MAX_SCORES / (self.config.num_heads * query_len * max_context_len);
            let (group, later) = rest.split_at(similar.min(fitting).max(1));
            groups.push(group);
            rest = later;
        }
        groups
    }

    /// Builds the indices and the mask for `segments`, of which the first must be the longest.
    fn build_block(&self, segments: &[&BatchSegment]) -> Result<PaddedBlock> {
        let Self { config, batch, slot_rows, device } = *self;
        // A segment's keys start at the first position that its first query can see.
        let first_key = |segment: &BatchSegment| {
            config.visible_positions(batch.positions[segment.rows.start]).start
        };
        let num_keys = |segment| batch.context_length(segment) - first_key(segment);
        let query_len = segments[0].rows.len();
        let context_len = segments.iter().copied().map(num_keys).max().unwrap_or(0);
        let mut query_rows = vec![];
        let mut key_rows = vec![];
        let mut visible_keys = vec![];
        for (index, segment) in segments.iter().enumerate() {
            query_rows.extend(segment.rows.clone());
            query_rows.resize((index + 1) * query_len, PADDING_INDEX);
            let skipped = first_key(segment);
            let spans = batch.context_spans(segment).iter();
            key_rows
                .extend(spans.flat_map(|span| &slot_rows[span.slot][..span.length]).skip(skipped));
            key_rows.resize((index + 1) * context_len, PADDING_INDEX);
            for _ in 0..config.num_kv_groups() {
                for &position in &batch.positions[segment.rows.clone()] {
                    let visible = config.visible_positions(position);
                    visible_keys.push(visible.start - skipped..visible.end - skipped);
                }
                // A padding query sees the first key, since a softmax over no keys is NaN.
                visible_keys.resize(visible_keys.len().next_multiple_of(query_len), 0..1);
            }
        }
        let by_query = (segments.len(), 1, (), 1);
        let starts = index_tensor(visible_keys.iter().map(|keys| keys.start), device)?;
        let ends = index_tensor(visible_keys.iter().map(|keys| keys.end), device)?;
        let keys = index_tensor(0..context_len, device)?;
        let is_visible = (keys.broadcast_ge(&starts.reshape(by_query)?)?
            * keys.broadcast_lt(&ends.reshape(by_query)?)?)?;
        Ok(PaddedBlock {
            num_segments: segments.len(),
            query_rows: index_tensor(query_rows, device)?,
            key_rows: index_tensor(key_rows, device)?,
            mask: is_visible.to_dtype(DType::F32)?.log()?,
        })
    }
}
