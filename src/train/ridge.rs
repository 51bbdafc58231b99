//! Fits a ridge regression, and cross-validates its penalty.
//!
//! ```text
//! X      [rows, features]   the features
//! y      [rows]             the targets, minus their mean, which is the intercept
//! w      [features]         the weights
//! loss = |X w - y|² + penalty * |w|²
//! ```

use serde::{Deserialize, Serialize};

use crate::statistics::{mean, regression_fit};

/// The number of folds in cross-validation.
pub const NUM_FOLDS: usize = 5;
/// The penalties to try. They suit feature vectors whose norm is about 1.
const PENALTIES: [f64; 6] = [1.0, 3.0, 10.0, 30.0, 100.0, 1000.0];
const MAX_ITERATIONS: usize = 200;

/// A fitted linear model, which predicts `intercept + weights · features`.
#[derive(Serialize, Deserialize)]
pub struct RidgeRegression {
    intercept: f64,
    weights: Vec<f64>,
}

/// One row of training data. Each feature must have a mean of about 0 over all rows.
pub struct RidgeObservation {
    pub features: Vec<f64>,
    pub target: f64,
    /// The fold in which this row is held out, from 0 to `NUM_FOLDS - 1`.
    pub fold: usize,
}

/// How well the regression with one penalty predicts held-out rows.
#[derive(Serialize)]
pub struct RidgePenaltyScore {
    pub penalty: f64,
    pub rmse: f64,
    pub pearson: f64,
    pub r2: f64,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sum: &mut [f64], scale: f64, added: &[f64]) {
    sum.iter_mut().zip(added).for_each(|(sum, added)| *sum += scale * added);
}

impl RidgeRegression {
    /// Solves `(XᵀX + penalty) w = Xᵀy` by conjugate gradients, which never forms XᵀX.
    pub fn fit(rows: &[&RidgeObservation], penalty: f64) -> Self {
        let intercept = mean(rows.iter().map(|row| row.target));
        let num_features = rows[0].features.len();
        let mut weights = vec![0.0; num_features];
        let mut residual = vec![0.0; num_features];
        for row in rows {
            add_scaled(&mut residual, row.target - intercept, &row.features);
        }
        let mut direction = residual.clone();
        let mut squared_residual = dot(&residual, &residual);
        let tolerance = 1e-10 * squared_residual;
        for _ in 0..MAX_ITERATIONS {
            if squared_residual <= tolerance {
                break;
            }
            // product = (XᵀX + penalty) · direction
            let mut product: Vec<f64> = direction.iter().map(|value| penalty * value).collect();
            for RidgeObservation { features, .. } in rows {
                add_scaled(&mut product, dot(features, &direction), features);
            }
            let step_size = squared_residual / dot(&direction, &product);
            add_scaled(&mut weights, step_size, &direction);
            add_scaled(&mut residual, -step_size, &product);
            let previous = squared_residual;
            squared_residual = dot(&residual, &residual);
            for (direction, residual) in direction.iter_mut().zip(&residual) {
                *direction = residual + squared_residual / previous * *direction;
            }
        }
        Self { intercept, weights }
    }

    pub fn predict(&self, features: &[f64]) -> f64 {
        self.intercept + dot(&self.weights, features)
    }
}

/// Returns the held-out error of each penalty. The rows must be in at least two folds.
pub fn cross_validate(rows: &[RidgeObservation]) -> Vec<RidgePenaltyScore> {
    let try_penalty = |penalty| {
        let mut predicted = vec![];
        let mut actual = vec![];
        for fold in 0..NUM_FOLDS {
            let (held_out, rest): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.fold == fold);
            let ridge = RidgeRegression::fit(&rest, penalty);
            predicted.extend(held_out.iter().map(|row| ridge.predict(&row.features)));
            actual.extend(held_out.iter().map(|row| row.target));
        }
        let fit = regression_fit(&predicted, &actual);
        RidgePenaltyScore { penalty, rmse: fit.rmse, pearson: fit.pearson, r2: fit.r2 }
    };
    PENALTIES.map(try_penalty).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fit_matches_the_closed_form() {
        // XᵀX + 2 is [[6, 2], [2, 4]], and Xᵀ(y − 5) is [8, 6].
        let rows = [([1.0, 1.0], 8.0), ([-1.0, -1.0], 2.0), ([1.0, 0.0], 6.0), ([-1.0, 0.0], 4.0)]
            .map(|(features, target)| RidgeObservation {
                features: features.into(),
                target,
                fold: 0,
            });
        let ridge = RidgeRegression::fit(&rows.each_ref(), 2.0);
        assert!((ridge.predict(&[1.0, 0.0]) - 6.0).abs() < 1e-9);
        assert!((ridge.predict(&[0.0, 2.0]) - 7.0).abs() < 1e-9);
    }
}
