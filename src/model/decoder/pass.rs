//! Holds what all parts of the decoder share during one forward or backward pass.

use std::collections::btree_map::Entry;

use anyhow::Result;
use candle_core::{Device, Tensor};

use crate::model::backend::Backend;
use crate::model::batch::TokenBatch;
use crate::model::config::Rope;
use crate::model::network::LoraDropout;
use crate::model::safetensors::Tensors;

/// The inputs and settings that stay the same for every layer during one pass over a batch.
pub struct PassContext<'a, B: Backend> {
    pub backend: &'a B,
    pub batch: &'a TokenBatch,
    /// For each of the decoder's RoPEs, every token's cosines and then its sines.
    pub rope_tables: Vec<B::Matrix>,
    /// Whether the base weights get gradients. An adapter's weights always do.
    pub train_all_weights: bool,
    pub dropout: Option<LoraDropout>,
    /// Whether a later batch may attend to this one.
    pub keeps_kv_cache: bool,
    /// Whether a `SavedActivation` is rounded.
    pub saves_in_bf16: bool,
}

impl<'a, B: Backend> PassContext<'a, B> {
    /// Prepares a pass without dropout, in which no base weight gets a gradient.
    pub fn new(backend: &'a B, ropes: &[Rope], batch: &'a TokenBatch) -> Result<Self> {
        let rope_tables = ropes.iter().map(|rope| backend.to_matrix(&rope_table(rope, batch)?));
        let rope_tables = rope_tables.collect::<Result<_>>()?;
        Ok(Self {
            backend,
            batch,
            rope_tables,
            train_all_weights: false,
            dropout: None,
            keeps_kv_cache: true,
            saves_in_bf16: false,
        })
    }

    /// Returns `factor · x`. Most models have a factor of 1, which costs nothing.
    pub fn scale(&self, x: B::Matrix, factor: f32) -> Result<B::Matrix> {
        if factor == 1.0 { Ok(x) } else { self.backend.scale(x, factor) }
    }
}

/// Returns `[tokens, rotary_dim]`.
fn rope_table(rope: &Rope, batch: &TokenBatch) -> Result<Tensor> {
    let width = rope.rotary_dim();
    let mut table = vec![0.0; batch.tokens.len() * width];
    for segment in &batch.segments {
        for row in segment.rows.clone() {
            let cos_sin = &mut table[row * width..][..width];
            rope.write_cos_sin(batch.positions[row], segment.is_long_context, cos_sin);
        }
    }
    Ok(Tensor::from_vec(table, (batch.tokens.len(), width), &Device::Cpu)?)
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
