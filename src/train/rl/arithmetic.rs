//! Rewards, advantages and losses, as plain functions of numbers.
//!
//! A *group* is the samples of one prompt. Slices named for tokens have one value for each token of
//! one completion, with no prompt and no padding, so the last is always its last real token.

use crate::statistics::{mean, variance};

/// A loss, and its derivative by the first argument of the function that gave it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LossTerm {
    pub loss: f64,
    pub grad: f64,
    pub is_clipped: bool,
}

/// Each reward of a group, less the mean of the others. Equal rewards give exact zeros.
pub fn leave_one_out(group: &[f64]) -> Vec<f64> {
    let others = (group.len() - 1) as f64;
    group.iter().map(|own| group.iter().map(|other| own - other).sum::<f64>() / others).collect()
}

/// Each reward of a group, less the mean and over the deviation. Equal rewards give exact zeros.
pub fn group_relative(group: &[f64]) -> Vec<f64> {
    let (size, spread) = (group.len() as f64, variance(group).sqrt() + 1e-4);
    leave_one_out(group).into_iter().map(|gap| gap * (size - 1.0) / size / spread).collect()
}

/// The KL penalty on every token, and the score on the last.
pub fn token_rewards(token_kl: &[f64], kl_weight: f64, score: f64) -> Vec<f64> {
    let mut rewards: Vec<f64> = token_kl.iter().map(|kl| -kl_weight * kl).collect();
    if let Some(last) = rewards.last_mut() {
        *last += score;
    }
    rewards
}

/// Generalised advantage estimates. The value after the last token is 0.
pub fn gae(token_rewards: &[f64], token_values: &[f64], gamma: f64, lambda: f64) -> Vec<f64> {
    let mut advantages = vec![0.0; token_rewards.len()];
    let (mut next_value, mut next_advantage) = (0.0, 0.0);
    for (index, advantage) in advantages.iter_mut().enumerate().rev() {
        *advantage = token_rewards[index] + gamma * next_value - token_values[index]
            + gamma * lambda * next_advantage;
        (next_value, next_advantage) = (token_values[index], *advantage);
    }
    advantages
}

/// To mean 0 and deviation 1, over all tokens of all completions.
pub fn whiten(completions: &mut [Vec<f64>]) {
    let all = completions.concat();
    let (centre, spread) = (mean(all.iter().copied()), (variance(&all).max(0.0) + 1e-8).sqrt());
    completions.iter_mut().flatten().for_each(|value| *value = (*value - centre) / spread);
}

/// The clipped surrogate, for one token in PPO and GRPO, and for one whole completion in RLOO.
pub fn policy_loss(log_ratio: f64, advantage: f64, clip: f64) -> LossTerm {
    let ratio = log_ratio.exp();
    let (free, held) = (-advantage * ratio, -advantage * ratio.clamp(1.0 - clip, 1.0 + clip));
    if held > free {
        LossTerm { loss: held, grad: 0.0, is_clipped: true }
    } else {
        LossTerm { loss: free, grad: free, is_clipped: false }
    }
}

/// The k3 estimate of the KL divergence at one token, from log π − log π_ref. It is never negative.
pub fn k3(log_ratio: f64) -> LossTerm {
    let inverse = (-log_ratio).exp();
    LossTerm { loss: inverse + log_ratio - 1.0, grad: 1.0 - inverse, is_clipped: false }
}

/// DPO's −log σ(margin), in a form that no margin overflows.
pub fn preference_loss(margin: f64) -> LossTerm {
    let loss = (-margin).max(0.0) + (-margin.abs()).exp().ln_1p();
    LossTerm { loss, grad: -(1.0 + margin.exp()).recip(), is_clipped: false }
}

pub fn value_loss(value: f64, old_value: f64, target: f64, clip: f64) -> LossTerm {
    let (free, held) = (value - target, value.clamp(old_value - clip, old_value + clip) - target);
    let is_clipped = held.abs() > free.abs();
    LossTerm {
        loss: 0.5 * free.powi(2).max(held.powi(2)),
        grad: if is_clipped { 0.0 } else { free },
        is_clipped,
    }
}

