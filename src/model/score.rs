//! What a model makes of sequences that it is given.

use anyhow::Result;

use super::network::Network;
use super::pack::{Sequence, packs};

/// One sequence's targets, in order.
#[derive(Clone, Debug, Default)]
pub struct Scores {
    pub log_probs: Vec<f32>,
    /// If they were asked for: the final hidden states that predicted the targets, end to end.
    pub states: Vec<f32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    LogProbs,
    States,
}

pub fn score(
    network: &dyn Network,
    sequences: &[&Sequence],
    temperature: f32,
    keep: Keep,
) -> Result<Vec<Scores>> {
    let mut scores = vec![Scores::default(); sequences.len()];
    for pack in packs(sequences, network.limits().tokens) {
        network.score(&pack, temperature, &mut |target, log_prob, state| {
            let scores = &mut scores[target.sequence];
            scores.log_probs.push(log_prob);
            if keep == Keep::States {
                scores.states.extend(state);
            }
        })?;
    }
    Ok(scores)
}
