use crate::ops::prelude::*;
use crate::ops::search::searcher::{INDEX, Searching};
use crate::services::endpoint::Endpoint;

/// Searches for each row's question, and adds `passages`: a list of `title`, `text`, `score` and any `url`.
///
/// A query is taken as plain words. Tavily's replies are kept, and never asked for again.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Query {
    #[serde(flatten)]
    searching: Searching,
}

impl Operator for Query {
    fn spec() -> OperatorSpec {
        OperatorSpec::new(
            "search.query",
            [TABLE.input("data"), INDEX.optional("index")],
            [TABLE.output("data")],
        )
    }

    fn check(&self, checker: &mut ParamChecker) {
        self.searching.check(checker);
    }

    fn endpoint(&self) -> Option<Endpoint> {
        self.searching.endpoint()
    }

    fn is_trivial(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let queries = data.collect(|row| self.searching.query(&row))?;
        let found = self.searching.open(job)?.search(job, &queries)?;
        let empty = found.iter().filter(|found| found["passages"][0].is_null()).count();
        job.write("data", data.rows()?.zip(found).map(|(row, found)| cell::with(&row?, found)))?;
        job.metric("found_nothing", empty as f64);
        Ok(())
    }
}
