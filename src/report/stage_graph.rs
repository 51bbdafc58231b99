//! The graph of stages as it is shown to people, with all arms of a matrix stage in one node.

use indexmap::{IndexMap, IndexSet};

use super::format;
use crate::engine::{ResolvedStage, StageOutcome, StageStatus, Workflow};
use crate::pipeline::graph::DependencyGraph;

/// One node of the displayed graph: a stage with all of its arms, or a single arm.
pub struct StageNode<'a> {
    pub name: &'a str,
    /// The arms, of which there is at least one. A stage without a matrix has exactly one.
    pub arms: Vec<ArmWithOutcome<'a>>,
    /// The outcome that stands for the node, which is that of the arm furthest from being done.
    pub outcome: &'a StageOutcome,
    /// A tally such as `3 cached, 1 stale`, if the arms differ in status.
    pub mixed_statuses: Option<String>,
    /// The indices of the nodes that this one reads.
    pub inputs: IndexSet<usize>,
}

/// One arm of a stage, with its outcome in the plan.
#[derive(Clone, Copy)]
pub struct ArmWithOutcome<'a> {
    pub stage: &'a ResolvedStage,
    pub outcome: &'a StageOutcome,
}

impl<'a> StageNode<'a> {
    fn new(name: &'a str, arms: Vec<ArmWithOutcome<'a>>, inputs: IndexSet<usize>) -> Self {
        let outcomes = || arms.iter().map(|arm| arm.outcome);
        let first_with = |status| outcomes().find(|outcome| outcome.status == status);
        let outcome = first_with(StageStatus::Stale)
            .or(first_with(StageStatus::Waiting))
            .unwrap_or(arms[0].outcome);
        let is_mixed = outcomes().any(|other| other.status != outcome.status);
        let mixed_statuses =
            is_mixed.then(|| format::tally(outcomes().map(StageOutcome::status_label)));
        Self { name, arms, outcome, mixed_statuses, inputs }
    }

    /// Returns the name, with the number of arms if there are several, as in `sft ×3`.
    pub fn title(&self) -> String {
        match self.arms.len() {
            1 => self.name.to_owned(),
            count => format!("{} ×{count}", self.name),
        }
    }
}

/// Returns the nodes in topological order. `outcomes` must be a plan of every stage. With
/// `split_arms`, each arm is a node of its own.
pub fn build_nodes<'a>(
    workflow: &'a Workflow,
    outcomes: &'a [StageOutcome],
    split_arms: bool,
) -> Vec<StageNode<'a>> {
    let node_name =
        |stage: &'a ResolvedStage| if split_arms { &*stage.name } else { &*stage.declaration.name };
    let input_names = |arms: &[ArmWithOutcome<'a>]| -> IndexSet<&'a str> {
        let edges = arms.iter().flat_map(|arm| arm.stage.input_edges());
        edges.map(|edge| node_name(&workflow.stages[edge.stage])).collect()
    };

    let outcome_by_name: IndexMap<&str, &StageOutcome> =
        outcomes.iter().map(|outcome| (&*outcome.name, outcome)).collect();
    let mut arms_by_node: IndexMap<&str, Vec<ArmWithOutcome>> = IndexMap::new();
    for stage in &workflow.stages {
        let arm = ArmWithOutcome { stage, outcome: outcome_by_name[&*stage.name] };
        arms_by_node.entry(node_name(stage)).or_default().push(arm);
    }

    let mut edges = vec![];
    for (reader, arms) in arms_by_node.values().enumerate() {
        let inputs =
            input_names(arms).into_iter().filter_map(|name| arms_by_node.get_index_of(name));
        edges.extend(inputs.map(|input| (reader, input)));
    }
    let order =
        DependencyGraph::new(arms_by_node.len(), edges).topological_order(0..arms_by_node.len());
    let sorted_names: IndexSet<&str> =
        order.into_iter().map(|index| arms_by_node.keys()[index]).collect();

    let mut nodes = vec![];
    for &name in &sorted_names {
        let arms = arms_by_node[name].clone();
        let inputs = input_names(&arms)
            .into_iter()
            .filter_map(|name| sorted_names.get_index_of(name))
            .collect();
        nodes.push(StageNode::new(name, arms, inputs));
    }
    nodes
}
