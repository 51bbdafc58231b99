//! Best-first search over the lines that the model proposes.
//!
//! A line is pruned if its arithmetic is wrong, or if it uses a number that is not available. Checking a line that
//! uses up all the numbers amounts to verifying a whole expression. Such a line is therefore checked only if it
//! claims to reach the target, only once it is the most promising node, and at the cost of a verifier call.

use std::collections::HashSet;

use super::verifier_query;
use crate::model::generate::Completion;
use crate::strategies::{SampleSpec, StrategyResult, Trial};
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::equations::{NumberUsage, ReachedValues, find_equations};
use crate::tasks::countdown::expression::to_fraction;
use crate::tasks::countdown::verifier::{Verdict, extract_answer};

/// Sampling never finds a node's least likely lines, so its priority is multiplied by this at each expansion.
const EXPANSION_DECAY: f64 = 0.5;

/// A line's claim that an expression reaches the target.
struct ClaimedSolution {
    expression: String,
    is_true: bool,
}

/// A partial solution: the lines that the model has written so far.
#[derive(Default)]
struct SearchNode {
    text: String,
    tokens: usize,
    probability: f64,
    working: ReachedValues,
    /// Whether it holds a claim that proved true.
    is_solved: bool,
    /// The claim of its last line, until that has been checked.
    claim: Option<ClaimedSolution>,
    /// The next lines that have been proposed.
    proposed: HashSet<String>,
    /// The sum of the probabilities of those lines.
    explored: f64,
    expansions: usize,
}

impl SearchNode {
    /// Estimates the probability that the model writes this text and then a line that it has not yet proposed.
    fn priority(&self) -> f64 {
        self.probability
            * (1.0 - self.explored).max(1e-6)
            * EXPANSION_DECAY.powf(self.expansions as f64)
    }

    /// Returns this node with `line` added, or `None` if the line is a repeat, is unfinished, or is pruned.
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
        if extract_answer(&child.text).is_some() {
            return Some(child);
        }
        if !line.text.ends_with('\n') || child.tokens >= trial.max_new_tokens {
            return None;
        }
        for equation in find_equations(&line.text) {
            match child.working.add(&equation) {
                NumberUsage::Impossible => return None,
                NumberUsage::Partial => {
                    trial.step_checks += 1;
                    equation.is_true.then_some(())?;
                }
                NumberUsage::Complete
                    if equation.result == to_fraction(problem.target) && !self.is_solved =>
                {
                    child.claim = Some(ClaimedSolution {
                        expression: equation.left_side.to_owned(),
                        is_true: equation.is_true,
                    });
                }
                NumberUsage::Complete => {}
            }
        }
        Some(child)
    }
}

fn pop_best(open: &mut Vec<SearchNode>) -> Option<SearchNode> {
    let best =
        (0..open.len()).min_by(|&a, &b| open[b].priority().total_cmp(&open[a].priority()))?;
    Some(open.remove(best))
}

pub fn tree_search(
    mut trial: Trial,
    specs: &[SampleSpec],
    problem: &Problem,
    max_expansions: usize,
) -> StrategyResult {
    let mut expansions_left = max_expansions;
    let root = SearchNode {
        probability: 1.0,
        working: ReachedValues::new(problem),
        ..SearchNode::default()
    };
    let mut open = vec![root];
    let mut first_wrong = None;
    while let Some(mut node) = pop_best(&mut open) {
        if let Some(expression) = extract_answer(&node.text) {
            let query = verifier_query(expression);
            let is_taken = match trial.can_verify(&query) {
                true => {
                    trial.count_call(&query);
                    problem.verify(Some(expression)) == Verdict::Right
                }
                false => node.is_solved,
            };
            if is_taken {
                return Ok(trial.finish_with(&node.text, Some(expression)));
            }
            first_wrong.get_or_insert(node.text);
            continue;
        }
        if let Some(ClaimedSolution { expression, is_true }) = node.claim.take() {
            if !trial.can_verify(&verifier_query(&expression)) {
                continue;
            }
            trial.count_call(&verifier_query(&expression));
            if !is_true {
                continue;
            }
            // A node that has reached the target goes first, however unlikely it was.
            node.probability = 1.0;
            node.is_solved = true;
        }
        if expansions_left == 0 || !(node.is_solved || trial.has_calls_left()) {
            continue;
        }
        let proposals = specs.iter().map(|spec| SampleSpec {
            sampling: spec.sampling,
            index: node.expansions * specs.len() + spec.index,
            history: vec![node.text.clone()],
            one_line: true,
        });
        for sample in trial.sample(&proposals.collect::<Vec<_>>())? {
            open.extend(node.child(&sample.completion, problem, &mut trial));
        }
        expansions_left -= 1;
        node.expansions += 1;
        open.push(node);
    }
    let completion = first_wrong.unwrap_or_default();
    Ok(trial.finish_with(&completion, extract_answer(&completion)))
}
