//! GEMM: matrix products of any size, cut into tiles for the microkernel and shared among threads.
//!
//! ```text
//! lhs   [rows, steps]              activations, with any strides
//! rhs   [steps, panels * LANES]    usually weights; a panel is LANES = 16 adjacent columns
//! out   [rows, panels * LANES]     row-major
//! ```
//!
//! A *step* is one value of the inner index, or two if they are packed as bf16 pairs. Strides count
//! 4-byte words. Bounds are checked here, once, so that the microkernel need not check them.

use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

use super::microkernel::{Microkernel, OutputMode, TileArgs};
use crate::model::backend::cpu::support::isa::LANES;
use crate::model::backend::cpu::support::matrix::Matrix;
use crate::model::backend::cpu::support::threads::{ParForEach, nth_part};

/// A block of `lhs`, this many rows by `BLOCK_STEPS`, stays in the L2 cache.
const BLOCK_ROWS: usize = 96;
const BLOCK_STEPS: usize = 768;
/// The least work, as rows × panels × steps, that is worth handing to another thread.
const MIN_TASK_WORK: usize = 2048;

/// The left operand of a GEMM: a strided `[rows, steps]` view.
#[derive(Clone, Copy)]
pub struct GemmLhs<'a> {
    data: &'a [f32],
    rows: usize,
    steps: usize,
    row_stride: usize,
    step_stride: usize,
}

impl<'a> GemmLhs<'a> {
    pub fn from_matrix(matrix: &'a Matrix) -> Self {
        Self {
            data: matrix.data(),
            rows: matrix.rows(),
            steps: matrix.columns(),
            row_stride: matrix.stride(),
            step_stride: 1,
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn transposed(self) -> Self {
        let Self { data, rows, steps, row_stride, step_stride } = self;
        Self { data, rows: steps, steps: rows, row_stride: step_stride, step_stride: row_stride }
    }

    /// Narrows the view to a range of its steps.
    pub fn slice_steps(self, steps: Range<usize>) -> Self {
        Self { data: &self.data[steps.start * self.step_stride..], steps: steps.len(), ..self }
    }
}

/// The right operand of a GEMM: a view of panels, in the format of the microkernel that reads them.
#[derive(Clone, Copy)]
pub struct GemmRhs<'a> {
    data: &'a [f32],
    panels: usize,
    step_stride: usize,
    panel_stride: usize,
}

impl<'a> GemmRhs<'a> {
    pub fn from_matrix(matrix: &'a Matrix) -> Self {
        Self::row_major(matrix.data(), matrix.stride() / LANES, LANES)
    }

    /// Views data as `[steps, panels, words_per_step]`.
    pub fn row_major(data: &'a [f32], panels: usize, words_per_step: usize) -> Self {
        Self { data, panels, step_stride: panels * words_per_step, panel_stride: words_per_step }
    }

    /// Views data as `[panels, steps, words_per_step]`, so that each panel is contiguous.
    pub fn packed(data: &'a [f32], panels: usize, steps: usize, words_per_step: usize) -> Self {
        Self { data, panels, step_stride: words_per_step, panel_stride: steps * words_per_step }
    }
}

/// A matrix product `out = lhs · rhs` whose bounds have been checked, and which is ready to run.
pub struct Gemm<'a> {
    microkernel: &'static Microkernel,
    lhs: GemmLhs<'a>,
    rhs: GemmRhs<'a>,
    out: *mut f32,
    out_row_stride: usize,
    /// How the first block of steps is written to `out`.
    first_mode: OutputMode,
    /// How the later blocks of steps are written to `out`.
    later_mode: OutputMode,
    out_borrow: PhantomData<&'a mut [f32]>,
}

/// One thread's block of a product's output.
struct GemmTask<'a> {
    gemm: &'a Gemm<'a>,
    rows: Range<usize>,
    panels: Range<usize>,
}

// SAFETY: `out` is borrowed exclusively, and `tasks` gives each thread its own part of it.
unsafe impl Sync for Gemm<'_> {}

impl<'a> Gemm<'a> {
    /// Prepares a product. Panics unless every operand holds all that the microkernel will touch.
    pub fn new(
        microkernel: &'static Microkernel,
        lhs: GemmLhs<'a>,
        rhs: GemmRhs<'a>,
        out: &'a mut [f32],
        out_row_stride: usize,
    ) -> Self {
        let out_columns = rhs.panels * LANES;
        assert!(lhs.steps > 0 && out_columns > 0 && out_columns <= out_row_stride);
        assert!(lhs.steps.is_multiple_of(microkernel.step_multiple));
        let last_step = lhs.steps - 1;
        if let Some(last_row) = lhs.rows.checked_sub(1) {
            assert!(last_row * lhs.row_stride + last_step * lhs.step_stride < lhs.data.len());
            assert!(last_row * out_row_stride + out_columns <= out.len());
        }
        let last_rhs_offset = (rhs.panels - 1) * rhs.panel_stride + last_step * rhs.step_stride;
        assert!(last_rhs_offset + microkernel.format.words_per_step() <= rhs.data.len());
        Self {
            microkernel,
            lhs,
            rhs,
            out: out.as_mut_ptr(),
            out_row_stride,
            first_mode: OutputMode::Overwrite,
            later_mode: OutputMode::Add,
            out_borrow: PhantomData,
        }
    }

    /// Prepares a product whose output is a whole matrix.
    pub fn into_matrix(
        microkernel: &'static Microkernel,
        lhs: GemmLhs<'a>,
        rhs: GemmRhs<'a>,
        out: &'a mut Matrix,
    ) -> Self {
        let stride = out.stride();
        Self::new(microkernel, lhs, rhs, out.data_mut(), stride)
    }

