//! Gradient norms and AdamW.

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::FusedKernels;
use super::launch::{Grid, launch};
use crate::model::backend::candle::ops::{AdamStepScalars, MatrixOps, OptimiserOps};

/// Up to this many blocks share the sum of one gradient's squares.
const MAX_SUMMING_BLOCKS: usize = 256;
/// A tensor of up to this many elements is taken as a single row.
const MAX_ROW: usize = 1 << 24;

/// Returns a shape for the elements of `x` whose rows keep the threads of a block busy.
fn launch_shape(x: &Tensor) -> (usize, usize) {
    let rows = if x.elem_count() <= MAX_ROW { 1 } else { x.dims()[0] };
    (rows, x.elem_count() / rows)
}

impl OptimiserOps for FusedKernels {
    fn squared_norms(&self, grads: &[Tensor]) -> Result<Vec<f32>> {
        let sums = self.zeros((MAX_SUMMING_BLOCKS, grads.len()), DType::F32)?;
        for (column, grad) in grads.iter().enumerate() {
            let shape = launch_shape(grad);
            let Grid { blocks: [rows, column_blocks], threads } = Grid::elementwise(shape);
            let grid =
                Grid { blocks: [(rows * column_blocks).min(MAX_SUMMING_BLOCKS), 1], threads };
            launch!(self, grid, sum_squares(&sums, column, &grad.reshape(shape)?))?;
        }
        Ok(self.sum_rows(&sums, None)?.to_vec1()?)
    }

    fn adamw_step(
        &self,
        weight: &Tensor,
        grad: &Tensor,
        [exp_avg, exp_avg_sq]: &mut [Tensor; 2],
        scalars: AdamStepScalars,
    ) -> Result<Tensor> {
        let shape = launch_shape(weight);
        // The old weight may be shared, with a reference model or the best epoch's copy.
        let new_weight = self.empty(shape, DType::F32)?;
        launch!(
            self,
            Grid::elementwise(shape),
            adamw(
                &new_weight,
                &exp_avg.reshape(shape)?,
                &exp_avg_sq.reshape(shape)?,
                &weight.reshape(shape)?,
                &grad.reshape(shape)?,
                scalars.clip_coef,
                scalars.step_size,
                scalars.decay_factor,
                scalars.one_minus_beta1,
                scalars.one_minus_beta2,
                scalars.bias_correction2_sqrt,
                scalars.eps,
            )
        )?;
        Ok(new_weight.reshape(weight.shape())?)
    }
}
