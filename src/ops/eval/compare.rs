//! `eval.compare` tabulates mean scores, with confidence intervals and differences from a baseline.

use indexmap::IndexMap;

use crate::engine::{InputEdge, OutputPort};
use crate::ops::eval::arm_groups::{self, GroupLabel};
use crate::ops::eval::score_group::{PairedScores, ScoreGroup};
use crate::ops::prelude::*;
use crate::pipeline::reference::matches_label;
use crate::statistics::{mean, student_interval, variance};
use crate::table::Table;
use crate::table::group_names::GroupNames;
use crate::table::row_key::{self, CONTEXT_COLUMNS, RowKey};
use crate::text::{counted, quoted, suggest};

const OUTPUT_COLUMNS: [&str; 8] =
    ["results", "n", "runs", "mean", "spread", "difference", "relative", "tokens"];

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
            version: 2,
            gathers: true,
            ..OperatorSpec::new("eval.compare", [TABLE.list("results")], outputs)
        }
    }

    fn check(&self, checker: &mut ParamChecker) {
        arm_groups::check_axes(checker, &self.over, &OUTPUT_COLUMNS);
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let groups = self.read_groups(job)?;
        let baseline_index = self.find_baseline(job, &groups)?;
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

        // Arms that are averaged over may well differ in their prompts.
        let checks_context = self.on.is_empty() && self.over.is_empty();
        let mut names = GroupNames::default();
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
                    let is_taken = OUTPUT_COLUMNS.contains(&&**name);
                    let column = if is_taken { format!("by_{name}") } else { name.clone() };
                    label.columns.insert(column, value.clone());
                    let text = cell::display(value);
                    label.parts.push(if text.is_empty() { "(blank)" } else { &text }.to_owned());
                }
                let group = groups.entry(names.of_values(&label.parts)?).or_insert_with(|| {
                    ScoreGroup::new(label.columns, row.get("uses_verifier").cloned())
                });
                match cell::nullable_number(&row, score_column)? {
                    Some(score) => {
                        let prompt = checks_context
                            .then(|| RowKey::from_exact_values(&row, CONTEXT_COLUMNS));
                        group.add_score(RowKey::from_row(&row, &key_columns)?, prompt, &run, score)
                    }
                    None => group.num_unscored += 1,
                }
                if let Some(Ok(tokens)) = row.get("tokens").map(|_| cell::number(&row, "tokens")) {
                    group.tokens.add(tokens);
                }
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
    fn find_baseline(&self, job: &Job, groups: &IndexMap<String, ScoreGroup>) -> Result<usize> {
        let Some(wanted) = &self.baseline else { return Ok(0) };
        let by_part = || {
            let mut matching = groups.keys().filter(|name| name_has_part(name, wanted));
            let first = matching.next()?;
            if matching.next().is_some() {
                job.note(format!(
                    "several groups match `{wanted}`, and the baseline of all is `{first}`"
                ));
            }
            groups.get_index_of(first)
        };
        groups
            .get_index_of(wanted)
            .or_else(by_part)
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
        if group.num_merged > 0 {
            job.note(format!(
                "in {}, the problem counts as another row's, although one of {} differs; if they are \
                 two problems, set `on`",
                counted(group.num_merged, "row"),
                quoted(CONTEXT_COLUMNS)
            ));
        }
        let mut paired = PairedScores::default();
        let mut difference = student_interval(&[]);
        if let Some(baseline) = baseline {
            paired = group.pair_with(baseline);
            difference = group.difference_from(baseline, &paired);
            self.note_partial_overlap(job, name, group, baseline, paired.scores.len());
        }

        let mut row = cell::with_columns(&group.label_columns, json!({"n": group.num_problems()}))?;
        let mut statistics = Vec::from(group.estimate_mean().named_values("mean"));
        if !self.over.is_empty() {
            row.insert("runs".to_owned(), group.run_means().len().into());
            statistics.push(("spread".to_owned(), variance(&group.run_means()).sqrt()));
        }
        statistics.extend(difference.named_values("difference"));
        let relative = difference.mean / mean(paired.baseline_scores).abs();
        statistics.push(("relative".to_owned(), relative));
        if group.tokens.count > 0 {
            statistics.push(("tokens".to_owned(), group.tokens.mean()));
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
        let num_problems = group.num_problems();
        if num_shared < num_problems.max(baseline.num_problems()) {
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
