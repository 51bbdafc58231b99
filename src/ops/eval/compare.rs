//! `eval.compare` tabulates mean scores, with confidence intervals and differences from a baseline.

use indexmap::IndexMap;

use crate::engine::{InputEdge, OutputPort};
use crate::ops::eval::arm_groups::{self, GroupLabel};
use crate::ops::prelude::*;
use crate::pipeline::reference::matches_label;
use crate::statistics::{
    Estimate, estimate_across_runs, estimate_mean, mean, student_interval, variance,
};
use crate::table::Table;
use crate::table::row_key::{self, RowKey};
use crate::text::{counted, suggest};

/// Compares the means of groups, with 95% intervals and paired differences from a baseline.
///
/// A group is one input, one arm and one value of `by`, with a name such as `eval_sft/single` or
/// `lr=0.001/single`. The rows of each problem are averaged first. `relative` is the difference
/// divided by the baseline's mean, unless that is 0. `tunegraph run` prints the table.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EvalCompare {
    /// The column to average. Defaults to `correct` if every input has it, and otherwise to `score`.
    column: Option<String>,
    /// The columns that identify a problem, to pair rows. The default is as in `data.exclude`.
    on: Vec<String>,
    /// The columns that divide an input into groups. Defaults to `strategy` if the input has it.
    by: Option<Vec<String>>,
    /// A group's name, one part of a name, or `best` for the highest mean. Defaults to the first group.
    baseline: Option<String>,
    /// The axes to average over, such as `seed`. `spread` is the standard deviation across their
    /// arms, and the intervals include that variation.
    over: Vec<String>,
}

impl Operator for EvalCompare {
    fn spec() -> OperatorSpec {
        let outputs = [OutputPort { is_summary: true, ..TABLE.output("data") }];
        OperatorSpec {
            gathers: true,
            ..OperatorSpec::new("eval.compare", [TABLE.list("results")], outputs)
        }
    }

    fn check(&self, checker: &mut ParamChecker) {
        let output_columns =
            ["results", "n", "runs", "mean", "spread", "difference", "relative", "tokens"];
        arm_groups::check_axes(checker, &self.over, &output_columns);
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let groups = self.read_groups(job)?;
        let baseline_index = self.find_baseline(&groups)?;
        let mut rows = vec![];
        for (index, (name, group)) in groups.iter().enumerate() {
            let baseline = (index != baseline_index).then(|| &groups[baseline_index]);
            rows.push(self.report_group(job, name, group, baseline));
        }
        job.write("data", rows)?;
        Ok(())
    }
}

impl EvalCompare {
    /// Reads every input, and returns the groups by name, in the order in which they first appear.
    fn read_groups(&self, job: &Job) -> Result<IndexMap<String, ScoreGroup>> {
        let tables = job.tables("results");
        let edges: Vec<&InputEdge> =
            job.input_edges("results").into_iter().map(|(edge, _)| edge).collect();
        let score_column = self.score_column(&tables)?;
        let key_columns = row_key::key_columns(&self.on, &tables.iter().collect::<Vec<_>>())?;

        let mut groups: IndexMap<String, ScoreGroup> = IndexMap::new();
        for (table, edge) in tables.iter().zip(&edges) {
            let group_columns = self.group_columns(table, edge)?;
            let arm_label = GroupLabel::new(edge, &edges, &self.over);
            let run = edge
                .gathered
                .filter_axes(|axis| self.over.iter().any(|name| name == axis))
                .to_string();
            table.collect(|row| {
                let mut label = arm_label.clone();
                for name in &group_columns {
                    let value = cell::required(&row, name)?;
                    label.columns.insert(name.clone(), value.clone());
                    label.parts.push(cell::display(value).into_owned());
                }
                let group = groups.entry(label.name()).or_insert_with(|| ScoreGroup {
                    label_columns: label.columns,
                    uses_verifier: row.get("uses_verifier").cloned(),
                    ..ScoreGroup::default()
                });
                match cell::nullable_number(&row, score_column)? {
                    Some(score) => {
                        group.add_score(RowKey::from_row(&row, &key_columns)?, &run, score)
                    }
                    None => group.num_unscored += 1,
                }
                group.tokens.extend(cell::number(&row, "tokens").ok());
                Ok(())
            })?;
        }
        Ok(groups)
    }

