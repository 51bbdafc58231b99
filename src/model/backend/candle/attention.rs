//! Causal attention over one padded block, as batched matrix products.
//!
//! With `group_rows = num_kv_groups * query_len`:
//!
//! ```text
//! q, y, dy                                [tiles * num_kv_heads, group_rows, head_dim]
//! k, v                                    [tiles * num_kv_heads, context_len, head_dim]
//! scores = q · kᵀ, in f32                 [tiles * num_kv_heads, group_rows, context_len]
//! probs  = masked_softmax(scores)
//! y      = probs · v
//! ```

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::attention_layout::PaddedBlock;
use super::ops::{GemmOutput, TensorOps};
use super::row_map::RowMap;
use crate::model::config::AttentionConfig;

pub struct BlockAttention<'a> {
    pub ops: &'a dyn TensorOps,
    pub config: &'a AttentionConfig,
    pub block: &'a PaddedBlock,
}

impl BlockAttention<'_> {
    /// Adds the block's rows to `y`.
    pub fn forward(&self, qkv: [&Tensor; 3], y: Tensor) -> Result<Tensor> {
        let Self { ops, config, block } = *self;
        let [q, k, v] = self.gather_qkv(qkv)?;
        let probs = ops.masked_softmax(&self.product(&q, &k.t()?, DType::F32)?, block, config)?;
        let attended = self.product(&self.stacked(probs)?, &v, ops.activation_dtype())?;
        ops.scatter_heads(&attended, &block.query_rows, block.query_len, y)
    }

    /// Adds the block's share to `[dq, dk, dv]`.
    pub fn backward(
        &self,
        qkv: [&Tensor; 3],
        dy: &Tensor,
        [dq, dk, dv]: [Tensor; 3],
    ) -> Result<[Tensor; 3]> {
        let Self { ops, config, block } = *self;
        let [q, k, v] = self.gather_qkv(qkv)?;
        let dy = self.gather(dy, &block.query_rows, block.query_len)?;
        let [probs, d_scores] = ops.masked_softmax_backward(
            &self.product(&q, &k.t()?, DType::F32)?,
            &self.product(&dy, &v.t()?, DType::F32)?,
            block,
            config,
        )?;
        let (probs, d_scores) = (self.stacked(probs)?, self.stacked(d_scores)?);
        let add_to_keys = |weights: &Tensor, rows: &Tensor, sum| {
            ops.scatter_heads(
                &self.product(&weights.t()?, rows, DType::F32)?,
                &block.key_rows,
                block.context_len,
                sum,
            )
        };
        let block_dq = self.product(&d_scores, &k, ops.activation_dtype())?;
        Ok([
            ops.scatter_heads(&block_dq, &block.query_rows, block.query_len, dq)?,
            add_to_keys(&d_scores, &q, dk)?,
            add_to_keys(&probs, &dy, dv)?,
        ])
    }

    fn gather_qkv(&self, [q, k, v]: [&Tensor; 3]) -> Result<[Tensor; 3]> {
        let PaddedBlock { query_rows, query_len, key_rows, context_len, .. } = self.block;
        Ok([
            self.gather(q, query_rows, *query_len)?,
            self.gather(k, key_rows, *context_len)?,
            self.gather(v, key_rows, *context_len)?,
        ])
    }

    fn gather(&self, x: &Tensor, rows: &RowMap, length: usize) -> Result<Tensor> {
        self.stacked(self.ops.gather_heads(x, rows, length, self.config.head_dim)?)
    }

    /// Cuts a matrix into one for each KV head of each tile.
    fn stacked(&self, x: Tensor) -> Result<Tensor> {
        Ok(x.reshape((self.block.num_tiles * self.config.num_kv_heads, (), x.dim(1)?))?)
    }

    /// Multiplies two stacks, and returns the results' rows as one matrix.
    fn product(&self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
        Ok(self.ops.gemm(a, b, 1.0, GemmOutput::New(dtype))?.flatten_to(1)?)
    }
}
