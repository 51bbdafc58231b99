//! From a row of logits to a token: temperature, then top-k, then top-p over what is left.

use std::cmp::Ordering;

use crate::model::backend::cpu::rows::{exp, log_sum_exp, max};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingParams {
    /// 0 always takes the likeliest token.
    pub temperature: f64,
    /// 0 keeps every token.
    pub top_k: usize,
    pub top_p: f64,
}

impl SamplingParams {
    /// What the logits are multiplied by. It is infinite at a temperature of 0.
    pub fn inv_temperature(self) -> f32 {
        (self.temperature as f32).recip()
    }
}

/// The tokens that one step wants drawn.
pub struct SampleRequests<'a> {
    /// In the order of their rows.
    pub requests: &'a [SampleRequest],
    /// Ids from this one on pad the embedding table, and have no text.
    pub vocab_size: usize,
    /// Whether to fill in `Drawn::draw`.
    pub record_stats: bool,
}

#[derive(Clone, Copy)]
pub struct SampleRequest {
    pub row: usize,
    pub sampling: SamplingParams,
    /// From 0 to 1: all the randomness that the draw has.
    pub uniform: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SampledToken {
    pub token: u32,
    /// At temperature 1.
    pub log_prob: f32,
    pub stats: Option<TokenStats>,
}

/// One token's draw, at the sampling temperature and before top-k and top-p.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenStats {
    pub log_prob: f32,
    pub entropy: f32,
}

/// What turns a logit of one row into probabilities.
#[derive(Clone, Copy)]
pub struct LogNormalizers {
    /// The logarithm of the sum of the exponentials.
    pub plain: f32,
    /// The same at the sampling temperature, and the mean logit there.
    pub tempered: Option<[f32; 2]>,
}

impl LogNormalizers {
    pub fn sampled_token(self, token: u32, logit: f32, sharpness: f32) -> SampledToken {
        let draw = self.tempered.map(|[normaliser, mean]| TokenStats {
            log_prob: logit * sharpness - normaliser,
            entropy: (normaliser - sharpness * mean).max(0.0),
        });
        SampledToken { token, log_prob: logit - self.plain, stats: draw }
    }
}

/// Logits are skipped in runs of this many when none of them is large enough.
const RUN: usize = 128;

/// The tokens that may be drawn. Its buffer is kept from one draw to the next.
#[derive(Default)]
pub struct Candidates(Vec<Candidate>);

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    /// A logit while selecting, and then a probability up to a common factor.
    weight: f32,
}

fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.weight.total_cmp(&a.weight).then(a.token.cmp(&b.token))
}

impl Candidates {
    pub fn select(&mut self, logits: &[f32], sampling: SamplingParams) {
        let sharpness = sampling.temperature.recip() as f32;
        if !sharpness.is_finite() {
            self.keep_largest(logits, 1, f32::NEG_INFINITY);
            self.0.iter_mut().for_each(|candidate| candidate.weight = 1.0);
            return;
        }
        let top = max(logits);
        // Below this a token's probability rounds to nothing.
        let negligible = top - 30.0 / sharpness;
        let mut mass = None;
        if sampling.top_k > 0 {
            self.keep_largest(logits, sampling.top_k, negligible);
        } else if sampling.top_p < 1.0 {
            // Tokens that are each rarer than this cannot add up to the share that top-p cuts off.
            let rare = ((1.0 - sampling.top_p) / logits.len() as f64).ln() as f32;
            self.keep_largest(logits, usize::MAX, top + rare / sharpness);
            mass = Some(f64::from((log_sum_exp(logits, sharpness) - top * sharpness).exp()));
        } else {
            self.collect(logits, usize::MAX, negligible);
        }
        self.0
            .iter_mut()
            .for_each(|candidate| candidate.weight = exp((candidate.weight - top) * sharpness));
        if sampling.top_p < 1.0 {
            let crossing = self.reaching(sampling.top_p * mass.unwrap_or_else(|| self.mass()));
            self.0.truncate(crossing + 1);
        }
    }

    /// The token at `uniform`, from 0 to 1, along the cumulative distribution.
    pub fn draw(&self, uniform: f64) -> Option<u32> {
        self.0.get(self.reaching(uniform * self.mass())).map(|candidate| candidate.token)
    }

    fn mass(&self) -> f64 {
        self.0.iter().map(|candidate| f64::from(candidate.weight)).sum()
    }

    fn reaching(&self, mass: f64) -> usize {
        let mut sum = 0.0;
        let reached = self.0.iter().position(|candidate| {
            sum += f64::from(candidate.weight);
            sum >= mass
        });
        reached.unwrap_or(self.0.len().saturating_sub(1))
    }

    fn keep_largest(&mut self, logits: &[f32], count: usize, floor: f32) {
        self.collect(logits, count, floor);
        self.0.sort_unstable_by(likelier_first);
        self.0.truncate(count);
    }

    /// Gathers logits of `floor` or more, raising it as soon as `count` larger ones are known.
    fn collect(&mut self, logits: &[f32], count: usize, mut floor: f32) {
        self.0.clear();
        for (run, first) in logits.chunks(RUN).zip((0..).step_by(RUN)) {
            if max(run) < floor {
                continue;
            }
            let run = run.iter().zip(first..).map(|(&weight, token)| Candidate { token, weight });
            self.0.extend(run.filter(|candidate| candidate.weight >= floor));
            if self.0.len() / 2 > count {
                floor = self.0.select_nth_unstable_by(count - 1, likelier_first).1.weight;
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

    fn kept(logits: &[f32], temperature: f64, top_k: usize, top_p: f64) -> Vec<u32> {
        let mut candidates = Candidates::default();
        candidates.select(logits, SamplingParams { temperature, top_k, top_p });
        candidates.0.iter().map(|candidate| candidate.token).collect()
    }

    #[test]
    fn top_p_applies_after_top_k_and_keeps_the_token_that_crosses_it() {
        let logits = [0.40f32, 0.25, 0.15, 0.12, 0.08].map(f32::ln);
        assert_eq!(kept(&logits, 1.0, 3, 0.75), [0, 1]);
        assert_eq!(kept(&logits, 1.0, 0, 0.75), [0, 1, 2]);
        assert_eq!(kept(&logits, 1.0, 0, 1.0), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn temperature_zero_takes_the_first_of_the_likeliest() {
        assert_eq!(kept(&[1.0, 3.0, 3.0], 0.0, 0, 1.0), [1]);
    }

    #[test]
    fn top_k_finds_what_a_sort_finds() {
        let mut rng = Seed::new(0).rng();
        let logits: Vec<f32> = (0..5000).map(|_| rng.random_range(-4.0..4.0)).collect();
        let mut sorted: Vec<u32> = (0..5000).collect();
        sorted.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
        for k in [1, 20, 700, 9000] {
            assert_eq!(kept(&logits, 1.0, k, 1.0), sorted[..k.min(5000)]);
        }
    }

    #[test]
    fn draws_follow_the_tempered_distribution() {
        let mut candidates = Candidates::default();
        candidates.select(
            &[1f32.ln(), 3f32.ln()],
            SamplingParams { temperature: 0.5, top_k: 0, top_p: 1.0 },
        );
        assert_eq!(candidates.draw(0.099), Some(0));
        assert_eq!(candidates.draw(0.101), Some(1));
    }
}
