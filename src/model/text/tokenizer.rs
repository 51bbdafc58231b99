//! Encodes text and conversations as tokens, and decodes tokens as text.

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::chat_template::{ChatTemplate, TOKEN_BREAK, special_token_text};
use super::messages::{content, is_assistant};
use super::prompt::{Chat, Prompt};
use super::sentence_piece;
use super::thinking::{GEMMA_CHANNEL, GEMMA_THINK_CLOSE, OPENINGS, THINK_CLOSE, THINK_OPEN};
use super::tool_calls::{
    CALL_CLOSE, CALL_OPEN, GEMMA_CLOSE, GEMMA_OPEN, GEMMA_QUOTE, GRANITE_OPEN, LLAMA_OPEN,
    MISTRAL_OPEN, PHI_CLOSE,
};
use crate::model::files::{CONFIG, GENERATION_CONFIG, ModelFiles, TOKENIZER, TOKENIZER_CONFIG};

/// This many tokens at the end of a prompt are decoded to see whether it opens a thinking trace.
const PROMPT_TAIL_TOKENS: usize = 16;
/// A model writes these as part of a reply, so there they stay special tokens. None ends a turn.
pub const REPLY_TAGS: [&str; 13] = [
    THINK_OPEN,
    THINK_CLOSE,
    CALL_OPEN,
    CALL_CLOSE,
    LLAMA_OPEN,
    MISTRAL_OPEN,
    GRANITE_OPEN,
    PHI_CLOSE,
    GEMMA_CHANNEL,
    GEMMA_THINK_CLOSE,
    GEMMA_OPEN,
    GEMMA_CLOSE,
    GEMMA_QUOTE,
];
const DUMMY_REPLY: &str = "REPLY";
const DUMMY_TRACE: &str = "TRACE";

/// A model's tokenizer, together with its EOS tokens and its chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocab_size: usize,
    /// The text of each special token, in sorted order.
    special_tokens: Vec<String>,
    /// The ids of the special tokens, and of the others that were added to the vocabulary.
    added_tokens: HashSet<u32>,
    /// Whether a space is put before the first word of a text. See `sentence_piece`.
    pub(in crate::model) has_dummy_prefix: bool,
    /// The tokens that end a plain completion. There is at least one, and training appends the
    /// first.
    pub(in crate::model) plain_eos_tokens: Vec<u32>,
    /// These are `plain_eos_tokens` and the token with which the template closes an assistant's
    /// turn.
    pub(in crate::model) chat_eos_tokens: Vec<u32>,
    /// The context from which a text's first token is predicted: BOS, or EOS if there is none.
    pub(in crate::model) prefix_token: u32,
    /// A missing or invalid template is reported only when it is used, as plain prompts do not need
    /// it.
    template: Result<ChatTemplate>,
}

impl Tokenizer {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let tokenizer_config = files.json(TOKENIZER_CONFIG)?;
        let inner = read_tokenizer(files, &tokenizer_config)?;
        let bos_text = special_token_text(&tokenizer_config["bos_token"]);
        let eos_text = special_token_text(&tokenizer_config["eos_token"]);
        let mut eos_tokens: Vec<u32> =
            eos_text.and_then(|eos| inner.token_to_id(eos)).into_iter().collect();
        eos_tokens.extend(eos_token_ids(&files.json(GENERATION_CONFIG)?)?);
        eos_tokens.extend(eos_token_ids(&files.json(CONFIG)?)?);

