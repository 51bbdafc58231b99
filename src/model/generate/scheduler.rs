//! Implements the three phases of a continuous batching step: admit, decode and retire.

use anyhow::{Context, Result};
use rand::Rng;

use super::branch::{RunningSample, SampleBranch};
use super::queue::RequestQueue;
use super::stop::{StopStrings, end_of_first_stop};
use super::{BatchSettings, Completion, GenerationRequest};
use crate::model::Model;
use crate::model::backend::BatchLimits;
use crate::model::backend::cpu::Candidates;
use crate::model::backend::sampling::{SampleRequest, SampleRequests, SampledToken};
use crate::model::batch::{KvSlots, RowToken, TokenBatch};
use crate::model::network::{DecodeSession, LOGITS_NOT_NUMBERS};

/// At most this many times `max_sequences` samples run at once. Each may fork into a branch of its
/// own, so this bounds the rows of logits in a step.
const MAX_SAMPLES_PER_SEQUENCE: usize = 8;

/// The state of one call of `Model::generate`. Each request is in `queues`, in `branches`, or
/// finished.
pub struct BatchScheduler<'a> {
    model: &'a Model,
    requests: &'a [GenerationRequest<'a>],
    settings: &'a BatchSettings<'a>,
    limits: BatchLimits,
    max_kv_tokens: usize,
    kv_tokens_per_state: usize,

    /// The short prompts, and then those that are long contexts. The two share no prefix.
    queues: [RequestQueue<'a>; 2],
    max_short_context: usize,
    stop_strings: StopStrings<'a>,
    session: Box<dyn DecodeSession + 'a>,
    slots: KvSlots,
    branches: Vec<SampleBranch>,
    /// The number of samples in all of `branches`.
    num_running: usize,
    /// The sum of `kv_reservation` over the running samples.
    reserved_kv_tokens: usize,

    // These buffers are refilled at every step, and are kept only to reuse their memory.
    batch: TokenBatch,
    logit_rows: Vec<usize>,
    sample_requests: Vec<SampleRequest>,
    next_branches: Vec<SampleBranch>,
}

