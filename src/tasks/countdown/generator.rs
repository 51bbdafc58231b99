//! Generates Countdown problems. Numbers and a target are drawn uniformly, and are kept if they can be
//! solved in whole numbers.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use anyhow::{Result, bail};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::Problem;
use super::solver::IntermediateValueRule;
use crate::random::Seed;

/// After this many draws in a row that give no new problem, the ranges are taken to be used up.
const MAX_FAILED_DRAWS: usize = 50_000;

/// The ranges from which problems are drawn.
pub struct ProblemRanges<'a> {
    /// How many numbers a problem may have.
    pub sizes: &'a [usize],
    pub numbers: RangeInclusive<i64>,
    pub targets: RangeInclusive<i64>,
}

/// Returns an endless series of distinct problems, with errors once the ranges are used up. Taking
/// more of them does not change the first ones.
pub fn generate_problems(
    ranges: ProblemRanges,
    seed: Seed,
) -> impl Iterator<Item = Result<Problem>> {
    let mut rng = seed.rng();
    let mut seen = HashSet::new();
    std::iter::repeat_with(move || {
        // The size is drawn outside the loop, which would favour large problems as more often solvable.
        let size = ranges.sizes.choose(&mut rng).copied().unwrap_or(3);
        for _ in 0..MAX_FAILED_DRAWS {
            let problem = Problem {
                nums: (0..size).map(|_| rng.random_range(ranges.numbers.clone())).collect(),
                target: rng.random_range(ranges.targets.clone()),
            };
            let key = (problem.sorted_nums(), problem.target);
            if !seen.contains(&key) && problem.solve(IntermediateValueRule::WholeNumbers).is_some()
            {
                seen.insert(key);
                return Ok(problem);
            }
        }
        bail!(
            "only {} distinct solvable problems were found; lower `count` or widen the ranges",
            seen.len()
        )
    })
}
