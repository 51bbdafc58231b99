//! The microkernel for instruction sets that multiply four pairs of bytes into a 32-bit sum.

use bytemuck::{Pod, Zeroable};

use super::super::activations::QuantizedGroup;
use super::super::block::{BLOCK, Int8Block};
use super::{Int8Microkernel, Prefetch, RowSums, add_scaled};

pub static PLAIN: Int8Microkernel =
    Int8Microkernel { tiles: &[dot_tile::<PlainOps<8>, 1, 1>, dot_tile::<PlainOps<8>, 2, 1>] };

/// The widest and the narrowest tile of AVX-512 VNNI, with its instruction written out.
#[cfg(test)]
pub static EMULATED_VNNI: Int8Microkernel = Int8Microkernel {
    tiles: &tiles!(dot_tile, PlainOps<16>, [1 2] [2 2] [3 2] [4 2] [5 2] [6 2] [7 2] [8 2]),
};

/// Lists a function's tiles, each as `[ROWS VECTORS]`.
#[allow(unused_macros, reason = "some architectures have only the plain microkernel")]
macro_rules! tiles {
    ($function:ident, $ops:ty, $([$rows:literal $vectors:literal])*) => {
        [$($function::<$ops, $rows, $vectors>),*]
    };
}
#[allow(unused_imports, reason = "some architectures have only the plain microkernel")]
pub(super) use tiles;

/// The vector operations that `dot_tile` needs. Each is unsafe unless the CPU has the instructions.
pub trait DotOps {
    /// A 32-bit sum for each column of a vector.
    type Sums: Pod;
    /// Four bytes for each column of a vector.
    type Weights: Copy;
    /// Whether `load` subtracts the zero point, for an instruction that takes signed weights.
    const IS_SIGNED: bool = false;

    /// Reads the first columns of `step`.
    unsafe fn load(step: &[[u8; 4]]) -> Self::Weights;
    /// Adds the dot product of `values` with each column of `weights`.
    unsafe fn dot(sums: Self::Sums, weights: Self::Weights, values: [i8; 4]) -> Self::Sums;
}

/// Computes `ROWS` rows, in passes of `VECTORS` vectors of columns.
///
/// # Safety
/// The CPU must have the instructions of `D`.
#[inline(always)]
pub unsafe fn dot_tile<D: DotOps, const ROWS: usize, const VECTORS: usize>(
    lhs: &[QuantizedGroup],
    rhs: &[Int8Block],
    sums: &mut [RowSums],
    prefetch: Prefetch,
) {
    let lhs = &lhs[..ROWS];
    let lanes = size_of::<D::Sums>() / size_of::<i32>();
    for first in (0..BLOCK).step_by(VECTORS * lanes) {
        let mut products = [[D::Sums::zeroed(); VECTORS]; ROWS];
        for (index, block) in rhs.iter().enumerate().take(lhs[0].values.len()) {
            if first == 0 {
                prefetch.block(index);
            }
            for (step_index, step) in block.0.iter().enumerate() {
                for vector in 0..VECTORS {
                    // SAFETY: the caller vouches for the instructions.
                    let weights = unsafe { D::load(&step[first + vector * lanes..]) };
                    for row in 0..ROWS {
                        let values = lhs[row].values[index].as_chunks().0[step_index];
                        let product = &mut products[row][vector];
                        // SAFETY: the caller vouches for the instructions.
                        *product = unsafe { D::dot(*product, weights, values) };
                    }
                }
            }
        }
        for row in 0..ROWS {
            let offset = if D::IS_SIGNED { 0 } else { lhs[row].offset };
            let products = products[row];
            add_scaled(
                &mut sums[row][first..],
                bytemuck::cast_slice(&products),
                offset,
                lhs[row].scale,
            );
        }
    }
}

/// Operations on plain arrays of `LANES` columns, for any CPU.
struct PlainOps<const LANES: usize>;

impl<const LANES: usize> DotOps for PlainOps<LANES>
where
    [i32; LANES]: Pod,
{
    type Sums = [i32; LANES];
    type Weights = [[u8; 4]; LANES];

    #[inline(always)]
    unsafe fn load(step: &[[u8; 4]]) -> Self::Weights {
        step.as_chunks().0[0]
    }

    #[inline(always)]
    unsafe fn dot(mut sums: Self::Sums, weights: Self::Weights, values: [i8; 4]) -> Self::Sums {
        for (sum, weights) in sums.iter_mut().zip(weights) {
            for (weight, value) in weights.into_iter().zip(values) {
                *sum += i32::from(i16::from(weight) * i16::from(value));
            }
        }
        sums
    }
}