    /// Returns `column`, or its default for these tables.
    fn score_column(&self, tables: &[Table]) -> Result<&str> {
        let first_rows = tables.iter().map(Table::first).collect::<Result<Vec<_>>>()?;
        let all_have_correct = first_rows.iter().flatten().all(|row| row.contains_key("correct"));
        let default = if all_have_correct { "correct" } else { "score" };
        Ok(self.column.as_deref().unwrap_or(default))
    }

    /// Returns `by`, or its default for this table, without the names that are already axes of `edge`.
    fn group_columns(&self, table: &Table, edge: &InputEdge) -> Result<Vec<String>> {
        let first_row =
            table.first()?.with_context(|| format!("`{}` has no rows to compare", table.name))?;
        let mut columns = match &self.by {
            Some(by) => by.clone(),
            None if first_row.contains_key("strategy") => vec!["strategy".to_owned()],
            None => vec![],
        };
        columns.retain(|name| edge.gathered.get(name).is_none());
        Ok(columns)
    }

    /// Returns the index of the baseline. A group's whole name is tried first, then a part of a name,
    /// and only then the word `best`.
    fn find_baseline(&self, groups: &IndexMap<String, ScoreGroup>) -> Result<usize> {
        let Some(wanted) = &self.baseline else { return Ok(0) };
        groups
            .get_index_of(wanted)
            .or_else(|| groups.keys().position(|name| name_has_part(name, wanted)))
            .or_else(|| index_of_highest_mean(groups).filter(|_| wanted == "best"))
            .with_context(|| {
                let hint = suggest(wanted, groups.keys());
                format!("`baseline` is `{wanted}`, but no group has that name; {hint}")
            })
    }

    /// Records a group's metrics and notes, and returns its row of the output. `baseline` is `None`
    /// for the baseline itself, whose difference is left empty.
    fn report_group(
        &self,
        job: &mut Job,
        name: &str,
        group: &ScoreGroup,
        baseline: Option<&ScoreGroup>,
    ) -> Result<Row> {
        if group.num_unscored > 0 {
            let rows = counted(group.num_unscored, "row");
            job.note(format!("`{name}` has {rows} with no score, left out"));
        }
        let mut paired = PairedScores::default();
        let mut difference = student_interval(&[]);
        if let Some(baseline) = baseline {
            paired = group.pair_with(baseline);
            difference = group.difference_from(baseline, &paired.differences);
            self.note_partial_overlap(job, name, group, baseline, paired.differences.len());
        }

        let mut row =
            cell::with_columns(&group.label_columns, json!({"n": group.by_problem.len()}))?;
        let mut statistics = Vec::from(group.estimate_mean().named_values("mean"));
        if !self.over.is_empty() {
            row.insert("runs".to_owned(), group.by_run.len().into());
            statistics.push(("spread".to_owned(), variance(&averages(&group.by_run)).sqrt()));
        }
        statistics.extend(difference.named_values("difference"));
        let relative = difference.mean / average(&paired.baseline_scores).abs();
        statistics.push(("relative".to_owned(), relative));
        if !group.tokens.is_empty() {
            statistics.push(("tokens".to_owned(), average(&group.tokens)));
        }

        for (statistic, value) in statistics {
            // A lone group has an empty name, so its metrics have no prefix.
            job.record_metric(format!("{name}/{statistic}").trim_start_matches('/'), value);
            row.insert(statistic, value.into());
        }
        if let Some(uses_verifier) = &group.uses_verifier {
            row.insert("uses_verifier".to_owned(), uses_verifier.clone());
        }
        Ok(row)
    }

    /// Warns if a group and the baseline were not scored on the same problems.
    fn note_partial_overlap(
        &self,
        job: &mut Job,
        name: &str,
        group: &ScoreGroup,
        baseline: &ScoreGroup,
        num_shared: usize,
    ) {
        // `by` may divide the problems themselves, and then no overlap is expected.
        if self.by.is_some() && num_shared == 0 {
            return;
        }
        let num_problems = group.by_problem.len();
        if num_shared < num_problems.max(baseline.by_problem.len()) {
            job.note(format!(
                "`{name}` shares {num_shared} of its {num_problems} problems with the baseline, \
                 and its difference is on those"
            ));
        }
    }
}

