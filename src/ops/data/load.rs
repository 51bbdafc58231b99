use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use indexmap::IndexSet;

use crate::engine::{Source, SourceResolver};
use crate::ops::prelude::*;
use crate::services::http::without_secrets;
use crate::services::hub::Repo;
use crate::table::read::{self, File, Format, Options};
use crate::text::{quoted, suggest};

const AS_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

const GZIP: &str = " gzip";
/// The columns that operators read by name.
const OWN_COLUMNS: [&str; 20] = [
    "prompt",
    "completion",
    "messages",
    "text",
    "question",
    "answer",
    "type",
    "score",
    "confidence",
    "nums",
    "target",
    "title",
    "url",
    "chosen",
    "rejected",
    "system",
    "instruction",
    "input",
    "output",
    "conversations",
];

/// Reads a table from JSON Lines, JSON, CSV, TSV or Parquet.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Load {
    /// A file, a glob, a URL, or `hf://datasets/OWNER/NAME[@REVISION]/FILES`. Unset, the table is `fallback`.
    #[schemars(extend("x-execution-only" = true))]
    source: Option<String>,
    /// Unset, each file's extension says.
    #[schemars(extend("x-execution-only" = true))]
    format: Option<Format>,
    /// Whether the files are compressed with gzip. Unset, those whose name ends in `.gz` are.
    #[schemars(extend("x-execution-only" = true))]
    gzip: Option<bool>,
    /// Leave a name such as `Question` or `ANSWER` as it is. Otherwise those of tunegraph's own columns are put in lower case.
    keep_case: bool,
    /// Old column names to new ones.
    rename: BTreeMap<String, String>,
    /// For JSON: the key that the rows are under.
    field: Option<String>,
    /// For CSV and TSV: the character between cells.
    separator: Option<char>,
    /// For CSV and TSV: the row that names the columns, counted from 1.
    #[schemars(range(min = 1))]
    header_row: Option<usize>,
    /// For CSV and TSV: columns that stay text although they look like numbers.
    text_columns: Vec<String>,
    /// For CSV and TSV: double quotes are part of the text, and do not enclose cells.
    literal_quotes: bool,
}

fn is_url(source: &str) -> bool {
    source.starts_with("https://") || source.starts_with("http://")
}

/// The files that `source` names, in order. `resolve` makes a path of some text.
fn matches(source: &str, resolve: impl Fn(&str) -> PathBuf) -> Result<Vec<PathBuf>> {
    let path = resolve(source);
    ensure!(!path.is_dir(), "{} is a folder", path.display());
    if path.exists() {
        return Ok(vec![path]);
    }
    let (folder, rest) = source.strip_prefix("~/").map_or(("", source), |rest| ("~/", rest));
    let pattern = Path::new(&Pattern::escape(&resolve(folder).to_string_lossy())).join(rest);
    let mut found =
        glob::glob_with(&pattern.to_string_lossy(), AS_A_SHELL)?.collect::<Result<Vec<_>, _>>()?;
    found.retain(|path| path.is_file());
    ensure!(!found.is_empty(), "there is no file {}", path.display());
    Ok(found)
}

/// A repository, its revision, and a pattern for its files.
fn on_hub(source: &str) -> Option<(Repo, &str, Pattern)> {
    let (owner, rest) = source.strip_prefix("hf://datasets/")?.split_once('/')?;
    let (name, files) = rest.split_once('/')?;
    let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
    let id = Some(format!("{owner}/{name}")).filter(|id| Repo::is_id(id))?;
    Some((Repo { is_dataset: true, id }, revision, Pattern::new(files).ok()?))
}

impl Load {
    /// A source counts by its place in the order and by how it is read, and not by its name.
    fn part(&self, index: usize, name: &str) -> Result<String> {
        let lower = name.to_lowercase();
        let stem = lower.strip_suffix(".gz").map(|_| &name[..name.len() - 3]);
        let format = self.format.map_or_else(|| Format::of(stem.unwrap_or(name)), Ok)?;
        let packing = if self.gzip.unwrap_or(stem.is_some()) { GZIP } else { "" };
        Ok(format!("{index} {}{packing}", format.reader()))
    }

    /// Unless another column would get the same name.
    fn lowered(&self, row: Row) -> Row {
        let lower = |name: &String| {
            let own = OWN_COLUMNS
                .into_iter()
                .find(|own| name != own && name.trim().eq_ignore_ascii_case(own))?;
            let is_alone =
                row.keys().filter(|other| other.trim().eq_ignore_ascii_case(own)).count() == 1;
            (is_alone && !self.rename.values().any(|new| new == name)).then(|| own.to_owned())
        };
        if self.keep_case || row.keys().all(|name| lower(name).is_none()) {
            return row;
        }
        let names = Vec::from_iter(row.keys().map(|name| lower(name).unwrap_or(name.clone())));
        names.into_iter().zip(row.into_values()).collect()
    }

