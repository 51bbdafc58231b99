//! The `judge` grader: a language model's rating of the completion, from 0 to 1.

use anyhow::{Context, Result};

use crate::engine::Job;
use crate::grading::rating::{Rater, Rubric};
use crate::grading::{ANSWER, Grade, Grader, GraderInput};
use crate::inference::language_model::LanguageModel;
use crate::inference::prompt_template::PromptTemplate;
use crate::model::text::prompt::Prompt;
use crate::model::text::rows;
use crate::table::{Row, cell};

/// Asks whether a completion agrees with the reference answer.
const WITH_REFERENCE: Rubric = Rubric {
    subject: "Question: {{ question }}\n\
        Reference answer: {{ answer | join(' or ') if answer is sequence else answer }}\n\
        Proposed answer: {{ completion | trim }}\n",
    for_number: "\nHow well does the proposed answer agree with the reference answer? \
        Reply with only a number from 0 (wrong) to 1 (fully right).",
    for_label: "Does the proposed answer agree with the reference answer, yes or no?\nVerdict:",
    labels: ["yes", "no"],
};

/// Asks whether a completion is right, with no reference answer.
pub const WITHOUT_REFERENCE: Rubric = Rubric {
    subject: "Question: {{ question }}\nProposed answer: {{ completion | trim }}\n",
    for_number: "\nHow likely is the proposed answer to be right? \
        Reply with only a number from 0 (surely wrong) to 1 (surely right).",
    for_label: "Is the proposed answer right, yes or no?\nVerdict:",
    labels: ["yes", "no"],
};

/// How a judge is asked. `None` stands for the rubric's own prompt or labels.
#[derive(Clone, Copy)]
pub struct JudgeSettings<'a> {
    pub prompt: Option<&'a PromptTemplate>,
    pub labels: Option<&'a [String; 2]>,
    pub max_new_tokens: usize,
}

impl Default for JudgeSettings<'_> {
    fn default() -> Self {
        Self { prompt: None, labels: None, max_new_tokens: 2048 }
    }
}

pub struct JudgeGrader<'a> {
    job: &'a Job<'a>,
    with_reference: Rater<'a>,
    without_reference: Rater<'a>,
    /// The column that the prompt sees as `answer`, if the user has named one.
    answer_column: Option<&'a str>,
}

impl<'a> JudgeGrader<'a> {
    pub fn new(
        job: &'a Job<'a>,
        judge: &'a LanguageModel,
        settings: JudgeSettings<'a>,
        answer_column: Option<&'a str>,
    ) -> Self {
        let JudgeSettings { prompt, labels, max_new_tokens } = settings;
        let rater = |rubric| Rater::new(judge, rubric, prompt, labels, max_new_tokens);
        Self {
            job,
            with_reference: rater(&WITH_REFERENCE),
            without_reference: rater(&WITHOUT_REFERENCE),
            answer_column,
        }
    }

    /// Renders the judge's prompt. A row with no `question` is asked about its prompt's last message.
    fn prompt(&self, input: &GraderInput) -> Result<Prompt> {
        let mut row = GraderInput { completion: input.extracted, ..*input }.to_row();
        if let Some(column) = self.answer_column {
            row.insert(ANSWER.to_owned(), cell::required(input.row, column)?.clone());
        }
        if cell::optional(&row, "question").is_none()
            && let Ok(prompt) = rows::prompt_from_row(&row)
            && let Some(last) = prompt.to_chat().messages.last()
        {
            row.insert("question".to_owned(), last["content"].clone());
        }
        match cell::optional(&row, ANSWER) {
            Some(_) => self.with_reference.prompt(&row),
            None => self.without_reference.prompt(&row),
        }
    }
}

impl Grader for JudgeGrader<'_> {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        self.answer_column.map_or(Ok(true), |column| Ok(!cell::required(row, column)?.is_null()))
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        let mut prompts = vec![];
        for input in inputs {
            prompts.push(self.prompt(input).with_context(|| input.location.to_owned())?);
        }
        // The two raters differ only in their prompts.
        let location = |index: usize| inputs[index].location.to_owned();
        let ratings = self.with_reference.rate(self.job, &prompts, &location)?.into_iter();
        Ok(ratings
            .map(|rating| rating.value.map_or_else(Grade::from_error, Grade::from_score))
            .collect())
    }
}
