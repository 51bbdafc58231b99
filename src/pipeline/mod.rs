//! YAML text to a checked graph of stages. Reading goes on after a mistake, to find the others.

mod graph;
pub mod locate;
pub mod mistake;
pub mod overrides;
mod params;
pub mod schema;
mod written;
mod yaml;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use self::graph::Graph;
use self::mistake::{Mistake, Place, Spot};
use self::overrides::Override;
use self::params::Params;
pub use self::written::Resources;
use crate::text::{self, quoted, suggest};

const MOST_BYTES: u64 = 16 << 20;
pub const NAME_RULE: &str = "use up to 100 letters, digits, `_` and `-`, and do not start with `-`";

pub struct Pipeline {
    pub path: PathBuf,
    /// In the order of the file. A stage that is too wrong to be read is `None`.
    pub stages: IndexMap<String, Option<Stage>>,
    pub graph: Graph,
    /// The places whose value came from a `--set`, with that argument.
    set: Vec<(Place, String)>,
}

pub struct Stage {
    pub place: Place,
    pub op: String,
    pub with: Value,
    pub inputs: IndexMap<String, Vec<Link>>,
    pub seed: u64,
    pub resources: Resources,
}

/// `STAGE` or `STAGE.OUTPUT`, as an input.
pub struct Link {
    pub place: Place,
    /// `None` if there is no such stage.
    pub stage: Option<usize>,
    pub output: Option<String>,
}

/// Whether a stage or an output may be called this. Such a name is safe in a path and in a shell.
pub fn is_name(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && !name.starts_with('-')
        && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
}

pub fn split_reference(reference: &str) -> (&str, Option<&str>) {
    reference.split_once('.').map_or((reference, None), |(stage, output)| (stage, Some(output)))
}

pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = vec![];
    text::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MOST_BYTES,
        "{} is over 16 MB; is it a pipeline?",
        path.display()
    );
    String::from_utf8(bytes)
        .ok()
        .with_context(|| format!("{} is not UTF-8 text; save it as UTF-8", path.display()))
}

/// Checks `value` against `schema`, and converts it if it passes.
pub fn convert<T: DeserializeOwned>(
    schema: &Value,
    mut value: Value,
    place: &Place,
    mistakes: &mut Vec<Mistake>,
) -> Option<T> {
    let before = mistakes.len();
    schema::check(schema, &mut value, place, mistakes);
    (mistakes.len() == before)
        .then(|| serde_json::from_value(value))?
        .map_err(|error| mistakes.push(place.wrong_key(error.to_string())))
        .ok()
}

impl Pipeline {
    /// `None` if there is no telling what the stages are.
    pub fn parse(
        path: &Path,
        text: &str,
        overrides: &[Override],
        mistakes: &mut Vec<Mistake>,
    ) -> Option<Self> {
        let top = Place::default();
        let file = yaml::parse(text).map_err(|mistake| mistakes.push(mistake)).ok()?;
        let mut file = read_top(file, mistakes)?;
        let mut params = Params::new(file.params.unwrap_or_default(), overrides, mistakes);
        params.substitute(&mut file.seed, &top.join("seed"), mistakes);
        let seed: Option<Option<u64>> =
            convert(&schema::schema_of::<Option<u64>>(), file.seed, &top.join("seed"), mistakes);

        let written = file.stages.unwrap_or_default();
        let mut stages: IndexMap<String, Option<Stage>> =
            written.keys().map(|name| (name.clone(), None)).collect();
        for (index, (name, stage)) in written.into_iter().enumerate() {
            let place = top.join("stages").join(&name);
            if !is_name(&name) {
                mistakes.push(
                    place.wrong_key(format!("a stage cannot be called `{name}`")).hint(NAME_RULE),
                );
            }
            stages[index] = read_stage(
                place,
                stage,
                seed.flatten().unwrap_or(0),
                &stages,
                &mut params,
                mistakes,
            );
        }
        for set in overrides {
            mistakes.extend(apply(set, &mut stages, &mut params).err());
        }

        let links =
            |index: usize| stages[index].iter().flat_map(|stage| stage.inputs.values().flatten());
        let reads = (0..stages.len())
            .flat_map(|index| links(index).filter_map(move |link| Some((index, link.stage?))));
        let graph = Graph::new(stages.len(), reads);
        for cycle in graph.cycles() {
            let names = quoted(cycle.iter().map(|&index| stages.keys()[index].clone()));
            let link =
                links(cycle[0]).find(|link| link.stage.is_some_and(|stage| cycle.contains(&stage)));
            let message = if cycle.len() == 1 {
                format!("{names} is its own input: a cycle")
            } else {
                format!("{names} form a cycle")
            };
            mistakes.extend(link.map(|link| {
                link.place
                    .mistake(message)
                    .hint("a stage cannot depend on its own result; change one of these inputs")
            }));
        }
        Some(Self { path: path.to_owned(), stages, graph, set: params.set })
    }

