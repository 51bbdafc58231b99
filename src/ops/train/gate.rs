//! `train.gate` fits a regression that predicts whether a search will improve an answer.

use crate::inference::load;
use crate::ops::prelude::*;
use crate::statistics::{mean, variance};
use crate::table::row_key;
use crate::table::split::assign_parts;
use crate::tasks::qa::benefit::{DirectAnswer, GATE, paired_scores, predictor_inputs};
use crate::tasks::qa::benefit_predictor::{BenefitExample, BenefitPredictor};
use crate::train::ridge::NUM_FOLDS;

/// Trains a gate that predicts how much a search will raise an answer's score.
///
/// Use it in `qa.confidence` and `qa.system`. `direct` needs `question`, `completion`, `logprob` and
/// `score`, and `searched` needs `score` for the same questions. Use questions that the generator was
/// not trained on. The gate is a ridge regression on the frozen `model`'s hidden states and the
/// answer's probability. `log` has the cross-validated fit of each ridge penalty, and the metrics
/// `pearson`, `rmse` and `r2` describe the best one.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TrainGate {
    /// The columns that identify a question, to pair rows. The default is as in `data.exclude`.
    on: Vec<String>,
}

/// The questions that have a `logprob` and both scores. The three lists have one entry for each.
#[derive(Default)]
struct GateDataset {
    answers: Vec<DirectAnswer>,
    /// A benefit is the score after a search minus the score of the direct answer.
    benefits: Vec<f64>,
    /// These are the questions' cross-validation folds. No fold is empty.
    folds: Vec<usize>,
    num_dropped: usize,
}

impl Operator for TrainGate {
    fn spec() -> OperatorSpec {
        let inputs = [MODEL.input("model"), TABLE.input("direct"), TABLE.input("searched")];
        OperatorSpec::new("train.gate", inputs, [GATE.output("gate"), TABLE.output("log")])
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 2, checks: &[corrections::TOKENIZERS] })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let GateDataset { answers, benefits, folds, num_dropped } = self.read_dataset(job)?;

        let answers: Vec<&DirectAnswer> = answers.iter().collect();
        let inputs = predictor_inputs(job, &load::model_from_input(job, "model")?, &answers)?;
        let examples: Vec<_> = (inputs.into_iter().enumerate())
            .map(|(index, input)| BenefitExample {
                input,
                benefit: benefits[index],
                fold: folds[index],
            })
            .collect();
        let (predictor, trials) = BenefitPredictor::fit(&examples);

        let best_trial = &trials[0];
        for (name, value) in to_row(best_trial)? {
            job.record_metric(name, value.as_f64().unwrap_or(f64::NAN));
        }
        job.record_metric("baseline_rmse", variance(&benefits).sqrt());
        job.record_metric("benefit", mean(benefits));
        job.record_dropped(num_dropped, "with no score or no `logprob`");
        job.write("log", trials.iter().map(to_row))?;
        predictor.write(&job.output_folder("gate")?)?;
        job.inherit_files("gate", "model", |_| true)
    }
}

impl TrainGate {
    fn read_dataset(&self, job: &Job) -> Result<GateDataset> {
        let direct = job.table("direct")?;
        let searched = job.table("searched")?;
        let key_columns = row_key::key_columns(&self.on, &[&direct, &searched])?;
        let answers = direct.collect(|row| DirectAnswer::from_row(&row))?;
        let shares = [1.0 / NUM_FOLDS as f64; NUM_FOLDS];
        let folds = assign_parts(&direct, &shares, &key_columns, &[], job.seed("folds")?)?;
        let scores = paired_scores(&direct, &searched, &key_columns)?;

        let mut dataset = GateDataset::default();
        for ((answer, scores), fold) in answers.into_iter().zip(scores).zip(folds) {
            if let Some(answer) = answer
                && let Some(scores) = scores
            {
                dataset.answers.push(answer);
                dataset.benefits.push(scores.searched - scores.direct);
                dataset.folds.push(fold);
            } else {
                dataset.num_dropped += 1;
            }
        }
        ensure!(
            (0..NUM_FOLDS).all(|fold| dataset.folds.contains(&fold)),
            "`{}` has too few questions with a `logprob` and both scores; a gate needs hundreds",
            direct.name
        );
        Ok(dataset)
    }
}
