//! Finds unknown filters and tests, and malformed patterns, before a template meets its first row.

use minijinja::Error;

use super::regex_filters::check_pattern;
use super::tokens::{Token, is_string};
use super::{jinja, jinja_error};
use crate::text::suggest;

/// The filters that a message suggests. minijinja cannot list its own.
const FILTERS: &str = "default length trim lower upper replace split join int float round string \
    first last regex_search regex_findall regex_replace fromjson tojson map select reject sort \
    unique abs attr batch bool capitalize chain count dictsort escape format groupby indent items \
    lines list max min rejectattr reverse selectattr slice sum title zip";
/// The tests that a message suggests.
const TESTS: &str = "none defined undefined string number integer float boolean sequence mapping \
    iterable true false in eq ne lt le gt ge odd even divisibleby startingwith endingwith lower upper";

pub fn check_names(tokens: &[Token]) -> Result<(), Error> {
    let texts: Vec<&str> = tokens.iter().map(|token| token.text).collect();
    for start in 0..texts.len() {
        let is_attribute = start > 0 && texts[start - 1] == ".";
        match texts[start..] {
            ["|", name, ref rest @ ..] | ["{%", "filter", name, ref rest @ ..] => {
                check_name("filter", name, FILTERS)?;
                check_arguments(name, rest)?;
            }
            ["is", "not", name, ..] | ["is", name, ..]
                if !is_attribute && name.starts_with(char::is_alphabetic) =>
            {
                check_name("test", name, TESTS)?;
            }
            _ => {}
        }
    }
    Ok(())
}

/// Checks a quoted argument that is a pattern, or the name of another filter or test.
fn check_arguments(filter: &str, arguments: &[&str]) -> Result<(), Error> {
    let literal = match (filter, arguments) {
        ("selectattr" | "rejectattr", ["(", _, ",", second, "," | ")", ..]) => second,
        (_, ["(", first, "," | ")", ..]) if !filter.ends_with("attr") => first,
        _ => return Ok(()),
    };
    if !is_string(literal) {
        return Ok(());
    }
    let text = || Ok::<_, Error>(jinja().compile_expression(literal)?.eval(())?.to_string());
    match filter {
        "regex_search" | "regex_findall" | "regex_replace" => check_pattern(&text()?),
        "map" => check_name("filter", &text()?, FILTERS),
        "select" | "reject" | "selectattr" | "rejectattr" => check_name("test", &text()?, TESTS),
        _ => Ok(()),
    }
}

/// `kind` is `filter` or `test`. Jinja has a test of each name, which says whether one exists.
fn check_name(kind: &str, name: &str, suggestions: &str) -> Result<(), Error> {
    if jinja().empty_state().perform_test(kind, &[name.into()])? {
        return Ok(());
    }
    let hint = suggest(name, suggestions.split_whitespace());
    Err(jinja_error(format!("there is no {kind} `{name}`; {hint}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_suggested_name_exists() {
        for (kind, names) in [("filter", FILTERS), ("test", TESTS)] {
            for name in names.split_whitespace() {
                assert!(check_name(kind, name, names).is_ok(), "{name}");
            }
        }
    }
}
