//! Reads from Linux's own files how much memory is free.

use std::path::Path;

/// Returns how much more main memory this process can use, or `None` on systems other than Linux.
///
/// That is the least of what the machine has free, what a container's or a job's limit leaves, and
/// what `ulimit -v` leaves.
pub fn host_free_bytes() -> Option<u64> {
    let ram_kib = read_number("/proc/meminfo", "MemAvailable:")?;
    let swap_kib = read_number("/proc/meminfo", "SwapFree:")?;
    let machine = (ram_kib + swap_kib) * 1024;
    [Some(machine), address_space_left(), cgroup_memory_left()].into_iter().flatten().min()
}

/// Returns the bytes that `ulimit -v` leaves, if it is set.
fn address_space_left() -> Option<u64> {
    let mapped = read_number("/proc/self/status", "VmSize:").unwrap_or(0) * 1024;
    let limit = read_number("/proc/self/limits", "Max address space")?;
    Some(limit.saturating_sub(mapped))
}

/// Returns the bytes left under the tightest limit of this process's cgroup and its ancestors.
fn cgroup_memory_left() -> Option<u64> {
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own_cgroup = cgroups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
    let left_in = |cgroup: &Path| {
        let folder = format!("/sys/fs/cgroup{}", cgroup.display());
        let limit = read_number(&format!("{folder}/memory.max"), "")?;
        let used = read_number(&format!("{folder}/memory.stat"), "anon ")?;
        Some(limit.saturating_sub(used))
    };
    Path::new(own_cgroup).ancestors().filter_map(left_in).min()
}

/// Reads the number after `label` on the first line that starts with it.
fn read_number(path: &str, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    let after_label = text.lines().find_map(|line| line.strip_prefix(label))?;
    after_label.split_whitespace().next()?.parse().ok()
}
