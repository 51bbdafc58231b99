//! Resolves a pipeline's `params`, and substitutes parameters and axis values for `${name}`.

use std::cell::Cell;

use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::diagnostic::{Diagnostic, YamlPath};
use super::graph::DependencyGraph;
use super::origin::{OriginMap, ParamBinding, ValueOrigin};
use super::overrides::Override;
use crate::table::cell;
use crate::text::{quoted, suggest};

/// The limit on the bytes that substitution and matrices add to one pipeline. Without it,
/// parameters that are built on one another could double in size at each level.
const MAX_EXPANDED_BYTES: usize = 64 << 20;

/// The values of a pipeline's `params`, with `--set` applied and their own placeholders substituted.
pub struct PipelineParams {
    bindings: IndexMap<String, ParamBinding>,
    /// The running total that `MAX_EXPANDED_BYTES` limits.
    expanded_bytes: Cell<usize>,
}

/// The names that a `${name}` can refer to in one arm. An axis shadows a parameter of the same name.
pub struct SubstitutionScope<'a> {
    params: &'a PipelineParams,
    axes: Vec<(&'a str, &'a ParamBinding)>,
    /// The origins of the values that have been substituted so far.
    pub origins: OriginMap,
}

/// Returns the name in every `${name}` within `value`. The escape `$${` is skipped.
pub fn placeholder_names(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => text
            .match_indices("${")
            .filter(|(start, _)| !text[..*start].ends_with('$'))
            .filter_map(|(start, opening)| leading_name(&text[start + opening.len()..]))
            .collect(),
        Value::Array(items) => items.iter().flat_map(placeholder_names).collect(),
        Value::Object(map) => map.values().flat_map(placeholder_names).collect(),
        _ => vec![],
    }
}

/// Returns the text up to the first brace, if that brace is a closing one.
fn leading_name(text: &str) -> Option<&str> {
    let up_to_brace = text.split_inclusive(['}', '{']).next()?;
    Some(up_to_brace.strip_suffix('}')?.trim())
}

impl PipelineParams {
    /// Resolves the parameters, which may refer to one another in any order.
    pub fn new(
        declared: Map<String, Value>,
        overrides: &[Override],
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Self {
        let declared: IndexMap<String, Value> = declared.into_iter().collect();
        let path_of = |index: usize| YamlPath::root().join("params").join(&declared.keys()[index]);

        // Each parameter starts with its unsubstituted value, so that one in a cycle has a value too.
        let mut params = Self { bindings: IndexMap::new(), expanded_bytes: Cell::new(0) };
        let mut edges = vec![];
        for (index, (name, value)) in declared.iter().enumerate() {
            let origin = ValueOrigin::File(path_of(index));
            params.bindings.insert(name.clone(), ParamBinding { value: value.clone(), origin });
            for used_name in placeholder_names(value) {
                edges.extend(declared.get_index_of(used_name).map(|used| (index, used)));
            }
        }

        let graph = DependencyGraph::new(declared.len(), edges);
        for cycle in graph.cycles() {
            let names = quoted(cycle.iter().map(|&index| declared.keys()[index].clone()));
            let message = format!("the parameters form a cycle: {names}");
            let hint = "a parameter cannot be built on itself; give one of them a plain value";
            diagnostics.push(path_of(cycle[0]).value_error(message).hint(hint));
        }
        for index in graph.topological_order(0..declared.len()) {
            let overridden = Override::last_binding(overrides, &declared.keys()[index]);
            params.bindings[index] = overridden.unwrap_or_else(|| {
                let path = path_of(index);
                let mut value = declared[index].clone();
                let mut scope = params.scope(vec![]);
                scope.substitute(&mut value, &path, diagnostics);
                ParamBinding { value, origin: scope.origins.origin_of(&path) }
            });
        }
        params
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.bindings.keys().map(String::as_str)
    }

    /// Returns a scope that holds the parameters and the given axis values.
    pub fn scope<'a>(&'a self, axes: Vec<(&'a str, &'a ParamBinding)>) -> SubstitutionScope<'a> {
        SubstitutionScope { params: self, axes, origins: OriginMap::default() }
    }

    /// Counts the bytes that an expansion at `path` adds, and fails if the total is over the limit.
    pub fn count_expansion(&self, bytes: usize, path: &YamlPath) -> Result<(), Diagnostic> {
        let total = self.expanded_bytes.get().saturating_add(bytes);
        self.expanded_bytes.set(total);
        if total > MAX_EXPANDED_BYTES {
            return Err(path.value_error("the parameters and matrices expand to more than 64 MB"));
        }
        Ok(())
    }
}

impl<'a> SubstitutionScope<'a> {
    /// Replaces every `${name}` within `value`, which is at `path`. A text with an error is left as it is.
    pub fn substitute(
        &mut self,
        value: &mut Value,
        path: &YamlPath,
        diagnostics: &mut Vec<Diagnostic>,
    ) {
        match value {
            Value::String(text) if text.contains("${") => match self.interpolate(text, path) {
                Ok(expanded) => *value = expanded,
                Err(diagnostic) => diagnostics.push(diagnostic),
            },
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.substitute(item, &path.join(index), diagnostics);
                }
            }
            Value::Object(map) => {
                for (key, item) in map {
                    self.substitute(item, &path.join(key), diagnostics);
                }
            }
            _ => {}
        }
    }

    fn look_up(&self, name: &str, path: &YamlPath) -> Result<&'a ParamBinding, Diagnostic> {
        let axis = self.axes.iter().find(|(axis, _)| *axis == name).map(|(_, binding)| *binding);
        if let Some(binding) = axis.or(self.params.bindings.get(name)) {
            return Ok(binding);
        }
        let axis_names = self.axes.iter().map(|(axis, _)| *axis);
        let known: Vec<&str> = axis_names.chain(self.params.names()).collect();
        let hint = if known.is_empty() {
            "declare it under `params`, or write `$${` for a literal `${`".to_owned()
        } else {
            suggest(name, known)
        };
        Err(path.value_error(format!("there is no parameter `{name}`")).hint(hint))
    }

    /// Substitutes the placeholders of one text. A text that is nothing but one placeholder becomes
    /// that value with its own type, and any other stays a text.
    fn interpolate(&mut self, text: &str, path: &YamlPath) -> Result<Value, Diagnostic> {
        let mut expanded = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${") {
            expanded.push_str(before);
            if before.ends_with('$') {
                // This is the escape `$${`, and its first `$` has just been copied.
                expanded.push('{');
                rest = after;
                continue;
            }
            let (name, after) = after.split_once('}').ok_or_else(|| {
                path.value_error("`${` is never closed").hint("write `$${` for a literal `${`")
            })?;
            let ParamBinding { value, origin } = self.look_up(name.trim(), path)?;
            // Once the limit is passed, fail without formatting another value that may be huge.
            self.params.count_expansion(0, path)?;
            let value_text = cell::display(value);
            self.params.count_expansion(value_text.len(), path)?;

            let starts_the_text = rest.len() == text.len() && before.is_empty();
            if starts_the_text {
                self.origins.insert(path.clone(), origin.clone());
                if after.is_empty() {
                    return Ok(value.clone());
                }
            }
            if value.is_null() {
                let message = format!("`{name}` is null, which cannot be spliced in");
                let hint = "give it a value, such as \"\" for no text";
                return Err(path.value_error(message).hint(hint));
            }
            // A list or a map is spliced in as JSON, which Jinja reads too.
            expanded.push_str(&value_text);
            rest = after;
        }
        Ok((expanded + rest).into())
    }
}
