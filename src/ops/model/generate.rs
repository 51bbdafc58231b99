//! `model.generate` samples completions from a local or a remote model.

use std::rc::Rc;
use std::time::Instant;

use indexmap::IndexSet;

use crate::engine::{InputCheck, ROWS_FILE};
use crate::inference::choices::ChoiceEncoder;
use crate::inference::corrections::{RICH_CHATS, TOKENIZERS};
use crate::inference::generation::{EncodedPrompt, encode_prompts, generate_resumable};
use crate::inference::generation_config::GenerationConfig;
use crate::inference::language_model::LanguageModel;
use crate::inference::remote::RemoteModel;
use crate::inference::tool_calls::ToolCallReader;
use crate::inference::unusable::{report_unusable, value_or_error_columns};
use crate::model::Model;
use crate::model::generate::{BatchSettings, ChoiceTrie, GenerationRequest, SamplingParams};
use crate::model::text::rows::prompt_from_row;
use crate::model::text::thinking;
use crate::ops::prelude::*;
use crate::text::counted;

/// These columns describe a row's `completion`, and would be taken to describe the new one.
const SAMPLE_COLUMNS: [&str; 4] = ["trace", "completion_error", "extracted", "score_error"];
/// Finds rows with `SAMPLE_COLUMNS`, which version 2 kept.
const EARLIER_SAMPLES: InputCheck = InputCheck {
    name: "earlier samples",
    files: &[ROWS_FILE],
    is_affected: |files| {
        corrections::has_row(files, |row| without_earlier_sample(row).len() < row.len())
    },
};

const REMOTE_CANNOT_CHOOSE: &str = "a remote model cannot be held to `choices`";
const REMOTE_CHOICES_FIX: &str =
    "list the choices in the prompt instead, or use a local model from `model.load`";

/// Generates completions for each row's `prompt` or `messages`, and writes one row per sample.
///
/// It adds `sample` (from 0), `completion`, `logprob` (of the whole completion, at temperature 1)
/// and `finish_reason` (`stop` or `length`). The metric `decoding_tokens_per_second` excludes
/// prefill. A model's thinking is set aside in `trace`, which a local model adds only if it thought.
/// A row with `tools` also gets `tool_calls`, which lists the calls that `completion` spells out.
/// A remote model gives a `logprob` only if its `options` request `logprobs`. If it refuses or its
/// reply is empty, `completion` is null and `completion_error` says why. The input `choices` is a
/// table whose distinct values of `completion` take the place of the parameter `choices`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ModelGenerate {
    /// The number of completions per row.
    #[schemars(range(min = 1, max = 10_000))]
    samples: usize,
    /// The maximum length of a completion, in tokens.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// The sampling temperature. 0 is greedy decoding.
    #[schemars(range(min = 0))]
    temperature: f64,
    /// Sample from only this many of the likeliest tokens. 0 disables top-k.
    top_k: usize,
    /// After `top_k`, keep the fewest tokens whose probabilities add up to this.
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    top_p: f64,
    /// Stop strings. The one that ends a completion is kept in it.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
    /// For a local model: the completion is made to be one of these texts.
    #[schemars(length(min = 1), inner(length(min = 1)))]
    choices: Option<Vec<String>>,
    /// Leave the model's thinking in `completion`, to train on it.
    keep_thinking: bool,
}

impl Default for ModelGenerate {
    fn default() -> Self {
        Self {
            samples: 1,
            max_new_tokens: 256,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            stop: vec![],
            choices: None,
            keep_thinking: false,
        }
    }
}

impl Operator for ModelGenerate {
    fn spec() -> OperatorSpec {
        let inputs = [
            MODEL.input("model").or(&[REMOTE_MODEL]),
            TABLE.input("data"),
            TABLE.optional("choices"),
        ];
        OperatorSpec {
            version: 2,
            ..OperatorSpec::new("model.generate", inputs, [TABLE.output("data")])
        }
    }