        let vocab_size =
            inner.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
        eos_tokens.retain(|&token| (token as usize) < vocab_size);
        ensure!(
            !eos_tokens.is_empty(),
            "the model names no end token: set `eos_token_id` in its {CONFIG}"
        );
        let added_tokens = inner.get_added_tokens_decoder();
        let special = added_tokens.values().filter(|token| token.special);
        let mut special_tokens: Vec<String> = special.map(|token| token.content.clone()).collect();
        special_tokens.sort_unstable();
        let prefix_token = bos_text.and_then(|bos| inner.token_to_id(bos)).unwrap_or(eos_tokens[0]);
        let mut tokenizer = Self {
            prefix_token,
            inner,
            vocab_size,
            special_tokens,
            added_tokens: added_tokens.into_keys().collect(),
            has_dummy_prefix: false,
            plain_eos_tokens: eos_tokens.clone(),
            chat_eos_tokens: eos_tokens,
            template: ChatTemplate::load(files, &tokenizer_config),
        };
        tokenizer.has_dummy_prefix = tokenizer.detect_dummy_prefix()?;
        tokenizer.chat_eos_tokens.extend(tokenizer.find_end_of_turn_token());
        Ok(tokenizer)
    }

    /// Returns one more than the largest token id. The model's embedding table may have more rows.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// Leaves out the tokens that a model with `num_embeddings` cannot read. They must be added
    /// ones, as Gemma 3's token for an image is.
    pub fn limit_vocab(&mut self, num_embeddings: usize) -> Result<()> {
        let is_spare =
            |token: u32| self.is_added_token(token) && !self.chat_eos_tokens.contains(&token);
        ensure!(
            (num_embeddings..self.vocab_size).all(|token| is_spare(token as u32)),
            "the tokenizer has {} tokens, but the model has embeddings for only {num_embeddings}",
            self.vocab_size
        );
        self.vocab_size = self.vocab_size.min(num_embeddings);
        Ok(())
    }

    /// Returns the tokens that end a completion of `prompt`.
    pub fn eos_tokens(&self, prompt: &Prompt) -> &[u32] {
        match prompt {
            Prompt::Plain(_) => &self.plain_eos_tokens,
            Prompt::Chat(_) => &self.chat_eos_tokens,
        }
    }

    /// Does as `eos_tokens` for a tokenized prompt, which is a conversation if a turn ends in it.
    pub fn eos_tokens_after(&self, prompt: &[u32]) -> &[u32] {
        let end_of_turn = &self.chat_eos_tokens[self.plain_eos_tokens.len()..];
        let is_chat = end_of_turn.iter().any(|token| prompt.contains(token));
        if is_chat { &self.chat_eos_tokens } else { &self.plain_eos_tokens }
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_ok()
    }

    /// Returns a conversation as a prompt. Without a chat template, each message is a line of plain text.
    pub fn chat_prompt(&self, chat: Chat) -> Prompt {
        if self.has_chat_template() {
            return Prompt::Chat(chat);
        }
        Prompt::Plain(chat.messages.iter().flat_map(|message| [content(message), "\n"]).collect())
    }

    /// Returns the token that this tokenizer puts before a plain text, if there is one.
    pub fn added_bos_token(&self) -> Result<Option<u32>> {
        Ok(self.encode_start("")?.first().copied().filter(|&first| first == self.prefix_token))
    }

    /// Returns the contents of `tokenizer.json`, as they are after loading.
    pub fn to_json(&self) -> Result<Value> {
        Ok(serde_json::to_value(&self.inner)?)
    }

    /// Returns the name of a part of `tokenizer.json` in which `other` would give a text other ids.
    pub fn first_difference(&self, other: &Self) -> Result<Option<&'static str>> {
        if self.inner.get_vocab(true) != other.inner.get_vocab(true) {
            return Ok(Some("vocab"));
        }
        let (own, other) = (self.to_json()?, other.to_json()?);
        let parts = [
            ("merges", "/model/merges"),
            ("normalizer", "/normalizer"),
            ("pre_tokenizer", "/pre_tokenizer"),
        ];
        Ok(parts
            .into_iter()
            .find(|(_, path)| own.pointer(path) != other.pointer(path))
            .map(|(name, _)| name))
    }

    /// Returns the chat template, or the reason why there is no usable one.
    pub fn chat_template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    /// Encodes a prompt for generation. A conversation ends where the assistant's reply begins.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        match prompt {
            Prompt::Plain(text) => self.encode_start(text),
            // The template writes any BOS token itself.
            Prompt::Chat(chat) => self.encode_fragment(&self.render_chat(chat, true)?),
        }
    }

    /// Encodes text that starts a sequence, with a BOS token if this tokenizer adds one.
    pub(super) fn encode_start(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, true)
    }

    /// Encodes text without adding a BOS token.
    pub(super) fn encode_fragment(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, false)
    }

    /// Decodes `tokens`, including any special tokens among them.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(anyhow::Error::from_boxed)
    }

    /// Returns whether a prompt ends by opening a thinking trace, as some chat templates make it do.
    pub fn ends_in_thinking(&self, prompt_tokens: &[u32]) -> Result<bool> {
        let tail = &prompt_tokens[prompt_tokens.len().saturating_sub(PROMPT_TAIL_TOKENS)..];
        let text = self.decode(tail)?;
        Ok(OPENINGS.iter().any(|tag| text.trim_end().ends_with(tag)))
    }

    pub(super) fn is_added_token(&self, token: u32) -> bool {
        self.added_tokens.contains(&token)
    }

    pub(super) fn is_special_token(&self, text: &str) -> bool {
        self.special_tokens.iter().any(|special| special == text)
    }

    /// Applies the chat template, after escaping any special tokens that `chat` spells out.
    pub(super) fn render_chat(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String> {
        let mut chat = chat.clone();
        for message in &mut chat.messages {
            let kept: &[&str] = if is_assistant(message) { &REPLY_TAGS } else { &[] };
            self.escape_value(message, kept);
        }
        for value in chat.tools.iter_mut().chain(chat.template_kwargs.values_mut()) {
            self.escape_value(value, &[]);
        }
        self.chat_template()?.render(chat, add_generation_prompt)
    }

    fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let mut parts = text.split(TOKEN_BREAK);
        let mut ids = self.encode_unbroken(parts.next().unwrap_or_default(), add_special_tokens)?;
        for part in parts {
            ids.extend(self.encode_without_prefix(part)?);
        }
        Ok(ids)
    }

    /// Encodes `text` in one piece, even if it has a `TOKEN_BREAK`.
    pub(super) fn encode_unbroken(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoded = self.inner.encode_fast(text, add_special_tokens);
        let ids = encoded.map_err(anyhow::Error::from_boxed)?.get_ids().to_vec();
        if let Some(&unknown) = ids.iter().find(|&&id| id as usize >= self.vocab_size) {
            bail!(
                "the model has no embedding for the token `{}`; remove it",
                self.decode(&[unknown])?
            );
        }
        Ok(ids)
    }

    /// Escapes every string and every key within `value`.
    fn escape_value(&self, value: &mut Value, kept: &[&str]) {
        match value {
            Value::String(text) => *text = self.escape_text(std::mem::take(text), kept),
            Value::Array(items) => items.iter_mut().for_each(|item| self.escape_value(item, kept)),
            Value::Object(map) => {
                map.values_mut().for_each(|item| self.escape_value(item, kept));
                let entries = std::mem::take(map).into_iter();
                map.extend(entries.map(|(key, item)| (self.escape_text(key, kept), item)));
            }
            _ => {}
        }
    }

    /// Escapes a part of a reply, as `render_chat` would.
    pub(super) fn escape_reply(&self, text: &str) -> String {
        self.escape_text(text.to_owned(), &REPLY_TAGS)
    }

    /// Inserts `TOKEN_BREAK` after the first character of each special token that is not in `kept`.
    fn escape_text(&self, mut text: String, kept: &[&str]) -> String {
        for special in &self.special_tokens {
            if text.contains(special)
                && !kept.contains(&special.as_str())
                && let Some((second_char, _)) = special.char_indices().nth(1)
            {
                let (first, rest) = special.split_at(second_char);
                text = text.replace(special, &format!("{first}{TOKEN_BREAK}{rest}"));
            }
        }
        text
    }

    /// Renders a dummy conversation, and returns the first special token after the assistant's
    /// reply. A token that also ends the thinking before it cannot be the end of the turn.
    fn find_end_of_turn_token(&self) -> Option<u32> {
        let mut chat = dummy_chat();
        chat.messages[1]["reasoning_content"] = DUMMY_TRACE.into();
        let text = self.render_chat(&chat, false).ok()?;
        let (before_reply, after_reply) = text.rsplit_once(DUMMY_REPLY)?;
        let after_trace = before_reply.rsplit_once(DUMMY_TRACE).map_or("", |(_, after)| after);
        let added_tokens = self.inner.get_added_tokens_decoder();
        self.encode_fragment(after_reply).ok()?.into_iter().find(|id| {
            added_tokens
                .get(id)
                .is_some_and(|token| token.special && !after_trace.contains(&token.content))
        })
    }
}

