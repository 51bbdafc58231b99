//! Searching, as `search.query` and `qa.system` both do it.

use rayon::prelude::*;

use crate::inference::remote;
use crate::ops::prelude::*;
use crate::search::bm25::Index;
use crate::search::tavily::{self, Found, MOST_RESULTS, TAVILY};
use crate::services::endpoint::{Connection, Endpoint};
use crate::table::template::Template;

pub const INDEX: ArtifactKind = ArtifactKind("index");

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Searching {
    /// `bm25` searches the input `index`, and `tavily` the web.
    provider: Provider,
    /// A template for what to search for. Tavily gets its first 400 characters.
    query: String,
    /// Passages for each question. Tavily gives at most 20.
    #[schemars(range(min = 1, max = 1000))]
    top_k: usize,
    /// For Tavily.
    search_depth: Depth,
    /// For Tavily: also get its own answer, as `search_answer`.
    include_answer: bool,
    #[serde(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Provider {
    Bm25,
    Tavily,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Depth {
    Basic,
    Advanced,
}

impl Default for Searching {
    fn default() -> Self {
        Self {
            provider: Provider::Bm25,
            query: "{{ question }}".to_owned(),
            top_k: 2,
            search_depth: Depth::Basic,
            include_answer: false,
            connection: Connection::default(),
        }
    }
}

pub struct Searcher<'a> {
    settings: &'a Searching,
    source: Source,
}

enum Source {
    Index(Index),
    Web(Box<Endpoint>),
}

impl Searching {
    pub fn check(&self, checker: &mut ParamChecker) {
        if let Err(error) = Template::new(&self.query) {
            checker.fail("query", error.to_string(), "a template looks like \"{{ question }}\"");
        }
        if self.provider == Provider::Tavily {
            remote::check_connection(&self.connection, &TAVILY, checker);
            if self.top_k > MOST_RESULTS {
                checker.fail(
                    "top_k",
                    format!("Tavily gives at most {MOST_RESULTS} results"),
                    "lower it",
                );
            }
        } else if checker.connected("index") == 0 {
            checker.fail(
                "provider",
                "a `bm25` search needs the input `index`",
                "under `inputs`, add `index:` with a `search.index` stage, or set `provider: tavily`",
            );
        }
    }

    pub fn endpoint(&self) -> Option<Endpoint> {
        (self.provider == Provider::Tavily).then(|| self.connection.endpoint(&TAVILY).ok())?
    }

    pub fn open(&self, job: &Job) -> Result<Searcher<'_>> {
        let source = match self.endpoint() {
            Some(endpoint) => Source::Web(Box::new(endpoint)),
            None => Source::Index(Index::open(&job.files("index")?)?),
        };
        Ok(Searcher { settings: self, source })
    }

    pub fn query(&self, row: &Row) -> Result<String> {
        let query = Template::new(&self.query)?.value(row).context("the template of `query`")?;
        Ok(cell::display(&query).into_owned())
    }
}

impl Searcher<'_> {
    /// For each query, the columns to add.
    pub fn search(&self, job: &Job, queries: &[String]) -> Result<Vec<Value>> {
        let Searching { top_k, search_depth, include_answer, .. } = *self.settings;
        let found = match &self.source {
            Source::Index(index) => queries
                .par_iter()
                .map(|query| Ok(Found { passages: index.search(query, top_k)?, answer: None }))
                .collect::<Result<_>>()?,
            Source::Web(endpoint) => {
                let search_depth = json!(search_depth);
                let options = tavily::Options { max_results: top_k, search_depth, include_answer };
                tavily::search(endpoint, queries, &options, &job.request_context())?
            }
        };
        let columns = |Found { passages, answer }| match include_answer {
            true => json!({"passages": passages, "search_answer": answer}),
            false => json!({"passages": passages}),
        };
        Ok(found.into_iter().map(columns).collect())
    }
}
