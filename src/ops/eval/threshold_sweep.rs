use crate::engine::OutputPort;
use crate::ops::prelude::*;
use crate::statistics::{Estimate, estimate, student_interval};
use crate::table::Table;
use crate::table::identity;
use crate::table::split::assign_parts;
use crate::tasks::qa::benefit::both_scores;
use crate::tasks::qa::threshold::{self, ALWAYS, Case, Point};
use crate::text::counted;

/// Weighs accuracy against searches, for a gate that searches when `confidence` is below a threshold.
///
/// `direct` has `confidence` and `score`, and `searched` has `score` for the same questions. The curve is over
/// all of them, with a row for each `gate` (given, random, oracle) and `threshold`; a null threshold always
/// searches. `choice` and the metrics are for the threshold that did best on the validation questions, and are
/// measured on the rest. `gain` is over the random gate at the same search rate, paired by question.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ThresholdSweep {
    /// Unset, they are those that search 0%, 5%, … 95% of the validation questions.
    thresholds: Vec<f64>,
    /// The columns that pair rows. Unset, they are chosen as in `data.exclude`.
    on: Vec<String>,
    /// The choice may search at most this share of the validation questions.
    #[schemars(range(min = 0, max = 1))]
    max_search_rate: f64,
    /// The share of the questions that the threshold is chosen on.
    #[schemars(extend("exclusiveMinimum" = 0, "exclusiveMaximum" = 1))]
    validation: f64,
    /// For `auroc`: the least score of an answer that counts as right.
    right_from: f64,
}

impl Default for ThresholdSweep {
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

/// One for each row of `direct`, unless a grader gave it no score.
fn cases(direct: &Table, searched: &Table, on: &[String]) -> Result<Vec<Option<Case>>> {
    let scores = both_scores(direct, searched, on)?;
    let confidences = direct.collect(|row| cell::nullable_number(&row, "confidence"))?;
    let case = |(both, confidence): (Option<(f64, f64)>, _)| {
        both.map(|(direct, searched)| Case { confidence, direct, searched })
    };
    Ok(scores.into_iter().zip(confidences).map(case).collect())
}

fn with_estimates<const N: usize>(row: Value, estimates: [(&str, Estimate); N]) -> Result<Row> {
    let figures = estimates.into_iter().flat_map(|(name, estimate)| estimate.named(name));
    Ok(to_row(row)?.into_iter().chain(figures.map(|(name, value)| (name, value.into()))).collect())
}

fn curve(points: &[Point]) -> Vec<Result<Row>> {
    let rows = ["given", "random", "oracle"].into_iter().enumerate().flat_map(|(index, gate)| {
        points.iter().map(move |point| {
            let Point { threshold, search_rate, accuracy, random, oracle, .. } = *point;
            let row = json!({
                "gate": gate,
                "threshold": threshold,
                "search_rate": search_rate,
                "efficiency": 1.0 - search_rate,
            });
            with_estimates(row, [("accuracy", [accuracy, random, oracle][index])])
        })
    });
    rows.collect()
}

impl Operator for ThresholdSweep {
    fn spec() -> OperatorSpec {
        OperatorSpec::new(
            "eval.threshold_sweep",
            [TABLE.input("direct"), TABLE.input("searched")],
            [TABLE.output("data"), OutputPort { is_summary: true, ..TABLE.output("choice") }],
        )
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (direct, searched) = (job.table("direct")?, job.table("searched")?);
        let on = identity::columns(&self.on, &[&direct, &searched])?;
        let cases = cases(&direct, &searched, &on)?;
        let shares = [self.validation, 1.0 - self.validation];
        let parts = assign_parts(&direct, &shares, &on, &[], job.seed("validation")?)?;
        let [validation, test] = [0, 1].map(|wanted| {
            Vec::from_iter(
                cases
                    .iter()
                    .zip(&parts)
                    .filter_map(|(case, &part)| case.filter(|_| part == wanted)),
            )
        });
        ensure!(
            !validation.is_empty() && !test.is_empty(),
            "`{}` has too few graded questions to choose on some and report on others; \
             add more, or change `validation`",
            direct.name
        );
        let all = Vec::from_iter(cases.iter().flatten().copied());

        let mut thresholds = match self.thresholds.is_empty() {
            true => threshold::even_thresholds(&validation),
            false => self.thresholds.clone(),
        };
        thresholds.push(ALWAYS);
        thresholds.sort_by(f64::total_cmp);
        thresholds.dedup();
        let points = |cases: &[Case]| {
            Vec::from_iter(thresholds.iter().map(|&at| threshold::point(cases, at)))
        };
        let tried = points(&validation);
        let chosen = threshold::choose(&tried, self.max_search_rate).unwrap_or_else(|| {
            job.note(
                "every threshold searches more than `max_search_rate`, so the lowest was chosen",
            );
            &tried[0]
        });

        let Point { threshold, search_rate, accuracy, random, oracle, gain } =
            threshold::point(&test, chosen.threshold);
        let auroc = threshold::auroc(&test, self.right_from);
        let choice = with_estimates(
            json!({"threshold": threshold, "n": test.len(), "search_rate": search_rate}),
            [("accuracy", accuracy), ("gain", gain), ("auroc", auroc)],
        )?;
        let of_test = |figure: fn(&Case) -> f64| Vec::from_iter(test.iter().map(figure));
        let others = with_estimates(
            json!({
                "efficiency": 1.0 - search_rate,
                "validation/n": validation.len(),
                "validation/search_rate": chosen.search_rate,
                "validation/accuracy": chosen.accuracy.mean,
            }),
            [
                ("random/accuracy", random),
                ("oracle/accuracy", oracle),
                ("never/accuracy", estimate(&of_test(|case| case.direct))),
                ("always/accuracy", estimate(&of_test(|case| case.searched))),
                ("always/gain", student_interval(&of_test(Case::benefit))),
            ],
        )?;
        for (name, value) in choice.iter().chain(&others) {
            job.metric(name, value.as_f64().unwrap_or(f64::NAN));
        }
        job.write("data", curve(&points(&all)))?;
        job.write("choice", [Ok(choice)])?;
        job.dropped(cases.len() - all.len(), "with no score");
        let unsure = all.iter().filter(|case| case.confidence.is_none()).count();
        job.metric("unusable", unsure as f64);
        if unsure > 0 {
            job.note(format!("{} had no confidence, and so a search", counted(unsure, "question")));
        }
        Ok(())
    }
}
