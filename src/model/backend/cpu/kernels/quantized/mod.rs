//! Weights in 8 or 4 bits, and their products in integer arithmetic.
//!
//! ```text
//! weight ≈ row_scale · w · R        w is int8, and R is the rotation of `hadamard.rs`
//! y  = (x · Rᵀ) · wᵀ · row_scale    x · Rᵀ is rounded to int8, with a scale for each group
//! dx = (dy · row_scale) · w · R     dy · row_scale is rounded in the same way
//! ```
//!
//! The rotation spreads outliers over their whole group, so one scale can serve a row of weights. A
//! scale for every 32 weights would put a float operation in the inner loop, and could not be taken
//! out of the backward pass's sum. An int4 weight is a compressed `w`, which is expanded to int8 a
//! few kilobytes at a time, so both precisions have the same microkernels. An int4 weight also has a
//! scale for each column, by which `x` is multiplied first and `dx` last.
//!
//! Integer sums are exact, so every microkernel gives the same bytes.

mod activations;
mod block;
mod column_scales;
mod gemm;
pub mod hadamard;
mod int4;
mod microkernel;
mod quantize;
#[cfg(test)]
mod tests;
mod weight;

pub use self::block::{BLOCK, ZERO_POINT};
pub use self::gemm::{backward, forward};
pub use self::microkernel::Int8Microkernel;
pub use self::weight::{QuantizedWeight, RowMajorCodes, WeightBits};

/// This many consecutive values of the inner index are rotated together, and share an activation scale.
pub const GROUP: usize = 256;
/// Both dimensions of a weight are padded to a multiple of this, which is one row of an AMX tile.
const PADDING: usize = 64;
