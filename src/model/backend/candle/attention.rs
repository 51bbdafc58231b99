//! Causal attention as batched matrix products, over a KV cache that is a pool of rows.
//!
//! Each layer's keys are the rows of one tensor, and so are its values. Segments of similar length
//! are gathered into one padded *block*, so that a step launches few kernels. For one block, with
//! `group_rows = num_kv_groups * query_len`:
//!
//! ```text
//! q, y, dy                                [segments, num_kv_heads, group_rows, head_dim]
//! k, v                                    [segments, num_kv_heads, context_len, head_dim]
//! probs = softmax(scale * q · kᵀ + mask)  [segments, num_kv_heads, group_rows, context_len]
//! y     = probs · v
//! ```

use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Tensor};

use super::attention_layout::{BatchLayout, LayoutBuilder, PaddedBlock};
use super::{softcap, softcap_backward};
use crate::model::backend::KvCache;
use crate::model::batch::TokenBatch;
use crate::model::config::AttentionConfig;

/// The KV cache on a candle device, with the layout of the batch that it was last prepared for.
pub struct CandleKvCache {
    /// The attention of each layer.
    configs: Vec<Option<AttentionConfig>>,
    /// The dtype of the pools.
    dtype: DType,
    device: Device,
    /// Each layer's pool, once the layer has stored anything. A token has the same row in all.
    pools: Vec<Option<KvPool>>,
    /// For each slot, the pool rows of its tokens in order.
    slot_rows: Vec<Vec<usize>>,
    /// The pool rows that were used before, and are free again.
    free_rows: Vec<usize>,
    /// The number of pool rows that have ever been given out.
    pool_len: usize,
    /// There is one layout for each distinct entry of `configs`.
    layouts: Vec<BatchLayout>,
}

/// One layer's keys and values, each `[pool_len or more, num_kv_heads * head_dim]`.
#[derive(Clone)]
struct KvPool {
    keys: Tensor,
    values: Tensor,
}

/// A block's gathered inputs and its attention probabilities, in the shapes of the legend.
struct BlockTensors {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /// The scores after the scale and any soft cap, and before the mask.
    scores: Tensor,
    probs: Tensor,
}

impl CandleKvCache {
    pub fn new(configs: Vec<Option<AttentionConfig>>, dtype: DType, device: Device) -> Self {
        Self {
            pools: vec![None; configs.len()],
            configs,
            dtype,
            device,
            slot_rows: vec![],
            free_rows: vec![],
            pool_len: 0,
            layouts: vec![],
        }
    }

    fn layout(&self, layer: usize) -> Result<&BatchLayout> {
        let layout = self.layouts.iter().find(|layout| Some(layout.config) == self.configs[layer]);
        layout.context("attention was not prepared for a batch")
    }

    /// Gives each token of the batch a pool row. In a new cache that equals its row in the batch,
    /// which the backward pass relies on.
    fn allocate_rows(&mut self, batch: &TokenBatch) -> Vec<usize> {
        let mut rows = vec![];
        for segment in &batch.segments {
            self.slot_rows.resize(self.slot_rows.len().max(segment.slot + 1), vec![]);
            self.free_rows.extend(self.slot_rows[segment.slot].drain(segment.cached_len..));
            for _ in segment.rows.clone() {
                let row = self.free_rows.pop().unwrap_or(self.pool_len);
                self.pool_len = self.pool_len.max(row + 1);
                self.slot_rows[segment.slot].push(row);
                rows.push(row);
            }
        }
        rows
    }

    /// Writes `new_rows` into `pool` in place, after creating or growing the pool if need be.
    fn write_to_pool(
        &self,
        layer: usize,
        pool: Option<&Tensor>,
        new_rows: &Tensor,
    ) -> Result<Tensor> {
        let pool = match pool {
            Some(pool) if pool.dim(0)? >= self.pool_len => pool.clone(),
            Some(pool) => pool.pad_with_zeros(0, 0, self.pool_len)?,
            None => Tensor::zeros((self.pool_len, new_rows.dim(1)?), self.dtype, &self.device)?,
        };
        pool.scatter_set(&self.layout(layer)?.write_rows, &new_rows.to_dtype(self.dtype)?, 0)?;
        Ok(pool)
    }
}

/// Selects `rows` of `x`, and reshapes them to `[segments, num_kv_heads, _, head_dim]`.
fn gather_heads(
    config: &AttentionConfig,
    block: &PaddedBlock,
    x: &Tensor,
    rows: &Tensor,
) -> Result<Tensor> {
    let AttentionConfig { num_kv_heads, head_dim, .. } = *config;
    let heads = x.dim(1)? / head_dim;
    let by_token = x.index_select(rows, 0)?.to_dtype(DType::F32)?.reshape((
        block.num_segments,
        (),
        heads,
        head_dim,
    ))?;
    let by_head = by_token.transpose(1, 2)?;
    Ok(by_head.reshape((block.num_segments, num_kv_heads, (), head_dim))?.contiguous()?)
}

