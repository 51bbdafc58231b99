//! Everything that differs between operating systems. `unix` and `windows` have the same items.

mod memory;
#[cfg(unix)]
mod process_group;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

pub use self::memory::host_free_bytes;
#[cfg(windows)]
pub use self::windows::*;
#[cfg(unix)]
pub use self::{process_group::ProcessGroup, unix::*};

/// What tells one version of a file from another, besides its size. Times are seconds and nanoseconds.
#[derive(PartialEq)]
pub struct FileIdentity {
    pub modified: (i64, i64),
    /// The ctime. Windows has the later of the times of creation and of modification instead.
    pub changed: (i64, i64),
    /// The inode. Windows has the time of creation instead.
    pub inode: u64,
}
