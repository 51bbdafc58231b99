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

use std::cmp::Reverse;

use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Tensor};

use super::index_tensor;
use crate::model::backend::KvCache;
use crate::model::batch::{BatchSegment, TokenBatch};
use crate::model::config::AttentionConfig;

/// candle reads this index as a row of zeros, and skips it when adding.
const PADDING_INDEX: usize = u32::MAX as usize;
/// The most attention scores held at once, unless one segment alone has more.
const MAX_SCORES: usize = 1 << 27;

/// The KV cache on a candle device, with the layout of the batch that it was last prepared for.
pub struct CandleKvCache {
    config: AttentionConfig,
    device: Device,
    /// Each layer's pool, once the layer has stored anything. A token has the same row in all.
    pools: Vec<Option<KvPool>>,
    /// For each slot, the pool rows of its tokens in order.
    slot_rows: Vec<Vec<usize>>,
    /// The pool rows that were used before, and are free again.
    free_rows: Vec<usize>,
    /// The number of pool rows that have ever been given out.
    pool_len: usize,
    layout: Option<BatchLayout>,
}

/// One layer's keys and values, each `[pool_len or more, num_kv_heads * head_dim]`.
#[derive(Clone)]
struct KvPool {
    keys: Tensor,
    values: Tensor,
}

/// The tables and indices for one batch, which all layers share.
struct BatchLayout {
    /// RoPE's cosines, `[tokens, head_dim / 2]`.
    cos: Tensor,
    /// RoPE's sines, `[tokens, head_dim / 2]`.
    sin: Tensor,
    /// The pool row for each element of the batch's keys, `[tokens, num_kv_heads * head_dim]`.
    write_rows: Tensor,
    blocks: Vec<PaddedBlock>,
    /// For each row of the batch, its index among the padded queries of all blocks.
    unpad_rows: Tensor,
}

/// Segments that attend together, padded to one query length and one context length.
struct PaddedBlock {
    num_segments: usize,
    /// The batch row of each query, `[segments * query_len]`.
    query_rows: Tensor,
    /// The pool row of each key, `[segments * context_len]`.
    key_rows: Tensor,
    /// `[segments, 1, group_rows, context_len]`: 0 where a key is visible, and otherwise -∞.
    mask: Tensor,
}

/// A block's gathered inputs and its attention probabilities, in the shapes of the legend.
struct BlockTensors {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    probs: Tensor,
}

impl CandleKvCache {
    pub fn new(config: AttentionConfig, num_layers: usize, device: Device) -> Self {
        Self {
            config,
            device,
            pools: vec![None; num_layers],
            slot_rows: vec![],
            free_rows: vec![],
            pool_len: 0,
            layout: None,
        }
    }

