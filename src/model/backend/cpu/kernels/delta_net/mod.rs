//! Gated DeltaNet's convolution and delta rule, which `backend/recurrent.rs` defines.
//!
//! The forward pass goes token by token, so that its bytes do not depend on where a shared prefix
//! ends or a batch is cut. The backward pass goes chunk by chunk, in matrix products.

mod backward;
mod chunk;
mod conv;
mod head;

use std::collections::BTreeMap;

use anyhow::Result;
use rayon::prelude::*;

use self::conv::KeptInputs;
use self::head::{HeadInputs, HeadState};
use super::microkernel::Microkernel;
use crate::model::backend::cpu::support::matrix::{Matrix, SharedOutput};
use crate::model::backend::cpu::support::threads::ParForEach;
use crate::model::backend::recurrent::{
    ConvLayout, DeltaRuleGrads, DeltaRuleInputs, RecurrentCache,
};
use crate::model::batch::TokenBatch;
use crate::model::config::DeltaNetConfig;

/// The CPU's recurrent states, with the layout of the batch that it was last prepared for.
pub struct CpuRecurrentCache {
    microkernel: &'static Microkernel,
    config: DeltaNetConfig,
    layout: ConvLayout,
    layers: BTreeMap<usize, LayerStates>,
}

#[derive(Default)]
struct LayerStates {
    conv: KeptInputs,
    /// These are indexed by `[value head][slot]`.
    heads: Vec<Vec<HeadState>>,
}

impl CpuRecurrentCache {
    pub fn new(microkernel: &'static Microkernel, config: DeltaNetConfig) -> Self {
        Self { microkernel, config, layout: ConvLayout::default(), layers: BTreeMap::new() }
    }
}

impl RecurrentCache<Matrix> for CpuRecurrentCache {
    fn prepare(&mut self, batch: &TokenBatch) -> Result<()> {
        self.layout = ConvLayout::new(batch, self.config.conv_kernel_size);
        Ok(())
    }

    fn free_slot(&mut self, slot: usize) {
        for LayerStates { conv, heads } in self.layers.values_mut() {
            conv.remove(&slot);
            let own = heads.iter_mut().filter_map(|slots| slots.get_mut(slot));
            own.for_each(|state| *state = HeadState::default());
        }
    }

    fn clear_layer(&mut self, layer: usize) {
        self.layers.remove(&layer);
    }

    fn convolve(
        &mut self,
        batch: &TokenBatch,
        layer: usize,
        x: &Matrix,
        weight: &Matrix,
    ) -> Result<Matrix> {
        let kept = &mut self.layers.entry(layer).or_default().conv;
        Ok(conv::forward(&self.layout, batch, kept, x, weight))
    }

    fn convolve_backward(
        &mut self,
        x: &Matrix,
        weight: &Matrix,
        dy: Matrix,
    ) -> Result<[Matrix; 2]> {
        Ok(conv::backward(&self.layout, x, weight, dy))
    }

    fn delta_rule(
        &mut self,
        batch: &TokenBatch,
        layer: usize,
        inputs: DeltaRuleInputs<Matrix>,
    ) -> Result<Matrix> {
        let config = &self.config;
        let heads = &mut self.layers.entry(layer).or_default().heads;
        heads.resize_with(config.num_value_heads, Vec::new);
        let mut y = Matrix::scratch(batch.tokens.len(), config.value_size());
        let out = SharedOutput::new(&mut y);
        heads.par_iter_mut().enumerate().par_for_each(|(index, slots)| {
            let head = HeadInputs::new(config, inputs, index);
            for segment in &batch.segments {
                head.start_segment(batch, segment, slots).advance(
                    &head,
                    segment.rows.clone(),
                    #[inline(always)]
                    |row, columns, step| {
                        let first = head.value_columns().start + columns.start;
                        // SAFETY: no other task has this head's columns.
                        let y = unsafe { out.part_of_row(row, first..first + columns.len()) };
                        y.copy_from_slice(&step.y[..columns.len()]);
                    },
                );
            }
        });
        Ok(y)
    }

    fn delta_rule_backward(
        &mut self,
        batch: &TokenBatch,
        inputs: DeltaRuleInputs<Matrix>,
        dy: &Matrix,
    ) -> Result<DeltaRuleGrads<Matrix>> {
        Ok(backward::delta_rule_backward(self.microkernel, &self.config, batch, inputs, dy))
    }
}
