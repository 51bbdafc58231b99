//! Drawing tokens from logits that stay on their device.
//!
//! candle cannot sort or accumulate a row as long as a vocabulary. So a row is cut into blocks: the
//! host is sent one number for each block, chooses among them, and is sent only the chosen ones.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rand::Rng;

use super::indices;
use crate::model::generate::{
    Candidates, LogNormalizers, SampleRequest, SampleRequests, SampledToken, SamplingParams,
};
use crate::random::Seed;

const BLOCK: usize = 128;
/// Each draw has its own copy of its row, so this many are made at once.
const MOST_DRAWS: usize = 256;

/// A token and its logit.
type Choice = (u32, f32);

pub fn sample(logits: &Tensor, asks: &SampleRequests) -> Result<Option<Vec<SampledToken>>> {
    let plain: Vec<f32> = logits.log_sum_exp(1)?.to_vec1()?;
    if !plain.iter().all(|normaliser| normaliser.is_finite()) {
        return Ok(None);
    }
    let (mut drawn, mut left) = (
        vec![SampledToken::default(); asks.requests.len()],
        Vec::from_iter(0..asks.requests.len()),
    );
    while let Some(sampling) = left.first().map(|&first| asks.requests[first].sampling) {
        let places = Vec::from_iter(
            left.extract_if(.., |&mut place| asks.requests[place].sampling == sampling)
                .take(MOST_DRAWS),
        );
        let alike = Vec::from_iter(places.iter().map(|&place| asks.requests[place]));
        let rows =
            logits.index_select(&indices(alike.iter().map(|ask| ask.row), logits.device())?, 0)?;
        let (blocks, sharpness) = (in_blocks(&rows, asks.vocab_size)?, sampling.inv_temperature());
        let choices = match sampling.top_k {
            _ if !sharpness.is_finite() => among_the_largest(&blocks, &alike, 1)?,
            0 => among_all(&blocks, &alike, sampling)?,
            top_k => among_the_largest(&blocks, &alike, top_k)?,
        };
        let tempered = asks.record_stats.then(|| tempered(&rows, sharpness)).transpose()?;
        for (turn, (&place, (token, logit))) in places.iter().zip(choices).enumerate() {
            let tempered = tempered.as_ref().map(|all| [all[0][turn], all[1][turn]]);
            drawn[place] = LogNormalizers { plain: plain[asks.requests[place].row], tempered }
                .sampled_token(token, logit, sharpness);
        }
    }
    Ok(Some(drawn))
}

/// `[rows, blocks, BLOCK]`, with minus infinity where there is no token.
fn in_blocks(rows: &Tensor, spoken: usize) -> Result<Tensor> {
    let (count, blocks) = (rows.dim(0)?, spoken / BLOCK + 1);
    let padding = Tensor::full(f32::NEG_INFINITY, (count, blocks * BLOCK - spoken), rows.device())?;
    Ok(Tensor::cat(&[rows.narrow(1, 0, spoken)?.contiguous()?, padding.contiguous()?], 1)?
        .reshape((count, blocks, BLOCK))?)
}

/// For each row, the logits of its `chosen` blocks end to end. All rows have as many.
fn fetch(blocks: &Tensor, chosen: &[Vec<usize>]) -> Result<Vec<Vec<f32>>> {
    let width = blocks.dim(1)?;
    let places = chosen
        .iter()
        .enumerate()
        .flat_map(|(row, own)| own.iter().map(move |block| row * width + block));
    let fetched =
        blocks.reshape(((), BLOCK))?.index_select(&indices(places, blocks.device())?, 0)?;
    Ok(fetched.reshape((chosen.len(), ()))?.to_vec2()?)
}