    /// The `--set` that gave the value at `place`, if one did.
    pub fn set_by(&self, place: &Place) -> Option<&str> {
        self.set.iter().rfind(|(set, _)| place.0.starts_with(&set.0)).map(|(_, text)| text.as_str())
    }

    /// The `--set` that a mistake is due to, if there is one.
    pub fn blame(&self, spot: &Spot) -> Option<&str> {
        match spot {
            Spot::Value(place) => self.set_by(place),
            Spot::Key(place) => self
                .set
                .iter()
                .rfind(|(set, _)| set.0.starts_with(&place.0) && place.0.len() > 3)
                .map(|(_, text)| text.as_str()),
            _ => None,
        }
    }

    /// The folder that a path at `place` is relative to.
    pub fn folder_of(&self, place: &Place) -> &Path {
        self.path.parent().filter(|_| self.set_by(place).is_none()).unwrap_or(Path::new(""))
    }
}

fn read_top(mut file: Value, mistakes: &mut Vec<Mistake>) -> Option<written::File> {
    let (top, schema) = (Place::default(), schema::schema_of::<written::File>());
    let mut unknown = vec![];
    if let Some(file) = file.as_object_mut() {
        unknown.extend(
            file.keys()
                .filter(|key| !key.starts_with("x-") && schema["properties"].get(key).is_none())
                .cloned(),
        );
        file.retain(|key, _| schema["properties"].get(key).is_some());
    }
    for key in &unknown {
        let known = schema["properties"].as_object().into_iter().flat_map(Map::keys);
        let hint =
            format!("{} (keys that start with `x-` are free for anchors)", suggest(key, known));
        mistakes.push(top.join(key).wrong_key(format!("`{key}` is not known here")).hint(hint));
    }
    if file["stages"].as_object().is_some_and(Map::is_empty)
        || (file["stages"].is_null() && unknown.is_empty())
    {
        mistakes.push(
            top.join("stages")
                .wrong_key("the file has no stages")
                .hint("add `stages:`, and under it a name with an `op`"),
        );
        return None;
    }
    convert(&schema, file, &top, mistakes)
}

fn read_stage(
    place: Place,
    mut value: Value,
    seed: u64,
    stages: &IndexMap<String, Option<Stage>>,
    params: &mut Params,
    mistakes: &mut Vec<Mistake>,
) -> Option<Stage> {
    static SCHEMA: LazyLock<Value> = LazyLock::new(schema::schema_of::<written::Stage>);
    let before = mistakes.len();
    for key in ["inputs", "with", "seed", "resources"] {
        if let Some(value) = value.get_mut(key) {
            params.substitute(value, &place.join(key), mistakes);
        }
    }
    let substituted = mistakes.len() == before;
    let written: written::Stage =
        convert(&SCHEMA, value, &place, mistakes).filter(|_| substituted)?;

    let mut inputs = IndexMap::new();
    for (name, references) in written.inputs.unwrap_or_default() {
        let (references, at) = (references.unwrap_or_default(), place.join("inputs").join(&name));
        let links = references.iter().enumerate().map(|(index, reference)| {
            let place = if references.len() == 1 { at.clone() } else { at.join(index) };
            let (name, output) = split_reference(reference);
            let stage = stages.get_index_of(name);
            if stage.is_none() {
                mistakes.push(
                    place
                        .mistake(format!("there is no stage `{name}`"))
                        .hint(suggest(name, stages.keys())),
                );
            }
            Link { place, stage, output: output.map(str::to_owned) }
        });
        inputs.insert(name, links.collect());
    }
    let (with, resources) =
        (written.with.unwrap_or_default().into(), written.resources.unwrap_or_default());
    Some(Stage {
        place,
        op: written.op,
        with,
        inputs,
        seed: written.seed.unwrap_or(seed),
        resources,
    })
}

fn apply(
    set: &Override,
    stages: &mut IndexMap<String, Option<Stage>>,
    params: &mut Params,
) -> Result<(), Mistake> {
    let name = &set.path[0];
    if set.path.len() == 1 {
        let hint = || {
            if name == "seed" {
                return "declare `seed` under `params`, and write `seed: ${seed}`".to_owned();
            }
            format!("{}; a stage's own values are set as STAGE.KEY", suggest(name, params.names()))
        };
        let declared = params.names().any(|declared| declared == name);
        return if declared {
            Ok(())
        } else {
            Err(set.mistake(format!("`params` declares no `{name}`")).hint(hint()))
        };
    }
    if !stages.contains_key(name) {
        return Err(set
            .mistake(format!("there is no stage `{name}`"))
            .hint(suggest(name, stages.keys())));
    }
    let Some(stage) = &mut stages[name] else { return Ok(()) };
    let place = set.path[1..].iter().fold(stage.place.join("with"), |place, step| place.join(step));
    params.set.push((place, set.text.clone()));
    set.apply(&mut stage.with)
}
