//! Loads what a confidence method needs, and computes the confidence of each answer with it.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use indexmap::IndexSet;

use super::GOLD_COLUMNS;
use super::config::{ConfidenceConfig, ConfidenceMethod};
use super::prior::GroupMeanScores;
use super::sentiment::SentimentScorer;
use super::uncertainty::{self, ConfidenceFromLogits, PromptedAnswer};
use crate::engine::Job;
use crate::grading::graders::judge;
use crate::grading::rating::{Rater, Rating};
use crate::inference::generation_config::GenerationConfig;
use crate::inference::language_model::LanguageModel;
use crate::inference::load;
use crate::inference::prompt_template::PromptTemplate;
use crate::model::Model;
use crate::model::files::ModelFiles;
use crate::model::text::rows::prompt_from_row;
use crate::statistics::mean;
use crate::table::{Row, cell};
use crate::tasks::qa::benefit::{DirectAnswer, predictor_inputs};
use crate::tasks::qa::benefit_predictor::BenefitPredictor;
use crate::tasks::qa::prompts::EVALUATOR_PROMPT;

const NO_LOGPROB: &str = "the answer has no `logprob`";

/// A confidence method with its models loaded, which is ready to assess answers.
pub struct ConfidenceGate<'a> {
    config: &'a ConfidenceConfig,
    method: LoadedConfidenceMethod<'a>,
}

/// A `ConfidenceMethod`, with the models or data that it needs.
enum LoadedConfidenceMethod<'a> {
    Sentiment { evaluator: LanguageModel, scorer: SentimentScorer },
    Judge(LanguageModel),
    Logprob,
    Prior(GroupMeanScores<'a>),
    Benefit { encoder: Box<Model>, predictor: BenefitPredictor },
    Logits { generator: Box<Model>, confidence: ConfidenceFromLogits },
    Agreement(LanguageModel),
}

/// What a gate concluded about one answer.
pub struct ConfidenceAssessment {
    /// The confidence, or the reason why there is none.
    pub confidence: Result<f64, String>,
    /// What the evaluator wrote about the answer, if the method has an evaluator that writes.
    pub comment: Option<String>,
    /// The evaluator's reasoning before its comment.
    pub trace: Option<String>,
}

impl ConfidenceAssessment {
    fn without_comment(confidence: Result<f64, String>) -> Self {
        Self { confidence, comment: None, trace: None }
    }

    /// Makes an assessment for a method that fails only if the answer has no `logprob`.
    fn needing_log_prob(confidence: Option<f64>) -> Self {
        Self::without_comment(confidence.ok_or_else(|| NO_LOGPROB.to_owned()))
    }
}

impl ConfidenceConfig {
    /// Loads the inputs that the method needs. The method `prior` groups rows by `group_by`.
    pub fn open<'a>(&'a self, job: &Job, group_by: &'a [String]) -> Result<ConfidenceGate<'a>> {
        let method = match self.resolve_method(|input| job.has_input(input)) {
            ConfidenceMethod::Logprob => LoadedConfidenceMethod::Logprob,
            ConfidenceMethod::Judge => {
                LoadedConfidenceMethod::Judge(LanguageModel::from_input(job, "evaluator")?)
            }
            ConfidenceMethod::Sentiment => LoadedConfidenceMethod::Sentiment {
                evaluator: LanguageModel::from_input(job, "evaluator")?,
                scorer: SentimentScorer::open(job)?,
            },
            ConfidenceMethod::Prior => LoadedConfidenceMethod::Prior(GroupMeanScores::from_table(
                &job.table("graded")?,
                group_by,
            )?),
            ConfidenceMethod::Benefit => {
                let predictor = BenefitPredictor::read(&ModelFiles(job.files("gate")?))?;
                LoadedConfidenceMethod::Benefit {
                    encoder: load::model_from_input(job, "gate")?.into(),
                    predictor,
                }
            }
            ConfidenceMethod::Margin => open_logits(job, uncertainty::margin_confidence)?,
            ConfidenceMethod::Entropy => open_logits(job, uncertainty::entropy_confidence)?,
            ConfidenceMethod::Agreement => {
                LoadedConfidenceMethod::Agreement(LanguageModel::from_input(job, "generator")?)
            }
        };
        Ok(ConfidenceGate { config: self, method })
    }
}

