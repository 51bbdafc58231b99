//! Samples tokens from logits that stay on their device.
//!
//! candle cannot sort or accumulate a row as long as a vocabulary. So a row is cut into blocks: the
//! host is sent one number for each block, chooses among them, and is sent only the chosen blocks.
//!
//! ```text
//! logits   [rows, the model's vocab_size]
//! blocks   [requests, num_blocks, BLOCK_LEN]   each request's own copy of its row
//! weight   exp((logit - max_logit) * inv_temperature), a probability up to a common factor
//! mass     a sum of weights
//! ```

use anyhow::Result;
use candle_core::{DType, Tensor};
use rand::Rng;

use crate::model::backend::candle::row_map::index_tensor;
use crate::model::backend::cpu::Candidates;
use crate::model::backend::sampling::{
    LogNormalizers, SampleRequest, SampleRequests, SampledToken, SamplingParams, SoftmaxSums,
};
use crate::random::Seed;

const BLOCK_LEN: usize = 128;
/// Each request needs its own copy of its row, so at most this many are sampled at once.
const MAX_REQUESTS_AT_ONCE: usize = 256;

/// A sampled token and its logit.
#[derive(Clone, Copy)]
struct TokenLogit {
    token: u32,
    logit: f32,
}

/// Where a uniform number falls among weights that are laid end to end.
#[derive(Clone, Copy, Default)]
struct InverseCdfPick {
    index: usize,
    /// How far into that weight the number falls, from 0 to 1. This is itself uniform.
    fraction: f64,
}

/// Samples one token for each request. Returns `None` if a row's logits are NaN or overflow.
pub fn sample(logits: &Tensor, step: &SampleRequests) -> Result<Option<Vec<SampledToken>>> {
    let log_sum_exps: Vec<f32> = logits.log_sum_exp(1)?.to_vec1()?;
    if !log_sum_exps.iter().all(|value| value.is_finite()) {
        return Ok(None);
    }
    let mut sampled = vec![SampledToken::default(); step.requests.len()];
    let mut pending: Vec<usize> = (0..step.requests.len()).collect();
    // Each round takes a group of requests that have the same parameters.
    while let Some(&first) = pending.first() {
        let sampling = step.requests[first].sampling;
        let inv_temperature = sampling.inv_temperature();
        let group: Vec<usize> = pending
            .extract_if(.., |&mut index| step.requests[index].sampling == sampling)
            .take(MAX_REQUESTS_AT_ONCE)
            .collect();
        let requests: Vec<SampleRequest> =
            group.iter().map(|&index| step.requests[index]).collect();
        let row_indices =
            index_tensor(requests.iter().map(|request| request.row), logits.device())?;
        let rows = logits.index_select(&row_indices, 0)?;
        let blocks = split_into_blocks(&rows, step.vocab_size)?;
        let is_greedy = !inv_temperature.is_finite();
        let choices = match sampling.top_k {
            _ if is_greedy => sample_top_k(&blocks, &requests, 1)?,
            0 => sample_without_top_k(&blocks, &requests, sampling)?,
            top_k => sample_top_k(&blocks, &requests, top_k)?,
        };
        let tempered =
            step.record_stats.then(|| tempered_sums(&rows, inv_temperature)).transpose()?;
        for (member, TokenLogit { token, logit }) in choices.into_iter().enumerate() {
            let normalizers = LogNormalizers {
                log_sum_exp: log_sum_exps[requests[member].row],
                tempered: tempered.as_ref().map(|sums| sums[member]),
            };
            sampled[group[member]] = normalizers.sampled_token(token, logit, inv_temperature);
        }
    }
    Ok(Some(sampled))
}

/// Reshapes the first `vocab_size` logits of each row to blocks, padded with minus infinity.
fn split_into_blocks(rows: &Tensor, vocab_size: usize) -> Result<Tensor> {
    let num_rows = rows.dim(0)?;
    let num_blocks = vocab_size / BLOCK_LEN + 1;
    let padding_len = num_blocks * BLOCK_LEN - vocab_size;
    let padding = Tensor::full(f32::NEG_INFINITY, (num_rows, padding_len), rows.device())?;
    let parts = [rows.narrow(1, 0, vocab_size)?.contiguous()?, padding.contiguous()?];
    Ok(Tensor::cat(&parts, 1)?.reshape((num_rows, num_blocks, BLOCK_LEN))?)
}

/// Copies each row's `chosen` blocks to the host, end to end. Every row must choose equally many.
fn fetch_blocks(blocks: &Tensor, chosen: &[Vec<usize>]) -> Result<Vec<Vec<f32>>> {
    let num_blocks = blocks.dim(1)?;
    let flat_indices = chosen
        .iter()
        .enumerate()
        .flat_map(|(row, row_blocks)| row_blocks.iter().map(move |block| row * num_blocks + block));
    let flat_indices = index_tensor(flat_indices, blocks.device())?;
    let fetched = blocks.reshape(((), BLOCK_LEN))?.index_select(&flat_indices, 0)?;
    Ok(fetched.reshape((chosen.len(), ()))?.to_vec2()?)
}

