//! Holds a weight on a candle device. A quantised one stays in bytes, and is widened for each product.
//!
//! `cpu/kernels/quantized` defines the format. The activations are rotated in f32, and not rounded.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};

use super::add_optional;
use crate::model::backend::Precision;
use crate::model::backend::cpu::quantize;
use crate::model::backend::cpu::quantized::{
    BLOCK, GROUP, RowMajorCodes, WeightBits, ZERO_POINT, hadamard,
};

/// About this many weights are in f32 at a time.
const SLAB_VALUES: usize = 4 << 20;

/// An `[out_features, in_features]` weight. Clones share their memory.
#[derive(Clone)]
pub enum CandleWeight {
    Float(Tensor),
    Quantized(QuantizedTensors),
}

#[derive(Clone)]
pub struct QuantizedTensors {
    in_features: usize,
    /// This and `mins_and_scales` are the bytes of `RowMajorCodes`, with a row for each output.
    codes: Tensor,
    mins_and_scales: Option<[Tensor; 2]>,
    /// `[out_features, 1]`.
    row_scales: Tensor,
    /// `[in_features]`, in int4 only.
    column_scales: Option<Tensor>,
    /// `Rᵀ` for a whole group, and for a shorter last one. Each comes with the columns that it covers.
    rotations: Vec<(Tensor, usize)>,
}

impl CandleWeight {
    pub fn new(tensor: &Tensor, precision: Precision, device: &Device) -> Result<Self> {
        let converted = |dtype| tensor.to_device(device)?.to_dtype(dtype);
        Ok(match precision {
            Precision::F32 => Self::Float(converted(DType::F32)?),
            // candle cannot multiply bf16 on the CPU, so there the weights are only rounded.
            Precision::Bf16 if device.is_cpu() => {
                Self::Float(converted(DType::BF16)?.to_dtype(DType::F32)?)
            }
            Precision::Bf16 => Self::Float(converted(DType::BF16)?),
            Precision::Int8 => {
                Self::Quantized(QuantizedTensors::new(tensor, WeightBits::Int8, device)?)
            }
            Precision::Int4 => {
                Self::Quantized(QuantizedTensors::new(tensor, WeightBits::Int4, device)?)
            }
        })
    }

    /// Returns the weight's rows at `indices`, in f32.
    pub fn select_rows(&self, indices: &Tensor) -> Result<Tensor> {
        match self {
            Self::Float(weight) => Ok(weight.index_select(indices, 0)?.to_dtype(DType::F32)?),
            Self::Quantized(weight) => {
                weight.unrotate(&weight.dequantize(|rows| rows.index_select(indices, 0))?)
            }
        }
    }

    /// Returns `x · weightᵀ`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Float(weight) => mixed_matmul(x, &weight.t()?),
            Self::Quantized(weight) => {
                let x = weight.rotate(x)?;
                let parts =
                    weight.slabs().map(|slab| Ok(x.matmul(&weight.dequantize_rows(slab)?.t()?)?));
                Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1)?.contiguous()?)
            }
        }
    }

    /// Returns `dy · weight`.
    pub fn backward(&self, dy: &Tensor) -> Result<Tensor> {
        match self {
            Self::Float(weight) => mixed_matmul(dy, weight),
            Self::Quantized(weight) => {
                let mut sum = None;
                for slab in weight.slabs() {
                    let dy = dy.narrow(1, slab.start, slab.len())?.contiguous()?;
                    sum = Some(add_optional(dy.matmul(&weight.dequantize_rows(slab)?)?, sum)?);
                }
                weight.unrotate(&sum.context("the weight has no rows")?)
            }
        }
    }
}

