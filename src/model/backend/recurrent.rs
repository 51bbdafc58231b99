//! The two operations of Gated DeltaNet that carry a state from token to token.
//!
//! The convolution works on each column alone, over a token and the `K - 1` before it:
//!
//! ```text
//! sum[t] = Σ weight[tap] * x[t - (K - 1) + tap]        x is 0 before a sequence starts
//! y[t]   = silu(sum[t])
//! ```
//!
//! The delta rule gives each value head a `[key_head_dim, value_head_dim]` state, which starts at 0:
//!
//! ```text
//! log_decay = -exp(a_log) * softplus(a + dt_bias)
//! state    *= exp(log_decay)
//! error     = v - stateᵀ · k
//! update    = sigmoid(b) * error
//! state    += k · updateᵀ
//! y         = stateᵀ · q
//! ```
//!
//! Each slot of `model/batch.rs` has the states after its last token. A new slot starts from a copy
//! of its parent's, and in the backward pass the children's gradients add up there.

use std::collections::HashMap;

use anyhow::Result;

use crate::model::batch::TokenBatch;

/// The states of all Gated DeltaNet layers, and the operations on them.
///
/// The backward passes need segment `n` of the batch to fill slot `n`, as it does in training.
pub trait RecurrentCache<Matrix> {
    /// Lays out a batch. It must be called once for each batch, before the other methods.
    fn prepare(&mut self, batch: &TokenBatch) -> Result<()>;
    /// Gives up the memory of a slot that is no longer used.
    fn free_slot(&mut self, slot: usize);
    /// Forgets a layer's states, when no later batch will continue them.
    fn clear_layer(&mut self, layer: usize);

    /// Convolves `x`, `[tokens, conv_size]`, with `weight`, `[K, conv_size]`.
    fn convolve(
        &mut self,
        batch: &TokenBatch,
        layer: usize,
        x: &Matrix,
        weight: &Matrix,
    ) -> Result<Matrix>;
    /// Returns `[d_sum, dx]`.
    fn convolve_backward(&mut self, x: &Matrix, weight: &Matrix, dy: Matrix)
    -> Result<[Matrix; 2]>;

    /// Returns `y`, which has the shape of `v`.
    fn delta_rule(
        &mut self,
        batch: &TokenBatch,
        layer: usize,
        inputs: DeltaRuleInputs<Matrix>,
    ) -> Result<Matrix>;
    fn delta_rule_backward(
        &mut self,
        batch: &TokenBatch,
        inputs: DeltaRuleInputs<Matrix>,
        dy: &Matrix,
    ) -> Result<DeltaRuleGrads<Matrix>>;
}

pub struct DeltaRuleInputs<'a, Matrix> {
    /// `q` and `k` are `[tokens, key_size]`, and `v` is `[tokens, value_size]`.
    pub qkv: &'a [Matrix; 3],
    /// `a` and `b` are `[tokens, num_value_heads]`.
    pub a: &'a Matrix,
    pub b: &'a Matrix,
    /// `a_log` and `dt_bias` are `[1, num_value_heads]`.
    pub a_log: &'a Matrix,
    pub dt_bias: &'a Matrix,
}

impl<Matrix> Clone for DeltaRuleInputs<'_, Matrix> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Matrix> Copy for DeltaRuleInputs<'_, Matrix> {}

/// The gradients of `DeltaRuleInputs`. That of `dt_bias` is the sum of the rows of `a`.
pub struct DeltaRuleGrads<Matrix> {
    pub qkv: [Matrix; 3],
    pub a: Matrix,
    pub b: Matrix,
    /// This has a row for each token, and their sum is the gradient.
    pub a_log: Matrix,
}

/// Where the convolution finds one of a token's inputs.
#[derive(Clone, Copy)]
pub enum ConvInput {
    /// It lies before the start of the sequence.
    Zero,
    /// It is a row of this batch.
    Row(usize),
    /// It is one of the last `K - 1` inputs that a slot kept from earlier batches, the oldest first.
    Kept { slot: usize, index: usize },
}

/// The `K` inputs of each token of a batch.
#[derive(Default)]
pub struct ConvLayout {
    kernel_size: usize,
    /// `[tokens, K]`
    pub inputs: Vec<ConvInput>,
}

impl ConvLayout {
    pub fn new(batch: &TokenBatch, kernel_size: usize) -> Self {
        let mut layout = Self { kernel_size, inputs: vec![] };
        let mut last_row_of_slot = HashMap::new();
        for segment in &batch.segments {
            let mut window: Vec<ConvInput> = match batch.previous_slot(segment) {
                None => vec![ConvInput::Zero; kernel_size - 1],
                Some(slot) => match last_row_of_slot.get(&slot) {
                    Some(&row) => layout.inputs_of(row)[1..].to_vec(),
                    None => {
                        (0..kernel_size - 1).map(|index| ConvInput::Kept { slot, index }).collect()
                    }
                },
            };
            window.extend(segment.rows.clone().map(ConvInput::Row));
            layout.inputs.extend(window.windows(kernel_size).flatten());
            last_row_of_slot.insert(segment.slot, segment.rows.end - 1);
        }
        layout
    }

    pub fn inputs_of(&self, row: usize) -> &[ConvInput] {
        &self.inputs[row * self.kernel_size..][..self.kernel_size]
    }

    /// Returns, for each row of the batch, the indices in `inputs` that name it.
    pub fn readers(&self) -> Vec<Vec<usize>> {
        let mut readers = vec![vec![]; self.inputs.len() / self.kernel_size];
        for (index, input) in self.inputs.iter().enumerate() {
            if let ConvInput::Row(row) = *input {
                readers[row].push(index);
            }
        }
        readers
    }

    /// Returns the rows whose input at `tap` is a row of the batch, and those inputs.
    pub fn rows_at_tap(&self, tap: usize) -> (Vec<usize>, Vec<usize>) {
        let at_tap = self.inputs.iter().skip(tap).step_by(self.kernel_size).enumerate();
        let pairs = at_tap.filter_map(|(row, input)| match *input {
            ConvInput::Row(input) => Some((row, input)),
            _ => None,
        });
        pairs.unzip()
    }
}
