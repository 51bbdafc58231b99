//! Files that appear only once they are whole.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// A file to be persisted as `path`. Its mode is the usual one, since a cache or a project may be shared.
pub fn beside(path: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder.suffix(".incomplete").permissions(PermissionsExt::from_mode(0o666));
    builder.tempfile_in(path.with_file_name("."))
}
