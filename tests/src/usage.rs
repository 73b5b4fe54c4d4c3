//! What a process uses, as /proc tells it.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// Of all of its threads.
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let mut nanoseconds = 0;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let times = fs::read_to_string(thread?.path().join("schedstat"))?;
        nanoseconds += times.split(' ').next().unwrap_or_default().parse::<u64>()?;
    }
    Ok(Duration::from_nanos(nanoseconds))
}

pub fn resident_mib(pid: u32) -> Result<f64> {
    mib(pid, "VmRSS:")
}

/// Without the pages of its program, which come in as they are first used.
pub fn heap_mib(pid: u32) -> Result<f64> {
    mib(pid, "RssAnon:")
}

pub fn peak_mib(pid: u32) -> Result<f64> {
    mib(pid, "VmHWM:")
}

fn mib(pid: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
    Ok(kib.with_context(|| format!("process {pid} has no {field}"))?.parse::<f64>()? / 1024.0)
}

pub fn open_files(pid: u32) -> Result<usize> {
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.count())
}
