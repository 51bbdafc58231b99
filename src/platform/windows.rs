//! Files, processes and Ctrl-C on Windows.

use std::fs::{File, Metadata};
use std::io;
use std::os::windows::fs::{FileExt, MetadataExt, symlink_dir, symlink_file};
use std::os::windows::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::FileIdentity;

const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;

/// Makes a symlink. That needs Developer Mode, so a file gets a hard link or a copy without it.
pub fn link(target: &Path, link: &Path) -> io::Result<()> {
    let resolved = link.with_file_name(target);
    if resolved.is_dir() {
        return symlink_dir(target, link);
    }
    symlink_file(target, link)
        .or_else(|_| std::fs::hard_link(&resolved, link))
        .or_else(|_| std::fs::copy(&resolved, link).map(drop))
}

pub fn file_identity(metadata: &Metadata) -> FileIdentity {
    let split = |time: io::Result<SystemTime>| {
        let age =
            time.ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        (age.as_secs().cast_signed(), i64::from(age.subsec_nanos()))
    };
    let modified = split(metadata.modified());
    FileIdentity {
        modified,
        changed: modified.max(split(metadata.created())),
        inode: metadata.creation_time(),
    }
}

pub fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.seek_read(&mut buffer[filled..], offset + filled as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(())
}

/// Waits until a file's bytes are on the disk. A folder cannot be synced.
pub fn sync(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        Ok(())
    } else {
        fs_err::OpenOptions::new().write(true).open(path)?.sync_all()
    }
}

/// Does nothing, because a read-only file could not be replaced by renaming another.
pub fn make_read_only(_: &Path) -> io::Result<()> {
    Ok(())
}

pub fn use_ordinary_permissions(_: &mut tempfile::Builder) {}

pub fn shield_from_ctrl_c(command: &mut Command) {
    command.creation_flags(CREATE_NEW_PROCESS_GROUP);
}

pub fn fatal_signal(_: ExitStatus) -> Option<i32> {
    None
}

/// A flag that Ctrl-C sets, and that is cleared when it is read.
pub struct StopSignals(Arc<AtomicBool>);

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        let flag = Arc::default();
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&flag))?;
        Ok(Self(flag))
    }

    pub fn wait(&mut self) -> bool {
        while !self.is_repeated() {
            std::thread::sleep(Duration::from_millis(50));
        }
        true
    }

    pub fn is_repeated(&mut self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

/// A program with the processes that it starts. They outlive a tunegraph that is killed.
pub struct ProcessGroup(Option<u32>);

impl ProcessGroup {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self(None))
    }

    pub fn spawn(&mut self, command: &mut Command) -> io::Result<Child> {
        shield_from_ctrl_c(command);
        command.spawn().inspect(|child| self.0 = Some(child.id()))
    }

    pub fn kill(&mut self) {
        if let Some(id) = self.0.take() {
            let mut command = Command::new("taskkill");
            let _ = command
                .args(["/F", "/T", "/PID", &id.to_string()])
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .status();
        }
    }
}
