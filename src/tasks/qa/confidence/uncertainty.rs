//! Reads a confidence from the generator itself, with nothing trained.
//!
//! `margin` and `entropy` are the signals of TARG (Wang, Wei and Ling, arXiv 2511.09803). Both are means
//! over the answer's first tokens:
//!
//! ```text
//! margin    1 - mean(exp(-gap / 3))    gap is the highest logit minus the second highest
//! entropy   exp(-mean(entropy))
//! ```

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};

use crate::engine::Job;
use crate::grading::graders::f1::f1;
use crate::grading::normalize::Normalization;
use crate::inference::response::Response;
use crate::model::Model;
use crate::model::pack::TokenSequence;
use crate::model::score::{WantedScores, score};
use crate::model::text::prompt::Prompt;
use crate::statistics::mean;

/// Only this many of an answer's tokens are read.
const NUM_FIRST_TOKENS: usize = 20;
/// The gap between two logits at which a token's uncertainty has fallen to 1/e.
const MARGIN_SCALE: f64 = 3.0;
/// Progress is saved and reported after this many answers.
const ANSWERS_PER_CHUNK: usize = 64;

/// An answer, with the prompt that the generator wrote it after.
pub struct PromptedAnswer {
    pub prompt: Prompt,
    pub completion: String,
}

/// Turns the logits of each of an answer's first tokens into a confidence.
pub type ConfidenceFromLogits = fn(&[Vec<f32>]) -> f64;

pub fn margin_confidence(logits: &[Vec<f32>]) -> f64 {
    1.0 - mean(logits.iter().map(|logits| (-top_two_gap(logits) / MARGIN_SCALE).exp()))
}

pub fn entropy_confidence(logits: &[Vec<f32>]) -> f64 {
    (-mean(logits.iter().map(|logits| entropy(logits)))).exp()
}

fn top_two_gap(logits: &[f32]) -> f64 {
    let (first, second) = logits.iter().fold((f32::MIN, f32::MIN), |(first, second), &logit| {
        (first.max(logit), second.max(first.min(logit)))
    });
    f64::from(first - second)
}

fn entropy(logits: &[f32]) -> f64 {
    let max = logits.iter().copied().fold(f32::MIN, f32::max);
    let shifted = logits.iter().map(|&logit| f64::from(logit - max));
    let (total, weighted) = shifted.fold((0.0, 0.0), |(total, weighted), logit: f64| {
        let weight = logit.exp();
        (total + weight, weighted + weight * logit)
    });
    total.ln() - weighted / total
}

/// Returns each answer's confidence, or `None` for an answer with no tokens.
pub fn confidences_from_logits(
    job: &Job,
    generator: &Model,
    answers: &[PromptedAnswer],
    confidence: ConfidenceFromLogits,
) -> Result<Vec<Option<f64>>> {
    job.in_chunks(answers, ANSWERS_PER_CHUNK, "rows", |start, chunk| {
        let mut sequences = vec![];
        for (answer, number) in chunk.iter().zip(start + 1..) {
            let sequence = first_tokens(generator, answer).with_context(|| format!("row {number}"));
            sequences.push(sequence?);
        }
        let network = &*generator.network;
        let scores = score(network, &Vec::from_iter(&sequences), 1.0, WantedScores::HiddenStates)?;
        let confidences = scores.into_iter().map(|scores| {
            let num_tokens = scores.log_probs.len();
            if num_tokens == 0 {
                return Ok(None);
            }
            let states = Tensor::new(scores.hidden_states, &Device::Cpu)?;
            let logits = network.logits(&states.reshape((num_tokens, ()))?)?;
            Ok(Some(confidence(&logits.to_vec2()?)))
        });
        confidences.collect()
    })
}

fn first_tokens(generator: &Model, answer: &PromptedAnswer) -> Result<TokenSequence> {
    let prompt = generator.tokenizer.encode_prompt(&answer.prompt)?;
    let completion = generator.tokenizer.encode_after(&prompt, &answer.completion)?;
    let mut sequence = TokenSequence::default();
    sequence.push(&prompt, false);
    sequence.push(&completion[..completion.len().min(NUM_FIRST_TOKENS)], true);
    generator.check_prompt(&sequence.tokens)?;
    Ok(sequence)
}

/// Returns the mean F1 between an answer and other samples for its prompt. An unusable sample scores 0.
pub fn agreement(answer: &str, samples: &[Response]) -> f64 {
    let overlap = |text: &String| f1(text, answer, Normalization::Standard);
    mean(samples.iter().map(|sample| sample.text.as_ref().map_or(0.0, overlap)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn margin_and_entropy_are_means_over_tokens() {
        let even = vec![2.0, 2.0, 2.0, 2.0];
        let peaked = vec![0.0, 3.0f32.ln(), -200.0, -200.0];
        let gap_uncertainty = (-3.0f64.ln() / 3.0).exp();
        let peaked_entropy = -(0.25 * 0.25f64.ln() + 0.75 * 0.75f64.ln());
        let both = [even, peaked];
        assert!((margin_confidence(&both) - (1.0 - (1.0 + gap_uncertainty) / 2.0)).abs() < 1e-6);
        let expected = (-(4.0f64.ln() + peaked_entropy) / 2.0).exp();
        assert!((entropy_confidence(&both) - expected).abs() < 1e-6);
    }

    #[test]
    fn agreement_gives_partial_credit_and_counts_empty_samples() {
        let samples = [" The red fox.", "red dog", "", "cat"];
        let samples = samples.map(|text| Response::new(text, false, false));
        assert_eq!(agreement("red fox", &samples), 0.375);
    }
}