/// Returns whether `wanted` is one of the parts of a group's name. In a part such as `lr=0.001`, the
/// value may be spelt in another way, such as `1e-3`.
fn name_has_part(name: &str, wanted: &str) -> bool {
    name.split('/').any(|part| match (wanted.split_once('='), part.split_once('=')) {
        (Some((wanted_axis, wanted_value)), Some((axis, value))) => {
            wanted_axis == axis && matches_label(wanted_value, value)
        }
        _ => part == wanted,
    })
}

/// Returns the first group with the highest mean. A group with no mean comes last.
fn index_of_highest_mean(groups: &IndexMap<String, ScoreGroup>) -> Option<usize> {
    let cost = |index: usize| {
        let mean = groups[index].estimate_mean().mean;
        if mean.is_finite() { -mean } else { f64::MAX }
    };
    (0..groups.len()).min_by(|&a, &b| cost(a).total_cmp(&cost(b)))
}

/// The scores behind one row of the comparison. Every score is in both `by_problem` and `by_run`.
#[derive(Default)]
struct ScoreGroup {
    label_columns: Row,
    by_problem: IndexMap<RowKey, Vec<f64>>,
    /// A run is one combination of values on the axes of `over`, such as one seed.
    by_run: IndexMap<String, Vec<f64>>,
    num_unscored: usize,
    /// This holds the `tokens` of each row that has that column.
    tokens: Vec<f64>,
    /// This is copied to the output from the group's first row.
    uses_verifier: Option<Value>,
}

/// A comparison of a group with the baseline. Both lists have one entry for each shared problem.
#[derive(Default)]
struct PairedScores {
    /// Each is the group's mean score on a problem minus the baseline's.
    differences: Vec<f64>,
    baseline_scores: Vec<f64>,
}

impl ScoreGroup {
    fn add_score(&mut self, problem: RowKey, run: &str, score: f64) {
        self.by_problem.entry(problem).or_default().push(score);
        self.by_run.entry(run.to_owned()).or_default().push(score);
    }

    /// Returns the mean over the problems. With several runs, the interval is widened to include the
    /// variation between them.
    fn estimate_mean(&self) -> Estimate {
        let problem_means = averages(&self.by_problem);
        let run_means = averages(&self.by_run);
        let over_problems = estimate_mean(&problem_means);
        if run_means.len() < 2 {
            return over_problems;
        }
        let over_runs = estimate_across_runs(&problem_means, &[&run_means]);
        let low = over_problems.low.min(over_runs.low);
        let high = over_problems.high.max(over_runs.high);
        Estimate { low, high, ..over_problems }.clamp_if_proportions(&problem_means)
    }

    fn pair_with(&self, baseline: &Self) -> PairedScores {
        let mut paired = PairedScores::default();
        for (problem, scores) in &self.by_problem {
            let Some(baseline_scores) = baseline.by_problem.get(problem) else { continue };
            let baseline_score = average(baseline_scores);
            paired.differences.push(average(scores) - baseline_score);
            paired.baseline_scores.push(baseline_score);
        }
        paired
    }

    /// Returns the mean of the `differences` by problem, with its interval. If both groups have the
    /// same runs, those are paired too. Otherwise the variation between the runs of each group counts.
    fn difference_from(&self, baseline: &Self, differences: &[f64]) -> Estimate {
        let run_differences: Option<Vec<f64>> = (self.by_run.iter())
            .map(|(run, scores)| Some(average(scores) - average(baseline.by_run.get(run)?)))
            .collect();
        match run_differences {
            Some(runs) if runs.len() == baseline.by_run.len() => {
                estimate_across_runs(differences, &[&runs])
            }
            _ => estimate_across_runs(
                differences,
                &[&averages(&self.by_run), &averages(&baseline.by_run)],
            ),
        }
    }
}

fn average(values: &[f64]) -> f64 {
    mean(values.iter().copied())
}

fn averages<K>(scores: &IndexMap<K, Vec<f64>>) -> Vec<f64> {
    scores.values().map(|values| average(values)).collect()
}
