//! The exact verifier. It reads the completion alone, since a prompt may hold a sample answer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Problem;
use super::expression::{evaluate, whole};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Missing,
    Wrong,
    /// An expression that uses each number once, and misses the target.
    RightNumbers,
    Right,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct VerdictScores {
    /// For a right answer.
    pub right: f64,
    /// For an expression that uses each number once but misses the target. Unset, it is `wrong`.
    pub right_numbers: Option<f64>,
    /// For any other answer block.
    pub wrong: f64,
    /// For a completion with no answer block.
    pub missing: f64,
}

impl Default for VerdictScores {
    fn default() -> Self {
        Self { right: 1.0, right_numbers: None, wrong: 0.1, missing: 0.0 }
    }
}

impl VerdictScores {
    pub fn of(&self, verdict: Verdict) -> f64 {
        match verdict {
            Verdict::Missing => self.missing,
            Verdict::Wrong => self.wrong,
            Verdict::RightNumbers => self.right_numbers.unwrap_or(self.wrong),
            Verdict::Right => self.right,
        }
    }
}

/// What the last whole answer block holds.
pub fn answer(completion: &str) -> Option<&str> {
    completion
        .split("<answer>")
        .skip(1)
        .filter_map(|rest| Some(rest.split_once("</answer>")?.0.trim()))
        .last()
}

impl Problem {
    pub fn verdict(&self, answer: Option<&str>) -> Verdict {
        let Some(answer) = answer else { return Verdict::Missing };
        match evaluate(answer).filter(|evaluated| evaluated.numbers == self.sorted()) {
            Some(evaluated) if evaluated.value == whole(self.target) => Verdict::Right,
            Some(_) => Verdict::RightNumbers,
            None => Verdict::Wrong,
        }
    }
}
