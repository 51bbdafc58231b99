//! Encodes the texts that generation is constrained to, as training would after each prompt.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, ensure};
use indexmap::IndexSet;

use super::generation::EncodedPrompt;
use crate::model::Model;
use crate::model::generate::ChoiceTrie;
use crate::model::text::prompt::Prompt;

/// Gives each prompt the trie of one set of choices.
pub struct ChoiceEncoder<'a> {
    model: &'a Model,
    /// There is at least one choice.
    choices: &'a IndexSet<String>,
    max_new_tokens: usize,
    tries: HashMap<ReplyEncoding, Rc<ChoiceTrie>>,
}

/// How a prompt affects the tokens of its reply. Prompts that agree in this share a trie, so that
/// the choices are encoded once or twice for a table and not once for each row.
#[derive(PartialEq, Eq, Hash)]
struct ReplyEncoding {
    ends_in_word: bool,
    /// These show whatever a chat template writes around a reply.
    first_choice_tokens: Vec<u32>,
}

impl<'a> ChoiceEncoder<'a> {
    pub fn new(model: &'a Model, choices: &'a IndexSet<String>, max_new_tokens: usize) -> Self {
        Self { model, choices, max_new_tokens, tries: HashMap::new() }
    }

    /// Fails unless every choice fits in `max_new_tokens`, and in the context after `prompt`.
    pub fn trie_after(&mut self, prompt: &EncodedPrompt) -> Result<Rc<ChoiceTrie>> {
        let encoding = ReplyEncoding {
            ends_in_word: ends_in_word(&prompt.prompt),
            first_choice_tokens: self.encode(&prompt.prompt, &self.choices[0])?,
        };
        let trie = match self.tries.get(&encoding) {
            Some(trie) => Rc::clone(trie),
            None => Rc::new(self.build_trie(&prompt.prompt)?),
        };
        self.tries.insert(encoding, Rc::clone(&trie));

        let max_length = self.model.config.max_position_embeddings;
        ensure!(
            prompt.tokens.len() + trie.max_tokens() <= max_length,
            "the prompt has {} tokens and the longest choice {}, and the model reads at most \
             {max_length}; shorten the prompt",
            prompt.tokens.len(),
            trie.max_tokens()
        );
        Ok(trie)
    }

    /// Returns whether a space was put between some prompt and some choice.
    pub fn has_added_space(&self) -> bool {
        self.tries.keys().any(|encoding| encoding.ends_in_word)
            && self.choices.iter().any(|choice| starts_with_word(choice))
    }

    fn build_trie(&self, prompt: &Prompt) -> Result<ChoiceTrie> {
        let mut trie = ChoiceTrie::default();
        for choice in self.choices {
            let tokens = self.encode(prompt, choice)?;
            ensure!(
                tokens.len() <= self.max_new_tokens,
                "the choice {:?} takes {} tokens with its end token, and `max_new_tokens` is {}; raise it",
                crate::text::shorten(choice, 60),
                tokens.len(),
                self.max_new_tokens
            );
            trie.insert(tokens, choice)?;
        }
        Ok(trie)
    }

    fn encode(&self, prompt: &Prompt, choice: &str) -> Result<Vec<u32>> {
        let space = if ends_in_word(prompt) && starts_with_word(choice) { " " } else { "" };
        self.model.tokenizer.encode_completion(prompt, &format!("{space}{choice}"))
    }
}

fn ends_in_word(prompt: &Prompt) -> bool {
    matches!(prompt, Prompt::Plain(text) if text.ends_with(|last: char| !last.is_whitespace()))
}

fn starts_with_word(choice: &str) -> bool {
    !choice.starts_with(char::is_whitespace)
}
