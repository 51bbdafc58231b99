//! The search parameters that `search.query` and `qa.system` share, and the search that they describe.

use rayon::prelude::*;

use crate::inference::remote;
use crate::ops::prelude::*;
use crate::search::SearchResults;
use crate::search::bm25::Bm25Index;
use crate::search::tavily::{self, MAX_RESULTS, TAVILY};
use crate::services::endpoint::{ConnectionConfig, Endpoint};
use crate::table::template::Template;

/// The kind of artifact that `search.index` writes.
pub const INDEX: ArtifactKind = ArtifactKind("index");

/// The parameters that say where to search, and for what.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SearchParams {
    /// `bm25` searches the input `index`, and `tavily` searches the web.
    provider: SearchProvider,
    /// The template of the query. Tavily receives its first 400 characters.
    query: String,
    /// The number of passages per question. Tavily returns at most 20.
    #[schemars(range(min = 1, max = 1000))]
    top_k: usize,
    /// Tavily's search depth.
    search_depth: SearchDepth,
    /// Whether to add Tavily's own answer, as `search_answer`.
    include_answer: bool,
    #[serde(flatten)]
    connection: ConnectionConfig,
}

/// The search engine that a pipeline chooses.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum SearchProvider {
    Bm25,
    Tavily,
}

/// The values of `search_depth` in Tavily's API.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum SearchDepth {
    Basic,
    Advanced,
}

impl Default for SearchParams {
    fn default() -> Self {
        Self {
            provider: SearchProvider::Bm25,
            query: "{{ question }}".to_owned(),
            top_k: 2,
            search_depth: SearchDepth::Basic,
            include_answer: false,
            connection: ConnectionConfig::default(),
        }
    }
}

impl SearchParams {
    pub fn check(&self, checker: &mut ParamChecker) {
        if let Err(error) = Template::new(&self.query) {
            checker.fail("query", error.to_string(), "a template looks like \"{{ question }}\"");
        }
        if self.provider == SearchProvider::Bm25 {
            checker.warn_unused(&["search_depth", "include_answer"], "with `provider: bm25`");
        }
        if self.provider == SearchProvider::Tavily {
            remote::check_connection(&self.connection, &TAVILY, checker);
            if self.top_k > MAX_RESULTS {
                checker.fail(
                    "top_k",
                    format!("Tavily gives at most {MAX_RESULTS} results"),
                    "lower it",
                );
            }
        } else if checker.input_count("index") == 0 {
            checker.fail(
                "provider",
                "a `bm25` search needs the input `index`",
                "under `inputs`, add `index:` with a `search.index` stage, or set `provider: tavily`",
            );
        }
    }

    /// Returns Tavily's endpoint, or `None` for a local search.
    pub fn endpoint(&self) -> Option<Endpoint> {
        match self.provider {
            SearchProvider::Tavily => self.connection.resolve_endpoint(&TAVILY).ok(),
            SearchProvider::Bm25 => None,
        }
    }

    pub fn open(&self, job: &Job) -> Result<Searcher<'_>> {
        let backend = match self.endpoint() {
            Some(endpoint) => SearchBackend::Tavily(Box::new(endpoint)),
            None => SearchBackend::Bm25(Bm25Index::open(&job.files("index")?)?),
        };
        Ok(Searcher { params: self, backend })
    }

    pub fn render_query(&self, row: &Row) -> Result<String> {
        let query = Template::new(&self.query)?.evaluate(row).context("the template of `query`")?;
        Ok(cell::display(&query).into_owned())
    }
}

/// A search engine that is ready for queries.
pub struct Searcher<'a> {
    params: &'a SearchParams,
    backend: SearchBackend,
}

/// The open index, or the web service, that a `Searcher` sends its queries to.
enum SearchBackend {
    Bm25(Bm25Index),
    Tavily(Box<Endpoint>),
}

impl Searcher<'_> {
    /// Returns the columns to add for each query: `passages`, `search_answer` if it was requested, and
    /// `search_error` if the service refused the query.
    pub fn search(&self, job: &Job, queries: &[String]) -> Result<Vec<Value>> {
        let SearchParams { top_k, search_depth, include_answer, .. } = *self.params;
        let results = match &self.backend {
            SearchBackend::Bm25(index) => queries
                .par_iter()
                .map(|query| {
                    Ok(SearchResults {
                        passages: index.search(query, top_k)?,
                        ..SearchResults::default()
                    })
                })
                .collect::<Result<_>>()?,
            SearchBackend::Tavily(endpoint) => {
                let search_depth = json!(search_depth);
                let options =
                    tavily::TavilyOptions { max_results: top_k, search_depth, include_answer };
                tavily::search(endpoint, queries, &options, &job.request_context())?
            }
        };
        let to_columns = |SearchResults { passages, answer, error }| {
            let mut columns = json!({"passages": passages});
            if include_answer {
                columns["search_answer"] = answer.into();
            }
            if error.is_some() {
                columns["search_error"] = error.into();
            }
            columns
        };
        Ok(results.into_iter().map(to_columns).collect())
    }
}
