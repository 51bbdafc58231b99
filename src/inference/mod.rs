//! Runs a stage's model on prompts, whether it is local or on a server, with progress and
//! resumption.

pub mod choices;
pub mod generation;
pub mod generation_config;
pub mod label_scoring;
pub mod language_model;
pub mod likelihood;
pub mod load;
pub mod prompt_template;
pub mod remote;
pub mod response;
pub mod unusable;
