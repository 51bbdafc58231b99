//! The settings of one grader, and the grader that they stand for. Every grader is listed here.

use super::GraderContext;
use crate::grading::extract::{ExtractConfig, Extractor, compile_pattern};
use crate::grading::graders::chrf::ChrfGrader;
use crate::grading::graders::command::CommandGrader;
use crate::grading::graders::contains::ContainsGrader;
use crate::grading::graders::exact::ExactGrader;
use crate::grading::graders::expression::ExpressionGrader;
use crate::grading::graders::f1::F1Grader;
use crate::grading::graders::json::{JsonGrader, compile_schema};
use crate::grading::graders::judge::{JudgeGrader, JudgeSettings};
use crate::grading::graders::number::NumberGrader;
use crate::grading::graders::regex::RegexGrader;
use crate::grading::graders::reward_model::RewardModelGrader;
use crate::grading::graders::rouge_l::RougeLGrader;
use crate::grading::graders::text_match::MatchGrader;
use crate::grading::graders::tool_call::ToolCallGrader;
use crate::grading::normalize::Normalization;
use crate::grading::weighted_sum::WeightedGrader;
use crate::grading::{ANSWER, Grader, ReferenceColumn};
use crate::inference::prompt_template::PromptTemplate;
use crate::ops::prelude::*;
use crate::program::ProgramConfig;
use crate::table::template::Template;
use crate::tasks::countdown::grader::CountdownGrader;

// The value of `use`.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GraderKind {
    Match,
    Contains,
    Number,
    Regex,
    Json,
    ToolCall,
    RougeL,
    Chrf,
    Expression,
    Command,
    Exact,
    F1,
    #[default]
    Countdown,
    Judge,
    Reward,
}

impl GraderKind {
    /// The graders that cannot work without a reference answer.
    const NEED_AN_ANSWER: &[Self] = &[
        Self::Match,
        Self::Contains,
        Self::Number,
        Self::ToolCall,
        Self::RougeL,
        Self::Chrf,
        Self::Exact,
        Self::F1,
    ];

    pub fn name(self) -> String {
        cell::display(&json!(self)).into_owned()
    }
}

/// One grader with its settings.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct GraderPart {
    /// The grader.
    #[serde(rename = "use")]
    pub kind: GraderKind,
    /// The name of this part's column, metric and curve. In a list it defaults to `use`.
    pub name: Option<String>,
    /// What the score is multiplied by. Defaults to 1.
    pub weight: Option<f64>,
    /// In `eval.strategies`: the lowest score that a verifier accepts, and that `pass_at` counts. Defaults to 1.
    pub threshold: Option<f64>,
    /// The part of the completion to grade. If it is not there, the score is 0.
    pub extract: Option<ExtractConfig>,
    /// The column with the reference answer. Defaults to `answer`. For `json`, `""` compares with no answer.
    pub answer_column: Option<String>,
    /// For `match` and `contains`: ignore upper and lower case.
    pub ignore_case: Option<bool>,
    /// For `exact` and `f1`: `squad` drops all punctuation, as SQuAD and HotpotQA do. The default keeps it in `-5`, `1.5` and `C++`.
    pub normalize: Option<Normalization>,
    /// For `number`: the largest difference that still counts as equal. Defaults to 0.
    #[schemars(range(min = 0))]
    pub tolerance: Option<f64>,
    /// For `regex`: the pattern to find.
    pub pattern: Option<String>,
    /// For `json`: a JSON Schema that the value must fit.
    pub schema: Option<Row>,
    /// For `expression`: a Jinja expression over the row, `completion`, `extracted` and `trace`.
    pub score: Option<String>,
    /// For `command`: the program and its arguments.
    #[schemars(length(min = 1))]
    pub run: Option<Vec<String>>,
    /// For `command`: further files or globs that the program reads.
    pub files: Option<Vec<String>>,
    /// For `command`: the seconds to wait for each reply, as in `data.command`.
    #[schemars(extend("exclusiveMinimum" = 0, "x-execution-only" = true))]
    pub timeout: Option<f64>,
    /// For `judge`: the prompt template. The default shows the question, any reference answer and the completion.
    pub prompt: Option<PromptTemplate>,
    /// For a local `judge`: the word that means 1, and the word that means 0. Defaults to `yes` and `no`.
    #[schemars(inner(length(min = 1)))]
    pub labels: Option<[String; 2]>,
    /// For a remote `judge`: the maximum number of tokens in a reply, including its thinking. Defaults to 2048.
    #[schemars(range(min = 1))]
    pub max_new_tokens: Option<usize>,
}

impl GraderPart {
    pub fn new(kind: GraderKind) -> Self {
        Self { kind, ..Self::default() }
    }

