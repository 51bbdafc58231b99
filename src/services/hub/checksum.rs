//! Checks a downloaded file against the hash that names its blob.

use std::io::Read;
use std::path::Path;

use anyhow::Result;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// Returns whether the file has the hash `blob`: the SHA-256 of a file in Git LFS, or else its id in
/// Git. Any other name cannot be checked, and gives true.
pub(super) fn has_hash(path: &Path, blob: &str) -> Result<bool> {
    let mut file = fs_err::File::open(path)?;
    let is_hex = blob.bytes().all(|byte| byte.is_ascii_hexdigit());
    let mut hasher = match blob.len() {
        64 if is_hex => Context::new(&SHA256),
        40 if is_hex => {
            let mut hasher = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            hasher.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
            hasher
        }
        _ => return Ok(true),
    };
    let mut buffer = vec![0; 1 << 18];
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    let digest: String =
        hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(digest == blob)
}
