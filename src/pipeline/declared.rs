//! A stage as the file declares it: its own axes, the stages that it reads, and the axes that it gets from them.

use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};
use serde_json::{Map, Value};

use super::diagnostic::{Diagnostic, YamlPath};
use super::matrix::{Axis, Fan};
use super::overrides::Override;
use super::params::{Origins, Params, mentions};
use super::reference::Reference;
use crate::table::cell;
use crate::text::suggest;

/// In one pipeline, with each arm counted.
pub const MOST_STAGES: usize = 100_000;

pub struct Declared {
    pub place: YamlPath,
    /// Without `matrix`, and with `${…}` still in it.
    pub value: Value,
    pub own: Fan,
    /// What its inputs name in any of its arms.
    pub reads: IndexSet<(YamlPath, String)>,
    /// Whether its operator takes all the arms of an input at once.
    pub gathers: bool,
    /// Of the values in `matrix`.
    pub origins: Origins,
}

/// Each text under `inputs`, with its input's name and its place. `written::Stage` checks their form.
pub fn references<'a>(inputs: &'a Value, stage: &YamlPath) -> Vec<(&'a str, YamlPath, &'a str)> {
    let mut found = vec![];
    for (name, value) in inputs.as_object().into_iter().flatten() {
        let (at, items) = (stage.join("inputs").join(name), listed(value));
        found.extend(items.iter().enumerate().filter_map(|(index, item)| {
            let place = if items.len() == 1 { at.clone() } else { at.join(index) };
            Some((name.as_str(), place, item.as_str()?))
        }));
    }
    found
}

fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub fn too_many(place: &YamlPath) -> Diagnostic {
    place
        .wrong_key(format!("with its arms, the pipeline has more than {MOST_STAGES} stages"))
        .hint("every combination of values is an arm; use fewer values or axes")
}

impl Declared {
    pub fn read(
        place: YamlPath,
        mut value: Value,
        gathers: bool,
        (params, overrides): (&Params, &[Override]),
        mistakes: &mut Vec<Diagnostic>,
    ) -> Option<Self> {
        let (before, at, mut scope) = (mistakes.len(), place.join("matrix"), params.scope(vec![]));
        let matrix = value.as_object_mut().and_then(|stage| stage.shift_remove("matrix"));
        let mut matrix = matrix.unwrap_or_default();
        scope.substitute(&mut matrix, &at, mistakes);
        let matrix = match matrix {
            Value::Object(matrix) => matrix,
            Value::Null => Map::new(),
            _ => {
                let hint = "write each axis with its values: `matrix: {lr: [1e-4, 1e-3]}`";
                mistakes.push(at.mistake("`matrix` must be a map").hint(hint));
                return None;
            }
        };
        let (mut own, mut origins) = (Fan::default(), scope.origins);
        for (name, mut written) in matrix {
            if let Some(set) = Override::binding(overrides, &name) {
                written = set.value;
                origins.0.push((at.join(&name), set.origin));
            }
            match Axis::read(&name, written, at.join(&name), &origins) {
                Ok(axis) => own.0.push(Rc::new(axis)),
                Err(mistake) => mistakes.push(mistake),
            }
        }
        mistakes.extend((own.len() > MOST_STAGES).then(|| too_many(&at)));
        let reads = IndexSet::new();
        let mut declared = Self { place, value, own, reads, gathers, origins };
        if mistakes.len() == before {
            declared.find_reads(params, mistakes);
        }
        (mistakes.len() == before).then_some(declared)
    }

    /// Only its own axes can choose an input: the others are known once the inputs are.
    fn find_reads(&mut self, params: &Params, mistakes: &mut Vec<Diagnostic>) {
        let (before, named) = (mistakes.len(), mentions(&self.value["inputs"]));
        let choosing = self.own.only(|axis| named.contains(&axis));
        let size = self.value["inputs"].to_string().len().saturating_mul(choosing.len() - 1);
        mistakes.extend((size > 0).then(|| params.spend(size, &self.place).err()).flatten());
        for number in 0..choosing.len() {
            if mistakes.len() > before {
                return;
            }
            let (mut inputs, at) = (self.value["inputs"].clone(), self.place.join("inputs"));
            params.scope(choosing.bindings(number)).substitute(&mut inputs, &at, mistakes);
            let found = references(&inputs, &self.place).into_iter();
            self.reads.extend(found.map(|(_, place, text)| (place, text.to_owned())));
        }
    }

