//! A BM25 index of passages, kept by tantivy. A query is only words: it has no syntax.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tantivy::collector::TopDocs;
use tantivy::directory::MmapDirectory;
use tantivy::query::BooleanQuery;
use tantivy::schema::{
    Field, IndexRecordOption, STORED, Schema, TextFieldIndexing, TextOptions, Value,
};
use tantivy::tokenizer::{
    AsciiFoldingFilter, LowerCaser, SimpleTokenizer, Stemmer, StopWordFilter, TextAnalyzer,
};
use tantivy::{ReloadPolicy, Searcher, TantivyDocument, Term};
use tempfile::TempDir;

use super::Passage;

const TITLE: Field = Field::from_field_id(0);
const TEXT: Field = Field::from_field_id(1);
const URL: Field = Field::from_field_id(2);
const WORDS: Field = Field::from_field_id(3);

const ANALYZER: &str = "words";
const META: &str = "meta.json";
const LANGUAGE: &str = "language.json";
/// Only where the writer starts: it grows as needed.
const FIRST_BYTES: usize = 50 << 20;

#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    #[default]
    English,
    Dutch,
    French,
    German,
    Italian,
    Portuguese,
    Russian,
    Spanish,
    Other,
}

impl Language {
    fn analyzer(self) -> TextAnalyzer {
        use tantivy::tokenizer::Language as Known;
        let words = TextAnalyzer::builder(SimpleTokenizer::default()).filter_dynamic(LowerCaser);
        let known = match self {
            Self::English => Known::English,
            Self::Dutch => Known::Dutch,
            Self::French => Known::French,
            Self::German => Known::German,
            Self::Italian => Known::Italian,
            Self::Portuguese => Known::Portuguese,
            Self::Russian => Known::Russian,
            Self::Spanish => Known::Spanish,
            Self::Other => return words.filter_dynamic(AsciiFoldingFilter).build(),
        };
        words
            .filter_dynamic(StopWordFilter::new(known).unwrap_or(StopWordFilter::remove([])))
            .filter_dynamic(Stemmer::new(known))
            .filter_dynamic(AsciiFoldingFilter)
            .build()
    }
}

fn schema() -> Schema {
    let mut schema = Schema::builder();
    for name in ["title", "text", "url"] {
        schema.add_text_field(name, STORED);
    }
    let indexing = TextFieldIndexing::default()
        .set_tokenizer(ANALYZER)
        .set_index_option(IndexRecordOption::WithFreqs);
    schema.add_text_field("words", TextOptions::default().set_indexing_options(indexing));
    schema.build()
}

/// Writes an index in `folder`, and returns how many passages it has.
pub fn build(
    passages: impl Iterator<Item = Result<Passage>>,
    language: Language,
    folder: &Path,
) -> Result<usize> {
    let draft = TempDir::new_in(folder)?;
    let tokenizers = tantivy::tokenizer::TokenizerManager::default();
    tokenizers.register(ANALYZER, language.analyzer());
    let builder = tantivy::Index::builder().schema(schema()).tokenizers(tokenizers);
    let mut writer =
        builder.single_segment_index_writer(MmapDirectory::open(draft.path())?, FIRST_BYTES)?;
    let mut count = 0;
    for passage in passages {
        let Passage { title, text, url, .. } = passage?;
        let mut document = TantivyDocument::new();
        // A title says what its passage is about, so its words count twice.
        for (field, text) in
            [(TITLE, &title), (TEXT, &text), (WORDS, &title), (WORDS, &title), (WORDS, &text)]
        {
            document.add_text(field, text);
        }
        url.inspect(|url| document.add_text(URL, url));
        writer.add_document(document)?;
        count += 1;
    }
    writer.finalize()?;

    // tantivy names its segment at random. With a fixed name, the same passages give the same bytes.
    let mut meta: serde_json::Value =
        serde_json::from_slice(&fs_err::read(draft.path().join(META))?)?;
    let fixed = "0".repeat(32);
    meta["segments"][0]["segment_id"] = fixed.as_str().into();
    fs_err::write(folder.join(META), meta.to_string())?;
    fs_err::write(folder.join(LANGUAGE), serde_json::to_vec(&language)?)?;
    for entry in fs_err::read_dir(draft.path())? {
        let path = entry?.path();
        if let Some(part) = path.extension().filter(|part| *part != "json" && *part != "lock") {
            fs_err::rename(&path, folder.join(&fixed).with_extension(part))?;
        }
    }
    Ok(count)
}

pub struct Index {
    searcher: Searcher,
    analyzer: TextAnalyzer,
    /// tantivy wants its files in one folder, and a place for a lock.
    _links: TempDir,
}

impl Index {
    pub fn open(files: &BTreeMap<String, PathBuf>) -> Result<Self> {
        let links = TempDir::new()?;
        for (name, path) in files {
            let name = Path::new(name).file_name().context("the index is damaged")?;
            fs_err::os::unix::fs::symlink(std::path::absolute(path)?, links.path().join(name))?;
        }
        let language: Language =
            serde_json::from_slice(&fs_err::read(links.path().join(LANGUAGE))?)?;
        let index = tantivy::Index::open_in_dir(links.path())?;
        let reader = index.reader_builder().reload_policy(ReloadPolicy::Manual).try_into()?;
        Ok(Self { searcher: reader.searcher(), analyzer: language.analyzer(), _links: links })
    }

    /// The best first. Ties go to the earlier passage.
    pub fn search(&self, query: &str, count: usize) -> Result<Vec<Passage>> {
        let (mut analyzer, mut terms) = (self.analyzer.clone(), vec![]);
        analyzer
            .token_stream(query)
            .process(&mut |token| terms.push(Term::from_field_text(WORDS, &token.text)));
        terms.sort();
        terms.dedup();
        let query = BooleanQuery::new_multiterms_query(terms);
        let best = self.searcher.search(&query, &TopDocs::with_limit(count).order_by_score())?;
        best.into_iter()
            .map(|(score, address)| {
                let document: TantivyDocument = self.searcher.doc(address)?;
                let text = |field| Some(document.get_first(field)?.as_str()?.to_owned());
                Ok(Passage {
                    title: text(TITLE).unwrap_or_default(),
                    text: text(TEXT).unwrap_or_default(),
                    score: Some(score.into()),
                    url: text(URL),
                })
            })
            .collect()
    }
}
