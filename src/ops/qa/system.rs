//! `qa.system` assembles a question answering system that searches only when it is unsure.
//!
//! The stage itself stores only the threshold. `tunegraph ask` loads the models with
//! `QaSystem::open`, and puts questions to the `QaAnswerer` that it returns.

use crate::grading;
use crate::inference::generation_config::GenerationConfig;
use crate::inference::language_model::LanguageModel;
use crate::inference::prompt_template::{self, PromptTemplate};
use crate::inference::response::Response;
use crate::model::text::prompt::Prompt;
use crate::ops::prelude::*;
use crate::ops::search::searcher::{INDEX, SearchParams, Searcher};
use crate::random::Seed;
use crate::services::endpoint::Endpoint;
use crate::table::template::has_comparison;
use crate::tasks::qa::benefit::GATE;
use crate::tasks::qa::confidence::{
    ConfidenceAssessment, ConfidenceConfig, ConfidenceGate, GOLD_COLUMNS,
};
use crate::tasks::qa::prompts::{ANSWER_FROM_PASSAGES_PROMPT, ANSWER_PROMPT, REVISE_PROMPT};
use crate::tasks::qa::threshold::{ALWAYS_SEARCH, should_search};

/// This is the kind of artifact that `qa.system` writes.
pub const QA_SYSTEM: ArtifactKind = ArtifactKind("QA system");

/// Combines a generator, a gate and a search into a system that `tunegraph ask` can run.
///
/// Connect `choice` to that output of `eval.threshold_sweep`. Its threshold is valid only for the
/// prompts and the gate that it was chosen with, so share those through YAML anchors. If there is a
/// `reviser` and the gate does not search, that model reads the evaluator's comment and answers again.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct QaSystem {
    /// The prompt for the generator's first answer. It can use `question`.
    prompt: Option<PromptTemplate>,
    /// The generator's prompt after a search. It can use `question` and `passages`.
    search_prompt: Option<PromptTemplate>,
    /// The prompt for `reviser`. It can use `question`, `completion` (the first answer) and `comment`.
    revise_prompt: Option<PromptTemplate>,
    /// The maximum length of an answer, in tokens.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// Stop strings that end an answer.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
    /// The gate's parameters, as in `qa.confidence`.
    gate: ConfidenceConfig,
    /// `answer` generates a new answer from the passages. `retrieval` returns Tavily's own answer, or
    /// else the best passage.
    after_search: FinalAnswerSource,
    #[serde(flatten)]
    search: SearchParams,
}

/// The source of the final answer after a search.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum FinalAnswerSource {
    Answer,
    Retrieval,
}

impl Default for QaSystem {
    fn default() -> Self {
        Self {
            prompt: None,
            search_prompt: None,
            revise_prompt: None,
            max_new_tokens: 100,
            stop: vec![],
            gate: ConfidenceConfig::default(),
            after_search: FinalAnswerSource::Answer,
            search: SearchParams::default(),
        }
    }
}

impl Operator for QaSystem {
    fn spec() -> OperatorSpec {
        let inputs = [
            MODEL.input("generator").or(&[REMOTE_MODEL]),
            TABLE.input("choice"),
            MODEL.optional("evaluator").or(&[REMOTE_MODEL]),
            MODEL.optional("sentiment").or(&[REMOTE_MODEL]),
            INDEX.optional("index"),
            GATE.optional("gate"),
            MODEL.optional("reviser").or(&[REMOTE_MODEL]),
        ];
        OperatorSpec {
            version: 3,
            ..OperatorSpec::new("qa.system", inputs, [QA_SYSTEM.output("system")])
        }
    }

    fn unchanged_since(&self, _: &dyn Fn(&str) -> bool) -> Option<u32> {
        (!has_comparison(&json!(self))).then_some(1)
    }

    fn check(&self, checker: &mut ParamChecker) {
        if checker.input_count("reviser") == 0 {
            checker.warn_unused(&["revise_prompt"], "without the input `reviser`");
        }
        if matches!(self.after_search, FinalAnswerSource::Retrieval) {
            checker.warn_unused(&["search_prompt"], "with `after_search: retrieval`");
        }
        prompt_template::check(checker, "prompt", &self.prompt, &GOLD_COLUMNS);
        // The later prompts may read the evaluator's comment.
        let gold_columns = &grading::GOLD_COLUMNS;
        prompt_template::check(checker, "search_prompt", &self.search_prompt, gold_columns);
        prompt_template::check(checker, "revise_prompt", &self.revise_prompt, gold_columns);
        if checker.input_count("reviser") > 0 && checker.input_count("evaluator") == 0 {
            let message = "`reviser` reads a comment, and nothing here writes one";
            checker.fail_input("reviser", message, "under `inputs`, add `evaluator:`");
        }
        self.search.check(checker);
        if self.gate.is_prior() {
            let message =
                "`prior` needs the type of a question, which a new question does not have";
            checker.fail("gate.method", message, "choose another method");
        } else {
            self.gate.check(checker, "gate.", &["evaluator", "sentiment", "gate"]);
        }
    }

    fn endpoint(&self) -> Option<Endpoint> {
        self.search.endpoint()
    }

    fn uses_seed(&self) -> bool {
        true
    }

    /// Returns true, because the stage loads no model. `tunegraph ask` finds each in its own stage.
    fn is_trivial(&self) -> bool {
        true
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 2, checks: &[corrections::TOKENIZERS] })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let threshold = read_threshold(job)?;
        job.record_metric("threshold", threshold);
        let description = format!("{}\n", json!({"threshold": threshold}));
        Ok(fs_err::write(job.output_folder("system")?.join("system.json"), description)?)
    }
}

