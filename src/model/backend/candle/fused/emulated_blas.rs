//! Stands in for cuBLAS on the CPU.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::Emulator;
use super::gemm::{BlasOperand, BlasProduct};

impl Emulator {
    /// Does what cuBLAS does with the same description, and refuses what it would.
    pub fn gemm(&self, product: &BlasProduct) -> Result<()> {
        let BlasProduct { batch, m, n, k, alpha, beta, a, b, c } = product;
        ensure!(
            a.dtype == b.dtype && (a.dtype == DType::F32 || self.multiplies_bf16),
            "the card cannot multiply these dtypes"
        );
        // Each column-major matrix is read as its row-major transpose.
        let transposed =
            read_operand(b, *batch, *k, *n)?.matmul(&read_operand(a, *batch, *m, *k)?)?;
        let mut result = (transposed * f64::from(*alpha))?;
        if *beta != 0.0 {
            result = (result + (read_operand(c, *batch, *m, *n)? * f64::from(*beta))?)?;
        }
        let values: Vec<f32> = result.flatten_all()?.to_vec1()?;
        for (offset, column) in column_offsets(c, *batch, *n).zip(values.chunks(*m)) {
            for (offset, &value) in (offset..).zip(column) {
                // SAFETY: the operand describes a live tensor of this shape, which nothing else uses.
                unsafe {
                    match c.dtype {
                        DType::BF16 => {
                            *(c.address as *mut bf16).add(offset) = bf16::from_f32(value)
                        }
                        _ => *(c.address as *mut f32).add(offset) = value,
                    }
                }
            }
        }
        Ok(())
    }
}

/// Returns the offset of each stored column, for matrices that have `columns` of them.
fn column_offsets(
    operand: &BlasOperand,
    batch: usize,
    columns: usize,
) -> impl Iterator<Item = usize> {
    (0..batch * columns).map(move |index| {
        index / columns * operand.batch_stride + index % columns * operand.leading_dim
    })
}

/// Reads an operand that is `[rows, columns]` after any transposition, as `[batch, columns, rows]` in f32.
fn read_operand(
    operand: &BlasOperand,
    batch: usize,
    rows: usize,
    columns: usize,
) -> Result<Tensor> {
    let (rows, columns) = if operand.is_transposed { (columns, rows) } else { (rows, columns) };
    ensure!(operand.leading_dim >= rows, "a leading dimension is too small");
    let mut values = vec![0.0; batch * columns * rows];
    for (offset, column) in column_offsets(operand, batch, columns).zip(values.chunks_mut(rows)) {
        // SAFETY: the operand describes a live tensor of this shape.
        unsafe {
            match operand.dtype {
                DType::BF16 => {
                    std::slice::from_raw_parts((operand.address as *const bf16).add(offset), rows)
                        .convert_to_f32_slice(column)
                }
                _ => column.copy_from_slice(std::slice::from_raw_parts(
                    (operand.address as *const f32).add(offset),
                    rows,
                )),
            }
        }
    }
    let stored = Tensor::from_vec(values, (batch, columns, rows), &Device::Cpu)?;
    Ok(if operand.is_transposed { stored.t()? } else { stored })
}
