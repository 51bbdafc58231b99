use crate::inference::language_model::{GenerationConfig, LanguageModel, Response};
use crate::inference::prompt_template::{self, PromptTemplate};
use crate::model::text::tokenizer::Prompt;
use crate::ops::prelude::*;
use crate::ops::search::searcher::{INDEX, Searcher, Searching};
use crate::random::Seed;
use crate::services::endpoint::Endpoint;
use crate::tasks::qa::benefit::GATE;
use crate::tasks::qa::confidence::{GOLD, Gate, Gating};
use crate::tasks::qa::prompts::{ANSWER, ANSWER_AGAIN, ANSWER_FROM_PASSAGES};
use crate::tasks::qa::threshold::{ALWAYS, searches};

pub const SYSTEM: ArtifactKind = ArtifactKind("QA system");

/// Puts a generator, a gate and a search together, for `tunegraph ask` to run.
///
/// `choice` is that output of `eval.threshold_sweep`. Its threshold suits only the prompts and the gate
/// that it was chosen with, so share those through YAML anchors. Given `reviser`, a question that is not searched for
/// is answered again by that model, after it has read the evaluator's comment.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct System {
    /// What the generator is asked first. It reads `question`.
    prompt: Option<PromptTemplate>,
    /// What it is asked after a search. It reads `question` and `passages`.
    search_prompt: Option<PromptTemplate>,
    /// What `reviser` is asked. It reads `question`, `completion` (the first answer) and `comment`.
    revise_prompt: Option<PromptTemplate>,
    /// The longest answer.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// Texts that end an answer.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
    /// As for `qa.confidence`.
    gate: Gating,
    /// `answer` writes a new answer from the passages. `retrieval` gives Tavily's own answer, or else the best passage.
    after_search: AfterSearch,
    #[serde(flatten)]
    searching: Searching,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum AfterSearch {
    Answer,
    Retrieval,
}

impl Default for System {
    fn default() -> Self {
        Self {
            prompt: None,
            search_prompt: None,
            revise_prompt: None,
            max_new_tokens: 100,
            stop: vec![],
            gate: Gating::default(),
            after_search: AfterSearch::Answer,
            searching: Searching::default(),
        }
    }
}

/// The system with its models loaded.
pub struct Answerer<'a> {
    system: &'a System,
    job: &'a Job<'a>,
    generator: LanguageModel,
    reviser: Option<LanguageModel>,
    gate: Gate<'a>,
    searcher: Searcher<'a>,
    threshold: f64,
}

/// What `ask --json` prints.
#[derive(Serialize)]
pub struct Answer {
    pub question: String,
    pub first_answer: String,
    pub comment: Option<String>,
    pub confidence: Option<f64>,
    /// Null if the system always searches.
    pub threshold: Option<f64>,
    pub searched: bool,
    pub sources: Vec<Value>,
    pub answer: String,
}

fn threshold(job: &Job) -> Result<f64> {
    let choice = job.table("choice")?;
    let thresholds = choice.collect(|row| cell::nullable_number(&row, "threshold"))?;
    match thresholds[..] {
        [only] => Ok(only.unwrap_or(ALWAYS)),
        _ => bail!(
            "`{0}` must be one row with a `threshold`; did you mean `{0}.choice`?",
            choice.name
        ),
    }
}

impl System {
    pub fn open<'a>(&'a self, job: &'a Job<'a>) -> Result<Answerer<'a>> {
        Ok(Answerer {
            system: self,
            job,
            generator: LanguageModel::open(job, "generator")?,
            reviser: job.has("reviser").then(|| LanguageModel::open(job, "reviser")).transpose()?,
            gate: self.gate.open(job, &[])?,
            searcher: self.searching.open(job)?,
            threshold: threshold(job)?,
        })
    }
}

