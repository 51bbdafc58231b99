//! `distill.comments` collects a teacher's critiques of answers, to train an evaluator on.

use crate::grading::{ANSWER, ReferenceColumn};
use crate::inference::generation_config::GenerationConfig;
use crate::inference::language_model::LanguageModel;
use crate::inference::prompt_template::{self, PromptTemplate};
use crate::inference::unusable::{report_unusable, value_or_error_columns};
use crate::model::text::prompt::Prompt;
use crate::ops::prelude::*;
use crate::table::Table;
use crate::table::template::has_comparison;
use crate::tasks::qa::{comments, prompts};
use crate::text::counted;

/// Asks a teacher model to comment on each row's `completion`.
///
/// It adds `comment`, `trace` and `comment_by`. Without a teacher, `score` selects one of three fixed
/// comments, the trace states `answer`, and `comment_by` is `rule`. If a reply is unusable, `comment`
/// is null and `comment_error` says why.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DistillComments {
    /// The teacher's prompt. The default shows `question` and `completion`, but not the gold answer.
    prompt: Option<PromptTemplate>,
    /// The sampling temperature. 0 is greedy decoding.
    #[schemars(range(min = 0))]
    temperature: f64,
    /// The maximum length of a reply in tokens, including its trace.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// Stop strings that end a comment.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
}

impl Default for DistillComments {
    fn default() -> Self {
        Self { prompt: None, temperature: 0.0, max_new_tokens: 2048, stop: vec![] }
    }
}

/// The comment on one answer, with the reasoning that led to it.
struct CommentWithTrace {
    /// This is the comment's text, or the reason why there is none.
    text: Result<String, String>,
    trace: String,
}

impl Operator for DistillComments {
    fn spec() -> OperatorSpec {
        let inputs = [TABLE.input("data"), MODEL.optional("teacher").or(&[REMOTE_MODEL])];
        OperatorSpec {
            version: 3,
            ..OperatorSpec::new("distill.comments", inputs, [TABLE.output("data")])
        }
    }

    fn unchanged_since(&self, _: &dyn Fn(&str) -> bool) -> Option<u32> {
        (!has_comparison(&json!(self))).then_some(1)
    }

    fn check(&self, checker: &mut ParamChecker) {
        if checker.input_count("teacher") == 0 {
            checker.warn_unused(
                &["prompt", "temperature", "max_new_tokens", "stop"],
                "without the input `teacher`",
            );
        }
        prompt_template::check(checker, "prompt", &self.prompt, &[]);
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 2, checks: &[corrections::TOKENIZERS] })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let has_teacher = job.has_input("teacher");
        let comments = if has_teacher {
            self.ask_teacher(job, &data)?
        } else {
            job.note("there is no teacher, so the comments are written by rule from the grades");
            data.collect(comment_by_rule)?
        };

        let author = if has_teacher { "teacher" } else { "rule" };
        let rows = data.rows()?.zip(&comments).map(|(row, comment)| {
            let row =
                cell::with_columns(&row?, value_or_error_columns("comment", &comment.text).into())?;
            cell::with_columns(&row, json!({"trace": comment.trace, "comment_by": author}))
        });
        job.write("data", rows)?;
        report_unusable(job, "comment", comments.iter().map(|comment| comment.text.as_ref().err()));
        Ok(())
    }
}

impl DistillComments {
    fn ask_teacher(&self, job: &mut Job, data: &Table) -> Result<Vec<CommentWithTrace>> {
        let teacher = LanguageModel::from_input(job, "teacher")?;
        let template = PromptTemplate::or_default(&self.prompt, prompts::TEACHER_PROMPT);
        let prompts = data.collect(|row| {
            // The default prompt is sent as a user message. A custom one is sent as it was written.
            Ok(match template.render(&row)? {
                Prompt::Plain(text) if self.prompt.is_none() => teacher.user_prompt(text),
                prompt => prompt,
            })
        })?;
        let config = GenerationConfig::with_temperature(
            self.temperature,
            self.max_new_tokens,
            &self.stop,
            job.seed("comments")?,
        );
        let responses = teacher.generate(job, &prompts, &config)?;

        let num_cut_off =
            responses.iter().filter(|response| response.cut_off && response.text.is_ok()).count();
        job.record_metric(
            "tokens",
            responses.iter().map(|response| response.num_tokens as f64).sum(),
        );
        job.record_metric("cut_off", num_cut_off as f64);
        if num_cut_off > 0 {
            job.note(format!("`max_new_tokens` cut {} short", counted(num_cut_off, "comment")));
        }

        let comments = responses.into_iter().map(|response| CommentWithTrace {
            text: response.text.map(|text| text.trim().to_owned()),
            trace: response.trace,
        });
        Ok(comments.collect())
    }
}

/// Stands in for a teacher: the row's `score` selects the comment, and its `answer` makes the trace.
fn comment_by_rule(row: Row) -> Result<CommentWithTrace> {
    let score = cell::nullable_number(&row, "score")
        .context("with no `teacher`, comments come from the grades of `eval.grade`")?;
    let text = match score {
        Some(score) => Ok(comments::comment_for_score(score).into()),
        None => Err("it has no `score`".into()),
    };
    let gold_answers = match cell::optional(&row, "answer") {
        Some(_) => ReferenceColumn(ANSWER).answers(&row)?,
        None => vec![],
    };
    let trace =
        gold_answers.first().map(|gold| comments::gold_answer_trace(gold)).unwrap_or_default();
    Ok(CommentWithTrace { text, trace })
}
