//! Finds the files whose bytes are part of a program's key.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use glob::{MatchOptions, Pattern};

use super::config::ProgramConfig;
use crate::engine::Source;

/// Globs match as they do in a shell: `*` matches neither a `/` nor a leading dot.
const SHELL_GLOB: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// The files of one program: its arguments that are files, and the matches of `files`.
pub struct ProgramFiles {
    config: ProgramConfig,
    folder: PathBuf,
    /// The place of `run` under `with`, which tells apart the files of a stage's programs.
    parameter: String,
    /// The names of the sources that the stage's key covers.
    hashed: HashSet<String>,
}

/// A file that a pattern matched.
pub struct MatchedFile {
    /// The path as the pipeline would write it, which is the same on every machine.
    written: PathBuf,
    path: PathBuf,
}

impl ProgramFiles {
    pub fn new(config: &ProgramConfig, folder: &Path, parameter: &str) -> Self {
        Self {
            config: config.clone(),
            folder: folder.to_owned(),
            parameter: parameter.to_owned(),
            hashed: HashSet::new(),
        }
    }

    /// Remembers that the stage's key covers `sources`.
    pub fn hashed_as(self, sources: &[Source]) -> Self {
        Self { hashed: sources.iter().map(|source| source.name.clone()).collect(), ..self }
    }

    /// Returns the path of each file by its name in the key. That name includes the file's own,
    /// since a program can see what its files are called.
    pub fn find(&self) -> Result<BTreeMap<String, PathBuf>> {
        let mut files = vec![];
        for (position, word) in self.config.run.iter().enumerate() {
            let is_from_search_path = position == 0 && !word.contains('/');
            // These paths name the program's own streams, and not files to hash.
            let is_stream = word.starts_with("/dev/std") || word.starts_with("/dev/fd/");
            let is_python_module = position > 0 && self.config.run[position - 1] == "-m";
            let module_file = format!("{}.py", word.replace('.', "/"));
            let word = if is_python_module && self.folder.join(&module_file).is_file() {
                &module_file
            } else {
                word
            };
            let path = self.folder.join(word);
            if !is_from_search_path && !is_stream && path.is_file() {
                files.push(MatchedFile { written: word.into(), path });
            }
        }
        for pattern in &self.config.files {
            files.extend(matching_files(&self.folder, pattern)?);
        }
        let name_of = |file: &MatchedFile| format!("{} {}", self.parameter, file.written.display());
        Ok(files.into_iter().map(|file| (name_of(&file), file.path)).collect())
    }

    /// Fails if there is now a file that the key does not cover. The engine notices other changes.
    pub fn ensure_none_is_new(&self) -> Result<()> {
        for (name, path) in self.find()? {
            ensure!(
                self.hashed.contains(&name),
                "{} appeared while the stage ran, so nothing was kept; run again. A file that the \
                 program writes must not match `files`, or be an argument by itself",
                path.display()
            );
        }
        Ok(())
    }
}

/// Returns the files that a path or a glob names, starting at `folder`. It is an error if there are none.
pub fn matching_files(folder: &Path, pattern: &str) -> Result<Vec<MatchedFile>> {
    let home = std::env::home_dir();
    let (base, written_base, rest) = match pattern.strip_prefix("~/").zip(home.as_deref()) {
        Some((rest, home)) => (home, "~", rest),
        None if pattern.starts_with('/') => (Path::new("/"), "/", pattern.trim_start_matches('/')),
        None => (folder, "", pattern),
    };
    let matched = |relative: &Path| MatchedFile {
        written: Path::new(written_base).join(relative),
        path: base.join(relative),
    };
    let literal = matched(Path::new(rest));
    ensure!(!literal.path.is_dir(), "{} is a folder", literal.path.display());
    if literal.path.is_file() {
        return Ok(vec![literal]);
    }
    // Only what the user wrote is a pattern, so the folder that it starts at is escaped.
    let root = fs_err::canonicalize(base.join("."))?;
    let full_pattern = Path::new(&Pattern::escape(&root.to_string_lossy())).join(rest);
    let paths = glob::glob_with(&full_pattern.to_string_lossy(), SHELL_GLOB)
        .map_err(|error| anyhow!("`{pattern}` is not a glob: {}", error.msg))?;
    let mut files = vec![];
    for path in paths {
        let path = path.with_context(|| format!("`{pattern}` cannot be searched"))?;
        if path.is_file() {
            files.push(matched(path.strip_prefix(&root)?));
        }
    }
    ensure!(!files.is_empty(), "there is no file {}", literal.path.display());
    Ok(files)
}
