//! The delta rule's backward pass over a batch. It keeps one state for each chunk of tokens.
//!
//! A head first runs forwards again, to get those states. It then takes the chunks in reverse, and
//! hands the gradient of each segment's first state to the segment's parent.

use std::ops::Range;

use rayon::prelude::*;

use super::chunk::{Chunk, ChunkGrads};
use super::head::{HeadInputs, HeadState};
use crate::model::backend::cpu::kernels::microkernel::Microkernel;
use crate::model::backend::cpu::kernels::rowwise;
use crate::model::backend::cpu::support::matrix::{Matrix, SharedOutput};
use crate::model::backend::cpu::support::threads::ParForEach;
use crate::model::backend::recurrent::{DeltaRuleGrads, DeltaRuleInputs};
use crate::model::batch::TokenBatch;
use crate::model::config::DeltaNetConfig;

const CHUNK_TOKENS: usize = 32;

pub fn delta_rule_backward(
    microkernel: &'static Microkernel,
    config: &DeltaNetConfig,
    batch: &TokenBatch,
    inputs: DeltaRuleInputs<Matrix>,
    dy: &Matrix,
) -> DeltaRuleGrads<Matrix> {
    let (keys, values, heads) = (config.key_size(), config.value_size(), config.num_value_heads);
    let mut grads = [keys, keys, values, heads, heads, heads]
        .map(|columns| Matrix::zeros_in_parallel(dy.rows(), columns));
    let outputs = grads.each_mut().map(SharedOutput::new);
    (0..config.num_key_heads).into_par_iter().par_for_each(|key_head| {
        // SAFETY: no other task has the columns of this key head, or those of its value heads.
        let add = |out: &SharedOutput, row, columns: Range<usize>, grad: &[f32]| unsafe {
            rowwise::add(out.part_of_row(row, columns), grad);
        };
        let [dq, dk, dv, da, db, da_log] = &outputs;
        for index in key_head * config.num_groups()..(key_head + 1) * config.num_groups() {
            let head = HeadInputs::new(config, inputs, index);
            head_backward(microkernel, &head, batch, dy, |rows, chunk| {
                for (token, row) in rows.enumerate() {
                    let gates = head.gates[row];
                    let d_log_decay = chunk.log_decay[token];
                    let own = index..index + 1;
                    add(dq, row, head.key_columns(), chunk.q.row(token));
                    add(dk, row, head.key_columns(), chunk.k.row(token));
                    add(dv, row, head.value_columns(), chunk.v.row(token));
                    add(da, row, own.clone(), &[d_log_decay * gates.log_decay_grad]);
                    add(
                        db,
                        row,
                        own.clone(),
                        &[chunk.beta[token] * gates.beta * (1.0 - gates.beta)],
                    );
                    add(da_log, row, own, &[d_log_decay * gates.log_decay]);
                }
            });
        }
    });
    let [q, k, v, a, b, a_log] = grads;
    DeltaRuleGrads { qkv: [q, k, v], a, b, a_log }
}

/// Calls `visit` with the rows and the gradients of each chunk of one head.
fn head_backward(
    microkernel: &'static Microkernel,
    head: &HeadInputs,
    batch: &TokenBatch,
    dy: &Matrix,
    mut visit: impl FnMut(Range<usize>, &ChunkGrads),
) {
    let DeltaNetConfig { key_head_dim, value_head_dim, .. } = *head.config;
    let mut errors = Matrix::scratch(dy.rows(), value_head_dim);
    let mut states: Vec<HeadState> = vec![];
    let mut segment_chunks = vec![];
    for segment in &batch.segments {
        let state = head.start_segment(batch, segment, &mut states);
        let chunks = segment.rows.clone().step_by(CHUNK_TOKENS).map(|first| {
            let rows = first..segment.rows.end.min(first + CHUNK_TOKENS);
            let first_state = state.transposed(head.config);
            state.advance(head, rows.clone(), |row, columns, step| {
                errors.row_mut(row)[columns.clone()].copy_from_slice(&step.error[..columns.len()]);
            });
            (rows, first_state)
        });
        segment_chunks.push(Vec::from_iter(chunks));
    }

    let mut state_grads: Vec<Option<Matrix>> = vec![None; batch.segments.len()];
    let zeros = || Matrix::zeros(value_head_dim, key_head_dim);
    for (segment, chunks) in batch.segments.iter().zip(segment_chunks).rev() {
        let mut state_grad = state_grads[segment.slot].take().unwrap_or_else(zeros);
        for (rows, first_state) in chunks.into_iter().rev() {
            let chunk = Chunk::new(microkernel, head, rows.clone(), first_state, &errors);
            visit(rows, &chunk.backward(dy, &mut state_grad));
        }
        if let Some(parent) = batch.previous_slot(segment) {
            rowwise::add(
                state_grads[parent].get_or_insert_with(zeros).data_mut(),
                state_grad.data(),
            );
        }
    }
}
