//! A client for Tavily's web search API.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Passage, SearchResults};
use crate::services::endpoint::{ApiProvider, Endpoint};
use crate::services::requests::{ApiRoute, RequestContext, post_all};

pub const TAVILY: ApiProvider = ApiProvider {
    name: "tavily",
    url: "https://api.tavily.com",
    url_env: "TAVILY_BASE_URL",
    key_env: "TAVILY_API_KEY",
};
/// Tavily's limit on the results of one query.
pub const MAX_RESULTS: usize = 20;

/// Tavily's limit on the length of a query. A longer one is truncated.
const MAX_QUERY_CHARS: usize = 400;
const ROUTE: ApiRoute = ApiRoute {
    path: "/search",
    required_pointer: "/results",
    fault_in: |_| None,
    field_alias: None,
    optional_fields: &[],
};

/// The fields of a search request besides its query, under Tavily's names.
#[derive(serde::Serialize)]
pub struct TavilyOptions {
    pub max_results: usize,
    pub search_depth: Value,
    pub include_answer: bool,
}

/// Returns the results of each query, in order. Tavily would refuse a blank query, so it is not sent
/// and finds nothing.
pub fn search(
    endpoint: &Endpoint,
    queries: &[String],
    options: &TavilyOptions,
    context: &RequestContext,
) -> Result<Vec<SearchResults>> {
    let queries = queries.iter().map(|query| query.trim());
    let bodies: Vec<Value> = queries
        .clone()
        .filter(|query| !query.is_empty())
        .map(|query| request_body(query, options))
        .collect();
    let mut replies = post_all(endpoint, &ROUTE, &bodies, context)?.into_iter();
    let results = queries.map(|query| match if query.is_empty() { None } else { replies.next() } {
        Some(Ok(reply)) => parse_reply(&reply, options.max_results),
        failed => SearchResults { error: failed.and_then(Result::err), ..SearchResults::default() },
    });
    Ok(results.collect())
}

fn request_body(query: &str, options: &TavilyOptions) -> Value {
    let query: String = query.chars().take(MAX_QUERY_CHARS).collect();
    let mut body = json!(options);
    body["query"] = query.into();
    body
}

fn parse_reply(reply: &Value, max_results: usize) -> SearchResults {
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let results = reply["results"].as_array().into_iter().flatten().take(max_results);
    let passages = results.map(|result| Passage {
        title: text(&result["title"]).unwrap_or_default(),
        text: text(&result["content"]).unwrap_or_default(),
        score: result["score"].as_f64(),
        url: text(&result["url"]),
    });
    SearchResults { passages: passages.collect(), answer: text(&reply["answer"]), error: None }
}
