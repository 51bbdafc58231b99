//! Measures how far one network's predictions are from another's, on the other's own replies.

use anyhow::{Result, ensure};
use candle_core::{D, Device, Tensor};

use super::Model;
use super::generate::{BatchSettings, GenerationRequest, SamplingParams};
use super::network::{LOGITS_NOT_NUMBERS, Network};
use super::pack::TokenSequence;
use super::score::{WantedScores, score};
use super::text::prompt::Prompt;
use crate::random::Seed;

/// How many tokens of each reply are compared.
const REPLY_TOKENS: usize = 24;
/// A longer prompt loses its start.
const MAX_PROMPT_TOKENS: usize = 512;

/// A model's greedy replies to some prompts, with its distribution before each of their tokens.
pub struct Predictions {
    sequences: Vec<TokenSequence>,
    /// This is `[tokens, vocab_size]`.
    log_probs: Tensor,
}

pub struct Distance {
    /// The mean KL divergence from the reference, in nats for each token.
    pub kl: f64,
    /// The share of the positions at which the likeliest token is the same.
    pub agreement: f64,
    pub num_tokens: usize,
}

impl Predictions {
    /// There must be at least one prompt, and none may be empty.
    pub fn of(model: &Model, prompts: &[Prompt]) -> Result<Self> {
        let max_tokens = MAX_PROMPT_TOKENS.min(model.config.max_position_embeddings / 2);
        let mut encoded = vec![];
        for prompt in prompts {
            let mut tokens = model.tokenizer.encode_prompt(prompt)?;
            tokens.drain(..tokens.len().saturating_sub(max_tokens));
            model.check_prompt(&tokens)?;
            encoded.push(tokens);
        }
        let sampling = SamplingParams { temperature: 0.0, top_k: 0, top_p: 1.0 };
        let requests: Vec<_> = (encoded.iter().zip(prompts))
            .map(|(tokens, prompt)| {
                let eos_tokens = model.tokenizer.eos_tokens(prompt);
                GenerationRequest {
                    prompt: tokens,
                    eos_tokens,
                    choices: None,
                    sampling,
                    sample_index: 0,
                }
            })
            .collect();
        let settings = BatchSettings {
            seed: Seed::new(0),
            max_new_tokens: REPLY_TOKENS,
            stop: &[],
            record_stats: false,
        };
        let replies = model.generate(&requests, &settings, &mut |_| ())?;
        let mut sequences = vec![TokenSequence::default(); replies.len()];
        for ((sequence, prompt), reply) in sequences.iter_mut().zip(&encoded).zip(replies) {
            sequence.push(prompt, false);
            sequence.push(&reply.tokens, true);
        }
        Ok(Self { log_probs: log_probs(&*model.network, &sequences)?, sequences })
    }

    pub fn distance_of(&self, network: &dyn Network) -> Result<Distance> {
        let (reference, other) = (&self.log_probs, log_probs(network, &self.sequences)?);
        let num_tokens = reference.dim(0)?;
        let kl =
            (reference.exp()? * (reference - &other)?)?.sum(1)?.mean_all()?.to_scalar::<f32>()?;
        ensure!(kl.is_finite(), LOGITS_NOT_NUMBERS);
        let same = reference.argmax(1)?.eq(&other.argmax(1)?)?.to_vec1::<u8>()?;
        let agreement =
            same.iter().filter(|&&is_same| is_same == 1).count() as f64 / num_tokens as f64;
        Ok(Distance { kl: f64::from(kl).max(0.0), agreement, num_tokens })
    }
}

fn log_probs(network: &dyn Network, sequences: &[TokenSequence]) -> Result<Tensor> {
    let scores = score(network, &Vec::from_iter(sequences), 1.0, WantedScores::HiddenStates)?;
    let num_tokens: usize = scores.iter().map(|scores| scores.log_probs.len()).sum();
    let states = Tensor::from_iter(
        scores.into_iter().flat_map(|scores| scores.hidden_states),
        &Device::Cpu,
    )?;
    let logits = network.logits(&states.reshape((num_tokens, ()))?)?.to_device(&Device::Cpu)?;
    Ok(candle_nn::ops::log_softmax(&logits, D::Minus1)?)
}
