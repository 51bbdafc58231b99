//! Turns rows, prompts and conversations into tokens, and tokens back into text.

mod chat_template;
pub mod continuation;
mod loss_mask;
pub mod prompt;
pub mod rows;
pub mod thinking;
pub mod tokenizer;
