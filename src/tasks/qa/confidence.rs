//! How much an answer is to be trusted, as `qa.confidence` and `qa.system` both work it out.

use std::collections::HashMap;

use indexmap::IndexSet;

use crate::engine::{Job, ParamChecker};
use crate::grading::rating::{Rater, Rating};
use crate::inference::language_model::{GenerationConfig, LanguageModel};
use crate::inference::load;
use crate::inference::prompt_template::{self, PromptTemplate};
use crate::model::Model;
use crate::model::classifier::SentimentClassifier;
use crate::model::files::ModelFiles;
use crate::statistics::mean;
use crate::table::Table;
use crate::table::{Row, cell, to_row};
use crate::tasks::qa::benefit::{Answered, evidence};
use crate::tasks::qa::benefit_predictor::Predictor;
use crate::tasks::qa::prompts::{BLIND_JUDGE, EVALUATOR, SENTIMENT};
use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The gold answer, its grade, and the columns in which data sets and operators repeat them.
pub const GOLD: [&str; 7] =
    ["answer", "score", "correct", "correct_answer", "A", "comment", "trace"];

const NO_LOGPROB: &str = "the answer has no `logprob`";

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Gating {
    /// `sentiment` scores the evaluator's comment. `judge` asks the evaluator for a score. `logprob` is the answer's own probability. `prior` is the mean score in `graded`. `benefit` is (1 − b) / 2, where `gate` predicts that a search adds b. Unset, it is `benefit`, `prior` or `sentiment` if its input is given, and otherwise `logprob`.
    method: Option<Method>,
    /// What the evaluator is asked. It cannot read `answer` or `score`. Unset, it is that of `distill.examples`, or for `judge` a request for a score.
    prompt: Option<PromptTemplate>,
    /// Comments on each answer. The confidence is their mean sentiment, and `comment` is the one nearest to that.
    #[schemars(range(min = 1, max = 1000))]
    samples: usize,
    /// Unset, it is 0 for one sample, and 1 for more.
    #[schemars(range(min = 0))]
    temperature: Option<f64>,
    /// The longest reply, with its trace.
    #[schemars(range(min = 1))]
    max_new_tokens: usize,
    /// Texts that end a comment.
    #[schemars(inner(length(min = 1)))]
    stop: Vec<String>,
    /// What a language model is asked about `comment`.
    sentiment_prompt: Option<PromptTemplate>,
    /// For a local language model: the word that means 1, and the one that means 0. Unset, they are `positive` and `negative`, or for `judge` `yes` and `no`.
    #[schemars(inner(length(min = 1)))]
    labels: Option<[String; 2]>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Method {
    Sentiment,
    Logprob,
    Judge,
    Prior,
    Benefit,
}

impl Default for Gating {
    fn default() -> Self {
        Self {
            method: None,
            prompt: None,
            samples: 1,
            temperature: None,
            max_new_tokens: 1024,
            stop: vec![],
            sentiment_prompt: None,
            labels: None,
        }
    }
}

pub struct Gate<'a> {
    settings: &'a Gating,
    basis: Basis<'a>,
}

enum Basis<'a> {
    Sentiment(LanguageModel, Reader),
    Judge(LanguageModel),
    Logprob,
    Prior { by: &'a [String], means: HashMap<String, f64>, overall: f64 },
    Benefit(Box<Model>, Predictor),
}

/// What scores a comment.
enum Reader {
    Evaluator,
    Other(LanguageModel),
    Classifier(Box<SentimentClassifier>),
}

pub struct Assessment {
    /// Or why there is none.
    pub confidence: Result<f64, String>,
    pub comment: Option<String>,
    pub trace: Option<String>,
}

impl Gating {
    fn method(&self, has: impl Fn(&str) -> bool) -> Method {
        let inputs = [
            ("gate", Method::Benefit),
            ("graded", Method::Prior),
            ("evaluator", Method::Sentiment),
        ];
        let implied = inputs.into_iter().find(|(input, _)| has(input)).map(|(_, method)| method);
        self.method.or(implied).unwrap_or(Method::Logprob)
    }

    pub fn is_prior(&self) -> bool {
        self.method == Some(Method::Prior)
    }

