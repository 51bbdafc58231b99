//! Finds the numbers in a text, and reads them as exact fractions.

use std::ops::Range;
use std::sync::LazyLock;

use num_rational::BigRational;
use num_traits::{Pow, Zero};
use regex::{Captures, Regex};

/// A longer run of digits is not read as a number, since that would take quadratic time.
const MAX_NUMBER_BYTES: usize = 2000;

/// Matches an unsigned decimal. Thousands are separated by `,`, or by LaTeX's `{,}` or `\,`.
/// A unit that follows such a number is matched too, since the pattern cannot look ahead for a fourth digit.
const DECIMAL: &str = r"(?:(?:[0-9]{1,3}(?:(?:,|\{,\}|\\,)[0-9]{3})+(?:(?-u:\b)|[A-Za-z]+)|[0-9]+)(?:\.[0-9]+)?|\B\.[0-9]+)(?:[eE][-+]?[0-9]{1,3}(?-u:\b))?";

static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    // `\B` keeps the dash of `3-5` or `COVID-19` from being read as a sign.
    let sign = r"(?:\B(?<minus>[-−]))?(?:\\?\p{Sc} ?(?<inner_minus>[-−])?)?";
    let latex =
        r"\\[dt]?frac\s*\{\s*(?<top_minus>-)?(?<top>DECIMAL)\s*\}\s*\{\s*(?<bottom>DECIMAL)\s*\}";
    let plain = r"(?<numerator>DECIMAL)(?:/(?<denominator>DECIMAL))?";
    let pattern = format!("{sign}(?:{latex}|{plain})").replace("DECIMAL", DECIMAL);
    Regex::new(&pattern).expect("the pattern is valid")
});

/// A number as a text spells it.
pub struct FoundNumber {
    /// Its bytes in the text.
    pub range: Range<usize>,
    pub value: BigRational,
}

/// Returns the last number in `text`. It may have a sign, a currency symbol and thousands separators,
/// or be a fraction such as `1/2` or `\frac{1}{2}`.
pub fn last_number(text: &str) -> Option<FoundNumber> {
    let found = NUMBER.captures_iter(text).last()?;
    let mut range = found.get(0)?.range();
    // After a closing bracket a dash subtracts, as in `(2+3)-4`.
    let is_subtraction = found.name("minus").is_some() && text[..range.start].ends_with([')', ']']);
    let mut value = signed_value(&found).filter(|_| range.len() <= MAX_NUMBER_BYTES)?;
    if is_subtraction {
        range.start = found.name("minus")?.end();
        value = -value;
    }
    Some(FoundNumber { range, value })
}

fn signed_value(found: &Captures) -> Option<BigRational> {
    let mut value = parse_decimal(found.name("top").or(found.name("numerator"))?.as_str())?;
    if let Some(denominator) = found.name("bottom").or(found.name("denominator")) {
        value /=
            parse_decimal(denominator.as_str()).filter(|denominator| !denominator.is_zero())?;
    }
    let signs =
        ["minus", "inner_minus", "top_minus"].into_iter().filter_map(|sign| found.name(sign));
    Some(if signs.count() % 2 == 1 { -value } else { value })
}

/// Reads an unsigned decimal such as `1,200.50` or `1e-3`.
pub fn parse_decimal(text: &str) -> Option<BigRational> {
    if text.len() > MAX_NUMBER_BYTES {
        return None;
    }
    let text = text.trim_end_matches(char::is_alphabetic);
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let decimals = mantissa.split_once('.').map_or(0, |(_, decimals)| decimals.len());
    let digits: BigRational = mantissa.replace(|c: char| !c.is_ascii_digit(), "").parse().ok()?;
    let ten = BigRational::from_integer(10.into());
    Some(digits * Pow::pow(ten, exponent.parse::<i32>().ok()? - decimals as i32))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Option<String> {
        last_number(text).map(|number| number.value.to_string())
    }

    #[test]
    fn a_number_is_read_as_people_and_models_write_it() {
        for (text, expected) in [
            ("It is 18.", "18"),
            ("18.00", "18"),
            ("#### -1,200", "-1200"),
            ("$1,234,567.50 in all", "2469135/2"),
            ("-$5", "-5"),
            ("$-5", "-5"),
            ("x = −7", "-7"),
            (r"\$1{,}000", "1000"),
            ("about .5", "1/2"),
            ("3/4", "3/4"),
            (r"\boxed{-\dfrac{2}{4}}", "-1/2"),
            (r"\frac{-1}{2}", "-1/2"),
            ("1e3", "1000"),
            ("50%", "50"),
            ("1,200meters", "1200"),
            (
                "123456789012345678901234567890123456789012",
                "123456789012345678901234567890123456789012",
            ),
        ] {
            assert_eq!(read(text).as_deref(), Some(expected), "{text}");
        }
    }

    #[test]
    fn punctuation_between_numbers_is_not_part_of_one() {
        for (text, expected) in [
            ("16-3", "3"),
            ("(2+3)-4", "4"),
            ("- 5", "5"),
            ("1,2,3", "3"),
            ("1,2345", "2345"),
            ("The end.5 left", "5"),
        ] {
            assert_eq!(read(text).as_deref(), Some(expected), "{text}");
        }
        assert_eq!([read("none"), read("1/0"), read(&"9".repeat(9999))], [None, None, None]);
    }
}
