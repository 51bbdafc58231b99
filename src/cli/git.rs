//! Finds the git repository that holds a pipeline, and its current commit.

use std::path::{Path, PathBuf};
use std::process::Command;

/// Returns the root of the git repository that holds `file`, or the file's own folder if there is
/// none. Without a file, the search starts in the working directory.
pub fn project_root(file: Option<&Path>) -> std::io::Result<PathBuf> {
    let parent = file.and_then(Path::parent).unwrap_or(Path::new(""));
    let folder = fs_err::canonicalize(parent.join("."))?;
    let repository = folder.ancestors().find(|ancestor| is_repository_root(ancestor));
    Ok(repository.unwrap_or(&folder).to_owned())
}

pub fn is_repository_root(folder: &Path) -> bool {
    folder.join(".git").exists()
}

/// Returns the hash of `HEAD` in the repository that holds `file`, if git can tell it.
pub fn head_commit(file: &Path) -> Option<String> {
    let root = project_root(Some(file)).ok().filter(|root| is_repository_root(root))?;
    let output = Command::new("git")
        .args(["rev-parse", "--verify", "HEAD"])
        .current_dir(root)
        .output()
        .ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
