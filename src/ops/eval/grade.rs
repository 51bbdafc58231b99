use indexmap::IndexMap;

use crate::grading::rating::Rater;
use crate::grading::{self, GraderInput};
use crate::inference::language_model::LanguageModel;
use crate::inference::prompt_template::{self, PromptTemplate};
use crate::inference::unusable::{count_unusable, value_or_error_columns};
use crate::ops::grader_config::GraderConfig;
use crate::ops::prelude::*;
use crate::statistics::estimate;
use crate::table::{Table, TableWriter};
use crate::tasks::qa::prompts::JUDGE;

const GRADED_AT_ONCE: usize = 128;

/// Scores each row's `completion`, and adds `score`. The `countdown` grader adds `correct` too.
///
/// The metrics `score` and `accuracy` have 95% intervals that take rows to be independent. A judge on a
/// server writes a number from 0 to 1; a local one gives its odds on `labels`. Where a judge's reply is of
/// no use, `score` is null, `score_error` says why, and the row counts in `unusable` and in no mean.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Grade {
    #[serde(flatten)]
    grading: GraderConfig,
    /// Also report the metrics for each value of these columns, as `VALUE/score`.
    by: Vec<String>,
    /// What a judge is asked. Unset, it is shown `question`, `answer` and `completion`.
    prompt: Option<PromptTemplate>,
    /// For a local judge: the word that means 1, and the one that means 0. Unset, they are `yes` and `no`.
    #[schemars(inner(length(min = 1)))]
    labels: Option<[String; 2]>,
    /// For a judge on a server: the longest reply, with its trace.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
}

impl Default for Grade {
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

/// Takes the graded rows, and keeps what the metrics are made of.
struct Results<'a> {
    writer: TableWriter,
    by: &'a [String],
    measures: IndexMap<String, Vec<f64>>,
}

impl Results<'_> {
    fn add(&mut self, mut row: Row, added: Row) -> Result<()> {
        let group = (!self.by.is_empty()).then(|| cell::label(&row, self.by)).transpose()?;
        for prefix in [String::new()].into_iter().chain(group.map(|group| group + "/")) {
            for (name, column) in [("score", "score"), ("accuracy", "correct")] {
                if let Ok(value) = cell::number(&added, column) {
                    self.measures.entry(format!("{prefix}{name}")).or_default().push(value);
                }
            }
        }
        // An earlier grader's verdict would be taken for this one's.
        row.retain(|name, _| {
            added.contains_key(name) || !["correct", "score_error"].contains(&&**name)
        });
        row.extend(added);
        self.writer.write(&row)
    }
}

impl Grade {
    fn by_grader(&self, job: &Job, data: &Table, results: &mut Results) -> Result<()> {
        let (grader, total) = (self.grading.open(job)?, data.count()?);
        let mut rows = data.map(|row| {
            cell::label(&row, &self.by)?;
            grader.check_row(&row)?;
            Ok((cell::text(&row, "completion")?.into_owned(), row))
        })?;
        let mut pieces = job.result_log();
        for done in (0..total).step_by(GRADED_AT_ONCE) {
            let chunk = rows.by_ref().take(GRADED_AT_ONCE).collect::<Result<Vec<_>>>()?;
            let answers = chunk.iter().map(|(completion, row)| GraderInput { row, completion });
            let grade = || grader.grade(&Vec::from_iter(answers));
            // The other graders take less time than keeping their marks would.
            let marks = if job.has("reward") { pieces.get_or(done, grade)? } else { grade()? };
            job.progress(done + chunk.len(), total, "rows", "");
            for ((.., row), grading::Grade { score, correct }) in chunk.into_iter().zip(marks) {
                let mut added = to_row(json!({"score": score}))?;
                added.extend(correct.map(|correct| ("correct".to_owned(), correct.into())));
                results.add(row, added)?;
            }
        }
        Ok(())
    }

    fn by_judge(
        &self,
        job: &mut Job,
        data: &Table,
        results: &mut Results,
    ) -> Result<Vec<Option<String>>> {
        let judge = LanguageModel::open(job, "judge")?;
        let rater = Rater::new(&judge, &JUDGE, (&self.prompt, &self.labels), self.max_new_tokens);
        let prompts = data.collect(|row| cell::label(&row, &self.by).and(rater.prompt(&row)))?;
        let ratings = rater.rate(job, &prompts)?;
        for (row, rating) in data.rows()?.zip(&ratings) {
            results.add(row?, value_or_error_columns("score", &rating.value))?;
        }
        Ok(ratings.into_iter().map(|rating| rating.value.err()).collect())
    }
}

impl Operator for Grade {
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
        let mut results =
            Results { writer: job.writer("data")?, by: &self.by, measures: IndexMap::new() };
        let faults = match job.has("judge") {
            true => Some(self.by_judge(job, &data, &mut results)?),
            false => self.by_grader(job, &data, &mut results).map(|()| None)?,
        };
        job.metric("rows", results.writer.finish()? as f64);
        for (name, values) in results.measures {
            estimate(&values)
                .named(&name)
                .into_iter()
                .for_each(|(name, value)| job.metric(name, value));
        }
        if let Some(faults) = faults {
            count_unusable(job, "score", faults.iter().map(Option::as_ref));
        }
        Ok(())
    }
}
