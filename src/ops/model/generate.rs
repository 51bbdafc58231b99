use std::time::Instant;

use crate::inference::generation::{GenerationOutput, encode_prompts, generate_resumable};
use crate::inference::language_model::{GenerationConfig, LanguageModel};
use crate::inference::remote::RemoteModel;
use crate::inference::unusable::{count_unusable, value_or_error_columns};
use crate::model::generate::{BatchSettings, SamplingParams};
use crate::model::text::rows::prompt;
use crate::ops::prelude::*;

/// Continues each row's `prompt` or `messages`, and gives one row for each sample.
///
/// It adds `sample` (from 0), `completion`, `logprob` (of the whole completion, at temperature 1) and
/// `finish_reason` (`stop` or `length`). The metric `decoding_tokens_per_second` leaves out the time
/// spent reading prompts. A remote model also adds `trace`, and gives a `logprob` only if its `options` ask
/// for `logprobs`. Where it refuses or says nothing, `completion` is null and `completion_error` says why.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Generate {
    /// Completions for each row.
    #[schemars(range(min = 1, max = 10_000))]
    samples: usize,
    /// The longest completion.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// 0 always takes the likeliest token.
    #[schemars(range(min = 0))]
    temperature: f64,
    /// Draw from this many of the likeliest tokens. 0 keeps every token.
    top_k: usize,
    /// Then from the fewest that have this share of the probability.
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    top_p: f64,
    /// Texts that end a completion, and stay in it.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
}

impl Default for Generate {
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

fn on_server(job: &mut Job, model: &RemoteModel, speech: &GenerationConfig) -> Result<()> {
    let (data, start) = (job.table("data")?, Instant::now());
    let said = model.generate(job, &data.collect(|row| prompt(&row))?, speech)?;
    let given = data.collect(Ok)?;
    let rows = said.iter().enumerate().map(|(index, said)| {
        let mut row = given[index / speech.samples].clone();
        row.insert("sample".to_owned(), (index % speech.samples).into());
        row.extend(value_or_error_columns("completion", &said.text));
        let reason = if said.cut_off { "length" } else { "stop" };
        cell::with(
            &row,
            json!({"trace": said.trace, "logprob": said.log_prob, "finish_reason": reason}),
        )
    });
    job.write("data", rows)?;
    let tokens = said.iter().map(|said| said.tokens).sum();
    job.tokens(tokens, tokens as f64 / start.elapsed().as_secs_f64());
    count_unusable(job, "completion", said.iter().map(|said| said.text.as_ref().err()));
    Ok(())
}

impl Operator for Generate {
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
        let (sampling, seed) = (SamplingParams { temperature, top_k, top_p }, job.seed("samples")?);
        let model = match LanguageModel::open(job, "model")? {
            LanguageModel::Local(model) => model,
            LanguageModel::Remote(remote) => {
                return on_server(
                    job,
                    &remote,
                    &GenerationConfig { samples, sampling, max_new_tokens, stop, seed },
                );
            }
        };
        let questions = encode_prompts(&model, &job.table("data")?)?;
        let wanted = || {
            questions
                .iter()
                .flat_map(|question| (0..self.samples).map(move |sample| (question, sample)))
        };
        let requests =
            Vec::from_iter(wanted().map(|(question, sample)| question.request(sampling, sample)));
        let settings = BatchSettings { seed, max_new_tokens, stop, record_stats: false };
        let GenerationOutput {
            completions,
            tokens_per_second: rate,
            decode_tokens_per_second: decoding_rate,
        } = generate_resumable(job, &model, &requests, &settings)?;

        let rows = wanted().zip(&completions).map(|((question, sample), completion)| {
            let added = json!({
                "sample": sample,
                "completion": completion.text,
                "logprob": completion.log_prob,
                "finish_reason": if completion.cut_off { "length" } else { "stop" },
            });
            cell::with(&question.row, added)
        });
        job.write("data", rows)?;
        job.tokens(completions.iter().map(|completion| completion.tokens.len()).sum(), rate);
        let prompt_tokens = questions.iter().map(|question| question.tokens.len() as f64);
        job.metric("prompt_tokens", prompt_tokens.sum());
        job.metric("decoding_tokens_per_second", decoding_rate);
        Ok(())
    }
}
