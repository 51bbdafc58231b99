//! Any task for `eval.strategies`, as its `grader` and `verifier` define it.

use indexmap::IndexSet;

use super::sampler::GeneratedSample;
use super::task::{GradedOutput, ProblemOutput, StrategyTask};
use crate::grading::weighted_sum::{ModelOutput, TotalGrade, WeightedSum};
use crate::model::text::thinking;
use crate::ops::prelude::*;
use crate::strategies::{Sample, SampleSpec, Verification};

pub struct GradedTask<'a> {
    pub problems: Vec<GradedProblem>,
    pub grader: &'a WeightedSum<'a>,
    pub verifier: Option<&'a WeightedSum<'a>>,
    /// The samples that a strategy may ask the verifier about, whatever text precedes them.
    pub verified: IndexSet<SampleSpec>,
}

/// A row of the input, in the two forms that graders see.
pub struct GradedProblem {
    pub row: Row,
    /// The row without its gold answer, which is all that the strategies and the verifier get.
    pub blind_row: Row,
    pub location: String,
    pub starts_in_thinking: bool,
}

/// Returns `row` without the `hidden` columns, and without a final assistant's turn, which is a gold answer too.
pub fn blind(row: &Row, hidden: &[&str]) -> Row {
    let mut row = row.clone();
    row.retain(|name, _| !hidden.contains(&name.as_str()));
    for column in ["prompt", "messages"] {
        if let Some(Value::Array(messages)) = row.get_mut(column) {
            messages.pop_if(|last| last["role"] == "assistant");
        }
    }
    row
}

impl GradedProblem {
    fn output<'o>(&'o self, row: &'o Row, text: &'o str) -> ModelOutput<'o> {
        ModelOutput {
            row,
            location: &self.location,
            text,
            starts_in_thinking: self.starts_in_thinking,
        }
    }
}

impl GradedTask<'_> {
    /// Grades each distinct text of a problem once. Where there is no text, there is no grade.
    fn grade_distinct<'t>(
        &'t self,
        grader: &WeightedSum,
        row_of: fn(&'t GradedProblem) -> &'t Row,
        texts: impl Iterator<Item = Option<(usize, &'t str)>>,
    ) -> Result<Vec<Option<TotalGrade>>> {
        let mut distinct = IndexSet::new();
        let positions: Vec<_> = texts.map(|text| Some(distinct.insert_full(text?).0)).collect();
        let outputs = distinct.iter().map(|&(problem, text)| {
            let problem = &self.problems[problem];
            problem.output(row_of(problem), text)
        });
        let grades = grader.grade(&outputs.collect::<Vec<_>>())?;
        Ok(positions.into_iter().map(|position| Some(grades[position?].clone())).collect())
    }
}

impl StrategyTask for GradedTask<'_> {
    fn read_samples(&self, generated: &[GeneratedSample]) -> Result<Vec<Sample>> {
        let to_verify = generated.iter().map(|GeneratedSample { id, completion, .. }| {
            let is_verified =
                self.verified.contains(&SampleSpec { history: vec![], ..id.spec.clone() });
            is_verified.then_some((id.problem, completion.text.as_str()))
        });
        let verdicts = match self.verifier {
            Some(verifier) => {
                self.grade_distinct(verifier, |problem| &problem.blind_row, to_verify)?
            }
            None => vec![None; generated.len()],
        };
        let mut samples = vec![];
        for (GeneratedSample { id, completion, reward }, verdict) in generated.iter().zip(verdicts)
        {
            let problem = &self.problems[id.problem];
            let answer =
                self.grader.read_answer(&problem.output(&problem.blind_row, &completion.text))?;
            let verdict = verdict.unwrap_or_default();
            samples.push(Sample {
                completion: completion.clone(),
                vote: answer.as_ref().and_then(|answer| answer.canonical.clone()),
                answer: answer.map(|answer| answer.text),
                verification: Verification {
                    query: Some(completion.text.clone()),
                    answer_key: None,
                    score: verdict.score.unwrap_or(f64::MIN),
                    is_accepted: verdict.passes,
                },
                reward: *reward,
            });
        }
        Ok(samples)
    }

    fn grade(&self, outputs: &[ProblemOutput]) -> Result<Vec<GradedOutput>> {
        let texts =
            outputs.iter().map(|one| Some((one.problem, one.output.final_attempt.as_deref()?)));
        let grades = self.grade_distinct(self.grader, |problem| &problem.row, texts)?;
        let has_correct = self.grader.reports_correct(grades.iter().flatten());
        let mut graded = vec![];
        for (ProblemOutput { problem, output }, grade) in outputs.iter().zip(grades) {
            // A strategy whose token budget covered no sample has given no answer.
            let grade = grade.unwrap_or(TotalGrade {
                score: Some(0.0),
                correct: Some(false),
                ..TotalGrade::default()
            });
            let (trace, completion) =
                thinking::split(&output.completion, self.problems[*problem].starts_in_thinking);
            let mut columns = to_row(json!({"completion": completion}))?;
            columns.extend((!trace.is_empty()).then(|| ("trace".to_owned(), trace.into())));
            columns.extend(to_row(json!({"extracted": output.answer, "score": grade.score}))?);
            if has_correct {
                columns.insert("correct".to_owned(), grade.correct.into());
            }
            columns
                .extend(grade.error.clone().map(|error| ("score_error".to_owned(), error.into())));
            columns.extend(grade.parts.clone());
            let part_scores =
                grade.part_scores().map(|(name, score)| (name.to_owned(), score)).collect();
            graded.push(GradedOutput {
                score: grade.score,
                passes: grade.passes,
                columns,
                part_scores,
            });
        }
        Ok(graded)
    }
}
