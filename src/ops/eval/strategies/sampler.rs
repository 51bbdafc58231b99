//! Generates the samples that strategies ask for, batched across all problems.

use indexmap::IndexSet;

use crate::inference::generation::{EncodedPrompt, generate_resumable};
use crate::model::Model;
use crate::model::generate::{BatchSettings, Completion, GenerationRequest};
use crate::model::text::prompt::Prompt;
use crate::model::text::thinking;
use crate::ops::prelude::*;
use crate::strategies::SampleSpec;
use crate::train::reward::RewardModel;

const REWARD_CHUNK_SIZE: usize = 128;

/// Identifies one sample of one problem.
#[derive(PartialEq, Eq, Hash)]
pub struct SampleId {
    pub problem: usize,
    pub spec: SampleSpec,
}

/// A sample before its task has read an answer from it.
pub struct GeneratedSample {
    pub id: SampleId,
    pub completion: Completion,
    pub reward: Option<f64>,
}

/// The models and settings with which a stage generates its strategies' samples.
pub struct StrategySampler<'a> {
    pub job: &'a Job<'a>,
    pub model: &'a Model,
    /// One prompt for each problem.
    pub prompts: &'a [EncodedPrompt],
    pub max_new_tokens: usize,
    pub stop: &'a [String],
    pub reward_model: Option<&'a RewardModel>,
    /// The samples that the reward model scores.
    pub rewarded: IndexSet<SampleSpec>,
    /// Countdown's models revise within one reply, and their reward models read the thinking too.
    pub is_countdown: bool,
}

impl StrategySampler<'_> {
    pub fn generate(&self, ids: IndexSet<SampleId>) -> Result<Vec<GeneratedSample>> {
        let (lines, whole) = ids.into_iter().partition(|id| id.spec.one_line);
        let mut samples = self.generate_until(whole, self.stop)?;
        samples.extend(self.generate_until(lines, &[self.stop, &["\n".to_owned()]].concat())?);
        self.add_rewards(&mut samples)?;
        Ok(samples)
    }

    /// A history that fills the model's context gets a completion with no tokens.
    fn generate_until(&self, ids: Vec<SampleId>, stop: &[String]) -> Result<Vec<GeneratedSample>> {
        let mut contexts = vec![];
        for id in &ids {
            let tokens = self.context(id)?;
            contexts.push(Some(tokens).filter(|tokens| self.model.check_prompt(tokens).is_ok()));
        }
        let requests = ids.iter().zip(&contexts).filter_map(|(id, context)| {
            let request = self.prompts[id.problem].request(id.spec.sampling, id.spec.index);
            Some(GenerationRequest { prompt: context.as_ref()?, ..request })
        });
        let settings = BatchSettings {
            seed: self.job.seed("samples")?,
            max_new_tokens: self.max_new_tokens,
            stop,
            record_stats: false,
        };
        let requests: Vec<_> = requests.collect();
        let generated = generate_resumable(self.job, self.model, &requests, &settings)?;
        let mut completions = generated.completions.into_iter();
        let samples = ids.into_iter().zip(&contexts).map(|(id, context)| {
            let completion = context.as_ref().and_then(|_| completions.next()).unwrap_or_default();
            GeneratedSample { id, completion, reward: None }
        });
        Ok(samples.collect())
    }

    /// Returns what the model reads before a sample: the prompt, and then the sample's history.
    fn context(&self, id: &SampleId) -> Result<Vec<u32>> {
        let prompt = &self.prompts[id.problem];
        let history = &id.spec.history;
        match &prompt.prompt {
            Prompt::Chat(chat) if !self.is_countdown && !history.is_empty() => {
                let turns = history.iter().zip(["assistant", "user"].iter().cycle());
                let turns = turns.map(|(text, role)| json!({"role": role, "content": text.trim()}));
                let messages = chat.messages.iter().cloned().chain(turns).collect();
                self.model.tokenizer.encode_prompt(&Prompt::Chat(chat.with_messages(messages)))
            }
            _ => {
                let continued =
                    self.model.tokenizer.encode_after(&prompt.tokens, &history.concat())?;
                Ok([&prompt.tokens[..], &continued].concat())
            }
        }
    }

    /// Scores each distinct completion of a problem once.
    fn add_rewards(&self, samples: &mut [GeneratedSample]) -> Result<()> {
        let mut distinct = IndexSet::new();
        let mut positions = vec![];
        for GeneratedSample { id, completion, .. } in samples.iter() {
            let is_rewarded = self.rewarded.contains(&id.spec);
            let text = match self.is_countdown {
                true => completion.text.as_str(),
                false => {
                    let prompt = &self.prompts[id.problem].tokens;
                    let starts_in_thinking = self.model.tokenizer.ends_in_thinking(prompt)?;
                    thinking::split(&completion.text, starts_in_thinking).1
                }
            };
            let pair = (id.problem, text);
            positions.push(is_rewarded.then(|| distinct.insert_full(pair).0));
        }
        let pairs: Vec<_> =
            distinct.iter().map(|&(problem, text)| (&self.prompts[problem].prompt, text)).collect();
        let rewards =
            self.job.in_chunks(&pairs, REWARD_CHUNK_SIZE, "samples scored", |_, chunk| {
                self.reward_model.context("there is no reward model")?.score(chunk)
            })?;
        for (sample, position) in samples.iter_mut().zip(positions) {
            sample.reward = position.map(|position| rewards[position]);
        }
        Ok(())
    }
}
