//! Best-first search over the lines that the model proposes.
//!
//! A line is pruned if its arithmetic is wrong, or its operands are not to be had. To check a line that uses
//! up the numbers is to evaluate a whole expression. So that is done only where the line claims the target,
//! counts as a verifier call, and waits until the line is the likeliest.

use std::collections::HashSet;

use super::verifier_query;
use crate::model::generate::Completion;
use crate::strategies::{SampleSpec, StrategyResult, Trial};
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::expression::whole;
use crate::tasks::countdown::steps::{Reach, Working, equations};
use crate::tasks::countdown::verifier::{Verdict, answer};

/// Sampling cannot reach the model's least likely lines, so a node fades each time that it is asked.
const FADING: f64 = 0.5;

#[derive(Default)]
struct Node {
    text: String,
    tokens: usize,
    probability: f64,
    working: Working,
    /// Whether it holds a claim that proved true.
    is_solved: bool,
    /// The expression of its last line, if that claims the target, and whether it comes to that.
    claim: Option<(String, bool)>,
    /// The next lines that have been proposed, and the sum of their probabilities.
    proposed: HashSet<String>,
    explored: f64,
    expansions: usize,
}

impl Node {
    /// About the chance that the model would write this, and then a line that has not been seen.
    fn promise(&self) -> f64 {
        self.probability * (1.0 - self.explored).max(1e-6) * FADING.powf(self.expansions as f64)
    }

    /// `None` if the line was proposed before, leads nowhere, or is pruned.
    fn child(&mut self, line: &Completion, problem: &Problem, trial: &mut Trial) -> Option<Self> {
        if !self.proposed.insert(line.text.clone()) {
            return None;
        }
        self.explored += line.log_prob.exp();
        let mut child = Self {
            text: format!("{}{}", self.text, line.text),
            tokens: self.tokens + line.tokens.len(),
            probability: self.probability * line.log_prob.exp(),
            working: self.working.clone(),
            is_solved: self.is_solved,
            ..Self::default()
        };
        if answer(&child.text).is_some() {
            return Some(child);
        }
        if !line.text.ends_with('\n') || child.tokens >= trial.max_new_tokens {
            return None;
        }
        for equation in equations(&line.text) {
            match child.working.add(&equation) {
                Reach::Impossible => return None,
                Reach::Partial => {
                    trial.step_checks += 1;
                    equation.holds.then_some(())?;
                }
                Reach::Whole if equation.result == whole(problem.target) && !self.is_solved => {
                    child.claim = Some((equation.written.to_owned(), equation.holds));
                }
                Reach::Whole => {}
            }
        }
        Some(child)
    }
}

fn most_promising(open: &mut Vec<Node>) -> Option<Node> {
    let best = (0..open.len()).min_by(|&a, &b| open[b].promise().total_cmp(&open[a].promise()))?;
    Some(open.remove(best))
}

pub fn tree_search(
    mut trial: Trial,
    specs: &[SampleSpec],
    problem: &Problem,
    max_expansions: usize,
) -> StrategyResult {
    let mut expansions = max_expansions;
    let root = Node { probability: 1.0, working: Working::new(problem), ..Node::default() };
    let (mut open, mut first_wrong) = (vec![root], None);
    while let Some(mut node) = most_promising(&mut open) {
        if let Some(expression) = answer(&node.text) {
            let query = verifier_query(expression);
            let is_taken = match trial.can_verify(&query) {
                true => {
                    trial.count_call(&query);
                    problem.verdict(Some(expression)) == Verdict::Right
                }
                false => node.is_solved,
            };
            if is_taken {
                return Ok(trial.finish_with(&node.text, Some(expression)));
            }
            first_wrong.get_or_insert(node.text);
            continue;
        }
        if let Some((expression, holds)) = node.claim.take() {
            if !trial.can_verify(&verifier_query(&expression)) {
                continue;
            }
            trial.count_call(&verifier_query(&expression));
            if !holds {
                continue;
            }
            // However unlikely it was, it has reached the target.
            (node.probability, node.is_solved) = (1.0, true);
        }
        if expansions == 0 || !(node.is_solved || trial.has_calls_left()) {
            continue;
        }
        let proposals = specs.iter().map(|spec| SampleSpec {
            sampling: spec.sampling,
            index: node.expansions * specs.len() + spec.index,
            prefix: node.text.clone(),
            one_line: true,
        });
        for sample in trial.sample(&proposals.collect::<Vec<_>>())? {
            open.extend(node.child(&sample.completion, problem, &mut trial));
        }
        (expansions, node.expansions) = (expansions - 1, node.expansions + 1);
        open.push(node);
    }
    let completion = first_wrong.unwrap_or_default();
    Ok(trial.finish_with(&completion, answer(&completion)))
}
