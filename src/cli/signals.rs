//! Listens for the signals that ask a command to stop.

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// Takes over SIGINT, SIGTERM and SIGHUP. The last is left alone if it is ignored, as under `nohup`.
pub fn stop_signals() -> std::io::Result<Signals> {
    let hangup = (is_hangup_ignored() == Some(false)).then_some(SIGHUP);
    Signals::new([SIGINT, SIGTERM].into_iter().chain(hangup))
}

/// Returns `None` on a system that does not say.
fn is_hangup_ignored() -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    Some(u64::from_str_radix(mask.trim(), 16).ok()? & (1 << (SIGHUP - 1)) != 0)
}