    fn renamed(&self, row: Row) -> Row {
        let is_replaced = |name: &String| {
            self.rename.iter().any(|(old, new)| new == name && row.contains_key(old))
        };
        let names: Vec<_> = row
            .keys()
            .map(|name| self.rename.get(name).or((!is_replaced(name)).then_some(name)).cloned())
            .collect();
        names
            .into_iter()
            .zip(row.into_values())
            .filter_map(|(name, value)| Some((name?, value)))
            .collect()
    }
}

impl Operator for Load {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.load", [TABLE.optional("fallback")], [TABLE.output("data")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        if self.rename.values().collect::<BTreeSet<_>>().len() < self.rename.len() {
            checker.fail("rename", "two columns are given the same new name", "give each its own");
        }
        match self.source.as_deref() {
            None if checker.connected("fallback") == 0 => checker.fail(
                "source",
                "`source` is missing",
                "add `source:` with a file, a glob or a URL",
            ),
            Some(source) if source.starts_with("hf://") && on_hub(source).is_none() => {
                checker.fail(
                    "source",
                    "this does not name files on the hub",
                    "write hf://datasets/OWNER/NAME/FILES, such as …/data/train-*.parquet",
                );
            }
            Some(source) if checker.needs_files && !is_url(source) && on_hub(source).is_none() => {
                if let Err(error) = matches(source, |text| checker.path("source", text)) {
                    let hint = "name a file, or a glob such as data/*.jsonl; \
                         a path is relative to the pipeline file, or with --set to the working directory";
                    checker.fail("source", error.to_string(), hint);
                }
            }
            _ => {}
        }
    }

    fn sources(&self, finder: &SourceResolver) -> Result<Vec<Source>> {
        let Some(source) = self.source.as_deref() else { return Ok(vec![]) };
        if is_url(source) {
            return Ok(vec![finder.url(self.part(0, &without_secrets(source))?, source)?]);
        }
        let Some((repo, revision, pattern)) = on_hub(source) else {
            let paths =
                matches(source, |text| finder.path("source", text))?.into_iter().enumerate();
            return paths
                .map(|(index, path)| finder.file(self.part(index, &path.to_string_lossy())?, &path))
                .collect();
        };
        let snapshot = finder.snapshot(&repo, revision)?;
        let files = Vec::from_iter(
            snapshot.files.keys().filter(|file| pattern.matches_with(file, AS_A_SHELL)),
        );
        ensure!(
            !files.is_empty(),
            "`{}` has no file {pattern}; it has {}",
            repo.id,
            quoted(snapshot.files.keys().take(20))
        );
        files
            .into_iter()
            .enumerate()
            .map(|(index, file)| finder.hub_file(self.part(index, file)?, &snapshot, file))
            .collect()
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (mut writer, mut columns) = (job.writer("data")?, IndexSet::new());
        let mut is_nested = false;
        let mut sink = |row: Row| {
            is_nested = row.values().any(|value| value.is_object() || value[1].is_object());
            if self.rename.is_empty() {
                return writer.write(&self.lowered(row));
            }
            columns.extend(row.keys().cloned());
            writer.write(&self.lowered(self.renamed(row)))
        };
        if job.sources.is_empty() {
            job.table("fallback")?.rows()?.try_for_each(|row| sink(row?))?;
        }
        let options = Options {
            separator: self.separator,
            header_row: self.header_row,
            text_columns: &self.text_columns,
            literal_quotes: self.literal_quotes,
            field: self.field.as_deref(),
            rename: Some(&self.rename),
        };
        for source in job.sources {
            let format = Format::of(&source.name.trim_end_matches(GZIP).replace(' ', "."))?;
            let file = File { path: &job.locate(source)?, is_gzip: source.name.ends_with(GZIP) };
            read::read(file, format, options, &mut sink).with_context(|| source.label())?;
        }
        if let Some(old) =
            self.rename.keys().find(|old| !columns.is_empty() && !columns.contains(*old))
        {
            bail!("there is no column `{old}` to rename; {}", suggest(old, &columns));
        }
        let rows = writer.finish()?;
        if rows == 0 {
            job.note("there are no rows");
        } else if rows == 1 && is_nested && self.field.is_none() {
            job.note(
                "this is one row; if the rows are inside it, set `field`, or save them from pandas \
                 with orient=\"records\"",
            );
        }
        job.metric("rows", rows as f64);
        Ok(())
    }
}
