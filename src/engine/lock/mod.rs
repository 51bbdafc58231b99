//! A lock file records what a pipeline read and what it produced, so that others can reproduce it.
//!
//! `build` writes one in the types of `format`. While a lock is `active`, `sources` checks each
//! stage's sources against it, and `compare` gives each result a `verdict`.

mod active;
mod build;
mod compare;
mod earlier_version;
mod format;
mod sources;
mod verdict;

pub use self::active::{ActiveLock, LockedRunSettings};
pub use self::format::{LOCK_FILE_HEADER, LockFile};
pub use self::verdict::{LockBytesStatus, LockVerdict};
pub use super::source::PortableOrigin;
