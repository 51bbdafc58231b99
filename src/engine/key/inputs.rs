//! Lists everything that a stage's result depends on, and hashes that list into the key.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::version::operator_fact;
use crate::engine::operator::{EXECUTION_ONLY, InputEdge, InputRecords};
use crate::engine::source::Source;
use crate::engine::workflow::ResolvedStage;
use crate::store::{Hash, KeyFact, KeyFacts};

// These are the names of the facts that are not parameters, or the starts of those names. They are
// hashed into keys, so they must never change. Each has a space, which a parameter's name has only
// inside quotes, so the two cannot collide.
pub const OPERATOR: &str = "the operator";
/// This fact is not hashed. It says for which `Correction` the inputs were checked.
pub const CHECKED_FOR: &str = "the inputs were checked for";
/// This fact is not hashed. It tells when a result was made with another URL on the same host.
const ADDRESS: &str = "the service's address";
pub const MAP_ORDER: &str = "the order of keys";
const SEED: &str = "the seed";
const SERVICE: &str = "the service";
pub const INPUT_PREFIX: &str = "input ";
const NAME_PREFIX: &str = "the name of ";
pub const ARMS_PREFIX: &str = "the arms of ";
pub const METRIC_PREFIX: &str = "the metric of ";
pub const SOURCE_PREFIX: &str = "source ";

/// Everything that a stage's result depends on, as named facts.
#[derive(Clone)]
pub struct KeyInputs {
    pub facts: KeyFacts,
    /// For each fact about an input or a source, the name by which the user knows that.
    pub(super) labels: BTreeMap<String, String>,
}

impl KeyInputs {
    /// Collects all facts except metrics. `content_hash` hashes the artifact that an edge carries.
    pub fn new(
        stage: &ResolvedStage,
        sources: &[Source],
        content_hash: impl Fn(&InputEdge) -> Hash,
    ) -> Self {
        let mut inputs = Self { facts: KeyFacts::new(), labels: BTreeMap::new() };
        let spec = &stage.definition.spec;
        inputs.set_version(spec.name, stage.version());
        for (name, value) in stage.parameters.as_object().into_iter().flatten() {
            let property = &stage.definition.schema()["properties"][name];
            if property.get(EXECUTION_ONLY).is_none() {
                // The schema states no default for an optional parameter. Indexing then gives null.
                inputs.add_parameter(name, value, Some(&property["default"]));
            }
        }
        if let Some(order) = stage.operator.map_order() {
            inputs.add(MAP_ORDER, order);
        }
        if let Some(seed) = stage.seed() {
            inputs.add(SEED, seed);
        }
        if let Some(endpoint) = stage.operator.endpoint() {
            if let Some(value) = endpoint.address_hash() {
                inputs.facts.insert(ADDRESS.to_owned(), KeyFact { value, is_default: true });
            }
            inputs.add(SERVICE, endpoint.id);
        }
        for (port, edges) in &stage.inputs {
            inputs.add_input(port, edges, spec.gathers, &content_hash);
        }
        for source in sources {
            let name = format!("{SOURCE_PREFIX}{}", source.name);
            inputs.add_labelled(name, source.hash, source.label());
        }
        inputs
    }

    /// Hashes a stage's settings: all that its key covers, except its sources and the content of its inputs.
    pub fn settings_hash(stage: &ResolvedStage) -> Hash {
        Self::new(stage, &[], |_| Hash::of_bytes(&[])).key()
    }

    /// Adds the metrics that the operator reads. Two results with the same bytes may differ in them.
    pub(super) fn add_metrics(&mut self, stage: &ResolvedStage, records: &InputRecords) {
        let Some((port, metric)) = stage.operator.reads_metric() else { return };
        for edge in &stage.inputs[port] {
            let name = format!("{METRIC_PREFIX}{}", edge_id(port, edge));
            let value = Value::from(records.metrics(edge).get(metric).copied());
            self.add_labelled(name, value, format!("`{}`", edge.name));
        }
    }

