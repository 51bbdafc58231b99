//! Writes files atomically, so that a reader never sees a partial one.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// Creates a temporary file in the folder of `path`, which the caller then persists as `path`.
///
/// Its mode follows the umask, in place of tempfile's 0600, because a cache or a project may be shared.
pub fn create_beside(path: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder.suffix(".incomplete").permissions(PermissionsExt::from_mode(0o666));
    builder.tempfile_in(path.with_file_name("."))
}
