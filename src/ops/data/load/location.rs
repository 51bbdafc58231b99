//! Finds the files that the parameter `source` names, on disk or on the Hub.

use std::io::Read;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use crate::engine::SourceResolver;
use crate::ops::prelude::*;
use crate::services::hub::{HubRepo, HubSnapshot};
use crate::text::{self, counted, quoted};

/// Globs match as they do in a shell: `*` matches neither a `/` nor a leading dot.
const SHELL_GLOB: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// The file in which a data set on the hub lists its subsets and splits.
const DATASET_CARD: &str = "README.md";

/// Reports a malformed `hf://` address, or a local path or glob that matches no file.
pub fn check_source(checker: &mut ParamChecker, source: &str) {
    if source.starts_with("hf://") {
        if HubAddress::parse(source).is_none() {
            checker.fail(
                "source",
                "this does not name files on the hub",
                "write hf://datasets/OWNER/NAME, or add files such as …/data/train-*.parquet",
            );
        }
    } else if checker.needs_files && !is_url(source) {
        check_local_source(checker, source);
    }
}

/// Reports a path or a glob that matches no file, and warns of the dangling links that it matches.
fn check_local_source(checker: &mut ParamChecker, source: &str) {
    if let Err(error) = matching_files(source, |text| checker.path("source", text)) {
        let hint = "name a file, or a glob such as data/*.jsonl; \
             a path is relative to the pipeline file, or with --set to the working directory";
        checker.fail("source", error.to_string(), hint);
        return;
    }
    let mut dangling =
        matching_paths(source, |text| checker.path("source", text)).unwrap_or_default();
    dangling.retain(|path| !path.exists());
    if let Some(first) = dangling.first() {
        let links = counted(dangling.len(), "link");
        let message = format!("it matches {links} to nothing, such as {}", first.display());
        let hint = "such links are left out; restore their files, or remove them";
        checker.warn("source", message, hint);
    }
}

pub fn is_url(source: &str) -> bool {
    source.starts_with("https://") || source.starts_with("http://")
}

/// Returns the local files that a path or a glob names, in order. `resolve` turns a path as it is
/// written in the pipeline into one that can be opened.
pub fn matching_files(source: &str, resolve: impl Fn(&str) -> PathBuf) -> Result<Vec<PathBuf>> {
    let mut files = matching_paths(source, &resolve)?;
    files.retain(|path| path.exists() && !path.is_dir());
    ensure!(!files.is_empty(), "there is no file {}", resolve(source).display());
    Ok(files)
}

/// Returns what `matching_files` does, and also the folders and the dangling links that a glob matches.
fn matching_paths(source: &str, resolve: impl Fn(&str) -> PathBuf) -> Result<Vec<PathBuf>> {
    let path = resolve(source);
    ensure!(!path.is_dir(), "{} is a folder", path.display());
    if path.exists() {
        return Ok(vec![path]);
    }
    // Only what the user wrote is a pattern, so the folder that it is relative to is escaped.
    let (base, relative) = match source.strip_prefix("~/") {
        Some(relative) => (resolve("~/"), relative),
        None => (resolve(""), source),
    };
    let pattern = Path::new(&Pattern::escape(&base.to_string_lossy())).join(relative);
    Ok(glob::glob_with(&pattern.to_string_lossy(), SHELL_GLOB)?.collect::<Result<_, _>>()?)
}

pub fn matching_hub_files<'a>(
    snapshot: &'a HubSnapshot,
    pattern: &Pattern,
) -> Result<Vec<&'a str>> {
    let files = snapshot.files.keys().map(String::as_str);
    let files: Vec<&str> = files.filter(|file| pattern.matches_with(file, SHELL_GLOB)).collect();
    ensure!(
        !files.is_empty(),
        "`{}` has no file {pattern}; it has {}",
        snapshot.repo.id,
        quoted(snapshot.files.keys().take(20))
    );
    Ok(files)
}

/// Returns a data set's README, or an empty text if it has none. The README only chooses the files,
/// so it is not part of the key.
pub fn read_dataset_card(resolver: &SourceResolver, snapshot: &HubSnapshot) -> Result<String> {
    let mut bytes = vec![];
    if snapshot.files.contains_key(DATASET_CARD) {
        let card = resolver.hub_file(DATASET_CARD.to_owned(), snapshot, DATASET_CARD)?;
        text::open(&resolver.locate(&card)?)?.read_to_end(&mut bytes)?;
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A data set on the Hub, or some of its files: `hf://datasets/OWNER/NAME[@REVISION][/FILES]`.
pub struct HubAddress {
    pub repo: HubRepo,
    pub revision: String,
    pub files: Option<Pattern>,
}

impl HubAddress {
    pub fn parse(source: &str) -> Option<Self> {
        let (owner, rest) = source.strip_prefix("hf://datasets/")?.split_once('/')?;
        // These two kinds of revision have slashes of their own.
        let revision_slashes = ["@refs/convert/", "@refs/pr/"]
            .iter()
            .any(|special| rest.find(special).is_some_and(|at| !rest[..at].contains('/')));
        let name_end = rest.match_indices('/').nth(if revision_slashes { 2 } else { 0 });
        let (name, files) =
            name_end.map_or((rest, ""), |(end, _)| (&rest[..end], &rest[end + 1..]));
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        let id = format!("{owner}/{name}");
        if !HubRepo::is_valid_id(&id) {
            return None;
        }
        let files = (!files.is_empty()).then(|| Pattern::new(files)).transpose().ok()?;
        let revision = revision.replace("%2F", "/").replace("~parquet", "refs/convert/parquet");
        Some(Self { repo: HubRepo { is_dataset: true, id }, revision, files })
    }
}
