//! `search.index` cuts documents into passages, and builds a BM25 index of them.

use crate::ops::prelude::*;
use crate::ops::search::searcher::INDEX;
use crate::search::Passage;
use crate::search::bm25::{self, Language};

/// Builds a BM25 index of documents.
///
/// Each row is a document with `text`, and optionally `title` and `url`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SearchIndex {
    /// The maximum length of a passage. Longer documents are cut, at sentence ends where possible.
    #[schemars(range(min = 1))]
    max_words: usize,
    /// The language for stemming and stop words.
    language: Language,
}

impl Default for SearchIndex {
    fn default() -> Self {
        Self { max_words: 120, language: Language::English }
    }
}

impl Operator for SearchIndex {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("search.index", [TABLE.input("data")], [INDEX.output("index")])
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let mut num_empty = 0;
        let documents = data.map(|row| {
            let passages = self.passages(&row)?;
            num_empty += usize::from(passages.is_empty());
            Ok(passages)
        })?;
        let passages = documents.flat_map(|document| match document {
            Ok(passages) => passages.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        });
        let num_passages =
            bm25::build_index(passages, self.language, &job.output_folder("index")?)?;
        ensure!(num_passages > 0, "`{}` has no `text` to index", data.name);

        job.record_metric("documents", (data.count()? - num_empty) as f64);
        job.record_metric("passages", num_passages as f64);
        job.record_dropped(num_empty, "with no text");
        Ok(())
    }
}

impl SearchIndex {
    /// Returns the passages of one document. It has none if its `text` is null or blank.
    fn passages(&self, row: &Row) -> Result<Vec<Passage>> {
        if cell::required(row, "text")?.is_null() {
            return Ok(vec![]);
        }
        let optional_text =
            |column| cell::optional(row, column).map(|value| cell::display(value).into_owned());
        let chunks = split_into_chunks(&cell::text(row, "text")?, self.max_words);
        let passages = chunks.into_iter().map(|text| Passage {
            title: optional_text("title").unwrap_or_default(),
            text,
            score: None,
            url: optional_text("url"),
        });
        Ok(passages.collect())
    }
}

fn split_into_chunks(text: &str, max_words: usize) -> Vec<String> {
    // Each word keeps the white space character after it, so that line breaks survive.
    let words: Vec<&str> =
        text.split_inclusive(char::is_whitespace).filter(|word| !word.trim().is_empty()).collect();
    let mut chunks = vec![];
    let mut remaining = &words[..];
    while !remaining.is_empty() {
        let (chunk, rest) = remaining.split_at(first_chunk_len(remaining, max_words));
        chunks.push(chunk.concat().trim_end().to_owned());
        remaining = rest;
    }
    chunks
}

/// Returns how many words go into the next chunk. A chunk ends with its last whole sentence, unless
/// that would leave it less than half full.
fn first_chunk_len(words: &[&str], max_words: usize) -> usize {
    if words.len() <= max_words {
        return words.len();
    }
    match words[..max_words].iter().rposition(|word| ends_sentence(word)) {
        Some(last) if last >= max_words / 2 => last + 1,
        _ => max_words,
    }
}

fn ends_sentence(word: &str) -> bool {
    word.trim_end().trim_end_matches(['"', '”', ')']).ends_with(['.', '?', '!'])
}

#[cfg(test)]
mod tests {
    use super::split_into_chunks;

    #[test]
    fn a_long_document_is_cut_at_a_sentence_where_one_ends_late_enough() {
        assert_eq!(split_into_chunks("a b c. d e f g h. i", 4), ["a b c.", "d e f g", "h. i"]);
        assert_eq!(split_into_chunks(" a b\nc d ", 4), ["a b\nc d"]);
    }
}
