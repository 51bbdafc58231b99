//! `eval.threshold_sweep` chooses the confidence threshold below which a QA system searches.

use std::collections::HashSet;

use crate::engine::OutputPort;
use crate::ops::prelude::*;
use crate::statistics::{Estimate, estimate_difference, estimate_mean};
use crate::table::Table;
use crate::table::row_key::{self, RowKey};
use crate::table::split::assign_parts;
use crate::tasks::qa::benefit::{PairedScores, paired_scores};
use crate::tasks::qa::threshold::{self, ALWAYS_SEARCH, OperatingPoint, ScoredQuestion};
use crate::text::counted;

/// Trades accuracy against search rate, for a gate that searches below a `confidence` threshold.
///
/// `direct` needs `confidence` and `score`, and `searched` needs `score` for the same questions.
/// `data` is the curve over all questions, with a row for each `gate` (given, random, oracle) and
/// `threshold`. A null threshold always searches. `choice` and the metrics describe the threshold
/// that did best on the validation questions, and are measured on the other questions. `gain` is the
/// improvement over a random gate at the same search rate, paired by question.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EvalThresholdSweep {
    /// The thresholds to try. Defaults to those that search 0%, 5%, … 95% of the validation questions.
    thresholds: Vec<f64>,
    /// The columns that identify a question, to pair rows. The default is as in `data.exclude`.
    on: Vec<String>,
    /// The largest fraction of the validation questions that the chosen threshold may search.
    #[schemars(range(min = 0, max = 1))]
    max_search_rate: f64,
    /// The fraction of the questions that the threshold is chosen on.
    #[schemars(extend("exclusiveMinimum" = 0, "exclusiveMaximum" = 1))]
    validation: f64,
    /// The lowest score that counts as a correct answer in `auroc`.
    right_from: f64,
}

impl Default for EvalThresholdSweep {
    fn default() -> Self {
        Self {
            thresholds: vec![],
            on: vec![],
            max_search_rate: 1.0,
            validation: 0.3,
            right_from: 0.5,
        }
    }
}

/// The questions that have both scores, split into those that choose the threshold and those that
/// test it. Neither part is empty.
#[derive(Default)]
struct QuestionSplit {
    all: Vec<ScoredQuestion>,
    validation: Vec<ScoredQuestion>,
    test: Vec<ScoredQuestion>,
    /// This counts the questions that were left out because a score is missing.
    num_unscored: usize,
}

impl Operator for EvalThresholdSweep {
    fn spec() -> OperatorSpec {
        let spec = OperatorSpec::new(
            "eval.threshold_sweep",
            [TABLE.input("direct"), TABLE.input("searched")],
            [TABLE.output("data"), OutputPort { is_summary: true, ..TABLE.output("choice") }],
        );
        OperatorSpec { version: 2, ..spec }
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let questions = self.split_questions(job)?;
        let thresholds = self.thresholds_to_try(&questions.validation);

        let validation_curve = sweep(&questions.validation, &thresholds);
        let chosen = threshold::best_within_budget(&validation_curve, self.max_search_rate)
            .unwrap_or_else(|| {
                job.note(
                    "every threshold searches more than `max_search_rate`, \
                     so the lowest was chosen",
                );
                &validation_curve[0]
            });
        let choice = self.evaluate_choice(job, &questions, chosen)?;

        job.write("data", curve_rows(&sweep(&questions.all, &thresholds)))?;
        job.write("choice", [Ok(choice)])?;
        job.record_dropped(questions.num_unscored, "with no score");
        let num_unusable = questions.all.iter().filter(|case| case.confidence.is_none()).count();
        job.record_metric("unusable", num_unusable as f64);
        if num_unusable > 0 {
            let questions = counted(num_unusable, "question");
            job.note(format!("{questions} had no confidence, which counts as a search"));
        }
        Ok(())
    }
}

impl EvalThresholdSweep {
    fn split_questions(&self, job: &Job) -> Result<QuestionSplit> {
        let direct = job.table("direct")?;
        let searched = job.table("searched")?;
        let key_columns = row_key::key_columns(&self.on, &[&direct, &searched])?;
        let cases = read_questions(&direct, &searched, &key_columns)?;
        let questions: HashSet<RowKey> =
            direct.map(|row| RowKey::from_row(&row, &key_columns))?.collect::<Result<_>>()?;
        if questions.len() < cases.len() {
            job.note(format!(
                "the {} rows are {}, so the intervals, which take rows to be independent, are too narrow",
                cases.len(),
                counted(questions.len(), "question")
            ));
        }
        let shares = [self.validation, 1.0 - self.validation];
        let parts = assign_parts(&direct, &shares, &key_columns, &[], job.seed("validation")?)?;

        let mut split = QuestionSplit::default();
        for (case, part) in cases.into_iter().zip(parts) {
            let Some(case) = case else {
                split.num_unscored += 1;
                continue;
            };
            split.all.push(case);
            match part {
                0 => split.validation.push(case),
                _ => split.test.push(case),
            }
        }
        ensure!(
            !split.validation.is_empty() && !split.test.is_empty(),
            "`{}` has too few graded questions to choose on some and report on others; \
             add more, or change `validation`",
            direct.name
        );
        Ok(split)
    }

