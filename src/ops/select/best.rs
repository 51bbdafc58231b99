//! `select.best` picks the winner of a sweep, so that later stages can use it.

use indexmap::IndexMap;

use crate::engine::{InputEdge, OutputPort};
use crate::ops::eval::arm_groups::{self, GroupLabel};
use crate::ops::prelude::*;
use crate::ops::search::searcher::INDEX;
use crate::pipeline::reference::AxisSetting;
use crate::statistics::{mean, variance};
use crate::text::suggest;

/// Outputs the candidate whose result has the best `metric`, and ranks all the candidates.
///
/// A candidate is matched with the result that has the same position in its list and the same axis
/// values. The first candidate wins a tie. With `over`, the output is the winning group's first arm,
/// and not its highest-scoring one.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SelectBest {
    /// A metric of the stages in `results`, such as `score`, `single/accuracy` or `validation_loss`.
    #[schemars(length(min = 1))]
    metric: String,
    /// Defaults to `min` for a metric that ends in `loss`, `rmse`, `perplexity` or `bits_per_byte`, and otherwise to `max`.
    #[serde(default)]
    goal: Option<MetricGoal>,
    /// The axes to average the metric over, such as `seed`.
    #[serde(default)]
    over: Vec<String>,
}

/// Whether a higher or a lower value of a metric is better.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum MetricGoal {
    Max,
    Min,
}

/// The results that differ only in the axes of `over`, and are therefore ranked as one.
struct RankedGroup<'a> {
    label: GroupLabel,
    first_result: &'a InputEdge,
    /// This has the metric of each result in the group, and is never empty.
    values: Vec<f64>,
}

impl RankedGroup<'_> {
    fn mean_value(&self) -> f64 {
        mean(self.values.iter().copied())
    }
}

impl Operator for SelectBest {
    fn spec() -> OperatorSpec {
        let inputs = [
            MODEL.list("candidates").or(&[REWARD_MODEL, TABLE, INDEX]),
            TABLE.list("results").or(&[MODEL, REWARD_MODEL]),
        ];
        let outputs = [
            ArtifactKind::AS_GIVEN.output("best"),
            OutputPort { is_summary: true, ..TABLE.output("ranking") },
        ];
        OperatorSpec {
            version: 2,
            gathers: true,
            ..OperatorSpec::new("select.best", inputs, outputs)
        }
    }

    /// Version 1 chose the highest perplexity by default.
    fn unchanged_since(&self, _: &dyn Fn(&str) -> bool) -> Option<u32> {
        (self.goal.is_some() || !self.is_perplexity()).then_some(1)
    }

    fn check(&self, checker: &mut ParamChecker) {
        let output_columns = ["place", "results", "mean", "runs", "spread"];
        arm_groups::check_axes(checker, &self.over, &output_columns);
        check_results_match_candidates(checker);
    }

    fn reads_metric(&self) -> Option<(&'static str, &str)> {
        Some(("results", &self.metric))
    }

    fn is_trivial(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let ranking = self.rank_results(job)?;
        let best = &ranking[0];
        let winner = find_candidate(job, best.first_result)?;
        job.forward_input("best", winner);
        job.record_metric(&self.metric, best.mean_value());

        let rows = ranking.iter().zip(1..).map(|(group, place)| self.ranking_row(group, place));
        job.write("ranking", rows)?;
        Ok(())
    }
}

impl SelectBest {
    /// Groups the results, and returns the groups with the best one first.
    fn rank_results<'a>(&self, job: &Job<'a>) -> Result<Vec<RankedGroup<'a>>> {
        let results = job.input_edges("results");
        let edges: Vec<&InputEdge> = results.iter().map(|(edge, _)| *edge).collect();
        let mut groups: IndexMap<(usize, String), RankedGroup> = IndexMap::new();
        for (edge, metrics) in results {
            let value = metrics.get(&self.metric).with_context(|| {
                let hint = suggest(&self.metric, metrics.keys());
                format!("`{}` has no metric `{}`; {hint}", edge.name, self.metric)
            })?;
            let label = GroupLabel::new(edge, &edges, &self.over);
            let group = groups.entry((edge.position, label.name())).or_insert(RankedGroup {
                label,
                first_result: edge,
                values: vec![],
            });
            group.values.push(*value);
        }

        let sign = if self.is_lower_better() { 1.0 } else { -1.0 };
        let cost = |group: &RankedGroup| sign * group.mean_value();
        let mut ranking: Vec<RankedGroup> = groups.into_values().collect();
        // The sort is stable, so the first group wins a tie.
        ranking.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
        Ok(ranking)
    }

    fn is_lower_better(&self) -> bool {
        match self.goal {
            Some(goal) => goal == MetricGoal::Min,
            None => {
                self.metric.ends_with("loss")
                    || self.metric.ends_with("rmse")
                    || self.is_perplexity()
            }
        }
    }

    fn is_perplexity(&self) -> bool {
        self.metric.ends_with("perplexity") || self.metric.ends_with("bits_per_byte")
    }

    fn ranking_row(&self, group: &RankedGroup, place: usize) -> Result<Row> {
        let mut row = to_row(json!({"place": place}))?;
        row.extend(group.label.columns.clone());
        row.insert("mean".to_owned(), group.mean_value().into());
        if self.over.is_empty() {
            return Ok(row);
        }
        let spread = variance(&group.values).sqrt();
        cell::with_columns(&row, json!({"runs": group.values.len(), "spread": spread}))
    }
}

/// Returns the candidate that has the same position and axis values as `result`.
fn find_candidate<'a>(job: &Job<'a>, result: &InputEdge) -> Result<&'a InputEdge> {
    let result_agrees = |setting: &AxisSetting| {
        result.gathered.get(&setting.axis).is_some_and(|other| other.label == setting.label)
    };
    let mut candidates = job.input_edges("candidates").into_iter().map(|(edge, _)| edge);
    candidates
        .find(|edge| edge.position == result.position && edge.gathered.0.iter().all(result_agrees))
        .with_context(|| {
            format!("`{}` is the best result, but no candidate has its axis values", result.name)
        })
}

/// Reports results that cannot be matched one to one with the candidates.
fn check_results_match_candidates(checker: &mut ParamChecker) {
    let Some(candidates) = checker.gathered_axes("candidates") else { return };
    let Some(results) = checker.gathered_axes("results") else { return };
    if candidates.len() != results.len() {
        return checker.fail_input(
            "results",
            format!("`candidates` lists {}, and `results` {}", candidates.len(), results.len()),
            "list one result for each candidate, in the same order",
        );
    }
    for (candidate_axes, result_axes) in candidates.iter().zip(&results) {
        if let Some(axis) = candidate_axes.iter().find(|axis| !result_axes.contains(axis)) {
            return checker.fail_input(
                "results",
                format!("the candidates differ in `{axis}`, and these results do not"),
                "name the stage that evaluates each candidate, and not one that has gathered them",
            );
        }
    }
}
