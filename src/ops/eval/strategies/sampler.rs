//! Draws the samples that strategies ask for, all problems' together.

use indexmap::IndexSet;

use crate::inference::generation::{EncodedPrompt, generate_resumable};
use crate::model::Model;
use crate::model::generate::{BatchSettings, Completion, GenerationRequest};
use crate::ops::prelude::*;
use crate::strategies::SampleSpec;
use crate::train::reward::RewardModel;

const SCORED_AT_ONCE: usize = 128;

/// A spec, with the index of its question.
pub type Order = (usize, SampleSpec);

pub struct Sampler<'a> {
    pub job: &'a Job<'a>,
    pub model: &'a Model,
    pub questions: &'a [EncodedPrompt],
    pub max_new_tokens: usize,
    pub stop: &'a [String],
    pub reward_model: Option<RewardModel>,
    /// The samples that the reward model is to score.
    pub scored: IndexSet<SampleSpec>,
}

impl Sampler<'_> {
    pub fn draw(&self, orders: IndexSet<Order>) -> Result<Vec<(Order, Completion, Option<f64>)>> {
        let (lines, wholes) = orders.into_iter().partition(|(_, spec)| spec.one_line);
        let mut drawn = self.complete(wholes, self.stop)?;
        drawn.extend(self.complete(lines, &[self.stop, &["\n".to_owned()]].concat())?);
        let rewards = self.rewards(&drawn)?;
        let samples = drawn.into_iter().zip(rewards);
        Ok(samples.map(|((order, completion), reward)| (order, completion, reward)).collect())
    }

    /// A transcript that fills the model's context gets a completion with no tokens.
    fn complete(&self, orders: Vec<Order>, stop: &[String]) -> Result<Vec<(Order, Completion)>> {
        let prompts = orders.iter().map(|(index, spec)| {
            let after = self.model.tokenizer.encode_fragment(&spec.prefix)?;
            let tokens = [&self.questions[*index].tokens[..], &after].concat();
            Ok(Some(tokens).filter(|tokens| self.model.check_prompt(tokens).is_ok()))
        });
        let prompts = prompts.collect::<Result<Vec<_>>>()?;
        let requests = orders.iter().zip(&prompts).filter_map(|((index, spec), prompt)| {
            let request = self.questions[*index].request(spec.sampling, spec.index);
            Some(GenerationRequest { prompt: prompt.as_ref()?, ..request })
        });
        let (seed, max_new_tokens) = (self.job.seed("samples")?, self.max_new_tokens);
        let settings = BatchSettings { seed, max_new_tokens, stop, record_stats: false };
        let generated =
            generate_resumable(self.job, self.model, &Vec::from_iter(requests), &settings)?;
        let mut generated = generated.completions.into_iter();
        let completions = prompts
            .iter()
            .map(|prompt| prompt.as_ref().and_then(|_| generated.next()).unwrap_or_default());
        Ok(orders.into_iter().zip(completions).collect())
    }

    fn rewards(&self, drawn: &[(Order, Completion)]) -> Result<Vec<Option<f64>>> {
        let mut distinct = IndexSet::new();
        let places = Vec::from_iter(drawn.iter().map(|((index, spec), completion)| {
            let is_wanted = self.scored.contains(spec);
            is_wanted.then(|| distinct.insert_full((*index, completion.text.as_str())).0)
        }));
        let pairs = distinct.iter().map(|&(index, text)| (&self.questions[index].prompt, text));
        let rewards = self
            .job
            .in_chunks((&Vec::from_iter(pairs), SCORED_AT_ONCE, "samples scored"), |_, chunk| {
                self.reward_model.as_ref().context("there is no reward model")?.score(chunk)
            })?;
        Ok(places.into_iter().map(|place| Some(rewards[place?])).collect())
    }
}