/// Samples among each row's `k` largest logits, which lie in the `k` blocks with the largest maxima.
fn sample_top_k(blocks: &Tensor, requests: &[SampleRequest], k: usize) -> Result<Vec<TokenLogit>> {
    let block_maxima: Vec<Vec<f32>> = blocks.max(2)?.to_vec2()?;
    let chosen: Vec<Vec<usize>> =
        block_maxima.iter().map(|maxima| indices_of_largest(maxima, k)).collect();
    let fetched = fetch_blocks(blocks, &chosen)?;
    let mut candidates = Candidates::default();
    let mut choices = Vec::with_capacity(requests.len());
    for ((request, logits), row_blocks) in requests.iter().zip(&fetched).zip(&chosen) {
        candidates.select(logits, request.sampling);
        let index = candidates.sample(request.uniform).unwrap_or(0) as usize;
        let token = row_blocks[index / BLOCK_LEN] * BLOCK_LEN + index % BLOCK_LEN;
        choices.push(TokenLogit { token: token as u32, logit: logits[index] });
    }
    Ok(choices)
}

/// Returns the indices of the `count` largest values, in ascending order. The first wins a tie.
fn indices_of_largest(values: &[f32], count: usize) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..values.len()).collect();
    if count < indices.len() {
        indices.select_nth_unstable_by(count, |&a, &b| {
            values[b].total_cmp(&values[a]).then(a.cmp(&b))
        });
        indices.truncate(count);
        indices.sort_unstable();
    }
    indices
}

/// Samples from each whole row: first a block by its mass, and then a token within that block.
///
/// Top-p is by rejection. A token is accepted if the tokens likelier than it have a probability of
/// less than `top_p` between them. Otherwise the next round samples among those likelier tokens.
fn sample_without_top_k(
    blocks: &Tensor,
    requests: &[SampleRequest],
    sampling: SamplingParams,
) -> Result<Vec<TokenLogit>> {
    let inv_temperature = sampling.inv_temperature();
    let max_logits = blocks.max_keepdim(2)?.max_keepdim(1)?;
    let weights = (blocks.broadcast_sub(&max_logits)? * f64::from(inv_temperature))?.exp()?;
    // Each block's mass counts only the tokens that are likelier than the row's present choice.
    let mut block_masses: Vec<Vec<f32>> = weights.sum(2)?.to_vec2()?;
    let max_logits: Vec<f32> = max_logits.flatten_all()?.to_vec1()?;
    let row_masses: Vec<f64> = block_masses.iter().map(|masses| total(masses)).collect();
    let mut choices = vec![TokenLogit { token: 0, logit: f32::NEG_INFINITY }; requests.len()];
    let mut undecided: Vec<usize> = (0..requests.len()).collect();
    for round in 0.. {
        let block_picks: Vec<InverseCdfPick> = requests
            .iter()
            .zip(&block_masses)
            .map(|(request, masses)| pick_weighted(masses, uniform_for_round(request, round)))
            .collect();
        let chosen: Vec<Vec<usize>> = block_picks.iter().map(|pick| vec![pick.index]).collect();
        let fetched = fetch_blocks(blocks, &chosen)?;
        for &row in &undecided {
            let rejected_logit = choices[row].logit;
            let weight = |&logit: &f32| {
                if logit > rejected_logit {
                    ((logit - max_logits[row]) * inv_temperature).exp()
                } else {
                    0.0
                }
            };
            let token_weights: Vec<f32> = fetched[row].iter().map(weight).collect();
            let block = block_picks[row];
            let index = pick_weighted(&token_weights, block.fraction).index;
            let token = (block.index * BLOCK_LEN + index) as u32;
            choices[row] = TokenLogit { token, logit: fetched[row][index] };
        }
        if sampling.top_p >= 1.0 {
            break;
        }
        let chosen_logits = choices.iter().map(|choice| choice.logit);
        let chosen_logits =
            Tensor::from_iter(chosen_logits, blocks.device())?.reshape(((), 1, 1))?;
        let is_likelier = blocks.broadcast_gt(&chosen_logits)?.to_dtype(DType::F32)?;
        block_masses = (is_likelier * &weights)?.sum(2)?.to_vec2()?;
        undecided.retain(|&row| total(&block_masses[row]) >= sampling.top_p * row_masses[row]);
        if undecided.is_empty() {
            break;
        }
    }
    Ok(choices)
}

/// Returns the request's random number for a round of rejection sampling.
fn uniform_for_round(request: &SampleRequest, round: usize) -> f64 {
    if round == 0 {
        request.uniform
    } else {
        Seed::new(request.uniform.to_bits()).at(round).rng().random()
    }
}

fn total(weights: &[f32]) -> f64 {
    weights.iter().copied().map(f64::from).sum()
}

/// Finds the positive weight at `uniform`, from 0 to 1, along the cumulative distribution.
fn pick_weighted(weights: &[f32], uniform: f64) -> InverseCdfPick {
    let mut mass_left = uniform * total(weights);
    let mut pick = InverseCdfPick::default();
    for (index, &weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
        pick = InverseCdfPick { index, fraction: (mass_left / f64::from(weight)).min(1.0) };
        mass_left -= f64::from(weight);
        if mass_left <= 0.0 {
            break;
        }
    }
    pick
}

/// Returns each row's sums at the sampling temperature, in one copy from the device.
fn tempered_sums(rows: &Tensor, inv_temperature: f32) -> Result<Vec<SoftmaxSums>> {
    let scaled = (rows * f64::from(inv_temperature))?;
    let mean_logits = (candle_nn::ops::softmax_last_dim(&scaled)? * rows)?.sum(1)?;
    let both: Vec<Vec<f32>> =
        Tensor::stack(&[scaled.log_sum_exp(1)?, mean_logits], 0)?.to_vec2()?;
    let by_row = both[0].iter().zip(&both[1]);
    Ok(by_row.map(|(&log_sum_exp, &mean_logit)| SoftmaxSums { log_sum_exp, mean_logit }).collect())
}
