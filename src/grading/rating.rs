//! Asks a language model for a rating from 0 to 1. A remote model writes the number, and a local model's
//! rating is its probability of one label against another.

use anyhow::Result;

use crate::engine::Job;
use crate::grading::judge_reply;
use crate::inference::generation_config::GenerationConfig;
use crate::inference::label_scoring::label_probabilities;
use crate::inference::language_model::LanguageModel;
use crate::inference::prompt_template::PromptTemplate;
use crate::inference::response::Response;
use crate::model::text::prompt::Prompt;
use crate::random::Seed;
use crate::table::Row;
use crate::text::shorten;

/// The default prompts and labels for one kind of rating.
pub struct Rubric {
    /// The template that shows the model what it is rating.
    pub subject: &'static str,
    /// The question that follows the subject for a remote model, which writes a number.
    pub for_number: &'static str,
    /// The question that follows the subject for a local model, which chooses between the labels.
    pub for_label: &'static str,
    /// The label that means 1, and the label that means 0.
    pub labels: [&'static str; 2],
}

/// A language model with the prompt and the labels that it rates by.
pub struct Rater<'a> {
    model: &'a LanguageModel,
    template: PromptTemplate,
    labels: [&'a str; 2],
    max_new_tokens: usize,
}

/// A model's rating of one prompt.
pub struct Rating {
    /// The rating, or the reason why the reply had none.
    pub value: Result<f64, String>,
    /// What a remote model wrote after its thinking trace.
    pub reply: Option<String>,
}

impl<'a> Rater<'a> {
    /// A `template` or `labels` that the user has given replace those of the rubric.
    pub fn new(
        model: &'a LanguageModel,
        rubric: &'a Rubric,
        template: Option<&PromptTemplate>,
        labels: Option<&'a [String; 2]>,
        max_new_tokens: usize,
    ) -> Self {
        let question = match model {
            LanguageModel::Local(_) => rubric.for_label,
            LanguageModel::Remote(_) => rubric.for_number,
        };
        let template =
            PromptTemplate::or_default(&template.cloned(), &[rubric.subject, question].concat());
        let labels = labels.map_or(rubric.labels, |labels| labels.each_ref().map(String::as_str));
        Self { model, template, labels, max_new_tokens }
    }

    pub fn prompt(&self, row: &Row) -> Result<Prompt> {
        self.template.render(row)
    }

    /// Rates each prompt. `describe_prompt` names the one with a given index in errors.
    pub fn rate(
        &self,
        job: &Job,
        prompts: &[Prompt],
        describe_prompt: &dyn Fn(usize) -> String,
    ) -> Result<Vec<Rating>> {
        Ok(match self.model {
            LanguageModel::Local(model) => {
                label_probabilities(job, model, prompts, self.labels, describe_prompt)?
                    .into_iter()
                    .map(rating_from_probability)
                    .collect()
            }
            LanguageModel::Remote(remote) => {
                let greedy =
                    GenerationConfig::with_temperature(0.0, self.max_new_tokens, &[], Seed::new(0));
                remote.generate(job, prompts, &greedy)?.into_iter().map(parse_rating).collect()
            }
        })
    }
}

fn rating_from_probability(probability: f64) -> Rating {
    let value = if probability.is_finite() {
        Ok(probability)
    } else {
        Err("the model gives both labels a probability of 0".to_owned())
    };
    Rating { value, reply: None }
}

fn parse_rating(response: Response) -> Rating {
    let value = response.text.clone().and_then(|text| {
        // A reply that was cut off may be untagged thinking, or half of a number.
        if response.cut_off {
            return Err("the reply was cut off; raise `max_new_tokens`".to_owned());
        }
        judge_reply::score(&text)
            .ok_or_else(|| format!("there is no score from 0 to 1 in {:?}", shorten(&text, 120)))
    });
    Rating { value, reply: response.text.ok() }
}
