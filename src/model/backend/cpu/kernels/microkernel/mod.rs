//! The GEMM microkernel: the innermost loop of every matrix product, written once for all
//! instruction sets.
//!
//! One call computes a *tile* of `out = lhs · rhs`, and keeps all its sums in registers:
//!
//! ```text
//! lhs   [ROWS, steps]
//! rhs   [steps, PANELS * LANES]   a panel is LANES = 16 adjacent columns
//! out   [ROWS, PANELS * LANES]    ROWS is at most 8 except in AMX, and PANELS is 1 or 2
//! ```
//!
//! A *step* is one value of the inner index k, or two values in `GemmPanelLayout::Bf16Pairs`. A *word* is
//! four bytes, which hold one f32 or two bf16.
//!
//! Each output is summed in an order that depends only on k. That makes it the same whatever the
//! tile's size, and so whatever the batch or the number of threads.
//!
//! To add an instruction set, implement [`SimdOps`] in a file beside `x86.rs`, instantiate it with
//! `microkernel!`, and list it in `dispatch.rs`.

mod amx;
mod dispatch;
#[cfg(test)]
mod emulated;
#[cfg(target_arch = "aarch64")]
mod neon;
mod plain;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use self::dispatch::InstructionSet;
use crate::model::backend::cpu::support::isa::{LANES, prefetch};

/// The vector operations that the microkernel needs from an instruction set.
///
/// # Safety
/// Every method needs a CPU with that instruction set, and a pointer that is valid for what the
/// method reads or writes.
trait SimdOps {
    /// `LANES` running sums in f32: one row of one panel of `out`.
    type Sums: Copy;
    /// One step of one row of `lhs`.
    type Lhs: Copy;
    /// One step of one panel of `rhs`.
    type Rhs: Copy;

    unsafe fn load(from: *const f32) -> Self::Sums;
    unsafe fn store(to: *mut f32, sums: Self::Sums);
    unsafe fn add(a: Self::Sums, b: Self::Sums) -> Self::Sums;
    /// Reads one word, to be multiplied into every lane.
    unsafe fn load_lhs(from: *const f32) -> Self::Lhs;
    /// Reads `GemmPanelLayout::words_per_step` words.
    unsafe fn load_rhs(from: *const f32) -> Self::Rhs;
    /// Returns `sums + lhs * rhs`.
    unsafe fn multiply_add(lhs: Self::Lhs, rhs: Self::Rhs, sums: Self::Sums) -> Self::Sums;
}

/// The arguments of one microkernel call: where its operands are. Strides count words.
#[derive(Clone, Copy)]
pub struct TileArgs {
    pub lhs: *const f32,
    pub lhs_row_stride: usize,
    pub lhs_step_stride: usize,
    pub rhs: *const f32,
    pub rhs_step_stride: usize,
    pub rhs_panel_stride: usize,
    pub out: *mut f32,
    pub out_row_stride: usize,
    /// Only AMX reads this. The other microkernels have a function for each number of rows.
    #[cfg_attr(not(any(test, target_arch = "x86_64")), expect(dead_code))]
    pub rows: usize,
    pub steps: usize,
    pub output_mode: OutputMode,
    /// The part of `rhs` to prefetch for a later tile. This address need not be valid.
    pub prefetch: *const f32,
    /// How far `prefetch` advances every two steps.
    pub prefetch_stride: usize,
}

/// What a tile does with the values that `out` already holds.
#[derive(Clone, Copy, PartialEq)]
pub enum OutputMode {
    Overwrite,
    /// The old values are added last. A large one would otherwise round every term of the sum.
    Add,
    /// The sums start from the old values, so that cutting a sum in two does not change its rounding.
    Continue,
}

/// `compute_tile` for one instruction set and one tile shape.
pub type TileFn = unsafe fn(&TileArgs);

/// The microkernel for one instruction set and one panel format, in every tile shape that it has.
pub struct Microkernel {
    pub format: GemmPanelLayout,
    /// A tile's number of steps must be a multiple of this.
    pub step_multiple: usize,
    /// Entry `n` computes a tile of `n + 1` rows by one panel.
    pub one_panel: &'static [TileFn],
    /// Entry `n` computes a tile of `n + 1` rows by two panels.
    pub two_panels: &'static [TileFn],
}

