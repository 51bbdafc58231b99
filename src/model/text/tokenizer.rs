//! Text and conversations to tokens, in the same way for training as for generation.

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use super::chat_template::ChatTemplate;
use crate::model::config::end_tokens;
use crate::model::files::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, ModelFiles, TOKENIZER, TOKENIZER_CONFIG,
};
use crate::model::pack::Sequence;

/// What a model is asked.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
pub enum Prompt {
    /// Reaches the model as it is.
    Plain(String),
    /// Messages, which go through the chat template.
    Chat(Vec<Value>),
}

/// What a model is trained on.
#[derive(Clone, Debug, PartialEq)]
pub enum TrainingExample {
    /// Only the completion counts, and the end token after it.
    Pair { prompt: String, completion: String },
    /// The assistant's turns count, from message `first_counted` on.
    Chat { messages: Vec<Value>, first_counted: usize },
}

/// Put inside a special token that a message spells out. Text is encoded apart on either side of it,
/// so the message cannot end its own turn. Unicode sets this character aside for such use.
const BREAK: char = '\u{fdd0}';

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    size: usize,
    specials: Vec<String>,
    /// The tokens that end a completion. Training appends the first.
    ends: Vec<u32>,
    /// `ends`, and the token with which the template closes the assistant's turn.
    chat_ends: Vec<u32>,
    /// An error is kept until it matters: plain prompts need no template.
    template: Result<ChatTemplate>,
}

impl Tokenizer {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let path = files.require(TOKENIZER)?;
        let mut inner = tokenizers::Tokenizer::from_file(path)
            .map_err(|error| anyhow!("{} is not a tokenizer: {error}", path.display()))?;
        inner.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;

        let settings = files.json(TOKENIZER_CONFIG)?;
        let special = |name: &str| settings[name].as_str().or(settings[name]["content"].as_str());
        let mut ends: Vec<u32> =
            special("eos_token").and_then(|eos| inner.token_to_id(eos)).into_iter().collect();
        ends.extend(end_tokens(&files.json(GENERATION_CONFIG)?)?);
        ends.extend(end_tokens(&files.json(CONFIG)?)?);
        let template = template_source(files, &settings).and_then(|source| {
            ChatTemplate::new(source, special("bos_token"), special("eos_token"))
        });

