//! The steps around attention's products, and attention straight from the pages.

use anyhow::Result;
use candle_core::Tensor;

use super::FusedKernels;
use super::launch::{Grid, MAX_THREADS, launch};
use crate::model::backend::candle::attention_layout::{PaddedBlock, PagedQueries};
use crate::model::backend::candle::ops::{AttentionOps, MatrixOps};
use crate::model::backend::candle::page_table::PAGE_TOKENS;
use crate::model::backend::candle::row_map::{InverseRowMap, RowMap};
use crate::model::config::AttentionConfig;

/// A block of paged attention takes up to this many keys at a time, unless its head needs more threads.
const KEYS_AT_ONCE: usize = 256;

/// Returns a block for each row, with a thread for every 16 scores. More threads would spend their
/// time on the sums over the block.
fn softmax_grid(scores: &Tensor) -> Result<Grid> {
    Ok(Grid::for_work([scores.dim(0)?, 1], scores.dim(1)? / 16))
}

impl AttentionOps for FusedKernels {
    fn store_kv(
        &self,
        [keys, values]: &[Tensor; 2],
        [k, v]: [&Tensor; 2],
        rows: &Tensor,
    ) -> Result<()> {
        launch!(self, Grid::elementwise(k.dims2()?), store_kv(keys, values, k, v, rows))
    }

    fn gather_heads(
        &self,
        x: &Tensor,
        rows: &RowMap,
        length: usize,
        head_dim: usize,
    ) -> Result<Tensor> {
        let (count, width) = (rows.rows.elem_count(), x.dim(1)?);
        let padded = self.empty((count * width / head_dim, head_dim), self.dtype)?;
        launch!(
            self,
            Grid::for_rows([count, 1], width),
            gather_heads(&padded, x, &rows.rows, length)
        )?;
        Ok(padded)
    }

    fn scatter_heads(
        &self,
        padded: &Tensor,
        rows: &RowMap,
        length: usize,
        add_to: Tensor,
    ) -> Result<Tensor> {
        let InverseRowMap { targets, starts, sources } = rows.inverse()?;
        let grid = Grid::for_rows([targets.elem_count(), 1], add_to.dim(1)?);
        launch!(self, grid, scatter_heads(&add_to, padded, targets, starts, sources, length))?;
        Ok(add_to)
    }

    fn masked_softmax(
        &self,
        scores: &Tensor,
        block: &PaddedBlock,
        config: &AttentionConfig,
    ) -> Result<Tensor> {
        let probs = self.empty(scores.dims2()?, self.dtype)?;
        let (visible, cap) = (&block.visible_keys, config.softcap.unwrap_or(0.0));
        launch!(
            self,
            softmax_grid(scores)?,
            masked_softmax(
                &probs,
                scores,
                visible,
                config.num_heads,
                block.query_len,
                config.scale,
                cap
            )
        )?;
        Ok(probs)
    }

    fn masked_softmax_backward(
        &self,
        scores: &Tensor,
        d_probs: &Tensor,
        block: &PaddedBlock,
        config: &AttentionConfig,
    ) -> Result<[Tensor; 2]> {
        let probs = self.empty(scores.dims2()?, self.dtype)?;
        let d_scores = self.empty_like(&probs)?;
        let (visible, cap) = (&block.visible_keys, config.softcap.unwrap_or(0.0));
        launch!(
            self,
            softmax_grid(scores)?,
            masked_softmax_backward(
                &probs,
                &d_scores,
                scores,
                d_probs,
                visible,
                config.num_heads,
                block.query_len,
                config.scale,
                cap
            )
        )?;
        Ok([probs, d_scores])
    }

    /// The kernel has a thread for every four elements of a head.
    fn has_paged_attention(&self, config: &AttentionConfig) -> bool {
        config.head_dim <= 4 * MAX_THREADS
    }

    fn paged_attention(
        &self,
        y: Tensor,
        q: &Tensor,
        [keys, values]: &[Tensor; 2],
        paged: &PagedQueries,
        config: &AttentionConfig,
    ) -> Result<Tensor> {
        let threads =
            (paged.max_pages * PAGE_TOKENS).min(KEYS_AT_ONCE).max(config.head_dim.div_ceil(4));
        let grid = Grid::for_work([paged.count, config.num_heads], threads);
        let cap = config.softcap.unwrap_or(0.0);
        launch!(
            self,
            grid,
            paged_attention(
                &y,
                q,
                keys,
                values,
                &paged.queries,
                &paged.pages,
                PAGE_TOKENS,
                config.head_dim,
                config.scale,
                cap
            )
        )?;
        Ok(y)
    }
}
