//! Describes a tokenizer and its chat template in llama.cpp's metadata.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use candle_core::quantized::gguf_file::Value as GgufValue;
use indexmap::IndexSet;
use serde_json::Value;

use super::Metadata;
use crate::model::text::tokenizer::{REPLY_TAGS, Tokenizer};

/// The pattern by which Llama 3 splits a text into words. Qwen's takes one digit at a time.
const LLAMA3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// The score of a token that no merge makes.
const LOWEST_SCORE: f32 = -1e9;

/// llama.cpp's kinds of token.
#[derive(Clone, Copy)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    /// The token is left out of the decoded text.
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

/// The list of tokens is padded to `num_embeddings`.
pub fn metadata(tokenizer: &Tokenizer, num_embeddings: usize) -> Result<Metadata> {
    let json = tokenizer.to_json()?;
    let model = &json["model"];
    ensure!(
        model["type"] == "BPE",
        "its tokenizer is of type {}, and only BPE is written",
        model["type"]
    );
    let merges: Vec<(String, String)> = serde_json::from_value(model["merges"].clone())?;
    let tokens = list_tokens(&json, num_embeddings);
    let text = |text: &str| GgufValue::String(text.to_owned());
    let mut settings = vec![
        ("tokens", GgufValue::Array(tokens.iter().map(|(token, _)| text(token)).collect())),
        (
            "token_type",
            GgufValue::Array(tokens.iter().map(|&(_, kind)| GgufValue::I32(kind as i32)).collect()),
        ),
    ];
    if model["byte_fallback"] == true {
        // llama.cpp's SentencePiece merges the pair with the highest score first.
        let scores: HashMap<String, f32> = merges
            .iter()
            .enumerate()
            .rev()
            .map(|(rank, (a, b))| (format!("{a}{b}"), -(rank as f32)))
            .collect();
        let score =
            |token: &String| GgufValue::F32(scores.get(token).copied().unwrap_or(LOWEST_SCORE));
        settings.extend([
            ("model", text("llama")),
            ("pre", text("default")),
            ("scores", GgufValue::Array(tokens.iter().map(|(token, _)| score(token)).collect())),
            ("add_space_prefix", GgufValue::Bool(tokenizer.has_dummy_prefix)),
        ]);
        let unknown = model["unk_token"].as_str().and_then(|token| model["vocab"][token].as_u64());
        settings.extend(unknown.map(|id| ("unknown_token_id", GgufValue::U32(id as u32))));
    } else {
        let name = pre_tokenizer_name(&json["pre_tokenizer"], model["ignore_merges"] == true)
            .context("its tokenizer splits text in a way that has no known name in llama.cpp")?;
        let merges = merges.iter().map(|(a, b)| text(&format!("{a} {b}")));
        settings.extend([
            ("model", text("gpt2")),
            ("pre", text(name)),
            ("merges", GgufValue::Array(merges.collect())),
        ]);
    }
    settings.extend([
        ("bos_token_id", GgufValue::U32(tokenizer.prefix_token)),
        ("add_bos_token", GgufValue::Bool(tokenizer.added_bos_token()?.is_some())),
        ("add_eos_token", GgufValue::Bool(false)),
    ]);
    // llama.cpp stops at these three. The end of a turn is the last of `chat_eos_tokens`.
    let first = tokenizer.plain_eos_tokens.iter().take(1);
    let ends: IndexSet<u32> =
        first.chain(tokenizer.chat_eos_tokens.iter().rev()).copied().collect();
    settings.extend(
        ["eos_token_id", "eot_token_id", "eom_token_id"]
            .into_iter()
            .zip(ends.into_iter().map(GgufValue::U32)),
    );

    let mut metadata: Metadata =
        settings.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect();
    for (name, source) in
        tokenizer.chat_template().into_iter().flat_map(|template| template.standalone_sources())
    {
        let suffix = name.map(|name| format!(".{name}")).unwrap_or_default();
        metadata.push((format!("tokenizer.chat_template{suffix}"), GgufValue::String(source)));
    }
    Ok(metadata)
}

fn list_tokens(json: &Value, count: usize) -> Vec<(String, TokenType)> {
    let model = &json["model"];
    let vocab = model["vocab"].as_object().into_iter().flatten().map(|(token, id)| {
        let is_byte =
            model["byte_fallback"] == true && token.len() == 6 && token.starts_with("<0x");
        (id, token.as_str(), if is_byte { TokenType::Byte } else { TokenType::Normal })
    });
    let added = json["added_tokens"].as_array().into_iter().flatten().map(|added| {
        let token = added["content"].as_str().unwrap_or_default();
        let kind = if model["unk_token"] == token && model["byte_fallback"] == true {
            TokenType::Unknown
        } else if added["special"] == true && !REPLY_TAGS.contains(&token) {
            TokenType::Control
        } else {
            TokenType::UserDefined
        };
        (&added["id"], token, kind)
    });
    let mut tokens: Vec<_> =
        (0..count).map(|id| (format!("[PAD{id}]"), TokenType::Unused)).collect();
    for (id, token, kind) in vocab.chain(added) {
        if let Some(place) = id.as_u64().and_then(|id| tokens.get_mut(id as usize)) {
            // llama.cpp looks for such a token, and prints it, with its spaces as they are.
            let is_literal = matches!(kind, TokenType::UserDefined);
            *place = (if is_literal { token.replace('▁', " ") } else { token.to_owned() }, kind);
        }
    }
    tokens
}

/// Returns llama.cpp's name for the way in which a byte-level tokenizer splits text before it merges.
fn pre_tokenizer_name(pre_tokenizer: &Value, ignores_merges: bool) -> Option<&'static str> {
    let steps = pre_tokenizer["pretokenizers"]
        .as_array()
        .map_or(std::slice::from_ref(pre_tokenizer), Vec::as_slice);
    let (byte_level, earlier) = steps.split_last()?;
    if byte_level["type"] != "ByteLevel" || byte_level["add_prefix_space"] == true {
        return None;
    }
    match (earlier, byte_level["use_regex"] != false) {
        ([], true) => Some("gpt-2"),
        ([digits], true) if digits["individual_digits"] == true => Some("smollm"),
        ([split], false) => match split["pattern"]["Regex"].as_str()? {
            LLAMA3_PATTERN => Some(if ignores_merges { "llama-bpe" } else { "dbrx" }),
            pattern => (pattern == LLAMA3_PATTERN.replace("{1,3}", "")).then_some("qwen2"),
        },
        _ => None,
    }
}
