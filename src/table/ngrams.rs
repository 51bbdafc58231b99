//! Finds the rows of one table that share a run of words with another, for decontamination.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use anyhow::Result;
use serde_json::Value;

use super::{Row, Table, cell};

/// This many hashes take about 40 MB. If `other` has more, they are looked for a batch at a time.
const MAX_HELD_NGRAMS: usize = 3_000_000;

/// The runs of `length` words in some columns of a row.
pub struct Ngrams<'a> {
    pub columns: &'a [String],
    /// This must be at least 1.
    pub length: usize,
}

impl Ngrams<'_> {
    /// Returns, for each row of `data`, whether one of its n-grams is in some row of `other`.
    pub fn overlaps(&self, data: &Table, other: &Table) -> Result<Vec<bool>> {
        self.overlaps_in_batches(data, other, MAX_HELD_NGRAMS)
    }

    /// Counts the rows of `table` that are too short to have an n-gram.
    pub fn count_short_rows(&self, table: &Table) -> Result<usize> {
        table.map(|row| Ok(usize::from(self.hashes(&row)?.is_empty())))?.sum()
    }

    fn overlaps_in_batches(&self, data: &Table, other: &Table, limit: usize) -> Result<Vec<bool>> {
        let mut overlaps = vec![false; data.count()?];
        let mut other_rows = other.map(|row| self.hashes(&row))?.peekable();
        while other_rows.peek().is_some() {
            let mut batch = HashSet::new();
            while batch.len() < limit
                && let Some(hashes) = other_rows.next()
            {
                batch.extend(hashes?);
            }
            for (hashes, overlap) in data.map(|row| self.hashes(&row))?.zip(&mut overlaps) {
                *overlap |= hashes?.iter().any(|hash| batch.contains(hash));
            }
        }
        Ok(overlaps)
    }

    /// Hashes each n-gram of `row`. None runs from one column into the next.
    fn hashes(&self, row: &Row) -> Result<Vec<u64>> {
        let mut hashes = vec![];
        for column in self.columns {
            let mut words = vec![];
            push_words(cell::required(row, column)?, &mut words);
            hashes.extend(words.windows(self.length).map(hash));
        }
        Ok(hashes)
    }
}

/// Adds the hash of each word in `value`, without its case and punctuation.
fn push_words(value: &Value, words: &mut Vec<u64>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| push_words(item, words)),
        // Many chats share their system prompt, and a reply is not part of the problem.
        Value::Object(message) if message.contains_key("role") => {
            if value["role"] == "user" {
                push_words(&value["content"], words);
            }
        }
        Value::Object(map) => map.values().for_each(|item| push_words(item, words)),
        _ => {
            let mut text = cell::display(value).to_lowercase();
            text.retain(|c| c.is_alphanumeric() || c.is_whitespace());
            words.extend(text.split_whitespace().map(hash));
        }
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_size_of_a_batch_does_not_change_the_result() {
        let folder = tempfile::tempdir().unwrap();
        let table = |name: &str, texts: &[&str]| {
            let path = folder.path().join(name);
            let lines = texts.iter().map(|text| format!("{}\n", json!({"text": text})));
            std::fs::write(&path, String::from_iter(lines)).unwrap();
            Table { name: name.to_owned(), path }
        };
        let data = table("data", &["x a b", "c d", "d e x", "g h", "b"]);
        let other = table("other", &["a b c", "d e f", "", "g h"]);
        let ngrams = Ngrams { columns: &["text".to_owned()], length: 2 };
        for limit in [1, 3, 100] {
            let overlaps = ngrams.overlaps_in_batches(&data, &other, limit).unwrap();
            assert_eq!(overlaps, [true, false, true, true, false]);
        }
    }
}
