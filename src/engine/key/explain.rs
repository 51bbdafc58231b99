//! Says in words why a stage's key differs from that of its last result, like Bazel's `--explain`.

use std::collections::BTreeSet;

use indexmap::IndexSet;

use super::inputs::{
    ARMS_PREFIX, CHECKED_FOR, INPUT_PREFIX, KeyInputs, METRIC_PREFIX, OPERATOR, SOURCE_PREFIX,
};
use crate::store::KeyFacts;
use crate::text::shorten;

/// An explanation has at most this many parts. If there are more changes, the last part counts them.
const MAX_LISTED_CHANGES: usize = 4;
/// At most this many characters of a value are shown.
const MAX_SHOWN_CHARS: usize = 48;

impl KeyInputs {
    /// Describes how these facts differ from those of an earlier result.
    pub fn explain_changes(&self, earlier: &KeyFacts) -> String {
        let operator_name = |facts: &KeyFacts| {
            facts.get(OPERATOR).and_then(|fact| fact.value.split(' ').next()).map(str::to_owned)
        };
        // Within one release, the version changes only as a result of a change to the inputs.
        let is_same_release = earlier.contains_key(CHECKED_FOR)
            && earlier.get(CHECKED_FOR) == self.facts.get(CHECKED_FOR)
            && operator_name(earlier) == operator_name(&self.facts);
        if self.facts.get(OPERATOR) != earlier.get(OPERATOR) && !is_same_release {
            return self.explain_change(OPERATOR, earlier);
        }
        let names: BTreeSet<&String> = earlier.keys().chain(self.facts.keys()).collect();
        // Arms and metrics change along with most other things, so they are mentioned only when
        // nothing else changed.
        let (secondary, primary): (Vec<_>, Vec<_>) = names
            .into_iter()
            .filter(|name| {
                *name != OPERATOR && hashed_value(earlier, name) != hashed_value(&self.facts, name)
            })
            .partition(|name| name.starts_with(ARMS_PREFIX) || name.starts_with(METRIC_PREFIX));
        let mentioned = if primary.is_empty() { secondary } else { primary };

        let unique: IndexSet<String> =
            mentioned.into_iter().map(|name| self.explain_change(name, earlier)).collect();
        let mut changes: Vec<String> = unique.into_iter().collect();
        if changes.len() > MAX_LISTED_CHANGES {
            let unlisted = changes.split_off(MAX_LISTED_CHANGES - 1);
            changes.push(format!("and {} more", unlisted.len()));
        }
        changes.join(", ")
    }

    /// Describes the change in the fact called `name`.
    fn explain_change(&self, name: &str, earlier: &KeyFacts) -> String {
        let old = earlier.get(name);
        let new = self.facts.get(name);
        if let Some(label) = self.labels.get(name) {
            let is_moved_source = name.starts_with(SOURCE_PREFIX)
                && earlier
                    .iter()
                    .any(|(other, fact)| other.starts_with(SOURCE_PREFIX) && Some(fact) == new);
            if is_moved_source {
                "the source files come in another order".to_owned()
            } else if old.is_some() {
                format!("{label} changed")
            } else {
                format!("{label} was added")
            }
        } else if name.starts_with(ARMS_PREFIX) {
            "the arms have another order or other names".to_owned()
        } else if name.starts_with(INPUT_PREFIX) {
            let port = name.split(' ').nth(1).unwrap_or(name);
            format!("an input to `{port}` was removed")
        } else if name.starts_with(SOURCE_PREFIX) {
            "a source file was removed".to_owned()
        } else {
            let old = old.map_or("unset", |fact| &fact.value);
            let new = new.map_or("unset", |fact| &fact.value);
            format!("{}: {}", name.strip_prefix("the ").unwrap_or(name), format_change(old, new))
        }
    }
}

/// Returns the value that a fact contributes to the key, which is none if it is absent or a default.
fn hashed_value<'a>(facts: &'a KeyFacts, name: &str) -> Option<&'a str> {
    facts.get(name).filter(|fact| !fact.is_default).map(|fact| fact.value.as_str())
}

/// Formats `old → new`. Long values are cut down to the place where they first differ.
fn format_change(old: &str, new: &str) -> String {
    let common_prefix = old.chars().zip(new.chars()).take_while(|(old, new)| old == new).count();
    let is_short = old.chars().count().max(new.chars().count()) <= MAX_SHOWN_CHARS;
    let skipped = if is_short { 0 } else { common_prefix.saturating_sub(MAX_SHOWN_CHARS / 2) };
    let ellipsis = if skipped > 0 { "…" } else { "" };
    let excerpt = |text: &str| {
        let rest: String = text.chars().skip(skipped).collect();
        format!("{ellipsis}{}", shorten(&rest, MAX_SHOWN_CHARS))
    };
    format!("{} → {}", excerpt(old), excerpt(new))
}
