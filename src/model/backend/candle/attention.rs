//! Attention as batched matrix products. Each layer's keys and values are rows of one tensor, and
//! segments of like length are gathered into a padded block, so a step launches few kernels.

use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Tensor};

use super::indices;
use crate::model::backend::KvCache;
use crate::model::batch::{Batch, Segment};
use crate::model::config::AttentionConfig;

/// candle reads this index as a row of zeros, and skips it when adding.
const PADDING: usize = u32::MAX as usize;
/// The most attention scores held at once, unless one segment alone has more.
const MOST_SCORES: usize = 1 << 27;

pub struct PooledAttention {
    heads: AttentionConfig,
    device: Device,
    /// Each layer's keys and values, once it has any.
    pools: Vec<Option<[Tensor; 2]>>,
    /// The rows of the pools that each slot holds.
    slots: Vec<Vec<usize>>,
    free: Vec<usize>,
    rows_made: usize,
    layout: Option<Layout>,
}

struct Layout {
    cos: Tensor,
    sin: Tensor,
    /// The pool row of each element of the batch's keys.
    writes: Tensor,
    blocks: Vec<Block>,
    /// Where each row of the batch is among the blocks' padded queries.
    unpad: Tensor,
}

struct Block {
    segments: usize,
    /// Rows of the batch.
    queries: Tensor,
    /// Rows of the pools.
    keys: Tensor,
    /// `[segments, 1, group × queries, keys]`: 0 where a key is visible, and otherwise -∞.
    mask: Tensor,
}

impl PooledAttention {
    pub fn new(heads: AttentionConfig, layers: usize, device: Device) -> Self {
        let pools = vec![None; layers];
        Self { heads, device, pools, slots: vec![], free: vec![], rows_made: 0, layout: None }
    }

    fn layout(&self) -> Result<&Layout> {
        self.layout.as_ref().context("attention was not prepared for a batch")
    }

    /// Gives each token a pool row. In a new cache that is its row in the batch.
    fn allocate(&mut self, batch: &Batch) -> Vec<usize> {
        let mut rows = vec![];
        for segment in &batch.segments {
            self.slots.resize(self.slots.len().max(segment.slot + 1), vec![]);
            self.free.extend(self.slots[segment.slot].drain(segment.cached_len..));
            for _ in segment.rows.clone() {
                let row = self.free.pop().unwrap_or(self.rows_made);
                self.rows_made = self.rows_made.max(row + 1);
                self.slots[segment.slot].push(row);
                rows.push(row);
            }
        }
        rows
    }

    fn block(&self, batch: &Batch, segments: &[&Segment]) -> Result<Block> {
        let height = segments[0].rows.len();
        let width = segments.iter().map(|segment| batch.context_length(segment)).max().unwrap_or(0);
        let (mut queries, mut keys, mut last_visible) = (vec![], vec![], vec![]);
        for (index, segment) in segments.iter().enumerate() {
            queries.extend(segment.rows.clone());
            queries.resize((index + 1) * height, PADDING);
            keys.extend(
                batch
                    .context(segment)
                    .iter()
                    .flat_map(|span| &self.slots[span.slot][..span.length]),
            );
            keys.resize((index + 1) * width, PADDING);
            for _ in 0..self.heads.num_kv_groups() {
                last_visible.extend(&batch.positions[segment.rows.clone()]);
                // A padding query sees the first key, since a softmax over none is not a number.
                last_visible.resize(last_visible.len().next_multiple_of(height), 0);
            }
        }
        let last_visible =
            indices(last_visible, &self.device)?.reshape((segments.len(), 1, (), 1))?;
        let visible = indices(0..width, &self.device)?.broadcast_le(&last_visible)?;
        Ok(Block {
            segments: segments.len(),
            queries: indices(queries, &self.device)?,
            keys: indices(keys, &self.device)?,
            mask: visible.to_dtype(DType::F32)?.log()?,
        })
    }

    /// Some rows of `x` as `[segments, key heads, heads per key head × rows, head width]`.
    fn gather(&self, x: &Tensor, rows: &Tensor, block: &Block) -> Result<Tensor> {
        let AttentionConfig { num_kv_heads: keys, head_dim: width, .. } = self.heads;
        let by_head =
            x.index_select(rows, 0)?.reshape((block.segments, (), x.dim(1)? / width, width))?;
        Ok(by_head.transpose(1, 2)?.reshape((block.segments, keys, (), width))?.contiguous()?)
    }

    /// Undoes the reshaping of `gather`, to rows of `heads` heads.
    fn flatten(&self, x: &Tensor, heads: usize) -> Result<Tensor> {
        let by_head = x.reshape((x.dim(0)?, heads, (), self.heads.head_dim))?;
        Ok(by_head.transpose(1, 2)?.reshape(((), heads * self.heads.head_dim))?.contiguous()?)
    }

    /// A block's queries, keys, values and attention weights.
    fn weigh(&self, block: &Block, [q, k, v]: [&Tensor; 3]) -> Result<[Tensor; 4]> {
        let q = self.gather(q, &block.queries, block)?;
        let (k, v) = (self.gather(k, &block.keys, block)?, self.gather(v, &block.keys, block)?);
        let scores =
            (q.matmul(&k.t()?)? * f64::from(self.heads.scale()))?.broadcast_add(&block.mask)?;
        Ok([q, k, v, candle_nn::ops::softmax_last_dim(&scores)?])
    }

