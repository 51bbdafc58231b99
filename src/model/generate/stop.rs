//! Detects the stop strings that end a completion.

use std::collections::HashMap;

use anyhow::Result;

use crate::model::text::tokenizer::Tokenizer;

/// A matcher that finds stop strings at the end of a completion as it grows.
pub struct StopStrings<'a> {
    tokenizer: &'a Tokenizer,
    strings: &'a [String],
    /// This caches, for each token seen, whether it could hold the last character of a stop string.
    /// Few tokens can, and only after those is the end of the completion decoded.
    may_end_stop: HashMap<u32, bool>,
}

impl<'a> StopStrings<'a> {
    pub fn new(tokenizer: &'a Tokenizer, strings: &'a [String]) -> Self {
        Self { tokenizer, strings, may_end_stop: HashMap::new() }
    }

    /// Returns whether the last of `tokens` completes a stop string.
    pub fn is_reached(&mut self, tokens: &[u32]) -> Result<bool> {
        let Some(&last) = tokens.last() else { return Ok(false) };
        let Some(max_stop_bytes) = self.strings.iter().map(String::len).max() else {
            return Ok(false);
        };
        if !self.may_end_stop(last)? {
            return Ok(false);
        }
        let tail = &tokens[tokens.len().saturating_sub(max_stop_bytes + 1)..];
        Ok(end_of_first_stop(self.strings, &self.tokenizer.decode_fragment(tail)?).is_some())
    }

    fn may_end_stop(&mut self, token: u32) -> Result<bool> {
        if let Some(&cached) = self.may_end_stop.get(&token) {
            return Ok(cached);
        }
        let text = self.tokenizer.decode_fragment(&[token])?;
        // A token may hold only part of a non-ASCII character, so any such character is a possible
        // match.
        let may_end = text
            .chars()
            .any(|c| !c.is_ascii() || self.strings.iter().any(|stop| stop.ends_with(c)));
        self.may_end_stop.insert(token, may_end);
        Ok(may_end)
    }
}

/// Returns the earliest byte offset in `text` at which one of `stops` ends.
pub fn end_of_first_stop(stops: &[String], text: &str) -> Option<usize> {
    stops.iter().filter_map(|stop| Some(text.find(stop)? + stop.len())).min()
}
