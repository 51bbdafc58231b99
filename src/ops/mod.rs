//! The built-in operators. Each is a struct of parameters, whose doc comments are its reference.

mod countdown {
    pub mod generate;
    pub mod traces;
}
mod data {
    pub mod exclude;
    pub mod filter;
    pub mod format;
    pub mod load;
    pub mod map;
    pub mod mix;
    pub mod pairs;
    pub mod sample;
    pub mod split;
}
mod distill {
    pub mod comments;
    pub mod examples;
}
mod eval {
    pub mod arm_groups;
    pub mod compare;
    pub mod grade;
    pub mod strategies;
    pub mod threshold_sweep;
}
mod grader_config;
mod model {
    pub mod generate;
    pub mod load;
    pub mod remote;
}
mod qa {
    pub mod confidence;
    pub mod system;
}
mod search {
    pub mod index;
    pub mod query;
    pub mod searcher;
}
mod select {
    pub mod best;
}
mod train {
    pub mod dpo;
    pub mod gate;
    pub mod grpo;
    pub mod offline_trainer;
    pub mod ppo;
    pub mod reward;
    pub mod rl_trainer;
    pub mod rloo;
    mod setup;
    pub mod sft;
    mod training_run;
}
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

pub use self::qa::system::{Answer, SYSTEM, System};
use crate::engine::Definition;
pub use crate::inference::language_model::{Speaker, Speech};
pub use crate::inference::load::{MODEL, REMOTE_MODEL};
use crate::ops::train::offline_trainer::Supervise;
use crate::ops::train::rl_trainer::Reinforce;

pub static REGISTRY: LazyLock<Vec<Definition>> = LazyLock::new(|| {
    vec![
        Definition::of::<data::load::Load>(),
        Definition::of::<data::map::Map>(),
        Definition::of::<data::filter::Filter>(),
        Definition::of::<data::sample::Sample>(),
        Definition::of::<data::split::Split>(),
        Definition::of::<data::mix::Mix>(),
        Definition::of::<data::exclude::Exclude>(),
        Definition::of::<data::format::Format>(),
        Definition::of::<data::pairs::Pairs>(),
        Definition::of::<countdown::generate::Generate>(),
        Definition::of::<countdown::traces::Traces>(),
        Definition::of::<model::load::Load>(),
        Definition::of::<model::remote::Remote>(),
        Definition::of::<model::generate::Generate>(),
        Definition::of::<Supervise<train::sft::Sft>>(),
        Definition::of::<Supervise<train::dpo::Dpo>>(),
        Definition::of::<Reinforce<train::rloo::Rloo>>(),
        Definition::of::<Reinforce<train::grpo::Grpo>>(),
        Definition::of::<Reinforce<train::ppo::Ppo>>(),
        Definition::of::<train::reward::Reward>(),
        Definition::of::<train::gate::Gate>(),
        Definition::of::<distill::comments::Comments>(),
        Definition::of::<distill::examples::Examples>(),
        Definition::of::<search::index::Index>(),
        Definition::of::<search::query::Query>(),
        Definition::of::<qa::confidence::Confidence>(),
        Definition::of::<qa::system::System>(),
        Definition::of::<eval::grade::Grade>(),
        Definition::of::<eval::strategies::Strategies>(),
        Definition::of::<eval::threshold_sweep::ThresholdSweep>(),
        Definition::of::<eval::compare::Compare>(),
        Definition::of::<select::best::Best>(),
    ]
});

/// What every operator's file uses.
mod prelude {
    pub use anyhow::{Context, Result, bail, ensure};
    pub use schemars::JsonSchema;
    pub use serde::{Deserialize, Serialize};
    pub use serde_json::{Value, json};

    pub use crate::engine::{Checker, Job, Kind, Operator, Spec};
    pub use crate::inference::load::{MODEL, REMOTE_MODEL, REWARD_MODEL};
    pub use crate::table::{Row, cell, to_row};

    pub const TABLE: Kind = Kind::TABLE;
}
