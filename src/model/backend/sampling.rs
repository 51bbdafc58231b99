//! What a back end is asked to sample from a step's logits, and what it gives back.

/// How a token is chosen from a row of logits: temperature, then top-k, then top-p on what is left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingParams {
    /// A temperature of 0 is greedy decoding.
    pub temperature: f64,
    /// A `top_k` of 0 keeps every token.
    pub top_k: usize,
    /// A `top_p` of 1 keeps every token.
    pub top_p: f64,
}

impl SamplingParams {
    /// Returns the factor that the logits are multiplied by. It is infinite for greedy decoding.
    pub fn inv_temperature(self) -> f32 {
        (self.temperature as f32).recip()
    }
}

/// All the tokens to sample in one step of generation.
pub struct SampleRequests<'a> {
    /// The requests must be sorted by row.
    pub requests: &'a [SampleRequest],
    /// The tokenizer's size. Higher ids only pad the embedding table, and are never sampled.
    pub vocab_size: usize,
    /// Whether to fill in [`SampledToken::stats`].
    pub record_stats: bool,
}

/// One token to sample. Several requests may share a row of logits.
#[derive(Clone, Copy)]
pub struct SampleRequest {
    pub row: usize,
    pub sampling: SamplingParams,
    /// A random number from 0 to 1, which is the sample's only source of randomness.
    pub uniform: f64,
}

/// The answer to a [`SampleRequest`].
#[derive(Clone, Copy, Debug, Default)]
pub struct SampledToken {
    pub token: u32,
    /// The token's log-probability at temperature 1.
    pub log_prob: f32,
    pub stats: Option<LogProbAndEntropy>,
}

/// What RL records of a sampled token, at the sampling temperature and before top-k and top-p.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogProbAndEntropy {
    pub log_prob: f32,
    /// The entropy of the distribution that the token was sampled from.
    pub entropy: f32,
}

/// The sums over one row of logits that turn any of its logits into a log-probability.
#[derive(Clone, Copy)]
pub struct LogNormalizers {
    /// `log_sum_exp(logits)`, the normalizer at temperature 1.
    pub log_sum_exp: f32,
    /// This is present if [`LogProbAndEntropy`] were asked for.
    pub tempered: Option<SoftmaxSums>,
}

/// The sums over one row of logits at the sampling temperature.
#[derive(Clone, Copy)]
pub struct SoftmaxSums {
    /// `log_sum_exp(inv_temperature * logits)`
    pub log_sum_exp: f32,
    /// The mean of the logits, weighted by `softmax(inv_temperature * logits)`.
    pub mean_logit: f32,
}

impl LogNormalizers {
    /// Returns `token` with its log-probabilities, given its logit.
    pub fn sampled_token(self, token: u32, logit: f32, inv_temperature: f32) -> SampledToken {
        let stats = self.tempered.map(|tempered| LogProbAndEntropy {
            log_prob: logit * inv_temperature - tempered.log_sum_exp,
            entropy: (tempered.log_sum_exp - inv_temperature * tempered.mean_logit).max(0.0),
        });
        SampledToken { token, log_prob: logit - self.log_sum_exp, stats }
    }
}
