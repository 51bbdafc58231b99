//! Normalises a short answer before `exact` or `f1` compares it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

// Both rules ignore case, articles and most punctuation.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Normalization {
    // Keeps the punctuation that changes a meaning, as in `-5`, `1.5`, `3/4` and `C++`.
    #[default]
    Standard,
    // Drops all ASCII punctuation, as SQuAD and HotpotQA do.
    Squad,
}

impl Normalization {
    /// Splits `text` into normalised words.
    pub fn words(self, text: &str) -> Vec<String> {
        let text = text.to_lowercase();
        let mut words: Vec<String> = text.split_whitespace().map(|word| self.word(word)).collect();
        words.retain(|word| !word.is_empty());
        if words.is_empty() && self == Self::Standard {
            // An answer that is nothing but punctuation, such as `?`, is compared as it is.
            return text.split_whitespace().map(str::to_owned).collect();
        }
        // An article that stands alone is the answer, as `A` is to a multiple-choice question.
        if words.len() > 1 {
            words.retain(|word| !["a", "an", "the"].contains(&word.as_str()));
        }
        words
    }

    fn word(self, word: &str) -> String {
        if self == Self::Squad {
            return word.replace(|c: char| c.is_ascii_punctuation(), "");
        }
        if ["<", ">", "<=", ">="].contains(&word) {
            return word.to_owned();
        }
        let characters: Vec<char> = word.replace('−', "-").chars().collect();
        let mut kept = String::new();
        for (index, &character) in characters.iter().enumerate() {
            let rest = &characters[index + 1..];
            if !character.is_ascii_punctuation()
                || is_meaningful(character, &kept, rest)
                || is_math_sign(character, &characters[..index], rest)
            {
                kept.push(character);
            }
        }
        canonical_decimal(&kept).unwrap_or(kept)
    }
}

/// Whether a punctuation mark changes the meaning of its word, given the text `before` and `after` it.
fn is_meaningful(mark: char, before: &str, after: &[char]) -> bool {
    let follows_digit = before.ends_with(|c: char| c.is_ascii_digit());
    let digits_after = after.iter().take(4).take_while(|c| c.is_ascii_digit()).count();
    match mark {
        ',' if follows_digit && digits_after == 3 => false,
        _ if follows_digit && digits_after > 0 => true,
        '.' => digits_after > 0 && ["", "-"].contains(&before),
        '-' if before.is_empty() => {
            after.iter().take(3).find(|c| !"$.".contains(**c)).is_some_and(char::is_ascii_digit)
        }
        // These end names such as `C++`, `C#` and the grade `A-`.
        '+' | '#' => before.ends_with(|c: char| c.is_alphabetic() || c == '+'),
        '-' => {
            before.len() == 1
                && !follows_digit
                && !after.first().is_some_and(|c| c.is_alphanumeric())
        }
        _ => false,
    }
}

/// Whether `mark` is a minus or a comparison in a formula, as in `x=-5`, `1e-5`, `-x` and `x<5`.
fn is_math_sign(mark: char, before: &[char], after: &[char]) -> bool {
    let letters_after = after.iter().take(2).take_while(|c| c.is_alphabetic()).count();
    let starts_term = letters_after == 1 || after.first().is_some_and(char::is_ascii_digit);
    starts_term
        && match (mark, before) {
            ('-', [] | [.., '=' | '<' | '>' | '(' | '^' | '*' | '/'] | [.., '0'..='9', 'e']) => {
                true
            }
            ('<' | '>', [.., last]) => last.is_alphanumeric(),
            _ => false,
        }
}

/// Gives a decimal one spelling, so that `18.00` equals `18` and `.5` equals `0.5`.
fn canonical_decimal(word: &str) -> Option<String> {
    let (whole, decimals) = word.split_once('.')?;
    let unsigned = whole.trim_start_matches('-');
    if !unsigned.chars().chain(decimals.chars()).all(|c| c.is_ascii_digit()) {
        return None;
    }
    let zero = if unsigned.is_empty() { "0" } else { "" };
    let number = format!("{whole}{zero}.{}", decimals.trim_end_matches('0'));
    Some(number.trim_end_matches('.').to_owned())
}

#[cfg(test)]
mod tests {
    use super::Normalization::*;

    #[test]
    fn punctuation_that_changes_a_meaning_is_kept_unless_the_rule_is_squad() {
        for (one, other) in [
            ("-5", "5"),
            ("-$5", "$5"),
            ("1.5", "15"),
            (".5", "5"),
            ("3/4", "34"),
            ("1,2", "12"),
            ("C++", "C#"),
            ("A+", "A-"),
            ("<", ">"),
            ("x=-5", "x=5"),
            ("1e-5", "1e5"),
            ("-x", "x"),
            ("x < 5", "x > 5"),
            ("x<5", "x>5"),
        ] {
            assert_ne!(Standard.words(one), Standard.words(other));
            assert_eq!(Squad.words(one), Squad.words(other));
        }
    }

    #[test]
    fn spellings_of_one_answer_are_equal() {
        for (one, other) in [
            ("18.00", "18"),
            ("$1,200.50.", "1200.5"),
            ("-.50", "−0.5"),
            ("The U.S.A.", "usa"),
            ("(well-known)", "wellknown"),
            ("- Paris", "paris"),
        ] {
            assert_eq!(Standard.words(one), Standard.words(other));
        }
    }
}