    /// `prefix` leads to these parameters from `with`.
    pub fn check(&self, checker: &mut ParamChecker, prefix: &str) {
        let method = self.method(|input| checker.connected(input) > 0);
        let (needed, used): (_, &[&str]) = match method {
            Method::Sentiment => (Some("evaluator"), &["evaluator", "sentiment"]),
            Method::Judge => (Some("evaluator"), &["evaluator"]),
            Method::Prior => (Some("graded"), &["graded"]),
            Method::Benefit => (Some("gate"), &["gate"]),
            Method::Logprob => (None, &[]),
        };
        let (at, name) = (format!("{prefix}method"), cell::display(&json!(method)).into_owned());
        if let Some(input) = needed.filter(|input| checker.connected(input) == 0) {
            let message = format!("the method `{name}` needs the input `{input}`");
            checker.fail(&at, message, format!("under `inputs`, add `{input}:`"));
        }
        for input in ["evaluator", "sentiment", "graded", "gate"] {
            if checker.connected(input) > 0 && !used.contains(&input) {
                let message = format!("the method `{name}` would not use the input `{input}`");
                checker.fail(&at, message, "remove the input, or set another `method`");
            }
        }
        prompt_template::check(checker, &format!("{prefix}prompt"), &self.prompt, &GOLD);
        prompt_template::check(
            checker,
            &format!("{prefix}sentiment_prompt"),
            &self.sentiment_prompt,
            &GOLD[..5],
        );
    }

    /// `by` names the columns that a prior knows.
    pub fn open<'a>(&'a self, job: &Job, by: &'a [String]) -> Result<Gate<'a>> {
        let basis = match self.method(|input| job.has(input)) {
            Method::Logprob => Basis::Logprob,
            Method::Judge => Basis::Judge(LanguageModel::open(job, "evaluator")?),
            Method::Sentiment => {
                Basis::Sentiment(LanguageModel::open(job, "evaluator")?, Reader::open(job)?)
            }
            Method::Prior => prior(&job.table("graded")?, by)?,
            Method::Benefit => {
                let predictor = Predictor::read(&ModelFiles(job.files("gate")?))?;
                Basis::Benefit(load::model(job, "gate")?.into(), predictor)
            }
        };
        Ok(Gate { settings: self, basis })
    }
}

fn prior<'a>(graded: &Table, by: &'a [String]) -> Result<Basis<'a>> {
    let scores = graded
        .collect(|row| Ok((cell::label(&row, by)?, cell::nullable_number(&row, "score")?)))?;
    let mut groups: HashMap<String, Vec<f64>> = HashMap::new();
    let overall = mean(scores.iter().filter_map(|(_, score)| *score));
    ensure!(overall.is_finite(), "`{}` has no scores to take a prior from", graded.name);
    for (group, score) in scores.into_iter().filter_map(|(group, score)| Some((group, score?))) {
        groups.entry(group).or_default().push(score);
    }
    let means = groups.into_iter().map(|(group, scores)| (group, mean(scores))).collect();
    Ok(Basis::Prior { by, means, overall })
}

impl Reader {
    fn open(job: &Job) -> Result<Self> {
        if !job.has("sentiment") {
            return Ok(Self::Evaluator);
        }
        let files = ModelFiles(job.files("sentiment")?);
        Ok(match SentimentClassifier::is_in(&files)? {
            true => Self::Classifier(SentimentClassifier::load(&files, load::device(job)?)?.into()),
            false => Self::Other(LanguageModel::open(job, "sentiment")?),
        })
    }
}

