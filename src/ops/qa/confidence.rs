//! `qa.confidence` scores how far each answer can be trusted, which is what a gate decides by.

use crate::inference::unusable::{report_unusable, value_or_error_columns};
use crate::ops::prelude::*;
use crate::statistics::mean;
use crate::table::template::has_comparison;
use crate::tasks::qa::benefit::GATE;
use crate::tasks::qa::confidence::{ConfidenceAssessment, ConfidenceConfig};

/// Estimates how far each row's `completion` can be trusted.
///
/// It adds `comment`, `trace` and `confidence`, from 0 to 1. The input `sentiment` is a language
/// model or a DistilBERT classifier. Without it, the evaluator scores its own comment. If there is no
/// usable score, `confidence` is null, `confidence_error` says why, and a gate will search.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct QaConfidence {
    #[serde(flatten)]
    gating: ConfidenceConfig,
    /// For `prior`: the columns that group questions. It sees nothing else of a question.
    by: Vec<String>,
}

impl Default for QaConfidence {
    fn default() -> Self {
        Self { gating: ConfidenceConfig::default(), by: vec!["type".to_owned()] }
    }
}

impl Operator for QaConfidence {
    fn spec() -> OperatorSpec {
        let inputs = [
            TABLE.input("data"),
            MODEL.optional("evaluator").or(&[REMOTE_MODEL]),
            MODEL.optional("sentiment").or(&[REMOTE_MODEL]),
            TABLE.optional("graded"),
            GATE.optional("gate"),
            MODEL.optional("generator").or(&[REMOTE_MODEL]),
        ];
        OperatorSpec {
            version: 3,
            ..OperatorSpec::new("qa.confidence", inputs, [TABLE.output("data")])
        }
    }

    fn unchanged_since(&self, _: &dyn Fn(&str) -> bool) -> Option<u32> {
        (!has_comparison(&json!(self))).then_some(1)
    }

    fn check(&self, checker: &mut ParamChecker) {
        self.gating.check(checker, "", &["evaluator", "sentiment", "graded", "gate", "generator"]);
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 2, checks: &[corrections::TOKENIZERS] })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let input_rows = data.collect(Ok)?;
        let assessments = self
            .gating
            .open(job, &self.by)?
            .assess(job, &input_rows, |index| data.describe_row(index))?;

        let rows = input_rows.iter().zip(&assessments).map(|(row, assessment)| {
            let ConfidenceAssessment { confidence, comment, trace } = assessment;
            let row = cell::with_columns(row, json!({"comment": comment, "trace": trace}))?;
            cell::with_columns(&row, value_or_error_columns("confidence", confidence).into())
        });
        job.write("data", rows)?;

        let confidences = || assessments.iter().map(|assessment| assessment.confidence.as_ref());
        job.record_metric("confidence", mean(confidences().filter_map(Result::ok).copied()));
        report_unusable(job, "confidence", confidences().map(Result::err));
        Ok(())
    }
}
