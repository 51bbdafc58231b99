mod config;
mod sampler;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use indexmap::IndexSet;

use self::config::{Method, Strategy};
use self::sampler::Sampler;
use crate::inference::generation::encode_prompts;
use crate::inference::load;
use crate::ops::prelude::*;
use crate::pipeline::{NAME_RULE, is_name};
use crate::statistics::{estimate, mean, pass_at_k};
use crate::strategies::{Sample, SampleCache, SampleSpec, StrategyOutput, Trial};
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::strategies::read_sample;
use crate::tasks::countdown::verifier::{Verdict, VerdictScores, answer};

/// Answers Countdown problems with each test-time strategy, and grades the answers strictly.
///
/// There is a row for each problem and strategy, with `strategy`, `completion`, `expression`, `score`, `correct`,
/// `uses_verifier`, what the strategy would spend alone (`tokens`, `verifier_calls`, `step_checks`), `operations`
/// (`sums` or `products`), and `guess_accuracy`: the chance that as many random expressions as it may verify hold a right one.
/// Strategies share samples where their settings agree. `reward` is for `learned_verifier`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Strategies {
    /// Each is a name, or a map such as `{use: rerank, name: best_of_16, samples: 16}`.
    #[schemars(length(min = 1))]
    strategies: Vec<Choice>,
    /// The longest completion.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// Texts that end a completion, and stay in it.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
    /// What the verifier gives.
    scores: VerdictScores,
    /// The output `budgets` has each strategy's accuracy if it is cut off after generating so many tokens for a problem.
    #[schemars(length(min = 1), inner(range(min = 1)))]
    token_budgets: BTreeSet<usize>,
    /// Each k adds the metric `pass@k`: the chance that k samples at temperature 0.6, top-k 20 and top-p 0.95 hold a right one.
    #[schemars(inner(range(min = 1, max = 10_000)))]
    pass_at: BTreeSet<usize>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(from = "Written", into = "Written")]
struct Choice(Strategy);

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
enum Written {
    Name(Method),
    Settings(Strategy),
}

impl From<Written> for Choice {
    fn from(written: Written) -> Self {
        match written {
            Written::Name(method) => Self(Strategy::new(method)),
            Written::Settings(strategy) => Self(strategy.canonical()),
        }
    }
}

impl From<Choice> for Written {
    fn from(Choice(strategy): Choice) -> Self {
        if strategy == Strategy::new(strategy.method) {
            Self::Name(strategy.method)
        } else {
            Self::Settings(strategy)
        }
    }
}

impl Default for Strategies {
    fn default() -> Self {
        Self {
            strategies: Method::OF_THE_PAPER.map(|method| Choice(Strategy::new(method))).into(),
            max_new_tokens: 256,
            stop: vec![],
            scores: VerdictScores::default(),
            token_budgets: [64, 128, 256, 512, 1024].into(),
            pass_at: BTreeSet::new(),
        }
    }
}

/// A problem with every sample that has been drawn for it.
struct Case {
    problem: Problem,
    pool: SampleCache,
}

impl Case {
    fn is_right(&self, expression: Option<&str>) -> bool {
        self.problem.verdict(expression) == Verdict::Right
    }
}

impl Strategies {
    fn each(&self) -> impl Iterator<Item = &Strategy> {
        self.strategies.iter().map(|Choice(strategy)| strategy)
    }

    fn trial<'a>(&'a self, case: &'a Case) -> Trial<'a> {
        Trial::new(&case.pool, self.max_new_tokens)
    }

    fn outcome(
        &self,
        strategy: &Strategy,
        case: &Case,
        most_tokens: usize,
    ) -> Result<StrategyOutput> {
        strategy
            .run(self.trial(case).with_token_budget(most_tokens), &case.problem)
            .ok()
            .context("a sample was not drawn")
    }

    /// The samples that pass@k is estimated from.
    fn passes(&self) -> Vec<SampleSpec> {
        let samples = Some(self.pass_at.last().copied().unwrap_or(0));
        Strategy { samples, ..Strategy::new(Method::Single) }.sample_specs()
    }

    /// Draws in rounds, until no strategy wants more.
    fn draw(&self, sampler: &Sampler, cases: &mut [Case]) -> Result<()> {
        let with_each = |index| self.each().map(move |strategy| (index, strategy));
        let mut unfinished = Vec::from_iter((0..cases.len()).flat_map(with_each));
        let passes = |index| self.passes().into_iter().map(move |spec| (index, spec));
        let mut orders = IndexSet::from_iter((0..cases.len()).flat_map(passes));
        loop {
            unfinished.retain(|&(index, strategy)| {
                let wanted = strategy.run(self.trial(&cases[index]), &cases[index].problem).err();
                let specs = wanted.iter().flat_map(|wanted| &wanted.0);
                orders.extend(specs.map(|spec| (index, spec.clone())));
                wanted.is_some()
            });
            if orders.is_empty() {
                return Ok(());
            }
            for ((index, spec), completion, reward) in sampler.draw(std::mem::take(&mut orders))? {
                let sample = read_sample(&cases[index].problem, &self.scores, completion);
                cases[index].pool.insert(spec, Sample { reward, ..sample });
            }
        }
    }