    /// Returns distinct thresholds in rising order. The last one always searches.
    fn thresholds_to_try(&self, validation: &[ScoredQuestion]) -> Vec<f64> {
        let mut thresholds = if self.thresholds.is_empty() {
            threshold::even_thresholds(validation)
        } else {
            self.thresholds.clone()
        };
        thresholds.push(ALWAYS_SEARCH);
        thresholds.sort_by(f64::total_cmp);
        thresholds.dedup();
        thresholds
    }

    /// Measures the threshold of `chosen`, a point of the validation curve, on the test questions.
    /// Records the stage's metrics, and returns the row of the output `choice`.
    fn evaluate_choice(
        &self,
        job: &mut Job,
        questions: &QuestionSplit,
        chosen: &OperatingPoint,
    ) -> Result<Row> {
        let test = &questions.test;
        let OperatingPoint { threshold, search_rate, accuracy, random, oracle, gain } =
            threshold::evaluate_threshold(test, chosen.threshold);
        let auroc = threshold::auroc(test, self.right_from);
        let choice = row_with_estimates(
            json!({"threshold": threshold, "n": test.len(), "search_rate": search_rate}),
            [("accuracy", accuracy), ("gain", gain), ("auroc", auroc)],
        )?;

        let direct_scores: Vec<f64> = test.iter().map(|case| case.direct).collect();
        let searched_scores: Vec<f64> = test.iter().map(|case| case.searched).collect();
        let other_metrics = row_with_estimates(
            json!({
                "efficiency": 1.0 - search_rate,
                "validation/n": questions.validation.len(),
                "validation/search_rate": chosen.search_rate,
                "validation/accuracy": chosen.accuracy.mean,
            }),
            [
                ("random/accuracy", random),
                ("oracle/accuracy", oracle),
                ("never/accuracy", estimate_mean(&direct_scores)),
                ("always/accuracy", estimate_mean(&searched_scores)),
                ("always/gain", estimate_difference(&searched_scores, &direct_scores)),
            ],
        )?;
        for (name, value) in choice.iter().chain(&other_metrics) {
            job.record_metric(name, value.as_f64().unwrap_or(f64::NAN));
        }
        Ok(choice)
    }
}

/// Returns an entry for each row of `direct`, which is `None` if either of its scores is missing.
fn read_questions(
    direct: &Table,
    searched: &Table,
    key_columns: &[String],
) -> Result<Vec<Option<ScoredQuestion>>> {
    let scores = paired_scores(direct, searched, key_columns)?;
    let confidences = direct.collect(|row| cell::nullable_number(&row, "confidence"))?;
    let cases = scores.into_iter().zip(confidences).map(|(scores, confidence)| {
        let PairedScores { direct, searched } = scores?;
        Some(ScoredQuestion { confidence, direct, searched })
    });
    Ok(cases.collect())
}

fn sweep(questions: &[ScoredQuestion], thresholds: &[f64]) -> Vec<OperatingPoint> {
    thresholds
        .iter()
        .map(|&threshold| threshold::evaluate_threshold(questions, threshold))
        .collect()
}

/// Returns the rows of the output `data`: the curves of the given, random and oracle gates.
fn curve_rows(points: &[OperatingPoint]) -> Vec<Result<Row>> {
    let row = |gate: &str, point: &OperatingPoint, accuracy: Estimate| {
        let columns = json!({
            "gate": gate,
            "threshold": point.threshold,
            "search_rate": point.search_rate,
            "efficiency": 1.0 - point.search_rate,
        });
        row_with_estimates(columns, [("accuracy", accuracy)])
    };
    let given = points.iter().map(|point| row("given", point, point.accuracy));
    let random = points.iter().map(|point| row("random", point, point.random));
    let oracle = points.iter().map(|point| row("oracle", point, point.oracle));
    given.chain(random).chain(oracle).collect()
}

/// Returns `columns`, followed by `NAME`, `NAME_low` and `NAME_high` for each named estimate.
fn row_with_estimates<const N: usize>(
    columns: Value,
    estimates: [(&str, Estimate); N],
) -> Result<Row> {
    let mut row = to_row(columns)?;
    for (name, estimate) in estimates {
        row.extend(estimate.columns(name));
    }
    Ok(row)
}
