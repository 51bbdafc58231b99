//! From the stages that a file declares to one stage for each arm.

use std::collections::HashSet;
use std::sync::LazyLock;

use indexmap::IndexMap;
use serde_json::Value;

use super::declared::{Declared, MOST_STAGES, references, too_many};
use super::diagnostic::{Diagnostic, YamlPath};
use super::graph::Graph;
use super::matrix::Fan;
use super::overrides::Override;
use super::params::{Origin, Params, mentions};
use super::reference::{Arm, Reference};
use super::{Link, Stage, convert, schema, written};
use crate::text::{quoted, suggest};

pub struct Expansion<'a> {
    /// A stage that is too wrong to be read is `None`.
    declared: &'a IndexMap<String, Option<Declared>>,
    /// For each of those, if they can be told: its axes, and the position of its first arm among all stages.
    fans: Vec<Option<Fan>>,
    starts: Vec<usize>,
}

/// What every stage of a file has in common.
pub struct Common<'a> {
    pub params: &'a Params,
    pub overrides: &'a [Override],
    pub seed: u64,
}

impl<'a> Expansion<'a> {
    pub fn new(
        declared: &'a IndexMap<String, Option<Declared>>,
        mistakes: &mut Vec<Diagnostic>,
    ) -> Self {
        let graph = connect(declared, mistakes);
        let mut fans: Vec<Option<Fan>> = vec![None; declared.len()];
        let (mut total, has_axes) =
            (0usize, declared.values().flatten().any(|one| !one.own.0.is_empty()));
        for index in graph.order(0..declared.len()) {
            // With an input's axes unknown, every `${axis}` here would look like a mistake too.
            let is_knowable = !has_axes || graph.inputs(index).all(|input| fans[input].is_some());
            let Some(stage) = declared[index].as_ref().filter(|_| is_knowable) else { continue };
            let fan =
                stage.fan(|name| fans[declared.get_index_of(name)?].as_ref()).and_then(|fan| {
                    total = total.saturating_add(fan.len());
                    if total > MOST_STAGES { Err(too_many(&stage.place)) } else { Ok(fan) }
                });
            fans[index] = fan.map_err(|mistake| mistakes.push(mistake)).ok();
            if total > MOST_STAGES {
                fans.fill(None);
                break;
            }
        }
        let starts = fans.iter().scan(0, |next, fan| {
            Some(std::mem::replace(next, *next + fan.as_ref().map_or(1, Fan::len)))
        });
        let expansion = Self { declared, starts: starts.collect(), fans };
        if mistakes.is_empty() {
            expansion.refuse_unread_axes(mistakes);
        }
        expansion
    }

    fn known(&self) -> impl Iterator<Item = (&Declared, &Fan)> {
        self.declared
            .values()
            .zip(&self.fans)
            .filter_map(|(stage, fan)| stage.as_ref().zip(fan.as_ref()))
    }

    fn refuse_unread_axes(&self, mistakes: &mut Vec<Diagnostic>) {
        let mut read: HashSet<&YamlPath> = HashSet::new();
        for (stage, fan) in self.known().filter(|(_, fan)| !fan.0.is_empty()) {
            let inputs = stage.reads.iter().map(|(_, text)| Reference::parse(text).stage);
            let inputs = Vec::from_iter(
                inputs.filter_map(|name| self.fans[self.declared.get_index_of(name)?].as_ref()),
            );
            let narrowing = stage
                .own
                .0
                .iter()
                .filter(|own| inputs.iter().any(|fan| fan.get(&own.name).is_some()));
            let named = mentions(&stage.value).into_iter().filter_map(|name| fan.get(name));
            read.extend(named.chain(narrowing).map(|axis| &axis.place));
        }
        for axis in self
            .known()
            .flat_map(|(stage, _)| &stage.own.0)
            .filter(|axis| !read.contains(&axis.place))
        {
            let name = &axis.name;
            let at = if name == "seed" { "beside `op`" } else { "under `with`" };
            mistakes.push(
                axis.place
                    .wrong_key(format!(
                        "nothing reads the axis `{name}`, so its arms would all be the same"
                    ))
                    .hint(format!("use it {at}, as in `{name}: ${{{name}}}`")),
            );
        }
    }

    pub fn stages(
        &self,
        common: &Common,
        mistakes: &mut Vec<Diagnostic>,
    ) -> IndexMap<String, Option<Stage>> {
        let mut stages = IndexMap::new();
        for ((name, declared), fan) in self.declared.iter().zip(&self.fans) {
            let Some((declared, fan)) = declared.as_ref().zip(fan.as_ref()) else {
                stages.insert(name.clone(), None);
                continue;
            };
            let before = mistakes.len();
            if fan.len() > 1 {
                let size = declared.value.to_string().len().saturating_mul(fan.len());
                mistakes.extend(common.params.spend(size, &declared.place).err());
            }
            for number in 0..fan.len() {
                let stage = (mistakes.len() == before)
                    .then(|| self.arm(name, declared, (fan, number), common, mistakes));
                stages.insert(format!("{name}{}", fan.arm(number)), stage.flatten());
            }
        }
        stages
    }