impl Gate<'_> {
    /// `place` says where a row is from.
    pub fn assess(
        &self,
        job: &Job,
        rows: &[Row],
        place: impl Fn(usize) -> String,
    ) -> Result<Vec<Assessment>> {
        let Gating { prompt, labels, max_new_tokens, samples, .. } = self.settings;
        let bare = |confidence| Assessment { confidence, comment: None, trace: None };
        Ok(match &self.basis {
            Basis::Logprob => blind(rows, place, |row| {
                let log_prob = cell::nullable_number(row, "logprob")?;
                Ok(bare(log_prob.map(f64::exp).ok_or(NO_LOGPROB.to_owned())))
            })?,
            Basis::Prior { by, means, overall } => blind(rows, place, |row| {
                Ok(bare(Ok(*means.get(&cell::label(row, by)?).unwrap_or(overall))))
            })?,
            Basis::Benefit(encoder, predictor) => {
                let answers = blind(rows, place, Answered::of)?;
                let known = evidence(job, encoder, &Vec::from_iter(answers.iter().flatten()))?;
                let mut benefits = known.iter().map(|evidence| predictor.benefit(evidence));
                let confidences = answers.iter().map(|answer| {
                    let benefit = answer.as_ref().and_then(|_| benefits.next());
                    benefit.map(|benefit| (0.5 - 0.5 * benefit).clamp(0.0, 1.0))
                });
                confidences
                    .map(|confidence| bare(confidence.ok_or(NO_LOGPROB.to_owned())))
                    .collect()
            }
            Basis::Judge(judge) => {
                let rater = Rater::new(judge, &BLIND_JUDGE, (prompt, labels), *max_new_tokens);
                let ratings = rater.rate(job, &blind(rows, place, |row| rater.prompt(row))?)?;
                let assessed =
                    |Rating { value, reply }| Assessment { comment: reply, ..bare(value) };
                ratings.into_iter().map(assessed).collect()
            }
            Basis::Sentiment(evaluator, reader) => {
                let wording = PromptTemplate::or_default(prompt, EVALUATOR);
                let temperature = self.settings.temperature.unwrap_or(f64::from(*samples > 1));
                let speech = GenerationConfig {
                    samples: *samples,
                    ..GenerationConfig::with_temperature(
                        temperature,
                        *max_new_tokens,
                        &self.settings.stop,
                        job.seed("comments")?,
                    )
                };
                let said = evaluator.generate(
                    job,
                    &blind(rows, place, |row| wording.render(row))?,
                    &speech,
                )?;
                let comments: IndexSet<&str> =
                    said.iter().filter_map(|said| Some(said.text.as_ref().ok()?.trim())).collect();
                let sentiments = self.sentiments(job, evaluator, reader, &comments)?;
                let sentiments: HashMap<_, _> = comments.into_iter().zip(sentiments).collect();
                let assessed = said.iter().map(|said| Assessment {
                    confidence: said.text.clone().and_then(|text| sentiments[text.trim()].clone()),
                    comment: said.text.as_ref().ok().map(|text| text.trim().to_owned()),
                    trace: Some(said.trace.clone()).filter(|trace| !trace.is_empty()),
                });
                Vec::from_iter(assessed).chunks(*samples).map(pooled).collect()
            }
        })
    }

    fn sentiments(
        &self,
        job: &Job,
        evaluator: &LanguageModel,
        reader: &Reader,
        comments: &IndexSet<&str>,
    ) -> Result<Vec<Result<f64, String>>> {
        let speaker = match reader {
            Reader::Evaluator => evaluator,
            Reader::Other(speaker) => speaker,
            Reader::Classifier(classifier) => {
                let comments = Vec::from_iter(comments);
                let scores = job.in_chunks((&comments, 64, "comments"), |_, chunk| {
                    chunk.iter().map(|comment| classifier.positive_probability(comment)).collect()
                })?;
                return Ok(scores.into_iter().map(Ok).collect());
            }
        };
        let Gating { sentiment_prompt, labels, max_new_tokens, .. } = self.settings;
        let rater = Rater::new(speaker, &SENTIMENT, (sentiment_prompt, labels), *max_new_tokens);
        let prompts =
            comments.iter().map(|comment| rater.prompt(&to_row(json!({"comment": comment}))?));
        let ratings = rater.rate(job, &prompts.collect::<Result<Vec<_>>>()?)?;
        Ok(ratings.into_iter().map(|rating| rating.value).collect())
    }
}

/// Reads each row without its gold columns.
fn blind<T>(
    rows: &[Row],
    place: impl Fn(usize) -> String,
    read: impl Fn(&Row) -> Result<T>,
) -> Result<Vec<T>> {
    let each = rows.iter().enumerate().map(|(index, row)| {
        let mut row = row.clone();
        row.retain(|name, _| !GOLD.contains(&name.as_str()));
        read(&row).with_context(|| place(index))
    });
    each.collect()
}

/// The mean of the usable samples, with the comment that is nearest to it.
fn pooled(samples: &[Assessment]) -> Assessment {
    let usable = || samples.iter().filter_map(|one| Some((*one.confidence.as_ref().ok()?, one)));
    let centre = mean(usable().map(|(confidence, _)| confidence));
    let nearest = usable().min_by(|a, b| (a.0 - centre).abs().total_cmp(&(b.0 - centre).abs()));
    let Assessment { confidence, comment, trace } = nearest.map_or(&samples[0], |(_, one)| one);
    Assessment {
        confidence: confidence.clone().map(|_| centre),
        comment: comment.clone(),
        trace: trace.clone(),
    }
}
