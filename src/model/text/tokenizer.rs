//! Encodes text and conversations as tokens, and decodes tokens as text.

use anyhow::{Context, Result, anyhow, ensure};
use candle_transformers::models::llama::LlamaEosToks;
use serde::Deserialize;
use serde_json::{Value, json};

use super::chat_template::ChatTemplate;
use super::prompt::Prompt;
use super::thinking::THINK_OPEN;
use crate::model::files::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, ModelFiles, TOKENIZER, TOKENIZER_CONFIG,
};

/// A character that is inserted into any special token that a message spells out. The text on each
/// side of it is encoded separately, so a message cannot forge a special token and end its own
/// turn. It is a noncharacter, which Unicode reserves for such internal use.
const TOKEN_BREAK: char = '\u{fdd0}';

/// This many tokens at the end of a prompt are decoded to see whether it opens a thinking trace.
const PROMPT_TAIL_TOKENS: usize = 16;

/// A model's tokenizer, together with its EOS tokens and its chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocab_size: usize,
    /// The text of each special token, in sorted order.
    special_tokens: Vec<String>,
    /// The tokens that end a plain completion. There is at least one, and training appends the
    /// first.
    pub(super) plain_eos_tokens: Vec<u32>,
    /// These are `plain_eos_tokens` and the token with which the template closes an assistant's
    /// turn.
    pub(super) chat_eos_tokens: Vec<u32>,
    /// The context from which a text's first token is predicted: BOS, or EOS if there is none.
    pub(super) prefix_token: u32,
    /// A missing or invalid template is reported only when it is used, as plain prompts do not need
    /// it.
    template: Result<ChatTemplate>,
}

impl Tokenizer {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let path = files.require(TOKENIZER)?;
        let mut inner = tokenizers::Tokenizer::from_file(path)
            .map_err(|error| anyhow!("{} is not a tokenizer: {error}", path.display()))?;
        inner.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;

        let tokenizer_config = files.json(TOKENIZER_CONFIG)?;
        let bos_text = special_token_text(&tokenizer_config, "bos_token");
        let eos_text = special_token_text(&tokenizer_config, "eos_token");
        let mut eos_tokens: Vec<u32> =
            eos_text.and_then(|eos| inner.token_to_id(eos)).into_iter().collect();
        eos_tokens.extend(eos_token_ids(&files.json(GENERATION_CONFIG)?)?);
        eos_tokens.extend(eos_token_ids(&files.json(CONFIG)?)?);
        let template = read_template_source(files, &tokenizer_config)
            .and_then(|source| ChatTemplate::new(source, bos_text, eos_text));

