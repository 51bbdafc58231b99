//! Files, processes and signals on Linux and macOS.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::FileIdentity;

pub fn link(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

pub fn file_identity(metadata: &Metadata) -> FileIdentity {
    FileIdentity {
        modified: (metadata.mtime(), metadata.mtime_nsec()),
        changed: (metadata.ctime(), metadata.ctime_nsec()),
        inode: metadata.ino(),
    }
}

pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(buffer, offset)
}

/// Waits until a file's bytes, or a folder's entries, are on the disk.
pub fn sync(path: &Path) -> io::Result<()> {
    fs_err::File::open(path)?.sync_all()
}

pub fn make_read_only(path: &Path) -> io::Result<()> {
    fs_err::set_permissions(path, PermissionsExt::from_mode(0o444))
}

/// Makes a temporary file's mode follow the umask, in place of tempfile's 0600.
pub fn use_ordinary_permissions(builder: &mut tempfile::Builder) {
    builder.permissions(PermissionsExt::from_mode(0o666));
}

/// Keeps Ctrl-C from reaching the program.
pub fn shield_from_ctrl_c(command: &mut Command) {
    command.process_group(0);
}

/// Returns the signal that killed a program, if one did.
pub fn fatal_signal(status: ExitStatus) -> Option<i32> {
    status.signal()
}

/// The signals that ask a command to stop.
pub struct StopSignals(Signals);

impl StopSignals {
    /// Takes over SIGINT, SIGTERM and SIGHUP. The last is left alone if it is ignored, as under `nohup`.
    pub fn listen() -> io::Result<Self> {
        let hangup = (is_hangup_ignored() == Some(false)).then_some(SIGHUP);
        Signals::new([SIGINT, SIGTERM].into_iter().chain(hangup)).map(Self)
    }

    /// Waits for a signal, and returns whether it is Ctrl-C's.
    pub fn wait(&mut self) -> bool {
        self.0.forever().next() == Some(SIGINT)
    }

    /// Returns whether a further signal has come since `wait`. A terminal that closes may send several
    /// hangups, so those do not count.
    pub fn is_repeated(&mut self) -> bool {
        self.0.pending().any(|signal| signal != SIGHUP)
    }
}

/// Returns whether SIGHUP is ignored, or `None` on a system without `/proc`.
fn is_hangup_ignored() -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    Some(u64::from_str_radix(mask.trim(), 16).ok()? & (1 << (SIGHUP - 1)) != 0)
}
