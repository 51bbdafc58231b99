//! The built-in graders, one in each file.

pub mod chrf;
pub mod command;
pub mod contains;
pub mod exact;
pub mod expression;
pub mod f1;
pub mod json;
pub mod judge;
pub mod number;
pub mod regex;
pub mod reward_model;
pub mod rouge_l;
pub mod text_match;
pub mod tool_call;
