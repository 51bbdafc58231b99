//! Continuous batching for requests that come and go while it runs, as those of a server do.
//!
//! A long prompt is prefilled over several steps, so that the other sequences keep moving. A
//! finished sequence stays in the KV cache for a while, for the next turn of its conversation.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use rand::Rng;
use rand_chacha::ChaCha8Rng;

use super::SamplingParams;
use crate::model::Model;
use crate::model::backend::sampling::{SampleRequest, SampleRequests};
use crate::model::batch::{KvSlots, TokenBatch, reusable_length};
use crate::model::network::{DecodeSession, LOGITS_NOT_NUMBERS, LogitsVisitor};
use crate::random::Seed;

/// At most this many finished sequences are kept.
const MAX_FINISHED: usize = 16;
/// A sequence starts only if the KV cache has room for this many tokens after its prompt.
const HEADROOM_TOKENS: usize = 256;

/// A request for one completion.
#[derive(Clone)]
pub struct LiveRequest {
    /// The prompt's tokens, which must pass `Model::check_prompt`.
    pub prompt: Vec<u32>,
    pub eos_tokens: Vec<u32>,
    pub sampling: SamplingParams,
    pub seed: Seed,
    pub max_new_tokens: usize,
    /// How many of the likeliest tokens to report at each position.
    pub num_top_tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinishReason {
    /// The token is an EOS token.
    EndOfText,
    /// The token is the last that `max_new_tokens` or the model's context allows.
    Length,
}

/// A token that a step has generated. Log-probabilities are at temperature 1.
pub struct NewToken {
    pub token: u32,
    pub log_prob: f32,
    /// The likeliest tokens with their log-probabilities, in descending order.
    pub top_tokens: Vec<(u32, f32)>,
    pub finish: Option<FinishReason>,
}

/// The sequences of one model. Each has a `Tag`, by which the caller knows it.
pub struct LiveBatch<'a, Tag> {
    model: &'a Model,
    session: Box<dyn DecodeSession + 'a>,
    slots: KvSlots,
    max_kv_tokens: usize,
    kv_tokens_per_state: usize,
    waiting: VecDeque<Sequence<Tag>>,
    /// These are in the order in which they started.
    running: Vec<(Sequence<Tag>, CachedSlot)>,
    /// The oldest is first.
    finished: VecDeque<(Vec<u32>, CachedSlot)>,
}

struct Sequence<Tag> {
    tag: Tag,
    /// The request's `prompt` grows by each generated token.
    request: LiveRequest,
    max_length: usize,
    rng: ChaCha8Rng,
}

/// A slot of the KV cache that holds the first `length` tokens of a sequence.
struct CachedSlot {
    slot: usize,
    length: usize,
}

impl<Tag> Sequence<Tag> {
    fn tokens(&self) -> &[u32] {
        &self.request.prompt
    }

    /// Adds a token, and returns why it is the last if it is.
    fn push(&mut self, token: u32) -> Option<FinishReason> {
        self.request.prompt.push(token);
        if self.request.eos_tokens.contains(&token) {
            return Some(FinishReason::EndOfText);
        }
        (self.tokens().len() >= self.max_length).then_some(FinishReason::Length)
    }
}

impl Model {
    /// Returns the most tokens that one sequence may have, so that its KV cache fits in memory.
    pub fn max_sequence_tokens(&self) -> usize {
        let free_bytes = self.network.free_bytes().map_or(usize::MAX, |bytes| bytes as usize);
        // A buffer that grows is in memory twice for a moment.
        let bytes = (free_bytes / 2).max(self.network.max_cache_bytes());
        (bytes / self.kv_bytes_per_token()).min(self.config.max_position_embeddings)
    }
}

impl<'a, Tag> LiveBatch<'a, Tag> {
    pub fn new(model: &'a Model) -> Self {
        Self {
            model,
            session: model.network.decode_session(),
            slots: KvSlots::default(),
            max_kv_tokens: model.max_kv_tokens(),
            kv_tokens_per_state: model.kv_tokens_per_state(),
            waiting: VecDeque::new(),
            running: vec![],
            finished: VecDeque::new(),
        }
    }

