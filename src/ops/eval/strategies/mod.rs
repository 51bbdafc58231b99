//! The operator `eval.strategies`.

mod config;
mod sampler;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use indexmap::IndexSet;

use self::config::{StrategyConfig, StrategyEntry, StrategyKind};
use self::sampler::{GeneratedSample, SampleId, StrategySampler};
use crate::inference::generation::encode_prompts;
use crate::inference::load;
use crate::ops::prelude::*;
use crate::pipeline::{NAME_RULE, is_valid_name};
use crate::statistics::{estimate_mean, mean, pass_at_k};
use crate::strategies::{Sample, SampleCache, SampleSpec, StrategyOutput, Trial};
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::strategies::read_sample;
use crate::tasks::countdown::verifier::{Verdict, VerdictScores, extract_answer};

/// Answers Countdown problems with each test-time strategy, and grades the answers strictly.
///
/// The output has a row for each problem and strategy, with `strategy`, `completion`, `expression`, `score`, `correct`,
/// `uses_verifier` and `operations` (`sums` or `products`). `tokens`, `verifier_calls` and `step_checks` are what the strategy
/// would cost alone, although strategies share samples where their settings agree. `guess_accuracy` is the accuracy of random
/// expressions with as many verifier calls. The input `reward` is for `learned_verifier`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EvalStrategies {
    /// Each strategy is a name, or a map such as `{use: rerank, name: best_of_16, samples: 16}`.
    #[schemars(length(min = 1))]
    strategies: Vec<StrategyEntry>,
    /// The maximum number of tokens in a completion.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// Strings that end a completion. They are kept in it.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
    /// The scores that the verifier gives.
    scores: VerdictScores,
    /// The output `budgets` gives each strategy's accuracy when it may generate only this many tokens for a problem.
    #[schemars(length(min = 1), inner(range(min = 1)))]
    token_budgets: BTreeSet<usize>,
    /// Each k adds the metric `pass@k`: the probability that k samples at temperature 0.6, top-k 20 and top-p 0.95 include a right one.
    #[schemars(inner(range(min = 1, max = 10_000)))]
    pass_at: BTreeSet<usize>,
}

impl Default for EvalStrategies {
    fn default() -> Self {
        Self {
            strategies: StrategyKind::IN_THE_PAPER
                .map(|method| StrategyEntry(StrategyConfig::new(method)))
                .into(),
            max_new_tokens: 256,
            stop: vec![],
            scores: VerdictScores::default(),
            token_budgets: [64, 128, 256, 512, 1024].into(),
            pass_at: BTreeSet::new(),
        }
    }
}

/// A problem with every sample that has been generated for it.
struct SampledProblem {
    problem: Problem,
    samples: SampleCache,
}

impl SampledProblem {
    fn is_right(&self, expression: Option<&str>) -> bool {
        self.problem.verify(expression) == Verdict::Right
    }
}

impl EvalStrategies {
    fn configs(&self) -> impl Iterator<Item = &StrategyConfig> {
        self.strategies.iter().map(|StrategyEntry(strategy)| strategy)
    }

    fn trial<'a>(&'a self, case: &'a SampledProblem) -> Trial<'a> {
        Trial::new(&case.samples, self.max_new_tokens)
    }

    fn run_strategy(
        &self,
        strategy: &StrategyConfig,
        case: &SampledProblem,
        token_budget: usize,
    ) -> Result<StrategyOutput> {
        strategy
            .run(self.trial(case).with_token_budget(token_budget), &case.problem)
            .ok()
            .context("a sample was not generated")
    }

    /// Returns the samples that pass@k is estimated from.
    fn pass_at_specs(&self) -> Vec<SampleSpec> {
        let samples = Some(self.pass_at.last().copied().unwrap_or(0));
        StrategyConfig { samples, ..StrategyConfig::new(StrategyKind::Single) }.sample_specs()
    }

