//! Test-time strategies, which spend more samples on a problem to get a better answer.
//!
//! Nothing here knows a particular task. A task reads each completion into a `Sample`, with its answer and
//! what the verifier makes of it, and a strategy chooses among those. To add a strategy, write a function
//! of a `Trial` in a new file, and list it in `ops/eval/strategies/config.rs`.

pub mod best_of_n;
pub mod confidence;
pub mod revise;
mod sample;
mod trial;
pub mod vote;

pub use self::sample::{Sample, SampleCache, SampleSpec, Verification};
#[cfg(test)]
pub use self::trial::MissingSamples;
pub use self::trial::{StrategyOutput, StrategyResult, Trial};

/// Returns the candidate with the highest score. A tie goes to the earliest.
pub fn first_best<T>(candidates: impl IntoIterator<Item = (T, f64)>) -> Option<T> {
    let best =
        candidates.into_iter().reduce(|best, next| if next.1 > best.1 { next } else { best });
    best.map(|(candidate, _)| candidate)
}
