//! Splits the code in a template into tokens, since minijinja keeps its syntax tree to itself.
//!
//! The source must already have compiled, so nothing here reports a syntax error.

use std::sync::LazyLock;

use regex::Regex;

/// A quoted string, a number with an exponent, a word, or any other single character.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let strings = r#"'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*""#;
    Regex::new(&format!(r"(?s){strings}|[0-9][0-9_.]*[eE][+-]?[0-9]+|\w+|\S")).unwrap()
});

/// A comment, a raw block, or else the opening of a tag, which is the first group.
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    let raw_block = r"\{%[-+]?\s*raw\s*[-+]?%\}.*?\{%[-+]?\s*endraw\s*[-+]?%\}";
    Regex::new(&format!(r"(?s)\{{#.*?#\}}|{raw_block}|(\{{[{{%])[-+]?")).unwrap()
});

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub text: &'a str,
    /// The offset in the source just after the token.
    pub end: usize,
}

pub fn expression_tokens(source: &str) -> Vec<Token<'_>> {
    TOKEN.find_iter(source).map(|found| Token { text: found.as_str(), end: found.end() }).collect()
}

/// Returns the tokens inside each tag, after a token for the `{{` or `{%` that opens it.
pub fn template_tokens(source: &str) -> Vec<Token<'_>> {
    let mut tokens = vec![];
    let mut offset = 0;
    while let Some(tag) = TAG.captures_at(source, offset) {
        offset = tag.get_match().end();
        let Some(opening) = tag.get(1) else { continue };
        tokens.push(Token { text: opening.as_str(), end: opening.end() });
        let closing = if opening.as_str() == "{{" { "}}" } else { "%}" };
        let mut depth = 0;
        while let Some(found) = TOKEN.find_at(source, offset) {
            offset = found.end();
            if depth == 0 && source[found.start()..].starts_with(closing) {
                break;
            }
            depth += depth_change(found.as_str());
            tokens.push(Token { text: found.as_str(), end: offset });
        }
    }
    tokens
}

/// Returns 1 for an opening bracket, -1 for a closing one, and 0 for any other token.
pub fn depth_change(token: &str) -> isize {
    match token {
        "(" | "[" | "{" => 1,
        ")" | "]" | "}" => -1,
        _ => 0,
    }
}

pub fn is_string(token: &str) -> bool {
    token.starts_with(['\'', '"'])
}

/// Returns where the operand that `tokens` start with ends, with its attributes, calls and filters.
/// Returns `None` if the operand is a test, which always gives a boolean.
pub fn operand_end(tokens: &[Token]) -> Option<usize> {
    let mut depth = 0;
    for (index, token) in tokens.iter().enumerate() {
        depth += depth_change(token.text);
        let next = tokens.get(index + 1).map_or("", |next| next.text);
        let continues = depth > 0
            || ["-", ".", "|"].contains(&token.text)
            || [".", "|", "(", "["].contains(&next)
            || is_string(token.text) && is_string(next);
        if !continues {
            return (next != "is").then_some(token.end);
        }
    }
    None
}

/// Filters to insert into a source, each with the offset at which its operand ends.
pub type AddedFilters = Vec<(usize, &'static str)>;

/// Returns `source` with `filters` inserted, or `None` if there are none.
pub fn insert_filters(source: &str, mut filters: AddedFilters) -> Option<String> {
    filters.sort_by_key(|&(end, _)| end);
    let mut rewritten = String::new();
    let mut copied = 0;
    for &(end, filter) in &filters {
        rewritten += &format!("{}|{filter} ", &source[copied..end]);
        copied = end;
    }
    (!filters.is_empty()).then(|| rewritten + &source[copied..])
}