    fn check(&self, checker: &mut ParamChecker) {
        if self.temperature == 0.0 {
            checker.warn_unused(&["top_k", "top_p"], "with `temperature: 0`");
            if self.samples > 1 {
                checker.warn(
                    "samples",
                    "with `temperature: 0`, every sample is the same",
                    "raise `temperature`",
                );
            }
        }
        let has_table = checker.input_count("choices") > 0;
        if self.choices.is_none() && !has_table {
            return;
        }
        if checker.is_fed_by("model", "model.remote") {
            checker.fail_input("model", REMOTE_CANNOT_CHOOSE, REMOTE_CHOICES_FIX);
        }
        if self.choices.is_some() && has_table {
            checker.fail(
                "choices",
                "`choices` is given both as a list and as an input",
                "remove one of them",
            );
        }
        if !self.stop.is_empty() {
            checker.fail(
                "stop",
                "`stop` has no effect with `choices`",
                "remove it: a completion ends with its choice",
            );
        }
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 3, checks: &[RICH_CHATS, TOKENIZERS, EARLIER_SAMPLES] })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let Self { samples, max_new_tokens, temperature, top_k, top_p, ref stop, .. } = *self;
        let sampling = SamplingParams { temperature, top_k, top_p };
        let seed = job.seed("samples")?;
        let config =
            GenerationConfig { num_samples: samples, sampling, max_new_tokens, stop, seed };
        let choices = self.read_choices(job)?;
        if job
            .table("data")?
            .first()?
            .is_some_and(|row| row.contains_key("completion") && row.contains_key("score"))
        {
            job.note(
                "`score` still describes the earlier `completion`, until the rows are graded again",
            );
        }
        match LanguageModel::from_input(job, "model")? {
            LanguageModel::Local(model) => self.generate_locally(job, &model, &config, choices),
            LanguageModel::Remote(model) => {
                ensure!(choices.is_none(), "{REMOTE_CANNOT_CHOOSE}; {REMOTE_CHOICES_FIX}");
                self.generate_remotely(job, &model, &config)
            }
        }
    }
}

/// A local model's completion, with any thinking set aside.
struct SplitCompletion<'a> {
    /// This is `None` if the model did not think, or if its thinking stays in `answer`.
    trace: Option<&'a str>,
    answer: &'a str,
}

impl<'a> SplitCompletion<'a> {
    fn new(text: &'a str, starts_in_thinking: bool) -> Self {
        let (trace, answer) = thinking::split(text, starts_in_thinking);
        Self { trace: (answer.len() < text.len()).then_some(trace), answer }
    }
}

impl ModelGenerate {
    /// Returns the distinct choices, from the parameter or the input, if there is either.
    fn read_choices(&self, job: &Job) -> Result<Option<IndexSet<String>>> {
        if !job.has_input("choices") {
            return Ok(self.choices.as_ref().map(|choices| choices.iter().cloned().collect()));
        }
        let table = job.table("choices")?;
        let completions = table.map(|row| {
            let choice = cell::text(&row, "completion")?;
            ensure!(
                !choice.is_empty(),
                "`completion` is empty, so it cannot be a choice; filter such rows out"
            );
            Ok(choice.into_owned())
        })?;
        let choices: IndexSet<String> = completions.collect::<Result<_>>()?;
        ensure!(!choices.is_empty(), "`{}` has no rows to take the choices from", table.name);
        Ok(Some(choices))
    }

    /// Returns the trie of `choices` for each prompt.
    fn encode_choices(
        &self,
        job: &mut Job,
        model: &Model,
        prompts: &[EncodedPrompt],
        choices: &IndexSet<String>,
    ) -> Result<Vec<Rc<ChoiceTrie>>> {
        let data = job.table("data")?;
        let mut encoder = ChoiceEncoder::new(model, choices, self.max_new_tokens);
        let mut tries = vec![];
        for (index, prompt) in prompts.iter().enumerate() {
            tries.push(encoder.trie_after(prompt).with_context(|| data.describe_row(index))?);
        }
        if job.has_input("choices") && encoder.has_added_space() {
            job.note(
                "a space was put between the prompt and each choice, where `train.sft` puts none; if the \
                 model was trained on these rows, begin each `completion` with a space",
            );
        }
        Ok(tries)
    }

