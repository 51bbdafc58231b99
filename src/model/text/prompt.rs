//! Defines prompts and training examples as text, before they are tokenized.

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

/// The input from which a model generates.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Prompt {
    /// The text reaches the model as it is.
    Plain(String),
    /// The conversation goes through the chat template.
    Chat(Chat),
}

/// A conversation, with everything else that a row gives to the chat template.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    /// Each is a map in the form that `messages::read_message` returns.
    pub messages: Vec<Value>,
    /// The JSON schemas of the tools that the model may call.
    pub tools: Vec<Value>,
    /// Variables for the template, such as `enable_thinking`.
    pub template_kwargs: Map<String, Value>,
}

/// Text to train on, together with which part of it the loss covers.
#[derive(Clone, Debug, PartialEq)]
pub enum TrainingExample {
    /// The loss covers the completion and an EOS token after it.
    Plain { prompt: String, completion: String },
    /// The loss covers the assistant's turns, except those with `weight: 0` and those among the
    /// first `num_prompt_messages` messages.
    Chat { chat: Chat, num_prompt_messages: usize },
}

impl Prompt {
    /// Returns the prompt as a conversation, which is all that a server takes. Plain text becomes
    /// a user's message.
    pub fn to_chat(&self) -> Chat {
        match self {
            Self::Plain(text) => Chat::new(vec![json!({"role": "user", "content": text})]),
            Self::Chat(chat) => chat.clone(),
        }
    }
}

impl Chat {
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Returns a conversation with other messages, and the same tools and template arguments.
    pub fn with_messages(&self, messages: Vec<Value>) -> Self {
        Self { messages, tools: self.tools.clone(), template_kwargs: self.template_kwargs.clone() }
    }

    /// Returns the conversation that ends after the first `count` messages.
    pub fn truncated(&self, count: usize) -> Self {
        self.with_messages(self.messages[..count].to_vec())
    }
}

/// A conversation is written as its list of messages, unless it has more than those.
impl Serialize for Chat {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.tools.is_empty() && self.template_kwargs.is_empty() {
            return self.messages.serialize(serializer);
        }
        let Self { messages, tools, template_kwargs } = self;
        json!({"messages": messages, "tools": tools, "chat_template_kwargs": template_kwargs})
            .serialize(serializer)
    }
}