    /// Returns the settings that differ from their defaults, so that writing a default out changes no cache key.
    pub fn given_settings(&self) -> Row {
        let defaults = json!({
            "weight": 1.0,
            "ignore_case": false,
            "normalize": Normalization::default(),
            "tolerance": 0.0,
            "files": [],
        });
        let mut settings = to_row(self).unwrap_or_default();
        settings.retain(|name, value| !value.is_null() && *value != defaults[name]);
        settings
    }

    /// Returns the name of the part's own column. A lone grader with no `name` has only `score`.
    pub fn column_name(&self, is_alone: bool) -> Option<String> {
        let default = match self.kind {
            // An RL log already has a column `reward`.
            GraderKind::Reward => "reward_model".to_owned(),
            kind => kind.name(),
        };
        self.name.clone().or((!is_alone).then_some(default))
    }

    pub fn answer_column(&self) -> &str {
        self.answer_column.as_deref().unwrap_or(ANSWER)
    }

    /// Whether the part always compares with a reference answer.
    pub fn reads_answer(&self) -> bool {
        self.answer_column.as_ref().is_some_and(|column| !column.is_empty())
            || GraderKind::NEED_AN_ANSWER.contains(&self.kind)
    }

    pub fn program(&self) -> Option<ProgramConfig> {
        Some(ProgramConfig {
            run: self.run.clone()?,
            files: self.files.clone().unwrap_or_default(),
            timeout: self.timeout,
        })
    }

    /// Builds the grader. `parameter` is the stage's parameter that holds this part.
    pub fn open<'a>(
        &'a self,
        context: &GraderContext<'a>,
        parameter: &str,
        is_alone: bool,
    ) -> Result<WeightedGrader<'a>> {
        let mut extractor = self.extract.as_ref().map(Extractor::new).transpose()?;
        if self.kind == GraderKind::Json {
            extractor.iter_mut().for_each(Extractor::keep_json_quotes);
        }
        Ok(WeightedGrader {
            name: self.column_name(is_alone),
            weight: self.weight.unwrap_or(1.0),
            threshold: self.threshold,
            reads_answer: self.reads_answer(),
            extractor,
            grader: self.grader(context, parameter)?,
        })
    }

    fn grader<'a>(
        &'a self,
        context: &GraderContext<'a>,
        parameter: &str,
    ) -> Result<Box<dyn Grader + 'a>> {
        let job = context.job;
        let answer_column = self.answer_column();
        let reference = ReferenceColumn(answer_column);
        let ignore_case = self.ignore_case.unwrap_or(false);
        let normalization = self.normalize.unwrap_or_default();
        Ok(match self.kind {
            GraderKind::Match => Box::new(MatchGrader { reference, ignore_case }),
            GraderKind::Contains => Box::new(ContainsGrader { reference, ignore_case }),
            GraderKind::Number => {
                Box::new(NumberGrader::new(reference, self.tolerance.unwrap_or(0.0)))
            }
            GraderKind::Regex => Box::new(RegexGrader(compile_pattern(
                self.pattern.as_deref().context("`pattern` is missing")?,
            )?)),
            GraderKind::Json => Box::new(JsonGrader {
                answer_column,
                is_column_required: self.answer_column.is_some() && !answer_column.is_empty(),
                schema: self.schema.as_ref().map(compile_schema).transpose()?,
            }),
            GraderKind::ToolCall => Box::new(ToolCallGrader { answer_column }),
            GraderKind::RougeL => Box::new(RougeLGrader { reference }),
            GraderKind::Chrf => Box::new(ChrfGrader { reference }),
            GraderKind::Expression => Box::new(ExpressionGrader(Template::expression(
                self.score.as_deref().context("`score` is missing")?,
            )?)),
            GraderKind::Command => Box::new(CommandGrader::new(
                self.program().context("`run` is missing")?.start(job, parameter)?,
            )),
            GraderKind::Exact => Box::new(ExactGrader { reference, normalization }),
            GraderKind::F1 => Box::new(F1Grader { reference, normalization }),
            GraderKind::Countdown => Box::new(CountdownGrader(context.countdown_scores)),
            GraderKind::Judge => {
                let settings = JudgeSettings {
                    prompt: self.prompt.as_ref().or(context.judge_defaults.prompt),
                    labels: self.labels.as_ref().or(context.judge_defaults.labels),
                    max_new_tokens: self
                        .max_new_tokens
                        .unwrap_or(context.judge_defaults.max_new_tokens),
                };
                let judge =
                    context.models.judge.as_ref().context("the input `judge` is not given")?;
                Box::new(JudgeGrader::new(job, judge, settings, self.answer_column.as_deref()))
            }
            GraderKind::Reward => {
                let model =
                    context.models.reward.as_ref().context("the input `reward` is not given")?;
                Box::new(RewardModelGrader { job, model })
            }
        })
    }
}
