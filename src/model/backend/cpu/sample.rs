//! Drawing tokens from logits in main memory. The samples of one row share the work on it.

use std::cell::RefCell;

use rayon::prelude::*;

use super::matrix::Matrix;
use super::rows::{log_sum_exp, mean_logit};
use super::spread::Spread;
use crate::model::generate::{
    Candidates, LogNormalizers, SampleRequest, SampleRequests, SampledToken,
};

thread_local! {
    static CANDIDATES: RefCell<Candidates> = RefCell::default();
}

pub fn sample(logits: &Matrix, asks: &SampleRequests) -> Option<Vec<SampledToken>> {
    let mut rows = Vec::from_iter(
        asks.requests.chunk_by(|one, next| one.row == next.row).map(|own| (own, None)),
    );
    rows.par_iter_mut().spread(|(own, drawn)| {
        *drawn = CANDIDATES
            .with_borrow_mut(|candidates| from_row(logits.row(own[0].row), own, asks, candidates));
    });
    Some(rows.into_iter().map(|(_, drawn)| drawn).collect::<Option<Vec<_>>>()?.concat())
}

fn from_row(
    logits: &[f32],
    own: &[SampleRequest],
    asks: &SampleRequests,
    candidates: &mut Candidates,
) -> Option<Vec<SampledToken>> {
    let plain = Some(log_sum_exp(logits, 1.0)).filter(|normaliser| normaliser.is_finite())?;
    let mut drawn = Vec::with_capacity(own.len());
    for alike in own.chunk_by(|one, next| one.sampling == next.sampling) {
        let (sampling, sharpness) = (alike[0].sampling, alike[0].sampling.inv_temperature());
        candidates.select(&logits[..asks.vocab_size], sampling);
        let tempered = asks.record_stats.then(|| log_sum_exp(logits, sharpness));
        let tempered = tempered.map(|tempered| [tempered, mean_logit(logits, sharpness, tempered)]);
        for ask in alike {
            let token = candidates.draw(ask.uniform)?;
            drawn.push(LogNormalizers { plain, tempered }.sampled_token(
                token,
                logits[token as usize],
                sharpness,
            ));
        }
    }
    Some(drawn)
}
