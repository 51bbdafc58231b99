//! A stage's key, and the reason that it changed. Both come from one list of facts, so they cannot
//! disagree.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;
use serde_json::Value;

use super::workflow::InputEdge;
use super::{EXECUTION_ONLY, ResolvedStage, Source};
use crate::store::{Fact, Facts, Hash};
use crate::text::shorten;

// A parameter's name has no space outside quotes, so it cannot be taken for one of these.
const OPERATOR: &str = "the operator";
const SEED: &str = "the seed";
const SERVICE: &str = "the service";
const INPUT: &str = "input ";
const NAME: &str = "the name of ";
const ARMS: &str = "the arms of ";
const METRIC: &str = "the metric of ";
pub const SOURCE: &str = "source ";

/// All that a stage's result depends on.
pub struct KeyInputs {
    pub facts: Facts,
    /// What the user calls each input and source.
    labels: BTreeMap<String, String>,
}

impl KeyInputs {
    pub fn new(
        step: &ResolvedStage,
        sources: &[Source],
        content: impl Fn(&InputEdge) -> Hash,
    ) -> Self {
        let mut recipe = Self { facts: Facts::new(), labels: BTreeMap::new() };
        let (spec, schema) = (&step.definition.spec, step.definition.schema());
        recipe.add(OPERATOR, format!("{} version {}", spec.name, spec.version));
        for (name, value) in step.parameters.as_object().into_iter().flatten() {
            let described = &schema["properties"][name];
            if described.get(EXECUTION_ONLY).is_none() {
                // An optional parameter has no stated default, and is then null.
                recipe.add_parameter(name, value, Some(&described["default"]));
            }
        }
        if step.operator.uses_seed() {
            recipe.add(SEED, step.stage.seed);
        }
        if let Some(endpoint) = step.operator.endpoint() {
            recipe.add(SERVICE, endpoint.id);
        }
        for (port, wires) in &step.inputs {
            let is_named = spec.gathers && wires.iter().any(|wire| wire.position > 0);
            for wire in wires {
                let slot = Self::slot(port, wire);
                recipe.add_content(
                    format!("{INPUT}{slot}"),
                    content(wire),
                    format!("`{}`", wire.name),
                );
                if is_named {
                    recipe.add(&format!("{NAME}{port} {}", wire.position), &wire.title);
                }
            }
            if wires.iter().any(|wire| !wire.gathered.0.is_empty()) {
                // Their order, and their values as a table shows them.
                let arms =
                    wires.iter().map(|wire| Value::from_iter(wire.gathered.columns()).to_string());
                recipe.add(&format!("{ARMS}{port}"), Hash::of_parts(arms));
            }
        }
        for source in sources {
            recipe.add_content(format!("{SOURCE}{}", source.name), source.hash, source.label());
        }
        recipe
    }

    /// Two results with the same bytes may yet have other metrics.
    pub fn add_metrics(
        &mut self,
        step: &ResolvedStage,
        metric: impl Fn(&InputEdge, &str) -> Option<f64>,
    ) {
        let Some((port, name)) = step.operator.reads_metric() else { return };
        for wire in &step.inputs[port] {
            let fact = format!("{METRIC}{}", Self::slot(port, wire));
            self.add(&fact, Value::from(metric(wire, name)));
            self.labels.insert(fact, format!("`{}`", wire.name));
        }
    }

    fn slot(port: &str, wire: &InputEdge) -> String {
        format!("{port} {}{}", wire.position, wire.gathered)
    }

    /// Defaults are left out, so that spelling one out, or a release that adds one, changes no key.
    pub fn key(&self) -> Hash {
        let keyed = self.facts.iter().filter(|(_, fact)| !fact.is_default);
        Hash::of_parts(keyed.flat_map(|(name, fact)| [name, &fact.value]))
    }

