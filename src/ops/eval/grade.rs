//! The operator `eval.grade`.

use indexmap::IndexMap;

use crate::engine::{Source, SourceResolver};
use crate::grading::graders::judge::JudgeSettings;
use crate::grading::weighted_sum::{ModelOutput, TotalGrade, WeightedSum};
use crate::inference::prompt_template::{self, PromptTemplate};
use crate::ops::grader_config::{GraderConfig, GraderContext, GraderModels, RESERVED_NAMES};
use crate::ops::prelude::*;
use crate::statistics::ProblemScores;
use crate::table::group_names::GroupNames;
use crate::table::row_key::{RowKey, problem_of_sample};
use crate::table::{Table, TableWriter};
use crate::text::counted;

/// How many rows are held at once, unless a model grades them.
const CHUNK_SIZE: usize = 1024;
/// The columns and metrics that this operator writes itself.
const OWN_NAMES: [&str; 8] = [
    "score",
    "accuracy",
    "rows",
    "score_error",
    "extracted",
    "not_extracted",
    "unusable",
    "unscored",
];

/// Scores each row's `completion`, and adds `score`. A model's thinking is not graded.
///
/// A grader that tells right from wrong adds `correct`, `extract` adds `extracted`, and each named part adds its own
/// column and metric. The metrics have 95% intervals, in which the samples of one problem count once. A row with a null
/// `completion` or an unusable reply from a judge gets a null `score` and a `score_error`. It is counted in `unusable`,
/// and left out of the means.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EvalGrade {
    #[serde(flatten)]
    grading: GraderConfig,
    /// Also report the metrics for each value of these columns, as `VALUE/score`.
    by: Vec<String>,
    /// The `prompt` of a judge that has none of its own.
    prompt: Option<PromptTemplate>,
    /// The `labels` of a judge that has none of its own.
    #[schemars(inner(length(min = 1)))]
    labels: Option<[String; 2]>,
    /// The `max_new_tokens` of a judge that has none of its own.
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
            max_new_tokens: JudgeSettings::default().max_new_tokens,
        }
    }
}

/// Writes the graded rows, and collects what the metrics are computed from.
struct GradeWriter<'a> {
    writer: TableWriter,
    by: &'a [String],
    group_names: GroupNames,
    notes: RowNotes,
    has_judge: bool,
    has_extraction: bool,
    /// Whether the grader has been seen to tell right from wrong.
    has_correct: bool,
    values_by_metric: IndexMap<String, ProblemScores<RowKey>>,
    not_extracted: usize,
    /// How many rows no grader applied to.
    unscored: usize,
    unusable: usize,
    first_error: Option<String>,
}

impl GradeWriter<'_> {
    fn write(&mut self, mut row: Row, mut grade: TotalGrade) -> Result<()> {
        let parts = std::mem::take(&mut grade.parts).into_iter();
        grade.parts = parts.map(|(name, value)| (self.column_of_part(name, &row), value)).collect();
        let group = self.group_names.of_row(&row, self.by)?;
        let problem = problem_of_sample(&row);
        for prefix in [String::new()].into_iter().chain(group.map(|group| group + "/")) {
            let totals = [("score", grade.score), ("accuracy", grade.correct.map(f64::from))];
            let parts = grade.part_scores().map(|(name, score)| (name, Some(score)));
            for (name, value) in totals.into_iter().chain(parts) {
                if let Some(value) = value {
                    self.values_by_metric
                        .entry(format!("{prefix}{name}"))
                        .or_default()
                        .add(problem, value);
                }
            }
        }
        self.not_extracted += usize::from(grade.is_extraction_missing);
        self.unscored += usize::from(grade.score.is_none() && grade.error.is_none());
        self.unusable += usize::from(grade.error.is_some());
        self.first_error = self.first_error.take().or(grade.error.clone());

        let mut added = to_row(json!({"score": grade.score}))?;
        if self.has_correct {
            added.insert("correct".to_owned(), grade.correct.into());
        }
        if self.has_judge || grade.error.is_some() {
            added.insert("score_error".to_owned(), grade.error.into());
        }
        if self.has_extraction {
            added.insert("extracted".to_owned(), grade.extracted.into());
        }
        added.extend(grade.parts);
        // Columns from an earlier grader are removed, since they would be mistaken for this one's.
        row.retain(|name, _| {
            added.contains_key(name) || !["correct", "score_error"].contains(&&**name)
        });
        row.extend(added);
        self.writer.write(&row)
    }

    /// Returns the column and the metric for a part, or for a detail of a program's reply.
    fn column_of_part(&mut self, name: String, row: &Row) -> String {
        let is_bound =
            |suffix| name.strip_suffix(suffix).is_some_and(|rest| OWN_NAMES.contains(&rest));
        let is_taken = OWN_NAMES.contains(&&*name)
            || ["_low", "_high"].into_iter().any(is_bound)
            || (row.contains_key(&name)
                && (RESERVED_NAMES.contains(&&*name) || self.by.contains(&name)));
        if is_taken {
            self.notes
                .add(&format!("the name `{name}` is taken, so the grader's is `grader_{name}`"));
            return format!("grader_{name}");
        }
        if row.contains_key(&name) {
            self.notes.add(&format!("the grader's `{name}` replaced the column of that name"));
        }
        name
    }

    fn finish(self, job: &mut Job) -> Result<()> {
        job.note_rows(self.notes);
        let rows = self.writer.finish()?;
        job.record_metric("rows", rows as f64);
        for (name, values) in self.values_by_metric {
            if !self.has_correct && name.rsplit('/').next() == Some("accuracy") {
                continue;
            }
            for (name, value) in values.estimate().named_values(&name) {
                job.record_metric(name, value);
            }
        }
        if self.has_extraction {
            job.record_metric("not_extracted", self.not_extracted as f64);
        }
        if self.has_judge || self.unusable > 0 {
            job.record_metric("unusable", self.unusable as f64);
        }
        if let Some(error) = self.first_error {
            let unusable = counted(self.unusable, "row");
            job.note(format!(
                "{unusable} of {rows} got no `score`, as `score_error` says: {error}"
            ));
        }
        if self.unscored > 0 {
            job.record_metric("unscored", self.unscored as f64);
            let unscored = counted(self.unscored, "row");
            job.note(format!(
                "no grader applies to {unscored} of {rows}, so `score` is null there"
            ));
        }
        Ok(())
    }
}