impl QaSystem {
    /// Loads the models and the index that the stage's inputs name.
    pub fn open<'a>(&'a self, job: &'a Job<'a>) -> Result<QaAnswerer<'a>> {
        Ok(QaAnswerer {
            system: self,
            job,
            generator: LanguageModel::from_input(job, "generator")?,
            reviser: job
                .has_input("reviser")
                .then(|| LanguageModel::from_input(job, "reviser"))
                .transpose()?,
            gate: self.gate.open(job, &[])?,
            searcher: self.search.open(job)?,
            threshold: read_threshold(job)?,
        })
    }
}

/// Returns the threshold in the input `choice`. A null there means that the system always searches.
fn read_threshold(job: &Job) -> Result<f64> {
    let choice = job.table("choice")?;
    let thresholds = choice.collect(|row| cell::nullable_number(&row, "threshold"))?;
    match thresholds[..] {
        [only] => Ok(only.unwrap_or(ALWAYS_SEARCH)),
        _ => bail!(
            "`{0}` must be one row with a `threshold`; did you mean `{0}.choice`?",
            choice.name
        ),
    }
}

/// A QA system whose models are loaded, so that it can answer questions.
pub struct QaAnswerer<'a> {
    system: &'a QaSystem,
    job: &'a Job<'a>,
    generator: LanguageModel,
    reviser: Option<LanguageModel>,
    gate: ConfidenceGate<'a>,
    searcher: Searcher<'a>,
    threshold: f64,
}

/// A QA system's answer, with the steps that led to it. `tunegraph ask --json` prints this.
#[derive(Serialize)]
pub struct QaAnswer {
    pub question: String,
    pub first_answer: String,
    pub comment: Option<String>,
    pub confidence: Option<f64>,
    /// This is `None` if the system always searches.
    pub threshold: Option<f64>,
    pub searched: bool,
    /// These are the passages that the search found.
    pub sources: Vec<Value>,
    pub answer: String,
}

impl QaAnswerer<'_> {
    /// Answers once, asks the gate, and then either searches or lets the reviser try again. The first
    /// answer stands if that gives no second one.
    pub fn answer(&self, question: &str) -> Result<QaAnswer> {
        let row = to_row(json!({"question": question}))?;
        let prompt = PromptTemplate::or_default(&self.system.prompt, ANSWER_PROMPT).render(&row)?;
        let first = self.generate(&self.generator, prompt.clone())?;
        let completion = first.text.unwrap_or_default();
        let row = cell::with_columns(
            &row,
            json!({"prompt": prompt, "completion": completion, "logprob": first.log_prob}),
        )?;

        let assessment = self.assess(&row)?;
        let confidence = assessment.confidence.ok();
        let searched = should_search(confidence, self.threshold);

        let mut sources = vec![];
        let second_answer = if searched {
            let search_columns = self.search(&row)?;
            sources = search_columns["passages"].as_array().cloned().unwrap_or_default();
            self.answer_from_search(&row, search_columns)?
        } else {
            self.revise(&row, assessment.comment.as_deref())?
        };

        Ok(QaAnswer {
            question: question.to_owned(),
            first_answer: completion.trim().to_owned(),
            comment: assessment.comment,
            confidence,
            threshold: (self.threshold != ALWAYS_SEARCH).then_some(self.threshold),
            searched,
            sources,
            answer: second_answer.as_deref().unwrap_or(&completion).trim().to_owned(),
        })
    }

    /// Generates one response with greedy decoding.
    fn generate(&self, model: &LanguageModel, prompt: Prompt) -> Result<Response> {
        let greedy = GenerationConfig::with_temperature(
            0.0,
            self.system.max_new_tokens,
            &self.system.stop,
            Seed::new(0),
        );
        model.generate(self.job, &[prompt], &greedy)?.pop().context("there is no answer")
    }

    fn assess(&self, row: &Row) -> Result<ConfidenceAssessment> {
        let rows = std::slice::from_ref(row);
        let assessments = self.gate.assess(self.job, rows, |_| "the gate".into())?;
        assessments.into_iter().next().context("there is no confidence")
    }

    /// Searches for the row's question, and returns the columns that `search.query` would add.
    fn search(&self, row: &Row) -> Result<Value> {
        let query = self.system.search.render_query(row)?;
        Ok(self.searcher.search(self.job, &[query])?.pop().unwrap_or_default())
    }

    fn answer_from_search(&self, row: &Row, search_columns: Value) -> Result<Option<String>> {
        match self.system.after_search {
            FinalAnswerSource::Answer => {
                let template = PromptTemplate::or_default(
                    &self.system.search_prompt,
                    ANSWER_FROM_PASSAGES_PROMPT,
                );
                let prompt = template.render(&cell::with_columns(row, search_columns)?)?;
                Ok(self.generate(&self.generator, prompt)?.text.ok())
            }
            FinalAnswerSource::Retrieval => {
                let best_passage = search_columns["passages"][0]["text"].as_str();
                Ok(search_columns["search_answer"].as_str().or(best_passage).map(str::to_owned))
            }
        }
    }

    /// Returns the reviser's answer, or `None` if there is no reviser, comment or usable reply.
    fn revise(&self, row: &Row, comment: Option<&str>) -> Result<Option<String>> {
        let Some(reviser) = &self.reviser else { return Ok(None) };
        let Some(comment) = comment else { return Ok(None) };
        let template = PromptTemplate::or_default(&self.system.revise_prompt, REVISE_PROMPT);
        let prompt = template.render(&cell::with_columns(row, json!({"comment": comment}))?)?;
        Ok(self.generate(reviser, prompt)?.text.ok())
    }
}