    fn layout(&self) -> Result<&BatchLayout> {
        self.layout.as_ref().context("attention was not prepared for a batch")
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

    /// Groups the batch's segments, longest first, into those that share a block.
    fn group_segments<'a>(
        &self,
        batch: &TokenBatch,
        longest_first: &'a [&'a BatchSegment],
    ) -> Vec<&'a [&'a BatchSegment]> {
        let max_context_len = batch.positions.iter().max().map_or(1, |last| last + 1);
        let mut groups = vec![];
        let mut rest = longest_first;
        while let Some(first) = rest.first() {
            let query_len = first.rows.len();
            // No segment is padded to four times its length or more.
            let similar = rest.partition_point(|segment| 4 * segment.rows.len() > query_len);
            let fitting = MAX_SCORES / (self.config.num_heads * query_len * max_context_len);
            let (group, later) = rest.split_at(similar.min(fitting).max(1));
            groups.push(group);
            rest = later;
        }
        groups
    }

    /// Builds the indices and the mask for `segments`, of which the first must be the longest.
    fn build_block(&self, batch: &TokenBatch, segments: &[&BatchSegment]) -> Result<PaddedBlock> {
        let query_len = segments[0].rows.len();
        let context_len =
            segments.iter().map(|segment| batch.context_length(segment)).max().unwrap_or(0);
        let mut query_rows = vec![];
        let mut key_rows = vec![];
        let mut last_visible = vec![];
        for (index, segment) in segments.iter().enumerate() {
            query_rows.extend(segment.rows.clone());
            query_rows.resize((index + 1) * query_len, PADDING_INDEX);
            for span in batch.context_spans(segment) {
                key_rows.extend(&self.slot_rows[span.slot][..span.length]);
            }
            key_rows.resize((index + 1) * context_len, PADDING_INDEX);
            for _ in 0..self.config.num_kv_groups() {
                last_visible.extend(&batch.positions[segment.rows.clone()]);
                // A padding query sees the first key, since a softmax over no keys is NaN.
                last_visible.resize(last_visible.len().next_multiple_of(query_len), 0);
            }
        }
        let last_visible =
            index_tensor(last_visible, &self.device)?.reshape((segments.len(), 1, (), 1))?;
        let is_visible = index_tensor(0..context_len, &self.device)?.broadcast_le(&last_visible)?;
        Ok(PaddedBlock {
            num_segments: segments.len(),
            query_rows: index_tensor(query_rows, &self.device)?,
            key_rows: index_tensor(key_rows, &self.device)?,
            mask: is_visible.to_dtype(DType::F32)?.log()?,
        })
    }

    /// Selects `rows` of `x`, and reshapes them to `[segments, num_kv_heads, _, head_dim]`.
    fn gather_heads(&self, x: &Tensor, rows: &Tensor, block: &PaddedBlock) -> Result<Tensor> {
        let AttentionConfig { num_kv_heads, head_dim, .. } = self.config;
        let heads = x.dim(1)? / head_dim;
        let by_token =
            x.index_select(rows, 0)?.reshape((block.num_segments, (), heads, head_dim))?;
        let by_head = by_token.transpose(1, 2)?;
        Ok(by_head.reshape((block.num_segments, num_kv_heads, (), head_dim))?.contiguous()?)
    }

    /// Undoes the reshaping of `gather_heads`, and returns `[padded tokens, heads * head_dim]`.
    fn merge_heads(&self, x: &Tensor, heads: usize) -> Result<Tensor> {
        let head_dim = self.config.head_dim;
        let by_head = x.reshape((x.dim(0)?, heads, (), head_dim))?;
        Ok(by_head.transpose(1, 2)?.reshape(((), heads * head_dim))?.contiguous()?)
    }

    /// Gathers a block's queries, keys and values, and computes its attention probabilities.
    fn block_tensors(&self, block: &PaddedBlock, [q, k, v]: [&Tensor; 3]) -> Result<BlockTensors> {
        let q = self.gather_heads(q, &block.query_rows, block)?;
        let k = self.gather_heads(k, &block.key_rows, block)?;
        let v = self.gather_heads(v, &block.key_rows, block)?;
        let scores =
            (q.matmul(&k.t()?)? * f64::from(self.config.scale()))?.broadcast_add(&block.mask)?;
        let probs = candle_nn::ops::softmax_last_dim(&scores)?;
        Ok(BlockTensors { q, k, v, probs })
    }

    /// Writes the batch's keys and values to the layer's pool, and returns the whole pool.
    fn store(&mut self, layer: usize, k: &Tensor, v: &Tensor) -> Result<KvPool> {
        let old = self.pools[layer].take();
        let keys = self.write_to_pool(old.as_ref().map(|pool| &pool.keys), k)?;
        let values = self.write_to_pool(old.as_ref().map(|pool| &pool.values), v)?;
        Ok(self.pools[layer].insert(KvPool { keys, values }).clone())
    }

    /// Writes `new_rows` into `pool` in place, after creating or growing the pool if need be.
    fn write_to_pool(&self, pool: Option<&Tensor>, new_rows: &Tensor) -> Result<Tensor> {
        let pool = match pool {
            Some(pool) if pool.dim(0)? >= self.pool_len => pool.clone(),
            Some(pool) => pool.pad_with_zeros(0, 0, self.pool_len)?,
            None => Tensor::zeros((self.pool_len, new_rows.dim(1)?), DType::F32, &self.device)?,
        };
        pool.scatter_set(&self.layout()?.write_rows, new_rows, 0)?;
        Ok(pool)
    }
}