/// How one step of one panel of `rhs` is stored.
#[derive(Clone, Copy, PartialEq)]
pub enum GemmPanelLayout {
    /// Sixteen f32, one for each column.
    F32,
    /// Eight words. Word `n` has column `n` in its low half and column `n + 8` in its high half.
    Bf16Columns,
    /// Sixteen words, one for each column, each with two consecutive values of k. `lhs` must be
    /// packed in such pairs too.
    Bf16Pairs,
}

impl GemmPanelLayout {
    #[inline(always)]
    pub fn words_per_step(self) -> usize {
        if self == Self::Bf16Columns { LANES / 2 } else { LANES }
    }

    /// Returns the number of steps in an inner dimension of `inner_dim` values.
    #[inline(always)]
    pub fn steps(self, inner_dim: usize) -> usize {
        if self == Self::Bf16Pairs { inner_dim.div_ceil(2) } else { inner_dim }
    }
}

/// Computes one tile of `ROWS` rows by `PANELS` panels.
///
/// # Safety
/// The CPU must have the instructions of `S`, and `tile` must describe valid memory of this shape.
#[inline(always)]
unsafe fn compute_tile<S: SimdOps, const ROWS: usize, const PANELS: usize>(tile: &TileArgs) {
    let mut tile = *tile;
    // SAFETY: the caller vouches for the instructions, and every address that is read or written is
    // within the tile's shape.
    unsafe {
        let mut sums = [[S::load([0.0; LANES].as_ptr()); PANELS]; ROWS];
        if tile.output_mode == OutputMode::Continue {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (panel, sums) in sums.iter_mut().enumerate() {
                    *sums = S::load(tile.out.add(row * tile.out_row_stride + panel * LANES));
                }
            }
        }
        for _ in 0..tile.steps / 2 {
            for panel in 0..PANELS {
                prefetch(tile.prefetch.wrapping_add(panel * tile.rhs_panel_stride));
            }
            tile.prefetch = tile.prefetch.wrapping_add(tile.prefetch_stride);
            accumulate_step::<S, ROWS, PANELS>(&mut tile, &mut sums);
            accumulate_step::<S, ROWS, PANELS>(&mut tile, &mut sums);
        }
        if tile.steps % 2 == 1 {
            accumulate_step::<S, ROWS, PANELS>(&mut tile, &mut sums);
        }
        for (row, sums) in sums.iter().enumerate() {
            for (panel, sums) in sums.iter().enumerate() {
                let out = tile.out.add(row * tile.out_row_stride + panel * LANES);
                let result = if tile.output_mode == OutputMode::Add {
                    S::add(S::load(out), *sums)
                } else {
                    *sums
                };
                S::store(out, result);
            }
        }
    }
}

/// Adds one step's products to `sums`, and moves `tile.lhs` and `tile.rhs` on to the next step.
///
/// # Safety
/// The conditions of `compute_tile` must hold, and the tile must have a step left.
#[inline(always)]
unsafe fn accumulate_step<S: SimdOps, const ROWS: usize, const PANELS: usize>(
    tile: &mut TileArgs,
    sums: &mut [[S::Sums; PANELS]; ROWS],
) {
    // SAFETY: the caller vouches for the instructions, and only the present step is read.
    unsafe {
        let mut rhs = [S::load_rhs(tile.rhs); PANELS];
        for (panel, rhs) in rhs.iter_mut().enumerate().skip(1) {
            *rhs = S::load_rhs(tile.rhs.add(panel * tile.rhs_panel_stride));
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            let lhs = S::load_lhs(tile.lhs.add(row * tile.lhs_row_stride));
            for panel in 0..PANELS {
                sums[panel] = S::multiply_add(lhs, rhs[panel], sums[panel]);
            }
        }
    }
    tile.lhs = tile.lhs.wrapping_add(tile.lhs_step_stride);
    tile.rhs = tile.rhs.wrapping_add(tile.rhs_step_stride);
}

/// Builds a [`Microkernel`] from a panel format, a function with the generic parameters of
/// `compute_tile`, a [`SimdOps`] type, and the row counts of the one-panel and two-panel tiles. Each
/// list must count up from 1.
macro_rules! microkernel {
    ($format:ident, $function:ident, $ops:ty, [$($one:literal)*], [$($two:literal)*]) => {
        Microkernel {
            format: GemmPanelLayout::$format,
            step_multiple: 1,
            one_panel: &[$($function::<$ops, $one, 1>),*],
            two_panels: &[$($function::<$ops, $two, 2>),*],
        }
    };
}
use microkernel;