        let size = inner.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
        ends.retain(|&end| (end as usize) < size);
        ensure!(
            !ends.is_empty(),
            "the model names no end token: set `eos_token_id` in its {CONFIG}"
        );
        let added = inner.get_added_tokens_decoder().into_values();
        let mut specials =
            Vec::from_iter(added.filter(|token| token.special).map(|token| token.content));
        specials.sort_unstable();
        let mut tokenizer = Self { inner, size, specials, chat_ends: ends.clone(), ends, template };
        tokenizer.chat_ends.extend(tokenizer.end_of_turn());
        Ok(tokenizer)
    }

    /// One more than the largest id.
    pub fn vocab_size(&self) -> usize {
        self.size
    }

    pub fn eos_tokens(&self, prompt: &Prompt) -> &[u32] {
        match prompt {
            Prompt::Plain(_) => &self.ends,
            Prompt::Chat(_) => &self.chat_ends,
        }
    }

    /// A prompt and its completion with one target, whose state is that of their last token.
    pub fn encode_for_reward(
        &self,
        prompt: &Prompt,
        completion: &str,
        max_length: usize,
    ) -> Result<Sequence> {
        let mut tokens = self.encode_prompt(prompt)?;
        tokens.extend(self.encode(completion, false)?);
        ensure!(!tokens.is_empty(), "the prompt and the completion are both empty");
        let mut sequence = Sequence::default();
        // An answer comes last, so it is the start that is dropped.
        sequence.push(&tokens[tokens.len().saturating_sub(max_length)..], false);
        sequence.push(&self.ends[..1], true);
        Ok(sequence)
    }

    /// A prompt with `text` as its targets, and no end token.
    pub fn encode_continuation(&self, prompt: &Prompt, text: &str) -> Result<Sequence> {
        let mut sequence = Sequence::default();
        sequence.push(&self.encode_prompt(prompt)?, false);
        sequence.push(&self.encode(text, false)?, true);
        Ok(sequence)
    }

    /// Text that follows other text, and so gets no token that marks a start.
    pub fn encode_fragment(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, false)
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_ok()
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(anyhow::Error::from_boxed)
    }

    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        match prompt {
            Prompt::Plain(text) => self.encode(text, true),
            Prompt::Chat(messages) => self.encode(&self.render(messages, true)?, false),
        }
    }

    /// What counts is encoded apart from what precedes it, since that is how generation meets it.
    pub fn encode_example(&self, example: &TrainingExample) -> Result<Sequence> {
        let mut sequence = Sequence::default();
        match example {
            TrainingExample::Pair { prompt, completion } => {
                sequence.push(&self.encode(prompt, true)?, false);
                sequence.push(&self.encode(completion, false)?, true);
                sequence.push(&self.ends[..1], true);
            }
            TrainingExample::Chat { messages, first_counted } => {
                let mut said = String::new();
                for turn in (*first_counted..messages.len())
                    .filter(|&turn| messages[turn]["role"] == "assistant")
                {
                    let (before, after) = (
                        self.render(&messages[..turn], true)?,
                        self.render(&messages[..=turn], false)?,
                    );
                    sequence.push(&self.encode(continuation(&said, &before)?, false)?, false);
                    let reply = self.encode(continuation(&before, &after)?, false)?;
                    // Generation stops at the end token, so what the template adds after it is not learned.
                    let end = reply.iter().rposition(|token| self.chat_ends.contains(token));
                    let (counted, rest) = reply.split_at(end.map_or(reply.len(), |end| end + 1));
                    let is_last =
                        messages[turn + 1..].iter().all(|later| later["role"] != "assistant");
                    match counted
                        .split_last()
                        .filter(|(last, _)| end.is_some() && !self.ends.contains(last))
                    {
                        None => [(counted, true), (rest, false)]
                            .into_iter()
                            .for_each(|(part, counts)| sequence.push(part, counts)),
                        // A base model such as Qwen2.5's never learned the token that closes a turn, and an
                        // adapter cannot single it out. It is taught its own end token, at which generation stops too.
                        Some((_, words)) => {
                            sequence.push(words, true);
                            sequence.push(
                                if is_last { &self.ends[..1] } else { &reply[words.len()..] },
                                is_last,
                            );
                        }
                    }
                    said = after;
                }
            }
        }
        Ok(sequence)
    }

    fn encode(&self, text: &str, at_start: bool) -> Result<Vec<u32>> {
        let mut ids = vec![];
        for (index, part) in text.split(BREAK).enumerate() {
            let encoded = self.inner.encode_fast(part, at_start && index == 0);
            ids.extend(encoded.map_err(anyhow::Error::from_boxed)?.get_ids());
        }
        Ok(ids)
    }

    fn render(&self, messages: &[Value], open_reply: bool) -> Result<String> {
        let mut messages = messages.to_vec();
        messages.iter_mut().for_each(|message| self.break_specials(message));
        self.template.as_ref().map_err(|error| anyhow!("{error:#}"))?.render(&messages, open_reply)
    }

    fn break_specials(&self, value: &mut Value) {
        match value {
            Value::String(text) => {
                for special in &self.specials {
                    if text.contains(special)
                        && let Some((second, _)) = special.char_indices().nth(1)
                    {
                        *text = text.replace(
                            special,
                            &format!("{}{BREAK}{}", &special[..second], &special[second..]),
                        );
                    }
                }
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.break_specials(item)),
            Value::Object(map) => map.values_mut().for_each(|item| self.break_specials(item)),
            _ => {}
        }
    }

    fn end_of_turn(&self) -> Option<u32> {
        let messages = [
            json!({"role": "user", "content": "?"}),
            json!({"role": "assistant", "content": "REPLY"}),
        ];
        let text = self.render(&messages, false).ok()?;
        let closing = self.encode(text.rsplit_once("REPLY")?.1, false).ok()?;
        let added = self.inner.get_added_tokens_decoder();
        closing.into_iter().find(|token| added.get(token).is_some_and(|token| token.special))
    }
}

fn continuation<'a>(earlier: &str, later: &'a str) -> Result<&'a str> {
    later.strip_prefix(earlier).context(
        "the model's chat template rewrites earlier turns, so the assistant's tokens cannot be told apart; \
         give `prompt` and `completion` as text instead",
    )
}

fn template_source(files: &ModelFiles, settings: &Value) -> Result<String> {
    if let Some(path) = files.get(CHAT_TEMPLATE) {
        return Ok(std::io::read_to_string(crate::text::open(path)?)?);
    }
    let written = &settings["chat_template"];
    let named = written.as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
    let source = named.map_or(written, |named| &named["template"]).as_str();
    source.map(str::to_owned).context(
        "the model has no chat template, so it cannot read messages; \
             use an instruct model, or give `prompt` as text",
    )
}
