//! Plugs Countdown into the test-time strategies, and adds those that only suit Countdown.
//!
//! The model writes every step of an answer. No strategy may use the solver.

pub mod alt_verifier;
pub mod parse_multiple;
pub mod tree_search;

use super::Problem;
use super::expression::evaluate;
use super::verifier::{Verdict, VerdictScores, extract_answer};
use crate::model::generate::Completion;
use crate::strategies::{Sample, Verification};

/// Extracts and verifies the expression in `completion`. Expressions of equal value vote together.
pub fn read_sample(problem: &Problem, scores: &VerdictScores, completion: Completion) -> Sample {
    let expression = extract_answer(&completion.text);
    let verdict = problem.verify(expression);
    Sample {
        answer: expression.map(str::to_owned),
        vote: expression.and_then(evaluate).map(|evaluated| evaluated.value.to_string()),
        verification: Verification {
            query: expression.map(verifier_query),
            // Every right expression has the same value, so right ones vote by their spelling.
            answer_key: expression.map(verifier_query),
            score: scores.score_for(verdict),
            is_accepted: verdict == Verdict::Right,
        },
        reward: None,
        completion,
    }
}

/// Removes the spaces, so that two spellings of an expression are one verifier call.
fn verifier_query(expression: &str) -> String {
    expression.replace(char::is_whitespace, "")
}
