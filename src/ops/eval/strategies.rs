use std::collections::BTreeSet;

use crate::model::Model;
use crate::model::generate::Settings;
use crate::ops::prelude::*;
use crate::ops::shared::models;
use crate::ops::shared::prompts::{Question, complete, questions};
use crate::pipeline::{NAME_RULE, is_name};
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::strategies::{Method, Sample, Strategy, Ticket};
use crate::tasks::countdown::verifier::{Scores, Verdict};
use crate::tasks::statistics::mean;

/// Answers Countdown problems with each test-time strategy, and grades the answers strictly.
///
/// There is a row for each problem and strategy, with `strategy`, `completion`, `expression`, `score`,
/// `correct`, `tokens` (what the strategy would spend alone) and `uses_verifier`. Strategies share
/// samples where their settings agree. Given `reward`, `rerank` uses that in place of the verifier.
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
    scores: Scores,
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
        let strategies = Method::ALL.map(|method| Choice(Strategy::new(method))).into();
        Self { strategies, max_new_tokens: 256, stop: vec![], scores: Scores::default() }
    }
}

impl Strategies {
    /// Each problem's samples, drawn in rounds until no strategy wants more.
    fn draw(
        &self,
        job: &Job,
        model: &Model,
        questions: &[Question],
        problems: &[Problem],
    ) -> Result<Vec<Vec<Sample>>> {
        let reward_model = models::reward_model(job)?;
        let mut pools: Vec<Vec<Sample>> = problems.iter().map(|_| vec![]).collect();
        loop {
            let mut wanted: Vec<(usize, Ticket)> = vec![];
            for (index, (problem, pool)) in problems.iter().zip(&pools).enumerate() {
                let first = wanted.len();
                for ticket in self.strategies.iter().flat_map(|Choice(strategy)| {
                    strategy.gather(problem, pool, job.has("reward")).1
                }) {
                    if !wanted[first..].contains(&(index, ticket)) {
                        wanted.push((index, ticket));
                    }
                }
            }
            if wanted.is_empty() {
                return Ok(pools);
            }
            let requests =
                Vec::from_iter(wanted.iter().map(|(index, ticket)| {
                    questions[*index].request(ticket.sampling, ticket.index)
                }));
            let (seed, max_new_tokens) = (job.seed("samples")?, self.max_new_tokens);
            let settings = Settings { seed, max_new_tokens, stop: &self.stop, record_draws: false };
            let completions = complete(job, model, &requests, &settings)?.completions;
            let pairs =
                Vec::from_iter(wanted.iter().zip(&completions).map(|((index, _), completion)| {
                    (&questions[*index].prompt, completion.text.as_str())
                }));
            let mut rewards = reward_model
                .as_ref()
                .map(|model| model.score(&pairs))
                .transpose()?
                .into_iter()
                .flatten();
            for ((index, ticket), completion) in wanted.into_iter().zip(completions) {
                pools[index].push(Sample { ticket, completion, reward: rewards.next() });
            }
        }
    }
}

impl Operator for Strategies {
    fn spec() -> Spec {
        Spec::new(
            "eval.strategies",
            [MODEL.input("model"), TABLE.input("data"), REWARD_MODEL.optional("reward")],
            [TABLE.output("data")],
        )
    }

    fn check(&self, checker: &mut Checker) {
        let mut names = BTreeSet::new();
        for (index, Choice(strategy)) in self.strategies.iter().enumerate() {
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
            if strategy.method == Method::Single && strategy.tickets().len() > 1 {
                checker.fail(
                    &place,
                    "`single` draws one sample",
                    "to pick from several, use `rerank` or `self_consistency`",
                );
            }
        }
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (data, has_reward_model) = (job.table("data")?, job.has("reward"));
        let problems = data.collect(|row| Problem::of(&row))?;
        let model = models::load(job, "model")?;
        let questions = questions(&model, &data)?;
        let pools = self.draw(job, &model, &questions, &problems)?;

        let mut rows = vec![];
        for ((question, problem), pool) in questions.iter().zip(&problems).zip(&pools) {
            for Choice(strategy) in &self.strategies {
                let samples = strategy.gather(problem, pool, has_reward_model).0;
                let pick = strategy
                    .pick(problem, &samples, &self.scores)
                    .context("a strategy drew no sample")?;
                let verdict = problem.verdict(pick.expression);
                let added = json!({
                    "strategy": strategy.name(),
                    "completion": pick.completion,
                    "expression": pick.expression,
                    "score": self.scores.of(verdict),
                    "correct": verdict == Verdict::Right,
                    "tokens": pick.tokens,
                    "uses_verifier": strategy.uses_verifier(has_reward_model),
                });
                rows.push(cell::with(&question.row, added)?);
            }
        }
        for (index, Choice(strategy)) in self.strategies.iter().enumerate() {
            for (metric, column) in
                [("accuracy", "correct"), ("reward", "score"), ("tokens", "tokens")]
            {
                let values = rows
                    .iter()
                    .skip(index)
                    .step_by(self.strategies.len())
                    .map(|row| cell::number(row, column));
                job.metric(
                    format!("{}/{metric}", strategy.name()),
                    mean(values.collect::<Result<Vec<_>>>()?),
                );
            }
        }
        job.write("data", rows.into_iter().map(Ok))?;
        job.metric(
            "tokens",
            pools.iter().flatten().map(|sample| sample.completion.tokens.len() as f64).sum(),
        );
        Ok(())
    }
}