    /// How this differs from the facts of an earlier result.
    pub fn changes(&self, before: &Facts) -> String {
        const MOST_NAMED: usize = 4;
        let names: BTreeSet<&String> = before.keys().chain(self.facts.keys()).collect();
        let keyed = |fact: Option<&Fact>| {
            fact.filter(|fact| !fact.is_default).map(|fact| fact.value.clone())
        };
        let changed = names
            .into_iter()
            .filter(|name| keyed(before.get(*name)) != keyed(self.facts.get(*name)));
        // These two follow from most other changes, and are news only when alone.
        let (following, own): (Vec<_>, Vec<_>) =
            changed.partition(|name| name.starts_with(ARMS) || name.starts_with(METRIC));
        let named = if own.is_empty() { following } else { own };
        let changes: IndexSet<String> =
            named.into_iter().map(|name| self.change(name, before)).collect();
        let mut changes = Vec::from_iter(changes);
        if self.facts.get(OPERATOR) != before.get(OPERATOR) {
            return self.change(OPERATOR, before);
        }
        if changes.len() > MOST_NAMED {
            changes[MOST_NAMED - 1] = format!("and {} more", changes.len() + 1 - MOST_NAMED);
            changes.truncate(MOST_NAMED);
        }
        changes.join(", ")
    }

    fn change(&self, name: &str, earlier: &Facts) -> String {
        let (before, now) = (earlier.get(name), self.facts.get(name));
        let has_moved =
            |(other, fact): (&String, &Fact)| other.starts_with(SOURCE) && Some(fact) == now;
        match (self.labels.get(name), before) {
            (Some(_), _) if name.starts_with(SOURCE) && earlier.iter().any(has_moved) => {
                "the source files come in another order".to_owned()
            }
            (Some(label), Some(_)) => format!("{label} changed"),
            (Some(label), None) => format!("{label} was added"),
            _ if name.starts_with(ARMS) => "the arms have another order or other names".to_owned(),
            _ if name.starts_with(INPUT) => {
                format!("an input to `{}` was removed", name.split(' ').nth(1).unwrap_or(name))
            }
            _ if name.starts_with(SOURCE) => "a source file was removed".to_owned(),
            _ => {
                let [old, new] = [before, now].map(|fact| fact.map_or("unset", |fact| &fact.value));
                let [old, new] = around_difference(old, new);
                format!("{}: {old} → {new}", name.strip_prefix("the ").unwrap_or(name))
            }
        }
    }

    fn add(&mut self, name: &str, value: impl ToString) {
        self.facts.insert(name.to_owned(), Fact { value: value.to_string(), is_default: false });
    }

    fn add_content(&mut self, name: String, hash: Hash, label: String) {
        self.add(&name, hash);
        self.labels.insert(name, label);
    }

    fn add_parameter(&mut self, name: &str, value: &Value, default: Option<&Value>) {
        let Some(map) = value.as_object().filter(|map| !map.is_empty()) else {
            let mut sorted = value.clone();
            sorted.sort_all_objects();
            self.facts.insert(
                name.to_owned(),
                Fact { value: sorted.to_string(), is_default: Some(value) == default },
            );
            return;
        };
        let defaults = default.and_then(Value::as_object).filter(|defaults| !defaults.is_empty());
        let has_same_keys = defaults.is_some_and(|defaults| {
            defaults.len() == map.len() && map.keys().all(|key| defaults.contains_key(key))
        });
        if defaults.is_some() && !has_same_keys {
            // Otherwise leaving out an entry would look the same as giving it its default.
            self.add(
                name,
                Value::from_iter(map.keys().collect::<BTreeSet<_>>().into_iter().cloned()),
            );
        }
        for (key, value) in map {
            let is_plain = !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || c == '_');
            let name = if is_plain {
                format!("{name}.{key}")
            } else {
                format!("{name}.{}", Value::from(key.as_str()))
            };
            self.add_parameter(
                &name,
                value,
                defaults.filter(|_| has_same_keys).and_then(|defaults| defaults.get(key)),
            );
        }
    }
}

/// Two long texts, cut down to where they differ.
fn around_difference(old: &str, new: &str) -> [String; 2] {
    const SHOWN: usize = 48;
    let same = old.chars().zip(new.chars()).take_while(|(old, new)| old == new).count();
    let is_short = old.chars().count().max(new.chars().count()) <= SHOWN;
    let skipped = if is_short { 0 } else { same.saturating_sub(SHOWN / 2) };
    let lead = if skipped > 0 { "…" } else { "" };
    [old, new].map(|text| {
        format!("{lead}{}", shorten(&text.chars().skip(skipped).collect::<String>(), SHOWN))
    })
}
