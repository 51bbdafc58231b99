//! Holds what all parts of the decoder share during one forward or backward pass.

use std::collections::btree_map::Entry;

use anyhow::Result;
use candle_core::Tensor;

use crate::model::batch::TokenBatch;
use crate::model::network::LoraDropout;
use crate::model::safetensors::Tensors;

/// The inputs and settings that stay the same for every layer during one pass over a batch.
pub struct PassContext<'a, B> {
    pub backend: &'a B,
    pub batch: &'a TokenBatch,
    /// Whether the base weights get gradients. An adapter's weights always do.
    pub train_all_weights: bool,
    pub dropout: Option<LoraDropout>,
}

impl<'a, B> PassContext<'a, B> {
    pub fn for_inference(backend: &'a B, batch: &'a TokenBatch) -> Self {
        Self { backend, batch, train_all_weights: false, dropout: None }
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
