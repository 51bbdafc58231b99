//! Describes a matrix product as cuBLAS takes it, so that the emulator tests that description too.
//!
//! BLAS has column-major matrices, and a row-major matrix is the column-major form of its transpose.
//! So `out = a · b` is asked for as `outᵀ = bᵀ · aᵀ`.

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};

use super::{Executor, FusedKernels};
use crate::model::backend::candle::ops::{GemmOutput, MatrixOps};

/// `c = alpha * a · b + beta * c`, for each of `batch` column-major triples. The sums are f32.
pub struct BlasProduct {
    pub batch: usize,
    /// `a` is `[m, k]` and `b` is `[k, n]`, after any transposition.
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub alpha: f32,
    pub beta: f32,
    pub a: BlasOperand,
    pub b: BlasOperand,
    pub c: BlasOperand,
}

pub struct BlasOperand {
    pub address: u64,
    pub dtype: DType,
    pub is_transposed: bool,
    /// The distance between the stored columns.
    pub leading_dim: usize,
    pub batch_stride: usize,
}

/// Returns the batch size, which is 1 for a single matrix, the rows and the columns.
fn batched_dims(x: &Tensor) -> Result<(usize, usize, usize)> {
    Ok(if let [rows, columns] = *x.dims() { (1, rows, columns) } else { x.dims3()? })
}

fn is_transposed(x: &Tensor) -> bool {
    x.stride()[x.rank() - 1] != 1
}

impl FusedKernels {
    pub(super) fn multiply(
        &self,
        a: &Tensor,
        b: &Tensor,
        alpha: f32,
        out: GemmOutput,
    ) -> Result<Tensor> {
        let (a, b) = (self.in_compute_dtype(a)?, self.in_compute_dtype(b)?);
        let ((batch, rows, inner), (_, _, columns)) = (batched_dims(&a)?, batched_dims(&b)?);
        let (out, beta) = match out {
            GemmOutput::AddTo(sum) => (sum, 1.0),
            GemmOutput::New(dtype) => {
                let shape = [&a.dims()[..a.rank() - 1], &[columns]].concat();
                (self.empty((batch * rows, columns), dtype)?.reshape(shape)?, 0.0)
            }
        };
        ensure!(
            batched_dims(&b)? == (batch, inner, columns)
                && batched_dims(&out)? == (batch, rows, columns),
            "{:?} times {:?} is not {:?}",
            a.dims(),
            b.dims(),
            out.dims()
        );
        let c = self.operand(&out)?;
        ensure!(
            !c.is_transposed && [self.dtype, DType::F32].contains(&c.dtype),
            "cuBLAS cannot write this product"
        );
        let product = BlasProduct {
            batch,
            m: columns,
            n: rows,
            k: inner,
            alpha,
            beta,
            a: self.operand(&b)?,
            b: self.operand(&a)?,
            c,
        };
        match &self.executor {
            Executor::Emulator(emulator) => emulator.gemm(&product)?,
            #[cfg(feature = "cuda")]
            Executor::Cuda(cuda) => cuda.gemm(&product)?,
        }
        Ok(out)
    }

    fn in_compute_dtype(&self, x: &Tensor) -> Result<Tensor> {
        if is_transposed(x) {
            Ok(self.cast(&x.t()?, self.dtype)?.t()?)
        } else {
            self.cast(x, self.dtype)
        }
    }

    /// Describes the transpose of `x`.
    fn operand(&self, x: &Tensor) -> Result<BlasOperand> {
        let stored = if is_transposed(x) { x.t()? } else { x.clone() };
        let (_, rows, columns) = batched_dims(&stored)?;
        let row_stride = stored.stride()[x.rank() - 2];
        ensure!(
            !is_transposed(&stored) && (row_stride >= columns || rows == 1),
            "cuBLAS cannot read the strides {:?}",
            x.stride()
        );
        Ok(BlasOperand {
            address: self.address(x)?,
            dtype: x.dtype(),
            is_transposed: is_transposed(x),
            leading_dim: row_stride.max(columns),
            batch_stride: if x.rank() == 3 { x.stride()[0] } else { 0 },
        })
    }
}
