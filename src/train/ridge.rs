//! Ridge regression, with its penalty chosen by cross-validation.

use serde::{Deserialize, Serialize};

use crate::statistics::{mean, regression_fit};

pub const FOLDS: usize = 5;
/// For rows of features whose length is about 1.
const PENALTIES: [f64; 6] = [1.0, 3.0, 10.0, 30.0, 100.0, 1000.0];
const MOST_ITERATIONS: usize = 200;

#[derive(Serialize, Deserialize)]
pub struct Ridge {
    intercept: f64,
    weights: Vec<f64>,
}

/// Features whose mean over all rows is about 0.
pub struct Observation {
    pub features: Vec<f64>,
    pub target: f64,
    pub fold: usize,
}

/// How one penalty does on rows that it was not fitted to.
#[derive(Serialize)]
pub struct Trial {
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

impl Ridge {
    /// Solves (XᵀX + penalty) w = Xᵀy by conjugate gradients, which never forms XᵀX.
    pub fn fit(rows: &[&Observation], penalty: f64) -> Self {
        let (intercept, width) = (mean(rows.iter().map(|row| row.target)), rows[0].features.len());
        let (mut weights, mut residual) = (vec![0.0; width], vec![0.0; width]);
        rows.iter()
            .for_each(|row| add_scaled(&mut residual, row.target - intercept, &row.features));
        let (mut direction, mut error) = (residual.clone(), dot(&residual, &residual));
        let good_enough = 1e-10 * error;
        for _ in 0..MOST_ITERATIONS {
            if error <= good_enough {
                break;
            }
            let mut image = Vec::from_iter(direction.iter().map(|value| penalty * value));
            for Observation { features, .. } in rows {
                add_scaled(&mut image, dot(features, &direction), features);
            }
            let step = error / dot(&direction, &image);
            add_scaled(&mut weights, step, &direction);
            add_scaled(&mut residual, -step, &image);
            let before = std::mem::replace(&mut error, dot(&residual, &residual));
            direction
                .iter_mut()
                .zip(&residual)
                .for_each(|(own, new)| *own = new + error / before * *own);
        }
        Self { intercept, weights }
    }

    pub fn predict(&self, features: &[f64]) -> f64 {
        self.intercept + dot(&self.weights, features)
    }
}

/// Tries each penalty. The rows must be in at least two folds.
pub fn cross_validate(rows: &[Observation]) -> Vec<Trial> {
    let trial = |penalty| {
        let (mut predicted, mut actual) = (vec![], vec![]);
        for fold in 0..FOLDS {
            let (held_out, rest): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.fold == fold);
            let ridge = Ridge::fit(&rest, penalty);
            predicted.extend(held_out.iter().map(|row| ridge.predict(&row.features)));
            actual.extend(held_out.iter().map(|row| row.target));
        }
        let fit = regression_fit(&predicted, &actual);
        Trial { penalty, rmse: fit.rmse, pearson: fit.pearson, r2: fit.r2 }
    };
    PENALTIES.map(trial).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_the_closed_form() {
        // XᵀX + 2 is [[6, 2], [2, 4]], and Xᵀ(y − 5) is [8, 6].
        let rows = [([1.0, 1.0], 8.0), ([-1.0, -1.0], 2.0), ([1.0, 0.0], 6.0), ([-1.0, 0.0], 4.0)]
            .map(|(features, target)| Observation { features: features.into(), target, fold: 0 });
        let ridge = Ridge::fit(&Vec::from_iter(&rows), 2.0);
        assert!((ridge.predict(&[1.0, 0.0]) - 6.0).abs() < 1e-9);
        assert!((ridge.predict(&[0.0, 2.0]) - 7.0).abs() < 1e-9);
    }
}