    fn generate_locally(
        &self,
        job: &mut Job,
        model: &Model,
        config: &GenerationConfig,
        choices: Option<IndexSet<String>>,
    ) -> Result<()> {
        let GenerationConfig { num_samples: samples, sampling, max_new_tokens, stop, seed } =
            *config;
        let prompts = encode_prompts(job, model, &job.table("data")?)?;
        let tries = choices
            .map(|choices| self.encode_choices(job, model, &prompts, &choices))
            .transpose()?;
        let mut requests = vec![];
        for (index, prompt) in prompts.iter().enumerate() {
            let choices = tries.as_ref().map(|tries| &*tries[index]);
            requests.extend(
                (0..samples).map(|sample| GenerationRequest {
                    choices,
                    ..prompt.request(sampling, sample)
                }),
            );
        }
        let settings = BatchSettings { seed, max_new_tokens, stop, record_stats: false };
        let output = generate_resumable(job, model, &requests, &settings)?;

        let mut splits = vec![];
        for (request, completion) in requests.iter().zip(&output.completions) {
            splits.push(if self.keep_thinking || request.choices.is_some() {
                SplitCompletion { trace: None, answer: &completion.text }
            } else {
                SplitCompletion::new(
                    &completion.text,
                    model.tokenizer.ends_in_thinking(request.prompt)?,
                )
            });
        }
        let has_thinking = splits.iter().any(|split| split.trace.is_some());
        let mut call_reader = ToolCallReader::default();
        let rows = output.completions.iter().zip(&splits).enumerate().map(
            |(index, (completion, split))| {
                let added = json!({"sample": index % samples, "completion": split.answer});
                let prompt = &prompts[index / samples];
                let mut row = cell::with_columns(&without_earlier_sample(&prompt.row), added)?;
                call_reader.add_column(&mut row, &prompt.prompt);
                if has_thinking {
                    row.insert("trace".to_owned(), split.trace.unwrap_or_default().into());
                }
                row.insert("logprob".to_owned(), completion.log_prob.into());
                row.insert("finish_reason".to_owned(), finish_reason(completion.cut_off).into());
                Ok(row)
            },
        );
        job.write("data", rows)?;
        call_reader.report(job);

        let new_tokens = output.completions.iter().map(|completion| completion.tokens.len()).sum();
        job.record_tokens(new_tokens, output.tokens_per_second);
        job.record_metric(
            "prompt_tokens",
            prompts.iter().map(|prompt| prompt.tokens.len() as f64).sum(),
        );
        job.record_metric("decoding_tokens_per_second", output.decode_tokens_per_second);
        let unanswered =
            splits.iter().filter(|split| split.trace.is_some() && split.answer.is_empty()).count();
        if unanswered > 0 {
            job.note(format!(
                "{} of {} ended before any answer, with only thinking in `trace`; raise `max_new_tokens`, \
                 or set `keep_thinking`",
                counted(unanswered, "sample"),
                splits.len()
            ));
        }
        Ok(())
    }

    fn generate_remotely(
        &self,
        job: &mut Job,
        model: &RemoteModel,
        config: &GenerationConfig,
    ) -> Result<()> {
        let data = job.table("data")?;
        let start = Instant::now();
        let prompts = data.collect(|row| prompt_from_row(&row))?;
        let mut responses = model.generate(job, &prompts, config)?;
        for response in &mut responses {
            if self.keep_thinking
                && !response.trace.is_empty()
                && let Ok(answer) = &mut response.text
            {
                *answer = thinking::join(&response.trace, answer);
            }
        }

        let input_rows = data.collect(Ok)?;
        let mut call_reader = ToolCallReader::default();
        let rows = responses.iter().enumerate().map(|(index, response)| {
            let mut row = without_earlier_sample(&input_rows[index / config.num_samples]);
            row.insert("sample".to_owned(), (index % config.num_samples).into());
            row.extend(value_or_error_columns("completion", &response.text));
            call_reader.add_column(&mut row, &prompts[index / config.num_samples]);
            let added = json!({
                "trace": response.trace,
                "logprob": response.log_prob,
                "finish_reason": finish_reason(response.cut_off),
            });
            cell::with_columns(&row, added)
        });
        job.write("data", rows)?;
        call_reader.report(job);

        let new_tokens = responses.iter().map(|response| response.num_tokens).sum();
        job.record_tokens(new_tokens, new_tokens as f64 / start.elapsed().as_secs_f64());
        let errors = responses.iter().map(|response| response.text.as_ref().err());
        report_unusable(job, "completion", errors);
        Ok(())
    }
}

fn without_earlier_sample(row: &Row) -> Row {
    let mut kept = row.clone();
    kept.retain(|name, _| {
        !row.contains_key("completion") || !SAMPLE_COLUMNS.contains(&name.as_str())
    });
    kept
}

fn finish_reason(is_cut_off: bool) -> &'static str {
    if is_cut_off { "length" } else { "stop" }
}
