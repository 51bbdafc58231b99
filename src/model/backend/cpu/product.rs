//! Matrix products of any size, cut into tiles and shared among threads. Bounds are checked here,
//! once, so that the tiles need not.

use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

use super::matrix::{LANES, Matrix};
use super::spread::Spread;
use super::tile::{Join, Kernel, Tile};

/// A block of the left side, this many rows by `BLOCK_STEPS`, stays in the second-level cache.
const BLOCK_ROWS: usize = 96;
const BLOCK_STEPS: usize = 768;
/// The fewest steps of one row by one panel that are worth handing to another thread.
const TASK_WORK: usize = 2048;

#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub data: &'a [f32],
    pub rows: usize,
    pub steps: usize,
    pub row_stride: usize,
    pub step_stride: usize,
}

impl<'a> Left<'a> {
    pub fn of(matrix: &'a Matrix) -> Self {
        let (rows, steps) = (matrix.rows(), matrix.columns());
        Self { data: matrix.data(), rows, steps, row_stride: matrix.stride(), step_stride: 1 }
    }

    pub fn transposed(self) -> Self {
        let Self { data, rows, steps, row_stride, step_stride } = self;
        Self { data, rows: steps, steps: rows, row_stride: step_stride, step_stride: row_stride }
    }

    pub fn only_steps(self, steps: Range<usize>) -> Self {
        Self { data: &self.data[steps.start * self.step_stride..], steps: steps.len(), ..self }
    }
}

/// Panels of sixteen columns, in the format of the kernel that will read them.
#[derive(Clone, Copy)]
pub struct Right<'a> {
    pub data: &'a [f32],
    pub panels: usize,
    pub step_stride: usize,
    pub panel_stride: usize,
}

impl<'a> Right<'a> {
    pub fn of(matrix: &'a Matrix) -> Self {
        Self::rows(matrix.data(), matrix.stride())
    }

    /// f32 rows, one for each step, of a whole number of panels.
    pub fn rows(data: &'a [f32], stride: usize) -> Self {
        Self { data, panels: stride / LANES, step_stride: stride, panel_stride: LANES }
    }

    /// Panels that follow one another, each with all its steps together.
    pub fn packed(data: &'a [f32], panels: usize, steps: usize, words_per_step: usize) -> Self {
        Self { data, panels, step_stride: words_per_step, panel_stride: steps * words_per_step }
    }
}

/// `out = left · right`, or `out += left · right`.
pub struct Product<'a> {
    kernel: &'static Kernel,
    left: Left<'a>,
    right: Right<'a>,
    out: *mut f32,
    out_row: usize,
    /// For the first block of steps, and for the others.
    joins: [Join; 2],
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: `out` is borrowed exclusively, and `run_parallel` gives each thread its own part of it.
unsafe impl Sync for Product<'_> {}

impl<'a> Product<'a> {
    pub fn new(
        kernel: &'static Kernel,
        left: Left<'a>,
        right: Right<'a>,
        out: &'a mut [f32],
        out_row: usize,
    ) -> Self {
        let width = right.panels * LANES;
        assert!(left.steps > 0 && width > 0 && width <= out_row);
        if let Some(last) = left.rows.checked_sub(1) {
            assert!(last * left.row_stride + (left.steps - 1) * left.step_stride < left.data.len());
            assert!(last * out_row + width <= out.len());
        }
        let last = (right.panels - 1) * right.panel_stride + (left.steps - 1) * right.step_stride;
        assert!(last + kernel.format.words_per_step() <= right.data.len());
        Self {
            kernel,
            left,
            right,
            out: out.as_mut_ptr(),
            out_row,
            joins: [Join::Replace, Join::Add],
            borrow: PhantomData,
        }
    }

    pub fn into_matrix(
        kernel: &'static Kernel,
        left: Left<'a>,
        right: Right<'a>,
        out: &'a mut Matrix,
    ) -> Self {
        let stride = out.stride();
        Self::new(kernel, left, right, out.data_mut(), stride)
    }

    pub fn adding(self) -> Self {
        Self { joins: [Join::Add; 2], ..self }
    }

    /// Makes this one part of a longer sum, which comes out the same however it is divided.
    pub fn part_of_a_sum(self, is_first: bool) -> Self {
        let first = if is_first { Join::Replace } else { Join::Continue };
        Self { joins: [first, Join::Continue], ..self }
    }

    pub fn run(self) {
        self.block(0..self.left.rows, 0..self.right.panels);
    }

    pub fn run_parallel(self) {
        let (rows, panels) = (self.left.rows, self.right.panels);
        let blocks = rows.div_ceil(BLOCK_ROWS);
        let pairs = panels.div_ceil(2);
        let wanted = (8 * rayon::current_num_threads()).div_ceil(blocks.max(1));
        let columns = wanted.min(rows * panels * self.left.steps / TASK_WORK).clamp(1, pairs);
        (0..blocks * columns).into_par_iter().spread(|task| {
            let pairs = share(pairs, columns, task % columns);
            self.block(
                share(rows, blocks, task / columns),
                2 * pairs.start..panels.min(2 * pairs.end),
            );
        });
    }

    fn block(&self, rows: Range<usize>, panels: Range<usize>) {
        let Self { kernel, left, right, .. } = *self;
        // Few rows need the wider tile to keep enough sums in flight.
        let pairs_fit = rows.len().min(kernel.one_panel.len()) <= kernel.two_panels.len();
        let passes = left.steps.div_ceil(BLOCK_STEPS);
        for pass in 0..passes {
            let steps = share(left.steps, passes, pass);
            let mut panel = panels.start;
            while panel < panels.end {
                let (width, functions) = if pairs_fit && panel + 2 <= panels.end {
                    (2, kernel.two_panels)
                } else {
                    (1, kernel.one_panel)
                };
                let weights = right.data
                    [panel * right.panel_stride + steps.start * right.step_stride..]
                    .as_ptr();
                // Between them, the tiles of this panel fetch the next one.
                let tiles = rows.len().div_ceil(functions.len());
                let ahead_step = (2 * right.step_stride).div_ceil(tiles.max(1));
                let mut ahead = weights.wrapping_add(width * right.panel_stride);
                let mut row = rows.start;
                for remaining in (1..=tiles).rev() {
                    let height = if rows.end - row > 4 * functions.len() {
                        functions.len()
                    } else {
                        (rows.end - row).div_ceil(remaining)
                    };
                    let tile = Tile {
                        left: left.data[row * left.row_stride + steps.start * left.step_stride..]
                            .as_ptr(),
                        left_row: left.row_stride,
                        left_step: left.step_stride,
                        right: weights,
                        right_step: right.step_stride,
                        right_panel: right.panel_stride,
                        out: self.out.wrapping_add(row * self.out_row + panel * LANES),
                        out_row: self.out_row,
                        steps: steps.len(),
                        join: self.joins[pass.min(1)],
                        ahead,
                        ahead_step,
                    };
                    // SAFETY: `new` checked the bounds, and an `Isa` vouched for the kernel.
                    unsafe { functions[height - 1](&tile) };
                    ahead = ahead.wrapping_add(ahead_step * steps.len() / 2);
                    row += height;
                }
                panel += width;
            }
        }
    }
}

/// Part `index` of `total` things cut into `parts` nearly equal parts.
pub fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}