    /// The columns that `strategy` adds to a problem's row.
    fn columns(&self, strategy: &Strategy, case: &Case, chance: f64) -> Result<Value> {
        let outcome = self.outcome(strategy, case, usize::MAX)?;
        let verdict = case.problem.verdict(outcome.answer.as_deref());
        let guesses = strategy.allowance().max(outcome.verifier_calls);
        Ok(json!({
            "strategy": strategy.name(),
            "completion": outcome.completion,
            "expression": outcome.answer,
            "score": self.scores.of(verdict),
            "correct": verdict == Verdict::Right,
            "tokens": outcome.tokens,
            "uses_verifier": strategy.uses_verifier(),
            "verifier_calls": outcome.verifier_calls,
            "step_checks": outcome.step_checks,
            "guess_accuracy": 1.0 - (1.0 - chance).powf(guesses as f64),
        }))
    }

    fn at_budget(&self, strategy: &Strategy, cases: &[Case], budget: usize) -> Result<Row> {
        let correct = cases.iter().map(|case| {
            let outcome = self.outcome(strategy, case, budget)?;
            Ok(f64::from(case.is_right(outcome.answer.as_deref())))
        });
        let accuracy = estimate(&correct.collect::<Result<Vec<_>>>()?).named("accuracy");
        let mut row = to_row(json!({"strategy": strategy.name(), "budget": budget}))?;
        row.extend(accuracy.map(|(name, value)| (name, value.into())));
        Ok(row)
    }

    fn measure(&self, job: &mut Job, cases: &[Case], rows: &[Row]) -> Result<()> {
        for (index, strategy) in self.each().enumerate() {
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
                job.metric(format!("{}/{metric}", strategy.name()), mean(values));
            }
        }
        let passes = self.passes();
        let right = Vec::from_iter(cases.iter().map(|case| {
            let samples = passes.iter().map(|spec| &case.pool[spec]);
            samples.filter(|sample| case.is_right(answer(&sample.completion.text))).count()
        }));
        for &k in &self.pass_at {
            let chances = right.iter().map(|&right| pass_at_k(k, right, passes.len()));
            job.metric(format!("pass@{k}"), mean(chances));
        }
        let samples = cases.iter().flat_map(|case| case.pool.values());
        job.metric("tokens", samples.map(|sample| sample.completion.tokens.len() as f64).sum());
        Ok(())
    }
}

impl Operator for Strategies {
    fn spec() -> OperatorSpec {
        let inputs = [MODEL.input("model"), TABLE.input("data"), REWARD_MODEL.optional("reward")];
        let outputs = [TABLE.output("data"), TABLE.output("budgets")];
        OperatorSpec { version: 2, ..OperatorSpec::new("eval.strategies", inputs, outputs) }
    }

    fn check(&self, checker: &mut ParamChecker) {
        let mut names = BTreeSet::new();
        for (index, strategy) in self.each().enumerate() {
            let (place, name) = (format!("strategies.{index}"), strategy.name());
            if !is_name(&name) {
                checker.fail(&place, format!("a strategy cannot be called `{name}`"), NAME_RULE);
            } else if !names.insert(name.clone()) {
                checker.fail(
                    &place,
                    format!("two strategies are called `{name}`"),
                    "give one a `name` of its own",
                );
            }
            if strategy.method == Method::Single && strategy.sample_specs().len() > 1 {
                checker.fail(
                    &place,
                    "`single` draws one sample",
                    "to pick from several, use `rerank` or `self_consistency`",
                );
            }
            if let Some(setting) = strategy.idle_setting() {
                let message = format!("`{name}` has no use for `{setting}`");
                checker.fail(&format!("{place}.{setting}"), message, "remove it");
            }
        }
        let learned = self.each().position(|strategy| strategy.method == Method::LearnedVerifier);
        match (learned, checker.connected("reward")) {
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
        let mut cases =
            data.collect(|row| Ok(Case { problem: Problem::of(&row)?, pool: SampleCache::new() }))?;
        let model = load::model(job, "model")?;
        let questions = encode_prompts(&model, &data)?;
        let learned = self.each().filter(|strategy| strategy.method == Method::LearnedVerifier);
        let sampler = Sampler {
            job,
            model: &model,
            questions: &questions,
            max_new_tokens: self.max_new_tokens,
            stop: &self.stop,
            reward_model: load::reward_model(job)?,
            scored: learned.flat_map(Strategy::sample_specs).collect(),
        };
        self.draw(&sampler, &mut cases)?;

        let mut rows = vec![];
        for (question, case) in questions.iter().zip(&cases) {
            let chance = case.problem.chance_of_a_guess();
            let row = cell::with(&question.row, json!({"operations": case.problem.operations()}))?;
            for strategy in self.each() {
                rows.push(cell::with(&row, self.columns(strategy, case, chance)?)?);
            }
        }
        let budgets = self.each().flat_map(|strategy| {
            self.token_budgets.iter().map(|&budget| self.at_budget(strategy, &cases, budget))
        });
        job.write("budgets", budgets)?;
        self.measure(job, &cases, &rows)?;
        job.write("data", rows.into_iter().map(Ok)).map(drop)
    }
}
