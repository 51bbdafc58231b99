//! Holds what all parts of the decoder share during one forward or backward pass.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::Result;
use candle_core::Tensor;

use crate::model::backend::Backend;
use crate::model::batch::TokenBatch;
use crate::model::network::LoraDropout;
use crate::model::safetensors::Tensors;

/// The inputs and settings that stay the same for every layer during one pass over a batch.
pub struct PassContext<'a, B: Backend> {
    pub backend: &'a B,
    pub batch: &'a TokenBatch,
    /// The rows of the batch whose final hidden state is wanted. Once the last keys, values and
    /// states have been cached, the decoder goes on with only these rows.
    pub output_rows: &'a [usize],
    /// For each of the decoder's RoPEs, every token's cosines and then its sines.
    pub rope_tables: Vec<B::Matrix>,
    /// Each layer's own embedding of every token, in a model that has such embeddings.
    pub per_layer_inputs: Vec<B::Matrix>,
    pub settings: PassSettings,
}

/// The default is a pass that only scores whole sequences.
#[derive(Clone, Copy, Default)]
pub struct PassSettings {
    /// Whether the base weights get gradients. An adapter's weights always do.
    pub train_all_weights: bool,
    pub dropout: Option<LoraDropout>,
    /// Whether a later batch may continue this one.
    pub keeps_cache: bool,
    /// Whether a `SavedActivation` is rounded.
    pub saves_in_bf16: bool,
}

/// The gradients that a backward pass collects, apart from that of the residual stream.
pub struct PassGrads<'a, B: Backend> {
    pub weights: &'a mut Tensors,
    /// By layer, the gradients of keys and values from the later layers that share them.
    pub shared_kv: BTreeMap<usize, [B::Matrix; 2]>,
    /// The gradients of `per_layer_inputs`, the last layer's first.
    pub per_layer_inputs: Vec<B::Matrix>,
}

impl<B: Backend> PassContext<'_, B> {
    /// Returns `factor · x`. Most models have a factor of 1, which costs nothing.
    pub fn scale(&self, x: B::Matrix, factor: f32) -> Result<B::Matrix> {
        if factor == 1.0 { Ok(x) } else { self.backend.scale(x, factor) }
    }

    /// Selects the output rows of `x`, which has all the rows of the batch.
    pub fn to_output_rows(&self, x: B::Matrix) -> Result<B::Matrix> {
        if self.outputs_every_row() {
            Ok(x)
        } else {
            self.backend.select_rows(&x, self.output_rows)
        }
    }

    /// Puts the output rows back among all rows, with zeros in the others.
    pub fn to_all_rows(&self, x: B::Matrix, columns: usize) -> Result<B::Matrix> {
        if self.outputs_every_row() {
            return Ok(x);
        }
        let zeros = self.backend.zeros(self.batch.tokens.len(), columns)?;
        self.backend.add_rows(&x, self.output_rows, zeros)
    }

    fn outputs_every_row(&self) -> bool {
        self.output_rows.iter().copied().eq(0..self.batch.tokens.len())
    }
}

/// Adds `grad` to the gradient of the weight `name`, which starts at zero.
pub fn accumulate_grad(grads: &mut Tensors, name: String, grad: Tensor) -> Result<()> {
    match grads.entry(name) {
        Entry::Occupied(mut sum) => *sum.get_mut() = (sum.get() + grad)?,
        Entry::Vacant(entry) => {
            entry.insert(grad);
        }
    }
    Ok(())
}

/// Adds each row of `grad_rows` to the gradient of its token's row in the table `name`.
pub fn accumulate_embedding_grad<B: Backend>(
    pass: &PassContext<B>,
    name: String,
    [vocab_size, width]: [usize; 2],
    grad_rows: &B::Matrix,
    grads: &mut Tensors,
) -> Result<()> {
    let backend = pass.backend;
    let rows: Vec<usize> = pass.batch.tokens.iter().map(|&token| token as usize).collect();
    let grad = backend.add_rows(grad_rows, &rows, backend.zeros(vocab_size, width)?)?;
    accumulate_grad(grads, name, backend.to_tensor(&grad)?)
}
