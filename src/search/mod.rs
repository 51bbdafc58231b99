//! Finds passages for a query, in a local BM25 index or on the web.

pub mod bm25;
pub mod tavily;

/// A piece of text that can be indexed, or that a search has found.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Passage {
    pub title: String,
    pub text: String,
    /// How well the passage matches the query, on the scale of the search that found it.
    pub score: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
}

/// The results of one query.
#[derive(Default)]
pub struct SearchResults {
    pub passages: Vec<Passage>,
    /// Tavily's own answer to the query, if `include_answer` asked for one.
    pub answer: Option<String>,
    /// Why the service refused the query, if it did.
    pub error: Option<String>,
}
