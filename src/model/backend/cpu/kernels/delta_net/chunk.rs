//! The delta rule's backward pass over one chunk of `n` tokens of one head, in matrix products.
//!
//! A token reads the state twice: with its key before it writes, and with its query afterwards.
//! Row `t` of `reads` is token `t`'s query, and row `n + t` is its key. What a read `r` returns is
//!
//! ```text
//! from_start[r] * first_stateᵀ · reads[r]  +  Σ weights[r, s] * updates[s]
//! weights = (reads · keysᵀ) * decays                                       [2n, n]
//! last_state = total_decay * first_state + Σ to_end[s] * keys[s] · updates[s]ᵀ
//! ```
//!
//! `decays[r, s]` is the decay from token `s` to the read, or 0 if `s` has not written by then.
//! States and their gradients are held transposed, as `[value_head_dim, key_head_dim]`.

use std::ops::Range;

use super::head::HeadInputs;
use crate::model::backend::cpu::kernels::gemm::{Gemm, GemmLhs, GemmRhs};
use crate::model::backend::cpu::kernels::microkernel::Microkernel;
use crate::model::backend::cpu::kernels::rowwise::{add, add_scaled, dot, exp, scale};
use crate::model::backend::cpu::support::matrix::Matrix;

pub struct Chunk<'a> {
    microkernel: &'static Microkernel,
    head: &'a HeadInputs<'a>,
    rows: Range<usize>,
    first_state: Matrix,
    /// The error of each row of the batch.
    errors: &'a Matrix,
    reads: Matrix,
    keys: Matrix,
    updates: Matrix,
    decays: Matrix,
    from_start: Vec<f32>,
    to_end: Vec<f32>,
}

/// The gradients of a chunk's inputs, with a row or an entry for each token.
pub struct ChunkGrads {
    /// This has further rows, which mean nothing.
    pub q: Matrix,
    pub k: Matrix,
    pub v: Matrix,
    pub beta: Vec<f32>,
    pub log_decay: Vec<f32>,
}

impl<'a> Chunk<'a> {
    pub fn new(
        microkernel: &'static Microkernel,
        head: &'a HeadInputs<'a>,
        rows: Range<usize>,
        first_state: Matrix,
        errors: &'a Matrix,
    ) -> Self {
        let n = rows.len();
        let gates = &head.gates[rows.clone()];
        // The sums are in f64, because their differences may be far smaller than they are.
        let log_decays = Vec::from_iter(gates.iter().scan(0.0, |sum, gates| {
            *sum += f64::from(gates.log_decay);
            Some(*sum)
        }));
        let decay = |from: usize, to: usize| exp((log_decays[to] - log_decays[from]) as f32);
        let mut decays = Matrix::zeros(2 * n, n);
        for token in 0..n {
            for earlier in 0..token {
                decays.row_mut(token)[earlier] = decay(earlier, token);
                decays.row_mut(n + token)[earlier] = decays.row(token)[earlier];
            }
            decays.row_mut(token)[token] = 1.0;
        }
        let keys = || rows.clone().map(|row| head.k(row));
        let updates = stack(rows.clone().map(|row| errors.row(row)));
        Self {
            microkernel,
            head,
            first_state,
            errors,
            reads: stack(rows.clone().map(|row| head.q(row)).chain(keys())),
            keys: stack(keys()),
            updates: scale_rows(updates, gates.iter().map(|gates| gates.beta)),
            decays,
            from_start: Vec::from_iter(log_decays.iter().map(|&sum| exp(sum as f32))).repeat(2),
            to_end: (0..n).map(|token| decay(token, n - 1)).collect(),
            rows,
        }
    }