    fn arm(
        &self,
        name: &str,
        declared: &Declared,
        (fan, number): (&Fan, usize),
        common: &Common,
        mistakes: &mut Vec<Diagnostic>,
    ) -> Option<Stage> {
        static SCHEMA: LazyLock<Value> = LazyLock::new(schema::schema_of::<written::Stage>);
        let (before, place, arm) = (mistakes.len(), declared.place.clone(), fan.arm(number));
        let (mut value, mut scope) =
            (declared.value.clone(), common.params.scope(fan.bindings(number)));
        for key in ["with", "seed", "resources", "pin"] {
            if let Some(value) = value.get_mut(key) {
                scope.substitute(value, &place.join(key), mistakes);
            }
        }
        let (mut origins, mut own) = (scope.origins, fan.bindings(number));
        own.retain(|(axis, _)| declared.own.get(axis).is_some());
        let mut scope = common.params.scope(own);
        if let Some(inputs) = value.get_mut("inputs") {
            scope.substitute(inputs, &place.join("inputs"), mistakes);
        }
        origins.0.extend(scope.origins.0);

        let names = value["inputs"].as_object().into_iter().flat_map(|inputs| inputs.keys());
        let mut inputs: IndexMap<String, Vec<Link>> =
            names.map(|name| (name.clone(), vec![])).collect();
        for (input, place, text) in references(&value["inputs"], &place) {
            inputs[input].push(self.link(declared, &arm, place, text));
        }
        let is_substituted = mistakes.len() == before;
        let written: written::Stage =
            convert(&SCHEMA, value, &place, mistakes).filter(|_| is_substituted)?;
        if written.pin.is_some() && !fan.0.is_empty() {
            let hint = "a key is one result; keep one arm, as in `inputs: {model: sft@lr=0.001}`";
            mistakes
                .push(place.join("pin").wrong_key("a stage with arms cannot be pinned").hint(hint));
        }

        let mut with = written.with.unwrap_or_default().into();
        for set in common.overrides.iter().filter(|set| set.path.len() > 1 && set.path[0] == name) {
            let written =
                set.path[1..].iter().fold(&declared.value["with"], |value, step| &value[step]);
            if let Some(axis) = mentions(written).into_iter().find(|name| fan.get(name).is_some()) {
                let message = format!("this value comes from the axis `{axis}`");
                mistakes.push(set.mistake(message).hint(format!("set the axis: --set {axis}=…")));
            }
            let at = set.path[1..].iter().fold(place.join("with"), |place, step| place.join(step));
            origins.0.push((at, Origin::Argument(set.text.clone())));
            mistakes.extend(set.apply(&mut with).err());
        }
        Some(Stage {
            name: name.to_owned(),
            arm,
            place,
            op: written.op,
            with,
            inputs,
            seed: written.seed.unwrap_or(common.seed),
            resources: written.resources.unwrap_or_default(),
            pin: written.pin,
            origins,
        })
    }

    fn link(&self, reader: &Declared, arm: &Arm, place: YamlPath, text: &str) -> Link {
        let Reference { stage, output, fixed } = Reference::parse(text);
        let mut link =
            Link { place, output: output.map(str::to_owned), fixed: Arm::default(), arms: vec![] };
        let Some(index) = self.declared.get_index_of(stage) else { return link };
        let Some(fan) = &self.fans[index] else { return link };
        let fixed =
            |axis: &str| fixed.iter().find(|(name, _)| *name == axis).map(|(_, typed)| *typed);
        let is_gathered = |axis: &str| fixed(axis).is_none() && reader.is_gathered(axis);
        let numbers = fan.select(|axis| {
            axis.position(fixed(&axis.name).or(arm.get(&axis.name).map(|own| &*own.label))?)
        });
        link.fixed = fan.arm(numbers[0]).only(|axis| fixed(axis).is_some());
        link.arms.extend(
            numbers
                .iter()
                .map(|&number| (self.starts[index] + number, fan.arm(number).only(is_gathered))),
        );
        link
    }
}

/// Reports the inputs that name no stage, and those that close a cycle.
fn connect(declared: &IndexMap<String, Option<Declared>>, mistakes: &mut Vec<Diagnostic>) -> Graph {
    let mut edges = vec![];
    for (index, stage) in declared.values().enumerate() {
        for (place, text) in stage.iter().flat_map(|stage| &stage.reads) {
            let name = Reference::parse(text).stage;
            match declared.get_index_of(name) {
                Some(input) => edges.push((index, input, place)),
                None => mistakes.push(
                    place
                        .mistake(format!("there is no stage `{name}`"))
                        .hint(suggest(name, declared.keys())),
                ),
            }
        }
    }
    let graph = Graph::new(declared.len(), edges.iter().map(|&(index, input, _)| (index, input)));
    for cycle in graph.cycles() {
        let names = quoted(cycle.iter().map(|&index| declared.keys()[index].clone()));
        let message = match cycle.len() {
            1 => format!("{names} is its own input: a cycle"),
            _ => format!("{names} form a cycle"),
        };
        let edge =
            edges.iter().find(|(index, input, _)| *index == cycle[0] && cycle.contains(input));
        mistakes.extend(edge.map(|(_, _, place)| {
            place
                .mistake(message)
                .hint("a stage cannot depend on its own result; change one of these inputs")
        }));
    }
    graph
}
