//! A number from 0 to 1 out of a model: written by one on a server, and read from a local one's odds.

use super::speaker::{Said, Speaker, Speech, odds};
use super::wording::Wording;
use crate::model::tokenizer::Prompt;
use crate::ops::prelude::*;
use crate::random::Seed;
use crate::tasks::qa::prompts::Rubric;
use crate::tasks::qa::replies;
use crate::text::{counted, shorten};

pub struct Rater<'a> {
    speaker: &'a Speaker,
    wording: Wording,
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
        speaker: &'a Speaker,
        rubric: &'a Rubric,
        own: (&Option<Wording>, &'a Option<[String; 2]>),
        max_new_tokens: usize,
    ) -> Self {
        let cue = match speaker {
            Speaker::Local(_) => rubric.for_label,
            Speaker::Remote(_) => rubric.for_number,
        };
        let wording = Wording::or(own.0, &[rubric.subject, cue].concat());
        let labels = own.1.as_ref().map_or(rubric.labels, |own| own.each_ref().map(String::as_str));
        Self { speaker, wording, labels, max_new_tokens }
    }

    pub fn prompt(&self, row: &Row) -> Result<Prompt> {
        self.wording.prompt(row)
    }

    pub fn rate(&self, job: &Job, prompts: &[Prompt]) -> Result<Vec<Rating>> {
        Ok(match self.speaker {
            Speaker::Local(model) => odds(job, model, prompts, self.labels)?
                .into_iter()
                .map(|value| Some(value).filter(|value| value.is_finite()))
                .map(|value| value.ok_or("the model gives neither label a chance".to_owned()))
                .map(|value| Rating { value, reply: None })
                .collect(),
            Speaker::Remote(remote) => {
                let greedy = Speech::at(0.0, self.max_new_tokens, &[], Seed::new(0));
                remote.say(job, prompts, &greedy)?.into_iter().map(read).collect()
            }
        })
    }
}

fn read(said: Said) -> Rating {
    let value = said.text.clone().and_then(|text| {
        // What is cut off may be a trace with no tags, or half a number.
        if said.cut_off {
            return Err("the reply was cut off; raise `max_new_tokens`".to_owned());
        }
        replies::score(&text)
            .ok_or_else(|| format!("there is no score from 0 to 1 in {:?}", shorten(&text, 120)))
    });
    Rating { value, reply: said.text.ok() }
}

/// Counts the rows whose `column` is null because a reply was of no use.
pub fn count_unusable<'a>(
    job: &mut Job,
    column: &str,
    faults: impl IntoIterator<Item = Option<&'a String>>,
) {
    let all = Vec::from_iter(faults);
    let faults = Vec::from_iter(all.iter().flatten());
    job.metric("unusable", faults.len() as f64);
    if let Some(first) = faults.first() {
        let rows = counted(faults.len(), "row");
        job.note(format!(
            "{rows} of {} got no `{column}`, as `{column}_error` says: {first}",
            all.len()
        ));
    }
}

/// `NAME` and `NAME_error`, one of which is null.
pub fn marked<T: Serialize>(column: &str, value: &Result<T, String>) -> Row {
    let (value, error) = (json!(value.as_ref().ok()), json!(value.as_ref().err()));
    Row::from_iter([(column.to_owned(), value), (format!("{column}_error"), error)])
}
