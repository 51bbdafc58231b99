use crate::inference::prompt_template::{self, PromptTemplate};
use crate::model::files::ModelFiles;
use crate::model::text::rows::example_from_prompt;
use crate::model::text::thinking::{THINK_CLOSE, THINK_OPEN};
use crate::model::text::tokenizer::{Prompt, Tokenizer};
use crate::ops::prelude::*;
use crate::tasks::qa::confidence::GOLD;
use crate::tasks::qa::prompts::EVALUATOR;
use crate::text::counted;

/// Turns commented rows into the `prompt` and `completion` that an evaluator is trained on.
///
/// A trace that does not fit loses its end, and is counted in `shortened`. A comment is never cut: a row
/// with none, or with one that cannot fit, is dropped and counted.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Examples {
    /// Put `trace` before the comment, in `<think>` tags.
    thinking: bool,
    /// What the evaluator is asked. Give `qa.confidence` the same. It cannot read `answer` or `score`.
    prompt: Option<PromptTemplate>,
    /// The most tokens in an example, as `model` counts them. Give `train.sft` at least as many.
    #[schemars(range(min = 2))]
    max_length: usize,
}

impl Default for Examples {
    fn default() -> Self {
        Self { thinking: false, prompt: None, max_length: 1024 }
    }
}

struct Fitted {
    completion: String,
    is_shortened: bool,
}

impl Examples {
    fn fit(
        &self,
        tokenizer: &Tokenizer,
        prompt: &Prompt,
        trace: &str,
        comment: &str,
    ) -> Result<Option<Fitted>> {
        let completion = |end: usize| match trace[..end].trim_end() {
            "" => comment.to_owned(),
            trace => format!("{THINK_OPEN}\n{trace}\n{THINK_CLOSE}\n{comment}"),
        };
        let fits = |end: usize| -> Result<bool> {
            let example =
                tokenizer.encode_example(&example_from_prompt(prompt.clone(), &completion(end)))?;
            Ok(example.tokens.len() <= self.max_length)
        };
        if fits(trace.len())? {
            return Ok(Some(Fitted { completion: completion(trace.len()), is_shortened: false }));
        }
        let ends = Vec::from_iter(trace.char_indices().map(|(end, _)| end));
        let fitting = ends.partition_point(|&end| fits(end).unwrap_or(false));
        Ok(ends[..fitting]
            .last()
            .map(|&end| Fitted { completion: completion(end), is_shortened: true }))
    }
}

impl Operator for Examples {
    fn spec() -> OperatorSpec {
        let inputs = [TABLE.input("data"), MODEL.input("model")];
        OperatorSpec::new("distill.examples", inputs, [TABLE.output("data")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        prompt_template::check(checker, "prompt", &self.prompt, &GOLD);
    }

    fn is_trivial(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (data, tokenizer) =
            (job.table("data")?, Tokenizer::load(&ModelFiles(job.files("model")?))?);
        let (wording, mut shortened, mut traced) =
            (PromptTemplate::or_default(&self.prompt, EVALUATOR), 0, 0);
        let rows = data.map(|row| {
            let comment = cell::display(cell::any(&row, "comment")?);
            let trace = cell::optional(&row, "trace").filter(|_| self.thinking).map(cell::display);
            let (trace, comment) = (trace.as_deref().unwrap_or_default().trim(), comment.trim());
            if comment.is_empty() {
                return Ok(None);
            }
            let prompt = wording.render(&row)?;
            let Some(fitted) = self.fit(&tokenizer, &prompt, trace, comment)? else {
                return Ok(None);
            };
            shortened += usize::from(fitted.is_shortened);
            traced += usize::from(!trace.is_empty());
            cell::with(&row, json!({"prompt": prompt, "completion": fitted.completion})).map(Some)
        })?;
        let kept = job.write("data", rows.filter_map(Result::transpose))?;
        ensure!(
            kept > 0,
            "no row of `{}` has a `comment` that fits in {} tokens; look at them, or raise `max_length`",
            data.name,
            self.max_length
        );
        job.metric("shortened", shortened as f64);
        job.dropped(data.count()? - kept, "with no comment that fits");
        if self.thinking && traced < kept {
            job.note(format!("{} had no trace", counted(kept - traced, "row")));
        }
        Ok(())
    }
}