    /// Changes the product to `out += lhs · rhs`, if `accumulates`.
    pub fn accumulating_if(self, accumulates: bool) -> Self {
        if accumulates { Self { first_mode: OutputMode::Add, ..self } } else { self }
    }

    /// Makes this one part of a product that is split along its steps. The parts must run in order,
    /// and then give the same bytes wherever the splits fall.
    pub fn part_of_split_sum(self, is_first_part: bool) -> Self {
        let first_mode = if is_first_part { OutputMode::Overwrite } else { OutputMode::Continue };
        Self { first_mode, later_mode: OutputMode::Continue, ..self }
    }

    /// Runs the product on this thread.
    pub fn run(self) {
        self.compute_block(0..self.lhs.rows, 0..self.rhs.panels);
    }

    /// Runs the product on all threads.
    pub fn run_parallel(self) {
        Self::run_in_parallel(&[self]);
    }

    /// Runs several products on all threads, which do not wait for each other between them.
    pub fn run_in_parallel(gemms: &[Self]) {
        let tasks: Vec<_> = gemms.iter().flat_map(Self::tasks).collect();
        tasks
            .par_iter()
            .par_for_each(|task| task.gemm.compute_block(task.rows.clone(), task.panels.clone()));
    }

    /// Cuts `out` into a grid of blocks that do not overlap.
    fn tasks(&self) -> impl Iterator<Item = GemmTask<'_>> {
        let rows = self.lhs.rows;
        let panels = self.rhs.panels;
        let row_blocks = rows.div_ceil(BLOCK_ROWS);
        // Columns are dealt out in pairs of panels, since a tile may be two panels wide.
        let panel_pairs = panels.div_ceil(2);
        // Aim for eight tasks a thread, unless that would make them too small.
        let wanted_column_blocks = (8 * rayon::current_num_threads()).div_ceil(row_blocks.max(1));
        let max_tasks = rows * panels * self.lhs.steps / MIN_TASK_WORK;
        let column_blocks = wanted_column_blocks.min(max_tasks).clamp(1, panel_pairs);
        (0..row_blocks * column_blocks).map(move |task| {
            let pairs = nth_part(panel_pairs, column_blocks, task % column_blocks);
            GemmTask {
                gemm: self,
                rows: nth_part(rows, row_blocks, task / column_blocks),
                panels: 2 * pairs.start..panels.min(2 * pairs.end),
            }
        })
    }

    /// Computes one block of `out`. The loops are over blocks of steps, then panels, then rows.
    fn compute_block(&self, rows: Range<usize>, panels: Range<usize>) {
        let Self { microkernel, lhs, rhs, .. } = *self;
        // With few rows, as in decode, only the wider tile keeps enough sums in flight.
        let use_two_panels =
            rows.len().min(microkernel.one_panel.len()) <= microkernel.two_panels.len();
        let step_blocks = lhs.steps.div_ceil(BLOCK_STEPS);
        for step_block in 0..step_blocks {
            let multiple = microkernel.step_multiple;
            let units = nth_part(lhs.steps / multiple, step_blocks, step_block);
            let steps = units.start * multiple..units.end * multiple;
            let output_mode = if step_block == 0 { self.first_mode } else { self.later_mode };
            let mut panel = panels.start;
            while panel < panels.end {
                let (tile_panels, tile_fns) = if use_two_panels && panel + 2 <= panels.end {
                    (2, microkernel.two_panels)
                } else {
                    (1, microkernel.one_panel)
                };
                let max_tile_rows = tile_fns.len();
                let rhs_offset = panel * rhs.panel_stride + steps.start * rhs.step_stride;
                let rhs_start = rhs.data[rhs_offset..].as_ptr();
                // Each tile of these panels prefetches its own part of the next panels.
                let tiles = rows.len().div_ceil(max_tile_rows);
                let prefetch_stride = (2 * rhs.step_stride).div_ceil(tiles.max(1));
                let mut prefetch = rhs_start.wrapping_add(tile_panels * rhs.panel_stride);
                let mut row = rows.start;
                for tiles_left in (1..=tiles).rev() {
                    // The last few tiles share their rows evenly, so that none is very short.
                    let tile_rows = if rows.end - row > 4 * max_tile_rows {
                        max_tile_rows
                    } else {
                        (rows.end - row).div_ceil(tiles_left)
                    };
                    let lhs_offset = row * lhs.row_stride + steps.start * lhs.step_stride;
                    let tile = TileArgs {
                        lhs: lhs.data[lhs_offset..].as_ptr(),
                        lhs_row_stride: lhs.row_stride,
                        lhs_step_stride: lhs.step_stride,
                        rhs: rhs_start,
                        rhs_step_stride: rhs.step_stride,
                        rhs_panel_stride: rhs.panel_stride,
                        out: self.out.wrapping_add(row * self.out_row_stride + panel * LANES),
                        out_row_stride: self.out_row_stride,
                        rows: tile_rows,
                        steps: steps.len(),
                        output_mode,
                        prefetch,
                        prefetch_stride,
                    };
                    // SAFETY: `new` checked the bounds, and the microkernel came from an
                    // `InstructionSet`, so this CPU can run it.
                    unsafe { tile_fns[tile_rows - 1](&tile) };
                    prefetch = prefetch.wrapping_add(prefetch_stride * steps.len() / 2);
                    row += tile_rows;
                }
                panel += tile_panels;
            }
        }
    }
}
