//! New problems: numbers and a target are drawn evenly, and kept if they can be solved in whole steps.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use anyhow::{Result, anyhow};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::Problem;
use super::solver::Steps;
use crate::random::Seed;

/// After this many draws in a row that gave nothing new, the ranges are taken to be used up.
const PATIENCE: usize = 50_000;

pub struct Ranges<'a> {
    /// How many numbers a problem may have.
    pub sizes: &'a [usize],
    pub numbers: RangeInclusive<i64>,
    pub targets: RangeInclusive<i64>,
}

/// Distinct problems without end. Taking more of them leaves the first ones as they were.
pub fn problems(ranges: Ranges, seed: Seed) -> impl Iterator<Item = Result<Problem>> {
    let (mut rng, mut seen) = (seed.rng(), HashSet::new());
    std::iter::repeat_with(move || {
        // Drawn once for each problem, since larger ones are more often solvable.
        let size = ranges.sizes.choose(&mut rng).copied().unwrap_or(3);
        let mut draw = || Problem {
            nums: (0..size).map(|_| rng.random_range(ranges.numbers.clone())).collect(),
            target: rng.random_range(ranges.targets.clone()),
        };
        let is_new = |problem: &Problem| !seen.contains(&(problem.sorted(), problem.target));
        let found = (0..PATIENCE)
            .map(|_| draw())
            .find(|problem| is_new(problem) && problem.solve(Steps::Whole).is_some());
        let problem = found.ok_or_else(|| {
            anyhow!(
                "only {} distinct solvable problems were found; lower `count` or widen the ranges",
                seen.len()
            )
        })?;
        seen.insert((problem.sorted(), problem.target));
        Ok(problem)
    })
}
