//! The operator `eval.strategies`.

mod config;
mod countdown_task;
mod evaluation;
mod graded_task;
mod sampler;
mod task;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use self::config::{StrategyConfig, StrategyEntry, StrategyKind};
use self::countdown_task::CountdownTask;
use self::evaluation::{StrategyEvaluation, StrategyResults};
use self::graded_task::{GradedProblem, GradedTask, blind};
use self::sampler::StrategySampler;
use self::task::StrategyTask;
use crate::engine::{Source, SourceResolver};
use crate::grading::GOLD_COLUMNS;
use crate::inference::generation::encode_prompts;
use crate::inference::load;
use crate::ops::grader_config::{
    GraderConfig, GraderKind, GraderList, GraderModels, MODEL_INPUTS, NO_GRADER,
};
use crate::ops::prelude::*;
use crate::pipeline::{NAME_RULE, is_valid_name};
use crate::tasks::countdown::Problem;
use crate::text::counted;

/// Answers each row's prompt with each test-time strategy, and grades the answers.
///
/// The output has a row for each problem and strategy, with `strategy`, `completion`, `extracted`, `score`, `uses_verifier`,
/// and `correct` if the grader tells right from wrong. `tokens` and `verifier_calls` are what the strategy would cost alone, although
/// strategies share samples where their settings agree. Votes are on `extracted`, and no strategy sees the gold answer.
/// The input `reward` is for `learned_verifier` and the `reward` grader.
///
/// With no `grader` the rows are Countdown problems, and their exact verifier is used. The output then has `expression` in place of
/// `extracted`, and also `step_checks`, `operations` (`sums` or `products`), and `guess_accuracy`: the accuracy of random
/// expressions with as many verifier calls.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EvalStrategies {
    /// Each strategy is a name, or a map such as `{use: rerank, name: best_of_16, samples: 16}`. The default list loses those that cannot run on the task.
    #[schemars(length(min = 1))]
    strategies: Vec<StrategyEntry>,
    /// The maximum number of tokens in a completion.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// Strings that end a completion. They are kept in it.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
    #[serde(flatten)]
    grading: GraderConfig,
    /// The grader that strategies such as `rerank` and `revise` may ask. It cannot read the gold answer. It accepts a sample that scores 1, or that reaches its `threshold`.
    #[schemars(extend("x-documented-in" = "eval.grade"))]
    verifier: Option<GraderList>,
    /// The output `budgets` gives each strategy's accuracy when it may generate only this many tokens for a problem.
    #[schemars(length(min = 1), inner(range(min = 1)))]
    token_budgets: BTreeSet<usize>,
    /// Each k adds the metric `pass@k`: the chance that k samples at temperature 0.6, top-k 20 and top-p 0.95 include a right one. It uses the gold answer, so it is a ceiling.
    #[schemars(inner(range(min = 1, max = 10_000)))]
    pass_at: BTreeSet<usize>,
}

impl Default for EvalStrategies {
    fn default() -> Self {
        Self {
            strategies: StrategyKind::IN_THE_PAPER
                .map(|kind| StrategyEntry(StrategyConfig::new(kind)))
                .into(),
            max_new_tokens: 256,
            stop: vec![],
            grading: GraderConfig::default(),
            verifier: None,
            token_budgets: [64, 128, 256, 512, 1024].into(),
            pass_at: BTreeSet::new(),
        }
    }
}

impl EvalStrategies {
    /// Returns the graders. The input `reward` implies none, since it may be meant for `learned_verifier`.
    fn graders(&self, has_judge: bool) -> GraderList {
        let verifier_judges =
            self.verifier.as_ref().is_some_and(|verifier| verifier.uses(GraderKind::Judge));
        self.grading.resolve(|input| input == "judge" && has_judge && !verifier_judges)
    }

    fn is_countdown(&self, has_judge: bool) -> bool {
        self.verifier.is_none() && self.graders(has_judge).is_plain_countdown()
    }

    /// Returns the strategies to run. Those in the default list that the task cannot use are left out.
    fn configs(&self, has_judge: bool) -> Vec<StrategyConfig> {
        let mut configs: Vec<_> = self.strategies.iter().map(|entry| entry.0.clone()).collect();
        if !self.is_countdown(has_judge) && self.strategies == Self::default().strategies {
            configs.retain(|config| {
                !config.needs_countdown() && (self.verifier.is_some() || !config.uses_verifier())
            });
        }
        configs
    }

