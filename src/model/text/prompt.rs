//! Defines prompts and training examples as text, before they are tokenized.

use serde::Serialize;
use serde_json::{Value, json};

/// The input from which a model generates.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Prompt {
    /// The text reaches the model as it is.
    Plain(String),
    /// The messages, each with a `role` and `content`, go through the chat template.
    Chat(Vec<Value>),
}

impl Prompt {
    /// Returns the prompt as messages, which are all that a server takes. Plain text becomes a
    /// user's message.
    pub fn to_messages(&self) -> Vec<Value> {
        match self {
            Self::Plain(text) => vec![json!({"role": "user", "content": text})],
            Self::Chat(messages) => messages.clone(),
        }
    }
}

/// Text to train on, together with which part of it the loss covers.
#[derive(Clone, Debug, PartialEq)]
pub enum TrainingExample {
    /// The loss covers the completion and an EOS token after it.
    Plain { prompt: String, completion: String },
    /// The loss covers the assistant's turns, except those among the first `num_prompt_messages`
    /// messages.
    Chat { messages: Vec<Value>, num_prompt_messages: usize },
}
