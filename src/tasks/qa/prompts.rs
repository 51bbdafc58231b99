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

/// Grades an answer against the reference answer.
pub const JUDGE_RUBRIC: Rubric = Rubric {
    subject: "Question: {{ question }}\n\
        Reference answer: {{ answer | join(' or ') if answer is sequence else answer }}\n\
        Proposed answer: {{ completion | trim }}\n",
    for_number: "\nHow well does the proposed answer agree with the reference answer? \
        Reply with only a number from 0 (wrong) to 1 (fully right).",
    for_label: "Does the proposed answer agree with the reference answer, yes or no?\nVerdict:",
    labels: ["yes", "no"],
};

/// Rates an answer without the reference answer, which a gate must not see.
pub const BLIND_JUDGE_RUBRIC: Rubric = Rubric {
    subject: "Question: {{ question }}\nProposed answer: {{ completion | trim }}\n",
    for_number: "\nHow likely is the proposed answer to be right? \
        Reply with only a number from 0 (surely wrong) to 1 (surely right).",
    for_label: "Is the proposed answer right, yes or no?\nVerdict:",
    labels: ["yes", "no"],
};

/// Rates how favourable a comment is.
pub const SENTIMENT_RUBRIC: Rubric = Rubric {
    subject: "A reviewer wrote: \"{{ comment }}\"\n",
    for_number: "\nHow favourable is this review? \
        Reply with only a number from 0 (highly negative) to 1 (highly positive).",
    for_label: "The sentiment of this review is",
    labels: ["positive", "negative"],
};
