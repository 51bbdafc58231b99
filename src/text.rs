//! Users' text: opening it, and guessing what a misspelt name meant.

use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// As UTF-8. A byte-order mark is dropped, and UTF-16 that has one is converted.
pub fn decoded<R: Read>(bytes: R) -> impl Read + use<R> {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

pub fn open(path: &Path) -> io::Result<impl Read + use<>> {
    fs_err::File::open(path).map(decoded)
}

/// "did you mean …" if one of `known` is close to `name`, and otherwise a list of them.
pub fn suggest<T: AsRef<str>>(name: &str, known: impl IntoIterator<Item = T>) -> String {
    const MOST_LISTED: usize = 24;
    let known: Vec<T> = known.into_iter().collect();
    let lower = name.to_lowercase();
    let distance = |other: &&str| strsim::damerau_levenshtein(&lower, other.to_lowercase().trim());
    let nearest = known.iter().map(T::as_ref).min_by_key(distance);
    match nearest {
        None => "there are none to choose from".to_owned(),
        Some(nearest)
            if distance(&nearest) <= name.len().div_ceil(3).min(name.len().saturating_sub(1)) =>
        {
            format!("did you mean `{nearest}`?")
        }
        Some(_) => {
            let more = if known.len() > MOST_LISTED { ", …" } else { "" };
            format!("choose from {}{more}", quoted(known.iter().take(MOST_LISTED)))
        }
    }
}

pub fn quoted<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| format!("`{}`", name.as_ref())).collect();
    names.join(", ")
}

/// As `quoted`, but a long list is cut short.
pub fn quoted_few<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    const MOST_NAMED: usize = 4;
    match Vec::from_iter(names) {
        all if all.len() <= MOST_NAMED => quoted(all),
        all => format!("{} and {} more", quoted(&all[..2]), all.len() - 2),
    }
}

/// At most `most` characters of `text`, with an ellipsis where it was cut.
pub fn shorten(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Such as `1 row` and `2 rows`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Such as `a table` and `an index`.
pub fn with_article(noun: &str) -> String {
    format!("a{} {noun}", if noun.starts_with(['a', 'e', 'i', 'o']) { "n" } else { "" })
}
