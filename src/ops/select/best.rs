use indexmap::IndexMap;

use crate::engine::{InputEdge, OutputPort};
use crate::ops::eval::arm_groups::{self, Heading};
use crate::ops::prelude::*;
use crate::ops::search::searcher::INDEX;
use crate::pipeline::reference::Setting;
use crate::statistics::{mean, variance};
use crate::text::suggest;

/// Hands on the candidate whose result has the best `metric`, and ranks them all.
///
/// A candidate and a result belong together if they have the same place in their lists and the same values on
/// their axes. Of equals, the first wins. With `over`, the winning group's first arm is handed on, and not its luckiest.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Best {
    /// A metric of the stages in `results`, such as `score`, `single/accuracy` or `validation_loss`.
    #[schemars(length(min = 1))]
    metric: String,
    /// Unset, it is `min` for a metric that ends in `loss` or `rmse`, and otherwise `max`.
    #[serde(default)]
    goal: Option<Goal>,
    /// Axes to average the metric over, such as `seed`.
    #[serde(default)]
    over: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Goal {
    Max,
    Min,
}

struct Group<'a> {
    heading: Heading,
    first: &'a InputEdge,
    values: Vec<f64>,
}

impl Best {
    /// Best first.
    fn ranking<'a>(&self, job: &Job<'a>) -> Result<Vec<Group<'a>>> {
        let results = job.input_edges("results");
        let wires = Vec::from_iter(results.iter().map(|(wire, _)| *wire));
        let mut groups: IndexMap<(usize, String), Group> = IndexMap::new();
        for (wire, metrics) in results {
            let value = metrics.get(&self.metric).with_context(|| {
                let hint = suggest(&self.metric, metrics.keys());
                format!("`{}` has no metric `{}`; {hint}", wire.name, self.metric)
            })?;
            let heading = Heading::of(wire, &wires, "results", &self.over);
            let group = groups.entry((wire.position, heading.name()));
            group.or_insert(Group { heading, first: wire, values: vec![] }).values.push(*value);
        }
        let is_error = ["loss", "rmse"].iter().any(|ending| self.metric.ends_with(ending));
        let sign = if self.goal.map_or(is_error, |goal| goal == Goal::Min) { 1.0 } else { -1.0 };
        let cost = |group: &Group| sign * mean(group.values.iter().copied());
        Ok(groups
            .sorted_by(|_, a, _, b| cost(a).total_cmp(&cost(b)))
            .map(|(_, group)| group)
            .collect())
    }
}

impl Operator for Best {
    fn spec() -> OperatorSpec {
        let inputs = [
            MODEL.list("candidates").or(&[REWARD_MODEL, TABLE, INDEX]),
            TABLE.list("results").or(&[MODEL, REWARD_MODEL]),
        ];
        let outputs = [
            ArtifactKind::AS_GIVEN.output("best"),
            OutputPort { is_summary: true, ..TABLE.output("ranking") },
        ];
        OperatorSpec { gathers: true, ..OperatorSpec::new("select.best", inputs, outputs) }
    }

    fn check(&self, checker: &mut ParamChecker) {
        arm_groups::check(checker, &self.over, &["place", "results", "mean", "runs", "spread"]);
        let Some((candidates, results)) = checker.axes("candidates").zip(checker.axes("results"))
        else {
            return;
        };
        if candidates.len() != results.len() {
            let message =
                format!("`candidates` lists {}, and `results` {}", candidates.len(), results.len());
            return checker.fail_input(
                "results",
                message,
                "list one result for each candidate, in the same order",
            );
        }
        let mut pairs = candidates.iter().zip(&results);
        if let Some(axis) =
            pairs.find_map(|(own, judged)| own.iter().find(|axis| !judged.contains(axis)))
        {
            let message = format!("the candidates differ in `{axis}`, and these results do not");
            checker.fail_input(
                "results",
                message,
                "name the stage that evaluates each candidate, and not one that has gathered them",
            );
        }
    }

    fn reads_metric(&self) -> Option<(&'static str, &str)> {
        Some(("results", &self.metric))
    }

    fn is_trivial(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let ranking = self.ranking(job)?;
        let Group { first: result, values, .. } = &ranking[0];
        let belongs = |wire: &&InputEdge| {
            let agrees = |own: &Setting| {
                result.gathered.get(&own.axis).is_some_and(|other| other.label == own.label)
            };
            wire.position == result.position && wire.gathered.0.iter().all(agrees)
        };
        let winner = job.input_edges("candidates").into_iter().map(|(wire, _)| wire).find(belongs);
        let winner = winner.with_context(|| {
            format!("`{}` is best, and no candidate has its values", result.name)
        })?;
        job.forward_input("best", winner);
        job.metric(&self.metric, mean(values.iter().copied()));

        let rows = ranking.iter().zip(1..).map(|(Group { heading, values, .. }, place)| {
            let mut row = to_row(json!({"place": place}))?;
            row.extend(heading.columns.clone());
            row.insert("mean".to_owned(), mean(values.iter().copied()).into());
            let spread = json!({"runs": values.len(), "spread": variance(values).sqrt()});
            if self.over.is_empty() { Ok(row) } else { cell::with(&row, spread) }
        });
        job.write("ranking", rows).map(drop)
    }
}
