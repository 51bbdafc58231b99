//! Estimates how often a random expression solves a problem.
//!
//! This baseline matters, because with three numbers and a verifier, guessing alone solves a lot.

use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;

use super::Problem;
use super::expression::{Fraction, Operation, to_fraction};
use crate::random::Seed;

const NUM_GUESSES: usize = 2000;

/// Evaluates `numbers` in their order, with random operations and brackets.
fn evaluate_guess(numbers: &[i64], rng: &mut ChaCha8Rng) -> Option<Fraction> {
    if let [only] = numbers {
        return Some(to_fraction(*only));
    }
    let (left, right) = numbers.split_at(rng.random_range(1..numbers.len()));
    Operation::ALL.choose(rng)?.apply(evaluate_guess(left, rng)?, evaluate_guess(right, rng)?)
}

impl Problem {
    /// Returns the share of random expressions, each using every number once, that make the target.
    pub fn guess_accuracy(&self) -> f64 {
        let mut numbers = self.sorted_nums();
        let mut rng = Seed::new(0).rng();
        let mut num_right: usize = 0;
        for _ in 0..NUM_GUESSES {
            numbers.shuffle(&mut rng);
            if evaluate_guess(&numbers, &mut rng) == Some(to_fraction(self.target)) {
                num_right += 1;
            }
        }
        num_right as f64 / NUM_GUESSES as f64
    }
}
