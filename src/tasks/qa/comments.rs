//! Writes comments on answers by rule from their grades, for when there is no teacher model.

const MIN_RIGHT_SCORE: f64 = 0.7;
const MIN_PARTLY_RIGHT_SCORE: f64 = 0.3;

/// Returns the comment for an answer with this score. The verdict is its first word, so that one
/// sampled token decides it.
pub fn comment_for_score(score: f64) -> &'static str {
    match score {
        MIN_RIGHT_SCORE.. => "Good: this answer is correct.",
        MIN_PARTLY_RIGHT_SCORE.. => "Fair: this answer is only partly right.",
        _ => "Bad: this answer is wrong.",
    }
}

/// Returns a reasoning trace that states the gold answer. It teaches the evaluator to answer for
/// itself, and to compare, before it gives a verdict.
pub fn gold_answer_trace(gold: &str) -> String {
    format!("I would answer: {}", gold.trim())
}