    fn store(&mut self, layer: usize, new: [&Tensor; 2]) -> Result<[Tensor; 2]> {
        let held = self.pools[layer].take();
        let [keys, values] = [0, 1].map(|which| -> Result<Tensor> {
            let pool = match held.as_ref().map(|pools| &pools[which]) {
                Some(pool) if pool.dim(0)? >= self.rows_made => pool.clone(),
                Some(pool) => pool.pad_with_zeros(0, 0, self.rows_made)?,
                None => {
                    Tensor::zeros((self.rows_made, new[which].dim(1)?), DType::F32, &self.device)?
                }
            };
            pool.scatter_set(&self.layout()?.writes, new[which], 0)?;
            Ok(pool)
        });
        Ok(self.pools[layer].insert([keys?, values?]).clone())
    }
}

impl KvCache<Tensor> for PooledAttention {
    fn prepare(&mut self, batch: &Batch) -> Result<()> {
        let rows = self.allocate(batch);
        let shape = (rows.len(), self.heads.num_kv_heads * self.heads.head_dim);
        let writes =
            indices(rows, &self.device)?.unsqueeze(1)?.broadcast_as(shape)?.contiguous()?;

        let mut segments: Vec<&Segment> = batch.segments.iter().collect();
        segments.sort_by_key(|segment| std::cmp::Reverse(segment.rows.len()));
        let longest = batch.positions.iter().max().map_or(1, |last| last + 1);
        let (mut blocks, mut unpad, mut padded) = (vec![], vec![0; batch.tokens.len()], 0);
        let mut rest = segments.as_slice();
        while let Some(first) = rest.first() {
            let height = first.rows.len();
            let alike = rest.partition_point(|segment| 4 * segment.rows.len() > height);
            let fitting = MOST_SCORES / (self.heads.num_heads * height * longest);
            let (members, later) = rest.split_at(alike.min(fitting).max(1));
            for segment in members {
                segment.rows.clone().zip(padded..).for_each(|(row, place)| unpad[row] = place);
                padded += height;
            }
            blocks.push(self.block(batch, members)?);
            rest = later;
        }

        let positions =
            indices(batch.positions.iter().copied(), &self.device)?.to_dtype(DType::F32)?;
        let frequencies = Tensor::new(self.heads.inv_freq.as_slice(), &self.device)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&frequencies)?;
        let unpad = indices(unpad, &self.device)?;
        self.layout =
            Some(Layout { cos: angles.cos()?, sin: angles.sin()?, writes, blocks, unpad });
        Ok(())
    }

    fn apply_rope(&self, x: Tensor, direction: f32) -> Result<Tensor> {
        let Layout { cos, sin, .. } = self.layout()?;
        let sin = if direction < 0.0 { sin.neg()? } else { sin.clone() };
        let by_head = x.reshape((1, x.dim(0)?, (), self.heads.head_dim))?;
        Ok(candle_nn::rotary_emb::rope_thd(&by_head, cos, &sin)?.reshape(x.shape())?)
    }

    fn attend(&mut self, _: &Batch, layer: usize, [q, k, v]: &[Tensor; 3]) -> Result<Tensor> {
        let [k, v] = self.store(layer, [k, v])?;
        let layout = self.layout()?;
        let attend = |block| {
            let [_, _, v, weights] = self.weigh(block, [q, &k, &v])?;
            self.flatten(&weights.matmul(&v)?, self.heads.num_heads)
        };
        let parts = layout.blocks.iter().map(attend).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::cat(&parts, 0)?.index_select(&layout.unpad, 0)?)
    }

    fn attend_backward(&self, _: &Batch, qkv: &[Tensor; 3], dy: &Tensor) -> Result<[Tensor; 3]> {
        let layout = self.layout()?;
        let (mut dq, mut dk, mut dv) = (vec![], qkv[1].zeros_like()?, qkv[2].zeros_like()?);
        for block in &layout.blocks {
            let [q, k, v, weights] = self.weigh(block, qkv.each_ref())?;
            let dy = self.gather(dy, &block.queries, block)?;
            let d_weights = dy.matmul(&v.t()?)?;
            let centred =
                d_weights.broadcast_sub(&(&d_weights * &weights)?.sum_keepdim(D::Minus1)?)?;
            let d_scores = ((centred * &weights)? * f64::from(self.heads.scale()))?;
            dq.push(self.flatten(&d_scores.matmul(&k)?, self.heads.num_heads)?);
            dk = dk.index_add(
                &block.keys,
                &self.flatten(&d_scores.t()?.matmul(&q)?, self.heads.num_kv_heads)?,
                0,
            )?;
            dv = dv.index_add(
                &block.keys,
                &self.flatten(&weights.t()?.matmul(&dy)?, self.heads.num_kv_heads)?,
                0,
            )?;
        }
        Ok([Tensor::cat(&dq, 0)?.index_select(&layout.unpad, 0)?, dk, dv])
    }
}
