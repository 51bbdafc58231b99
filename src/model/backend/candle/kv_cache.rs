//! A paged KV cache. Each layer's keys are the rows of one tensor, its pool, and so are its values.
//!
//! A segment of one token attends straight to the pages, if the device has a kernel for that. Other
//! segments are gathered into padded blocks, and attend by matrix products.

use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};

use super::DeviceMatrix;
use super::attention::BlockAttention;
use super::attention_layout::{LayoutBuilder, PaddedBlock, PagedQueries};
use super::ops::TensorOps;
use super::page_table::PageTable;
use super::row_map::index_tensor;
use crate::model::backend::KvCache;
use crate::model::batch::{BatchSegment, TokenBatch};
use crate::model::config::AttentionConfig;

pub struct PagedKvCache {
    ops: Arc<dyn TensorOps>,
    /// The attention of each layer that has keys and values.
    configs: Vec<Option<AttentionConfig>>,
    /// The dtype of the pools.
    dtype: DType,
    pages: PageTable,
    /// Each layer's keys and values, once it has stored anything.
    pools: Vec<Option<[Tensor; 2]>>,
    /// The pool row of each token of the batch.
    write_rows: Option<Tensor>,
    /// The batch's layouts, which are built when they are first needed.
    layouts: Vec<BatchLayout>,
}

/// The indices for one batch, which all layers with the same `config` share.
struct BatchLayout {
    config: AttentionConfig,
    direction: Direction,
    blocks: Vec<PaddedBlock>,
    paged: Option<PagedQueries>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    /// The keys are rows of the pools.
    Forward,
    /// The keys are rows of the batch.
    Backward,
}

/// Returns `pool` with at least `rows` rows, or a new one. It grows by half, so that it is seldom copied.
pub fn with_room(
    ops: &dyn TensorOps,
    pool: Option<Tensor>,
    (rows, columns): (usize, usize),
    dtype: DType,
) -> Result<Tensor> {
    let Some(pool) = pool else { return ops.empty((rows, columns), dtype) };
    let present = pool.dim(0)?;
    if present >= rows {
        return Ok(pool);
    }
    ops.concat(&[&pool, &ops.empty(((rows - present).max(present / 2), columns), dtype)?], 0, dtype)
}

impl PagedKvCache {
    pub fn new(
        ops: Arc<dyn TensorOps>,
        configs: Vec<Option<AttentionConfig>>,
        dtype: DType,
    ) -> Self {
        let pools = vec![None; configs.len()];
        Self {
            ops,
            configs,
            dtype,
            pages: PageTable::default(),
            pools,
            write_rows: None,
            layouts: vec![],
        }
    }

    /// Returns the index in `layouts` of the layer's layout.
    fn find_or_build_layout(
        &mut self,
        batch: &TokenBatch,
        layer: usize,
        direction: Direction,
    ) -> Result<usize> {
        let config = self.configs[layer].context("the layer has no keys and values")?;
        let is_wanted =
            |layout: &BatchLayout| (layout.config, layout.direction) == (config, direction);
        if let Some(index) = self.layouts.iter().position(is_wanted) {
            return Ok(index);
        }
        let key_row = |slot: usize, index: usize| match direction {
            Direction::Forward => self.pages.row(slot, index),
            Direction::Backward => batch.segments[slot].rows.start + index,
        };
        let builder = LayoutBuilder { config, batch, key_row: &key_row, device: self.ops.device() };
        let can_page = direction == Direction::Forward && self.ops.has_paged_attention(&config);
        let (single, longer): (Vec<&BatchSegment>, _) =
            batch.segments.iter().partition(|segment| can_page && segment.rows.len() == 1);
        let paged = (!single.is_empty()).then(|| builder.paged_queries(&single)).transpose()?;
        let blocks = builder.blocks(&longer)?;
        self.layouts.push(BatchLayout { config, direction, blocks, paged });
        Ok(self.layouts.len() - 1)
    }
}

impl KvCache<DeviceMatrix> for PagedKvCache {
    fn prepare(&mut self, batch: &TokenBatch) -> Result<()> {
        let mut rows = vec![];
        for segment in &batch.segments {
            self.pages.make_room(segment);
            let indices = (segment.cached_len..).take(segment.rows.len());
            rows.extend(indices.map(|index| self.pages.row(segment.slot, index)));
        }
        self.write_rows = Some(index_tensor(rows, self.ops.device())?);
        self.layouts.clear();
        Ok(())
    }

    fn free_slot(&mut self, slot: usize) {
        self.pages.free_slot(slot);
    }

    fn clear_layer(&mut self, layer: usize) {
        self.pools[layer] = None;
    }

    fn store(
        &mut self,
        _: &TokenBatch,
        layer: usize,
        k: &DeviceMatrix,
        v: &DeviceMatrix,
    ) -> Result<()> {
        let shape = (self.pages.num_rows(), k.dim(1)?);
        let (keys, values) = self.pools[layer].take().map(|[keys, values]| (keys, values)).unzip();
        let grow = |pool| with_room(&*self.ops, pool, shape, self.dtype);
        let pools = self.pools[layer].insert([grow(keys)?, grow(values)?]);
        self.ops.store_kv(pools, [k, v], self.write_rows.as_ref().context("no batch was prepared")?)
    }

    fn attend(
        &mut self,
        batch: &TokenBatch,
        layer: usize,
        q: &DeviceMatrix,
    ) -> Result<DeviceMatrix> {
        let index = self.find_or_build_layout(batch, layer, Direction::Forward)?;
        let BatchLayout { config, blocks, paged, .. } = &self.layouts[index];
        let pools = self.pools[layer].as_ref().context("the layer has stored no keys")?;
        let (ops, shape) = (&*self.ops, q.dims2()?);
        let mut y = if blocks.is_empty() {
            ops.empty(shape, q.dtype())?
        } else {
            ops.zeros(shape, q.dtype())?
        };
        for block in blocks {
            y = BlockAttention { ops, config, block }.forward([q, &pools[0], &pools[1]], y)?;
        }
        if let Some(queries) = paged {
            y = ops.paged_attention(y, q, pools, queries, config)?;
        }
        Ok(y.into())
    }

    fn attend_backward(
        &mut self,
        batch: &TokenBatch,
        layer: usize,
        [q, k, v]: [&DeviceMatrix; 3],
        dy: &DeviceMatrix,
    ) -> Result<[DeviceMatrix; 3]> {
        let index = self.find_or_build_layout(batch, layer, Direction::Backward)?;
        let BatchLayout { config, blocks, .. } = &self.layouts[index];
        let ops = &*self.ops;
        let (k, v) = (ops.cast(k, self.dtype)?, ops.cast(v, self.dtype)?);
        // Many blocks may add to one key, so those sums are f32.
        let key_sums = || ops.zeros(k.dims2()?, DType::F32);
        let mut grads = [ops.zeros(q.dims2()?, dy.dtype())?, key_sums()?, key_sums()?];
        for block in blocks {
            grads = BlockAttention { ops, config, block }.backward([q, &k, &v], dy, grads)?;
        }
        let [dq, dk, dv] = grads;
        Ok([dq, ops.cast(&dk, dy.dtype())?, ops.cast(&dv, dy.dtype())?].map(Arc::new))
    }
}
