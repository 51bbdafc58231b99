//! `distill.examples` turns a teacher's comments into SFT examples for an evaluator.

use crate::inference::prompt_template::{self, PromptTemplate};
use crate::model::files::ModelFiles;
use crate::model::text::prompt::Prompt;
use crate::model::text::thinking::{THINK_CLOSE, THINK_OPEN};
use crate::model::text::tokenizer::Tokenizer;
use crate::ops::prelude::*;
use crate::table::template::has_comparison;
use crate::tasks::qa::confidence::GOLD_COLUMNS;
use crate::tasks::qa::prompts::EVALUATOR_PROMPT;
use crate::text::counted;

/// Turns commented rows into the `prompt` and `completion` that an evaluator is trained on.
///
/// A trace that does not fit is truncated, and counted in `shortened`. A comment is never truncated:
/// a row whose comment is missing or too long is dropped and counted.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DistillExamples {
    /// Whether to put `trace` before the comment, in `<think>` tags.
    thinking: bool,
    /// The evaluator's prompt. Use the same one in `qa.confidence`. It cannot read `answer` or `score`.
    prompt: Option<PromptTemplate>,
    /// The maximum length of an example, in `model`'s tokens. Give `train.sft` at least as many.
    #[schemars(range(min = 2))]
    max_length: usize,
}

impl Default for DistillExamples {
    fn default() -> Self {
        Self { thinking: false, prompt: None, max_length: 1024 }
    }
}

/// A completion that fits in `max_length` together with its prompt.
struct LengthCheckedCompletion {
    text: String,
    is_shortened: bool,
}

impl Operator for DistillExamples {
    fn spec() -> OperatorSpec {
        let inputs = [TABLE.input("data"), MODEL.input("model")];
        OperatorSpec {
            version: 3,
            ..OperatorSpec::new("distill.examples", inputs, [TABLE.output("data")])
        }
    }

    fn unchanged_since(&self, _: &dyn Fn(&str) -> bool) -> Option<u32> {
        (!has_comparison(&json!(self))).then_some(1)
    }

    fn check(&self, checker: &mut ParamChecker) {
        prompt_template::check(checker, "prompt", &self.prompt, &GOLD_COLUMNS);
    }

    fn is_trivial(&self) -> bool {
        true
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 2, checks: &[corrections::TOKENIZERS] })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let tokenizer = Tokenizer::load(&ModelFiles(job.files("model")?))?;
        let template = PromptTemplate::or_default(&self.prompt, EVALUATOR_PROMPT);

        let mut num_shortened = 0;
        let mut num_with_trace = 0;
        let rows = data.map(|row| {
            let comment = cell::display(cell::required(&row, "comment")?);
            let comment = comment.trim();
            if comment.is_empty() {
                return Ok(None);
            }
            let trace = cell::optional(&row, "trace").filter(|_| self.thinking).map(cell::display);
            let trace = trace.as_deref().unwrap_or_default().trim();
            let prompt = template.render(&row)?;
            let Some(completion) = self.fit_completion(&tokenizer, &prompt, trace, comment)? else {
                return Ok(None);
            };
            num_shortened += usize::from(completion.is_shortened);
            num_with_trace += usize::from(!trace.is_empty());
            cell::with_columns(&row, json!({"prompt": prompt, "completion": completion.text}))
                .map(Some)
        })?;
        let num_kept = job.write("data", rows.filter_map(Result::transpose))?;
        ensure!(
            num_kept > 0,
            "no row of `{}` has a `comment` that fits in {} tokens; \
             check the comments, or raise `max_length`",
            data.name,
            self.max_length
        );

        job.record_metric("shortened", num_shortened as f64);
        job.record_dropped(data.count()? - num_kept, "with no comment that fits");
        if self.thinking && num_with_trace < num_kept {
            job.note(format!("{} had no trace", counted(num_kept - num_with_trace, "row")));
        }
        Ok(())
    }
}

impl DistillExamples {
    /// Returns the completion with as much of `trace` as fits, or `None` if `comment` alone is too long.
    fn fit_completion(
        &self,
        tokenizer: &Tokenizer,
        prompt: &Prompt,
        trace: &str,
        comment: &str,
    ) -> Result<Option<LengthCheckedCompletion>> {
        let fits = |trace: &str| -> Result<bool> {
            let sequence = tokenizer.encode_reply(prompt, &format_completion(trace, comment))?;
            Ok(sequence.tokens.len() <= self.max_length)
        };
        if fits(trace)? {
            let text = format_completion(trace, comment);
            return Ok(Some(LengthCheckedCompletion { text, is_shortened: false }));
        }

        // A binary search over the character boundaries finds the longest prefix that fits.
        let boundaries: Vec<usize> = trace.char_indices().map(|(offset, _)| offset).collect();
        let num_fitting = boundaries.partition_point(|&end| fits(&trace[..end]).unwrap_or(false));
        let Some(&end) = boundaries[..num_fitting].last() else { return Ok(None) };
        let text = format_completion(&trace[..end], comment);
        Ok(Some(LengthCheckedCompletion { text, is_shortened: true }))
    }
}

fn format_completion(trace: &str, comment: &str) -> String {
    match trace.trim_end() {
        "" => comment.to_owned(),
        trace => format!("{THINK_OPEN}\n{trace}\n{THINK_CLOSE}\n{comment}"),
    }
}
