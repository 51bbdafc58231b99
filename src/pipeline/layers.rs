//! Loads a pipeline file with the files that it `extends`, and merges them into one value.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::diagnostic::{Diagnostic, YamlPath};
use super::schema::keys_of;
use super::yaml;
use crate::text::{self, suggest};

const MAX_FILE_BYTES: u64 = 16 << 20;
/// The limit on the length of an `extends` chain.
const MAX_FILES: usize = 32;

/// One parsed pipeline file. Its text is kept so that diagnostics can quote it.
#[derive(Clone)]
pub struct PipelineFile {
    pub path: PathBuf,
    pub text: String,
    value: Value,
}

/// A pipeline file followed by the files that it extends, nearest first. It is never empty.
pub struct FileLayers(Vec<PipelineFile>);

/// A function that returns the text of the file at a path.
pub type ReadFileFn<'a> = &'a dyn Fn(&Path) -> Result<String>;

/// A file that has been read and is still to be parsed.
struct UnparsedFile {
    path: PathBuf,
    text: String,
}

/// Reads a YAML file as text, and refuses one that is too large to be a pipeline.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = vec![];
    text::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{} is over 16 MB; is it a pipeline?",
        path.display()
    );
    String::from_utf8(bytes)
        .ok()
        .with_context(|| format!("{} is not UTF-8 text; save it as UTF-8", path.display()))
}

impl FileLayers {
    /// Parses `text`, and follows its `extends` chain with `read_file`.
    ///
    /// If there is a diagnostic, the layers hold only the file that it points into.
    pub fn read(path: &Path, text: String, read_file: ReadFileFn) -> (Self, Option<Diagnostic>) {
        let mut files: Vec<PipelineFile> = vec![];
        let mut next = Some(UnparsedFile { path: path.to_owned(), text });
        while let Some(UnparsedFile { path, text }) = next {
            let mut file = PipelineFile { path, text, value: Value::Null };
            next = match file.parse().and_then(|()| file.read_parent(&files, read_file)) {
                Ok(parent) => parent,
                Err(diagnostic) => return (Self(vec![file]), Some(diagnostic)),
            };
            files.push(file);
        }
        (Self(files), None)
    }

    pub fn files(&self) -> &[PipelineFile] {
        &self.0
    }

    /// Returns the files that the top file extends, directly or not.
    pub fn parents(&self) -> &[PipelineFile] {
        &self.0[1..]
    }

    /// Returns the file that the user named, which overrides all the others.
    pub fn top(&self) -> &PipelineFile {
        &self.0[0]
    }

    /// Merges the files, starting from the one that extends no other.
    pub(super) fn merge(&self, diagnostics: &mut Vec<Diagnostic>) -> Value {
        let mut values = self.0.iter().rev().map(|file| file.value.clone());
        let mut merged = values.next().unwrap_or_default();
        for mut overlay in values {
            drop_removals_of_unknown_stages(&merged, &mut overlay, diagnostics);
            merge_into(&mut merged, overlay, &YamlPath::root());
        }
        merged
    }

    /// Returns the file that defines the value at `path`, or else the nearest value above it.
    pub fn file_defining(&self, path: &YamlPath) -> &PipelineFile {
        let mut candidates: Vec<(&PipelineFile, &Value)> =
            self.0.iter().map(|file| (file, &file.value)).collect();
        for key in &path.0 {
            // A value that is not a map replaces whatever the files below it have.
            let with_key: Vec<(&PipelineFile, &Value)> = candidates
                .iter()
                .take_while(|(_, value)| value.is_object())
                .filter_map(|(file, map)| Some((*file, map.get(key)?)))
                .collect();
            if with_key.is_empty() {
                break;
            }
            candidates = with_key;
        }
        let (topmost, _) = candidates[0];
        topmost
    }
}

impl PipelineFile {
    fn parse(&mut self) -> Result<(), Diagnostic> {
        self.value = yaml::parse(&self.text)?;
        if let Some(top_level) = self.value.as_object_mut() {
            // An empty section such as `params:` must not remove that section of the extended file.
            top_level.retain(|_, value| !value.is_null());
        }
        Ok(())
    }

    /// Reads the file that this one extends, if any. `children` are the files that led to this one.
    fn read_parent(
        &self,
        children: &[PipelineFile],
        read_file: ReadFileFn,
    ) -> Result<Option<UnparsedFile>, Diagnostic> {
        if let Some(child) = children.last()
            && !self.value.is_object()
        {
            return Err(YamlPath::root()
                .value_error("this file is not a pipeline, and cannot be extended")
                .hint(format!("correct `extends` in {}", child.path.display())));
        }
        let extends = YamlPath::root().join("extends");
        let hint = "name one pipeline file, relative to this one";
        let path = match &self.value["extends"] {
            Value::Null => return Ok(None),
            Value::String(name) => self.path.with_file_name("").join(name),
            _ => return Err(extends.value_error("`extends` must be a file's name").hint(hint)),
        };
        let text =
            read_file(&path).map_err(|error| extends.value_error(error.to_string()).hint(hint))?;
        let canonical = path.canonicalize().ok();
        let is_same_file = |file: &PipelineFile| file.path.canonicalize().ok() == canonical;
        if canonical.is_some() && children.iter().chain([self]).any(is_same_file) {
            return Err(extends
                .value_error(format!("{} would extend itself: a cycle", path.display()))
                .hint("one file must stand alone, with no `extends`"));
        }
        // The chain consists of the children, this file and its parent.
        if children.len() + 2 > MAX_FILES {
            return Err(
                extends.value_error(format!("more than {MAX_FILES} files extend one another"))
            );
        }
        Ok(Some(UnparsedFile { path, text }))
    }
}

/// Merges `overlay` into `base`. Maps are merged key by key, and any other value replaces the base.
/// A null removes its key, except directly under `params`, where null is an ordinary value.
fn merge_into(base: &mut Value, overlay: Value, path: &YamlPath) {
    match (base, overlay) {
        (Value::Object(base), Value::Object(overlay)) => {
            for (key, value) in overlay {
                let is_removal = value.is_null() && path.0 != ["params"];
                if is_removal && base.shift_remove(&key).is_some() {
                    continue;
                }
                merge_into(base.entry(&key).or_insert(Value::Null), value, &path.join(&key));
            }
        }
        (base, overlay) => *base = overlay,
    }
}

/// Reports and drops each `STAGE: null` in `overlay` that names no stage of `base`.
fn drop_removals_of_unknown_stages(
    base: &Value,
    overlay: &mut Value,
    diagnostics: &mut Vec<Diagnostic>,
) {
    let Some(stages) = overlay.get_mut("stages").and_then(Value::as_object_mut) else { return };
    stages.retain(|name, stage| {
        let removes_nothing = stage.is_null() && base["stages"].get(name).is_none();
        if removes_nothing {
            let path = YamlPath::root().join("stages").join(name);
            let message = format!("there is no stage `{name}` to remove");
            diagnostics.push(path.key_error(message).hint(suggest(name, keys_of(&base["stages"]))));
        }
        !removes_nothing
    });
}
