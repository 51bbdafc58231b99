//! Handles tokenizers in the style of SentencePiece, which put a space before a text's first word.
//!
//! That dummy prefix belongs at the start of a sequence, and not where a completion follows its
//! prompt. Decoding removes a first space for the same reason, which a completion must keep.

use anyhow::Result;
use serde_json::{Value, json};

use super::chat_template::TOKEN_BREAK;
use super::tokenizer::Tokenizer;

const SPACE_MARK: &str = "▁";
/// Any word that is a token of its own would do.
const ANCHOR_WORD: &str = "a";

impl Tokenizer {
    /// Encodes `text` as the continuation of the tokens `context`, with which it shares no token.
    pub fn encode_after(&self, context: &[u32], text: &str) -> Result<Vec<u32>> {
        match context {
            _ if !self.has_dummy_prefix => self.encode_fragment(text),
            [] => self.encode_fragment(text),
            [only] if *only == self.prefix_token => self.encode_fragment(text),
            // Tokenizers differ in whether the text after an added token gets the prefix.
            [.., last] if self.is_added_token(*last) => {
                let joined = self.encode_fragment(&(self.decode(&[*last])? + text))?;
                Ok(joined.strip_prefix(&[*last]).unwrap_or(&joined).to_vec())
            }
            _ => self.encode_fragment(&format!("{TOKEN_BREAK}{text}")),
        }
    }

    /// Decodes `tokens` as the continuation of the tokens `context`.
    pub fn decode_after(&self, context: &[u32], tokens: &[u32]) -> Result<String> {
        if self.has_dummy_prefix && context.last().is_some_and(|&last| !self.is_added_token(last)) {
            self.decode_fragment(tokens)
        } else {
            self.decode(tokens)
        }
    }

    /// Decodes tokens from the middle of a text, so that a space at their start is kept.
    pub fn decode_fragment(&self, tokens: &[u32]) -> Result<String> {
        if !self.has_dummy_prefix {
            return self.decode(tokens);
        }
        let anchor = self.encode_fragment(ANCHOR_WORD)?;
        let text = self.decode(&[&anchor, tokens].concat())?;
        Ok(text.strip_prefix(&self.decode(&anchor)?).unwrap_or(&text).to_owned())
    }

    /// Encodes text from the middle of a sequence, without the dummy prefix. The prefix goes to a
    /// character that merges with no other, whose tokens are then removed.
    pub(super) fn encode_without_prefix(&self, text: &str) -> Result<Vec<u32>> {
        if !self.has_dummy_prefix {
            return self.encode_unbroken(text, false);
        }
        let anchor = self.encode_unbroken(&TOKEN_BREAK.to_string(), false)?;
        let tokens = self.encode_unbroken(&format!("{TOKEN_BREAK}{text}"), false)?;
        Ok(tokens.strip_prefix(&anchor[..]).unwrap_or(&tokens).to_vec())
    }

    /// Returns whether two texts that are encoded apart get a space between them.
    pub(super) fn detect_dummy_prefix(&self) -> Result<bool> {
        let word = self.encode_unbroken(ANCHOR_WORD, false)?;
        Ok(self.decode(&word.repeat(2))?.ends_with(&format!(" {ANCHOR_WORD}")))
    }
}

/// Returns whether transformers builds this tokenizer with its `LlamaTokenizer` class. For
/// Mistral and Phi-3, it reads `tokenizer.json` as it is, whichever class they name.
pub fn uses_llama_class(tokenizer_config: &Value, model_config: &Value) -> bool {
    let class = tokenizer_config["tokenizer_class"].as_str().unwrap_or_default();
    class.trim_end_matches("Fast") == "LlamaTokenizer" && model_config["model_type"] == "llama"
}

/// Rewrites the contents of `tokenizer.json` as `LlamaTokenizer` does. It takes the handling of
/// spaces from `legacy` and `add_prefix_space`, whatever the file says.
pub fn apply_llama_class(tokenizer: &mut Value, tokenizer_config: &Value) {
    if tokenizer["model"]["vocab"][SPACE_MARK].is_null() {
        return;
    }
    let adds_prefix = tokenizer_config["add_prefix_space"] != false;
    let prepend_scheme = match adds_prefix {
        false => "never",
        true if tokenizer_config["legacy"] == true => "always",
        true => "first",
    };
    tokenizer["normalizer"] = Value::Null;
    tokenizer["pre_tokenizer"] = json!({
        "type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": prepend_scheme, "split": false,
    });
    tokenizer["decoder"] = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": usize::from(adds_prefix), "stop": 0},
    ]});
}
