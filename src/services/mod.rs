//! Clients for what lies outside this process, and the search index that can stand in for one.

pub mod bm25;
pub mod chat;
pub mod endpoint;
pub mod http;
pub mod hub;
pub mod requests;
pub mod slurm;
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
