//! `search.query` retrieves passages for each row, from a BM25 index or from the web.

use crate::ops::prelude::*;
use crate::ops::search::searcher::{INDEX, SearchParams};
use crate::services::endpoint::Endpoint;
use crate::table::template::has_comparison;

/// Searches for each row's question, and adds `passages`.
///
/// Each passage has `title`, `text`, `score`, and `url` if there is one. A query is read as plain
/// words, with no search syntax. Tavily's replies are cached, and never requested again.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SearchQuery {
    #[serde(flatten)]
    search: SearchParams,
}

impl Operator for SearchQuery {
    fn spec() -> OperatorSpec {
        OperatorSpec {
            version: 2,
            ..OperatorSpec::new(
                "search.query",
                [TABLE.input("data"), INDEX.optional("index")],
                [TABLE.output("data")],
            )
        }
    }

    fn unchanged_since(&self, _: &dyn Fn(&str) -> bool) -> Option<u32> {
        (!has_comparison(&json!(self))).then_some(1)
    }

    fn check(&self, checker: &mut ParamChecker) {
        self.search.check(checker);
    }

    fn endpoint(&self) -> Option<Endpoint> {
        self.search.endpoint()
    }

    fn is_trivial(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let queries = data.collect(|row| self.search.render_query(&row))?;
        let results = self.search.open(job)?.search(job, &queries)?;
        let num_empty = results.iter().filter(|columns| columns["passages"][0].is_null()).count();
        let rows =
            data.rows()?.zip(results).map(|(row, columns)| cell::with_columns(&row?, columns));
        job.write("data", rows)?;
        job.record_metric("found_nothing", num_empty as f64);
        Ok(())
    }
}