impl KvCache<Tensor> for CandleKvCache {
    fn prepare(&mut self, batch: &TokenBatch) -> Result<()> {
        let pool_rows = self.allocate_rows(batch);
        let keys_shape = (pool_rows.len(), self.config.num_kv_heads * self.config.head_dim);
        let write_rows = index_tensor(pool_rows, &self.device)?
            .unsqueeze(1)?
            .broadcast_as(keys_shape)?
            .contiguous()?;

        let mut segments: Vec<&BatchSegment> = batch.segments.iter().collect();
        segments.sort_by_key(|segment| Reverse(segment.rows.len()));
        let mut blocks = vec![];
        let mut unpad_rows = vec![0; batch.tokens.len()];
        let mut padded_len = 0;
        for group in self.group_segments(batch, &segments) {
            let query_len = group[0].rows.len();
            for segment in group {
                for (row, padded_row) in segment.rows.clone().zip(padded_len..) {
                    unpad_rows[row] = padded_row;
                }
                padded_len += query_len;
            }
            blocks.push(self.build_block(batch, group)?);
        }

        let positions =
            index_tensor(batch.positions.iter().copied(), &self.device)?.to_dtype(DType::F32)?;
        let inv_freq = Tensor::new(self.config.inv_freq.as_slice(), &self.device)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&inv_freq)?;
        let unpad_rows = index_tensor(unpad_rows, &self.device)?;
        self.layout = Some(BatchLayout {
            cos: angles.cos()?,
            sin: angles.sin()?,
            write_rows,
            blocks,
            unpad_rows,
        });
        Ok(())
    }

    fn apply_rope(&self, x: Tensor, direction: f32) -> Result<Tensor> {
        let BatchLayout { cos, sin, .. } = self.layout()?;
        let sin = if direction < 0.0 { sin.neg()? } else { sin.clone() };
        let by_head = x.reshape((1, x.dim(0)?, (), self.config.head_dim))?;
        Ok(candle_nn::rotary_emb::rope_thd(&by_head, cos, &sin)?.reshape(x.shape())?)
    }

    fn attend(&mut self, _: &TokenBatch, layer: usize, [q, k, v]: &[Tensor; 3]) -> Result<Tensor> {
        let pool = self.store(layer, k, v)?;
        let layout = self.layout()?;
        let mut y_blocks = vec![];
        for block in &layout.blocks {
            let BlockTensors { v, probs, .. } =
                self.block_tensors(block, [q, &pool.keys, &pool.values])?;
            y_blocks.push(self.merge_heads(&probs.matmul(&v)?, self.config.num_heads)?);
        }
        Ok(Tensor::cat(&y_blocks, 0)?.index_select(&layout.unpad_rows, 0)?)
    }

    fn attend_backward(
        &self,
        _: &TokenBatch,
        qkv: &[Tensor; 3],
        dy: &Tensor,
    ) -> Result<[Tensor; 3]> {
        let AttentionConfig { num_heads, num_kv_heads, .. } = self.config;
        let layout = self.layout()?;
        let [_, k, v] = qkv;
        let mut dq_blocks = vec![];
        let mut dk = k.zeros_like()?;
        let mut dv = v.zeros_like()?;
        for block in &layout.blocks {
            let BlockTensors { q, k, v, probs } = self.block_tensors(block, qkv.each_ref())?;
            let dy = self.gather_heads(dy, &block.query_rows, block)?;
            let d_probs = dy.matmul(&v.t()?)?;
            // The softmax's backward pass: d_scores = (d_probs - dot(d_probs, probs)) * probs * scale.
            let centred = d_probs.broadcast_sub(&(&d_probs * &probs)?.sum_keepdim(D::Minus1)?)?;
            let d_scores = ((centred * &probs)? * f64::from(self.config.scale()))?;

            dq_blocks.push(self.merge_heads(&d_scores.matmul(&k)?, num_heads)?);
            let dk_block = self.merge_heads(&d_scores.t()?.matmul(&q)?, num_kv_heads)?;
            dk = dk.index_add(&block.key_rows, &dk_block, 0)?;
            let dv_block = self.merge_heads(&probs.t()?.matmul(&dy)?, num_kv_heads)?;
            dv = dv.index_add(&block.key_rows, &dv_block, 0)?;
        }
        let dq = Tensor::cat(&dq_blocks, 0)?.index_select(&layout.unpad_rows, 0)?;
        Ok([dq, dk, dv])
    }
}
