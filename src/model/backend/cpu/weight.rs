//! Holds a weight in the form that its precision calls for, and multiplies by it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use candle_core::Tensor;

use super::kernels::microkernel::InstructionSet;
use super::kernels::packed_weight::PackedWeight;
use super::kernels::quantized::{self, Int8Microkernel, QuantizedWeight, WeightBits};
use super::support::matrix::Matrix;
use super::to_f32_vec;
use crate::model::backend::Precision;

/// An `[out_features, in_features]` weight. Clones share their memory.
#[derive(Clone)]
pub enum CpuWeight {
    Float(Arc<PackedWeight>),
    Quantized(Arc<QuantizedWeight>),
}

/// Quantises a weight. Every back end starts from this, and so has the same model.
pub fn quantize(tensor: &Tensor, bits: WeightBits) -> Result<QuantizedWeight> {
    QuantizedWeight::new(bits, tensor.dims2()?, |rows| read_rows(tensor, rows))
}

/// Converts only a few rows at a time, so that no f32 copy of a whole weight exists.
fn read_rows(tensor: &Tensor, rows: Range<usize>) -> Result<Vec<f32>> {
    to_f32_vec(&tensor.narrow(0, rows.start, rows.len())?)
}

impl CpuWeight {
    pub fn new(isa: InstructionSet, tensor: &Tensor, precision: Precision) -> Result<Self> {
        let microkernel = match precision {
            Precision::F32 => isa.f32,
            Precision::Bf16 => isa.bf16,
            Precision::Int8 => {
                return Ok(Self::Quantized(quantize(tensor, WeightBits::Int8)?.into()));
            }
            Precision::Int4 => {
                return Ok(Self::Quantized(quantize(tensor, WeightBits::Int4)?.into()));
            }
        };
        let packed =
            PackedWeight::new(microkernel, tensor.dims2()?, |rows| read_rows(tensor, rows))?;
        Ok(Self::Float(packed.into()))
    }

    pub fn out_features(&self) -> usize {
        match self {
            Self::Float(weight) => weight.out_features,
            Self::Quantized(weight) => weight.out_features,
        }
    }

    pub fn select_rows(&self, indices: &[u32]) -> Matrix {
        match self {
            Self::Float(weight) => weight.select_rows(indices),
            Self::Quantized(weight) => weight.select_rows(indices),
        }
    }

    /// Adds `x · weightᵀ` to the output of each weight, or overwrites the outputs unless
    /// `accumulates`. The weights must have one precision.
    pub fn forward(x: &Matrix, weights: &[&Self], outputs: &mut [Matrix], accumulates: bool) {
        let mut floats = vec![];
        let mut integers = vec![];
        for weight in weights {
            match weight {
                Self::Float(weight) => floats.push(&**weight),
                Self::Quantized(weight) => integers.push(&**weight),
            }
        }
        assert!(floats.is_empty() != integers.is_empty());
        if integers.is_empty() {
            PackedWeight::forward(x, &floats, outputs, accumulates);
        } else {
            quantized::forward(Int8Microkernel::fastest(), x, &integers, outputs, accumulates);
        }
    }

    /// Returns `add_to + dy · weight`.
    pub fn backward(&self, dy: &Matrix, add_to: Option<Matrix>) -> Matrix {
        match self {
            Self::Float(weight) => weight.backward(dy, add_to),
            Self::Quantized(weight) => {
                quantized::backward(Int8Microkernel::fastest(), dy, weight, add_to)
            }
        }
    }
}
