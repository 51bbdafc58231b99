//! Turns rewards into advantages, as plain functions of numbers.
//!
//! A `group` has one reward for each sample of one prompt. A slice named `token_…` has one value for
//! each token of one completion, with no prompt and no padding, so it ends at the last real token.

use crate::statistics::{mean, variance};

/// Applies `advantages_of` to the rewards that are present in `group`. A missing reward has no
/// advantage. That of a lone one is 0, since there is nothing to compare it with.
pub fn among_scored(
    group: &[Option<f64>],
    advantages_of: impl Fn(&[f64]) -> Vec<f64>,
) -> Vec<Option<f64>> {
    let rewards: Vec<f64> = group.iter().flatten().copied().collect();
    if rewards.len() < 2 {
        return group.iter().map(|reward| reward.and(Some(0.0))).collect();
    }
    let mut advantages = advantages_of(&rewards).into_iter();
    group.iter().map(|reward| reward.and_then(|_| advantages.next())).collect()
}

/// Returns RLOO's advantages: each reward minus the mean of the others in its group.
///
/// It averages differences, so that equal rewards give exact zeros.
pub fn leave_one_out(group: &[f64]) -> Vec<f64> {
    let num_others = (group.len() - 1) as f64;
    group
        .iter()
        .map(|reward| group.iter().map(|other| reward - other).sum::<f64>() / num_others)
        .collect()
}

/// Returns GRPO's advantages: `(reward - mean(group)) / scale`.
///
/// It rescales `leave_one_out`, so that equal rewards give exact zeros.
pub fn group_relative(group: &[f64], scale: f64) -> Vec<f64> {
    let size = group.len() as f64;
    leave_one_out(group).into_iter().map(|gap| gap * (size - 1.0) / size / scale).collect()
}

/// Returns what GRPO divides advantages by: `std(rewards) + 1e-4`.
pub fn reward_scale(rewards: &[f64]) -> f64 {
    variance(rewards).sqrt() + 1e-4
}

/// Returns PPO's reward for each token: the KL penalty on all of them, and `score` on the last.
pub fn token_rewards(token_kl: &[f64], kl_coef: f64, score: f64) -> Vec<f64> {
    let mut rewards: Vec<f64> = token_kl.iter().map(|kl| -kl_coef * kl).collect();
    if let Some(last) = rewards.last_mut() {
        *last += score;
    }
    rewards
}

/// Returns generalised advantage estimates. The value and the advantage after the last token are 0.
///
/// ```text
/// delta[t]     = reward[t] + gamma * value[t + 1] - value[t]
/// advantage[t] = delta[t] + gamma * lambda * advantage[t + 1]
/// ```
pub fn gae(token_rewards: &[f64], token_values: &[f64], gamma: f64, lambda: f64) -> Vec<f64> {
    let mut advantages = vec![0.0; token_rewards.len()];
    let mut next_value = 0.0;
    let mut next_advantage = 0.0;
    for t in (0..advantages.len()).rev() {
        let delta = token_rewards[t] + gamma * next_value - token_values[t];
        advantages[t] = delta + gamma * lambda * next_advantage;
        next_value = token_values[t];
        next_advantage = advantages[t];
    }
    advantages
}

/// Shifts and scales values to mean 0 and standard deviation 1, over all tokens of all completions.
pub fn whiten(completions: &mut [Vec<f64>]) {
    let all = completions.concat();
    let centre = mean(all.iter().copied());
    // The variance of a single value is NaN, which `max` turns into 0.
    let std_dev = (variance(&all).max(0.0) + 1e-8).sqrt();
    for value in completions.iter_mut().flatten() {
        *value = (*value - centre) / std_dev;
    }
}

/// Returns `1 - var(returns - values) / var(returns)`: 1 for a perfect critic, and 0 for a constant.
pub fn explained_variance(values: &[f64], returns: &[f64]) -> f64 {
    let errors: Vec<f64> =
        returns.iter().zip(values).map(|(actual, value)| actual - value).collect();
    1.0 - variance(&errors) / variance(returns)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(values: &[f64]) -> Vec<f64> {
        values.iter().map(|value| (value * 1e5).round() / 1e5).collect()
    }

    #[test]
    fn each_reward_is_compared_with_the_mean_of_the_others() {
        assert_eq!(
            rounded(&leave_one_out(&[1.0, 0.1, 0.1, 0.0])),
            [0.93333, -0.26667, -0.26667, -0.4]
        );
        assert_eq!(leave_one_out(&[0.1; 7]), [0.0; 7]);
    }

    #[test]
    fn a_missing_reward_is_in_no_baseline_and_a_lone_one_has_an_advantage_of_0() {
        let advantages = among_scored(&[Some(3.0), None, Some(1.0)], leave_one_out);
        assert_eq!(advantages, [Some(2.0), None, Some(-2.0)]);
        assert_eq!(among_scored(&[None, Some(1.0), None], leave_one_out), [None, Some(0.0), None]);
    }

    #[test]
    fn a_group_is_standardised_unless_its_rewards_are_equal() {
        let standardised = |group: &[f64]| group_relative(group, reward_scale(group));
        assert_eq!(rounded(&standardised(&[1.0, 2.0, 3.0])), [-0.9999, 0.0, 0.9999]);
        assert_eq!(standardised(&[0.1; 7]), [0.0; 7]);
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
    fn a_constant_explains_no_variance() {
        assert_eq!(explained_variance(&[5.0, 5.0], &[0.0, 1.0]), 0.0);
        assert_eq!(explained_variance(&[5.0, 6.0], &[0.0, 1.0]), 1.0);
    }
}
