//! Defines the BLAKE3 hash that serves both as a content digest and as a cache key.

use std::fmt;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// A `pin` must give at least this many hexadecimal digits of a key.
pub const MIN_PIN_DIGITS: usize = 8;

/// A BLAKE3 hash. Its text is always 64 hexadecimal digits, so a hash that is read from a record
/// cannot make a path that leads out of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Hash(blake3::Hash);

impl Hash {
    /// Hashes a list of byte strings. Each is prefixed with its length, so that different lists never
    /// have the same encoding.
    pub fn of_parts<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&(part.as_ref().len() as u64).to_le_bytes()).update(part.as_ref());
        }
        Self(hasher.finalize())
    }

    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes))
    }

    pub fn of_file(path: &Path) -> io::Result<Self> {
        Ok(Self(blake3::Hasher::new().update_reader(fs_err::File::open(path)?)?.finalize()))
    }
}

impl From<&blake3::Hasher> for Hash {
    fn from(hasher: &blake3::Hasher) -> Self {
        Self(hasher.finalize())
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl TryFrom<String> for Hash {
    type Error = blake3::HexError;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        hex.parse().map(Self)
    }
}

impl From<Hash> for String {
    fn from(hash: Hash) -> Self {
        hash.to_string()
    }
}
