//! The steps around attention's products.

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::ComposedOps;
use crate::model::backend::candle::attention_layout::PaddedBlock;
use crate::model::backend::candle::ops::{AttentionOps, MatrixOps, RowOps};
use crate::model::backend::candle::row_map::RowMap;
use crate::model::config::AttentionConfig;

impl ComposedOps {
    /// Returns the scores after the scale and any soft cap, and then the probabilities.
    fn scores_and_probs(
        &self,
        products: &Tensor,
        block: &PaddedBlock,
        config: &AttentionConfig,
    ) -> Result<[Tensor; 2]> {
        let PaddedBlock { num_tiles, query_len, context_len, .. } = *block;
        let mut scores = (products * f64::from(config.scale))?;
        if let Some(cap) = config.softcap {
            scores = self.softcap(&scores, cap)?;
        }
        let bounds = block.visible_keys.reshape((num_tiles, 1, query_len, 2))?;
        let keys = Tensor::arange(0, context_len as u32, &self.device)?;
        let is_visible = (keys.broadcast_ge(&bounds.narrow(3, 0, 1)?)?
            * keys.broadcast_lt(&bounds.narrow(3, 1, 1)?)?)?;
        let by_head = scores.reshape((num_tiles, (), query_len, context_len))?;
        let masked = by_head.broadcast_add(&is_visible.to_dtype(DType::F32)?.log()?)?;
        Ok([scores, candle_nn::ops::softmax_last_dim(&masked)?.reshape(products.shape())?])
    }
}

impl AttentionOps for ComposedOps {
    fn store_kv(&self, pools: &[Tensor; 2], kv: [&Tensor; 2], rows: &Tensor) -> Result<()> {
        let indices = rows.unsqueeze(1)?.broadcast_as(kv[0].shape())?.contiguous()?;
        for (pool, new_rows) in pools.iter().zip(kv) {
            pool.scatter_set(&indices, &new_rows.to_dtype(pool.dtype())?.contiguous()?, 0)?;
        }
        Ok(())
    }

    fn gather_heads(
        &self,
        x: &Tensor,
        rows: &RowMap,
        length: usize,
        head_dim: usize,
    ) -> Result<Tensor> {
        let heads = x.dim(1)? / head_dim;
        let by_token =
            self.select_rows(x, &rows.rows, DType::F32)?.reshape(((), length, heads, head_dim))?;
        Ok(by_token.transpose(1, 2)?.reshape(((), head_dim))?)
    }

    fn scatter_heads(
        &self,
        padded: &Tensor,
        rows: &RowMap,
        length: usize,
        add_to: Tensor,
    ) -> Result<Tensor> {
        let (width, head_dim) = (add_to.dim(1)?, padded.dim(1)?);
        let by_head = padded.reshape(((), width / head_dim, length, head_dim))?;
        self.add_rows(&by_head.transpose(1, 2)?.reshape(((), width))?, rows, add_to)
    }

    fn masked_softmax(
        &self,
        scores: &Tensor,
        block: &PaddedBlock,
        config: &AttentionConfig,
    ) -> Result<Tensor> {
        self.scores_and_probs(scores, block, config).map(|[_, probs]| probs)
    }

    fn masked_softmax_backward(
        &self,
        scores: &Tensor,
        d_probs: &Tensor,
        block: &PaddedBlock,
        config: &AttentionConfig,
    ) -> Result<[Tensor; 2]> {
        let [scores, probs] = self.scores_and_probs(scores, block, config)?;
        let centred = d_probs.broadcast_sub(&(d_probs * &probs)?.sum_keepdim(1)?)?;
        let mut d_scores = ((centred * &probs)? * f64::from(config.scale))?;
        if let Some(cap) = config.softcap {
            d_scores = self.softcap_backward(&scores, cap, &d_scores)?;
        }
        Ok([probs, d_scores])
    }
}