fn open_logits<'a>(
    job: &Job,
    confidence: ConfidenceFromLogits,
) -> Result<LoadedConfidenceMethod<'a>> {
    let LanguageModel::Local(generator) = LanguageModel::from_input(job, "generator")? else {
        bail!("a remote `generator` gives no logits; use the method `logprob` or `agreement`");
    };
    Ok(LoadedConfidenceMethod::Logits { generator, confidence })
}

impl ConfidenceGate<'_> {
    /// Returns one assessment for each row. `describe_row` names the row at an index, for errors.
    pub fn assess(
        &self,
        job: &Job,
        rows: &[Row],
        describe_row: impl Fn(usize) -> String,
    ) -> Result<Vec<ConfidenceAssessment>> {
        let rows = RowsWithoutGold { rows, describe_row: &describe_row };
        match &self.method {
            LoadedConfidenceMethod::Logprob => rows.read_each(|row| {
                let log_prob = cell::nullable_number(row, "logprob")?;
                Ok(ConfidenceAssessment::needing_log_prob(log_prob.map(f64::exp)))
            }),
            LoadedConfidenceMethod::Prior(prior) => rows.read_each(|row| {
                let score = prior.expected_score(row)?;
                Ok(ConfidenceAssessment::without_comment(Ok(score)))
            }),
            LoadedConfidenceMethod::Benefit { encoder, predictor } => {
                assess_by_benefit(job, &rows, encoder, predictor)
            }
            LoadedConfidenceMethod::Logits { generator, confidence } => {
                let answers = rows.read_each(read_prompted_answer)?;
                let confidences =
                    uncertainty::confidences_from_logits(job, generator, &answers, *confidence)?;
                let assessments = confidences.into_iter().map(|confidence| {
                    let confidence = confidence.ok_or_else(|| "the answer is empty".to_owned());
                    ConfidenceAssessment::without_comment(confidence)
                });
                Ok(assessments.collect())
            }
            LoadedConfidenceMethod::Agreement(generator) => {
                self.assess_by_agreement(job, &rows, generator)
            }
            LoadedConfidenceMethod::Judge(judge) => self.assess_by_judge(job, &rows, judge),
            LoadedConfidenceMethod::Sentiment { evaluator, scorer } => {
                self.assess_by_sentiment(job, &rows, evaluator, scorer)
            }
        }
    }

    /// Returns the settings for sampling `samples` replies to each prompt.
    fn generation(&self, job: &Job, default_temperature: f64) -> Result<GenerationConfig<'_>> {
        let config = self.config;
        let temperature = config.temperature.unwrap_or(default_temperature);
        let seed = job.seed("comments")?;
        let single = GenerationConfig::with_temperature(
            temperature,
            config.max_new_tokens,
            &config.stop,
            seed,
        );
        Ok(GenerationConfig { num_samples: config.samples, ..single })
    }

    fn assess_by_agreement(
        &self,
        job: &Job,
        rows: &RowsWithoutGold,
        generator: &LanguageModel,
    ) -> Result<Vec<ConfidenceAssessment>> {
        let answers = rows.read_each(read_prompted_answer)?;
        let prompts = Vec::from_iter(answers.iter().map(|answer| answer.prompt.clone()));
        let samples = generator.generate(job, &prompts, &self.generation(job, 1.0)?)?;
        let assessments =
            answers.iter().zip(samples.chunks(self.config.samples)).map(|(answer, samples)| {
                let agreement = uncertainty::agreement(&answer.completion, samples);
                ConfidenceAssessment::without_comment(Ok(agreement))
            });
        Ok(assessments.collect())
    }

    fn assess_by_judge(
        &self,
        job: &Job,
        rows: &RowsWithoutGold,
        judge: &LanguageModel,
    ) -> Result<Vec<ConfidenceAssessment>> {
        let ConfidenceConfig { prompt, labels, max_new_tokens, .. } = self.config;
        let rater = Rater::new(
            judge,
            &judge::WITHOUT_REFERENCE,
            prompt.as_ref(),
            labels.as_ref(),
            *max_new_tokens,
        );
        let prompts = rows.read_each(|row| rater.prompt(row))?;
        let to_assessment = |Rating { value, reply }| ConfidenceAssessment {
            confidence: value,
            comment: reply,
            trace: None,
        };
        Ok(rater.rate(job, &prompts, rows.describe_row)?.into_iter().map(to_assessment).collect())
    }

    /// Samples the evaluator's comments on each answer, and averages their sentiments.
    fn assess_by_sentiment(
        &self,
        job: &Job,
        rows: &RowsWithoutGold,
        evaluator: &LanguageModel,
        scorer: &SentimentScorer,
    ) -> Result<Vec<ConfidenceAssessment>> {
        let config = self.config;
        let template = PromptTemplate::or_default(&config.prompt, EVALUATOR_PROMPT);
        let generation = self.generation(job, if config.samples > 1 { 1.0 } else { 0.0 })?;
        let prompts = rows.read_each(|row| template.render(row))?;
        let responses = evaluator.generate(job, &prompts, &generation)?;

        // Comments often repeat, so each distinct one is scored once.
        let comments: IndexSet<&str> = responses
            .iter()
            .filter_map(|response| Some(response.text.as_ref().ok()?.trim()))
            .collect();
        let sentiments = scorer.score(job, evaluator, config, &comments)?;
        let sentiments: HashMap<_, _> = comments.into_iter().zip(sentiments).collect();
        let samples: Vec<ConfidenceAssessment> = responses
            .iter()
            .map(|response| ConfidenceAssessment {
                confidence: response.text.clone().and_then(|text| sentiments[text.trim()].clone()),
                comment: response.text.as_ref().ok().map(|text| text.trim().to_owned()),
                trace: Some(response.trace.clone()).filter(|trace| !trace.is_empty()),
            })
            .collect();
        Ok(samples.chunks(config.samples).map(average_samples).collect())
    }
}

