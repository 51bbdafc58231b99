//! Tavily's web search.

use anyhow::Result;
use serde_json::{Value, json};

use super::Passage;
use crate::services::endpoint::{Endpoint, Provider};
use crate::services::requests::{RequestContext, Route, post_all};

pub const TAVILY: Provider = Provider {
    name: "tavily",
    url: "https://api.tavily.com",
    url_env: "TAVILY_BASE_URL",
    key_env: "TAVILY_API_KEY",
};
pub const MOST_RESULTS: usize = 20;

const MOST_QUERY_CHARACTERS: usize = 400;
const ROUTE: Route = Route { path: "/search", essential: "/results", alias: None };

#[derive(serde::Serialize)]
pub struct Options {
    pub max_results: usize,
    pub search_depth: Value,
    pub include_answer: bool,
}

#[derive(Default)]
pub struct Found {
    pub passages: Vec<Passage>,
    pub answer: Option<String>,
}

/// A blank query, which Tavily would refuse, finds nothing.
pub fn search(
    endpoint: &Endpoint,
    queries: &[String],
    options: &Options,
    access: &RequestContext,
) -> Result<Vec<Found>> {
    let queries = queries.iter().map(|query| query.trim());
    let bodies = queries.clone().filter(|query| !query.is_empty()).map(|query| {
        let mut body = json!(options);
        body["query"] = String::from_iter(query.chars().take(MOST_QUERY_CHARACTERS)).into();
        body
    });
    let mut replies = post_all(endpoint, &ROUTE, &Vec::from_iter(bodies), access)?.into_iter();
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let passage = |result: &Value| Passage {
        title: text(&result["title"]).unwrap_or_default(),
        text: text(&result["content"]).unwrap_or_default(),
        score: result["score"].as_f64(),
        url: text(&result["url"]),
    };
    let found = |reply: Value| {
        let results = reply["results"].as_array().into_iter().flatten().take(options.max_results);
        Found { passages: results.map(passage).collect(), answer: text(&reply["answer"]) }
    };
    let next = |query: &str| (!query.is_empty()).then(|| replies.next()).flatten().map(found);
    Ok(queries.map(next).map(Option::unwrap_or_default).collect())
}
