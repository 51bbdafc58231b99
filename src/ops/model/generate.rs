//! `model.generate` samples completions from a local or a remote model.

use std::time::Instant;

use crate::inference::generation::{encode_prompts, generate_resumable};
use crate::inference::generation_config::GenerationConfig;
use crate::inference::language_model::LanguageModel;
use crate::inference::remote::RemoteModel;
use crate::inference::unusable::{report_unusable, value_or_error_columns};
use crate::model::Model;
use crate::model::generate::{BatchSettings, SamplingParams};
use crate::model::text::rows::prompt_from_row;
use crate::ops::prelude::*;

/// Generates completions for each row's `prompt` or `messages`, and writes one row per sample.
///
/// It adds `sample` (from 0), `completion`, `logprob` (of the whole completion, at temperature 1)
/// and `finish_reason` (`stop` or `length`). The metric `decoding_tokens_per_second` excludes
/// prefill. A remote model also adds its reasoning `trace`, and gives a `logprob` only if its
/// `options` request `logprobs`. If it refuses or its reply is empty, `completion` is null and
/// `completion_error` says why.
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
        }
    }
}

impl Operator for ModelGenerate {
    fn spec() -> OperatorSpec {
        OperatorSpec::new(
            "model.generate",
            [MODEL.input("model").or(&[REMOTE_MODEL]), TABLE.input("data")],
            [TABLE.output("data")],
        )
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let Self { samples, max_new_tokens, temperature, top_k, top_p, ref stop } = *self;
        let sampling = SamplingParams { temperature, top_k, top_p };
        let seed = job.seed("samples")?;
        let config =
            GenerationConfig { num_samples: samples, sampling, max_new_tokens, stop, seed };
        match LanguageModel::from_input(job, "model")? {
            LanguageModel::Local(model) => generate_locally(job, &model, &config),
            LanguageModel::Remote(model) => generate_remotely(job, &model, &config),
        }
    }
}

fn generate_locally(job: &mut Job, model: &Model, config: &GenerationConfig) -> Result<()> {
    let GenerationConfig { num_samples: samples, sampling, max_new_tokens, stop, seed } = *config;
    let prompts = encode_prompts(model, &job.table("data")?)?;
    let each_sample =
        || prompts.iter().flat_map(|prompt| (0..samples).map(move |sample| (prompt, sample)));
    let requests: Vec<_> =
        each_sample().map(|(prompt, sample)| prompt.request(sampling, sample)).collect();
    let settings = BatchSettings { seed, max_new_tokens, stop, record_stats: false };
    let output = generate_resumable(job, model, &requests, &settings)?;

    let rows = each_sample().zip(&output.completions).map(|((prompt, sample), completion)| {
        let added = json!({
            "sample": sample,
            "completion": completion.text,
            "logprob": completion.log_prob,
            "finish_reason": finish_reason(completion.cut_off),
        });
        cell::with_columns(&prompt.row, added)
    });
    job.write("data", rows)?;

    let new_tokens = output.completions.iter().map(|completion| completion.tokens.len()).sum();
    job.record_tokens(new_tokens, output.tokens_per_second);
    job.record_metric(
        "prompt_tokens",
        prompts.iter().map(|prompt| prompt.tokens.len() as f64).sum(),
    );
    job.record_metric("decoding_tokens_per_second", output.decode_tokens_per_second);
    Ok(())
}

fn generate_remotely(job: &mut Job, model: &RemoteModel, config: &GenerationConfig) -> Result<()> {
    let data = job.table("data")?;
    let start = Instant::now();
    let responses = model.generate(job, &data.collect(|row| prompt_from_row(&row))?, config)?;

    let input_rows = data.collect(Ok)?;
    let rows = responses.iter().enumerate().map(|(index, response)| {
        let mut row = input_rows[index / config.num_samples].clone();
        row.insert("sample".to_owned(), (index % config.num_samples).into());
        row.extend(value_or_error_columns("completion", &response.text));
        let added = json!({
            "trace": response.trace,
            "logprob": response.log_prob,
            "finish_reason": finish_reason(response.cut_off),
        });
        cell::with_columns(&row, added)
    });
    job.write("data", rows)?;

    let new_tokens = responses.iter().map(|response| response.num_tokens).sum();
    job.record_tokens(new_tokens, new_tokens as f64 / start.elapsed().as_secs_f64());
    let errors = responses.iter().map(|response| response.text.as_ref().err());
    report_unusable(job, "completion", errors);
    Ok(())
}

fn finish_reason(is_cut_off: bool) -> &'static str {
    if is_cut_off { "length" } else { "stop" }
}
