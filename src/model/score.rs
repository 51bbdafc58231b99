//! Computes the log-probabilities that a model gives to the target tokens of given sequences.

use anyhow::Result;

use super::network::Network;
use super::pack::{TokenSequence, run_packed};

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
