//! A model that is talked to in the same way whether it runs here or on a server.

use crate::engine::Job;
use crate::inference::generation::{EncodedPrompt, generate_resumable};
use crate::inference::load;
use crate::inference::remote;
use crate::model::Model;
use crate::model::files::ModelFiles;
use crate::model::generate::{BatchSettings, SamplingParams};
use crate::model::score::{ScoreOutput, score};
use crate::model::text::rows;
use crate::model::text::thinking;
use crate::model::text::tokenizer::Prompt;
use crate::random::Seed;
use crate::services::endpoint::Endpoint;
use crate::table::Row;
use crate::train::learner::sum_log_probs;
use anyhow::{Context, Result};

const RATED_AT_ONCE: usize = 64;

pub enum LanguageModel {
    Local(Box<Model>),
    Remote(Box<remote::RemoteModel>),
}

pub struct GenerationConfig<'a> {
    pub samples: usize,
    pub sampling: SamplingParams,
    pub max_new_tokens: usize,
    pub stop: &'a [String],
    pub seed: Seed,
}

impl<'a> GenerationConfig<'a> {
    pub fn with_temperature(
        temperature: f64,
        max_new_tokens: usize,
        stop: &'a [String],
        seed: Seed,
    ) -> Self {
        let sampling = SamplingParams { temperature, top_k: 0, top_p: 1.0 };
        Self { samples: 1, sampling, max_new_tokens, stop, seed }
    }
}

pub struct Response {
    /// What follows any trace, or why there is nothing of use.
    pub text: Result<String, String>,
    pub trace: String,
    pub cut_off: bool,
    pub log_prob: Option<f64>,
    pub tokens: usize,
}

impl Response {
    /// `is_open` says that the prompt has already begun a trace.
    pub fn new(content: &str, is_open: bool, cut_off: bool) -> Self {
        let (trace, text) = thinking::split(content, is_open);
        let text = match (text.trim().is_empty(), cut_off) {
            (true, true) => Err("it was cut off before its answer; raise `max_new_tokens`".into()),
            (true, false) => Err("the reply is empty".into()),
            (false, _) => Ok(text.to_owned()),
        };
        Self { text, trace: trace.to_owned(), cut_off, log_prob: None, tokens: 0 }
    }
}

impl LanguageModel {
    pub fn open(job: &Job, input: &str) -> Result<Self> {
        Self::load(job, &ModelFiles(job.files(input)?), job.endpoint_of(input))
    }

    pub fn load(job: &Job, files: &ModelFiles, endpoint: Option<Endpoint>) -> Result<Self> {
        Ok(match endpoint {
            Some(endpoint) => Self::Remote(remote::RemoteModel::read(files, endpoint)?.into()),
            None => Self::Local(load::model_from_files(job, files)?.into()),
        })
    }

    /// `text` as a user's message, if this model reads messages.
    pub fn user_prompt(&self, text: String) -> Prompt {
        match self {
            Self::Local(model) if !model.tokenizer.has_chat_template() => {
                Prompt::Plain(text + "\n")
            }
            _ => Prompt::Chat(rows::messages_of(&Prompt::Plain(text))),
        }
    }

    /// Each prompt's samples in turn.
    pub fn generate(
        &self,
        job: &Job,
        prompts: &[Prompt],
        speech: &GenerationConfig,
    ) -> Result<Vec<Response>> {
        let model = match self {
            Self::Remote(remote) => return remote.generate(job, prompts, speech),
            Self::Local(model) => model,
        };
        let questions = prompts.iter().zip(1..).map(|(prompt, number)| {
            EncodedPrompt::new(model, Row::new(), prompt.clone())
                .with_context(|| format!("row {number}"))
        });
        let questions = questions.collect::<Result<Vec<_>>>()?;
        let GenerationConfig { samples, sampling, max_new_tokens, stop, seed } = *speech;
        let requests = Vec::from_iter(questions.iter().flat_map(|question| {
            (0..samples).map(move |sample| question.request(sampling, sample))
        }));
        let settings = BatchSettings { seed, max_new_tokens, stop, record_stats: false };
        let completions = generate_resumable(job, model, &requests, &settings)?.completions;
        let said = requests.iter().zip(completions).map(|(request, completion)| {
            let ending = &request.prompt[request.prompt.len().saturating_sub(16)..];
            let is_open =
                model.tokenizer.decode(ending)?.trim_end().ends_with(thinking::THINK_OPEN);
            Ok(Response {
                log_prob: Some(completion.log_prob),
                tokens: completion.tokens.len(),
                ..Response::new(&completion.text, is_open, completion.cut_off)
            })
        });
        said.collect()
    }
}

/// For each prompt, the probability of the first label given that one of the two follows.
pub fn label_probabilities(
    job: &Job,
    model: &Model,
    prompts: &[Prompt],
    labels: [&str; 2],
) -> Result<Vec<f64>> {
    let spellings = labels.map(|label| {
        let mut rest = label.chars();
        let capital =
            String::from_iter(rest.next().into_iter().flat_map(char::to_uppercase).chain(rest));
        [label.to_owned(), capital]
    });
    job.in_chunks((prompts, RATED_AT_ONCE, "rows"), |start, chunk| {
        let mut sequences = vec![];
        for (prompt, number) in chunk.iter().zip(start + 1..) {
            let is_mid_line = matches!(prompt, Prompt::Plain(text) if text.trim_end() == text);
            for label in spellings.as_flattened() {
                let label = if is_mid_line { format!(" {label}") } else { label.clone() };
                let sequence = model.tokenizer.encode_continuation(prompt, &label)?;
                model.check_prompt(&sequence.tokens).with_context(|| format!("row {number}"))?;
                sequences.push(sequence);
            }
        }
        let scores =
            score(&*model.network, &Vec::from_iter(&sequences), 1.0, ScoreOutput::LogProbs)?;
        let odds = scores.chunks(4).map(|scores| {
            let [one, one_capital, zero, zero_capital] =
                std::array::from_fn(|index| sum_log_probs(&scores[index].log_probs).exp());
            let either = |label: usize, plain: f64, capital: f64| {
                if spellings[label][0] == spellings[label][1] { plain } else { plain + capital }
            };
            let one = either(0, one, one_capital);
            one / (one + either(1, zero, zero_capital))
        });
        Ok(odds.collect())
    })
}
