//! Arithmetic in exact fractions: the four operations and brackets over whole numbers, and no more.

use std::iter::Peekable;
use std::str::Chars;

use num_traits::{CheckedAdd, CheckedDiv, CheckedMul, CheckedSub};

pub type Fraction = num_rational::Ratio<i128>;

const MOST_BYTES: usize = 1000;
const MOST_DEPTH: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Add,
    Subtract,
    Multiply,
    Divide,
}

impl Operation {
    pub const ALL: [Self; 4] = [Self::Add, Self::Subtract, Self::Multiply, Self::Divide];

    pub fn of(symbol: char) -> Option<Self> {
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

    pub fn binds_tightly(self) -> bool {
        matches!(self, Self::Multiply | Self::Divide)
    }

    /// `None` for a division by zero, or a result beyond 128 bits.
    pub fn apply(self, left: Fraction, right: Fraction) -> Option<Fraction> {
        match self {
            Self::Add => left.checked_add(&right),
            Self::Subtract => left.checked_sub(&right),
            Self::Multiply => left.checked_mul(&right),
            Self::Divide => left.checked_div(&right),
        }
    }
}

pub fn whole(number: i64) -> Fraction {
    Fraction::from_integer(number.into())
}

pub struct Evaluated {
    pub value: Fraction,
    /// In ascending order.
    pub numbers: Vec<i64>,
}

pub fn evaluate(text: &str) -> Option<Evaluated> {
    let mut parser = Parser {
        rest: Some(text.trim()).filter(|text| text.len() <= MOST_BYTES)?.chars().peekable(),
        numbers: vec![],
    };
    let value = parser.chain(false, 0).filter(|_| parser.peek().is_none())?;
    parser.numbers.sort_unstable();
    Some(Evaluated { value, numbers: parser.numbers })
}

/// The stretches of `text` that could be expressions, in order.
pub fn find_all(text: &str) -> impl Iterator<Item = &str> {
    let belongs = |c: char| c.is_ascii_digit() || "() \t".contains(c) || Operation::of(c).is_some();
    text.split(move |c| !belongs(c)).flat_map(|run| {
        // A dash may be a sign or a bullet, and a bracket may belong to the sentence around it.
        let bare = run.trim_start_matches(|c: char| !c.is_ascii_digit() && c != '(');
        [
            run.trim(),
            without_loose_brackets(
                bare.trim_end_matches(|c: char| !c.is_ascii_digit() && c != ')'),
            ),
        ]
    })
}

fn without_loose_brackets(text: &str) -> &str {
    match text.matches('(').count().cmp(&text.matches(')').count()) {
        std::cmp::Ordering::Greater => text.strip_prefix('(').unwrap_or(text),
        std::cmp::Ordering::Less => text.strip_suffix(')').unwrap_or(text),
        std::cmp::Ordering::Equal => text,
    }
}

struct Parser<'a> {
    rest: Peekable<Chars<'a>>,
    numbers: Vec<i64>,
}

impl Parser<'_> {
    fn peek(&mut self) -> Option<char> {
        while self.rest.next_if(|c| c.is_whitespace()).is_some() {}
        self.rest.peek().copied()
    }

    /// Operands joined by × and ÷ if `tight`, and otherwise such chains joined by + and −.
    fn chain(&mut self, tight: bool, depth: usize) -> Option<Fraction> {
        let part = |parser: &mut Self| {
            if tight { parser.operand(depth) } else { parser.chain(true, depth) }
        };
        let mut value = part(self)?;
        while let Some(operation) = self
            .peek()
            .and_then(Operation::of)
            .filter(|operation| operation.binds_tightly() == tight)
        {
            self.rest.next();
            value = operation.apply(value, part(self)?)?;
        }
        Some(value)
    }

    fn operand(&mut self, depth: usize) -> Option<Fraction> {
        let first = self.peek().filter(|_| depth < MOST_DEPTH)?;
        if first.is_ascii_digit() {
            let digits: String =
                std::iter::from_fn(|| self.rest.next_if(char::is_ascii_digit)).collect();
            let number = digits.parse().ok().filter(|_| first != '0' || digits.len() == 1)?;
            self.numbers.push(number);
            return Some(whole(number));
        }
        self.rest.next();
        if first == '(' {
            return self.chain(false, depth + 1).filter(|_| self.rest.next() == Some(')'));
        }
        let sign = Operation::of(first).filter(|sign| !sign.binds_tightly())?;
        sign.apply(whole(0), self.operand(depth + 1)?)
    }
}
