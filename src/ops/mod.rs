//! The built-in operators, and the registry that lists them.
//!
//! An operator is a struct of parameters. The doc comments on the struct and its fields become the
//! reference that `tunegraph ops` prints, so they are written for users. The list of operators shows
//! only the first sentence, which must fit on one line. A cache key holds the name and the value of
//! each parameter that differs from its default, so changing a default needs a new `version`.

mod countdown {
    pub mod generate;
    pub mod traces;
}
mod data {
    pub mod command;
    pub mod dedup;
    pub mod exclude;
    pub mod few_shot;
    pub mod filter;
    pub mod format;
    pub mod join;
    pub mod load;
    pub mod map;
    pub mod mix;
    pub mod pairs;
    pub mod sample;
    pub mod split;
    pub mod tokenize;
    pub mod top;
}
mod distill {
    pub mod comments;
    pub mod examples;
}
mod eval {
    pub mod arm_groups;
    pub mod choices;
    pub mod classification;
    pub mod compare;
    pub mod grade;
    mod score_group;
    pub mod strategies;
    pub mod threshold_sweep;
}
mod grader_config;
mod model {
    pub mod generate;
    pub mod load;
    pub mod remote;
    pub mod score;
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
    pub mod distill;
    pub mod dpo;
    pub mod gate;
    pub mod grpo;
    mod load_model;
    mod lora_params;
    pub mod offline_trainer;
    pub mod ppo;
    pub mod reward;
    mod rl_log;
    mod rl_reward;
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
use crate::engine::RegisteredOperator;
use crate::ops::train::offline_trainer::OfflineTraining;
use crate::ops::train::rl_trainer::RlTraining;

/// Every operator, in the order in which the reference lists them.
pub static REGISTRY: LazyLock<Vec<RegisteredOperator>> = LazyLock::new(|| {
    vec![
        RegisteredOperator::of::<data::load::DataLoad>(),
        RegisteredOperator::of::<data::map::DataMap>(),
        RegisteredOperator::of::<data::filter::DataFilter>(),
        RegisteredOperator::of::<data::sample::DataSample>(),
        RegisteredOperator::of::<data::split::DataSplit>(),
        RegisteredOperator::of::<data::mix::DataMix>(),
        RegisteredOperator::of::<data::exclude::DataExclude>(),
        RegisteredOperator::of::<data::dedup::DataDedup>(),
        RegisteredOperator::of::<data::top::DataTop>(),
        RegisteredOperator::of::<data::join::DataJoin>(),
        RegisteredOperator::of::<data::few_shot::DataFewShot>(),
        RegisteredOperator::of::<data::format::DataFormat>(),
        RegisteredOperator::of::<data::pairs::DataPairs>(),
        RegisteredOperator::of::<data::tokenize::DataTokenize>(),
        RegisteredOperator::of::<data::command::DataCommand>(),
        RegisteredOperator::of::<countdown::generate::CountdownGenerate>(),
        RegisteredOperator::of::<countdown::traces::CountdownTraces>(),
        RegisteredOperator::of::<model::load::ModelLoad>(),
        RegisteredOperator::of::<model::remote::ModelRemote>(),
        RegisteredOperator::of::<model::generate::ModelGenerate>(),
        RegisteredOperator::of::<model::score::ModelScore>(),
        RegisteredOperator::of::<OfflineTraining<train::sft::TrainSft>>(),
        RegisteredOperator::of::<OfflineTraining<train::dpo::TrainDpo>>(),
        RegisteredOperator::of::<OfflineTraining<train::distill::TrainDistill>>(),
        RegisteredOperator::of::<RlTraining<train::rloo::TrainRloo>>(),
        RegisteredOperator::of::<RlTraining<train::grpo::TrainGrpo>>(),
        RegisteredOperator::of::<RlTraining<train::ppo::TrainPpo>>(),
        RegisteredOperator::of::<train::reward::TrainReward>(),
        RegisteredOperator::of::<train::gate::TrainGate>(),
        RegisteredOperator::of::<distill::comments::DistillComments>(),
        RegisteredOperator::of::<distill::examples::DistillExamples>(),
        RegisteredOperator::of::<search::index::SearchIndex>(),
        RegisteredOperator::of::<search::query::SearchQuery>(),
        RegisteredOperator::of::<qa::confidence::QaConfidence>(),
        RegisteredOperator::of::<qa::system::QaSystem>(),
        RegisteredOperator::of::<eval::grade::EvalGrade>(),
        RegisteredOperator::of::<eval::choices::EvalChoices>(),
        RegisteredOperator::of::<eval::strategies::EvalStrategies>(),
        RegisteredOperator::of::<eval::classification::EvalClassification>(),
        RegisteredOperator::of::<eval::threshold_sweep::EvalThresholdSweep>(),
        RegisteredOperator::of::<eval::compare::EvalCompare>(),
        RegisteredOperator::of::<select::best::SelectBest>(),
    ]
});

/// The names that nearly every operator needs.
mod prelude {
    pub use anyhow::{Context, Result, bail, ensure};
    pub use schemars::JsonSchema;
    pub use serde::{Deserialize, Serialize};
    pub use serde_json::{Value, json};

    pub use crate::engine::{ArtifactKind, Correction, Job, Operator, OperatorSpec, ParamChecker};
    pub use crate::inference::corrections;
    pub use crate::inference::load::{MODEL, REMOTE_MODEL, REWARD_MODEL};
    pub use crate::table::{Row, RowNotes, cell, to_row};

    pub const TABLE: ArtifactKind = ArtifactKind::TABLE;
}
