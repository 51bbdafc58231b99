//! Finds the files of a data set's split, by the rules of the `datasets` library.

use anyhow::{Context, Result, bail, ensure};
use glob::{MatchOptions, Pattern};
use indexmap::{IndexMap, IndexSet};

use super::HubSnapshot;
use super::dataset_card::{DataFiles, Globs, Subset};
use crate::table::read::FileFormat;
use crate::text::{quoted, quoted_few, suggest};

/// The words in the name of a file or folder that stand for each split.
const SPLIT_KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
/// These files describe a data set, and hold none of its rows.
const METADATA_FILES: [&str; 4] =
    ["config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"];
/// Where two formats have as many files, the later one here is read.
const FORMAT_PREFERENCE: [&str; 4] = ["tsv", "csv", "json", "parquet"];

/// Maps the name of each split to its files.
type Splits<'a> = IndexMap<String, Vec<&'a str>>;

impl HubSnapshot {
    /// Returns the files of `split`, in order. It may be left out if the subset has only one.
    pub fn split_files(&self, subset: &Subset, split: Option<&str>) -> Result<Vec<&str>> {
        let folder = match subset.data_dir.as_deref().map(|folder| folder.trim_matches('/')) {
            None | Some("" | ".") => String::new(),
            Some(folder) => format!("{}/", folder.trim_start_matches("./")),
        };
        let files = self.files.keys().map(String::as_str).filter(|file| file.starts_with(&folder));
        let folder = Folder { prefix: &folder, files: files.collect() };
        let splits = match &subset.data_files {
            None => folder.splits_by_name(),
            Some(DataFiles::Train(globs)) => [("train".to_owned(), folder.matching(globs)?)].into(),
            Some(DataFiles::Splits(splits)) => splits
                .iter()
                .map(|listed| Ok((listed.split.clone(), folder.matching(&listed.path)?)))
                .collect::<Result<_>>()?,
        };
        ensure!(!splits.is_empty(), no_data_message(&folder.files));
        let files = match split {
            Some(name) => splits.get(name).with_context(|| {
                format!("there is no split `{name}`; {}", suggest(name, splits.keys()))
            })?,
            None if splits.len() == 1 => &splits[0],
            None => bail!("set `split` to one of {}", quoted(splits.keys())),
        };
        ensure!(
            !files.is_empty(),
            "it has none of the files that its README.md lists for this split"
        );
        in_commonest_format(files)
    }
}

/// The files under one folder of a repository, by their whole paths.
struct Folder<'a, 'p> {
    /// The folder's path with a final slash, or nothing for the root.
    prefix: &'p str,
    files: Vec<&'a str>,
}

impl<'a> Folder<'a, '_> {
    fn matching(&self, globs: &Globs) -> Result<Vec<&'a str>> {
        let options = MatchOptions {
            case_sensitive: true,
            require_literal_separator: true,
            require_literal_leading_dot: true,
        };
        let mut found: IndexSet<&str> = IndexSet::new();
        for glob in globs.as_slice() {
            let pattern = Pattern::new(glob.trim_start_matches("./"))
                .with_context(|| format!("its README.md has the malformed glob `{glob}`"))?;
            found.extend(self.files.iter().copied().filter(|file| {
                let path = &file[self.prefix.len()..];
                pattern.matches_with(path, options) && (path == glob || !is_ignored(path))
            }));
        }
        Ok(found.into_iter().collect())
    }

    /// Applies the first rule that places any file in a split.
    fn splits_by_name(&self) -> Splits<'a> {
        let rules: [fn(&str) -> Vec<&str>; 4] = [
            |path| sharded_split(path).into_iter().collect(),
            |path| splits_named_in(path.rsplit_once('/').map_or("", |(folders, _)| folders)),
            |path| splits_named_in(file_name(path)),
            |_| vec!["train"],
        ];
        let mut splits = Splits::new();
        for rule in rules {
            for &file in &self.files {
                let path = &file[self.prefix.len()..];
                if format_of(path).is_some() && !is_ignored(path) {
                    for split in rule(path) {
                        splits.entry(split.to_owned()).or_default().push(file);
                    }
                }
            }
            if !splits.is_empty() {
                break;
            }
        }
        splits
    }
}

/// Reads the split from a path such as `data/train-00000-of-00002.parquet`.
fn sharded_split(path: &str) -> Option<&str> {
    let name = path.strip_prefix("data/").filter(|name| !name.contains('/'))?;
    let (before, after) = name.split_once("-of-")?;
    let (split, shard) = before.rsplit_once('-')?;
    let is_count = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_count(shard) && is_count(after.get(..5)?)).then_some(split)
}

/// Returns the splits for which one of the words in `text` stands.
fn splits_named_in(text: &str) -> Vec<&'static str> {
    let words = || text.split(|c: char| c.is_ascii_digit() || "/-._ ".contains(c));
    let named =
        SPLIT_KEYWORDS.iter().filter(|(_, keywords)| words().any(|word| keywords.contains(&word)));
    named.map(|(split, _)| *split).collect()
}

fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

fn is_ignored(path: &str) -> bool {
    let name = file_name(path);
    let mut folders = path.split('/').rev().skip(1);
    METADATA_FILES.contains(&name)
        || name.starts_with('.')
        || folders.any(|folder| folder.starts_with('.') || folder.starts_with("__"))
}

fn format_of(path: &str) -> Option<&'static str> {
    let format = FileFormat::from_file_name(path.strip_suffix(".gz").unwrap_or(path));
    format.ok().map(FileFormat::reader_name)
}

/// A repository may hold the same rows in two formats, and they must be read only once.
fn in_commonest_format<'a>(files: &[&'a str]) -> Result<Vec<&'a str>> {
    let in_format = |format: &str| -> Vec<&'a str> {
        files.iter().copied().filter(|file| format_of(file) == Some(format)).collect()
    };
    let commonest = FORMAT_PREFERENCE.into_iter().map(in_format).max_by_key(Vec::len);
    commonest.filter(|found| !found.is_empty()).with_context(|| no_data_message(files))
}

fn no_data_message(files: &[&str]) -> String {
    let found = if files.is_empty() { "no files".to_owned() } else { quoted_few(files) };
    format!(
        "only JSON, CSV, TSV and Parquet files are read, no loading script is run, and it has \
         {found}; use a copy of the data set in one of those formats"
    )
}
