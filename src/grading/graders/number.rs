//! The `number` grader: 1 if the text's last number equals the last number in a reference answer.

use anyhow::{Result, ensure};
use num_rational::BigRational;
use num_traits::{Signed, ToPrimitive};

use crate::grading::numbers::{last_number, parse_decimal};
use crate::grading::{Grade, Grader, GraderInput, ReferenceColumn};
use crate::table::Row;
use crate::text::shorten;

pub struct NumberGrader<'a> {
    reference: ReferenceColumn<'a>,
    tolerance: BigRational,
}

impl<'a> NumberGrader<'a> {
    pub fn new(reference: ReferenceColumn<'a>, tolerance: f64) -> Self {
        // The tolerance is read from its decimal spelling, so that 0.01 is exactly a hundredth.
        Self { reference, tolerance: parse_decimal(&tolerance.to_string()).unwrap_or_default() }
    }
}

impl Grader for NumberGrader<'_> {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        for answer in self.reference.answers(row)? {
            ensure!(
                last_number(&answer).is_some(),
                "`{}` is {:?}, which has no number; correct it, or drop the row with `data.filter`",
                self.reference.0,
                shorten(&answer, 60)
            );
        }
        self.reference.is_given(row)
    }

    fn caveat(&self, row: &Row) -> Option<&'static str> {
        // GSM8K's answers are worked solutions, which end in the number after `####`.
        let is_formula = |answer: &str| {
            !answer.contains("####")
                && ["\\sqrt", "\\pi", "√", "π", "^", ", "].iter().any(|sign| answer.contains(sign))
        };
        let caveat = "the reference answer may be a formula or a list, and `number` reads only its last number";
        self.reference
            .any_answer(row, is_formula)
            .then_some(caveat)
            .or(self.reference.blank_caveat(row))
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        self.reference.grade_by_match(inputs, |text, reference| {
            let numbers = last_number(text).zip(last_number(reference));
            numbers.is_some_and(|(own, right)| (own.value - right.value).abs() <= self.tolerance)
        })
    }

    fn canonical_answer(&self, text: &str) -> Option<String> {
        let value = last_number(text)?.value;
        Some(if value.is_integer() { value.to_string() } else { value.to_f64()?.to_string() })
    }

    fn reports_correct(&self) -> bool {
        true
    }
}
