//! Holds a weight on a device, and multiplies by it.
//!
//! A quantised weight stays in bytes, and a slab of it at a time is turned back into plain values for
//! each product. So is a bf16 weight on a card that computes in f32.
//! `cpu/kernels/quantized` defines the format. Activations are not rounded to int8 here.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};

use super::ops::{GemmOutput, TensorOps, WeightRows};
use crate::model::backend::Precision;
use crate::model::backend::cpu::quantize;
use crate::model::backend::cpu::quantized::{GROUP, RowMajorCodes, WeightBits, hadamard};

/// An `[out_features, in_features]` weight. Clones share their memory.
#[derive(Clone)]
pub enum CandleWeight {
    /// `values` are some rows of `stack`, which has all the weights that were packed together.
    Float {
        values: Tensor,
        stack: Tensor,
    },
    Quantized(QuantizedTensors),
}

/// A row of the weight is `row_scale * transform(codes - ZERO_POINT) * column_factors`, where the
/// Walsh-Hadamard transform works on each group by itself.
#[derive(Clone)]
pub struct QuantizedTensors {
    pub padded_in_features: usize,
    /// This and `mins_and_scales` are the bytes of `RowMajorCodes`, with a row for each output.
    pub codes: Tensor,
    pub mins_and_scales: Option<[Tensor; 2]>,
    /// `[out_features, 1]`
    pub row_scales: Tensor,
    /// `[1, in_features]`
    pub column_factors: Tensor,
}

impl CandleWeight {
    /// Packs weights that have the same `in_features`.
    pub fn pack_each(
        ops: &dyn TensorOps,
        tensors: &[Tensor],
        precision: Precision,
    ) -> Result<Vec<Self>> {
        let quantize_each = |bits| {
            tensors
                .iter()
                .map(|tensor| {
                    QuantizedTensors::new(tensor, bits, ops.device()).map(Self::Quantized)
                })
                .collect()
        };
        let dtype = match precision {
            Precision::F32 => DType::F32,
            Precision::Bf16 => DType::BF16,
            Precision::Int8 => return quantize_each(WeightBits::Int8),
            Precision::Int4 => return quantize_each(WeightBits::Int4),
        };
        let stack = if tensors[0].device().is_cpu() {
            let converted: Result<Vec<_>, _> =
                tensors.iter().map(|tensor| tensor.to_dtype(dtype)).collect();
            Tensor::cat(&converted?, 0)?.to_device(ops.device())?
        } else {
            ops.concat(&Vec::from_iter(tensors), 0, dtype)?
        };
        let mut first = 0;
        let take_rows = |tensor: &Tensor| {
            let values = stack.narrow(0, first, tensor.dim(0)?)?;
            first += tensor.dim(0)?;
            Ok(Self::Float { values, stack: stack.clone() })
        };
        tensors.iter().map(take_rows).collect()
    }

    pub fn from_values(values: Tensor) -> Self {
        Self::Float { stack: values.clone(), values }
    }

    pub fn out_features(&self) -> usize {
        match self {
            Self::Float { values, .. } => values.dims()[0],
            Self::Quantized(weight) => weight.row_scales.elem_count(),
        }
    }

    /// Returns the weight's rows at `indices`, as activations.
    pub fn select_rows(&self, ops: &dyn TensorOps, indices: &Tensor) -> Result<Tensor> {
        match self {
            Self::Float { values, .. } => ops.select_rows(values, indices, ops.activation_dtype()),
            Self::Quantized(weight) => ops.dequantize(weight, WeightRows::Indices(indices)),
        }
    }

    /// Returns `x · weightᵀ`.
    pub fn forward(&self, ops: &dyn TensorOps, x: &Tensor, out: GemmOutput) -> Result<Tensor> {
        let multiply = |rows, out| ops.gemm(x, &self.slab(ops, rows)?.t()?, 1.0, out);
        let slabs = self.slabs(ops);
        if let [whole] = &slabs[..] {
            return multiply(whole.clone(), out);
        }
        let (dtype, add_to) = match out {
            GemmOutput::New(dtype) => (dtype, None),
            GemmOutput::AddTo(sum) => (sum.dtype(), Some(sum)),
        };
        let parts: Vec<Tensor> = slabs
            .into_iter()
            .map(|rows| multiply(rows, GemmOutput::New(dtype)))
            .collect::<Result<_>>()?;
        let y = ops.concat(&Vec::from_iter(&parts), 1, dtype)?;
        if add_to.is_some() { ops.combine(&y, 1.0, add_to.as_ref(), dtype) } else { Ok(y) }
    }

    /// Returns `dy · weight`.
    pub fn backward(&self, ops: &dyn TensorOps, dy: &Tensor, out: GemmOutput) -> Result<Tensor> {
        let multiply = |rows: Range<usize>, out| {
            ops.gemm(&dy.narrow(1, rows.start, rows.len())?, &self.slab(ops, rows)?, 1.0, out)
        };
        let mut slabs = self.slabs(ops).into_iter();
        let first = multiply(slabs.next().context("the weight has no rows")?, out)?;
        slabs.try_fold(first, |sum, rows| multiply(rows, GemmOutput::AddTo(sum)))
    }

    /// Returns the rows that are multiplied together. Only a CUDA card has the memory for large slabs.
    fn slabs(&self, ops: &dyn TensorOps) -> Vec<Range<usize>> {
        let rows = self.out_features();
        let slab_values: usize = if ops.device().is_cuda() { 64 << 20 } else { 4 << 20 };
        let slab_rows = match self {
            Self::Float { values, .. } if ops.multiplies(values.dtype()) => rows,
            Self::Float { values, .. } => slab_values.div_ceil(values.dims()[1]),
            Self::Quantized(weight) => slab_values.div_ceil(weight.padded_in_features),
        };
        // Tensor cores are fastest on multiples of 8.
        let slab_rows = slab_rows.next_multiple_of(8);
        (0..rows).step_by(slab_rows).map(|first| first..rows.min(first + slab_rows)).collect()
    }

    fn slab(&self, ops: &dyn TensorOps, rows: Range<usize>) -> Result<Tensor> {
        match self {
            Self::Float { values, .. } => Ok(values.narrow(0, rows.start, rows.len())?),
            Self::Quantized(weight) => ops.dequantize(weight, WeightRows::Range(rows)),
        }
    }
}

impl QuantizedTensors {
    fn new(tensor: &Tensor, bits: WeightBits, device: &Device) -> Result<Self> {
        let weight = quantize(tensor, bits)?;
        let rows = weight.out_features;
        let upload = |bytes: Vec<u8>| Tensor::from_vec(bytes, (rows, ()), device);
        let (codes, mins_and_scales) = match weight.to_row_major() {
            RowMajorCodes::Int8(codes) => (upload(codes)?, None),
            RowMajorCodes::Int4 { codes, mins, scales } => {
                (upload(codes)?, Some([upload(mins)?, upload(scales)?]))
            }
        };
        let mut column_factors = weight.column_scales.to_vec();
        column_factors.resize(weight.padded_in_features(), 1.0);
        column_factors.chunks_mut(GROUP).for_each(hadamard::apply_signs);
        Ok(Self {
            padded_in_features: weight.padded_in_features(),
            codes,
            mins_and_scales,
            row_scales: Tensor::from_slice(&weight.row_scales[..rows], (rows, 1), device)?,
            column_factors: Tensor::from_slice(
                &column_factors[..weight.in_features],
                (1, ()),
                device,
            )?,
        })
    }
}
