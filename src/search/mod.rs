//! Finds passages for a query, in a local BM25 index or on the web.

pub mod bm25;
pub mod tavily;

/// What a search finds.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Passage {
    pub title: String,
    pub text: String,
    pub score: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
}