/// The `count` largest logits lie in the `count` blocks with the largest maxima.
fn among_the_largest(blocks: &Tensor, asks: &[SampleRequest], count: usize) -> Result<Vec<Choice>> {
    let chosen = Vec::from_iter(blocks.max(2)?.to_vec2::<f32>()?.into_iter().map(|maxima| {
        let mut order = Vec::from_iter(0..maxima.len());
        if count < order.len() {
            order.select_nth_unstable_by(count, |&a, &b| {
                maxima[b].total_cmp(&maxima[a]).then(a.cmp(&b))
            });
            order.truncate(count);
            order.sort_unstable();
        }
        order
    }));
    let mut candidates = Candidates::default();
    let each = fetch(blocks, &chosen)?.into_iter().zip(&chosen).zip(asks);
    Ok(Vec::from_iter(each.map(|((logits, own), ask)| {
        candidates.select(&logits, ask.sampling);
        let place = candidates.draw(ask.uniform).unwrap_or(0) as usize;
        ((own[place / BLOCK] * BLOCK + place % BLOCK) as u32, logits[place])
    })))
}

/// Top-p is by rejection: a token stands if those likelier than it have less than p between them, and
/// otherwise another is drawn from those.
fn among_all(
    blocks: &Tensor,
    asks: &[SampleRequest],
    sampling: SamplingParams,
) -> Result<Vec<Choice>> {
    let (device, sharpness) = (blocks.device(), sampling.inv_temperature());
    let tops = blocks.max_keepdim(2)?.max_keepdim(1)?;
    let weights = (blocks.broadcast_sub(&tops)? * f64::from(sharpness))?.exp()?;
    let mut masses: Vec<Vec<f32>> = weights.sum(2)?.to_vec2()?;
    let (tops, totals): (Vec<f32>, _) =
        (tops.flatten_all()?.to_vec1()?, Vec::from_iter(masses.iter().map(|own| sum(own))));
    let mut choices = vec![(0, f32::NEG_INFINITY); asks.len()];
    let mut open = Vec::from_iter(0..asks.len());
    for round in 0.. {
        let uniform = |ask: &SampleRequest| {
            if round == 0 {
                ask.uniform
            } else {
                Seed::new(ask.uniform.to_bits()).at(round).rng().random()
            }
        };
        let picks =
            Vec::from_iter(asks.iter().zip(&masses).map(|(ask, own)| pick(own, uniform(ask))));
        let fetched = fetch(blocks, &Vec::from_iter(picks.iter().map(|&(block, _)| vec![block])))?;
        for &row in &open {
            let ((block, rest), (_, floor)) = (picks[row], choices[row]);
            let weight = |&logit: &f32| {
                if logit > floor { ((logit - tops[row]) * sharpness).exp() } else { 0.0 }
            };
            let (place, _) = pick(&Vec::from_iter(fetched[row].iter().map(weight)), rest);
            choices[row] = ((block * BLOCK + place) as u32, fetched[row][place]);
        }
        if sampling.top_p >= 1.0 {
            break;
        }
        let floors = Tensor::from_iter(choices.iter().map(|&(_, logit)| logit), device)?
            .reshape(((), 1, 1))?;
        masses =
            (blocks.broadcast_gt(&floors)?.to_dtype(DType::F32)? * &weights)?.sum(2)?.to_vec2()?;
        open.retain(|&row| sum(&masses[row]) >= sampling.top_p * totals[row]);
        if open.is_empty() {
            break;
        }
    }
    Ok(choices)
}

fn sum(weights: &[f32]) -> f64 {
    weights.iter().copied().map(f64::from).sum()
}

/// The weight that lies at `uniform` along all of them, and how far into it that is.
fn pick(weights: &[f32], uniform: f64) -> (usize, f64) {
    let (mut left, mut found) = (uniform * sum(weights), (0, 0.0));
    for (index, &weight) in weights.iter().enumerate().filter(|(_, weight)| **weight > 0.0) {
        found = (index, (left / f64::from(weight)).min(1.0));
        left -= f64::from(weight);
        if left <= 0.0 {
            break;
        }
    }
    found
}

/// Each row's normaliser, and then each row's mean logit.
fn tempered(rows: &Tensor, sharpness: f32) -> Result<Vec<Vec<f32>>> {
    let scaled = (rows * f64::from(sharpness))?;
    let mean = (candle_nn::ops::softmax_last_dim(&scaled)? * rows)?.sum(1)?;
    Ok(Tensor::stack(&[scaled.log_sum_exp(1)?, mean], 0)?.to_vec2()?)
}
