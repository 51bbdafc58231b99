use crate::ops::prelude::*;
use crate::ops::search::searcher::INDEX;
use crate::search::Passage;
use crate::search::bm25::{self, Language};

/// Builds a BM25 index of documents, each of which is a row with `text`, and perhaps `title` and `url`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Index {
    /// A longer document is cut into passages, at the ends of sentences where it can be.
    #[schemars(range(min = 1))]
    max_words: usize,
    /// Whose word endings and commonest words to ignore.
    language: Language,
}

impl Default for Index {
    fn default() -> Self {
        Self { max_words: 120, language: Language::English }
    }
}

fn pieces(text: &str, max_words: usize) -> Vec<String> {
    let words = Vec::from_iter(
        text.split_inclusive(char::is_whitespace).filter(|word| !word.trim().is_empty()),
    );
    let (mut rest, mut pieces) = (&words[..], vec![]);
    while !rest.is_empty() {
        let ends_sentence = |word: &&str| {
            word.trim_end().trim_end_matches(['"', '”', ')']).ends_with(['.', '?', '!'])
        };
        let length = match rest.get(..=max_words) {
            None => rest.len(),
            Some(_) => (rest[..max_words].iter().rposition(ends_sentence))
                .filter(|&last| last >= max_words / 2)
                .map_or(max_words, |last| last + 1),
        };
        pieces.push(rest[..length].concat().trim_end().to_owned());
        rest = &rest[length..];
    }
    pieces
}

impl Operator for Index {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("search.index", [TABLE.input("data")], [INDEX.output("index")])
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (data, mut empty) = (job.table("data")?, 0);
        let documents = data.map(|row| {
            let optional = |column| {
                cell::optional(&row, column).map(|value| cell::display(value).into_owned())
            };
            let text = if cell::any(&row, "text")?.is_null() {
                "".into()
            } else {
                cell::text(&row, "text")?
            };
            let passage = |text| Passage {
                title: optional("title").unwrap_or_default(),
                text,
                score: None,
                url: optional("url"),
            };
            let pieces = pieces(&text, self.max_words);
            empty += usize::from(pieces.is_empty());
            Ok(Vec::from_iter(pieces.into_iter().map(passage).map(Ok)))
        })?;
        let passages =
            documents.flat_map(|passages| passages.unwrap_or_else(|error| vec![Err(error)]));
        let count = bm25::build(passages, self.language, &job.folder("index")?)?;
        ensure!(count > 0, "`{}` has no `text` to index", data.name);
        job.metric("documents", (data.count()? - empty) as f64);
        job.metric("passages", count as f64);
        job.dropped(empty, "with no text");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_document_is_cut_at_a_sentence_where_one_ends_late_enough() {
        assert_eq!(super::pieces("a b c. d e f g h. i", 4), ["a b c.", "d e f g", "h. i"]);
        assert_eq!(super::pieces(" a b\nc d ", 4), ["a b\nc d"]);
    }
}
