//! The short causal convolution, with its SiLU.

use std::collections::HashMap;

use rayon::prelude::*;

use crate::model::backend::cpu::kernels::rowwise::exp;
use crate::model::backend::cpu::support::isa::vectorised;
use crate::model::backend::cpu::support::matrix::Matrix;
use crate::model::backend::recurrent::{ConvInput, ConvLayout};
use crate::model::batch::TokenBatch;

/// For each slot, its last `K - 1` inputs, end to end.
pub type KeptInputs = HashMap<usize, Vec<f32>>;

/// Returns `y`, and keeps each segment's last inputs for the next batch.
pub fn forward(
    layout: &ConvLayout,
    batch: &TokenBatch,
    kept: &mut KeptInputs,
    x: &Matrix,
    weight: &Matrix,
) -> Matrix {
    let y = weighted_sums(layout, kept, x, weight).update_rows(|_, row| {
        vectorised(
            #[inline(always)]
            || row.iter_mut().for_each(|sum| *sum /= 1.0 + exp(-*sum)),
        );
    });
    let zeros = vec![0.0; x.columns()];
    let last_inputs = batch.segments.par_iter().map(|segment| {
        let inputs = layout.inputs_of(segment.rows.end - 1)[1..].iter();
        let rows = Vec::from_iter(inputs.map(|&input| input_row(input, kept, x).unwrap_or(&zeros)));
        (segment.slot, rows.concat())
    });
    let last_inputs: Vec<_> = last_inputs.collect();
    kept.extend(last_inputs);
    y
}

/// Returns `[d_sum, dx]`.
pub fn backward(layout: &ConvLayout, x: &Matrix, weight: &Matrix, dy: Matrix) -> [Matrix; 2] {
    let d_sum = weighted_sums(layout, &KeptInputs::new(), x, weight).update_rows(|index, row| {
        vectorised(
            #[inline(always)]
            || {
                for (sum, dy) in row.iter_mut().zip(dy.row(index)) {
                    let sigmoid = (1.0 + exp(-*sum)).recip();
                    *sum = dy * sigmoid * (1.0 + *sum * (1.0 - sigmoid));
                }
            },
        );
    });
    let readers = layout.readers();
    let dx = dy.update_rows(|index, row| {
        row.fill(0.0);
        for reader in &readers[index] {
            add_product(row, d_sum.row(reader / weight.rows()), weight.row(reader % weight.rows()));
        }
    });
    [d_sum, dx]
}

fn weighted_sums(layout: &ConvLayout, kept: &KeptInputs, x: &Matrix, weight: &Matrix) -> Matrix {
    Matrix::scratch(x.rows(), x.columns()).update_rows(|index, row| {
        row.fill(0.0);
        for (tap, &input) in layout.inputs_of(index).iter().enumerate() {
            if let Some(input) = input_row(input, kept, x) {
                add_product(row, input, weight.row(tap));
            }
        }
    })
}

fn input_row<'a>(input: ConvInput, kept: &'a KeptInputs, x: &'a Matrix) -> Option<&'a [f32]> {
    match input {
        ConvInput::Zero => None,
        ConvInput::Row(row) => Some(x.row(row)),
        ConvInput::Kept { slot, index } => Some(&kept[&slot][index * x.columns()..][..x.columns()]),
    }
}

fn add_product(add_to: &mut [f32], a: &[f32], b: &[f32]) {
    vectorised(
        #[inline(always)]
        || add_to.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b),
    );
}
