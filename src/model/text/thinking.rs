//! Separates a model's thinking trace from the answer that follows it.

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";
pub const GEMMA_CHANNEL: &str = "<|channel>";
pub const GEMMA_THINK_CLOSE: &str = "<channel|>";
/// The tags that open and close a trace. Most families use the first of each, and Gemma 4 the second.
pub const OPENINGS: [&str; 2] = [THINK_OPEN, "<|channel>thought"];
pub const CLOSINGS: [&str; 2] = [THINK_CLOSE, GEMMA_THINK_CLOSE];

/// Returns the thinking trace and then the answer. If the trace is never closed, the answer is
/// empty. `starts_in_trace` says that the prompt has already opened a trace.
pub fn split(content: &str, starts_in_trace: bool) -> (&str, &str) {
    let is_opened = || starts_in_trace || OPENINGS.iter().any(|tag| content.contains(tag));
    let (trace, answer) = match CLOSINGS.iter().find_map(|tag| content.rsplit_once(tag)) {
        Some(parts) => parts,
        None if is_opened() => (content, ""),
        None => return ("", content),
    };
    let inner = OPENINGS.iter().find_map(|tag| trace.split_once(tag));
    (inner.map_or(trace, |(_, inner)| inner).trim(), answer.trim_start())
}

/// Returns the tag that closes a trace in `content`, if there is one.
pub fn closing_tag(content: &str) -> Option<&'static str> {
    CLOSINGS.into_iter().find(|tag| content.contains(tag))
}

/// Puts a trace back before its answer, in the layout that reasoning models write.
pub fn join(trace: &str, answer: &str) -> String {
    format!("{THINK_OPEN}\n{trace}\n{THINK_CLOSE}\n\n{answer}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_is_separated_from_the_answer() {
        assert_eq!(split("<think>\n0.1?\n</think>\n\n0.9", false), ("0.1?", "0.9"));
        assert_eq!(split("0.1?</think>0.9", false), ("0.1?", "0.9"));
        assert_eq!(split("<think>\n\n</think>\n0.9", false), ("", "0.9"));
        assert_eq!(split("<think>0.1 or", false), ("0.1 or", ""));
        assert_eq!(split("0.1 or", true), ("0.1 or", ""));
        assert_eq!(split("<|channel>thought\n0.1?\n<channel|>0.9", false), ("0.1?", "0.9"));
        assert_eq!(split(" 0.9", false), ("", " 0.9"));
    }
}
