//! The equations in a model's working, such as `87-47=40`, and the numbers that each is made from.

use std::collections::BTreeSet;

use super::Problem;
use super::expression::{Evaluated, Fraction, evaluate, find_all, whole};

pub struct Equation<'a> {
    /// Its left side.
    pub written: &'a str,
    pub result: Fraction,
    pub holds: bool,
    operands: Vec<i64>,
}

/// For each line, what comes before its first `=` and after its last, where both are plain expressions.
pub fn equations(text: &str) -> impl Iterator<Item = Equation<'_>> {
    text.lines().filter_map(|line| {
        let (before, after) = (line.split_once('=')?.0.trim_end(), line.rsplit_once('=')?.1);
        let (found, right) =
            find_all(after).take(2).find_map(|found| Some((found, evaluate(found)?)))?;
        let rest = after.split_once(found)?.1;
        if rest.strip_prefix('.').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
        {
            return None;
        }
        let readings = find_all(before).filter_map(|written| {
            let head = before.strip_suffix(written)?;
            let is_fragment = head.ends_with('.') || head.trim_end().ends_with(['x', '^']);
            let Evaluated { value, numbers } = evaluate(written).filter(|_| !is_fragment)?;
            let (result, holds) = (right.value, value == right.value);
            (numbers.len() > 1).then_some(Equation { written, result, holds, operands: numbers })
        });
        // A leading dash may be a sign or a bullet.
        readings.max_by_key(|equation| equation.holds)
    })
}

/// Every value that the working has reached, with the problem's numbers that went into it.
#[derive(Clone, Default)]
pub struct Working {
    numbers: Vec<i64>,
    reached: BTreeSet<(Fraction, Vec<i64>)>,
}

#[derive(Debug, PartialEq)]
pub enum Reach {
    /// It uses a value that was never reached, or a number twice.
    Impossible,
    Partial,
    /// It uses up the numbers.
    Whole,
}

impl Working {
    pub fn new(problem: &Problem) -> Self {
        let reached = problem.nums.iter().map(|&number| (whole(number), vec![number])).collect();
        Self { numbers: problem.sorted(), reached }
    }

    /// Takes the equation's result on trust.
    pub fn add(&mut self, equation: &Equation) -> Reach {
        let mut ways = BTreeSet::from([vec![]]);
        for &operand in &equation.operands {
            let sources = self.reached.iter().filter(|(value, _)| *value == whole(operand));
            let joined = sources
                .flat_map(|(_, numbers)| ways.iter().filter_map(|way| self.joined(way, numbers)));
            ways = joined.collect();
        }
        let reach = match (ways.is_empty(), ways.contains(&self.numbers)) {
            (true, _) => Reach::Impossible,
            (_, true) => Reach::Whole,
            _ => Reach::Partial,
        };
        self.reached.extend(ways.into_iter().map(|way| (equation.result, way)));
        reach
    }

    /// `None` if the problem has too few of some number for both.
    fn joined(&self, some: &[i64], others: &[i64]) -> Option<Vec<i64>> {
        let mut both = [some, others].concat();
        both.sort_unstable();
        let mut available = self.numbers.iter();
        both.iter().all(|number| available.any(|own| own == number)).then_some(both)
    }
}
