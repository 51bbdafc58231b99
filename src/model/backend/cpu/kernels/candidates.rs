//! Filters one row of logits by temperature, top-k and top-p, and samples from what is left.
//!
//! `logits` is `[vocab_size]`. A token's *weight* is `exp((logit - max_logit) / temperature)`, which
//! is its probability up to a common factor. A *mass* is a sum of weights.

use std::cmp::Ordering;

use super::rowwise::{exp, log_sum_exp, max};
use crate::model::backend::sampling::SamplingParams;

/// Logits are scanned in chunks of this many, and a chunk with no large enough logit is skipped.
const SCAN_CHUNK: usize = 128;

/// The tokens of one row that survive top-k and top-p. The buffer is reused from row to row.
#[derive(Default)]
pub struct Candidates(Vec<Candidate>);

/// A token that may be sampled.
#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    /// This holds the token's logit until `select` has converted it to a weight.
    weight: f32,
}

fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.weight.total_cmp(&a.weight).then(a.token.cmp(&b.token))
}

impl Candidates {
    /// Replaces the candidates with the tokens of `logits` that `sampling` allows.
    pub fn select(&mut self, logits: &[f32], sampling: SamplingParams) {
        let inv_temperature = sampling.temperature.recip() as f32;
        let is_greedy = !inv_temperature.is_finite();
        if is_greedy {
            self.keep_largest(logits, 1, f32::NEG_INFINITY);
            self.0.iter_mut().for_each(|candidate| candidate.weight = 1.0);
            return;
        }
        let max_logit = max(logits);
        // Below this logit a token's probability rounds to nothing.
        let negligible = max_logit - 30.0 / inv_temperature;
        // Without top-k, top-p is a fraction of the whole row's mass and not of the candidates'.
        let mut row_mass = None;
        if sampling.top_k > 0 {
            self.keep_largest(logits, sampling.top_k, negligible);
        } else if sampling.top_p < 1.0 {
            // Tokens that are each rarer than this cannot add up to the mass that top-p cuts off.
            let log_rare = ((1.0 - sampling.top_p) / logits.len() as f64).ln() as f32;
            self.keep_largest(logits, usize::MAX, max_logit + log_rare / inv_temperature);
            let log_mass = log_sum_exp(logits, inv_temperature) - max_logit * inv_temperature;
            row_mass = Some(f64::from(log_mass.exp()));
        } else {
            self.scan(logits, usize::MAX, negligible);
        }
        for candidate in &mut self.0 {
            candidate.weight = exp((candidate.weight - max_logit) * inv_temperature);
        }
        if sampling.top_p < 1.0 {
            let nucleus_mass = sampling.top_p * row_mass.unwrap_or_else(|| self.mass());
            let last_kept = self.index_reaching(nucleus_mass);
            self.0.truncate(last_kept + 1);
        }
    }

    /// Returns the token at `uniform`, from 0 to 1, along the cumulative distribution.
    pub fn sample(&self, uniform: f64) -> Option<u32> {
        self.0.get(self.index_reaching(uniform * self.mass())).map(|candidate| candidate.token)
    }

    fn mass(&self) -> f64 {
        self.0.iter().map(|candidate| f64::from(candidate.weight)).sum()
    }

    /// Returns the first index at which the running sum of weights reaches `mass`, or else the last.
    fn index_reaching(&self, mass: f64) -> usize {
        let mut sum = 0.0;
        let reached = self.0.iter().position(|candidate| {
            sum += f64::from(candidate.weight);
            sum >= mass
        });
        reached.unwrap_or(self.0.len().saturating_sub(1))
    }

    /// Keeps the `count` largest logits of at least `min_logit`, in descending order.
    fn keep_largest(&mut self, logits: &[f32], count: usize, min_logit: f32) {
        self.scan(logits, count, min_logit);
        self.0.sort_unstable_by(likelier_first);
        self.0.truncate(count);
    }

    /// Gathers logits of at least `min_logit`, and raises that bound once `count` larger are known.
    fn scan(&mut self, logits: &[f32], count: usize, mut min_logit: f32) {
        self.0.clear();
        for (chunk, first_token) in logits.chunks(SCAN_CHUNK).zip((0..).step_by(SCAN_CHUNK)) {
            if max(chunk) < min_logit {
                continue;
            }
            let candidates =
                chunk.iter().zip(first_token..).map(|(&weight, token)| Candidate { token, weight });
            self.0.extend(candidates.filter(|candidate| candidate.weight >= min_logit));
            if self.0.len() / 2 > count {
                let (_, last_kept, _) = self.0.select_nth_unstable_by(count - 1, likelier_first);
                min_logit = last_kept.weight;
                self.0.truncate(count);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::Rng;

    use super::*;
    use crate::random::Seed;

    fn kept_tokens(logits: &[f32], temperature: f64, top_k: usize, top_p: f64) -> Vec<u32> {
        let mut candidates = Candidates::default();
        candidates.select(logits, SamplingParams { temperature, top_k, top_p });
        candidates.0.iter().map(|candidate| candidate.token).collect()
    }

    #[test]
    fn top_p_applies_after_top_k_and_keeps_the_token_that_crosses_it() {
        let logits = [0.40f32, 0.25, 0.15, 0.12, 0.08].map(f32::ln);
        assert_eq!(kept_tokens(&logits, 1.0, 3, 0.75), [0, 1]);
        assert_eq!(kept_tokens(&logits, 1.0, 0, 0.75), [0, 1, 2]);
        assert_eq!(kept_tokens(&logits, 1.0, 0, 1.0), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn temperature_zero_takes_the_first_of_the_likeliest() {
        assert_eq!(kept_tokens(&[1.0, 3.0, 3.0], 0.0, 0, 1.0), [1]);
    }

    #[test]
    fn top_k_finds_what_a_sort_finds() {
        let mut rng = Seed::new(0).rng();
        let logits: Vec<f32> = (0..5000).map(|_| rng.random_range(-4.0..4.0)).collect();
        let mut sorted: Vec<u32> = (0..5000).collect();
        sorted.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        for k in [1, 20, 700, 9000] {
            assert_eq!(kept_tokens(&logits, 1.0, k, 1.0), sorted[..k.min(5000)]);
        }
    }

    #[test]
    fn samples_follow_the_tempered_distribution() {
        let mut candidates = Candidates::default();
        candidates.select(
            &[1f32.ln(), 3f32.ln()],
            SamplingParams { temperature: 0.5, top_k: 0, top_p: 1.0 },
        );
        assert_eq!(candidates.sample(0.099), Some(0));
        assert_eq!(candidates.sample(0.101), Some(1));
    }
}
