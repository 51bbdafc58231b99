//! Reads and checks the body of a request for a completion.

use std::fmt::Debug;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::ApiError;
use crate::inference::reply_stream::ReplyFormat;
use crate::model::Model;
use crate::model::generate::SamplingParams;
use crate::model::text::messages::read_messages;
use crate::model::text::prompt::{Chat, Prompt};
use crate::model::text::rows::chat_from_row;
use crate::random::Seed;
use crate::table::{Row, cell};
use crate::text::shorten;

/// The most completions that one request may ask for, over all its prompts.
const MAX_CHOICES: usize = 128;
/// The default limit on a chat reply, so that a model that loops does not hold up the others for long.
const DEFAULT_CHAT_TOKENS: usize = 4096;
const MAX_TOP_TOKENS: usize = 20;
const MAX_STOP_STRINGS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
/// The fields that would change a reply and are not implemented, each with its value that does nothing.
const UNSUPPORTED: [(&str, &str); 11] = [
    ("frequency_penalty", "0"),
    ("presence_penalty", "0"),
    ("repetition_penalty", "1"),
    ("min_p", "0"),
    ("logit_bias", "{}"),
    ("response_format", r#"{"type": "text"}"#),
    ("functions", "[]"),
    ("modalities", r#"["text"]"#),
    ("best_of", "1"),
    ("echo", "false"),
    ("suffix", r#""""#),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Chat,
    Completions,
}

/// One prompt of a request.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
    #[serde(skip)]
    Chat(Chat),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a text or a list")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

pub struct ApiRequest {
    pub route: Route,
    pub model: Option<String>,
    pub inputs: Vec<Input>,
    /// The number of completions for each input.
    pub num_samples: usize,
    pub sampling: SamplingParams,
    pub seed: Seed,
    pub max_new_tokens: usize,
    pub stop: Vec<String>,
    /// If log-probabilities are wanted, this is how many of the likeliest tokens go with each.
    pub num_top_tokens: Option<usize>,
    pub max_tool_calls: usize,
    pub stream: bool,
    pub streams_usage: bool,
}

/// A prompt as one model reads it.
pub struct EncodedInput {
    pub tokens: Vec<u32>,
    pub eos_tokens: Vec<u32>,
    pub format: ReplyFormat,
    pub max_new_tokens: usize,
}

impl<T> OneOrMany<T> {
    fn into_vec(self) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::Many(many) => many,
        }
    }
}

impl ApiRequest {
    pub fn new(route: Route, mut fields: Row) -> Result<Self, ApiError> {
        refuse_unsupported(&fields)?;
        let top_count = |name| field_within(&fields, name, 0..=MAX_TOP_TOKENS);
        let num_top_tokens = match route {
            Route::Chat => (field(&fields, "logprobs")? == Some(true))
                .then_some(top_count("top_logprobs")?.unwrap_or(0)),
            Route::Completions if fields.get("logprobs") == Some(&false.into()) => None,
            Route::Completions => top_count("logprobs")?,
        };
        let inputs = match route {
            Route::Chat => vec![Input::Chat(read_chat(&mut fields)?)],
            Route::Completions => field(&fields, "prompt")?.map_or(vec![], OneOrMany::into_vec),
        };
        let num_samples = field_within(&fields, "n", 1..=MAX_CHOICES)?.unwrap_or(1);
        if !(1..=MAX_CHOICES).contains(&(inputs.len() * num_samples)) {
            return Err(ApiError::invalid(
                "prompt",
                format!("`prompt` is needed, and with `n` may ask for {MAX_CHOICES} completions"),
            ));
        }
        let limit = |name| field_within(&fields, name, 1..=i32::MAX as usize);
        let default_limit = if route == Route::Chat { DEFAULT_CHAT_TOKENS } else { 16 };
        let top_k: Option<i32> = field_within(&fields, "top_k", -1..=i32::MAX)?;
        let seed = field::<i64>(&fields, "seed")?.map(i64::cast_unsigned);
        Ok(Self {
            route,
            model: field(&fields, "model")?,
            inputs,
            num_samples,
            sampling: SamplingParams {
                temperature: field_within(&fields, "temperature", 0.0..=100.0)?.unwrap_or(1.0),
                top_k: top_k.unwrap_or(0).max(0) as usize,
                top_p: field_within(&fields, "top_p", 0.0..=1.0)?.unwrap_or(1.0f64).max(1e-9),
            },
            seed: Seed::new(seed.unwrap_or_else(random_number)),
            max_new_tokens: limit("max_completion_tokens")?
                .or(limit("max_tokens")?)
                .unwrap_or(default_limit),
            stop: read_stop(&fields)?,
            num_top_tokens,
            max_tool_calls: if field(&fields, "parallel_tool_calls")? == Some(false) {
                1
            } else {
                usize::MAX
            },
            stream: field(&fields, "stream")?.unwrap_or(false),
            streams_usage: fields
                .get("stream_options")
                .is_some_and(|options| options["include_usage"] == true),
        })
    }

    /// Returns the name of the field that holds the prompts.
    pub fn input_field(&self) -> &'static str {
        if self.route == Route::Chat { "messages" } else { "prompt" }
    }

    pub fn encode(&self, input: &Input, model: &Model) -> Result<EncodedInput, ApiError> {
        let invalid = |error: anyhow::Error| ApiError::invalid(self.input_field(), error);
        let tokenizer = &model.tokenizer;
        let prompt = match input {
            Input::Text(text) => Prompt::Plain(text.clone()),
            Input::Tokens(_) => Prompt::Plain(String::new()),
            Input::Chat(chat) => tokenizer.chat_prompt(chat.clone()),
        };
        let tokens = match input {
            Input::Tokens(tokens) => tokens.clone(),
            _ => tokenizer.encode_prompt(&prompt).map_err(invalid)?,
        };
        if let Some(unknown) =
            tokens.iter().find(|&&token| token as usize >= tokenizer.vocab_size())
        {
            return Err(ApiError::invalid("prompt", format!("the model has no token {unknown}")));
        }
        let code = if tokens.is_empty() { "invalid_value" } else { "context_length_exceeded" };
        model.check_prompt(&tokens).map_err(|error| invalid(error).with_code(code))?;
        let max_tokens = model.max_sequence_tokens();
        if tokens.len() >= max_tokens {
            let error = anyhow::anyhow!(
                "the prompt has {} tokens, and the memory holds {max_tokens}; shorten it",
                tokens.len()
            );
            return Err(invalid(error).with_code(code));
        }
        let max_new_tokens = self.max_new_tokens.min(max_tokens - tokens.len());
        let format = match input {
            Input::Chat(chat) => {
                let has_tools = !chat.tools.is_empty();
                if has_tools
                    && !tokenizer.chat_template().is_ok_and(|template| template.mentions("tools"))
                {
                    return Err(ApiError::invalid(
                        "tools",
                        "this model's chat template does not read tools",
                    ));
                }
                ReplyFormat::Chat {
                    starts_in_thinking: tokenizer.ends_in_thinking(&tokens).map_err(invalid)?,
                    tools: chat.tools.clone(),
                }
            }
            _ => ReplyFormat::Plain,
        };
        Ok(EncodedInput {
            tokens,
            eos_tokens: tokenizer.eos_tokens(&prompt).to_vec(),
            format,
            max_new_tokens,
        })
    }
}

