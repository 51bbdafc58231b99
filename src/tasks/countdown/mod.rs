//! The Countdown task: reach a target with + − × ÷, using each of some numbers exactly once.

mod equations;
mod expression;
pub mod generator;
pub mod grader;
mod guessing;
mod nearest;
mod solver;
pub mod strategies;
#[cfg(test)]
mod tests;
pub mod traces;
pub mod verifier;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::table::{Row, cell};

/// The text that follows a wrong answer, in the traces that teach revision and in the strategy `revise`.
pub const WRONG_MARK: &str = "\nWrong.\n";

/// One Countdown problem. It has at least one number, and none is negative.
///
/// Its `Debug` output seeds its trace, so renaming the type or a field would change results.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Problem {
    pub nums: Vec<i64>,
    pub target: i64,
}

impl Problem {
    /// Reads the columns `nums` and `target`.
    pub fn from_row(row: &Row) -> Result<Self> {
        let nums = cell::integers(row, "nums")?;
        ensure!(
            !nums.is_empty() && nums.iter().all(|&number| number >= 0),
            "`nums` is {nums:?}, and must be one or more numbers that are not negative"
        );
        Ok(Self { nums, target: cell::integer(row, "target")? })
    }

    fn sorted_nums(&self) -> Vec<i64> {
        let mut nums = self.nums.clone();
        nums.sort_unstable();
        nums
    }
}
