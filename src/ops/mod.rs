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
use crate::engine::OperatorDefinition;
pub use crate::inference::language_model::{GenerationConfig, LanguageModel};
pub use crate::inference::load::{MODEL, REMOTE_MODEL};
use crate::ops::train::offline_trainer::OfflineTraining;
use crate::ops::train::rl_trainer::RlTraining;

pub static REGISTRY: LazyLock<Vec<OperatorDefinition>> = LazyLock::new(|| {
    vec![
        OperatorDefinition::of::<data::load::Load>(),
        OperatorDefinition::of::<data::map::Map>(),
        OperatorDefinition::of::<data::filter::Filter>(),
        OperatorDefinition::of::<data::sample::Sample>(),
        OperatorDefinition::of::<data::split::Split>(),
        OperatorDefinition::of::<data::mix::Mix>(),
        OperatorDefinition::of::<data::exclude::Exclude>(),
        OperatorDefinition::of::<data::format::Format>(),
        OperatorDefinition::of::<data::pairs::Pairs>(),
        OperatorDefinition::of::<countdown::generate::Generate>(),
        OperatorDefinition::of::<countdown::traces::Traces>(),
        OperatorDefinition::of::<model::load::Load>(),
        OperatorDefinition::of::<model::remote::Remote>(),
        OperatorDefinition::of::<model::generate::Generate>(),
        OperatorDefinition::of::<OfflineTraining<train::sft::Sft>>(),
        OperatorDefinition::of::<OfflineTraining<train::dpo::Dpo>>(),
        OperatorDefinition::of::<RlTraining<train::rloo::Rloo>>(),
        OperatorDefinition::of::<RlTraining<train::grpo::Grpo>>(),
        OperatorDefinition::of::<RlTraining<train::ppo::Ppo>>(),
        OperatorDefinition::of::<train::reward::Reward>(),
        OperatorDefinition::of::<train::gate::Gate>(),
        OperatorDefinition::of::<distill::comments::Comments>(),
        OperatorDefinition::of::<distill::examples::Examples>(),
        OperatorDefinition::of::<search::index::Index>(),
        OperatorDefinition::of::<search::query::Query>(),
        OperatorDefinition::of::<qa::confidence::Confidence>(),
        OperatorDefinition::of::<qa::system::System>(),
        OperatorDefinition::of::<eval::grade::Grade>(),
        OperatorDefinition::of::<eval::strategies::Strategies>(),
        OperatorDefinition::of::<eval::threshold_sweep::ThresholdSweep>(),
        OperatorDefinition::of::<eval::compare::Compare>(),
        OperatorDefinition::of::<select::best::Best>(),
    ]
});

/// What every operator's file uses.
mod prelude {
    pub use anyhow::{Context, Result, bail, ensure};
    pub use schemars::JsonSchema;
    pub use serde::{Deserialize, Serialize};
    pub use serde_json::{Value, json};

    pub use crate::engine::{ArtifactKind, Job, Operator, OperatorSpec, ParamChecker};
    pub use crate::inference::load::{MODEL, REMOTE_MODEL, REWARD_MODEL};
    pub use crate::table::{Row, cell, to_row};

    pub const TABLE: ArtifactKind = ArtifactKind::TABLE;
}