    pub(super) fn set_version(&mut self, operator: &str, version: u32) {
        self.add(OPERATOR, operator_fact(operator, version));
    }

    pub(super) fn mark_checked(&mut self, correction_version: u32) {
        let fact = KeyFact { value: format!("version {correction_version}"), is_default: true };
        self.facts.insert(CHECKED_FOR.to_owned(), fact);
    }

    /// Returns whether `other` has the same key with another port or path for its service.
    pub fn differs_in_address(&self, other: &KeyFacts) -> bool {
        self.facts.get(ADDRESS).zip(other.get(ADDRESS)).is_some_and(|(own, other)| own != other)
    }

    /// Hashes the facts into the key. Defaults are left out, so the key stays the same when the
    /// user spells one out, or when a release adds a parameter.
    pub fn key(&self) -> Hash {
        hash_facts(&self.facts)
    }

    fn add(&mut self, name: &str, value: impl ToString) {
        self.facts.insert(name.to_owned(), KeyFact { value: value.to_string(), is_default: false });
    }

    fn add_labelled(&mut self, name: String, value: impl ToString, label: String) {
        self.add(&name, value);
        self.labels.insert(name, label);
    }

    /// Adds the content of each edge of one input, and whatever else the operator can see of it.
    fn add_input(
        &mut self,
        port: &str,
        edges: &[InputEdge],
        gathers: bool,
        content_hash: impl Fn(&InputEdge) -> Hash,
    ) {
        let sees_names = gathers && edges.iter().any(|edge| edge.position > 0);
        for edge in edges {
            let name = format!("{INPUT_PREFIX}{}", edge_id(port, edge));
            self.add_labelled(name, content_hash(edge), format!("`{}`", edge.name));
            if sees_names {
                self.add(&format!("{NAME_PREFIX}{port} {}", edge.position), &edge.title);
            }
        }
        if edges.iter().any(|edge| !edge.gathered.0.is_empty()) {
            // This fact covers the order of the arms, and their values as a table would show them.
            let arms =
                edges.iter().map(|edge| edge.gathered.columns().collect::<Value>().to_string());
            self.add(&format!("{ARMS_PREFIX}{port}"), Hash::of_parts(arms));
        }
    }

    /// Adds a parameter. A map becomes one fact for each entry, with a name such as `lora.rank`.
    fn add_parameter(&mut self, name: &str, value: &Value, default: Option<&Value>) {
        let Some(map) = value.as_object().filter(|map| !map.is_empty()) else {
            let mut sorted = value.clone();
            sorted.sort_all_objects();
            let fact = KeyFact { value: sorted.to_string(), is_default: Some(value) == default };
            self.facts.insert(name.to_owned(), fact);
            return;
        };
        let defaults = default.and_then(Value::as_object).filter(|defaults| !defaults.is_empty());
        let matching_defaults = defaults.filter(|defaults| {
            defaults.len() == map.len() && map.keys().all(|key| defaults.contains_key(key))
        });
        if defaults.is_some() && matching_defaults.is_none() {
            // Without this fact, leaving out an entry would look the same as giving it its default.
            let keys: BTreeSet<&String> = map.keys().collect();
            self.add(name, keys.into_iter().cloned().collect::<Value>());
        }
        for (key, value) in map {
            let is_plain = !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || c == '_');
            let entry_name = if is_plain {
                format!("{name}.{key}")
            } else {
                format!("{name}.{}", Value::from(key.as_str()))
            };
            let default = matching_defaults.and_then(|defaults| defaults.get(key));
            self.add_parameter(&entry_name, value, default);
        }
    }
}

pub(super) fn hash_facts(facts: &KeyFacts) -> Hash {
    let hashed = facts.iter().filter(|(_, fact)| !fact.is_default);
    Hash::of_parts(hashed.flat_map(|(name, fact)| [name, &fact.value]))
}

/// Identifies an edge without the name of its stage, so that renaming a stage changes no key.
fn edge_id(port: &str, edge: &InputEdge) -> String {
    format!("{port} {}{}", edge.position, edge.gathered)
}