/// Multiplies in the precision of `weight`, and returns f32.
fn mixed_matmul(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    Ok(x.to_dtype(weight.dtype())?.matmul(weight)?.to_dtype(DType::F32)?)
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
        let width = weight.padded_in_features();
        let rest = width % GROUP;
        let rotations = [(GROUP, width - rest), (rest, rest)].into_iter();
        let rotations = (rotations.filter(|&(_, columns)| columns > 0))
            .map(|(size, columns)| Ok((rotation_matrix(size, device)?, columns)));
        Ok(Self {
            in_features: weight.in_features,
            codes,
            mins_and_scales,
            row_scales: Tensor::from_slice(&weight.row_scales[..rows], (rows, 1), device)?,
            column_scales: (bits == WeightBits::Int4)
                .then(|| Tensor::new(&*weight.column_scales, device))
                .transpose()?,
            rotations: rotations.collect::<Result<_>>()?,
        })
    }

    fn slabs(&self) -> impl Iterator<Item = Range<usize>> {
        let rows = self.row_scales.elem_count();
        let slab_rows = SLAB_VALUES.div_ceil(self.in_features);
        (0..rows).step_by(slab_rows).map(move |first| first..rows.min(first + slab_rows))
    }

    fn dequantize_rows(&self, rows: Range<usize>) -> Result<Tensor> {
        self.dequantize(|all| all.narrow(0, rows.start, rows.len()))
    }

    /// Returns the rows that `select` picks, in f32, still padded and rotated.
    fn dequantize(
        &self,
        select: impl Fn(&Tensor) -> candle_core::Result<Tensor>,
    ) -> Result<Tensor> {
        let widen = |bytes: &Tensor| select(bytes)?.to_dtype(DType::F32);
        let mut values = widen(&self.codes)?;
        if let Some([mins, scales]) = &self.mins_and_scales {
            let rows = values.dim(0)?;
            let high = (&values / 16.0)?.floor()?;
            let low = (values - (&high * 16.0)?)?;
            let codes = Tensor::stack(&[low, high], 2)?.reshape((rows, (), BLOCK))?;
            let scaled = codes.broadcast_mul(&widen(scales)?.unsqueeze(2)?)?;
            values = scaled.broadcast_add(&widen(mins)?.unsqueeze(2)?)?.reshape((rows, ()))?;
        }
        Ok((values - f64::from(ZERO_POINT))?.broadcast_mul(&select(&self.row_scales)?)?)
    }

    fn rotate(&self, x: &Tensor) -> Result<Tensor> {
        let width: usize = self.rotations.iter().map(|(_, columns)| columns).sum();
        self.multiply_groups(
            &self.scale_columns(x.clone())?.pad_with_zeros(1, 0, width - self.in_features)?,
            false,
        )
    }

    fn unrotate(&self, x: &Tensor) -> Result<Tensor> {
        self.scale_columns(
            self.multiply_groups(x, true)?.narrow(1, 0, self.in_features)?.contiguous()?,
        )
    }

    fn scale_columns(&self, x: Tensor) -> Result<Tensor> {
        let Some(scales) = &self.column_scales else { return Ok(x) };
        Ok(x.broadcast_mul(scales)?)
    }

    fn multiply_groups(&self, x: &Tensor, is_inverse: bool) -> Result<Tensor> {
        let mut parts = vec![];
        let mut first = 0;
        for (rotation, columns) in &self.rotations {
            let groups = x.narrow(1, first, *columns)?.reshape(((), rotation.dim(0)?))?;
            let rotation = if is_inverse { rotation.t()? } else { rotation.clone() };
            parts.push(groups.matmul(&rotation)?.reshape(((), *columns))?);
            first += columns;
        }
        Ok(Tensor::cat(&parts, 1)?.contiguous()?)
    }
}

/// Rotates each row of an identity matrix.
fn rotation_matrix(size: usize, device: &Device) -> Result<Tensor> {
    let mut values = vec![0.0; size * size];
    for (index, row) in values.chunks_exact_mut(size).enumerate() {
        row[index] = 1.0;
        hadamard::rotate(row);
    }
    Ok(Tensor::from_vec(values, (size, size), device)?)
}
