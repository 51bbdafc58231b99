//! A number from 0 to 1 out of a model: written by one on a server, and read from a local one's odds.

use crate::engine::Job;
use crate::grading::judge_reply;
use crate::inference::language_model::{
    GenerationConfig, LanguageModel, Response, label_probabilities,
};
use crate::inference::prompt_template::PromptTemplate;
use crate::model::text::tokenizer::Prompt;
use crate::random::Seed;
use crate::table::Row;
use crate::text::shorten;
use anyhow::Result;

/// A way to get a number from 0 to 1 out of a model.
pub struct Rubric {
    pub subject: &'static str,
    /// What follows the subject for a model on a server, which is to write the number.
    pub for_number: &'static str,
    /// What follows it for a local one, whose odds on the two labels are read.
    pub for_label: &'static str,
    /// The label for 1, and that for 0.
    pub labels: [&'static str; 2],
}

pub struct Rater<'a> {
    speaker: &'a LanguageModel,
    wording: PromptTemplate,
    labels: [&'a str; 2],
    max_new_tokens: usize,
}

pub struct Rating {
    /// Or why there is none.
    pub value: Result<f64, String>,
    /// What a model on a server wrote after its trace.
    pub reply: Option<String>,
}

impl<'a> Rater<'a> {
    pub fn new(
        speaker: &'a LanguageModel,
        rubric: &'a Rubric,
        own: (&Option<PromptTemplate>, &'a Option<[String; 2]>),
        max_new_tokens: usize,
    ) -> Self {
        let cue = match speaker {
            LanguageModel::Local(_) => rubric.for_label,
            LanguageModel::Remote(_) => rubric.for_number,
        };
        let wording = PromptTemplate::or_default(own.0, &[rubric.subject, cue].concat());
        let labels = own.1.as_ref().map_or(rubric.labels, |own| own.each_ref().map(String::as_str));
        Self { speaker, wording, labels, max_new_tokens }
    }

    pub fn prompt(&self, row: &Row) -> Result<Prompt> {
        self.wording.render(row)
    }

    pub fn rate(&self, job: &Job, prompts: &[Prompt]) -> Result<Vec<Rating>> {
        Ok(match self.speaker {
            LanguageModel::Local(model) => label_probabilities(job, model, prompts, self.labels)?
                .into_iter()
                .map(|value| Some(value).filter(|value| value.is_finite()))
                .map(|value| value.ok_or("the model gives neither label a chance".to_owned()))
                .map(|value| Rating { value, reply: None })
                .collect(),
            LanguageModel::Remote(remote) => {
                let greedy =
                    GenerationConfig::with_temperature(0.0, self.max_new_tokens, &[], Seed::new(0));
                remote.generate(job, prompts, &greedy)?.into_iter().map(read).collect()
            }
        })
    }
}

fn read(said: Response) -> Rating {
    let value = said.text.clone().and_then(|text| {
        // What is cut off may be a trace with no tags, or half a number.
        if said.cut_off {
            return Err("the reply was cut off; raise `max_new_tokens`".to_owned());
        }
        judge_reply::score(&text)
            .ok_or_else(|| format!("there is no score from 0 to 1 in {:?}", shorten(&text, 120)))
    });
    Rating { value, reply: said.text.ok() }
}
