//! One value head's inputs and state, and the delta rule on them, token by token.

use std::array::from_fn;
use std::ops::Range;

use crate::model::backend::cpu::kernels::rowwise::{dot, exp};
use crate::model::backend::cpu::support::isa::{LANES, vectorised};
use crate::model::backend::cpu::support::matrix::Matrix;
use crate::model::backend::recurrent::DeltaRuleInputs;
use crate::model::batch::{BatchSegment, TokenBatch};
use crate::model::config::DeltaNetConfig;

/// One value head's view of the delta rule's inputs.
pub struct HeadInputs<'a> {
    pub config: &'a DeltaNetConfig,
    qkv: &'a [Matrix; 3],
    head: usize,
    /// There is one entry for each row of the batch.
    pub gates: Vec<TokenGates>,
}

/// The scalars of one token in one head.
#[derive(Clone, Copy)]
pub struct TokenGates {
    pub log_decay: f32,
    /// `∂log_decay / ∂a`
    pub log_decay_grad: f32,
    /// `sigmoid(b)`
    pub beta: f32,
    q_dot_k: f32,
}

/// A head's state, as `[value_head_dim / LANES, key_head_dim, LANES]`.
///
/// Its columns do not affect each other, so a panel of them stays in the L1 cache for a whole segment.
#[derive(Clone, Default)]
pub struct HeadState(Vec<[f32; LANES]>);

/// What one token gives in one panel of columns.
pub struct StepOutput {
    pub error: [f32; LANES],
    pub y: [f32; LANES],
}

fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

impl<'a> HeadInputs<'a> {
    pub fn new(
        config: &'a DeltaNetConfig,
        inputs: DeltaRuleInputs<'a, Matrix>,
        head: usize,
    ) -> Self {
        let mut view = Self { config, qkv: inputs.qkv, head, gates: vec![] };
        let rate = inputs.a_log.row(0)[head].exp();
        let gates = (0..inputs.a.rows()).map(|row| {
            let shifted = inputs.a.row(row)[head] + inputs.dt_bias.row(0)[head];
            let softplus = shifted.max(0.0) + (-shifted.abs()).exp().ln_1p();
            TokenGates {
                log_decay: -rate * softplus,
                log_decay_grad: -rate * sigmoid(shifted),
                beta: sigmoid(inputs.b.row(row)[head]),
                q_dot_k: dot(view.q(row), view.k(row)),
            }
        });
        view.gates = gates.collect();
        view
    }

    /// Returns the head's columns in `q` and in `k`.
    pub fn key_columns(&self) -> Range<usize> {
        let first = self.head / self.config.num_groups() * self.config.key_head_dim;
        first..first + self.config.key_head_dim
    }

    /// Returns the head's columns in `v` and in `y`.
    pub fn value_columns(&self) -> Range<usize> {
        self.head * self.config.value_head_dim..(self.head + 1) * self.config.value_head_dim
    }

    pub fn q(&self, row: usize) -> &'a [f32] {
        &self.qkv[0].row(row)[self.key_columns()]
    }

    pub fn k(&self, row: usize) -> &'a [f32] {
        &self.qkv[1].row(row)[self.key_columns()]
    }

    /// Gives a segment's slot the state that its first token continues, and returns that state.
    pub fn start_segment<'s>(
        &self,
        batch: &TokenBatch,
        segment: &BatchSegment,
        slots: &'s mut Vec<HeadState>,
    ) -> &'s mut HeadState {
        slots.resize_with(slots.len().max(segment.slot + 1), HeadState::default);
        let previous = batch.previous_slot(segment);
        if previous != Some(segment.slot) {
            let mut state = std::mem::take(&mut slots[segment.slot].0);
            state.clear();
            state.extend(previous.iter().flat_map(|&slot| &slots[slot].0));
            let panels = self.config.value_head_dim.div_ceil(LANES);
            state.resize(panels * self.config.key_head_dim, [0.0; LANES]);
            slots[segment.slot].0 = state;
        }
        &mut slots[segment.slot]
    }
}

impl HeadState {
    /// Applies the tokens at `rows`. `visit` gets each row, with each panel's columns in the head.
    #[inline(always)]
    pub fn advance(
        &mut self,
        head: &HeadInputs,
        rows: Range<usize>,
        mut visit: impl FnMut(usize, Range<usize>, StepOutput),
    ) {
        let DeltaNetConfig { key_head_dim, value_head_dim, .. } = *head.config;
        for (index, panel) in self.0.chunks_exact_mut(key_head_dim).enumerate() {
            let columns = index * LANES..value_head_dim.min((index + 1) * LANES);
            for row in rows.clone() {
                let mut v = [0.0; LANES];
                let head_values = &head.qkv[2].row(row)[head.value_columns()];
                v[..columns.len()].copy_from_slice(&head_values[columns.clone()]);
                visit(
                    row,
                    columns.clone(),
                    step(panel, head.q(row), head.k(row), v, head.gates[row]),
                );
            }
        }
    }

    /// Returns the state as `[value_head_dim, key_head_dim]`.
    pub fn transposed(&self, config: &DeltaNetConfig) -> Matrix {
        let mut transposed = Matrix::scratch(config.value_head_dim, config.key_head_dim);
        for column in 0..config.value_head_dim {
            let panel = &self.0[column / LANES * config.key_head_dim..];
            for (value, lanes) in transposed.row_mut(column).iter_mut().zip(panel) {
                *value = lanes[column % LANES];
            }
        }
        transposed
    }
}

/// Applies one token to a panel of the state. Both products read the old state, in one pass.
fn step(
    panel: &mut [[f32; LANES]],
    q: &[f32],
    k: &[f32],
    v: [f32; LANES],
    gates: TokenGates,
) -> StepOutput {
    vectorised(
        #[inline(always)]
        || {
            let decay = exp(gates.log_decay);
            let mut by_q = [0.0; LANES];
            let mut by_k = [0.0; LANES];
            for ((state, q), k) in panel.iter().zip(q).zip(k) {
                by_q = from_fn(|lane| by_q[lane] + q * state[lane]);
                by_k = from_fn(|lane| by_k[lane] + k * state[lane]);
            }
            let error: [f32; LANES] = from_fn(|lane| v[lane] - decay * by_k[lane]);
            let update: [f32; LANES] = from_fn(|lane| gates.beta * error[lane]);
            for (state, &k) in panel.iter_mut().zip(k) {
                // This keeps the compiler from vectorising across rows, with gathers and scatters.
                std::hint::black_box(());
                *state = from_fn(|lane| decay * state[lane] + k * update[lane]);
            }
            StepOutput {
                error,
                y: from_fn(|lane| decay * by_q[lane] + gates.q_dot_k * update[lane]),
            }
        },
    )
}