    /// Generates samples in rounds, until every strategy has what it needs on every problem.
    fn generate_samples(
        &self,
        sampler: &StrategySampler,
        cases: &mut [SampledProblem],
    ) -> Result<()> {
        let mut unfinished = vec![];
        let mut wanted = IndexSet::new();
        for problem in 0..cases.len() {
            unfinished.extend(self.configs().map(|strategy| (problem, strategy)));
            wanted.extend(self.pass_at_specs().into_iter().map(|spec| SampleId { problem, spec }));
        }
        loop {
            unfinished.retain(|&(problem, strategy)| {
                let case = &cases[problem];
                let Err(missing) = strategy.run(self.trial(case), &case.problem) else {
                    return false;
                };
                wanted.extend(missing.0.into_iter().map(|spec| SampleId { problem, spec }));
                true
            });
            if wanted.is_empty() {
                return Ok(());
            }
            for GeneratedSample { id, completion, reward } in
                sampler.generate(std::mem::take(&mut wanted))?
            {
                let case = &mut cases[id.problem];
                let sample = read_sample(&case.problem, &self.scores, completion);
                case.samples.insert(id.spec, Sample { reward, ..sample });
            }
        }
    }

    /// Returns the columns that `strategy` adds to a problem's row.
    fn columns(
        &self,
        strategy: &StrategyConfig,
        case: &SampledProblem,
        guess_probability: f64,
    ) -> Result<Value> {
        let output = self.run_strategy(strategy, case, usize::MAX)?;
        let verdict = case.problem.verify(output.answer.as_deref());
        let guesses = strategy.guess_budget().max(output.verifier_calls);
        Ok(json!({
            "strategy": strategy.name(),
            "completion": output.completion,
            "expression": output.answer,
            "score": self.scores.score_for(verdict),
            "correct": verdict == Verdict::Right,
            "tokens": output.tokens,
            "uses_verifier": strategy.uses_verifier(),
            "verifier_calls": output.verifier_calls,
            "step_checks": output.step_checks,
            "guess_accuracy": 1.0 - (1.0 - guess_probability).powf(guesses as f64),
        }))
    }

    fn accuracy_at_budget(
        &self,
        strategy: &StrategyConfig,
        cases: &[SampledProblem],
        budget: usize,
    ) -> Result<Row> {
        let correct = cases.iter().map(|case| {
            let output = self.run_strategy(strategy, case, budget)?;
            Ok(f64::from(case.is_right(output.answer.as_deref())))
        });
        let accuracy =
            estimate_mean(&correct.collect::<Result<Vec<_>>>()?).named_values("accuracy");
        let mut row = to_row(json!({"strategy": strategy.name(), "budget": budget}))?;
        row.extend(accuracy.map(|(name, value)| (name, value.into())));
        Ok(row)
    }

    fn record_metrics(&self, job: &mut Job, cases: &[SampledProblem], rows: &[Row]) -> Result<()> {
        for (index, strategy) in self.configs().enumerate() {
            let own = rows.iter().skip(index).step_by(self.strategies.len());
            for (metric, column) in [
                ("accuracy", "correct"),
                ("reward", "score"),
                ("tokens", "tokens"),
                ("verifier_calls", "verifier_calls"),
                ("step_checks", "step_checks"),
                ("guess_accuracy", "guess_accuracy"),
            ] {
                let values = own.clone().map(|row| cell::number(row, column));
                let values = values.collect::<Result<Vec<_>>>()?;
                job.record_metric(format!("{}/{metric}", strategy.name()), mean(values));
            }
        }
        let pass_at_specs = self.pass_at_specs();
        let right: Vec<usize> = cases
            .iter()
            .map(|case| {
                let samples = pass_at_specs.iter().map(|spec| &case.samples[spec]);
                samples
                    .filter(|sample| case.is_right(extract_answer(&sample.completion.text)))
                    .count()
            })
            .collect();
        for &k in &self.pass_at {
            let chances = right.iter().map(|&right| pass_at_k(k, right, pass_at_specs.len()));
            job.record_metric(format!("pass@{k}"), mean(chances));
        }
        let samples = cases.iter().flat_map(|case| case.samples.values());
        job.record_metric(
            "tokens",
            samples.map(|sample| sample.completion.tokens.len() as f64).sum(),
        );
        Ok(())
    }
}

