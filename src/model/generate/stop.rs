//! Texts that end a completion.

use std::collections::HashMap;

use anyhow::Result;

use crate::model::text::tokenizer::Tokenizer;

pub struct StopTexts<'a> {
    tokenizer: &'a Tokenizer,
    pub texts: &'a [String],
    /// Whether a token could hold the end of a stop text. Few can, and only those cost a decoding.
    may_finish: HashMap<u32, bool>,
}

impl<'a> StopTexts<'a> {
    pub fn new(tokenizer: &'a Tokenizer, texts: &'a [String]) -> Self {
        Self { tokenizer, texts, may_finish: HashMap::new() }
    }

    /// Whether the last of `tokens` completes a stop text.
    pub fn reached(&mut self, tokens: &[u32]) -> Result<bool> {
        let (Some(&last), Some(longest)) =
            (tokens.last(), self.texts.iter().map(String::len).max())
        else {
            return Ok(false);
        };
        if !self.may_finish.contains_key(&last) {
            // Twice, since some decoders drop a first token's leading space.
            let own = self.tokenizer.decode(&[last, last])?;
            let ends_one =
                |c: char| !c.is_ascii() || self.texts.iter().any(|text| text.ends_with(c));
            self.may_finish.insert(last, own.chars().any(ends_one));
        }
        let tail = &tokens[tokens.len().saturating_sub(longest + 1)..];
        Ok(self.may_finish[&last]
            && end_of_first_stop(self.texts, &self.tokenizer.decode(tail)?).is_some())
    }
}

/// Where the first of `stops` in `text` ends.
pub fn end_of_first_stop(stops: &[String], text: &str) -> Option<usize> {
    stops.iter().filter_map(|stop| Some(text.find(stop)? + stop.len())).min()
}
