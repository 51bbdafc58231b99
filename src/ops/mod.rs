//! This module holds the built-in operators, and the registry that lists them.
//!
//! An operator is a struct of parameters. The doc comments on the struct and its fields become the
//! reference that `tunegraph ops` prints, so they are written for users. The list of operators shows
//! only the first sentence, which must fit on one line. The names, order and defaults of the
//! parameters are hashed into cache keys.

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
    mod adamw_params;
    pub mod dpo;
    pub mod gate;
    pub mod grpo;
    mod load_model;
    mod lora_params;
    pub mod offline_trainer;
    pub mod ppo;
    pub mod reward;
    pub mod rl_trainer;
    pub mod rloo;
    mod save_model;
    pub mod sft;
    mod training_run;
}
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

pub use self::qa::system::{QA_SYSTEM, QaAnswer, QaSystem};
use crate::engine::OperatorDefinition;
use crate::ops::train::offline_trainer::OfflineTraining;
use crate::ops::train::rl_trainer::RlTraining;

/// The registry holds every operator, in the order in which the reference lists them.
pub static REGISTRY: LazyLock<Vec<OperatorDefinition>> = LazyLock::new(|| {
    vec![
        OperatorDefinition::of::<data::load::DataLoad>(),
        OperatorDefinition::of::<data::map::DataMap>(),
        OperatorDefinition::of::<data::filter::DataFilter>(),
        OperatorDefinition::of::<data::sample::DataSample>(),
        OperatorDefinition::of::<data::split::DataSplit>(),
        OperatorDefinition::of::<data::mix::DataMix>(),
        OperatorDefinition::of::<data::exclude::DataExclude>(),
        OperatorDefinition::of::<data::format::DataFormat>(),
        OperatorDefinition::of::<data::pairs::DataPairs>(),
        OperatorDefinition::of::<countdown::generate::CountdownGenerate>(),
        OperatorDefinition::of::<countdown::traces::CountdownTraces>(),
        OperatorDefinition::of::<model::load::ModelLoad>(),
        OperatorDefinition::of::<model::remote::ModelRemote>(),
        OperatorDefinition::of::<model::generate::ModelGenerate>(),
        OperatorDefinition::of::<OfflineTraining<train::sft::TrainSft>>(),
        OperatorDefinition::of::<OfflineTraining<train::dpo::TrainDpo>>(),
        OperatorDefinition::of::<RlTraining<train::rloo::TrainRloo>>(),
        OperatorDefinition::of::<RlTraining<train::grpo::TrainGrpo>>(),
        OperatorDefinition::of::<RlTraining<train::ppo::TrainPpo>>(),
        OperatorDefinition::of::<train::reward::TrainReward>(),
        OperatorDefinition::of::<train::gate::TrainGate>(),
        OperatorDefinition::of::<distill::comments::DistillComments>(),
        OperatorDefinition::of::<distill::examples::DistillExamples>(),
        OperatorDefinition::of::<search::index::SearchIndex>(),
        OperatorDefinition::of::<search::query::SearchQuery>(),
        OperatorDefinition::of::<qa::confidence::QaConfidence>(),
        OperatorDefinition::of::<qa::system::QaSystem>(),
        OperatorDefinition::of::<eval::grade::EvalGrade>(),
        OperatorDefinition::of::<eval::strategies::EvalStrategies>(),
        OperatorDefinition::of::<eval::threshold_sweep::EvalThresholdSweep>(),
        OperatorDefinition::of::<eval::compare::EvalCompare>(),
        OperatorDefinition::of::<select::best::SelectBest>(),
    ]
});

/// The prelude re-exports the names that nearly every operator needs.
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
