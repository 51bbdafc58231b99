//! Defines a model's response to a prompt, in the one form that local and remote models both give.

use crate::model::text::thinking;

/// One response from a language model, split into its thinking trace and its answer.
pub struct Response {
    /// The answer that follows any trace, or the reason why there is no usable answer.
    pub text: Result<String, String>,
    /// The thinking trace, which is empty if the model wrote none.
    pub trace: String,
    /// Whether generation ended only because it reached its limit on tokens.
    pub cut_off: bool,
    /// The log-probability of the whole response. A server may not report it.
    pub log_prob: Option<f64>,
    /// How many tokens were generated.
    pub num_tokens: usize,
}

impl Response {
    /// Splits generated `content`, and leaves `log_prob` and `num_tokens` for the caller to fill
    /// in. `starts_in_thinking` says that the prompt has already opened a trace.
    pub fn new(content: &str, starts_in_thinking: bool, cut_off: bool) -> Self {
        let (trace, answer) = thinking::split(content, starts_in_thinking);
        let text = if !answer.trim().is_empty() {
            Ok(answer.to_owned())
        } else if cut_off {
            Err("it was cut off before its answer; raise `max_new_tokens`".into())
        } else {
            Err("the reply is empty".into())
        };
        Self { text, trace: trace.to_owned(), cut_off, log_prob: None, num_tokens: 0 }
    }
}