impl Answerer<'_> {
    fn say(&self, speaker: &LanguageModel, prompt: Prompt) -> Result<Response> {
        let greedy = GenerationConfig::with_temperature(
            0.0,
            self.system.max_new_tokens,
            &self.system.stop,
            Seed::new(0),
        );
        speaker.generate(self.job, &[prompt], &greedy)?.pop().context("there is no answer")
    }

    pub fn answer(&self, question: &str) -> Result<Answer> {
        let (system, row) = (self.system, to_row(json!({"question": question}))?);
        let first = self.say(
            &self.generator,
            PromptTemplate::or_default(&system.prompt, ANSWER).render(&row)?,
        )?;
        let completion = first.text.unwrap_or_default();
        let row = cell::with(&row, json!({"completion": completion, "logprob": first.log_prob}))?;
        let assessed =
            self.gate.assess(self.job, std::slice::from_ref(&row), |_| "the gate".into())?;
        let assessed = assessed.into_iter().next().context("there is no confidence")?;
        let confidence = assessed.confidence.ok();
        let mut answer = Answer {
            question: question.to_owned(),
            first_answer: completion.trim().to_owned(),
            comment: assessed.comment,
            confidence,
            threshold: Some(self.threshold).filter(|&threshold| threshold != ALWAYS),
            searched: searches(confidence, self.threshold),
            sources: vec![],
            answer: completion.trim().to_owned(),
        };
        let second = match answer.searched {
            true => self.after_search(&row, &mut answer.sources)?,
            false => self.after_comment(&row, answer.comment.as_deref())?,
        };
        answer.answer = second.map_or(answer.answer, |text| text.trim().to_owned());
        Ok(answer)
    }

    fn after_comment(&self, row: &Row, comment: Option<&str>) -> Result<Option<String>> {
        let Some((reviser, comment)) = self.reviser.as_ref().zip(comment) else { return Ok(None) };
        let wording = PromptTemplate::or_default(&self.system.revise_prompt, ANSWER_AGAIN);
        let prompt = wording.render(&cell::with(row, json!({"comment": comment}))?)?;
        Ok(self.say(reviser, prompt)?.text.ok())
    }

    fn after_search(&self, row: &Row, sources: &mut Vec<Value>) -> Result<Option<String>> {
        let system = self.system;
        let found = self
            .searcher
            .search(self.job, &[system.searching.query(row)?])?
            .pop()
            .unwrap_or_default();
        *sources = found["passages"].as_array().cloned().unwrap_or_default();
        Ok(match system.after_search {
            AfterSearch::Answer => {
                let wording =
                    PromptTemplate::or_default(&system.search_prompt, ANSWER_FROM_PASSAGES);
                self.say(&self.generator, wording.render(&cell::with(row, found)?)?)?.text.ok()
            }
            AfterSearch::Retrieval => found["search_answer"]
                .as_str()
                .or(found["passages"][0]["text"].as_str())
                .map(str::to_owned),
        })
    }
}

impl Operator for System {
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
        OperatorSpec::new("qa.system", inputs, [SYSTEM.output("system")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        prompt_template::check(checker, "prompt", &self.prompt, &GOLD);
        prompt_template::check(checker, "search_prompt", &self.search_prompt, &GOLD[..5]);
        prompt_template::check(checker, "revise_prompt", &self.revise_prompt, &GOLD[..5]);
        if checker.connected("reviser") > 0 && checker.connected("evaluator") == 0 {
            let message = "`reviser` reads a comment, and nothing here writes one";
            checker.fail_input("reviser", message, "under `inputs`, add `evaluator:`");
        }
        self.searching.check(checker);
        match self.gate.is_prior() {
            true => checker.fail(
                "gate.method",
                "a new question has no type for a prior to go by",
                "choose another",
            ),
            false => self.gate.check(checker, "gate."),
        }
    }

    fn endpoint(&self) -> Option<Endpoint> {
        self.searching.endpoint()
    }

    fn uses_seed(&self) -> bool {
        true
    }

    /// The models stay with their own stages, where `ask` finds them.
    fn is_trivial(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let threshold = threshold(job)?;
        job.metric("threshold", threshold);
        let description = format!("{}\n", json!({"threshold": threshold}));
        Ok(fs_err::write(job.folder("system")?.join("system.json"), description)?)
    }
}