    /// Returns the columns that may hold the gold answer.
    fn hidden_columns<'a>(&self, graders: &'a GraderList) -> Vec<&'a str> {
        GOLD_COLUMNS.into_iter().chain(graders.0.iter().map(|part| part.answer_column())).collect()
    }

    fn check_strategies(&self, checker: &mut ParamChecker) {
        let has_judge = checker.input_count("judge") > 0;
        let is_countdown = self.is_countdown(has_judge);
        let mut names = BTreeSet::new();
        for (index, strategy) in self.configs(has_judge).iter().enumerate() {
            let path = format!("strategies.{index}");
            let name = strategy.name();
            if !is_valid_name(&name) {
                checker.fail(&path, format!("a strategy cannot be called `{name}`"), NAME_RULE);
            } else if !names.insert(name.clone()) {
                checker.fail(
                    &path,
                    format!("two strategies are called `{name}`"),
                    "give one a `name` of its own",
                );
            }
            if strategy.method == StrategyKind::Single && strategy.sample_specs().len() > 1 {
                checker.fail(
                    &path,
                    "`single` draws one sample",
                    "to pick from several, use `rerank` or `self_consistency`",
                );
            }
            if let Some(setting) = strategy.unused_setting() {
                let message = format!("`{name}` has no use for `{setting}`");
                checker.fail(&format!("{path}.{setting}"), message, "remove it");
            }
            if strategy.method == StrategyKind::LearnedVerifier
                && checker.input_count("reward") == 0
            {
                let hint = "under `inputs`, add `reward:` with a `train.reward` stage";
                checker.fail(&path, "`learned_verifier` needs a reward model", hint);
            }
            if !is_countdown && strategy.needs_countdown() {
                let message =
                    format!("`{name}` only suits Countdown, with no `grader` or `verifier`");
                checker.fail(
                    &path,
                    message,
                    "use `rerank`, `self_consistency`, `confidence` or `revise`",
                );
            } else if !is_countdown && strategy.uses_verifier() && self.verifier.is_none() {
                let hint = "set `verifier` to a grader that needs no gold answer, such as `json`, `command` or `judge`";
                checker.fail(&path, format!("`{name}` needs a `verifier`"), hint);
            }
        }
    }

    fn check_graders(&self, checker: &mut ParamChecker) {
        let has_judge = checker.input_count("judge") > 0;
        let graders = self.graders(has_judge);
        let configs = self.configs(has_judge);
        self.grading.check_graders(checker, &graders);
        if let Some(verifier) = &self.verifier {
            verifier.check(checker, "verifier", &self.hidden_columns(&graders));
            MODEL_INPUTS
                .iter()
                .for_each(|model| model.check_connected(checker, "verifier", verifier));
            if !configs.iter().any(StrategyConfig::uses_verifier) {
                let hint = "add `rerank` or `revise` to `strategies`, or remove `verifier`";
                checker.warn("verifier", "no strategy asks the verifier", hint);
            }
            // `rerank` falls back on the highest score, and the others need a yes or a no.
            let needs_verdict = configs
                .iter()
                .find(|config| config.uses_verifier() && config.method != StrategyKind::Rerank);
            let is_continuous = verifier.0.iter().any(|part| {
                MODEL_INPUTS.iter().any(|model| model.kind == part.kind) && part.threshold.is_none()
            });
            if let Some(strategy) = needs_verdict.filter(|_| is_continuous) {
                let name = strategy.name();
                let message =
                    format!("a model rarely scores exactly 1, so `{name}` may accept no sample");
                checker.warn("verifier", message, "give the verifier a `threshold`, such as 0.5");
            }
        }
        let is_used =
            |kind| [&graders].into_iter().chain(&self.verifier).any(|list| list.uses(kind));
        self.grading.check_scores_are_used(checker, is_used(GraderKind::Countdown));
        for model in MODEL_INPUTS.iter().filter(|model| !is_used(model.kind)) {
            if model.kind != GraderKind::Reward {
                model.check_not_connected(checker);
            } else if checker.input_count("reward") > 0
                && configs.iter().all(|config| config.method != StrategyKind::LearnedVerifier)
            {
                let hint = "add `learned_verifier` to `strategies`, or remove the input";
                checker.fail("strategies", "no strategy would use the input `reward`", hint);
            }
        }
    }

    fn evaluate(&self, job: &Job) -> Result<StrategyResults> {
        let data = job.table("data")?;
        let is_countdown = self.is_countdown(job.has_input("judge"));
        let countdown_problems = is_countdown.then(|| {
            data.collect(|row| {
                ensure!(self.grading.grader.is_some() || row.contains_key("nums"), NO_GRADER);
                Problem::from_row(&row)
            })
        });
        let countdown_problems = countdown_problems.transpose()?;
        let model = load::model_from_input(job, "model")?;
        let prompts = encode_prompts(job, &model, &data)?;
        let models = GraderModels::load(job)?;
        let strategies = self.configs(job.has_input("judge"));
        let specs_of = |is_wanted: fn(&&StrategyConfig) -> bool| {
            strategies.iter().filter(is_wanted).flat_map(StrategyConfig::sample_specs).collect()
        };
        let sampler = StrategySampler {
            job,
            model: &model,
            prompts: &prompts,
            max_new_tokens: self.max_new_tokens,
            stop: &self.stop,
            reward_model: models.reward.as_ref(),
            rewarded: specs_of(|config| config.method == StrategyKind::LearnedVerifier),
            is_countdown,
        };
        let run = |task: &dyn StrategyTask| {
            let token_budgets = &self.token_budgets;
            StrategyEvaluation {
                task,
                sampler: &sampler,
                strategies: &strategies,
                token_budgets,
                pass_at: &self.pass_at,
            }
            .run()
        };
        if let Some(problems) = countdown_problems {
            return run(&CountdownTask { problems, scores: self.grading.scores });
        }

        let context = self.grading.context(job, &models);
        let graders = self.graders(job.has_input("judge"));
        let grader = graders.open(&context, "grader")?;
        let verifier =
            self.verifier.as_ref().map(|list| list.open(&context, "verifier")).transpose()?;
        let hidden = self.hidden_columns(&graders);
        let mut problems = vec![];
        let mut notes = RowNotes::default();
        for (index, prompt) in prompts.iter().enumerate() {
            let location = data.describe_row(index);
            // A `trace` from an earlier stage would be mistaken for the model's own thinking.
            let mut row = prompt.row.clone();
            row.shift_remove("trace");
            let blind_row = blind(&row, &hidden);
            self.grading.check_row(&grader, &row, &mut notes).context(location.clone())?;
            verifier
                .iter()
                .try_for_each(|verifier| verifier.check_row(&blind_row))
                .context(location.clone())?;
            let starts_in_thinking = model.tokenizer.ends_in_thinking(&prompt.tokens)?;
            problems.push(GradedProblem { row, blind_row, location, starts_in_thinking });
        }
        job.note_rows(notes);
        let verified = specs_of(|config| config.uses_verifier());
        let results =
            run(&GradedTask { problems, grader: &grader, verifier: verifier.as_ref(), verified })?;
        [&grader].into_iter().chain(&verifier).try_for_each(|grader| grader.finish())?;
        Ok(results)
    }
}

