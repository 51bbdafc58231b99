//! Reads the subsets of a data set from `configs`, in the YAML header of its README.

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use crate::text::{quoted, suggest};

/// The subset of a data set whose README lists none.
const DEFAULT_SUBSET: &str = "default";

#[derive(Default, Deserialize)]
struct CardHeader {
    configs: Option<Vec<Subset>>,
}

/// One entry of `configs`.
#[derive(Default, Deserialize)]
pub struct Subset {
    config_name: String,
    #[serde(default)]
    default: bool,
    /// The folder that holds the subset's files.
    pub(super) data_dir: Option<String>,
    /// Without this, the names of the files say which split they are in.
    pub(super) data_files: Option<DataFiles>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "`data_files` must be a glob, a list of them, or a list of {split, path}"
)]
pub(super) enum DataFiles {
    /// The files of the only split, `train`.
    Train(Globs),
    Splits(Vec<SplitGlobs>),
}

#[derive(Deserialize)]
pub(super) struct SplitGlobs {
    pub split: String,
    pub path: Globs,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Globs {
    One(String),
    Many(Vec<String>),
}

impl Globs {
    pub fn as_slice(&self) -> &[String] {
        match self {
            Self::One(glob) => std::slice::from_ref(glob),
            Self::Many(globs) => globs,
        }
    }
}

impl Subset {
    /// Returns the subset called `name`, or else the default one. `readme` is empty if there is none.
    pub fn from_readme(readme: &str, name: Option<&str>) -> Result<Self> {
        let header: Option<CardHeader> = serde_yaml::from_str(&yaml_header(readme)).context(
            "the header of its README.md cannot be read; name the files in `source` instead",
        )?;
        let mut subsets = header.unwrap_or_default().configs.unwrap_or_default();
        if subsets.is_empty() {
            subsets.push(Self { config_name: DEFAULT_SUBSET.to_owned(), ..Self::default() });
        }
        let position = subsets.iter().position(|subset| match name {
            Some(name) => subset.config_name == name,
            None => subsets.len() == 1 || subset.default || subset.config_name == DEFAULT_SUBSET,
        });
        let names = subsets.iter().map(|subset| &subset.config_name);
        match (position, name) {
            (Some(position), _) => Ok(subsets.swap_remove(position)),
            (None, Some(name)) => bail!("there is no subset `{name}`; {}", suggest(name, names)),
            (None, None) => bail!("set `subset` to one of {}", quoted(names)),
        }
    }
}

/// Returns the lines between the two `---` at the top of a README, or nothing if it has no header.
fn yaml_header(readme: &str) -> String {
    let mut parts = readme.trim_start().lines().map(str::trim_end);
    if parts.next() != Some("---") {
        return String::new();
    }
    parts.take_while(|line| *line != "---").flat_map(|line| [line, "\n"]).collect()
}
