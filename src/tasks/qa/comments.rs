//! Comments written by rule from an answer's grade, for when there is no teacher.

/// The least scores that count as right, and as partly right.
const RIGHT: f64 = 0.7;
const PARTLY_RIGHT: f64 = 0.3;

/// The verdict comes first, so that one drawn token decides it.
pub fn comment(score: f64) -> &'static str {
    match score {
        RIGHT.. => "Good: this answer is correct.",
        PARTLY_RIGHT.. => "Fair: this answer is only partly right.",
        _ => "Bad: this answer is wrong.",
    }
}

/// Teaches the evaluator to answer for itself, and to compare, before it gives a verdict.
pub fn trace(gold: &str) -> String {
    format!("I would answer: {}", gold.trim())
}
