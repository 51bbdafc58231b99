//! The losses of DPO and the RL algorithms, as plain functions of numbers, each with its derivative.
//!
//! ```text
//! π       the policy that is being trained
//! π_old   the policy that sampled the rollout
//! π_ref   the frozen reference policy
//! ```

/// One term of a loss.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LossTerm {
    pub loss: f64,
    /// The derivative of `loss` with respect to the first argument of the function that returned it.
    pub grad: f64,
    /// Whether clipping took effect on this term.
    pub is_clipped: bool,
}

/// Returns PPO's clipped surrogate, for one token in PPO and GRPO, and for a whole completion in RLOO.
///
/// ```text
/// ratio = exp(log_ratio) = π / π_old
/// loss  = max(-advantage * ratio, -advantage * clamp(ratio, 1 - clip, 1 + clip))
/// ```
pub fn policy_loss(log_ratio: f64, advantage: f64, clip: f64) -> LossTerm {
    let ratio = log_ratio.exp();
    let unclipped = -advantage * ratio;
    let clipped = -advantage * ratio.clamp(1.0 - clip, 1.0 + clip);
    if clipped > unclipped {
        LossTerm { loss: clipped, grad: 0.0, is_clipped: true }
    } else {
        LossTerm { loss: unclipped, grad: unclipped, is_clipped: false }
    }
}

/// Returns PPO's clipped value loss for one token. `old_value` is the critic's before any update.
///
/// ```text
/// clipped_value = clamp(value, old_value - clip, old_value + clip)
/// loss          = 0.5 * max((value - target)², (clipped_value - target)²)
/// ```
pub fn value_loss(value: f64, old_value: f64, target: f64, clip: f64) -> LossTerm {
    let error = value - target;
    let clipped_error = value.clamp(old_value - clip, old_value + clip) - target;
    let is_clipped = clipped_error.abs() > error.abs();
    LossTerm {
        loss: 0.5 * error.powi(2).max(clipped_error.powi(2)),
        grad: if is_clipped { 0.0 } else { error },
        is_clipped,
    }
}

/// Returns Schulman's k3 estimate of KL(π ‖ π_ref) at one token. It is never negative.
///
/// ```text
/// log_ratio = log π - log π_ref
/// loss      = exp(-log_ratio) + log_ratio - 1
/// ```
pub fn kl_k3(log_ratio: f64) -> LossTerm {
    let inv_ratio = (-log_ratio).exp();
    LossTerm { loss: inv_ratio + log_ratio - 1.0, grad: 1.0 - inv_ratio, is_clipped: false }
}

/// Returns DPO's loss for one pair, in a form that no margin overflows.
///
/// ```text
/// margin = the chosen completion's reward - the rejected completion's reward
/// loss   = -log sigmoid(margin)
/// ```
pub fn preference_loss(margin: f64) -> LossTerm {
    let loss = (-margin).max(0.0) + (-margin.abs()).exp().ln_1p();
    LossTerm { loss, grad: -(1.0 + margin.exp()).recip(), is_clipped: false }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded_loss_and_grad(term: LossTerm) -> [f64; 2] {
        [term.loss, term.grad].map(|value| (value * 1e5).round() / 1e5)
    }

    #[test]
    fn the_grads_of_k3_and_the_preference_loss_match_finite_differences() {
        for term in [kl_k3, preference_loss] {
            for at in [-2.0, 0.0, 0.5] {
                let numerical_grad = (term(at + 1e-6).loss - term(at - 1e-6).loss) / 2e-6;
                assert!((term(at).grad - numerical_grad).abs() < 1e-6);
            }
        }
        let losses = [-1000.0, 0.0, 1000.0].map(|margin| preference_loss(margin).loss);
        assert_eq!(losses, [1000.0, 2f64.ln(), 0.0]);
        assert_eq!(kl_k3(0.0).loss, 0.0);
    }

    #[test]
    fn a_clip_stops_only_the_change_that_would_lower_the_loss() {
        let policy =
            |ratio: f64, advantage| rounded_loss_and_grad(policy_loss(ratio.ln(), advantage, 0.2));
        assert_eq!([policy(1.5, 2.0), policy(1.5, -2.0)], [[-2.4, 0.0], [3.0, 3.0]]);
        assert_eq!([policy(0.5, 2.0), policy(0.5, -2.0)], [[-1.0, -1.0], [1.6, 0.0]]);
        let value = |value| rounded_loss_and_grad(value_loss(value, 0.0, 1.0, 0.2));
        assert_eq!([value(0.5), value(-0.5)], [[0.32, 0.0], [1.125, -1.5]]);
    }
}
