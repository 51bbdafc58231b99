//! Holds the texts that a completion is constrained to, as a trie of their tokens.

use std::collections::BTreeMap;
use std::ops::Bound;

use anyhow::{Result, bail};

/// Each choice's text under its tokens, none of which is a prefix of another's. The keys are sorted,
/// so the choices below a node of the trie are a range of the map.
#[derive(Default)]
pub struct ChoiceTrie {
    choices: BTreeMap<Vec<u32>, String>,
    max_tokens: usize,
}

impl ChoiceTrie {
    /// Adds a choice. `tokens` includes its EOS token, which tells it from a choice that goes on.
    pub fn insert(&mut self, tokens: Vec<u32>, text: &str) -> Result<()> {
        let shorter = (1..tokens.len()).find_map(|length| self.choices.get(&tokens[..length]));
        let longer = self.starting_with(&tokens).next().map(|(_, text)| text);
        if let Some(other) = shorter.or(longer) {
            bail!(
                "the choices {other:?} and {text:?} have the same tokens here, so the model cannot \
                 tell them apart; leave one out, or spell it differently"
            );
        }
        self.max_tokens = self.max_tokens.max(tokens.len());
        self.choices.insert(tokens, text.to_owned());
        Ok(())
    }

    /// Returns the length of the longest choice.
    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// Returns the tokens that may follow `generated`, in ascending order.
    pub(super) fn next_tokens(&self, generated: &[u32]) -> Vec<u32> {
        let mut next: Vec<u32> = self
            .starting_with(generated)
            .filter_map(|(tokens, _)| tokens.get(generated.len()).copied())
            .collect();
        next.dedup();
        next
    }

    /// Returns the text of the choice that `generated` completes, if it completes one.
    pub(super) fn completed_by(&self, generated: &[u32]) -> Option<&str> {
        self.choices.get(generated).map(String::as_str)
    }

    fn starting_with(&self, prefix: &[u32]) -> impl Iterator<Item = (&Vec<u32>, &String)> {
        let from_prefix =
            self.choices.range::<[u32], _>((Bound::Included(prefix), Bound::Unbounded));
        from_prefix.take_while(move |(tokens, _)| tokens.starts_with(prefix))
    }
}