pub fn random_number() -> u64 {
    RandomState::new().hash_one(())
}

/// Reads a field that may be absent or null.
fn field<T: DeserializeOwned>(fields: &Row, name: &str) -> Result<Option<T>, ApiError> {
    let parsed = cell::optional(fields, name).map(T::deserialize).transpose();
    parsed.map_err(|error| {
        ApiError::invalid(name, format!("`{name}`: {}", shorten(&error.to_string(), 200)))
    })
}

fn field_within<T: DeserializeOwned + PartialOrd + Debug>(
    fields: &Row,
    name: &str,
    range: RangeInclusive<T>,
) -> Result<Option<T>, ApiError> {
    match field(fields, name)? {
        Some(value) if !range.contains(&value) => Err(ApiError::invalid(
            name,
            format!("`{name}` must be from {:?} to {:?}", range.start(), range.end()),
        )),
        value => Ok(value),
    }
}

fn refuse_unsupported(fields: &Row) -> Result<(), ApiError> {
    for (name, neutral) in UNSUPPORTED {
        let neutral: Value = neutral.parse().unwrap_or_default();
        if let Some(value) = cell::optional(fields, name)
            && *value != neutral
            && value.as_f64().is_none_or(|number| Some(number) != neutral.as_f64())
        {
            let message = format!("`{name}` is not supported; leave it out");
            return Err(ApiError::invalid(name, message).with_code("unsupported_parameter"));
        }
    }
    Ok(())
}

fn read_chat(fields: &mut Row) -> Result<Chat, ApiError> {
    match cell::optional(fields, "tool_choice").map(|choice| choice.as_str()) {
        None | Some(Some("auto")) => {}
        Some(Some("none")) => drop(fields.remove("tools")),
        Some(_) => {
            let error = ApiError::invalid("tool_choice", "`tool_choice` must be `auto` or `none`");
            return Err(error.with_code("unsupported_parameter"));
        }
    }
    if fields.get("messages").and_then(Value::as_array).is_none_or(Vec::is_empty) {
        return Err(ApiError::invalid(
            "messages",
            "`messages` must be a list of at least one message",
        ));
    }
    let mut messages =
        read_messages(fields, "messages").map_err(|error| ApiError::invalid("messages", error))?;
    // This is OpenAI's newer name for the role, which few templates know.
    for message in messages.iter_mut().filter(|message| message["role"] == "developer") {
        message["role"] = "system".into();
    }
    chat_from_row(fields, messages).map_err(|error| ApiError::invalid("tools", error))
}

fn read_stop(fields: &Row) -> Result<Vec<String>, ApiError> {
    let mut stop: Vec<String> = field(fields, "stop")?.map_or(vec![], OneOrMany::into_vec);
    stop.retain(|text| !text.is_empty());
    if stop.len() > MAX_STOP_STRINGS || stop.iter().any(|text| text.len() > MAX_STOP_BYTES) {
        return Err(ApiError::invalid(
            "stop",
            format!("`stop` may have {MAX_STOP_STRINGS} texts of {MAX_STOP_BYTES} bytes"),
        ));
    }
    Ok(stop)
}
