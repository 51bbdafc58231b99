//! The prompts that are used where a pipeline gives none. Each is a Jinja template over a row.
//!
//! These texts are not in any cache key. After changing one, raise the `version` of every operator
//! that uses it.

use crate::grading::rating::Rubric;

/// Asks for an answer without a search.
pub const ANSWER_PROMPT: &str = "Question: {{ question }}\nShort answer:";

/// Asks for an answer from the passages that a search found.
pub const ANSWER_FROM_PASSAGES_PROMPT: &str = "{% for passage in passages %}\
    {{ passage.title }}: {{ passage.text }}\n{% endfor %}\nQuestion: {{ question }}\nShort answer:";

/// Asks for a new answer, given the first one and the evaluator's comment on it.
pub const REVISE_PROMPT: &str = "Question: {{ question }}\nFirst answer: {{ completion | trim }}\n\
    Comment: {{ comment }}\nShort answer:";

/// Asks a teacher model for a comment that the evaluator will be trained on.
pub const TEACHER_PROMPT: &str = "Question: {{ question }}\nProposed answer: {{ completion | trim }}\n\n\
    Comment on the proposed answer in a sentence or two, and say whether it is right or wrong.";

/// Asks the evaluator for a comment, both in its training and in a gate.
pub const EVALUATOR_PROMPT: &str = "Comment on whether this answer is right.\n\
    Question: {{ question }}\nAnswer: {{ completion | trim }}\nComment:\n";

/// Rates how favourable a comment is.
pub const SENTIMENT_RUBRIC: Rubric = Rubric {
    subject: "A reviewer wrote: \"{{ comment }}\"\n",
    for_number: "\nHow favourable is this review? \
        Reply with only a number from 0 (highly negative) to 1 (highly positive).",
    for_label: "The sentiment of this review is",
    labels: ["positive", "negative"],
};
