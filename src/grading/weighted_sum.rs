//! Combines graders into one score. A single grader is a sum with one part.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::extract::Extractor;
use super::{Grade, Grader, GraderInput};
use crate::model::text::thinking;
use crate::table::Row;

/// One term of a weighted sum.
pub struct WeightedGrader<'a> {
    /// The name of the part's own column, metric and curve, if it has them.
    pub name: Option<String>,
    pub weight: f64,
    /// The lowest score that passes. Without one, only a right answer or a score of 1 does.
    pub threshold: Option<f64>,
    /// Whether the part compares with a reference answer, and does not just check a form.
    pub reads_answer: bool,
    pub extractor: Option<Extractor>,
    pub grader: Box<dyn Grader + 'a>,
}

/// What the parameter `grader` stands for: one or more graders, each with its extraction and its weight.
pub struct WeightedSum<'a>(pub Vec<WeightedGrader<'a>>);

/// A model's output, with the row that it answers.
#[derive(Clone, Copy)]
pub struct ModelOutput<'a> {
    pub row: &'a Row,
    /// Names the row in errors.
    pub location: &'a str,
    /// All that the model wrote, thinking included.
    pub text: &'a str,
    /// Whether the prompt has already opened the thinking, as some chat templates do.
    pub starts_in_thinking: bool,
}

/// The result of a weighted sum for one completion.
#[derive(Clone, Default)]
pub struct TotalGrade {
    /// The weighted sum of the parts that apply. It is `None` if none applies, or if one has an error.
    pub score: Option<f64>,
    /// Set only by a single grader: if it tells right from wrong, or its `extract` found nothing.
    pub correct: Option<bool>,
    /// Whether there is a score, and every part that applies passes.
    pub passes: bool,
    pub error: Option<String>,
    /// What the first part with an `extract` found.
    pub extracted: Option<String>,
    /// Whether some part's `extract` found nothing.
    pub is_extraction_missing: bool,
    /// The score of each named part, and the graders' details.
    pub parts: Row,
}

/// The answer that a completion gives.
pub struct ExtractedAnswer {
    pub text: String,
    /// The form under which it is counted in a vote.
    pub canonical: Option<String>,
}

/// A part's grade for one completion, with what it extracted.
#[derive(Default)]
struct PartGrade {
    grade: Grade,
    extracted: Option<String>,
    is_extraction_missing: bool,
}

impl WeightedSum<'_> {
    /// Fails if `row` lacks a column that one of the graders reads.
    pub fn check_row(&self, row: &Row) -> Result<()> {
        self.0.iter().try_for_each(|part| part.grader.applies_to(row).map(drop))
    }

    pub fn has_extraction(&self) -> bool {
        self.0.iter().any(|part| part.extractor.is_some())
    }

    /// Whether this is a single grader that tells right from wrong. For an expression or a program,
    /// only its `grades` can show that.
    pub fn reports_correct<'g>(&self, mut grades: impl Iterator<Item = &'g TotalGrade>) -> bool {
        matches!(&self.0[..], [only] if only.grader.reports_correct())
            || grades.any(|grade| grade.correct.is_some() && !grade.is_extraction_missing)
    }

    pub fn grade(&self, outputs: &[ModelOutput]) -> Result<Vec<TotalGrade>> {
        let mut totals = vec![TotalGrade { passes: true, ..TotalGrade::default() }; outputs.len()];
        let first_extraction = self.0.iter().position(|part| part.extractor.is_some());
        for (index, part) in self.0.iter().enumerate() {
            for (total, graded) in totals.iter_mut().zip(part.grade(outputs)?) {
                total.is_extraction_missing |= graded.is_extraction_missing;
                if first_extraction == Some(index) {
                    total.extracted = graded.extracted;
                }
                total.correct = graded.grade.correct.filter(|_| self.0.len() == 1);
                total.add(part, graded.grade);
            }
        }
        for (total, output) in totals.iter_mut().zip(outputs) {
            total.score = total.score.filter(|_| total.error.is_none());
            total.passes &= total.score.is_some();
            ensure!(
                total.score.is_none_or(f64::is_finite),
                "{}: the score is {}, and must be a finite number",
                output.location,
                total.score.unwrap_or_default()
            );
        }
        Ok(totals)
    }

    /// Returns the grade of a row that cannot be graded, for the reason `error`.
    pub fn failed(&self, error: String) -> TotalGrade {
        let names = self.0.iter().filter_map(|part| part.name.clone());
        let parts = names.map(|name| (name, Value::Null)).collect();
        TotalGrade { error: Some(error), parts, ..TotalGrade::default() }
    }

    /// Reads the answer in `output` without looking at its row. The part that reads it is the first
    /// that compares with a reference answer, or else the first with an `extract`.
    pub fn read_answer(&self, output: &ModelOutput) -> Result<Option<ExtractedAnswer>> {
        let parts = self.0.iter();
        let part = parts.min_by_key(|part| (!part.reads_answer, part.extractor.is_none()));
        let part = part.context("there is no grader")?;
        let (_, completion) = part.split_thinking(output);
        let Some(extractor) = &part.extractor else {
            let canonical = part.grader.canonical_answer(completion);
            return Ok(canonical.clone().map(|text| ExtractedAnswer { text, canonical }));
        };
        let text = extractor.extract(completion)?;
        Ok(text
            .map(|text| ExtractedAnswer { canonical: part.grader.canonical_answer(&text), text }))
    }

    /// Tells the graders that the stage has nothing more to grade.
    pub fn finish(&self) -> Result<()> {
        self.0.iter().try_for_each(|part| part.grader.finish())
    }
}

