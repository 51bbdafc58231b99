//! Holds activations in main memory. Their buffers are recycled, so a steady loop allocates none.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

use super::buffer::AlignedBuffer;
use super::isa::LANES;
use super::threads::ParForEach;

/// With fewer elements than this, waking another thread costs more than it saves.
const MIN_ELEMENTS_PER_THREAD: usize = 4096;

thread_local! {
    /// The buffers of dropped matrices, by `size_class`, so that a wide buffer is not spent on a
    /// narrow matrix.
    static BUFFER_POOL: RefCell<BTreeMap<usize, Vec<AlignedBuffer>>> =
        const { RefCell::new(BTreeMap::new()) };
}

/// A row-major f32 matrix whose rows are padded to a multiple of `LANES`.
///
/// The padding holds arbitrary values, which a kernel may read but must keep out of its result.
#[derive(Default)]
pub struct Matrix {
    rows: usize,
    columns: usize,
    buffer: AlignedBuffer,
}

impl Matrix {
    /// Returns a matrix of arbitrary values, for the caller to overwrite.
    pub fn scratch(rows: usize, columns: usize) -> Self {
        let needed = rows * columns.next_multiple_of(LANES);
        let recycled =
            BUFFER_POOL.with_borrow_mut(|pool| pool.get_mut(&size_class(columns))?.pop());
        // A new buffer has room to spare, so that a slightly larger batch can reuse it.
        let buffer = recycled
            .filter(|buffer| buffer.floats().len() >= needed)
            .unwrap_or_else(|| AlignedBuffer::zeroed(needed + needed / 2));
        Self { rows, columns, buffer }
    }

    pub fn zeros(rows: usize, columns: usize) -> Self {
        let mut matrix = Self::scratch(rows, columns);
        matrix.data_mut().fill(0.0);
        matrix
    }

    pub fn zeros_in_parallel(rows: usize, columns: usize) -> Self {
        Self::scratch(rows, columns).update_rows(|_, row| row.fill(0.0))
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Returns the distance between rows in `data`.
    pub fn stride(&self) -> usize {
        self.columns.next_multiple_of(LANES)
    }

    /// Returns all rows with their padding.
    pub fn data(&self) -> &[f32] {
        &self.buffer.floats()[..self.rows * self.stride()]
    }

    pub fn data_mut(&mut self) -> &mut [f32] {
        let len = self.rows * self.stride();
        &mut self.buffer.floats_mut()[..len]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.data()[row * self.stride()..][..self.columns]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let stride = self.stride();
        let columns = self.columns;
        &mut self.data_mut()[row * stride..][..columns]
    }

    /// Copies the rows without their padding.
    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.rows * self.columns);
        for row in 0..self.rows {
            values.extend_from_slice(self.row(row));
        }
        values
    }

    /// Iterates over the rows in parallel, in pieces that are each worth a thread.
    pub fn par_rows_mut(&mut self) -> impl IndexedParallelIterator<Item = &mut [f32]> {
        let stride = self.stride();
        let columns = self.columns;
        self.data_mut()
            .par_chunks_exact_mut(stride)
            .with_min_len(MIN_ELEMENTS_PER_THREAD.div_ceil(stride))
            .map(move |row| &mut row[..columns])
    }

    /// Calls `update(index, row)` on every row in parallel, and returns the matrix.
    pub fn update_rows(mut self, update: impl Fn(usize, &mut [f32]) + Sync) -> Self {
        self.par_rows_mut().enumerate().par_for_each(|(index, row)| update(index, row));
        self
    }
}

/// A matrix that several threads write at once, each in its own part.
pub struct SharedOutput<'a> {
    data: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut Matrix>,
}

// SAFETY: the matrix is borrowed exclusively, and the callers of `part_of_row` keep apart.
unsafe impl Sync for SharedOutput<'_> {}

impl<'a> SharedOutput<'a> {
    pub fn new(matrix: &'a mut Matrix) -> Self {
        let (rows, columns, stride) = (matrix.rows, matrix.columns, matrix.stride());
        Self { data: matrix.data_mut().as_mut_ptr(), rows, columns, stride, borrow: PhantomData }
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// # Safety
    /// Nothing else may use these elements while the result lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller vouches that the part is its own")]
    pub unsafe fn part_of_row(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        assert!(row < self.rows && columns.start <= columns.end && columns.end <= self.columns);
        let start = self.data.wrapping_add(row * self.stride + columns.start);
        // SAFETY: the part is within the matrix, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(start, columns.len()) }
    }
}

fn size_class(columns: usize) -> usize {
    columns.next_power_of_two()
}

impl Clone for Matrix {
    fn clone(&self) -> Self {
        Self::scratch(self.rows, self.columns)
            .update_rows(|index, row| row.copy_from_slice(self.row(index)))
    }
}

impl Drop for Matrix {
    fn drop(&mut self) {
        let buffer = std::mem::take(&mut self.buffer);
        // This fails only on a thread that is ending, which has no more use for buffers.
        let _ = BUFFER_POOL.try_with(|pool| {
            pool.borrow_mut().entry(size_class(self.columns)).or_default().push(buffer)
        });
    }
}
