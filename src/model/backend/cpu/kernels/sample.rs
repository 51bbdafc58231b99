//! Samples tokens from logits in main memory, a row to a thread.
//!
//! `logits` is `[rows, the model's vocab_size]`. Requests for the same row share the work on it.

use std::cell::RefCell;

use rayon::prelude::*;

use super::candidates::Candidates;
use super::rowwise::{log_sum_exp, mean_logit};
use crate::model::backend::cpu::support::matrix::Matrix;
use crate::model::backend::cpu::support::threads::ParForEach;
use crate::model::backend::sampling::{
    LogNormalizers, SampleRequest, SampleRequests, SampledToken, SoftmaxSums,
};

thread_local! {
    static CANDIDATES: RefCell<Candidates> = RefCell::default();
}

/// The requests for one row of logits, and their tokens once a thread has sampled them.
struct LogitRowTask<'a> {
    requests: &'a [SampleRequest],
    sampled: Option<Vec<SampledToken>>,
}

/// Samples one token for each request. Returns `None` if a row's logits are NaN or overflow.
pub fn sample(logits: &Matrix, step: &SampleRequests) -> Option<Vec<SampledToken>> {
    let mut tasks: Vec<LogitRowTask> = step
        .requests
        .chunk_by(|a, b| a.row == b.row)
        .map(|requests| LogitRowTask { requests, sampled: None })
        .collect();
    tasks.par_iter_mut().par_for_each(|task| {
        let row = logits.row(task.requests[0].row);
        task.sampled = CANDIDATES
            .with_borrow_mut(|candidates| sample_row(row, task.requests, step, candidates));
    });
    let by_row: Vec<_> = tasks.into_iter().map(|task| task.sampled).collect::<Option<_>>()?;
    Some(by_row.concat())
}

/// Samples a token from `logits` for each of `requests`, which are a part of `step`.
fn sample_row(
    logits: &[f32],
    requests: &[SampleRequest],
    step: &SampleRequests,
    candidates: &mut Candidates,
) -> Option<Vec<SampledToken>> {
    let log_normalizer = log_sum_exp(logits, 1.0);
    if !log_normalizer.is_finite() {
        return None;
    }
    let mut sampled = Vec::with_capacity(requests.len());
    for same_params in requests.chunk_by(|a, b| a.sampling == b.sampling) {
        let sampling = same_params[0].sampling;
        let inv_temperature = sampling.inv_temperature();
        candidates.select(&logits[..step.vocab_size], sampling);
        let tempered = step.record_stats.then(|| tempered_sums(logits, inv_temperature));
        let normalizers = LogNormalizers { log_sum_exp: log_normalizer, tempered };
        for request in same_params {
            let token = candidates.sample(request.uniform)?;
            sampled.push(normalizers.sampled_token(token, logits[token as usize], inv_temperature));
        }
    }
    Some(sampled)
}

fn tempered_sums(logits: &[f32], inv_temperature: f32) -> SoftmaxSums {
    let log_sum_exp = log_sum_exp(logits, inv_temperature);
    SoftmaxSums { log_sum_exp, mean_logit: mean_logit(logits, inv_temperature, log_sum_exp) }
}