    pub fn is_gathered(&self, axis: &str) -> bool {
        let named = &self.value["gather"];
        self.gathers
            && self.own.get(axis).is_none()
            && (named.is_null() || listed(named).iter().any(|name| name == axis))
    }

    /// The axes of its inputs, less those that it fixes or gathers, and then its own.
    pub fn fan<'a>(&self, fan_of: impl Fn(&str) -> Option<&'a Fan>) -> Result<Fan, Diagnostic> {
        let mut offered: IndexMap<&str, (&Rc<Axis>, &str)> = IndexMap::new();
        for (place, text) in &self.reads {
            let Reference { stage, fixed, .. } = Reference::parse(text);
            let Some(fan) = fan_of(stage) else { continue };
            fixed.iter().try_for_each(|&fixed| check_fixed(fan, stage, fixed, place))?;
            for axis in fan.0.iter().filter(|axis| fixed.iter().all(|(name, _)| *name != axis.name))
            {
                let (name, (first, other)) =
                    (&axis.name, *offered.entry(&axis.name).or_insert((axis, stage)));
                match self.own.get(name) {
                    Some(own) if !own.is_within(axis) => {
                        let hint = "keep to its values, or give this axis another name";
                        return Err(own
                            .place
                            .mistake(format!(
                                "`{stage}` has no arm for some of these values of `{name}`"
                            ))
                            .hint(hint));
                    }
                    None if !(self.is_gathered(name)
                        || (first.is_within(axis) && axis.is_within(first))) =>
                    {
                        let hint = format!(
                            "rename one of the axes, or give this stage a `matrix` with the values of `{name}` that they share"
                        );
                        return Err(place
                            .mistake(format!(
                                "`{other}` and `{stage}` have different values for `{name}`"
                            ))
                            .hint(hint));
                    }
                    _ => {}
                }
            }
        }
        self.check_gather(&Vec::from_iter(offered.keys().copied()))?;
        let inherited = offered.iter().filter(|(name, _)| !self.is_gathered(name));
        let inherited = inherited.map(|(name, (axis, _))| self.own.get(name).unwrap_or(axis));
        let added = self.own.0.iter().filter(|axis| !offered.contains_key(&*axis.name));
        Ok(Fan(inherited.chain(added).cloned().collect()))
    }

    fn check_gather(&self, offered: &[&str]) -> Result<(), Diagnostic> {
        if self.gathers && self.value["with"].get("gather").is_some() {
            let place = self.place.join("with").join("gather");
            return Err(place
                .wrong_key("`gather` is not a parameter")
                .hint("move it out of `with`, to stand beside `op`"));
        }
        let (named, place) = (&self.value["gather"], self.place.join("gather"));
        if named.is_null() {
            return Ok(());
        } else if !self.gathers {
            let hint =
                "it runs once for each arm of its inputs; `eval.compare` and `select.best` gather";
            return Err(place.wrong_key("this operator cannot gather arms").hint(hint));
        }
        let unknown =
            listed(named).iter().map(cell::display).find(|name| !offered.contains(&&**name));
        unknown.map_or(Ok(()), |name| {
            Err(place
                .mistake(format!("no input has the axis `{name}`"))
                .hint(suggest(&name, offered)))
        })
    }
}

fn check_fixed(
    fan: &Fan,
    stage: &str,
    (name, typed): (&str, &str),
    place: &YamlPath,
) -> Result<(), Diagnostic> {
    let axis = fan.get(name).ok_or_else(|| {
        let known = fan.0.iter().map(|axis| &axis.name);
        place.mistake(format!("`{stage}` has no axis `{name}`")).hint(suggest(name, known))
    })?;
    axis.position(typed).map(drop).ok_or_else(|| {
        let known = crate::text::quoted(axis.values.keys().take(24));
        place
            .mistake(format!("`{stage}` has no arm with `{name}={typed}`"))
            .hint(format!("choose from {known}"))
    })
}
