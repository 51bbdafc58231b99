use crate::inference::load;
use crate::ops::prelude::*;
use crate::statistics::{mean, variance};
use crate::table::identity;
use crate::table::split::assign_parts;
use crate::tasks::qa::benefit::{Answered, GATE, both_scores, evidence};
use crate::tasks::qa::benefit_predictor::Predictor;
use crate::train::ridge::FOLDS;

/// Fits a gate that predicts how much a search will add to an answer's score, for `qa.confidence` and `qa.system`.
///
/// `direct` has `question`, `completion`, `logprob` and `score`, and `searched` has `score` for the same questions. Use
/// questions that the generator was not trained on. It is a ridge regression on the frozen `model`'s states and the answer's
/// probability. `log` has each penalty's cross-validated fit, and the metrics `pearson`, `rmse` and `r2` are the best one's.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Gate {
    /// The columns that pair rows. Unset, they are chosen as in `data.exclude`.
    on: Vec<String>,
}

impl Operator for Gate {
    fn spec() -> OperatorSpec {
        let inputs = [MODEL.input("model"), TABLE.input("direct"), TABLE.input("searched")];
        OperatorSpec::new("train.gate", inputs, [GATE.output("gate"), TABLE.output("log")])
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (direct, searched) = (job.table("direct")?, job.table("searched")?);
        let on = identity::columns(&self.on, &[&direct, &searched])?;
        let answers = direct.collect(|row| Answered::of(&row))?;
        let folds =
            assign_parts(&direct, &[1.0 / FOLDS as f64; FOLDS], &on, &[], job.seed("folds")?)?;
        let rows = answers.iter().zip(both_scores(&direct, &searched, &on)?).zip(folds);
        let (usable, outcomes): (Vec<_>, Vec<_>) = rows
            .filter_map(|((answer, scores), fold)| {
                let (direct, searched) = scores?;
                Some((answer.as_ref()?, (searched - direct, fold)))
            })
            .unzip();
        ensure!(
            (0..FOLDS).all(|fold| outcomes.iter().any(|outcome| outcome.1 == fold)),
            "`{}` has too few questions with a `logprob` and both scores; a gate needs hundreds",
            direct.name
        );

        let known = evidence(job, &load::model(job, "model")?, &usable)?.into_iter().zip(&outcomes);
        let rows =
            Vec::from_iter(known.map(|(evidence, &(benefit, fold))| (evidence, benefit, fold)));
        let (predictor, trials) = Predictor::fit(&rows);
        let benefits = Vec::from_iter(outcomes.iter().map(|outcome| outcome.0));
        for (name, value) in to_row(&trials[0])? {
            job.metric(name, value.as_f64().unwrap_or(f64::NAN));
        }
        job.metric("baseline_rmse", variance(&benefits).sqrt());
        job.metric("benefit", mean(benefits));
        job.dropped(answers.len() - usable.len(), "with no score or no `logprob`");
        job.write("log", trials.iter().map(to_row))?;
        predictor.write(&job.folder("gate")?)?;
        job.inherit("gate", "model", |_| true)
    }
}