    pub fn add(&mut self, request: LiveRequest, tag: Tag) {
        let max_length = (request.prompt.len().saturating_add(request.max_new_tokens))
            .min(self.model.config.max_position_embeddings);
        self.waiting.push_back(Sequence { tag, rng: request.seed.rng(), request, max_length });
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Ends the sequences that nobody wants any more.
    pub fn cancel_if(&mut self, is_unwanted: impl Fn(&Tag) -> bool) {
        self.waiting.retain(|sequence| !is_unwanted(&sequence.tag));
        let ended = self.running.extract_if(.., |(sequence, _)| is_unwanted(&sequence.tag));
        self.finished.extend(ended.map(|(sequence, cached)| (sequence.request.prompt, cached)));
    }

    /// Runs one forward pass, and calls `emit` with each new token. After an error, start a new batch.
    pub fn step(&mut self, mut emit: impl FnMut(&Tag, NewToken)) -> Result<()> {
        self.admit();
        self.evict();
        let (batch, decoding) = self.fill_batch();
        if batch.tokens.is_empty() {
            return Ok(());
        }
        let (rows, indices): (Vec<usize>, Vec<usize>) = decoding.into_iter().unzip();
        let mut requests = vec![];
        let mut top_counts = vec![];
        for (row, &index) in indices.iter().enumerate() {
            let Sequence { request, rng, .. } = &mut self.running[index].0;
            requests.push(SampleRequest { row, sampling: request.sampling, uniform: rng.random() });
            top_counts.push(request.num_top_tokens);
        }
        let vocab_size = self.model.tokenizer.vocab_size();
        let mut top_tokens = vec![vec![]; rows.len()];
        let mut find_top = |row: usize, logits: &[f32]| {
            top_tokens[row] = likeliest_tokens(logits, vocab_size, top_counts[row]);
        };
        let visitor =
            top_counts.iter().any(|&count| count > 0).then_some::<LogitsVisitor>(&mut find_top);
        let requests = SampleRequests { requests: &requests, vocab_size, record_stats: false };
        let sampled =
            self.session.step(&batch, &rows, &requests, visitor)?.context(LOGITS_NOT_NUMBERS)?;

        // The last comes first, so that removing a sequence leaves the other indices right.
        for ((index, sampled), top_tokens) in indices.into_iter().zip(sampled).zip(top_tokens).rev()
        {
            let sequence = &mut self.running[index].0;
            let finish = sequence.push(sampled.token);
            emit(
                &sequence.tag,
                NewToken { token: sampled.token, log_prob: sampled.log_prob, top_tokens, finish },
            );
            if finish.is_some() {
                let (sequence, cached) = self.running.remove(index);
                self.finished.push_back((sequence.request.prompt, cached));
            }
        }
        Ok(())
    }

    /// Returns the memory of the running sequences, in tokens of KV cache.
    fn num_running_tokens(&self) -> usize {
        let lengths = self.running.iter().map(|(sequence, _)| sequence.tokens().len());
        lengths.map(|length| length + self.kv_tokens_per_state).sum()
    }

    /// Starts as many waiting sequences as fit. One that is too long for the limits runs alone.
    fn admit(&mut self) {
        let max_sequences = self.model.network.limits().max_sequences;
        loop {
            let reserved = self.num_running_tokens() + HEADROOM_TOKENS + self.kv_tokens_per_state;
            let room = self.max_kv_tokens.saturating_sub(reserved);
            let num_running = self.running.len();
            let fits = |next: &mut Sequence<Tag>| {
                num_running == 0 || (num_running < max_sequences && next.tokens().len() <= room)
            };
            let Some(sequence) = self.waiting.pop_front_if(fits) else { return };
            let cached = self.slot_for(sequence.tokens());
            self.running.push((sequence, cached));
        }
    }

    /// Takes over the finished sequence that shares the most with `tokens`, or else opens a new slot.
    fn slot_for(&mut self, tokens: &[u32]) -> CachedSlot {
        let is_recurrent = self.kv_tokens_per_state > 0;
        let shared_length = |(earlier, cached): &(Vec<u32>, CachedSlot)| {
            if self.slots.is_long_context(cached.slot) {
                return 0;
            }
            // The last token must still be run, to get its logits.
            reusable_length(&earlier[..cached.length], &tokens[..tokens.len() - 1], is_recurrent)
        };
        // A conversation is not given up for the few tokens that every prompt starts with.
        let candidates = (self.finished.iter().enumerate())
            .map(|(index, finished)| (shared_length(finished), index, finished.1.length))
            .filter(|&(shared, _, length)| {
                shared > 0 && (4 * shared >= length || self.finished.len() >= MAX_FINISHED)
            });
        let best = candidates.max();
        match best
            .and_then(|(length, index, _)| Some((length, self.finished.remove(index)?.1.slot)))
        {
            Some((length, slot)) => {
                self.slots.truncate(slot, length);
                CachedSlot { slot, length }
            }
            None => CachedSlot { slot: self.slots.open(None, false), length: 0 },
        }
    }

    /// Makes room in the KV cache. The newest running sequences go back to wait, and are prefilled
    /// again later.
    fn evict(&mut self) {
        while self.running.len() > 1
            && self.num_running_tokens() > self.max_kv_tokens
            && let Some((sequence, cached)) = self.running.pop()
        {
            self.release(&cached);
            self.waiting.push_front(sequence);
        }
        let room = self.max_kv_tokens.saturating_sub(self.num_running_tokens());
        let state_tokens = self.kv_tokens_per_state;
        let mut kept: usize =
            self.finished.iter().map(|(_, cached)| cached.length + state_tokens).sum();
        while (self.finished.len() > MAX_FINISHED || kept > room)
            && let Some((_, cached)) = self.finished.pop_front()
        {
            kept -= cached.length + state_tokens;
            self.release(&cached);
        }
    }

    fn release(&mut self, cached: &CachedSlot) {
        self.slots.release(cached.slot);
        self.session.free_slot(cached.slot);
    }

    /// Lays out the tokens that are not cached yet. Also returns, for each sequence that gets a new
    /// token, its last row and its index in `running`.
    fn fill_batch(&mut self) -> (TokenBatch, Vec<(usize, usize)>) {
        let mut batch = TokenBatch::default();
        let mut decoding = vec![];
        let mut prefill_budget = self.model.network.limits().max_tokens;
        let max_short_context = self.model.config.max_short_context();
        for (index, (sequence, cached)) in self.running.iter_mut().enumerate() {
            let tokens = sequence.tokens();
            if tokens.len() > max_short_context && !self.slots.is_long_context(cached.slot) {
                // LongRoPE now turns every earlier key differently, so the cache is filled anew.
                self.slots.release(cached.slot);
                *cached = CachedSlot { slot: self.slots.open(None, true), length: 0 };
            }
            let mut pending = &tokens[cached.length..];
            if pending.len() > 1 {
                pending = &pending[..pending.len().min(prefill_budget)];
                prefill_budget -= pending.len();
            }
            if !pending.is_empty() {
                let rows = batch.push(&mut self.slots, cached.slot, pending);
                cached.length += pending.len();
                decoding.extend((cached.length == tokens.len()).then_some((rows.end - 1, index)));
            }
        }
        (batch, decoding)
    }
}

/// Returns the `count` likeliest of the first `vocab_size` tokens, with their log-probabilities.
fn likeliest_tokens(logits: &[f32], vocab_size: usize, count: usize) -> Vec<(u32, f32)> {
    if count == 0 {
        return vec![];
    }
    let mut top: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
    for (token, &logit) in (0..).zip(&logits[..vocab_size]) {
        if top.len() < count || logit > top[count - 1].1 {
            top.insert(top.partition_point(|&(_, other)| other >= logit), (token, logit));
            top.truncate(count);
        }
    }
    let max = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
    top.into_iter().map(|(token, logit)| (token, logit - max - sum.ln() as f32)).collect()
}
