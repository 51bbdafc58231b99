//! Writes files atomically, so that a reader never sees a partial one.

use std::io::{self, Write};
use std::path::Path;

use tempfile::NamedTempFile;

/// Creates a temporary file in the folder of `path`, which the caller then persists as `path`.
///
/// It has ordinary permissions, because a cache or a project may be shared.
pub fn create_beside(path: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    crate::platform::use_ordinary_permissions(builder.suffix(".incomplete"));
    builder.tempfile_in(path.with_file_name("."))
}

/// Replaces the file at `path` with `bytes`, or leaves it as it was. It follows a link, and keeps
/// the file's permissions.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> io::Result<()> {
    let existing = std::fs::metadata(path).ok();
    // A pipe or a device such as /dev/stdout cannot be replaced.
    if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
        return fs_err::write(path, bytes);
    }
    let target = std::fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let replace = || {
        let mut file = create_beside(&target)?;
        file.as_file_mut().write_all(bytes.as_ref())?;
        if let Some(metadata) = existing {
            file.as_file().set_permissions(metadata.permissions())?;
        }
        file.as_file().sync_all()?;
        file.persist(&target).map(drop).map_err(|error| error.error)
    };
    replace().map_err(|error| {
        io::Error::new(error.kind(), format!("could not write {}: {error}", path.display()))
    })
}