pub fn explained_variance(values: &[f64], returns: &[f64]) -> f64 {
    let errors: Vec<f64> =
        returns.iter().zip(values).map(|(actual, value)| actual - value).collect();
    1.0 - variance(&errors) / variance(returns)
}

/// What `objective: paper` multiplies a sample's likelihood loss by. It falls as the reward rises.
pub fn paper_weight(reward: f64) -> f64 {
    (1.0 + reward.max(0.0)).recip()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(values: &[f64]) -> Vec<f64> {
        values.iter().map(|value| (value * 1e5).round() / 1e5).collect()
    }

    #[test]
    fn each_reward_is_held_against_the_mean_of_the_others() {
        assert_eq!(
            rounded(&leave_one_out(&[1.0, 0.1, 0.1, 0.0])),
            [0.93333, -0.26667, -0.26667, -0.4]
        );
        assert_eq!(leave_one_out(&[0.1; 7]), [0.0; 7]);
    }

    #[test]
    fn a_group_is_standardised_unless_its_rewards_are_equal() {
        assert_eq!(rounded(&group_relative(&[1.0, 2.0, 3.0])), [-0.9999, 0.0, 0.9999]);
        assert_eq!(group_relative(&[0.1; 7]), [0.0; 7]);
    }

    #[test]
    fn k3_and_the_preference_loss_have_the_slopes_that_they_claim() {
        for term in [k3, preference_loss] {
            for at in [-2.0, 0.0, 0.5] {
                let slope = (term(at + 1e-6).loss - term(at - 1e-6).loss) / 2e-6;
                assert!((term(at).grad - slope).abs() < 1e-6);
            }
        }
        let losses = [-1000.0, 0.0, 1000.0].map(|margin| preference_loss(margin).loss);
        assert_eq!((losses, k3(0.0).loss), ([1000.0, 2f64.ln(), 0.0], 0.0));
    }

    #[test]
    fn the_score_falls_on_the_last_token_and_gae_spreads_it() {
        assert_eq!(rounded(&token_rewards(&[1.0, -2.0, 0.5], 0.2, 1.0)), [-0.2, 0.4, 0.9]);
        assert_eq!(
            rounded(&gae(&[0.0, 0.0, 1.0], &[0.5, 0.6, 0.7], 1.0, 0.95)),
            [0.46575, 0.385, 0.3]
        );
    }

    #[test]
    fn whitening_is_over_all_tokens_together() {
        let mut completions = [vec![1.0], vec![2.0, 3.0]];
        whiten(&mut completions);
        assert_eq!(rounded(&completions.concat()), [-1.0, 0.0, 1.0]);
    }

    #[test]
    fn a_clip_stops_only_the_change_that_would_lower_the_loss() {
        let policy = |ratio: f64, advantage| {
            let LossTerm { loss, grad: slope, .. } = policy_loss(ratio.ln(), advantage, 0.2);
            rounded(&[loss, slope])
        };
        assert_eq!([policy(1.5, 2.0), policy(1.5, -2.0)], [[-2.4, 0.0], [3.0, 3.0]]);
        assert_eq!([policy(0.5, 2.0), policy(0.5, -2.0)], [[-1.0, -1.0], [1.6, 0.0]]);
        let value = |value| {
            let LossTerm { loss, grad: slope, .. } = value_loss(value, 0.0, 1.0, 0.2);
            rounded(&[loss, slope])
        };
        assert_eq!([value(0.5), value(-0.5)], [[0.32, 0.0], [1.125, -1.5]]);
    }

    #[test]
    fn a_constant_explains_no_variance_and_the_papers_weight_falls_with_the_reward() {
        assert_eq!(explained_variance(&[5.0, 5.0], &[0.0, 1.0]), 0.0);
        assert_eq!(explained_variance(&[5.0, 6.0], &[0.0, 1.0]), 1.0);
        assert_eq!([-1.0, 0.0, 1.0].map(paper_weight), [1.0, 1.0, 0.5]);
    }
}
