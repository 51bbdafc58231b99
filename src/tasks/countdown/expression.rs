//! Parses and evaluates arithmetic in exact fractions. It accepts only whole numbers, the four
//! operations, signs and brackets.

use std::iter::Peekable;
use std::str::Chars;

use num_traits::{CheckedAdd, CheckedDiv, CheckedMul, CheckedSub};

pub type Fraction = num_rational::Ratio<i128>;

const MAX_EXPRESSION_BYTES: usize = 1000;
const MAX_DEPTH: usize = 50;

/// One of the four arithmetic operations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Add,
    Subtract,
    Multiply,
    Divide,
}

impl Operation {
    pub const ALL: [Self; 4] = [Self::Add, Self::Subtract, Self::Multiply, Self::Divide];

    pub fn from_symbol(symbol: char) -> Option<Self> {
        match symbol {
            '+' => Some(Self::Add),
            '-' | '−' => Some(Self::Subtract),
            '*' | '×' => Some(Self::Multiply),
            '/' | '÷' => Some(Self::Divide),
            _ => None,
        }
    }

    pub fn symbol(self) -> char {
        ['+', '-', '*', '/'][self as usize]
    }

    /// Returns whether this is × or ÷, which take precedence over + and −.
    pub fn binds_tightly(self) -> bool {
        matches!(self, Self::Multiply | Self::Divide)
    }

    /// Returns `None` for a division by zero, or a result beyond 128 bits.
    pub fn apply(self, left: Fraction, right: Fraction) -> Option<Fraction> {
        match self {
            Self::Add => left.checked_add(&right),
            Self::Subtract => left.checked_sub(&right),
            Self::Multiply => left.checked_mul(&right),
            Self::Divide => left.checked_div(&right),
        }
    }
}

pub fn to_fraction(number: i64) -> Fraction {
    Fraction::from_integer(number.into())
}

/// The value of an expression, and the numbers that are written in it.
pub struct EvaluatedExpression {
    pub value: Fraction,
    /// The numbers are in ascending order, with any repeats.
    pub numbers: Vec<i64>,
}

/// Returns `None` unless all of `text` is one expression that has a value.
pub fn evaluate(text: &str) -> Option<EvaluatedExpression> {
    let text = text.trim();
    if text.len() > MAX_EXPRESSION_BYTES {
        return None;
    }
    let mut parser = ExpressionParser { rest: text.chars().peekable(), numbers: vec![] };
    let value = parser.parse_sum(0)?;
    if parser.peek().is_some() {
        return None;
    }
    parser.numbers.sort_unstable();
    Some(EvaluatedExpression { value, numbers: parser.numbers })
}

/// Returns the stretches of `text` that could be expressions, in order.
///
/// Each stretch is given twice: as it is, and without stray symbols at its ends. A dash may be a sign
/// or a bullet, and a bracket may belong to the sentence around it.
pub fn find_all(text: &str) -> impl Iterator<Item = &str> {
    let is_expression_char =
        |c: char| c.is_ascii_digit() || "() \t".contains(c) || Operation::from_symbol(c).is_some();
    text.split(move |c| !is_expression_char(c)).flat_map(|stretch| {
        let stripped = stretch
            .trim_start_matches(|c: char| !c.is_ascii_digit() && c != '(')
            .trim_end_matches(|c: char| !c.is_ascii_digit() && c != ')');
        [stretch.trim(), strip_unmatched_bracket(stripped)]
    })
}

fn strip_unmatched_bracket(text: &str) -> &str {
    match text.matches('(').count().cmp(&text.matches(')').count()) {
        std::cmp::Ordering::Greater => text.strip_prefix('(').unwrap_or(text),
        std::cmp::Ordering::Less => text.strip_suffix(')').unwrap_or(text),
        std::cmp::Ordering::Equal => text,
    }
}

/// A recursive-descent parser that evaluates as it reads. `depth` counts the open brackets and signs.
struct ExpressionParser<'a> {
    rest: Peekable<Chars<'a>>,
    /// The numbers that have been read so far.
    numbers: Vec<i64>,
}

impl ExpressionParser<'_> {
    /// Skips whitespace, and returns the next character without consuming it.
    fn peek(&mut self) -> Option<char> {
        while self.rest.next_if(|c| c.is_whitespace()).is_some() {}
        self.rest.peek().copied()
    }

    /// Consumes the next character if it is one of `operations`.
    fn take_operation(&mut self, operations: [Operation; 2]) -> Option<Operation> {
        let operation = Operation::from_symbol(self.peek()?)?;
        if !operations.contains(&operation) {
            return None;
        }
        self.rest.next();
        Some(operation)
    }

    /// Parses products that are joined by + and −.
    fn parse_sum(&mut self, depth: usize) -> Option<Fraction> {
        let mut value = self.parse_product(depth)?;
        while let Some(operation) = self.take_operation([Operation::Add, Operation::Subtract]) {
            value = operation.apply(value, self.parse_product(depth)?)?;
        }
        Some(value)
    }

    /// Parses operands that are joined by × and ÷.
    fn parse_product(&mut self, depth: usize) -> Option<Fraction> {
        let mut value = self.parse_operand(depth)?;
        while let Some(operation) = self.take_operation([Operation::Multiply, Operation::Divide]) {
            value = operation.apply(value, self.parse_operand(depth)?)?;
        }
        Some(value)
    }

    /// Parses a number, a sum in brackets, or a signed operand.
    fn parse_operand(&mut self, depth: usize) -> Option<Fraction> {
        if depth >= MAX_DEPTH {
            return None;
        }
        match self.peek()? {
            '0'..='9' => self.parse_number(),
            '(' => {
                self.rest.next();
                let value = self.parse_sum(depth + 1)?;
                (self.rest.next() == Some(')')).then_some(value)
            }
            _ => {
                let sign = self.take_operation([Operation::Add, Operation::Subtract])?;
                sign.apply(to_fraction(0), self.parse_operand(depth + 1)?)
            }
        }
    }

    /// Parses a whole number that fits 64 bits and has no leading zero.
    fn parse_number(&mut self) -> Option<Fraction> {
        let digits: String =
            std::iter::from_fn(|| self.rest.next_if(char::is_ascii_digit)).collect();
        if digits.starts_with('0') && digits.len() > 1 {
            return None;
        }
        let number = digits.parse().ok()?;
        self.numbers.push(number);
        Some(to_fraction(number))
    }
}
