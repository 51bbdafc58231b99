use crate::inference::unusable::{count_unusable, value_or_error_columns};
use crate::ops::prelude::*;
use crate::statistics::mean;
use crate::tasks::qa::benefit::GATE;
use crate::tasks::qa::confidence::{Assessment, Gating};

/// Says how far each row's `completion` is to be trusted, and adds `comment`, `trace` and `confidence`, from 0 to 1.
///
/// `sentiment` is a language model or a DistilBERT classifier; without it the evaluator scores its own
/// comment. Where there is no usable score, `confidence` is null, `confidence_error` says why, and a gate searches.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Confidence {
    #[serde(flatten)]
    gating: Gating,
    /// For `prior`: all that it knows of a question.
    by: Vec<String>,
}

impl Default for Confidence {
    fn default() -> Self {
        Self { gating: Gating::default(), by: vec!["type".to_owned()] }
    }
}

impl Operator for Confidence {
    fn spec() -> OperatorSpec {
        let inputs = [
            TABLE.input("data"),
            MODEL.optional("evaluator").or(&[REMOTE_MODEL]),
            MODEL.optional("sentiment").or(&[REMOTE_MODEL]),
            TABLE.optional("graded"),
            GATE.optional("gate"),
        ];
        OperatorSpec::new("qa.confidence", inputs, [TABLE.output("data")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        self.gating.check(checker, "");
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let rows = data.collect(Ok)?;
        let assessed =
            self.gating.open(job, &self.by)?.assess(job, &rows, |row| data.place(row))?;
        let rows =
            rows.iter().zip(&assessed).map(|(row, Assessment { confidence, comment, trace })| {
                let row = cell::with(row, json!({"comment": comment, "trace": trace}))?;
                cell::with(&row, value_or_error_columns("confidence", confidence).into())
            });
        job.write("data", rows)?;
        job.metric(
            "confidence",
            mean(assessed.iter().filter_map(|one| one.confidence.clone().ok())),
        );
        count_unusable(job, "confidence", assessed.iter().map(|one| one.confidence.as_ref().err()));
        Ok(())
    }
}
