//! The operator `eval.grade`.

use indexmap::IndexMap;

use crate::grading::rating::Rater;
use crate::grading::{self, GraderInput};
use crate::inference::language_model::LanguageModel;
use crate::inference::prompt_template::{self, PromptTemplate};
use crate::inference::unusable::{report_unusable, value_or_error_columns};
use crate::ops::grader_config::GraderConfig;
use crate::ops::prelude::*;
use crate::statistics::estimate_mean;
use crate::table::{Table, TableWriter};
use crate::tasks::qa::prompts::JUDGE_RUBRIC;

const CHUNK_SIZE: usize = 128;

/// Scores each row's `completion`, and adds `score`. The `countdown` grader adds `correct` too.
///
/// The metrics `score` and `accuracy` have 95% intervals, which assume that rows are independent. A remote judge writes
/// a number from 0 to 1. A local judge's score is its probability of the first of `labels`. If a judge's reply cannot be used,
/// `score` is null and `score_error` says why; the row is counted in `unusable`, and left out of the means.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EvalGrade {
    #[serde(flatten)]
    grading: GraderConfig,
    /// Also report the metrics for each value of these columns, as `VALUE/score`.
    by: Vec<String>,
    /// The judge's prompt template. The default shows it `question`, `answer` and `completion`.
    prompt: Option<PromptTemplate>,
    /// For a local judge: the word that means 1, and the one that means 0. Defaults to `yes` and `no`.
    #[schemars(inner(length(min = 1)))]
    labels: Option<[String; 2]>,
    /// For a remote judge: the maximum number of tokens in a reply, including its thinking.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
}

impl Default for EvalGrade {
    fn default() -> Self {
        Self {
            grading: GraderConfig::default(),
            by: vec![],
            prompt: None,
            labels: None,
            max_new_tokens: 2048,
        }
    }
}

/// Writes the graded rows, and collects the values that each metric averages.
struct GradeWriter<'a> {
    writer: TableWriter,
    by: &'a [String],
    values_by_metric: IndexMap<String, Vec<f64>>,
}

impl GradeWriter<'_> {
    fn add(&mut self, mut row: Row, added: Row) -> Result<()> {
        let group = (!self.by.is_empty()).then(|| cell::group_label(&row, self.by)).transpose()?;
        for prefix in [String::new()].into_iter().chain(group.map(|group| group + "/")) {
            for (name, column) in [("score", "score"), ("accuracy", "correct")] {
                if let Ok(value) = cell::number(&added, column) {
                    self.values_by_metric.entry(format!("{prefix}{name}")).or_default().push(value);
                }
            }
        }
        // Columns from an earlier grader are removed, since they would be mistaken for this one's.
        row.retain(|name, _| {
            added.contains_key(name) || !["correct", "score_error"].contains(&&**name)
        });
        row.extend(added);
        self.writer.write(&row)
    }
}

impl EvalGrade {
    fn grade_with_grader(&self, job: &Job, data: &Table, results: &mut GradeWriter) -> Result<()> {
        let grader = self.grading.open(job)?;
        let total = data.count()?;
        let mut rows = data.map(|row| {
            cell::group_label(&row, &self.by)?;
            grader.check_row(&row)?;
            Ok((cell::text(&row, "completion")?.into_owned(), row))
        })?;
        let mut result_log = job.result_log();
        for done in (0..total).step_by(CHUNK_SIZE) {
            let chunk = rows.by_ref().take(CHUNK_SIZE).collect::<Result<Vec<_>>>()?;
            let inputs = chunk.iter().map(|(completion, row)| GraderInput { row, completion });
            let grade = || grader.grade(&inputs.collect::<Vec<_>>());
            // Only a reward model's grades are slow enough to be worth saving for a resumed run.
            let grades = if job.has_input("reward") {
                result_log.get_or_compute(done, grade)?
            } else {
                grade()?
            };
            job.progress(done + chunk.len(), total, "rows", "");
            for ((.., row), grading::Grade { score, correct }) in chunk.into_iter().zip(grades) {
                let mut added = to_row(json!({"score": score}))?;
                added.extend(correct.map(|correct| ("correct".to_owned(), correct.into())));
                results.add(row, added)?;
            }
        }
        Ok(())
    }

    fn grade_with_judge(
        &self,
        job: &mut Job,
        data: &Table,
        results: &mut GradeWriter,
    ) -> Result<Vec<Option<String>>> {
        let judge = LanguageModel::from_input(job, "judge")?;
        let rater = Rater::new(
            &judge,
            &JUDGE_RUBRIC,
            self.prompt.as_ref(),
            self.labels.as_ref(),
            self.max_new_tokens,
        );
        let prompts =
            data.collect(|row| cell::group_label(&row, &self.by).and(rater.prompt(&row)))?;
        let ratings = rater.rate(job, &prompts)?;
        for (row, rating) in data.rows()?.zip(&ratings) {
            results.add(row?, value_or_error_columns("score", &rating.value))?;
        }
        Ok(ratings.into_iter().map(|rating| rating.value.err()).collect())
    }
}

impl Operator for EvalGrade {
    fn spec() -> OperatorSpec {
        let inputs = [
            TABLE.input("data"),
            REWARD_MODEL.optional("reward"),
            MODEL.optional("judge").or(&[REMOTE_MODEL]),
        ];
        OperatorSpec::new("eval.grade", inputs, [TABLE.output("data")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        self.grading.check(checker);
        prompt_template::check(checker, "prompt", &self.prompt, &[]);
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let mut results = GradeWriter {
            writer: job.table_writer("data")?,
            by: &self.by,
            values_by_metric: IndexMap::new(),
        };
        let errors = match job.has_input("judge") {
            true => Some(self.grade_with_judge(job, &data, &mut results)?),
            false => self.grade_with_grader(job, &data, &mut results).map(|()| None)?,
        };
        job.record_metric("rows", results.writer.finish()? as f64);
        for (name, values) in results.values_by_metric {
            estimate_mean(&values)
                .named_values(&name)
                .into_iter()
                .for_each(|(name, value)| job.record_metric(name, value));
        }
        if let Some(errors) = errors {
            report_unusable(job, "score", errors.iter().map(Option::as_ref));
        }
        Ok(())
    }
}
