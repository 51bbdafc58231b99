//! Activations in main memory. Their buffers are recycled, so a steady loop allocates none.

use std::cell::RefCell;
use std::collections::BTreeMap;

use rayon::prelude::*;

use super::pages::Pages;
use super::spread::Spread;

/// The kernels work on this many columns at once.
pub const LANES: usize = 16;
/// With fewer elements than this, waking another thread costs more than it saves.
const WORTH_A_THREAD: usize = 4096;

thread_local! {
    /// Buffers by the width that they were made for, so that a wide one is not spent on a narrow matrix.
    static SPARE: RefCell<BTreeMap<usize, Vec<Pages>>> = const { RefCell::new(BTreeMap::new()) };
}

/// Rows are padded to whole panels. The padding holds leftovers, and never reaches a result.
#[derive(Default)]
pub struct Matrix {
    rows: usize,
    columns: usize,
    pages: Pages,
}

impl Matrix {
    /// A matrix of leftovers, for the caller to overwrite.
    pub fn scratch(rows: usize, columns: usize) -> Self {
        let needed = rows * columns.next_multiple_of(LANES);
        let spare = SPARE.with_borrow_mut(|spare| spare.get_mut(&size_class(columns))?.pop());
        // With room to spare, a slightly larger batch needs no new pages.
        let pages = spare
            .filter(|pages| pages.floats().len() >= needed)
            .unwrap_or_else(|| Pages::zeroed(needed + needed / 2));
        Self { rows, columns, pages }
    }

    pub fn zeros(rows: usize, columns: usize) -> Self {
        let mut matrix = Self::scratch(rows, columns);
        matrix.data_mut().fill(0.0);
        matrix
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The distance between rows in `data`.
    pub fn stride(&self) -> usize {
        self.columns.next_multiple_of(LANES)
    }

    pub fn data(&self) -> &[f32] {
        &self.pages.floats()[..self.rows * self.stride()]
    }

    pub fn data_mut(&mut self) -> &mut [f32] {
        let length = self.rows * self.stride();
        &mut self.pages.floats_mut()[..length]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.data()[row * self.stride()..][..self.columns]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let (stride, columns) = (self.stride(), self.columns);
        &mut self.data_mut()[row * stride..][..columns]
    }

    /// The rows without their padding.
    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.rows * self.columns);
        (0..self.rows).for_each(|row| values.extend_from_slice(self.row(row)));
        values
    }

    /// The rows, split among threads no finer than pays.
    pub fn par_rows(&mut self) -> impl IndexedParallelIterator<Item = &mut [f32]> {
        let (stride, columns) = (self.stride(), self.columns);
        let rows = self.data_mut().par_chunks_exact_mut(stride);
        rows.with_min_len(WORTH_A_THREAD.div_ceil(stride)).map(move |row| &mut row[..columns])
    }

    pub fn each_row(mut self, change: impl Fn(usize, &mut [f32]) + Sync) -> Self {
        self.par_rows().enumerate().spread(|(index, row)| change(index, row));
        self
    }
}

fn size_class(columns: usize) -> usize {
    columns.next_power_of_two()
}

impl Clone for Matrix {
    fn clone(&self) -> Self {
        Self::scratch(self.rows, self.columns)
            .each_row(|index, row| row.copy_from_slice(self.row(index)))
    }
}

impl Drop for Matrix {
    fn drop(&mut self) {
        let pages = std::mem::take(&mut self.pages);
        // A thread that is ending has no use for spares.
        let _ = SPARE.try_with(|spare| {
            spare.borrow_mut().entry(size_class(self.columns)).or_default().push(pages)
        });
    }
}
