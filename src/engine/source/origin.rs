//! Where a source comes from: as this machine knows it, and as a lock file records it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::services::hub::HubSnapshot;
use crate::store::FileStamp;

/// Where this machine gets a source. It may hold local paths and secrets.
#[derive(Clone, Serialize, Deserialize)]
pub enum Origin {
    /// A local file, with the stamp that it had when it was hashed.
    File(PathBuf, FileStamp),
    Url(String),
    /// A snapshot of a repository on the hub, and the name of the only file that the snapshot lists.
    Hub(HubSnapshot, String),
    /// A file that the lock file names, and that is not on this machine.
    Absent(PortableOrigin),
}

/// Where a file comes from, without any secret or any path of one machine. This type is part of the
/// format of lock files.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum PortableOrigin {
    Hub {
        /// The repository as the hub's URLs name it: `OWNER/NAME`, or `datasets/OWNER/NAME`.
        hub: String,
        commit: String,
        file: String,
        /// The file's name in the hub's cache.
        blob: String,
    },
    /// A file inside the project, by its path from the pipeline's folder.
    File {
        file: PathBuf,
    },
    /// A file outside the project, of which only the name is recorded.
    Outside {
        outside: String,
    },
    Url {
        url: String,
    },
}

impl PortableOrigin {
    /// Returns whether this is a local file, which cannot be downloaded.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::File { .. } | Self::Outside { .. })
    }
}

impl std::fmt::Display for PortableOrigin {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Hub { hub, file, .. } => write!(out, "{hub}/{file}"),
            Self::File { file } => file.display().fmt(out),
            Self::Outside { outside: name } | Self::Url { url: name } => name.fmt(out),
        }
    }
}