    /// Turns `state_grad` from the gradient of the last state into that of the first.
    pub fn backward(&self, dy: &Matrix, state_grad: &mut Matrix) -> ChunkGrads {
        let n = self.rows.len();
        let weights =
            multiply(self.product(lhs(&self.reads), &transpose(&self.keys)), &self.decays);
        let dy = || self.rows.clone().map(|row| &dy.row(row)[self.head.value_columns()]);

        // The keys' reads change the updates, so their gradients are found from the last token back.
        let d_updates = self.product(lhs(&self.keys), &transpose(state_grad));
        let mut d_updates = scale_rows(d_updates, self.to_end.iter().copied());
        self.add_product(
            lhs(&weights).transposed().slice_steps(0..n),
            &stack(dy()),
            &mut d_updates,
        );
        let mut d_results = stack(dy().chain(dy()));
        let mut dv = Matrix::zeros(n, d_updates.columns());
        let mut d_beta = vec![0.0; n];
        for (token, row) in self.rows.clone().enumerate().rev() {
            d_beta[token] = dot(d_updates.row(token), self.errors.row(row));
            add_scaled(dv.row_mut(token), d_updates.row(token), self.head.gates[row].beta);
            d_results.row_mut(n + token).copy_from_slice(dv.row(token));
            scale(d_results.row_mut(n + token), -1.0);
            for (earlier, &weight) in weights.row(n + token)[..token].iter().enumerate() {
                add_scaled(d_updates.row_mut(earlier), d_results.row(n + token), weight);
            }
        }

        let d_weights = self.product(lhs(&d_results), &transpose(&self.updates));
        let d_results = scale_rows(d_results, self.from_start.iter().copied());
        let mut d_reads = self.product(lhs(&d_results), &self.first_state);
        let mut dk =
            scale_rows(self.product(lhs(&self.updates), state_grad), self.to_end.iter().copied());
        let d_log_decay =
            self.log_decay_grads(&multiply(weights, &d_weights), &d_reads, &dk, state_grad);

        let d_dots = multiply(d_weights, &self.decays);
        self.add_product(lhs(&d_dots), &self.keys, &mut d_reads);
        self.add_product(lhs(&d_dots).transposed(), &self.reads, &mut dk);
        for token in 0..n {
            add(dk.row_mut(token), d_reads.row(n + token));
        }
        scale(state_grad.data_mut(), self.from_start[n - 1]);
        self.add_product(lhs(&d_results).transposed(), &self.reads, state_grad);
        ChunkGrads { q: d_reads, k: dk, v: dv, beta: d_beta, log_decay: d_log_decay }
    }

    /// A token's decay scales every term that was written before it and is read from it on. The
    /// gradient of its logarithm is the sum of those terms, each times its own gradient.
    ///
    /// `terms` has them from each write to each read. `d_reads` comes from the first state alone,
    /// and `dk` from the last.
    fn log_decay_grads(
        &self,
        terms: &Matrix,
        d_reads: &Matrix,
        dk: &Matrix,
        state_grad: &Matrix,
    ) -> Vec<f32> {
        let n = self.rows.len();
        let mut grads = vec![0.0; n];
        let mut add_read = |from_first_state: f32, from_writes: &[f32]| {
            let mut sum = from_first_state;
            for (grad, term) in grads.iter_mut().zip(from_writes) {
                *grad += sum;
                sum += term;
            }
        };
        for read in 0..2 * n {
            add_read(dot(self.reads.row(read), d_reads.row(read)), &terms.row(read)[..=read % n]);
        }
        let state_rows = 0..state_grad.rows();
        let overlap: f32 =
            state_rows.map(|row| dot(state_grad.row(row), self.first_state.row(row))).sum();
        let to_last_state =
            Vec::from_iter((0..n).map(|token| dot(self.keys.row(token), dk.row(token))));
        add_read(self.from_start[n - 1] * overlap, &to_last_state);
        grads
    }

    fn product(&self, lhs: GemmLhs, rhs: &Matrix) -> Matrix {
        let mut out = Matrix::scratch(lhs.rows(), rhs.columns());
        Gemm::into_matrix(self.microkernel, lhs, GemmRhs::from_matrix(rhs), &mut out).run();
        out
    }

    fn add_product(&self, lhs: GemmLhs, rhs: &Matrix, sum: &mut Matrix) {
        Gemm::into_matrix(self.microkernel, lhs, GemmRhs::from_matrix(rhs), sum)
            .accumulating_if(true)
            .run();
    }
}

fn lhs(matrix: &Matrix) -> GemmLhs<'_> {
    GemmLhs::from_matrix(matrix)
}

fn stack<'a>(rows: impl Iterator<Item = &'a [f32]>) -> Matrix {
    let rows = Vec::from_iter(rows);
    let mut matrix = Matrix::scratch(rows.len(), rows[0].len());
    for (index, row) in rows.into_iter().enumerate() {
        matrix.row_mut(index).copy_from_slice(row);
    }
    matrix
}

fn transpose(matrix: &Matrix) -> Matrix {
    let mut transposed = Matrix::scratch(matrix.columns(), matrix.rows());
    let rows = matrix.data().chunks_exact(matrix.stride());
    for column in 0..matrix.columns() {
        for (value, row) in transposed.row_mut(column).iter_mut().zip(rows.clone()) {
            *value = row[column];
        }
    }
    transposed
}

fn scale_rows(mut matrix: Matrix, factors: impl Iterator<Item = f32>) -> Matrix {
    for (row, factor) in factors.enumerate() {
        scale(matrix.row_mut(row), factor);
    }
    matrix
}

/// Multiplies element by element.
fn multiply(mut matrix: Matrix, factors: &Matrix) -> Matrix {
    for row in 0..matrix.rows() {
        matrix
            .row_mut(row)
            .iter_mut()
            .zip(factors.row(row))
            .for_each(|(value, factor)| *value *= factor);
    }
    matrix
}