impl Operator for EvalStrategies {
    fn spec() -> OperatorSpec {
        let inputs = [MODEL.input("model"), TABLE.input("data"), REWARD_MODEL.optional("reward")];
        let outputs = [TABLE.output("data"), TABLE.output("budgets")];
        OperatorSpec { version: 2, ..OperatorSpec::new("eval.strategies", inputs, outputs) }
    }

    fn check(&self, checker: &mut ParamChecker) {
        let mut names = BTreeSet::new();
        for (index, strategy) in self.configs().enumerate() {
            let (place, name) = (format!("strategies.{index}"), strategy.name());
            if !is_valid_name(&name) {
                checker.fail(&place, format!("a strategy cannot be called `{name}`"), NAME_RULE);
            } else if !names.insert(name.clone()) {
                checker.fail(
                    &place,
                    format!("two strategies are called `{name}`"),
                    "give one a `name` of its own",
                );
            }
            if strategy.method == StrategyKind::Single && strategy.sample_specs().len() > 1 {
                checker.fail(
                    &place,
                    "`single` draws one sample",
                    "to pick from several, use `rerank` or `self_consistency`",
                );
            }
            if let Some(setting) = strategy.unused_setting() {
                let message = format!("`{name}` has no use for `{setting}`");
                checker.fail(&format!("{place}.{setting}"), message, "remove it");
            }
        }
        let learned =
            self.configs().position(|strategy| strategy.method == StrategyKind::LearnedVerifier);
        match (learned, checker.input_count("reward")) {
            (Some(index), 0) => checker.fail(
                &format!("strategies.{index}"),
                "`learned_verifier` needs a reward model",
                "under `inputs`, add `reward:` with a `train.reward` stage",
            ),
            (None, 1..) => checker.fail(
                "strategies",
                "no strategy would use the input `reward`",
                "add `learned_verifier` to `strategies`, or remove the input",
            ),
            _ => {}
        }
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let mut cases = data.collect(|row| {
            Ok(SampledProblem { problem: Problem::from_row(&row)?, samples: SampleCache::new() })
        })?;
        let model = load::model_from_input(job, "model")?;
        let prompts = encode_prompts(&model, &data)?;
        let learned =
            self.configs().filter(|strategy| strategy.method == StrategyKind::LearnedVerifier);
        let sampler = StrategySampler {
            job,
            model: &model,
            prompts: &prompts,
            max_new_tokens: self.max_new_tokens,
            stop: &self.stop,
            reward_model: load::reward_model(job)?,
            rewarded: learned.flat_map(StrategyConfig::sample_specs).collect(),
        };
        self.generate_samples(&sampler, &mut cases)?;

        let mut rows = vec![];
        for (prompt, case) in prompts.iter().zip(&cases) {
            let guess_probability = case.problem.guess_accuracy();
            let row = cell::with_columns(
                &prompt.row,
                json!({"operations": case.problem.required_operations()}),
            )?;
            for strategy in self.configs() {
                rows.push(cell::with_columns(
                    &row,
                    self.columns(strategy, case, guess_probability)?,
                )?);
            }
        }
        let budgets = self.configs().flat_map(|strategy| {
            self.token_budgets
                .iter()
                .map(|&budget| self.accuracy_at_budget(strategy, &cases, budget))
        });
        job.write("budgets", budgets)?;
        self.record_metrics(job, &cases, &rows)?;
        job.write("data", rows.into_iter().map(Ok)).map(drop)
    }
}