/// Undoes the reshaping of `gather_heads`, and returns `[padded tokens, heads * head_dim]`.
fn merge_heads(x: &Tensor, heads: usize) -> Result<Tensor> {
    let head_dim = x.dim(3)?;
    let by_head = x.reshape((x.dim(0)?, heads, (), head_dim))?;
    Ok(by_head.transpose(1, 2)?.reshape(((), heads * head_dim))?.contiguous()?)
}

impl BlockTensors {
    /// Gathers a block's queries, keys and values, and computes its attention probabilities.
    fn new(config: &AttentionConfig, block: &PaddedBlock, [q, k, v]: [&Tensor; 3]) -> Result<Self> {
        let q = gather_heads(config, block, q, &block.query_rows)?;
        let k = gather_heads(config, block, k, &block.key_rows)?;
        let v = gather_heads(config, block, v, &block.key_rows)?;
        let mut scores = (q.matmul(&k.t()?)? * f64::from(config.scale))?;
        if let Some(cap) = config.softcap {
            scores = softcap(&scores, cap)?;
        }
        let probs = candle_nn::ops::softmax_last_dim(&scores.broadcast_add(&block.mask)?)?;
        Ok(Self { q, k, v, scores, probs })
    }
}

impl KvCache<Tensor> for CandleKvCache {
    fn free_slot(&mut self, slot: usize) {
        self.free_rows.extend(self.slot_rows.get_mut(slot).map(std::mem::take).unwrap_or_default());
    }

    fn clear_layer(&mut self, layer: usize) {
        self.pools[layer] = None;
    }

    fn prepare(&mut self, batch: &TokenBatch) -> Result<()> {
        let pool_rows = self.allocate_rows(batch);
        self.layouts.clear();
        for &config in self.configs.iter().flatten() {
            if self.layouts.iter().all(|layout| layout.config != config) {
                let (slot_rows, device) = (&self.slot_rows, &self.device);
                let builder = LayoutBuilder { config, batch, slot_rows, device };
                self.layouts.push(builder.build(&pool_rows)?);
            }
        }
        Ok(())
    }

    fn store(&mut self, _: &TokenBatch, layer: usize, k: &Tensor, v: &Tensor) -> Result<()> {
        let old = self.pools[layer].take();
        let keys = self.write_to_pool(layer, old.as_ref().map(|pool| &pool.keys), k)?;
        let values = self.write_to_pool(layer, old.as_ref().map(|pool| &pool.values), v)?;
        self.pools[layer] = Some(KvPool { keys, values });
        Ok(())
    }

    fn attend(&mut self, _: &TokenBatch, layer: usize, q: &Tensor) -> Result<Tensor> {
        let pool = self.pools[layer].as_ref().context("the layer has stored no keys")?;
        let BatchLayout { config, blocks, unpad_rows, .. } = self.layout(layer)?;
        let mut y_blocks = vec![];
        for block in blocks {
            let BlockTensors { v, probs, .. } =
                BlockTensors::new(config, block, [q, &pool.keys, &pool.values])?;
            y_blocks.push(merge_heads(&probs.matmul(&v)?, config.num_heads)?);
        }
        Ok(Tensor::cat(&y_blocks, 0)?.index_select(unpad_rows, 0)?)
    }

    fn attend_backward(
        &mut self,
        _: &TokenBatch,
        layer: usize,
        qkv: [&Tensor; 3],
        dy: &Tensor,
    ) -> Result<[Tensor; 3]> {
        let BatchLayout { config, blocks, unpad_rows, .. } = self.layout(layer)?;
        let [q, k, v] = qkv;
        let cached = [k.to_dtype(self.dtype)?, v.to_dtype(self.dtype)?];
        let mut dq_blocks = vec![];
        let mut dk = k.zeros_like()?;
        let mut dv = v.zeros_like()?;
        for block in blocks {
            let BlockTensors { q, k, v, scores, probs } =
                BlockTensors::new(config, block, [q, &cached[0], &cached[1]])?;
            let dy = gather_heads(config, block, dy, &block.query_rows)?;
            let d_probs = dy.matmul(&v.t()?)?;
            // The softmax's backward pass: d_scores = (d_probs - dot(d_probs, probs)) * probs * scale.
            let centred = d_probs.broadcast_sub(&(&d_probs * &probs)?.sum_keepdim(D::Minus1)?)?;
            let mut d_scores = ((centred * &probs)? * f64::from(config.scale))?;
            if let Some(cap) = config.softcap {
                d_scores = softcap_backward(&scores, cap, &d_scores)?;
            }

            dq_blocks.push(merge_heads(&d_scores.matmul(&k)?, config.num_heads)?);
            let dk_block = merge_heads(&d_scores.t()?.matmul(&q)?, config.num_kv_heads)?;
            dk = dk.index_add(&block.key_rows, &dk_block, 0)?;
            let dv_block = merge_heads(&probs.t()?.matmul(&dy)?, config.num_kv_heads)?;
            dv = dv.index_add(&block.key_rows, &dv_block, 0)?;
        }
        let dq = Tensor::cat(&dq_blocks, 0)?.index_select(unpad_rows, 0)?;
        Ok([dq, dk, dv])
    }
}
