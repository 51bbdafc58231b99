//! Holds what the layers keep of earlier tokens.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::model::backend::recurrent::RecurrentCache;
use crate::model::backend::{Backend, KvCache, Precision};
use crate::model::batch::TokenBatch;
use crate::model::config::{LayerConfig, ModelConfig};

pub struct DecoderCache<B: Backend> {
    pub kv: B::KvCache,
    recurrent: Option<Box<dyn RecurrentCache<B::Matrix>>>,
    /// By slot, how many tokens its recurrent states have seen.
    state_lengths: BTreeMap<usize, usize>,
    /// By layer, the batch's keys and values that later layers share, for their backward passes.
    pub shared_kv: BTreeMap<usize, [B::Matrix; 2]>,
}

impl<B: Backend> DecoderCache<B> {
    pub fn new(backend: &B, config: &ModelConfig, precision: Precision) -> Self {
        let heads = config.layers.iter().map(LayerConfig::cached_attention).collect();
        let delta_net = config.layers.iter().find_map(LayerConfig::delta_net);
        Self {
            kv: backend.new_kv_cache(heads, precision),
            recurrent: delta_net.map(|config| backend.new_recurrent_cache(config)),
            state_lengths: BTreeMap::new(),
            shared_kv: BTreeMap::new(),
        }
    }

    pub fn recurrent(&mut self) -> Result<&mut dyn RecurrentCache<B::Matrix>> {
        let cache = self.recurrent.as_mut().context("the model has no recurrent layer")?;
        Ok(cache.as_mut())
    }

    pub fn prepare(&mut self, batch: &TokenBatch) -> Result<()> {
        self.kv.prepare(batch)?;
        let Some(recurrent) = &mut self.recurrent else { return Ok(()) };
        for segment in &batch.segments {
            let seen =
                self.state_lengths.insert(segment.slot, segment.cached_len + segment.rows.len());
            ensure!(
                segment.cached_len == 0 || seen == Some(segment.cached_len),
                "a recurrent state cannot be taken back to an earlier token"
            );
        }
        recurrent.prepare(batch)
    }

    pub fn free_slot(&mut self, slot: usize) {
        self.kv.free_slot(slot);
        self.recurrent.iter_mut().for_each(|cache| cache.free_slot(slot));
    }
}
