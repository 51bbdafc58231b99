use crate::grading::reference_answers;
use crate::inference::language_model::{GenerationConfig, LanguageModel};
use crate::inference::prompt_template::{self, PromptTemplate};
use crate::inference::unusable::{count_unusable, value_or_error_columns};
use crate::model::text::tokenizer::Prompt;
use crate::ops::prelude::*;
use crate::table::Table;
use crate::tasks::qa::{comments, prompts};
use crate::text::counted;

/// Has a teacher comment on each row's `completion`, and adds `comment`, `trace` and `comment_by`.
///
/// With no teacher, the comment is one of three sentences that `score` picks, the trace states `answer`,
/// and `comment_by` is `rule`. Where a reply is of no use, `comment` is null and `comment_error` says why.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Comments {
    /// What the teacher is asked. Unset, it is shown `question` and `completion`, and not the gold answer.
    prompt: Option<PromptTemplate>,
    /// 0 always takes the likeliest token.
    #[schemars(range(min = 0))]
    temperature: f64,
    /// The longest reply, with its trace.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// Texts that end a comment.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
}

impl Default for Comments {
    fn default() -> Self {
        Self { prompt: None, temperature: 0.0, max_new_tokens: 2048, stop: vec![] }
    }
}

struct Written {
    comment: Result<String, String>,
    trace: String,
}

fn by_rule(row: Row) -> Result<Written> {
    let score = cell::nullable_number(&row, "score")
        .context("with no `teacher`, comments come from the grades of `eval.grade`")?;
    let gold = cell::optional(&row, "answer").map(|_| reference_answers(&row)).transpose()?;
    Ok(Written {
        comment: score
            .map(|score| comments::comment(score).into())
            .ok_or("it has no `score`".into()),
        trace: gold
            .unwrap_or_default()
            .first()
            .map(|gold| comments::trace(gold))
            .unwrap_or_default(),
    })
}

impl Comments {
    fn by_teacher(&self, job: &mut Job, data: &Table) -> Result<Vec<Written>> {
        let teacher = LanguageModel::open(job, "teacher")?;
        let wording = PromptTemplate::or_default(&self.prompt, prompts::TEACHER);
        let prompts = data.collect(|row| {
            Ok(match wording.render(&row)? {
                Prompt::Plain(text) if self.prompt.is_none() => teacher.user_prompt(text),
                prompt => prompt,
            })
        })?;
        let seed = job.seed("comments")?;
        let speech = GenerationConfig::with_temperature(
            self.temperature,
            self.max_new_tokens,
            &self.stop,
            seed,
        );
        let said = teacher.generate(job, &prompts, &speech)?;
        let cut = said.iter().filter(|said| said.cut_off && said.text.is_ok()).count();
        job.metric("tokens", said.iter().map(|said| said.tokens as f64).sum());
        job.metric("cut_off", cut as f64);
        if cut > 0 {
            job.note(format!("`max_new_tokens` cut {} short", counted(cut, "comment")));
        }
        let written = said.into_iter().map(|said| Written {
            comment: said.text.map(|text| text.trim().to_owned()),
            trace: said.trace,
        });
        Ok(written.collect())
    }
}

impl Operator for Comments {
    fn spec() -> OperatorSpec {
        let inputs = [TABLE.input("data"), MODEL.optional("teacher").or(&[REMOTE_MODEL])];
        OperatorSpec::new("distill.comments", inputs, [TABLE.output("data")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        prompt_template::check(checker, "prompt", &self.prompt, &[]);
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let (author, written) = match job.has("teacher") {
            true => ("teacher", self.by_teacher(job, &data)?),
            false => ("rule", data.collect(by_rule)?),
        };
        if author == "rule" {
            job.note("there is no teacher, so the comments are written by rule from the grades");
        }
        let rows = data.rows()?.zip(&written).map(|(row, Written { comment, trace })| {
            let row = cell::with(&row?, value_or_error_columns("comment", comment).into())?;
            cell::with(&row, json!({"trace": trace, "comment_by": author}))
        });
        job.write("data", rows)?;
        count_unusable(job, "comment", written.iter().map(|one| one.comment.as_ref().err()));
        Ok(())
    }
}