/// Returns one exchange, with which to learn what a template does.
pub(super) fn dummy_chat() -> Chat {
    Chat::new(vec![
        json!({"role": "user", "content": "?"}),
        json!({"role": "assistant", "content": DUMMY_REPLY}),
    ])
}

/// Reads `tokenizer.json`, without any padding or truncation that it was saved with.
fn read_tokenizer(files: &ModelFiles, tokenizer_config: &Value) -> Result<tokenizers::Tokenizer> {
    let path = files.require(TOKENIZER)?;
    let tokenizer = if sentence_piece::uses_llama_class(tokenizer_config, &files.json(CONFIG)?) {
        let mut json = files.json(TOKENIZER)?;
        sentence_piece::apply_llama_class(&mut json, tokenizer_config);
        json.to_string().parse()
    } else {
        tokenizers::Tokenizer::from_file(path)
    };
    let mut tokenizer =
        tokenizer.map_err(|error| anyhow!("{} is not a tokenizer: {error}", path.display()))?;
    tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
    Ok(tokenizer)
}

/// Returns a config's `eos_token_id`, which is either one id or a list.
fn eos_token_ids(config: &Value) -> Result<Vec<u32>> {
    let setting = &config["eos_token_id"];
    let ids = Option::<u32>::deserialize(setting)
        .map(Vec::from_iter)
        .or_else(|_| Vec::deserialize(setting));
    ids.context("`eos_token_id` is neither an id nor a list of ids")
}
