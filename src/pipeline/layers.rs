//! `extends`: a file laid over others, and which of them wrote each value.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::diagnostic::{Diagnostic, YamlPath};
use super::yaml;
use crate::text::{self, suggest};

const MOST_BYTES: u64 = 16 << 20;
const MOST_FILES: usize = 32;

#[derive(Clone)]
pub struct Document {
    pub path: PathBuf,
    pub text: String,
    value: Value,
}

/// A file, and after it those that it extends, nearest first. Never empty.
pub struct Layers(Vec<Document>);

pub type Open<'a> = &'a dyn Fn(&Path) -> Result<String>;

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

impl Layers {
    /// `open` reads a file that is extended. After a mistake, all that is returned is the file that has it.
    pub fn read(path: &Path, text: String, open: Open) -> (Self, Option<Diagnostic>) {
        let mut documents: Vec<Document> = vec![];
        let mut next = Some((path.to_owned(), text));
        while let Some((path, text)) = next {
            let mut document = Document { path, text, value: Value::Null };
            let parent = yaml::parse(&document.text).and_then(|value| {
                document.value = value;
                if let Some(top) = document.value.as_object_mut() {
                    // A heading with nothing below it removes nothing.
                    top.retain(|_, value| !value.is_null());
                }
                document.parent(&documents, open)
            });
            next = match parent {
                Ok(parent) => parent,
                Err(mistake) => return (Self(vec![document]), Some(mistake)),
            };
            documents.push(document);
        }
        (Self(documents), None)
    }

    pub fn all(&self) -> &[Document] {
        &self.0
    }

    pub fn parents(&self) -> &[Document] {
        &self.0[1..]
    }

    pub fn top(&self) -> &Document {
        &self.0[0]
    }

    pub(super) fn merged(&self, mistakes: &mut Vec<Diagnostic>) -> Value {
        let values = self.0.iter().rev().map(|document| document.value.clone());
        let merged = values.reduce(|mut under, mut over| {
            refuse_idle_removals(&under, &mut over, mistakes);
            lay(&mut under, over, &YamlPath::default());
            under
        });
        merged.unwrap_or_default()
    }

    /// The file that the value at `place`, or else the nearest one above it, comes from.
    pub fn writer(&self, place: &YamlPath) -> &Document {
        let mut layers = Vec::from_iter(self.0.iter().map(|document| (document, &document.value)));
        for step in &place.0 {
            let maps = layers.iter().take_while(|(_, value)| value.is_object());
            let deeper = maps.filter_map(|(document, map)| Some((*document, map.get(step)?)));
            match Vec::from_iter(deeper) {
                deeper if deeper.is_empty() => break,
                deeper => layers = deeper,
            }
        }
        layers[0].0
    }
}

impl Document {
    fn parent(
        &self,
        children: &[Document],
        open: Open,
    ) -> Result<Option<(PathBuf, String)>, Diagnostic> {
        let (place, hint) =
            (YamlPath::default().join("extends"), "name one pipeline file, relative to this one");
        if !children.is_empty() && !self.value.is_object() {
            return Err(YamlPath::default()
                .mistake("this file is not a pipeline, and cannot be extended")
                .hint(format!(
                    "correct `extends` in {}",
                    children[children.len() - 1].path.display()
                )));
        }
        let path = match &self.value["extends"] {
            Value::Null => return Ok(None),
            Value::String(name) => self.path.with_file_name("").join(name),
            _ => return Err(place.mistake("`extends` must be a file's name").hint(hint)),
        };
        let text = open(&path).map_err(|error| place.mistake(error.to_string()).hint(hint))?;
        let full = path.canonicalize().ok();
        if full.is_some()
            && children.iter().chain([self]).any(|child| child.path.canonicalize().ok() == full)
        {
            return Err(place
                .mistake(format!("{} would extend itself: a cycle", path.display()))
                .hint("one file must stand alone, with no `extends`"));
        }
        if children.len() + 2 > MOST_FILES {
            return Err(place.mistake(format!("more than {MOST_FILES} files extend one another")));
        }
        Ok(Some((path, text)))
    }
}

/// Maps merge, anything else replaces, and a null removes, except that a parameter may be null.
fn lay(under: &mut Value, over: Value, place: &YamlPath) {
    match (under, over) {
        (Value::Object(under), Value::Object(over)) => {
            for (key, value) in over {
                let removes = value.is_null() && place.0 != ["params"];
                if !(removes && under.shift_remove(&key).is_some()) {
                    lay(under.entry(&key).or_insert(Value::Null), value, &place.join(&key));
                }
            }
        }
        (under, over) => *under = over,
    }
}

fn refuse_idle_removals(under: &Value, over: &mut Value, mistakes: &mut Vec<Diagnostic>) {
    let Some(stages) = over.get_mut("stages").and_then(Value::as_object_mut) else { return };
    stages.retain(|name, stage| {
        let is_idle = stage.is_null() && under["stages"].get(name).is_none();
        mistakes.extend(is_idle.then(|| {
            let known = under["stages"].as_object().into_iter().flat_map(|stages| stages.keys());
            let place = YamlPath::default().join("stages").join(name);
            place
                .wrong_key(format!("there is no stage `{name}` to remove"))
                .hint(suggest(name, known))
        }));
        !is_idle
    });
}
