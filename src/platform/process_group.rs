//! Starts a program in a process group of its own, which is killed however tunegraph ends.
//!
//! The group's leader is a watchdog that waits for the end of a pipe from this process, and then
//! kills the group. The system closes that pipe even after SIGKILL. Ctrl-C does not reach the group,
//! so a training stage can still finish its step and save a checkpoint.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

/// The watchdog's script. Nothing from a pipeline is ever part of it.
const WATCHDOG: &str = "trap '' HUP INT TERM TSTP TTIN TTOU; read line; kill -s KILL 0";

/// A process group. Dropping it kills all of its processes.
pub struct ProcessGroup {
    watchdog: Child,
}

impl ProcessGroup {
    pub fn new() -> Result<Self> {
        let watchdog = Command::new("/bin/sh")
            .args(["-c", WATCHDOG])
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("/bin/sh, which cleans up after a program, cannot be started")?;
        Ok(Self { watchdog })
    }

    /// Starts `command` in the group, which the processes that it starts then join as well.
    pub fn spawn(&mut self, command: &mut Command) -> io::Result<Child> {
        command.process_group(self.watchdog.id().cast_signed()).spawn()
    }

    pub fn kill(&mut self) {
        // `wait` first closes the watchdog's standard input.
        let _ = self.watchdog.wait();
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.kill();
    }
}
