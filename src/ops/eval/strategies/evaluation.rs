//! Runs the strategies on every problem, and turns their graded answers into tables and metrics.

use std::collections::BTreeSet;

use indexmap::{IndexMap, IndexSet};

use super::config::{StrategyConfig, StrategyKind};
use super::sampler::{SampleId, StrategySampler};
use super::task::{GradedOutput, ProblemOutput, StrategyTask};
use crate::ops::prelude::*;
use crate::statistics::{estimate_mean, mean, pass_at_k};
use crate::strategies::{SampleCache, SampleSpec, StrategyResult, Trial};

/// The columns whose mean is a metric of each strategy, with that metric's name.
const METRIC_COLUMNS: [(&str, &str); 6] = [
    ("correct", "accuracy"),
    ("score", "reward"),
    ("tokens", "tokens"),
    ("verifier_calls", "verifier_calls"),
    ("step_checks", "step_checks"),
    ("guess_accuracy", "guess_accuracy"),
];

/// One run of `eval.strategies` on a task.
pub struct StrategyEvaluation<'a> {
    pub task: &'a dyn StrategyTask,
    pub sampler: &'a StrategySampler<'a>,
    pub strategies: &'a [StrategyConfig],
    pub token_budgets: &'a BTreeSet<usize>,
    pub pass_at: &'a BTreeSet<usize>,
}

/// The outputs and the metrics of `eval.strategies`.
#[derive(Default)]
pub struct StrategyResults {
    pub rows: Vec<Row>,
    pub budget_rows: Vec<Row>,
    pub metrics: IndexMap<String, f64>,
}

