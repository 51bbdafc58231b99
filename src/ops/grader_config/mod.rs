//! The parameters that choose a grader, in `eval.grade`, `eval.strategies` and the RL trainers.

mod check;
mod list;
mod part;

use indexmap::IndexSet;

pub use self::check::{MODEL_INPUTS, RESERVED_NAMES};
pub use self::list::GraderList;
pub use self::part::GraderKind;
use crate::engine::{Source, SourceResolver};
use crate::grading::graders::judge::JudgeSettings;
use crate::grading::weighted_sum::WeightedSum;
use crate::inference::language_model::LanguageModel;
use crate::inference::load;
use crate::ops::prelude::*;
use crate::table::template;
use crate::tasks::countdown::verifier::VerdictScores;
use crate::train::reward::RewardModel;

/// What a user is told when `grader` is left out and the rows are not Countdown problems.
pub const NO_GRADER: &str = "`grader` is not set, and its default only suits Countdown; set it to one of \
    match, contains, number, regex, json, tool_call, rouge_l, chrf, expression, command, exact, f1, judge or reward";

// The parameters that `eval.grade`, `eval.strategies` and the RL trainers share.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GraderConfig {
    /// A grader's name, a map with its settings, or a list of them whose weighted scores are added up. Defaults to `reward` or `judge` if that input is given, and otherwise to `countdown`.
    #[schemars(extend("x-documented-in" = "eval.grade"))]
    pub grader: Option<GraderList>,
    /// The scores that the `countdown` grader gives.
    #[schemars(extend("x-documented-in" = "eval.grade"))]
    pub scores: VerdictScores,
}

/// The stage's inputs `judge` and `reward`, loaded once for all its graders.
pub struct GraderModels {
    pub judge: Option<LanguageModel>,
    pub reward: Option<RewardModel>,
}

/// What graders are built from besides their own settings.
pub struct GraderContext<'a> {
    pub job: &'a Job<'a>,
    pub models: &'a GraderModels,
    pub countdown_scores: VerdictScores,
    pub judge_defaults: JudgeSettings<'a>,
}

impl GraderModels {
    pub fn load(job: &Job) -> Result<Self> {
        let judge =
            job.has_input("judge").then(|| LanguageModel::from_input(job, "judge")).transpose()?;
        Ok(Self { judge, reward: load::reward_model(job)? })
    }
}

impl GraderConfig {
    /// Returns the graders, with the default that follows from the inputs for which `is_connected` holds.
    pub fn resolve(&self, is_connected: impl Fn(&str) -> bool) -> GraderList {
        let implied = MODEL_INPUTS.iter().find(|model| is_connected(model.input));
        let default = implied.map_or(GraderKind::Countdown, |model| model.kind);
        self.grader.clone().unwrap_or_else(|| GraderList::of(default))
    }

    /// Checks the graders of a stage whose inputs `judge` and `reward` have no other use.
    pub fn check(&self, checker: &mut ParamChecker) {
        let graders = self.resolve(|input| checker.input_count(input) > 0);
        self.check_graders(checker, &graders);
        for model in MODEL_INPUTS.iter().filter(|model| !graders.uses(model.kind)) {
            model.check_not_connected(checker);
        }
        self.check_scores_are_used(checker, graders.uses(GraderKind::Countdown));
        for (index, _) in graders.0.iter().enumerate().filter(|(_, part)| part.threshold.is_some())
        {
            checker.warn(
                &format!("{}.threshold", graders.path_of("grader", index)),
                "`threshold` has no effect outside `eval.strategies`",
                "remove it; an `expression` grader can turn a score into true or false",
            );
        }
    }

    pub fn check_graders(&self, checker: &mut ParamChecker, graders: &GraderList) {
        graders.check(checker, "grader", &[]);
        MODEL_INPUTS.iter().for_each(|model| model.check_connected(checker, "grader", graders));
    }

    pub fn check_scores_are_used(&self, checker: &mut ParamChecker, is_used: bool) {
        let defaults = json!(VerdictScores::default());
        let scores = to_row(self.scores).unwrap_or_default();
        for (name, _) in scores.iter().filter(|(name, value)| !is_used && **value != defaults[name])
        {
            checker.warn(
                &format!("scores.{name}"),
                format!(
                    "`scores.{name}` has no effect, since only the `countdown` grader reads it"
                ),
                "remove it; `weight` and the `expression` grader shape other graders' scores",
            );
        }
    }

    /// Returns the earliest version of an RL trainer that graded as it does now.
    ///
    /// In version 2, `exact` and `f1` stopped dropping signs and decimal points, and all but `countdown`
    /// stopped grading thinking. Version 4 changed `tool_call`, and how templates compare numbers.
    pub fn unchanged_since(&self, is_connected: impl Fn(&str) -> bool) -> Option<u32> {
        let graders = self.resolve(is_connected);
        let is_changed = graders.uses(GraderKind::ToolCall)
            || graders.uses(GraderKind::Expression)
            || template::has_comparison(&json!(graders));
        (!is_changed).then_some(if graders.is_plain_countdown() { 1 } else { 2 })
    }

    pub fn commands(&self) -> Vec<Vec<String>> {
        self.grader.iter().flat_map(GraderList::commands).collect()
    }

    pub fn sources(&self, resolver: &SourceResolver) -> Result<Vec<Source>> {
        self.grader.as_ref().map_or(Ok(vec![]), |graders| graders.sources(resolver, "grader"))
    }

    pub fn context<'a>(&self, job: &'a Job<'a>, models: &'a GraderModels) -> GraderContext<'a> {
        GraderContext {
            job,
            models,
            countdown_scores: self.scores,
            judge_defaults: JudgeSettings::default(),
        }
    }

    /// Fails if `grader` cannot grade `row`. If no grader was chosen, the error lists them.
    pub fn check_row(&self, grader: &WeightedSum, row: &Row, notes: &mut RowNotes) -> Result<()> {
        // Of the default graders, only `countdown` reads thinking.
        let is_countdown_by_default = self.grader.is_none() && grader.0[0].grader.reads_thinking();
        ensure!(!is_countdown_by_default || row.contains_key("nums"), NO_GRADER);
        grader.check_row(row)?;
        let caveats: IndexSet<&str> =
            grader.0.iter().filter_map(|part| part.grader.caveat(row)).collect();
        caveats.into_iter().for_each(|caveat| notes.add(caveat));
        Ok(())
    }
}
