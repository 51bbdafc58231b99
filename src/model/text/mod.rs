//! Turns rows, prompts and conversations into tokens, and tokens back into text.
//!
//! Training, scoring and generation all go through here, and keep one rule: a reply is trained
//! after exactly the tokens that generation would give the model at that point.

pub mod chat_settings;
pub(super) mod chat_template;
pub mod continuation;
pub mod corrected;
mod loss_mask;
pub mod messages;
pub mod omissions;
pub mod prompt;
mod replies;
pub mod rows;
mod sentence_piece;
pub mod thinking;
pub mod tokenizer;
mod tool_call_syntax;
pub mod tool_calls;
