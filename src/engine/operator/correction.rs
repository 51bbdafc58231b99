//! Describes a change to an operator that affects only inputs with a certain content.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;

/// A later version of an operator, which a stage's key holds only if one of `checks` finds an input
/// that it treats differently. The other stored results stay valid.
pub struct Correction {
    pub version: u32,
    pub checks: &'static [InputCheck],
}

/// A question about the content of an input.
pub struct InputCheck {
    /// Answers are stored under this name, so a changed question needs a new one.
    pub name: &'static str,
    /// The files that the answer depends on. An input without the first of them is not checked.
    pub files: &'static [&'static str],
    /// It is given the path of each of `files` that the input has.
    pub is_affected: fn(BTreeMap<String, PathBuf>) -> Result<bool>,
}