impl Operator for EvalStrategies {
    fn spec() -> OperatorSpec {
        let inputs = [
            MODEL.input("model"),
            TABLE.input("data"),
            REWARD_MODEL.optional("reward"),
            MODEL.optional("judge").or(&[REMOTE_MODEL]),
        ];
        let outputs = [TABLE.output("data"), TABLE.output("budgets")];
        OperatorSpec { version: 4, ..OperatorSpec::new("eval.strategies", inputs, outputs) }
    }

    fn check(&self, checker: &mut ParamChecker) {
        self.check_strategies(checker);
        self.check_graders(checker);
        use GraderKind::{Chrf, F1, Judge, Reward, RougeL};
        let mut parts = self.grading.grader.iter().flat_map(|graders| &graders.0);
        if !self.pass_at.is_empty()
            && parts.any(|part| {
                part.threshold.is_none() && [Chrf, F1, Judge, Reward, RougeL].contains(&part.kind)
            })
        {
            checker.warn(
                "pass_at",
                "only a score of exactly 1 passes",
                "give the grader a `threshold`",
            );
        }
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn commands(&self) -> Vec<Vec<String>> {
        let of_verifier = self.verifier.iter().flat_map(GraderList::commands);
        self.grading.commands().into_iter().chain(of_verifier).collect()
    }

    fn sources(&self, resolver: &SourceResolver) -> Result<Vec<Source>> {
        let mut sources = self.grading.sources(resolver)?;
        if let Some(verifier) = &self.verifier {
            sources.extend(verifier.sources(resolver, "verifier")?);
        }
        Ok(sources)
    }

    /// Version 4 changed graders other than Countdown's, and their intervals.
    fn unchanged_since(&self, _: &dyn Fn(&str) -> bool) -> Option<u32> {
        (self.grading.grader.is_none() && self.verifier.is_none()).then_some(2)
    }

    fn correction(&self, _: &dyn Fn(&str) -> bool) -> Option<Correction> {
        Some(Correction { version: 3, checks: corrections::PROMPTS })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let StrategyResults { rows, budget_rows, metrics } = self.evaluate(job)?;
        job.write("budgets", budget_rows.into_iter().map(Ok))?;
        metrics.into_iter().for_each(|(name, value)| job.record_metric(name, value));
        if !self.pass_at.is_empty() {
            job.note("pass@k is a ceiling, and not a strategy: it counts a problem as solved if any sample is right");
        }
        let unscored = rows.iter().filter(|row| row["score"].is_null()).count();
        if unscored > 0 {
            job.record_metric("unscored", unscored as f64);
            job.note(format!(
                "{} got no `score`, and count in no mean",
                counted(unscored, "answer")
            ));
        }
        job.write("data", rows.into_iter().map(Ok)).map(drop)
    }
}
