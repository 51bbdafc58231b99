//! Attention's backward pass. It computes each tile's scores again instead of having kept them.

use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use super::attention::{causal_softmax, gather, head, scatter, tiles};
use super::matrix::Matrix;
use super::product::{Left, Product, Right};
use super::rows;
use super::spread::Spread;
use super::strip::{Columns, Rows};
use super::tile::Kernel;
use crate::model::batch::{Batch, Segment};
use crate::model::config::AttentionConfig;

/// A long segment's tiles are dealt to one task for every this many tokens.
const TASK_TOKENS: usize = 128;
const MOST_TASKS: usize = 8;

/// Every `of`th tile of a segment, from tile `part` on, for one key head.
struct Task<'a> {
    segment: &'a Segment,
    key_head: usize,
    part: usize,
    of: usize,
}

pub fn gradients(
    kernel: &'static Kernel,
    heads: &AttentionConfig,
    batch: &Batch,
    qkv: &[Matrix; 3],
    dy: &Matrix,
) -> [Matrix; 3] {
    let mut tasks = vec![];
    for key_head in 0..heads.num_kv_heads {
        for segment in &batch.segments {
            let of = segment.rows.len().div_ceil(TASK_TOKENS).min(MOST_TASKS);
            tasks.extend((0..of).map(|part| Task { segment, key_head, part, of }));
        }
    }
    let dq = Mutex::new(Matrix::scratch(dy.rows(), dy.columns()));
    let (mut dk, mut dv) =
        (Matrix::zeros(dy.rows(), qkv[1].columns()), Matrix::zeros(dy.rows(), qkv[2].columns()));
    // Tasks share keys, so each sums its own gradients, and those are added in a fixed order.
    // Taking the tasks in waves bounds how many such sums exist at once.
    for wave in tasks.chunks(16 * rayon::current_num_threads()) {
        let mut sums = vec![[vec![], vec![]]; wave.len()];
        (wave, &mut sums)
            .into_par_iter()
            .spread(|(task, sums)| *sums = task.run(kernel, heads, batch, qkv, dy, &dq));
        for (task, sums) in wave.iter().zip(sums) {
            for (total, sum) in [&mut dk, &mut dv].into_iter().zip(sums) {
                for (row, sum) in task.context(batch).zip(sum.chunks_exact(heads.head_dim)) {
                    rows::add(&mut total.row_mut(row)[task.key_head * heads.head_dim..], sum);
                }
            }
        }
    }
    [dq.into_inner().unwrap_or_else(PoisonError::into_inner), dk, dv]
}

impl Task<'_> {
    /// The rows of the batch that the segment can see, by position.
    fn context<'a>(&self, batch: &'a Batch) -> impl Iterator<Item = usize> + 'a {
        batch.context(self.segment).iter().flat_map(|span| batch.segments[span.slot].rows.clone())
    }

    /// Writes its queries' gradients to `dq`, and returns those of its context's keys and values.
    fn run(
        &self,
        kernel: &'static Kernel,
        heads: &AttentionConfig,
        batch: &Batch,
        [q, k, v]: &[Matrix; 3],
        dy: &Matrix,
        dq: &Mutex<Matrix>,
    ) -> [Vec<f32>; 2] {
        let width = heads.head_dim;
        let (mut key_columns, mut key_rows, mut value_columns) =
            (Columns::default(), Rows::default(), Columns::default());
        for (position, row) in self.context(batch).enumerate() {
            key_columns.set(position, head(k.row(row), self.key_head, width));
            key_rows.set(position, head(k.row(row), self.key_head, width));
            value_columns.set(position, head(v.row(row), self.key_head, width));
        }
        let length = batch.context_length(self.segment);
        let (mut dk, mut dv) = (Matrix::zeros(length, width), Matrix::zeros(length, width));
        let product = |left: &Matrix, right: Right, columns: usize| {
            let mut out = Matrix::scratch(left.rows(), columns);
            Product::into_matrix(kernel, Left::of(left), right, &mut out).run();
            out
        };

        for tokens in tiles(self.segment.rows.clone()).skip(self.part).step_by(self.of) {
            let visible = batch.positions[tokens.end - 1] + 1;
            let [queries, dy] = [q, dy].map(|x| gather(x, heads, tokens.clone(), self.key_head));
            let mut weights = product(&queries, key_columns.first(visible, width), visible);
            let mut d_scores = product(&dy, value_columns.first(visible, width), visible);
            for index in 0..queries.rows() {
                let seen = batch.positions[tokens.start + index / heads.num_kv_groups()] + 1;
                causal_softmax(weights.row_mut(index), seen, heads.scale());
                rows::softmax_backward(weights.row(index), d_scores.row_mut(index), heads.scale());
            }
            scatter(
                &product(&d_scores, key_rows.all(width), width),
                heads,
                tokens.start,
                self.key_head,
                dq,
            );
            for (left, right, sum) in [(&d_scores, &queries, &mut dk), (&weights, &dy, &mut dv)] {
                Product::into_matrix(kernel, Left::of(left).transposed(), Right::of(right), sum)
                    .adding()
                    .run();
            }
        }
        // Plain vectors, since a matrix's buffer is recycled by the thread that drops it.
        [dk, dv].map(|sum| sum.to_vec())
    }
}
