//! The graph as people see it: each stage once, with the state of its arms.

use indexmap::{IndexMap, IndexSet};

use super::format;
use crate::engine::{ResolvedStage, StageOutcome, StageStatus, Workflow};
use crate::pipeline::graph::Graph;

pub struct Node<'a> {
    pub name: &'a str,
    pub arms: Vec<(&'a ResolvedStage, &'a StageOutcome)>,
    /// That of the arm that is furthest from done.
    pub state: &'a StageOutcome,
    /// Such as `3 cached, 1 stale`, if the arms differ.
    pub mixed: Option<String>,
    /// Positions of other nodes.
    pub inputs: IndexSet<usize>,
}

impl Node<'_> {
    pub fn title(&self) -> String {
        match self.arms.len() {
            1 => self.name.to_owned(),
            arms => format!("{} ×{arms}", self.name),
        }
    }
}

/// `outcomes` are a plan of every stage. With `apart`, each arm is a node. Each node comes after its inputs.
pub fn outline<'a>(
    workflow: &'a Workflow,
    outcomes: &'a [StageOutcome],
    apart: bool,
) -> Vec<Node<'a>> {
    let name = |step: &'a ResolvedStage| if apart { &*step.name } else { &*step.stage.name };
    let planned: IndexMap<&str, &StageOutcome> =
        outcomes.iter().map(|outcome| (&*outcome.name, outcome)).collect();
    let mut groups: IndexMap<&str, Vec<(&ResolvedStage, &StageOutcome)>> = IndexMap::new();
    for step in &workflow.stages {
        groups.entry(name(step)).or_default().push((step, planned[&*step.name]));
    }
    let reads = |arms: &[(&'a ResolvedStage, &StageOutcome)]| {
        IndexSet::<&str>::from_iter(
            arms.iter()
                .flat_map(|(step, _)| step.wires())
                .map(|wire| name(&workflow.stages[wire.stage])),
        )
    };
    let edges = groups.values().enumerate().flat_map(|(index, arms)| {
        let groups = &groups;
        reads(arms).into_iter().filter_map(move |input| Some((index, groups.get_index_of(input)?)))
    });
    let order: IndexSet<&str> = Graph::new(groups.len(), edges)
        .order(0..groups.len())
        .into_iter()
        .map(|index| groups.keys()[index])
        .collect();
    let node = |&name: &&'a str| {
        let arms = groups[name].clone();
        let having = |status| {
            arms.iter().map(|(_, outcome)| *outcome).find(|outcome| outcome.status == status)
        };
        let state =
            having(StageStatus::Stale).or(having(StageStatus::Waiting)).unwrap_or(arms[0].1);
        let is_mixed = arms.iter().any(|(_, outcome)| outcome.status != state.status);
        let mixed = is_mixed.then(|| format::tally(arms.iter().map(|(_, outcome)| outcome.word())));
        let inputs =
            reads(&arms).into_iter().filter_map(|input| order.get_index_of(input)).collect();
        Node { name, arms, state, mixed, inputs }
    };
    order.iter().map(node).collect()
}
