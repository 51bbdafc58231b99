//! Copies and products.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::{ComposedOps, add_optional};
use crate::model::backend::candle::ops::{GemmOutput, MatrixOps, WeightRows};
use crate::model::backend::candle::row_map::RowMap;
use crate::model::backend::candle::weight::QuantizedTensors;
use crate::model::backend::cpu::quantized::{BLOCK, GROUP, ZERO_POINT};

impl MatrixOps for ComposedOps {
    fn device(&self) -> &Device {
        &self.device
    }

    fn activation_dtype(&self) -> DType {
        DType::F32
    }

    fn multiplies(&self, dtype: DType) -> bool {
        dtype == DType::F32 || !self.device.is_cpu()
    }

    fn empty(&self, shape: (usize, usize), dtype: DType) -> Result<Tensor> {
        self.zeros(shape, dtype)
    }

    fn combine(
        &self,
        x: &Tensor,
        scale: f32,
        other: Option<&Tensor>,
        dtype: DType,
    ) -> Result<Tensor> {
        Ok(add_optional((x.to_dtype(DType::F32)? * f64::from(scale))?, other)?.to_dtype(dtype)?)
    }

    fn concat(&self, parts: &[&Tensor], dim: usize, dtype: DType) -> Result<Tensor> {
        Ok(Tensor::cat(parts, dim)?.to_dtype(dtype)?.contiguous()?)
    }

    fn gemm(&self, a: &Tensor, b: &Tensor, scale: f32, out: GemmOutput) -> Result<Tensor> {
        // candle cannot multiply bf16 on the CPU, nor a view of some columns anywhere.
        let dtype = if self.multiplies(b.dtype()) { b.dtype() } else { DType::F32 };
        let operand = |x: &Tensor| {
            if x.t()?.is_contiguous() { x.to_dtype(dtype) } else { x.to_dtype(dtype)?.contiguous() }
        };
        let mut product = operand(a)?.matmul(&operand(b)?)?.to_dtype(DType::F32)?;
        if scale != 1.0 {
            product = (product * f64::from(scale))?;
        }
        Ok(match out {
            GemmOutput::New(dtype) => product.to_dtype(dtype)?,
            GemmOutput::AddTo(sum) => (sum + product)?,
        })
    }

    fn select_rows(&self, x: &Tensor, rows: &Tensor, dtype: DType) -> Result<Tensor> {
        Ok(x.contiguous()?.index_select(rows, 0)?.to_dtype(dtype)?)
    }

    fn add_rows(&self, x: &Tensor, rows: &RowMap, add_to: Tensor) -> Result<Tensor> {
        Ok(add_to.contiguous()?.index_add(&rows.rows, &x.contiguous()?, 0)?)
    }

    fn sum_rows(&self, x: &Tensor, factors: Option<&Tensor>) -> Result<Tensor> {
        Ok(factors.map_or(Ok(x.clone()), |factors| x * factors)?.sum(0)?)
    }

    fn dequantize(&self, weight: &QuantizedTensors, rows: WeightRows) -> Result<Tensor> {
        let select = |all: &Tensor| {
            match &rows {
                WeightRows::Range(range) => all.narrow(0, range.start, range.len())?,
                WeightRows::Indices(indices) => all.index_select(indices, 0)?,
            }
            .to_dtype(DType::F32)
        };
        let mut values = select(&weight.codes)?;
        let num_rows = values.dim(0)?;
        if let Some([mins, scales]) = &weight.mins_and_scales {
            let high = (&values / 16.0)?.floor()?;
            let low = (values - (&high * 16.0)?)?;
            let codes = Tensor::stack(&[low, high], 2)?.reshape((num_rows, (), BLOCK))?;
            let scaled = codes.broadcast_mul(&select(scales)?.unsqueeze(2)?)?;
            values = scaled.broadcast_add(&select(mins)?.unsqueeze(2)?)?.reshape((num_rows, ()))?;
        }
        let rotated =
            (values - f64::from(ZERO_POINT))?.broadcast_mul(&select(&weight.row_scales)?)?;

        // A shorter last group is transformed in equal parts whose length is a power of two.
        let width = weight.padded_in_features;
        let whole_groups = width / GROUP * GROUP;
        let mut parts = vec![];
        for columns in
            [0..whole_groups, whole_groups..width].into_iter().filter(|columns| !columns.is_empty())
        {
            let size = GROUP.min(1 << columns.len().trailing_zeros());
            let transform = self.hadamard.narrow(0, 0, size)?.narrow(1, 0, size)?.contiguous()?;
            let groups = rotated.narrow(1, columns.start, columns.len())?.reshape(((), size))?;
            parts.push(groups.matmul(&transform)?.reshape((num_rows, ()))?);
        }
        let unpadded = Tensor::cat(&parts, 1)?.narrow(1, 0, weight.column_factors.dim(1)?)?;
        Ok(unpadded.broadcast_mul(&weight.column_factors)?)
    }
}
