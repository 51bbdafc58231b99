//! Question answering: grades, comments on answers, and the gate that decides when to search.

pub mod answers;
pub mod comments;
pub mod gate;
pub mod prompts;
pub mod replies;
