//! What a model makes of sequences that it is given.

use anyhow::Result;

use super::network::Network;
use super::pack::{Sequence, pack_sequences};

/// One sequence's targets, in order.
#[derive(Clone, Debug, Default)]
pub struct SequenceScores {
    pub log_probs: Vec<f32>,
    /// If they were asked for: the final hidden states that predicted the targets, end to end.
    pub hidden_states: Vec<f32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ScoreOutput {
    LogProbs,
    HiddenStates,
}

pub fn score(
    network: &dyn Network,
    sequences: &[&Sequence],
    temperature: f32,
    keep: ScoreOutput,
) -> Result<Vec<SequenceScores>> {
    let mut scores = vec![SequenceScores::default(); sequences.len()];
    for pack in pack_sequences(sequences, network.limits().max_tokens) {
        network.score(&pack, temperature, &mut |target, log_prob, state| {
            let scores = &mut scores[target.sequence];
            scores.log_probs.push(log_prob);
            if keep == ScoreOutput::HiddenStates {
                scores.hidden_states.extend(state);
            }
        })?;
    }
    Ok(scores)
}
