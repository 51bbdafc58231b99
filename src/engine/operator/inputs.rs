//! A stage's inputs: the edges that lead to it, and the results that they carry.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::spec::ArtifactKind;
use crate::pipeline::reference::Arm;
use crate::store::{Artifact, Metrics, StageRecord};

/// The edges that feed each input of a stage, by the input's name. An optional input may have none.
pub type InputEdges = BTreeMap<&'static str, Vec<InputEdge>>;

/// An edge of the graph. It carries one output of an earlier stage to an input of a later one.
pub struct InputEdge {
    /// The index of the earlier stage.
    pub stage: usize,
    pub output: String,
    pub kind: ArtifactKind,
    /// `STAGE` for a main output and otherwise `STAGE.OUTPUT`, followed by the whole matrix arm.
    pub name: String,
    /// Like `name`, but followed only by the axes that the reference in the pipeline fixes.
    pub title: String,
    /// The position, in the input's list, of the reference that this edge comes from.
    pub position: usize,
    /// The earlier stage's values on the axes that are gathered.
    pub gathered: Arm,
}

/// The results of the stages that one stage reads, by stage index. Each of its edges must have one.
pub struct InputRecords(pub HashMap<usize, Arc<StageRecord>>);

impl InputRecords {
    /// Returns the metrics of the stage that `edge` comes from.
    pub fn metrics(&self, edge: &InputEdge) -> &Metrics {
        &self.0[&edge.stage].metrics
    }

    /// Returns the artifact that `edge` carries.
    pub fn artifact(&self, edge: &InputEdge) -> &Artifact {
        &self.0[&edge.stage].outputs[&edge.output]
    }
}
