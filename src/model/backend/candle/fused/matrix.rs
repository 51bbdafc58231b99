//! Memory, copies and products.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::launch::{Grid, launch};
use super::{Executor, FusedKernels};
use crate::model::backend::candle::ops::{GemmOutput, MatrixOps, WeightRows};
use crate::model::backend::candle::row_map::{InverseRowMap, RowMap};
use crate::model::backend::candle::weight::QuantizedTensors;
use crate::model::backend::cpu::quantized::GROUP;

/// One launch of `sum_rows` adds up this many rows at a time.
const ROWS_PER_SUM: usize = 64;

impl FusedKernels {
    pub(super) fn empty_like(&self, x: &Tensor) -> Result<Tensor> {
        self.empty(x.dims2()?, x.dtype())
    }
}

impl MatrixOps for FusedKernels {
    fn device(&self) -> &Device {
        &self.device
    }

    fn activation_dtype(&self) -> DType {
        self.dtype
    }

    fn multiplies(&self, dtype: DType) -> bool {
        dtype == self.dtype
    }

    fn empty(&self, shape: (usize, usize), dtype: DType) -> Result<Tensor> {
        match &self.executor {
            Executor::Emulator(emulator) => emulator.allocate(shape, dtype),
            #[cfg(feature = "cuda")]
            // SAFETY: the memory is on the card, where any bits are a number.
            Executor::Cuda(_) => Ok(unsafe { Tensor::empty(shape, dtype, &self.device)? }),
        }
    }

    fn combine(
        &self,
        x: &Tensor,
        scale: f32,
        other: Option<&Tensor>,
        dtype: DType,
    ) -> Result<Tensor> {
        let y = self.empty(x.dims2()?, dtype)?;
        let other = other.map(|other| other.broadcast_as(x.shape())).transpose()?;
        launch!(self, Grid::elementwise(x.dims2()?), combine(&y, x, scale, other.as_ref()))?;
        Ok(y)
    }

    fn concat(&self, parts: &[&Tensor], dim: usize, dtype: DType) -> Result<Tensor> {
        let (rows, columns) = parts[0].dims2()?;
        let total = parts.iter().map(|part| part.dims()[dim]).sum();
        let whole = self.empty(if dim == 0 { (total, columns) } else { (rows, total) }, dtype)?;
        let mut first = 0;
        for &part in parts {
            let place = whole.narrow(dim, first, part.dim(dim)?)?;
            launch!(self, Grid::elementwise(part.dims2()?), combine(&place, part, 1f32, None))?;
            first += part.dim(dim)?;
        }
        Ok(whole)
    }

    fn gemm(&self, a: &Tensor, b: &Tensor, scale: f32, out: GemmOutput) -> Result<Tensor> {
        self.multiply(a, b, scale, out)
    }

    fn select_rows(&self, x: &Tensor, rows: &Tensor, dtype: DType) -> Result<Tensor> {
        let y = self.empty((rows.elem_count(), x.dim(1)?), dtype)?;
        launch!(self, Grid::elementwise(y.dims2()?), select_rows(&y, x, rows))?;
        Ok(y)
    }

    fn add_rows(&self, x: &Tensor, rows: &RowMap, add_to: Tensor) -> Result<Tensor> {
        let InverseRowMap { targets, starts, sources } = rows.inverse()?;
        let grid = Grid::elementwise((targets.elem_count(), x.dim(1)?));
        launch!(self, grid, add_rows(&add_to, x, targets, starts, sources))?;
        Ok(add_to)
    }

    fn sum_rows(&self, x: &Tensor, factors: Option<&Tensor>) -> Result<Tensor> {
        let shape = (x.dim(0)?.div_ceil(ROWS_PER_SUM), x.dim(1)?);
        let sums = self.empty(shape, DType::F32)?;
        launch!(self, Grid::elementwise(shape), sum_rows(&sums, x, factors, ROWS_PER_SUM))?;
        if shape.0 == 1 { Ok(sums.squeeze(0)?) } else { self.sum_rows(&sums, None) }
    }

    fn dequantize(&self, weight: &QuantizedTensors, rows: WeightRows) -> Result<Tensor> {
        let (count, indices, first_row) = match rows {
            WeightRows::Range(range) => (range.len(), None, range.start),
            WeightRows::Indices(indices) => (indices.elem_count(), Some(indices), 0),
        };
        let QuantizedTensors {
            padded_in_features: width,
            codes,
            mins_and_scales,
            row_scales,
            column_factors,
        } = weight;
        let (mins, scales) = mins_and_scales.as_ref().map(|[mins, scales]| (mins, scales)).unzip();
        let y = self.empty((count, column_factors.dim(1)?), self.dtype)?;
        let grid = Grid::for_rows([count, width.div_ceil(GROUP)], GROUP.min(*width));
        launch!(
            self,
            grid,
            dequantize(
                &y,
                codes,
                mins,
                scales,
                row_scales,
                column_factors,
                indices,
                first_row,
                *width
            )
        )?;
        Ok(y)
    }
}