        let vocab_size =
            inner.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
        eos_tokens.retain(|&token| (token as usize) < vocab_size);
        ensure!(
            !eos_tokens.is_empty(),
            "the model names no end token: set `eos_token_id` in its {CONFIG}"
        );
        let added_tokens = inner.get_added_tokens_decoder().into_values();
        let mut special_tokens: Vec<String> =
            added_tokens.filter(|token| token.special).map(|token| token.content).collect();
        special_tokens.sort_unstable();
        let prefix_token = bos_text.and_then(|bos| inner.token_to_id(bos)).unwrap_or(eos_tokens[0]);
        let mut tokenizer = Self {
            prefix_token,
            inner,
            vocab_size,
            special_tokens,
            plain_eos_tokens: eos_tokens.clone(),
            chat_eos_tokens: eos_tokens,
            template,
        };
        tokenizer.chat_eos_tokens.extend(tokenizer.find_end_of_turn_token());
        Ok(tokenizer)
    }

    /// Returns one more than the largest token id. The model's embedding table may have more rows.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// Returns the tokens that end a completion of `prompt`.
    pub fn eos_tokens(&self, prompt: &Prompt) -> &[u32] {
        match prompt {
            Prompt::Plain(_) => &self.plain_eos_tokens,
            Prompt::Chat(_) => &self.chat_eos_tokens,
        }
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_ok()
    }

    /// Encodes a prompt for generation. A conversation ends where the assistant's reply begins.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        match prompt {
            Prompt::Plain(text) => self.encode_start(text),
            // The template writes any BOS token itself.
            Prompt::Chat(messages) => self.encode_fragment(&self.render_chat(messages, true)?),
        }
    }

    /// Encodes text that starts a sequence, with a BOS token if this tokenizer adds one.
    pub(super) fn encode_start(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, true)
    }

    /// Encodes text that follows other text, and so gets no BOS token.
    pub fn encode_fragment(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, false)
    }

    /// Decodes `tokens`, including any special tokens among them.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(anyhow::Error::from_boxed)
    }

    /// Returns whether a prompt ends with `<think>`, which some chat templates add to it.
    pub fn ends_in_thinking(&self, prompt_tokens: &[u32]) -> Result<bool> {
        let tail = &prompt_tokens[prompt_tokens.len().saturating_sub(PROMPT_TAIL_TOKENS)..];
        Ok(self.decode(tail)?.trim_end().ends_with(THINK_OPEN))
    }

    /// Applies the chat template to `messages`, after escaping any special tokens that they spell
    /// out.
    pub(super) fn render_chat(
        &self,
        messages: &[Value],
        add_generation_prompt: bool,
    ) -> Result<String> {
        let mut messages = messages.to_vec();
        for message in &mut messages {
            self.escape_special_tokens(message);
        }
        let template = self.template.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        template.render(&messages, add_generation_prompt)
    }

    fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let mut ids = vec![];
        for (index, part) in text.split(TOKEN_BREAK).enumerate() {
            let encoded = self.inner.encode_fast(part, add_special_tokens && index == 0);
            ids.extend(encoded.map_err(anyhow::Error::from_boxed)?.get_ids());
        }
        Ok(ids)
    }

    /// Inserts `TOKEN_BREAK` after the first character of each special token in any string within
    /// `value`.
    fn escape_special_tokens(&self, value: &mut Value) {
        match value {
            Value::String(text) => {
                for special in &self.special_tokens {
                    if text.contains(special)
                        && let Some((second_char, _)) = special.char_indices().nth(1)
                    {
                        let (first, rest) = special.split_at(second_char);
                        *text = text.replace(special, &format!("{first}{TOKEN_BREAK}{rest}"));
                    }
                }
            }
            Value::Array(items) => {
                items.iter_mut().for_each(|item| self.escape_special_tokens(item))
            }
            Value::Object(map) => {
                map.values_mut().for_each(|item| self.escape_special_tokens(item))
            }
            _ => {}
        }
    }

    /// Renders a dummy conversation, and returns the first special token after the assistant's
    /// reply.
    fn find_end_of_turn_token(&self) -> Option<u32> {
        let messages = [
            json!({"role": "user", "content": "?"}),
            json!({"role": "assistant", "content": "REPLY"}),
        ];
        let text = self.render_chat(&messages, false).ok()?;
        let (_, after_reply) = text.rsplit_once("REPLY")?;
        let closing_tokens = self.encode_fragment(after_reply).ok()?;
        let added_tokens = self.inner.get_added_tokens_decoder();
        closing_tokens
            .into_iter()
            .find(|id| added_tokens.get(id).is_some_and(|token| token.special))
    }
}

/// Returns a setting such as `eos_token`, which is either a string or a map with `content`.
fn special_token_text<'a>(tokenizer_config: &'a Value, name: &str) -> Option<&'a str> {
    tokenizer_config[name].as_str().or(tokenizer_config[name]["content"].as_str())
}

/// Returns a config's `eos_token_id`, which is either one id or a list.
fn eos_token_ids(config: &Value) -> Result<Vec<u32>> {
    let ids = Option::<LlamaEosToks>::deserialize(&config["eos_token_id"]);
    Ok(match ids.context("`eos_token_id` is neither an id nor a list of ids")? {
        None => vec![],
        Some(LlamaEosToks::Single(id)) => vec![id],
        Some(LlamaEosToks::Multiple(ids)) => ids,
    })
}

/// Reads `chat_template.jinja`, or else the tokenizer config's `chat_template`.
/// That is either one template, or a list of named templates of which `default` is used.
fn read_template_source(files: &ModelFiles, tokenizer_config: &Value) -> Result<String> {
    if let Some(path) = files.get(CHAT_TEMPLATE) {
        return Ok(std::io::read_to_string(crate::text::open(path)?)?);
    }
    let setting = &tokenizer_config["chat_template"];
    let default_entry =
        setting.as_array().and_then(|list| list.iter().find(|entry| entry["name"] == "default"));
    let source = default_entry.map_or(setting, |entry| &entry["template"]).as_str();
    source.map(str::to_owned).context(
        "the model has no chat template, so it cannot read messages; \
         use an instruct model, or give `prompt` as text",
    )
}
