//! Scores how favourable the evaluator's comments are.

use anyhow::Result;
use indexmap::IndexSet;
use serde_json::json;

use super::config::ConfidenceConfig;
use crate::engine::Job;
use crate::grading::rating::Rater;
use crate::inference::language_model::LanguageModel;
use crate::inference::load;
use crate::model::classifier::SentimentClassifier;
use crate::model::files::ModelFiles;
use crate::table::to_row;
use crate::tasks::qa::prompts::SENTIMENT_RUBRIC;

const CLASSIFIER_CHUNK_SIZE: usize = 64;

/// The model that scores the sentiment of the evaluator's comments.
pub enum SentimentScorer {
    /// The evaluator scores its own comments.
    Evaluator,
    OtherModel(LanguageModel),
    Classifier(Box<SentimentClassifier>),
}

impl SentimentScorer {
    pub fn open(job: &Job) -> Result<Self> {
        if !job.has_input("sentiment") {
            return Ok(Self::Evaluator);
        }
        let files = ModelFiles(job.files("sentiment")?);
        if SentimentClassifier::is_in(&files)? {
            Ok(Self::Classifier(SentimentClassifier::load(&files, load::job_device(job)?)?.into()))
        } else {
            Ok(Self::OtherModel(LanguageModel::from_input(job, "sentiment")?))
        }
    }

    /// Returns each comment's sentiment from 0 to 1, or the reason why it has none.
    pub fn score(
        &self,
        job: &Job,
        evaluator: &LanguageModel,
        config: &ConfidenceConfig,
        comments: &IndexSet<&str>,
    ) -> Result<Vec<Result<f64, String>>> {
        let model = match self {
            Self::Evaluator => evaluator,
            Self::OtherModel(model) => model,
            Self::Classifier(classifier) => {
                let comments: Vec<_> = comments.iter().collect();
                let scores =
                    job.in_chunks(&comments, CLASSIFIER_CHUNK_SIZE, "comments", |_, chunk| {
                        chunk
                            .iter()
                            .map(|comment| classifier.positive_probability(comment))
                            .collect()
                    })?;
                return Ok(scores.into_iter().map(Ok).collect());
            }
        };
        let ConfidenceConfig { sentiment_prompt, labels, max_new_tokens, .. } = config;
        let rater = Rater::new(
            model,
            &SENTIMENT_RUBRIC,
            sentiment_prompt.as_ref(),
            labels.as_ref(),
            *max_new_tokens,
        );
        let prompts = comments
            .iter()
            .map(|comment| rater.prompt(&to_row(json!({"comment": comment}))?))
            .collect::<Result<Vec<_>>>()?;
        Ok(rater
            .rate(job, &prompts, &|index| format!("comment {}", index + 1))?
            .into_iter()
            .map(|rating| rating.value)
            .collect())
    }
}
