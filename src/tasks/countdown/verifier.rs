//! Checks an answer to a Countdown problem in exact arithmetic, and scores it.
//!
//! Only the completion is read, because a prompt may hold an example of an answer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Problem;
use super::expression::{evaluate, to_fraction};

/// The verifier's judgement of one answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// The completion has no answer block.
    Missing,
    /// The answer is not a valid expression, or does not use each number once.
    Wrong,
    /// The expression uses each number once, but misses the target.
    RightNumbers,
    Right,
}

/// The score for each of the verifier's verdicts.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct VerdictScores {
    /// The score of a right answer.
    pub right: f64,
    /// The score of an expression that uses each number once but misses the target. Defaults to `wrong`.
    pub right_numbers: Option<f64>,
    /// The score of any other answer block.
    pub wrong: f64,
    /// The score of a completion with no answer block.
    pub missing: f64,
}

impl Default for VerdictScores {
    fn default() -> Self {
        Self { right: 1.0, right_numbers: None, wrong: 0.1, missing: 0.0 }
    }
}

impl VerdictScores {
    pub fn score_for(&self, verdict: Verdict) -> f64 {
        match verdict {
            Verdict::Missing => self.missing,
            Verdict::Wrong => self.wrong,
            Verdict::RightNumbers => self.right_numbers.unwrap_or(self.wrong),
            Verdict::Right => self.right,
        }
    }
}

/// Returns the trimmed text of the last complete `<answer>…</answer>` block.
pub fn extract_answer(completion: &str) -> Option<&str> {
    completion
        .split("<answer>")
        .skip(1)
        .filter_map(|rest| Some(rest.split_once("</answer>")?.0.trim()))
        .last()
}

impl Problem {
    /// Judges the text of an answer block, as `extract_answer` returns it.
    pub fn verify(&self, answer: Option<&str>) -> Verdict {
        let Some(answer) = answer else { return Verdict::Missing };
        match evaluate(answer).filter(|evaluated| evaluated.numbers == self.sorted_nums()) {
            Some(evaluated) if evaluated.value == to_fraction(self.target) => Verdict::Right,
            Some(_) => Verdict::RightNumbers,
            None => Verdict::Wrong,
        }
    }
}
