//! Groups of arguments that several commands take.
//!
//! clap prints the doc comment of each field in `--help`, so those are written for users.

mod cache;
mod pipeline;
mod runtime;
mod stages;

pub use self::cache::CacheArgs;
pub use self::pipeline::PipelineArgs;
pub use self::runtime::RuntimeArgs;
pub use self::stages::{StageSelectionArgs, all_stages, resolve_targets};
