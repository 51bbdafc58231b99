//! Computes the log-probabilities that a model gives to the target tokens of given sequences.

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::network::Network;
use super::pack::{TargetToken, TokenSequence, run_packed};

/// The results for one sequence, in the order of its targets.
#[derive(Clone, Debug, Default)]
pub struct SequenceScores {
    pub log_probs: Vec<f32>,
    /// The final hidden states that predicted the targets, as a flat `[targets, hidden_size]`.
    /// It is empty unless `WantedScores::HiddenStates` was asked for.
    pub hidden_states: Vec<f32>,
}

/// Which fields of `SequenceScores` are to be filled in.
#[derive(Clone, Copy, PartialEq)]
pub enum WantedScores {
    LogProbs,
    /// The hidden states are kept as well as the log-probabilities.
    HiddenStates,
}

/// Runs the forward pass over `sequences`, and returns their scores in the same order.
pub fn score(
    network: &dyn Network,
    sequences: &[&TokenSequence],
    temperature: f32,
    output: WantedScores,
) -> Result<Vec<SequenceScores>> {
    let wants_states = output == WantedScores::HiddenStates;
    run_packed(sequences, network.pack_limits(), |packs| {
        let mut scores = vec![SequenceScores::default(); sequences.len()];
        for pack in packs {
            network.score(
                pack,
                temperature,
                wants_states,
                &mut |target, log_prob, hidden_state| {
                    let scores = &mut scores[target.sequence];
                    scores.log_probs.push(log_prob);
                    scores.hidden_states.extend(hidden_state);
                },
            )?;
        }
        Ok(scores)
    })
}

/// Returns the logits that `network` gives to each group of targets, `[groups, vocab_size]`.
/// `scores_of` returns its scores of a sequence, with their hidden states.
pub fn logits_from_states<'a>(
    network: &dyn Network,
    groups: &[&[TargetToken]],
    scores_of: impl Fn(usize) -> &'a SequenceScores,
) -> Result<Tensor> {
    let states = groups.iter().flat_map(|targets| {
        let SequenceScores { log_probs, hidden_states } = scores_of(targets[0].sequence);
        let hidden_size = hidden_states.len() / log_probs.len();
        &hidden_states[targets[0].index * hidden_size..][..hidden_size]
    });
    network.logits(&Tensor::from_iter(states.copied(), &Device::Cpu)?.reshape((groups.len(), ()))?)
}
