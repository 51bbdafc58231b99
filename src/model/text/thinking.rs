//! Separates a model's thinking trace from the answer that follows it.

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";

/// The trace, and the text after it. With `is_open`, the prompt has already begun a trace.
pub fn split(content: &str, is_open: bool) -> (&str, &str) {
    let (trace, text) = match content.rsplit_once(THINK_CLOSE) {
        Some(parts) => parts,
        None if is_open || content.contains(THINK_OPEN) => (content, ""),
        None => return ("", content),
    };
    (trace.split_once(THINK_OPEN).map_or(trace, |(_, inner)| inner).trim(), text.trim_start())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_is_told_from_what_follows_it() {
        assert_eq!(split("<think>\n0.1?\n</think>\n\n0.9", false), ("0.1?", "0.9"));
        assert_eq!(split("0.1?</think>0.9", false), ("0.1?", "0.9"));
        assert_eq!(split("<think>\n\n</think>\n0.9", false), ("", "0.9"));
        assert_eq!(split("<think>0.1 or", false), ("0.1 or", ""));
        assert_eq!(split("0.1 or", true), ("0.1 or", ""));
        assert_eq!(split(" 0.9", false), ("", " 0.9"));
    }
}
