//! The steps that work on each row by itself.

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::FusedKernels;
use super::launch::{Grid, launch};
use crate::model::backend::DropoutMask;
use crate::model::backend::candle::ops::{MatrixOps, RowOps};
use crate::model::backend::candle::row_map::index_tensor;
use crate::model::batch::TokenBatch;
use crate::model::config::{Activation, Rope};

/// Returns a block for each part of a row of `x` that is as wide as `weight`.
fn norm_grid(x: &Tensor, weight: &Tensor) -> Result<Grid> {
    let ((rows, columns), size) = (x.dims2()?, weight.dim(1)?);
    Ok(Grid::for_rows([rows, columns / size], size))
}

impl RowOps for FusedKernels {
    fn dropout(&self, x: &Tensor, mask: DropoutMask, add_to: Option<&Tensor>) -> Result<Tensor> {
        let y = self.empty_like(x)?;
        let threshold = u64::from(mask.threshold());
        launch!(
            self,
            Grid::elementwise(x.dims2()?),
            dropout(&y, x, add_to, mask.seed, threshold, mask.keep_scale())
        )?;
        Ok(y)
    }

    fn rms_norm(
        &self,
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        add_to: Option<&Tensor>,
    ) -> Result<Tensor> {
        let y = self.empty_like(x)?;
        launch!(self, norm_grid(x, weight)?, rms_norm(&y, x, weight, eps, add_to))?;
        Ok(y)
    }

    fn rms_norm_backward(
        &self,
        x: &Tensor,
        weight: &Tensor,
        eps: f32,
        dy: &Tensor,
        add_to: Option<&Tensor>,
    ) -> Result<Tensor> {
        let dx = self.empty_like(dy)?;
        launch!(self, norm_grid(x, weight)?, rms_norm_backward(&dx, x, weight, eps, dy, add_to))?;
        Ok(dx)
    }

    fn rope_table(&self, rope: &Rope, batch: &TokenBatch) -> Result<Tensor> {
        let tokens = batch.segments.iter().flat_map(|segment| {
            let positions = batch.positions[segment.rows.clone()].iter();
            positions.flat_map(|&position| [position, segment.is_long_context.into()])
        });
        let tokens = index_tensor(tokens, &self.device)?;
        let inv_freq = Tensor::from_vec(
            [rope.inv_freq(false), rope.inv_freq(true)].concat(),
            (2, ()),
            &self.device,
        )?;
        let table = self.empty((batch.tokens.len(), rope.rotary_dim()), DType::F32)?;
        let grid = Grid::for_work([batch.tokens.len(), 1], rope.rotary_dim() / 2);
        launch!(self, grid, rope_table(&table, &tokens, &inv_freq, rope.attention_factor))?;
        Ok(table)
    }

    fn apply_rope(
        &self,
        q: &Tensor,
        k: Option<&Tensor>,
        cos_sin: &Tensor,
        head_dim: usize,
        direction: f32,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (q_out, k_out) = (self.empty_like(q)?, k.map(|k| self.empty_like(k)).transpose()?);
        let grid = Grid::for_rows([q.dim(0)?, 1 + usize::from(k.is_some())], q.dim(1)?);
        launch!(self, grid, rope(&q_out, k_out.as_ref(), q, k, cos_sin, head_dim, direction))?;
        Ok((q_out, k_out))
    }

    fn glu(&self, activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        let y = self.empty_like(gate)?;
        launch!(self, Grid::elementwise(y.dims2()?), glu(&y, gate, up, activation as usize))?;
        Ok(y)
    }

    fn glu_backward(
        &self,
        activation: Activation,
        gate: &Tensor,
        up: &Tensor,
        dy: &Tensor,
    ) -> Result<[Tensor; 2]> {
        let (d_gate, d_up) = (self.empty_like(dy)?, self.empty_like(dy)?);
        launch!(
            self,
            Grid::elementwise(dy.dims2()?),
            glu_backward(&d_gate, &d_up, gate, up, dy, activation as usize)
        )?;
        Ok([d_gate, d_up])
    }

    fn softcap(&self, x: &Tensor, cap: f32) -> Result<Tensor> {
        let y = self.empty_like(x)?;
        launch!(self, Grid::elementwise(x.dims2()?), softcap(&y, x, cap))?;
        Ok(y)
    }

    fn softcap_backward(&self, y: &Tensor, cap: f32, dy: &Tensor) -> Result<Tensor> {
        let dx = self.empty_like(dy)?;
        launch!(self, Grid::elementwise(dy.dims2()?), softcap_backward(&dx, y, dy, cap))?;
        Ok(dx)
    }
}