impl WeightedGrader<'_> {
    /// Returns the thinking and the completion that this part sees.
    fn split_thinking<'o>(&self, output: &ModelOutput<'o>) -> (&'o str, &'o str) {
        if self.grader.reads_thinking() {
            return ("", output.text);
        }
        let (trace, completion) = thinking::split(output.text, output.starts_in_thinking);
        // `model.generate` has already moved the thinking of its completions to `trace`.
        let stored_trace = output.row.get("trace").and_then(|trace| trace.as_str());
        (stored_trace.filter(|_| trace.is_empty()).unwrap_or(trace), completion)
    }

    fn grade(&self, outputs: &[ModelOutput]) -> Result<Vec<PartGrade>> {
        let mut results = vec![];
        let mut to_grade = vec![];
        for (index, output) in outputs.iter().enumerate() {
            let location = || output.location.to_owned();
            let mut result = PartGrade::default();
            if let Some(extractor) = &self.extractor {
                let (_, completion) = self.split_thinking(output);
                result.extracted = extractor.extract(completion).with_context(location)?;
            }
            if self.grader.applies_to(output.row).with_context(location)? {
                result.is_extraction_missing =
                    self.extractor.is_some() && result.extracted.is_none();
                if result.is_extraction_missing {
                    result.grade = Grade::from_correct(false);
                } else {
                    to_grade.push(index);
                }
            }
            results.push(result);
        }
        let inputs = to_grade.iter().map(|&index| {
            let ModelOutput { row, location, .. } = outputs[index];
            let (trace, completion) = self.split_thinking(&outputs[index]);
            let extracted = results[index].extracted.as_deref().unwrap_or(completion);
            GraderInput { row, location, completion, trace, extracted }
        });
        let grades = self.grader.grade(&inputs.collect::<Vec<_>>())?;
        for (index, grade) in to_grade.into_iter().zip(grades) {
            results[index].grade = grade;
        }
        Ok(results)
    }
}

impl TotalGrade {
    /// Returns those of `parts` that are numbers.
    pub fn part_scores(&self) -> impl Iterator<Item = (&str, f64)> {
        self.parts.iter().filter_map(|(name, value)| {
            Some((name.as_str(), value.as_f64().or(value.as_bool().map(f64::from))?))
        })
    }

    fn add(&mut self, part: &WeightedGrader, grade: Grade) {
        if let Some(score) = grade.score {
            self.score = Some(self.score.unwrap_or(0.0) + part.weight * score);
            // A penalty passes where it is not incurred, and a part with no weight is only watched.
            let is_good_enough = match part.threshold {
                Some(threshold) => score >= threshold,
                None => grade.correct.unwrap_or(score == 1.0),
            };
            self.passes &= match part.weight {
                0.0 => true,
                ..0.0 => score == 0.0,
                _ => is_good_enough,
            };
        }
        self.error = self.error.take().or(grade.error);
        self.parts.extend(part.name.clone().map(|name| (name, grade.score.into())));
        self.parts.extend(grade.details);
    }
}
