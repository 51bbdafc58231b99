use rand::Rng;

use super::block::Int8Block;
use super::*;
use crate::model::backend::cpu::support::matrix::Matrix;
use crate::random::Seed;

fn matrix(rows: usize, columns: usize, mut value: impl FnMut(usize, usize) -> f32) -> Matrix {
    let mut matrix = Matrix::scratch(rows, columns);
    for row in 0..rows {
        for (column, cell) in matrix.row_mut(row).iter_mut().enumerate() {
            *cell = value(row, column);
        }
    }
    matrix
}

fn random(name: &str, rows: usize, columns: usize) -> Matrix {
    let mut rng = Seed::new(0).derive(name).rng();
    matrix(rows, columns, |_, _| rng.random_range(-1.0..1.0))
}

fn quantize(bits: WeightBits, weight: &Matrix) -> QuantizedWeight {
    let read =
        |rows: std::ops::Range<usize>| Ok(rows.flat_map(|row| weight.row(row).to_vec()).collect());
    QuantizedWeight::new::<()>(bits, (weight.rows(), weight.columns()), read).unwrap()
}

/// Returns the results of the forward pass and of the backward pass.
fn products(
    microkernel: &Int8Microkernel,
    weight: &QuantizedWeight,
    x: &Matrix,
    dy: &Matrix,
) -> [Vec<f32>; 2] {
    let mut y = [Matrix::scratch(x.rows(), weight.out_features)];
    forward(microkernel, x, &[weight], &mut y, false);
    [y[0].to_vec(), backward(microkernel, dy, weight, None).to_vec()]
}

fn assert_same_on_every_microkernel(weight: &Matrix, x: &Matrix, dy: &Matrix) {
    let microkernels = Int8Microkernel::all_supported();
    for bits in [WeightBits::Int8, WeightBits::Int4] {
        let weight = quantize(bits, weight);
        let plain = products(microkernels[0], &weight, x, dy);
        assert!(plain.iter().flatten().all(|value| value.is_finite()));
        for (index, microkernel) in microkernels.iter().enumerate() {
            assert!(products(microkernel, &weight, x, dy) == plain, "microkernel {index}");
        }
    }
}

/// Returns the root of the squared error, relative to that of `expected`.
fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
    (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

#[test]
fn every_microkernel_gives_the_same_bytes_for_every_tile_size() {
    for rows in (1..=9).chain([16, 17, 32, 49, 200]) {
        let weight = random("weight", 70, 300);
        assert_same_on_every_microkernel(&weight, &random("x", rows, 300), &random("dy", rows, 70));
    }
}

#[test]
fn operands_that_line_up_overflow_no_16_bit_sum() {
    // After the rotation, these rows are a constant, two spikes, half a block, and alternating signs.
    let patterns: [fn(usize) -> f32; 5] = [
        |_| 1.0,
        |_| -1.0,
        |k| f32::from(k < 2),
        |k| f32::from(k < 32 && k % 4 < 2),
        |k| if k % 2 == 0 { 1.0 } else { -1.0 },
    ];
    let unrotated = |mut rows: Matrix| {
        (0..rows.rows()).for_each(|row| hadamard::unrotate(rows.row_mut(row)));
        rows
    };
    let x = unrotated(matrix(patterns.len(), GROUP, |row, k| patterns[row](k)));
    let dy = matrix(patterns.len(), 64, |row, k| patterns[row](k));
    for pattern in patterns {
        assert_same_on_every_microkernel(&unrotated(matrix(64, GROUP, |_, k| pattern(k))), &x, &dy);
    }
}

#[test]
fn rounding_stays_small_when_activations_and_weights_have_outliers() {
    let with_outliers = |mut values: Matrix, column| {
        (0..values.rows()).for_each(|row| values.row_mut(row)[column] *= 100.0);
        values
    };
    let weight = with_outliers(random("weight", 96, 512), 300);
    let x = with_outliers(random("x", 20, 512), 7);
    let dy = random("dy", 20, 96);
    let y = matrix(20, 96, |row, out| (0..512).map(|k| x.row(row)[k] * weight.row(out)[k]).sum());
    let dx =
        matrix(20, 512, |row, k| (0..96).map(|out| dy.row(row)[out] * weight.row(out)[k]).sum());
    for (bits, tolerance) in [(WeightBits::Int8, 0.02), (WeightBits::Int4, 0.08)] {
        let quantized = quantize(bits, &weight);
        let restored = quantized.select_rows(&Vec::from_iter(0..96));
        assert!(relative_error(&restored.to_vec(), &weight.to_vec()) < tolerance);
        let [actual_y, actual_dx] = products(Int8Microkernel::fastest(), &quantized, &x, &dy);
        assert!(relative_error(&actual_dx, &dx.to_vec()) < tolerance);
        // The two outliers are in different columns, so `y` is small beside its operands.
        assert!(relative_error(&actual_y, &y.to_vec()) < 2.0 * tolerance);
    }
}

#[test]
fn zeros_stay_zeros_and_a_nan_is_not_hidden() {
    let mut weight = random("weight", 3, 70);
    weight.row_mut(1).fill(0.0);
    weight.row_mut(2)[5] = f32::NAN;
    let mut x = random("x", 3, 70);
    x.row_mut(1).fill(0.0);
    x.row_mut(2)[69] = f32::INFINITY;
    for bits in [WeightBits::Int8, WeightBits::Int4] {
        let weight = quantize(bits, &weight);
        let [y, _] = products(Int8Microkernel::fastest(), &weight, &x, &random("dy", 3, 3));
        assert!(y[0].is_normal() && y[1] == 0.0 && y[2].is_nan() && y[3] == 0.0 && y[6].is_nan());
    }
}

#[test]
fn both_ways_of_transposing_a_block_exchange_columns_and_k() {
    let mut block: Int8Block = bytemuck::Zeroable::zeroed();
    Seed::new(0).rng().fill(bytemuck::bytes_of_mut(&mut block));
    for transpose in [Int8Block::transpose_into, Int8Block::transpose_plainly] {
        let mut out = block;
        transpose(&block, &mut out);
        assert!((0..BLOCK).all(|a| (0..BLOCK).all(|b| out.get(a, b) == block.get(b, a))));
    }
}

#[test]
fn int4_spares_a_small_column_whose_input_is_large() {
    let (mut weight, mut x) = (random("weight", 96, 256), random("x", 20, 256));
    (0..96).for_each(|row| weight.row_mut(row)[9] /= 20.0);
    (0..20).for_each(|row| x.row_mut(row)[9] *= 60.0);
    let y = matrix(20, 96, |row, out| (0..256).map(|k| x.row(row)[k] * weight.row(out)[k]).sum());
    let weight = quantize(WeightBits::Int4, &weight);
    let [actual, _] = products(Int8Microkernel::fastest(), &weight, &x, &random("dy", 1, 96));
    // Without column scales, the error would be about 0.28.
    assert!(relative_error(&actual, &y.to_vec()) < 0.1);
}
