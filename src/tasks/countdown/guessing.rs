//! What guessing achieves, which is a lot with three numbers and a verifier.

use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;

use super::Problem;
use super::expression::{Fraction, Operation, whole};
use crate::random::Seed;

const GUESSES: usize = 2000;

/// The value of the numbers in this order, with random operations and brackets.
fn guess(numbers: &[i64], rng: &mut ChaCha8Rng) -> Option<Fraction> {
    if let [only] = numbers {
        return Some(whole(*only));
    }
    let (left, right) = numbers.split_at(rng.random_range(1..numbers.len()));
    Operation::ALL.choose(rng)?.apply(guess(left, rng)?, guess(right, rng)?)
}

impl Problem {
    /// The share of random expressions, each using every number once, that make the target.
    pub fn chance_of_a_guess(&self) -> f64 {
        let (mut numbers, mut rng) = (self.sorted(), Seed::new(0).rng());
        let right = (0..GUESSES).filter(|_| {
            numbers.shuffle(&mut rng);
            guess(&numbers, &mut rng) == Some(whole(self.target))
        });
        right.count() as f64 / GUESSES as f64
    }
}