impl<'a> BatchScheduler<'a> {
    pub fn new(
        model: &'a Model,
        requests: &'a [GenerationRequest<'a>],
        settings: &'a BatchSettings<'a>,
    ) -> Self {
        let limits = model.network.limits();
        let max_short_context = model.config.max_short_context();
        let queues = [false, true].map(|is_long| {
            let indices = (0..requests.len())
                .filter(|&index| (requests[index].prompt.len() > max_short_context) == is_long);
            RequestQueue::new(requests, indices.collect(), is_long, limits.max_sequences)
        });
        Self {
            model,
            requests,
            settings,
            limits,
            max_kv_tokens: model.max_kv_tokens(),
            kv_tokens_per_state: model.kv_tokens_per_state(),
            queues,
            max_short_context,
            stop_strings: StopStrings::new(&model.tokenizer, settings.stop),
            session: model.network.decode_session(),
            slots: KvSlots::default(),
            branches: vec![],
            num_running: 0,
            reserved_kv_tokens: 0,
            batch: TokenBatch::default(),
            logit_rows: vec![],
            sample_requests: vec![],
            next_branches: vec![],
        }
    }

    /// Starts a new batch, and adds the prefill of as many waiting prompts as the limits allow.
    /// Returns whether it admitted any.
    pub fn admit_requests(&mut self) -> bool {
        self.batch.clear();
        let mut admitted_any = false;
        while let Some((queue, group)) =
            (0..self.queues.len()).find_map(|queue| Some((queue, self.queues[queue].peek_group()?)))
        {
            let num_running = self.num_running + group.len();
            let reserved_kv_tokens =
                self.reserved_kv_tokens + group.len() * self.kv_reservation(group[0]);
            let is_full = self.branches.len() >= self.limits.max_sequences
                || self.batch.tokens.len() >= self.limits.max_tokens
                || reserved_kv_tokens > self.max_kv_tokens
                || num_running > MAX_SAMPLES_PER_SEQUENCE * self.limits.max_sequences;
            // A group that exceeds the limits by itself still has to run, so it runs alone.
            if is_full && !self.is_idle() {
                break;
            }
            self.num_running = num_running;
            self.reserved_kv_tokens = reserved_kv_tokens;
            admitted_any = true;

            let prompt = self.requests[group[0]].prompt;
            let samples = group
                .iter()
                .map(|&index| RunningSample::new(index, &self.requests[index], self.settings))
                .collect();
            let slot = self.queues[queue].prefill_group(&mut self.batch, &mut self.slots);
            self.branches.push(SampleBranch {
                slot,
                next_input: prompt[prompt.len() - 1],
                samples,
            });
        }
        admitted_any
    }

    /// Returns whether no sample is running. After `admit_requests`, that means that all have
    /// finished.
    pub fn is_idle(&self) -> bool {
        self.branches.is_empty()
    }

    /// Adds each branch's newest token to the batch, runs the batch, and appends a sampled token to
    /// every running sample. Returns how many tokens that is.
    pub fn decode_next_tokens(&mut self) -> Result<usize> {
        self.logit_rows.clear();
        self.sample_requests.clear();
        for (branch_index, branch) in self.branches.iter_mut().enumerate() {
            let sample = &branch.samples[0];
            let (prompt, generated) =
                (self.requests[sample.request_index].prompt, &sample.completion.tokens);
            let is_long = prompt.len() + generated.len() > self.max_short_context;
            let rows = if is_long && !self.slots.is_long_context(branch.slot) {
                // LongRoPE now turns every earlier key differently, so the cache is filled anew.
                self.slots.release(branch.slot);
                branch.slot = self.slots.open(None, true);
                self.batch.push(&mut self.slots, branch.slot, &[prompt, generated].concat())
            } else {
                self.batch.push(&mut self.slots, branch.slot, &[branch.next_input])
            };
            self.logit_rows.push(rows.end - 1);
            self.sample_requests.extend(branch.samples.iter_mut().map(|sample| SampleRequest {
                row: branch_index,
                sampling: self.requests[sample.request_index].sampling,
                uniform: sample.rng.random(),
            }));
        }
        let has_choices = self.requests[0].choices.is_some();
        let sampled_tokens =
            if has_choices { self.sample_choices()? } else { self.sample_freely()? };
        let sampled_tokens = sampled_tokens.context(LOGITS_NOT_NUMBERS)?;

        let samples = self.branches.iter_mut().flat_map(|branch| &mut branch.samples);
        for (sample, sampled) in samples.zip(sampled_tokens) {
            sample.completion.tokens.push(sampled.token);
            sample.completion.log_prob += f64::from(sampled.log_prob);
            sample.completion.token_stats.extend(sampled.stats);
        }
        Ok(self.num_running)
    }

    /// Runs the batch, and samples from the whole vocabulary. Returns `None` if the logits are not
    /// numbers.
    fn sample_freely(&mut self) -> Result<Option<Vec<SampledToken>>> {
        let sample_requests = SampleRequests {
            requests: &self.sample_requests,
            vocab_size: self.model.tokenizer.vocab_size(),
            record_stats: self.settings.record_stats,
        };
        self.session.step(&self.batch, &self.logit_rows, &sample_requests, None)
    }

    /// Does as `sample_freely`, but samples only from the tokens that continue one of the choices.
    fn sample_choices(&mut self) -> Result<Option<Vec<SampledToken>>> {
        let samples = self.branches.iter().flat_map(|branch| &branch.samples);
        let mut allowed_by_sample: Vec<Vec<RowToken>> = vec![];
        for (sample, request) in samples.zip(&self.sample_requests) {
            let choices = self.requests[sample.request_index].choices;
            let choices = choices.context("only some of the requests have choices")?;
            let row = self.logit_rows[request.row];
            let tokens = choices.next_tokens(&sample.completion.tokens);
            allowed_by_sample
                .push(tokens.into_iter().map(|token| RowToken { row, token }).collect());
        }
        let log_probs = self.session.log_probs(&self.batch, &allowed_by_sample.concat())?;
        if !log_probs.iter().all(|log_prob| log_prob.is_finite()) {
            return Ok(None);
        }

        let mut candidates = Candidates::default();
        let mut start = 0;
        let sampled =
            allowed_by_sample.iter().zip(&self.sample_requests).map(|(allowed, request)| {
                let log_probs = &log_probs[start..][..allowed.len()];
                start += allowed.len();
                candidates.select(log_probs, request.sampling);
                let index = candidates.sample(request.uniform)? as usize;
                Some(SampledToken {
                    token: allowed[index].token,
                    log_prob: log_probs[index],
                    stats: None,
                })
            });
        Ok(sampled.collect())
    }

    /// Moves each finished sample to its place in `completions`, and forks the branches whose
    /// remaining samples drew different tokens. Returns the indices of the requests that finished.
    pub fn retire_finished_samples(
        &mut self,
        completions: &mut [Completion],
    ) -> Result<Vec<usize>> {
        let mut finished = vec![];
        let mut branches = std::mem::take(&mut self.branches);
        for mut branch in branches.drain(..) {
            for index in (0..branch.samples.len()).rev() {
                if self.finish_if_done(&mut branch.samples[index])? {
                    let sample = branch.samples.remove(index);
                    self.num_running -= 1;
                    self.reserved_kv_tokens -= self.kv_reservation(sample.request_index);
                    completions[sample.request_index] = sample.completion;
                    finished.push(sample.request_index);
                }
            }
            branch.advance(&mut self.slots, &mut self.next_branches);
        }
        // The emptied vector becomes the buffer for the next step.
        self.branches = std::mem::replace(&mut self.next_branches, branches);
        Ok(finished)
    }

    /// Returns whether the sample has reached an EOS token, a stop string, its length limit or the
    /// end of a choice. If it has, this fills in the completion's `text` and `cut_off`.
    fn finish_if_done(&mut self, sample: &mut RunningSample) -> Result<bool> {
        let request = &self.requests[sample.request_index];
        let completion = &mut sample.completion;
        let tokens = &completion.tokens;
        if let Some(choices) = request.choices {
            let Some(text) = choices.completed_by(tokens) else { return Ok(false) };
            completion.text = text.to_owned();
            return Ok(true);
        }
        let ends_with_eos = tokens.last().is_some_and(|last| request.eos_tokens.contains(last));
        let stopped = ends_with_eos || self.stop_strings.is_reached(tokens)?;
        if !stopped && tokens.len() < self.max_new_tokens(request) {
            return Ok(false);
        }
        let without_eos = &tokens[..tokens.len() - usize::from(ends_with_eos)];
        completion.text = self.model.tokenizer.decode_after(request.prompt, without_eos)?;
        if let Some(end) = end_of_first_stop(self.settings.stop, &completion.text) {
            completion.text.truncate(end);
        }
        completion.cut_off = !stopped;
        Ok(true)
    }

    /// Returns the settings' `max_new_tokens`, or fewer if the model's context ends before that.
    fn max_new_tokens(&self, request: &GenerationRequest) -> usize {
        let context_left = self.model.config.max_position_embeddings - request.prompt.len();
        self.settings.max_new_tokens.min(context_left)
    }

    /// Returns how many tokens of KV cache a request needs in the worst case, where it shares none.
    fn kv_reservation(&self, request_index: usize) -> usize {
        let request = &self.requests[request_index];
        // Each slot has recurrent states, and a sample may keep three: two for its prompt, and its own.
        request.prompt.len() + self.max_new_tokens(request) + 3 * self.kv_tokens_per_state
    }
}