impl StrategyEvaluation<'_> {
    pub fn run(&self) -> Result<StrategyResults> {
        let samples = self.generate_samples()?;
        // Everything is graded in one call, so that a judge or a program sees each answer only once.
        let mut outputs = vec![];
        for &budget in [usize::MAX].iter().chain(self.token_budgets) {
            for strategy in self.strategies {
                for (problem, samples) in samples.iter().enumerate() {
                    let output = self.run_strategy(strategy, problem, samples, budget);
                    let output = output.ok().context("a sample was not generated")?;
                    outputs.push(ProblemOutput { problem, output });
                }
            }
        }
        let chosen_count = outputs.len();
        let pass_at_specs = self.pass_at_specs();
        for (problem, samples) in samples.iter().enumerate() {
            for spec in &pass_at_specs {
                let output = Trial::new(samples, 0).finish(samples.get(spec));
                outputs.push(ProblemOutput { problem, output });
            }
        }
        let grades = self.task.grade(&outputs)?;
        let unlimited_count = self.strategies.len() * samples.len();
        let mut results = StrategyResults::default();
        self.add_rows(&mut results, &outputs[..unlimited_count], &grades[..unlimited_count])?;
        self.add_budget_rows(&mut results, &grades[unlimited_count..chosen_count])?;
        self.add_pass_at(&mut results, &grades[chosen_count..]);
        let all_samples = samples.iter().flat_map(SampleCache::values);
        let tokens = all_samples.map(|sample| sample.completion.tokens.len() as f64).sum();
        results.metrics.insert("tokens".to_owned(), tokens);
        Ok(results)
    }

    fn problem_count(&self) -> usize {
        self.sampler.prompts.len()
    }

    fn run_strategy(
        &self,
        strategy: &StrategyConfig,
        problem: usize,
        samples: &SampleCache,
        token_budget: usize,
    ) -> StrategyResult {
        let trial =
            Trial::new(samples, self.sampler.max_new_tokens).with_token_budget(token_budget);
        strategy.run(trial, self.task.countdown_problem(problem))
    }

    /// Returns the samples that pass@k is estimated from.
    fn pass_at_specs(&self) -> Vec<SampleSpec> {
        let samples = Some(self.pass_at.last().copied().unwrap_or(0));
        StrategyConfig { samples, ..StrategyConfig::new(StrategyKind::Single) }.sample_specs()
    }

    /// Generates samples in rounds, until every strategy has what it needs on every problem.
    fn generate_samples(&self) -> Result<Vec<SampleCache>> {
        let mut samples = vec![];
        let mut unfinished = vec![];
        let mut wanted = IndexSet::new();
        for problem in 0..self.problem_count() {
            samples.push(SampleCache::new());
            unfinished.extend(self.strategies.iter().map(|strategy| (problem, strategy)));
            wanted.extend(self.pass_at_specs().into_iter().map(|spec| SampleId { problem, spec }));
        }
        loop {
            unfinished.retain(|&(problem, strategy)| {
                let Err(missing) =
                    self.run_strategy(strategy, problem, &samples[problem], usize::MAX)
                else {
                    return false;
                };
                wanted.extend(missing.0.into_iter().map(|spec| SampleId { problem, spec }));
                true
            });
            if wanted.is_empty() {
                return Ok(samples);
            }
            let generated = self.sampler.generate(std::mem::take(&mut wanted))?;
            let read = self.task.read_samples(&generated)?;
            for (generated, sample) in generated.into_iter().zip(read) {
                samples[generated.id.problem].insert(generated.id.spec, sample);
            }
        }
    }

    /// Adds a row for each problem and strategy, and each strategy's metrics. The arguments go strategy by strategy.
    fn add_rows(
        &self,
        results: &mut StrategyResults,
        outputs: &[ProblemOutput],
        grades: &[GradedOutput],
    ) -> Result<()> {
        let mut values = vec![IndexMap::<String, Vec<f64>>::new(); self.strategies.len()];
        for (problem, prompt) in self.sampler.prompts.iter().enumerate() {
            let countdown = self.task.countdown_problem(problem);
            let guess_probability = countdown.map(|problem| problem.guess_accuracy());
            let mut shared = prompt.row.clone();
            match countdown {
                Some(problem) => drop(
                    shared.insert("operations".to_owned(), problem.required_operations().into()),
                ),
                // An earlier stage's columns would be mistaken for this one's.
                None => shared.retain(|name, _| {
                    !["correct", "score_error", "trace"].contains(&name.as_str())
                }),
            }
            for (index, strategy) in self.strategies.iter().enumerate() {
                let position = index * self.problem_count() + problem;
                let output = &outputs[position].output;
                let mut added = to_row(json!({"strategy": strategy.name()}))?;
                added.extend(grades[position].columns.clone());
                added.extend(to_row(json!({
                    "tokens": output.tokens,
                    "uses_verifier": strategy.uses_verifier(),
                    "verifier_calls": output.verifier_calls,
                }))?);
                if let Some(probability) = guess_probability {
                    let guesses = strategy.guess_budget().max(output.verifier_calls);
                    added.extend(to_row(json!({
                        "step_checks": output.step_checks,
                        "guess_accuracy": 1.0 - (1.0 - probability).powf(guesses as f64),
                    }))?);
                }
                let metrics = METRIC_COLUMNS.into_iter().filter_map(|(column, metric)| {
                    Some((metric.to_owned(), cell::number(&added, column).ok()?))
                });
                for (metric, value) in metrics.chain(grades[position].part_scores.clone()) {
                    values[index].entry(metric).or_default().push(value);
                }
                results.rows.push(cell::with_columns(&shared, added.into())?);
            }
        }
        for (strategy, values) in self.strategies.iter().zip(values) {
            for (metric, values) in values {
                results.metrics.insert(format!("{}/{metric}", strategy.name()), mean(values));
            }
        }
        Ok(())
    }

    /// Adds each strategy's accuracy at each token budget. `grades` go by budget, then by strategy.
    fn add_budget_rows(
        &self,
        results: &mut StrategyResults,
        grades: &[GradedOutput],
    ) -> Result<()> {
        // Where a grader gives partial credit, the mean score stands in for the accuracy.
        let value =
            |grade: &GradedOutput| cell::number(&grade.columns, "correct").ok().or(grade.score);
        for (index, strategy) in self.strategies.iter().enumerate() {
            for (budget_index, budget) in self.token_budgets.iter().enumerate() {
                let start = (budget_index * self.strategies.len() + index) * self.problem_count();
                let values: Vec<f64> =
                    grades[start..][..self.problem_count()].iter().filter_map(value).collect();
                let mut row = to_row(json!({"strategy": strategy.name(), "budget": budget}))?;
                row.extend(estimate_mean(&values).columns("accuracy"));
                results.budget_rows.push(row);
            }
        }
        Ok(())
    }

    /// Adds the metrics `pass@k`. `grades` go problem by problem.
    fn add_pass_at(&self, results: &mut StrategyResults, grades: &[GradedOutput]) {
        let Some(&samples) = self.pass_at.last() else { return };
        for &k in self.pass_at {
            let chances = grades.chunks(samples).filter_map(|grades| {
                let passed = grades.iter().filter(|grade| grade.passes).count();
                grades
                    .iter()
                    .any(|grade| grade.score.is_some())
                    .then(|| pass_at_k(k, passed, samples))
            });
            results.metrics.insert(format!("pass@{k}"), mean(chances));
        }
    }
}
