//! Helpers for text: decoding users' files, and wording the names and counts in messages.

use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads `bytes` as UTF-8. A byte-order mark is dropped, and UTF-16 that has one is converted.
pub fn decode_to_utf8<R: Read>(bytes: R) -> impl Read + use<R> {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Opens a text file, which is decoded as by `decode_to_utf8`.
pub fn open(path: &Path) -> io::Result<impl Read + use<>> {
    fs_err::File::open(path).map(decode_to_utf8)
}

/// Returns a hint for an unknown `name`: "did you mean …?" if one of `known` is close to it, and
/// otherwise a list of them.
pub fn suggest<T: AsRef<str>>(name: &str, known: impl IntoIterator<Item = T>) -> String {
    const MAX_LISTED: usize = 24;
    let known: Vec<T> = known.into_iter().collect();
    let lowercase = name.to_lowercase();
    let distance =
        |other: &&str| strsim::damerau_levenshtein(&lowercase, other.to_lowercase().trim());
    let Some(nearest) = known.iter().map(T::as_ref).min_by_key(distance) else {
        return "there are none to choose from".to_owned();
    };
    // A third of the name may be wrong, but never all of it.
    let max_distance = name.len().div_ceil(3).min(name.len().saturating_sub(1));
    if distance(&nearest) <= max_distance {
        return format!("did you mean `{nearest}`?");
    }
    let ellipsis = if known.len() > MAX_LISTED { ", …" } else { "" };
    format!("choose from {}{ellipsis}", quoted(known.iter().take(MAX_LISTED)))
}

/// Puts each name in backticks, and joins them with commas.
pub fn quoted<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| format!("`{}`", name.as_ref())).collect();
    names.join(", ")
}

/// Lists names as `quoted` does, but cuts a long list down to two names and a count of the rest.
pub fn quoted_few<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    const MAX_LISTED: usize = 4;
    let names: Vec<T> = names.into_iter().collect();
    if names.len() <= MAX_LISTED {
        return quoted(names);
    }
    format!("{} and {} more", quoted(&names[..2]), names.len() - 2)
}

/// Cuts `text` to at most `max_chars` characters, and adds an ellipsis if it was longer.
pub fn shorten(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Writes a program and its arguments on one line. An argument that is not a plain word is quoted
/// and escaped, so that it can neither hide nor imitate other text.
pub fn command_line(command: &[String]) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./=:,@%+".contains(c);
    let show = |word: &String| {
        if !word.is_empty() && word.chars().all(is_plain) {
            word.clone()
        } else {
            format!("{word:?}")
        }
    };
    command.iter().map(show).collect::<Vec<_>>().join(" ")
}

/// Writes a count with its noun, such as "1 row" or "2 rows".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Writes a noun with its indefinite article, such as "a table" or "an index".
pub fn with_article(noun: &str) -> String {
    format!("a{} {noun}", if noun.starts_with(['a', 'e', 'i', 'o']) { "n" } else { "" })
}
