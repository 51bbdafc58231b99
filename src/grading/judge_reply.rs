//! Finds a score from 0 to 1 in a judge's reply.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// Matches a number such as `0.8`, `80%`, `4/5` and `8 out of 10`.
const NUMBER: &str = r"(-?(?:\d+(?:[.,]\d+)?|\.\d+))(?:\s*(%)|\s*(?:/|out of)\s*(\d+(?:\.\d+)?))?";

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?im){}", text.replace("NUMBER", NUMBER))).expect("the patterns are valid")
}

/// Matches a mention of the scale, such as "from 0 to 1", whose numbers are not a score.
static SCALE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"\(?(?:from |between )?\b0(?:\.0)?(?: \([^)]*\))? ?(?:to|and|-|–) ?1(?:\.0)?\b\)?")
});
/// The patterns in which a score is looked for, the most reliable first.
static FORMS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    [
        r#"\b(?:score|rating|grade|confidence)\b(?:[\s"':=>]|is\b|of\b)*NUMBER"#,
        r"^\s*NUMBER\.?\s*$",
        "NUMBER",
    ]
    .map(pattern)
});

/// Returns the score in `text`, unless there is none or it is ambiguous.
pub fn score(text: &str) -> Option<f64> {
    let text = text.replace(['*', '`'], "");
    let text = SCALE.replace_all(text.trim(), " ");
    let [labelled, alone, any] =
        FORMS.each_ref().map(|form| form.captures_iter(&text).collect::<Vec<_>>());
    let found = match (&labelled[..], &alone[..], &any[..]) {
        ([.., last], ..) | (_, [last], _) => last,
        // A whole number inside a sentence is more likely to be a count or part of a name.
        (.., [only]) if text.starts_with(&only[0]) || only[0].parse::<i64>().is_err() => only,
        _ => return None,
    };
    value(found).filter(|score| (0.0..=1.0).contains(score))
}

fn value(number: &Captures) -> Option<f64> {
    let denominator = match (number.get(2), number.get(3)) {
        (Some(_), _) => 100.0,
        (_, Some(denominator)) => denominator.as_str().parse().ok()?,
        _ => 1.0,
    };
    // The comma in `1,000` separates thousands, and is not a decimal comma.
    let is_grouped = number[1].split_once(',').is_some_and(|(_, rest)| rest.len() == 3);
    (!is_grouped).then_some(number[1].replace(',', ".").parse::<f64>().ok()? / denominator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_score_is_read_in_the_forms_that_models_write() {
        for text in [
            "0.8",
            " .8\n",
            "0,8",
            "**Score:** 0.8",
            "```json\n{\"score\": 0.8, \"year\": 1945}\n```",
            "<score>0.8</score>",
            "80%",
            "Rating: 4/5",
            "I give it 8 out of 10.",
            "On a scale from 0 to 1, I would say 0.8.",
            "Score (0-1): 0.8",
            "A first score of 0.2 would be harsh. The final score is 0.8.",
            "It says 1912, and not 1913.\n\n0.8",
        ] {
            assert_eq!(score(text), Some(0.8), "{text}");
        }
        assert_eq!([score("0"), score("1."), score("1 - it is right")], [0.0, 1.0, 1.0].map(Some));
    }

    #[test]
    fn what_is_no_score_is_never_taken_for_one() {
        for text in [
            "",
            "Correct.",
            "7",
            "Score: 85",
            "-0.5",
            "1/0",
            "NaN",
            "1,000",
            "Apollo 1 is wrong.",
            "Either 0.2 or 0.9",
            "Give a number from 0 to 1.",
        ] {
            assert_eq!(score(text), None, "{text}");
        }
    }
}