impl EvalGrade {
    fn grade_table(&self, job: &Job, data: &Table) -> Result<GradeWriter<'_>> {
        let models = GraderModels::load(job)?;
        let judge_defaults = JudgeSettings {
            prompt: self.prompt.as_ref(),
            labels: self.labels.as_ref(),
            max_new_tokens: self.max_new_tokens,
        };
        let context = GraderContext { judge_defaults, ..self.grading.context(job, &models) };
        let graders = self.grading.resolve(|input| job.has_input(input));
        let grader = graders.open(&context, "grader")?;
        let mut writer = GradeWriter {
            writer: job.table_writer("data")?,
            by: &self.by,
            group_names: GroupNames::default(),
            notes: RowNotes::default(),
            has_judge: job.has_input("judge"),
            has_extraction: grader.has_extraction(),
            has_correct: false,
            values_by_metric: IndexMap::new(),
            not_extracted: 0,
            unscored: 0,
            unusable: 0,
            first_error: None,
        };
        let total = data.count()?;
        let mut notes = RowNotes::default();
        let mut rows = data.map(|row| {
            cell::group_label(&row, &self.by)?;
            self.grading.check_row(&grader, &row, &mut notes)?;
            if !cell::required(&row, "completion")?.is_null() {
                cell::text(&row, "completion")?;
            }
            Ok(row)
        })?;
        // A model reports its own progress, and a server is kept busy only if it is given all the rows.
        let uses_model = job.has_input("judge") || job.has_input("reward");
        let chunk_size = if uses_model { total.max(1) } else { CHUNK_SIZE };
        for start in (0..total).step_by(chunk_size) {
            let chunk = rows.by_ref().take(chunk_size).collect::<Result<Vec<_>>>()?;
            let locations: Vec<_> =
                (start..start + chunk.len()).map(|row| data.describe_row(row)).collect();
            let grades = grade_rows(&grader, &chunk, &locations)?;
            writer.has_correct |= grader.reports_correct(grades.iter());
            job.progress(start + chunk.len(), total, "rows", "");
            for (row, grade) in chunk.into_iter().zip(grades) {
                writer.write(row, grade)?;
            }
        }
        drop(rows);
        job.note_rows(notes);
        grader.finish()?;
        Ok(writer)
    }
}

/// Grades each row's `completion`. One that is null gets an error in place of a score.
fn grade_rows(grader: &WeightedSum, rows: &[Row], locations: &[String]) -> Result<Vec<TotalGrade>> {
    let texts: Vec<_> =
        rows.iter().map(|row| cell::optional(row, "completion").map(cell::display)).collect();
    let outputs = rows.iter().zip(locations).zip(&texts).filter_map(|((row, location), text)| {
        Some(ModelOutput { row, location, text: text.as_ref()?, starts_in_thinking: false })
    });
    let mut grades = grader.grade(&outputs.collect::<Vec<_>>())?.into_iter();
    let without_completion = |row: &Row| {
        let cause = cell::optional(row, "completion_error")
            .map(|error| format!(": {}", cell::display(error)));
        grader.failed(format!("there is no `completion`{}", cause.unwrap_or_default()))
    };
    let all = rows.iter().zip(&texts).map(|(row, text)| {
        text.as_ref().and_then(|_| grades.next()).unwrap_or_else(|| without_completion(row))
    });
    Ok(all.collect())
}

impl Operator for EvalGrade {
    fn spec() -> OperatorSpec {
        let inputs = [
            TABLE.input("data"),
            REWARD_MODEL.optional("reward"),
            MODEL.optional("judge").or(&[REMOTE_MODEL]),
        ];
        OperatorSpec {
            version: 4,
            ..OperatorSpec::new("eval.grade", inputs, [TABLE.output("data")])
        }
    }

    fn check(&self, checker: &mut ParamChecker) {
        if checker.input_count("judge") == 0 {
            checker
                .warn_unused(&["prompt", "labels", "max_new_tokens"], "without the input `judge`");
        }
        self.grading.check(checker);
        prompt_template::check(checker, "prompt", &self.prompt, &[]);
    }

    fn commands(&self) -> Vec<Vec<String>> {
        self.grading.commands()
    }

    fn sources(&self, resolver: &SourceResolver) -> Result<Vec<Source>> {
        self.grading.sources(resolver)
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        self.grade_table(job, &job.table("data")?)?.finish(job)
    }
}
