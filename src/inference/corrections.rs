//! The checks that tell for which inputs the operators that read text now give another result.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;

use crate::engine::{InputCheck, ROWS_FILE};
use crate::model::classifier::SentimentClassifier;
use crate::model::files::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, ModelFiles, TOKENIZER, TOKENIZER_CONFIG,
};
use crate::model::text::tokenizer::Tokenizer;
use crate::model::text::{corrected, rows};
use crate::table::{Row, Table};

/// Finds tools, weights, thinking and other parts of conversations that used to be misread.
pub const RICH_CHATS: InputCheck = InputCheck {
    name: "rich chats",
    files: &[ROWS_FILE],
    is_affected: |files| has_row(files, corrected::is_rich_chat),
};

/// Finds blank completions, which used to be trained on.
pub const BLANK_COMPLETIONS: InputCheck = InputCheck {
    name: "blank completions",
    files: &[ROWS_FILE],
    is_affected: |files| has_row(files, rows::has_blank_completion),
};

/// Finds the tokenizers and chat templates that used to be misread, such as SentencePiece's.
pub const TOKENIZERS: InputCheck = InputCheck {
    name: "tokenizers",
    files: &[TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, GENERATION_CONFIG, CONFIG],
    is_affected: |files| {
        let files = ModelFiles(files);
        Ok(!SentimentClassifier::is_in(&files)? && Tokenizer::load(&files)?.is_corrected()?)
    },
};

/// The checks for an operator that gives a row's prompt to a model.
pub const PROMPTS: &[InputCheck] = &[RICH_CHATS, TOKENIZERS];

/// Returns whether any row of a table is a match.
pub fn has_row(files: BTreeMap<String, PathBuf>, is_match: fn(&Row) -> bool) -> Result<bool> {
    let table = Table { name: ROWS_FILE.to_owned(), path: files[ROWS_FILE].clone() };
    for row in table.rows()? {
        if is_match(&row?) {
            return Ok(true);
        }
    }
    Ok(false)
}
