//! Builds and searches a BM25 index of passages, with tantivy. A query is plain words, with no syntax.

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

// These ids follow the order in which `schema` adds the fields.
const TITLE: Field = Field::from_field_id(0);
const TEXT: Field = Field::from_field_id(1);
const URL: Field = Field::from_field_id(2);
/// The only field that is searched. The other three are only stored.
const WORDS: Field = Field::from_field_id(3);

const ANALYZER_NAME: &str = "words";
const META_FILE: &str = "meta.json";
const LANGUAGE_FILE: &str = "language.json";
/// The memory that the index writer starts with. It takes more as needed.
const INITIAL_WRITER_BYTES: usize = 50 << 20;

/// The language of the passages, which decides their stop words and stemming.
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
    // Any other language gets neither stop words nor stemming.
    Other,
}

impl Language {
    fn analyzer(self) -> TextAnalyzer {
        use tantivy::tokenizer::Language as TantivyLanguage;
        let words = TextAnalyzer::builder(SimpleTokenizer::default()).filter_dynamic(LowerCaser);
        let language = match self {
            Self::English => TantivyLanguage::English,
            Self::Dutch => TantivyLanguage::Dutch,
            Self::French => TantivyLanguage::French,
            Self::German => TantivyLanguage::German,
            Self::Italian => TantivyLanguage::Italian,
            Self::Portuguese => TantivyLanguage::Portuguese,
            Self::Russian => TantivyLanguage::Russian,
            Self::Spanish => TantivyLanguage::Spanish,
            Self::Other => return words.filter_dynamic(AsciiFoldingFilter).build(),
        };
        words
            .filter_dynamic(StopWordFilter::new(language).unwrap_or(StopWordFilter::remove([])))
            .filter_dynamic(Stemmer::new(language))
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
        .set_tokenizer(ANALYZER_NAME)
        .set_index_option(IndexRecordOption::WithFreqs);
    schema.add_text_field("words", TextOptions::default().set_indexing_options(indexing));
    schema.build()
}

/// Writes an index in `folder`, and returns how many passages it has.
pub fn build_index(
    passages: impl Iterator<Item = Result<Passage>>,
    language: Language,
    folder: &Path,
) -> Result<usize> {
    let scratch = TempDir::new_in(folder)?;
    let tokenizers = tantivy::tokenizer::TokenizerManager::default();
    tokenizers.register(ANALYZER_NAME, language.analyzer());
    let builder = tantivy::Index::builder().schema(schema()).tokenizers(tokenizers);
    let mut writer = builder
        .single_segment_index_writer(MmapDirectory::open(scratch.path())?, INITIAL_WRITER_BYTES)?;
    let mut count = 0;
    for passage in passages {
        writer.add_document(to_document(&passage?))?;
        count += 1;
    }
    writer.finalize()?;
    move_with_fixed_name(scratch.path(), folder)?;
    fs_err::write(folder.join(LANGUAGE_FILE), serde_json::to_vec(&language)?)?;
    Ok(count)
}

fn to_document(passage: &Passage) -> TantivyDocument {
    let mut document = TantivyDocument::new();
    document.add_text(TITLE, &passage.title);
    document.add_text(TEXT, &passage.text);
    // A title says what its passage is about, so its words count twice.
    document.add_text(WORDS, &passage.title);
    document.add_text(WORDS, &passage.title);
    document.add_text(WORDS, &passage.text);
    if let Some(url) = &passage.url {
        document.add_text(URL, url);
    }
    document
}

/// Moves an index of one segment from `scratch` to `folder`. tantivy names the segment at random, so
/// it is given a fixed name here, and the same passages always give the same bytes.
fn move_with_fixed_name(scratch: &Path, folder: &Path) -> Result<()> {
    let segment_id = "0".repeat(32);
    let mut meta: serde_json::Value =
        serde_json::from_slice(&fs_err::read(scratch.join(META_FILE))?)?;
    meta["segments"][0]["segment_id"] = segment_id.as_str().into();
    fs_err::write(folder.join(META_FILE), meta.to_string())?;
    for entry in fs_err::read_dir(scratch)? {
        let path = entry?.path();
        if let Some(extension) = path.extension()
            && extension != "json"
            && extension != "lock"
        {
            fs_err::rename(&path, folder.join(&segment_id).with_extension(extension))?;
        }
    }
    Ok(())
}

/// An index that is open for searching.
pub struct Bm25Index {
    searcher: Searcher,
    analyzer: TextAnalyzer,
    /// A folder of symlinks to the stored files. tantivy needs them in one folder, where it can also
    /// write a lock.
    _links: TempDir,
}

impl Bm25Index {
    /// Opens an index, given the name and the location of each of its files.
    pub fn open(files: &BTreeMap<String, PathBuf>) -> Result<Self> {
        let links = TempDir::new()?;
        for (name, path) in files {
            let name = Path::new(name).file_name().context("the index is damaged")?;
            crate::platform::link(&std::path::absolute(path)?, &links.path().join(name))?;
        }
        let language: Language =
            serde_json::from_slice(&fs_err::read(links.path().join(LANGUAGE_FILE))?)?;
        let index = tantivy::Index::open_in_dir(links.path())?;
        let reader = index.reader_builder().reload_policy(ReloadPolicy::Manual).try_into()?;
        Ok(Self { searcher: reader.searcher(), analyzer: language.analyzer(), _links: links })
    }

    /// Returns the `top_k` best passages, best first. A tie goes to the earlier passage.
    pub fn search(&self, query: &str, top_k: usize) -> Result<Vec<Passage>> {
        let mut analyzer = self.analyzer.clone();
        let mut terms = vec![];
        analyzer
            .token_stream(query)
            .process(&mut |token| terms.push(Term::from_field_text(WORDS, &token.text)));
        terms.sort();
        terms.dedup();
        let query = BooleanQuery::new_multiterms_query(terms);
        let best = self.searcher.search(&query, &TopDocs::with_limit(top_k).order_by_score())?;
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