/// Reads a row's prompt and completion. A null completion is read as an empty one.
fn read_prompted_answer(row: &Row) -> Result<PromptedAnswer> {
    let completion = match cell::required(row, "completion")?.is_null() {
        true => String::new(),
        false => cell::text(row, "completion")?.into_owned(),
    };
    Ok(PromptedAnswer { prompt: prompt_from_row(row)?, completion })
}

/// Predicts what a search would add to each score, and maps a benefit of 1 to a confidence of 0, and
/// one of −1 to 1.
fn assess_by_benefit(
    job: &Job,
    rows: &RowsWithoutGold,
    encoder: &Model,
    predictor: &BenefitPredictor,
) -> Result<Vec<ConfidenceAssessment>> {
    let answers = rows.read_each(DirectAnswer::from_row)?;
    let usable_answers: Vec<&DirectAnswer> = answers.iter().flatten().collect();
    let inputs = predictor_inputs(job, encoder, &usable_answers)?;
    let mut benefits = inputs.iter().map(|input| predictor.predict(input));
    let assessments = answers.iter().map(|answer| {
        let benefit = if answer.is_some() { benefits.next() } else { None };
        ConfidenceAssessment::needing_log_prob(
            benefit.map(|benefit| (0.5 - 0.5 * benefit).clamp(0.0, 1.0)),
        )
    });
    Ok(assessments.collect())
}

/// The rows to assess, which a method reads only without their gold columns.
struct RowsWithoutGold<'a> {
    rows: &'a [Row],
    describe_row: &'a dyn Fn(usize) -> String,
}

impl RowsWithoutGold<'_> {
    fn read_each<T>(&self, read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        let results = self.rows.iter().enumerate().map(|(index, row)| {
            let mut row = row.clone();
            row.retain(|name, _| !GOLD_COLUMNS.contains(&name.as_str()));
            read(&row).with_context(|| (self.describe_row)(index))
        });
        results.collect()
    }
}

/// Returns the mean confidence of one answer's samples, with the comment of the sample that is nearest
/// to that mean. If no sample has a confidence, the first one is returned.
fn average_samples(samples: &[ConfidenceAssessment]) -> ConfidenceAssessment {
    let usable =
        || samples.iter().filter_map(|sample| Some((*sample.confidence.as_ref().ok()?, sample)));
    let mean_confidence = mean(usable().map(|(confidence, _)| confidence));
    let distance = |confidence: f64| (confidence - mean_confidence).abs();
    let nearest = usable()
        .min_by(|(a, _), (b, _)| distance(*a).total_cmp(&distance(*b)))
        .map_or(&samples[0], |(_, sample)| sample);
    ConfidenceAssessment {
        confidence: nearest.confidence.clone().map(|_| mean_confidence),
        comment: nearest.comment.clone(),
        trace: nearest.trace.clone(),
    }
}
