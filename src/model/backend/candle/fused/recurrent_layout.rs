//! Builds the tables by which `cuda/conv.cu` and `cuda/delta_rule.cu` find their way through a batch.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::launch::WARP;
use crate::model::backend::candle::row_map::{PADDING_ROW, RowMap, index_tensor};
use crate::model::backend::recurrent::{ConvInput, ConvLayout};
use crate::model::batch::TokenBatch;

/// The numbers in one `Segment` of `cuda/conv.cu`.
const SEGMENT_FIELDS: usize = 7;

pub struct RecurrentLayout {
    /// One more than the largest slot that the batch appends to.
    pub num_slots: usize,
    /// How many chunks of up to `WARP` tokens the segments are cut into for the backward pass.
    pub num_chunks: usize,
    /// The input of each tap of each token.
    pub conv_inputs: Tensor,
    /// The same, with padding in place of every input that is not a row of the batch.
    pub conv_rows: RowMap,
    /// `[segments, SEGMENT_FIELDS]`, with the segments of each wave together.
    pub segments: Tensor,
    /// The parts of `segments` that can each run at once. A segment's parent is in an earlier wave.
    pub waves: Vec<Tensor>,
    /// The slots of each segment's children in the batch.
    pub children: Tensor,
}

impl RecurrentLayout {
    pub fn new(batch: &TokenBatch, kernel_size: usize, device: &Device) -> Result<Self> {
        let mut wave_of_slot = HashMap::new();
        let mut children_of_slot: HashMap<usize, Vec<usize>> = HashMap::new();
        for segment in &batch.segments {
            let parent =
                batch.previous_slot(segment).filter(|slot| wave_of_slot.contains_key(slot));
            wave_of_slot.insert(segment.slot, parent.map_or(0, |slot| wave_of_slot[&slot] + 1));
            if let Some(parent) = parent {
                children_of_slot.entry(parent).or_default().push(segment.slot);
            }
        }
        let mut sorted = Vec::from_iter(&batch.segments);
        sorted.sort_by_key(|segment| wave_of_slot[&segment.slot]);

        // A tensor cannot be empty, so `children` starts with an entry that no segment names.
        let (mut records, mut children, mut num_chunks) = (vec![], vec![0], 0);
        for segment in &sorted {
            let previous = batch.previous_slot(segment).unwrap_or(PADDING_ROW);
            records.extend([
                segment.rows.start,
                segment.rows.end,
                previous,
                segment.slot,
                num_chunks,
                children.len(),
            ]);
            children.extend(children_of_slot.get(&segment.slot).into_iter().flatten());
            records.push(children.len());
            num_chunks += segment.rows.len().div_ceil(WARP);
        }
        let segments = index_tensor(records, device)?.reshape(((), SEGMENT_FIELDS))?;
        let mut waves = vec![];
        let mut first = 0;
        for wave in sorted.chunk_by(|a, b| wave_of_slot[&a.slot] == wave_of_slot[&b.slot]) {
            waves.push(segments.narrow(0, first, wave.len())?);
            first += wave.len();
        }

        let inputs = ConvLayout::new(batch, kernel_size).inputs;
        let code = |input: &ConvInput| match *input {
            ConvInput::Row(row) => row,
            ConvInput::Zero => PADDING_ROW,
            ConvInput::Kept { slot, index } => PADDING_ROW - 1 - (slot * (kernel_size - 1) + index),
        };
        let row =
            |input: &ConvInput| if let ConvInput::Row(row) = *input { row } else { PADDING_ROW };
        Ok(Self {
            num_slots: wave_of_slot.keys().max().map_or(0, |slot| slot + 1),
            num_chunks,
            conv_inputs: index_tensor(inputs.iter().map(code), device)?,
            conv_rows: RowMap::new(inputs.iter().map(row).collect(), device)?,
            segments,
            waves,
            children: index_tensor(children, device)?,
        })
    }
}
