//! Runs a stage's model on prompts, whether it is local or on a server, with progress and
//! resumption.

pub mod bases;
pub mod choices;
pub mod corrections;
pub mod generation;
pub mod generation_config;
pub mod label_scoring;
pub mod language_model;
pub mod likelihood;
pub mod load;
pub mod omissions;
pub mod prompt_template;
pub mod remote;
pub mod reply_stream;
pub mod response;
pub mod tool_calls;
pub mod training_rows;
pub mod unusable;
