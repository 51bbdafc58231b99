//! YAML text to a checked graph of stages. Reading goes on after a mistake, to find the others.

mod declared;
pub mod diagnostic;
mod expand;
pub mod graph;
pub mod layers;
pub mod locate;
mod matrix;
pub mod overrides;
mod params;
pub mod reference;
mod resources;
pub mod schema;
pub mod written;
pub mod yaml;

use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use self::declared::Declared;
use self::diagnostic::{Diagnostic, Span, YamlPath};
use self::expand::{Common, Expansion};
use self::layers::Layers;
use self::overrides::Override;
use self::params::{Origin, Origins, Params};
use self::reference::Arm;
pub use self::reference::{NAME_RULE, is_name};
pub use self::resources::Resources;
use crate::text::suggest;

pub struct Pipeline {
    pub layers: Arc<Layers>,
    pub overrides: Vec<Override>,
    /// By their full names, in the order of the file. A stage that is too wrong to be read is `None`.
    pub stages: IndexMap<String, Option<Stage>>,
    /// The places in matrices whose values came from elsewhere.
    origins: Origins,
}

/// A stage of the file, or one arm of one.
pub struct Stage {
    /// As the file has it, with no `@AXIS=VALUE`.
    pub name: String,
    pub arm: Arm,
    pub place: YamlPath,
    pub op: String,
    pub with: Value,
    pub inputs: IndexMap<String, Vec<Link>>,
    pub seed: u64,
    pub resources: Resources,
    pub pin: Option<String>,
    origins: Origins,
}

/// One reference under `inputs`.
pub struct Link {
    pub place: YamlPath,
    pub output: Option<String>,
    /// The axes that the reference itself gives values for.
    pub fixed: Arm,
    /// The stages that it leads to, each with its values on the axes that are gathered. None, after a mistake.
    pub arms: Vec<(usize, Arm)>,
}

/// Checks `value` against `schema`, and converts it if it passes.
pub fn convert<T: DeserializeOwned>(
    schema: &Value,
    mut value: Value,
    place: &YamlPath,
    mistakes: &mut Vec<Diagnostic>,
) -> Option<T> {
    let before = mistakes.len();
    schema::check(schema, &mut value, place, mistakes);
    (mistakes.len() == before)
        .then(|| serde_json::from_value(value))?
        .map_err(|error| mistakes.push(place.wrong_key(error.to_string())))
        .ok()
}

impl Stage {
    /// Whether the value of `parameter`, or the start of it, is from this `--set`.
    pub fn takes(&self, parameter: &str, set: &Override) -> bool {
        let origin = self.origins.of(&self.place.join("with").join(parameter));
        matches!(origin, Origin::Argument(text) if text == set.text)
    }
}

impl Pipeline {
    /// `gathers` says which operators take all the arms of an input at once. `None` if there is no
    /// telling what the stages are.
    pub fn parse(
        layers: Arc<Layers>,
        overrides: &[Override],
        gathers: impl Fn(&str) -> bool,
        mistakes: &mut Vec<Diagnostic>,
    ) -> Option<Self> {
        let top = YamlPath::default();
        let mut file = read_top(layers.merged(mistakes), mistakes)?;
        let params = Params::new(file.params.unwrap_or_default(), overrides, mistakes);
        params.scope(vec![]).substitute(&mut file.seed, &top.join("seed"), mistakes);
        let seed: Option<Option<u64>> =
            convert(&schema::schema_of::<Option<u64>>(), file.seed, &top.join("seed"), mistakes);

        let mut declared = IndexMap::new();
        for (name, stage) in file.stages.unwrap_or_default() {
            let place = top.join("stages").join(&name);
            if !is_name(&name) {
                mistakes.push(
                    place.wrong_key(format!("a stage cannot be called `{name}`")).hint(NAME_RULE),
                );
            }
            let gathers = stage["op"].as_str().is_some_and(&gathers);
            // An `@` here could give two stages one full name.
            let name = name.replace('@', "\u{fffd}");
            declared.insert(
                name,
                Declared::read(place, stage, gathers, (&params, overrides), mistakes),
            );
        }
        let common = Common { params: &params, overrides, seed: seed.flatten().unwrap_or(0) };
        let stages = Expansion::new(&declared, mistakes).stages(&common, mistakes);
        mistakes
            .extend(overrides.iter().filter_map(|set| check_name(set, &declared, &params).err()));
        let origins = declared.into_values().flatten().flat_map(|stage| stage.origins.0).collect();
        Some(Self { layers, overrides: overrides.to_vec(), stages, origins: Origins(origins) })
    }

    pub fn path(&self) -> &Path {
        &self.layers.top().path
    }

    /// The `--set` that a mistake is due to, if there is one.
    pub fn blame(&self, spot: &Span) -> Option<&str> {
        let origins = self.stages.values().flatten().map(|stage| &stage.origins);
        let mut set = origins.chain([&self.origins]).flat_map(|origins| &origins.0).filter_map(
            |(place, origin)| match origin {
                Origin::Argument(text) => Some((&place.0, text.as_str())),
                Origin::File(_) => None,
            },
        );
        let found = match spot {
            Span::Value(place) => set.rfind(|(set, _)| place.0.starts_with(set)),
            Span::Key(place) => {
                set.rfind(|(set, _)| set.starts_with(&place.0) && place.0.len() > 3)
            }
            _ => None,
        };
        found.map(|(_, text)| text)
    }

    /// The folder that a path in one of a stage's parameters is relative to.
    pub fn folder_of(&self, stage: &Stage, parameter: &str) -> &Path {
        let file = match stage.origins.of(&stage.place.join("with").join(parameter)) {
            Origin::Argument(_) => None,
            Origin::File(place) => Some(&self.layers.writer(&place).path),
        };
        file.and_then(|file| file.parent()).unwrap_or(Path::new(""))
    }
}

fn read_top(mut file: Value, mistakes: &mut Vec<Diagnostic>) -> Option<written::File> {
    let (top, schema) = (YamlPath::default(), schema::schema_of::<written::File>());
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

/// Whether a `--set` names a parameter, an axis or a stage.
fn check_name(
    set: &Override,
    declared: &IndexMap<String, Option<Declared>>,
    params: &Params,
) -> Result<(), Diagnostic> {
    let name = set.path[0].as_str();
    if set.path.len() > 1 {
        let missing = || {
            set.mistake(format!("there is no stage `{name}`")).hint(suggest(name, declared.keys()))
        };
        return declared.get(name).map(drop).ok_or_else(missing);
    }
    let axes = declared.values().flatten().flat_map(|stage| &stage.own.0);
    let known =
        indexmap::IndexSet::<&str>::from_iter(params.names().chain(axes.map(|axis| &*axis.name)));
    if known.contains(name) || declared.values().any(Option::is_none) {
        return Ok(());
    }
    let hint = match name {
        "seed" => "declare `seed` under `params`, and write `seed: ${seed}`".to_owned(),
        _ => format!("{}; a stage's own values are set as STAGE.KEY", suggest(name, known)),
    };
    Err(set.mistake(format!("`params` declares no `{name}`")).hint(hint))
}
