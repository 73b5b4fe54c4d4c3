//! A process that outlives whoever started it, and is found again through its pid file.
//!
//! The process holds a lock on that file as its standard input, so a pid that a crash or a reboot
//! left behind is never mistaken for a live one.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

/// How long the kernel and a dead process's children get to let go.
const LAST_WORDS: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub struct Daemon(PathBuf);

impl Daemon {
    pub fn at(pid_file: impl Into<PathBuf>) -> Self {
        Self(pid_file.into())
    }

    /// Starts the command in a session of its own, once its predecessor's children have gone too.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let lock = File::options().create(true).truncate(false).read(true).write(true).open(&self.0)?;
        let deadline = Instant::now() + LAST_WORDS;
        while lock.try_lock().is_err() {
            if Instant::now() > deadline {
                return Err(io::Error::other(format!("another process holds {}", self.0.display())));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        lock.set_len(0)?;
        // SAFETY: setsid is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let child = command.stdin(lock).spawn()?;
        fs::write(&self.0, format!("{}\n", child.id()))?;
        Ok(child)
    }

    /// None unless it runs.
    pub fn process(&self) -> Option<Process> {
        let file = File::open(&self.0).ok()?;
        let process = Process::open(io::read_to_string(&file).ok()?.trim().parse().ok()?)?;
        file.try_lock_shared().is_err().then_some(process)
    }
}

/// A handle that keeps meaning the same process when its pid is used again.
#[derive(Debug)]
pub struct Process {
    pid: u32,
    handle: OwnedFd,
}

impl Process {
    /// None if it has ended.
    pub fn open(pid: u32) -> Option<Self> {
        let handle = pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        Some(Self { pid, handle }).filter(|process| !process.ends_within(Duration::ZERO))
    }

    /// Those for whose folder under /proc `matches` holds.
    pub fn all(matches: impl Fn(&Path) -> bool) -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())));
        pids.filter(|(_, folder)| matches(folder)).filter_map(|(pid, _)| Self::open(pid)).collect()
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// An entry of its folder under /proc.
    pub fn proc(&self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.pid).into()
    }

    /// It is no error that the process has ended.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        match pidfd_send_signal(&self.handle, signal) {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    pub fn ends_within(&self, patience: Duration) -> bool {
        let timeout = Timespec::try_from(patience).ok();
        let wait = || poll(&mut [PollFd::new(&self.handle, PollFlags::IN)], timeout.as_ref());
        rustix::io::retry_on_intr(wait).is_ok_and(|ready| ready > 0)
    }

    /// Returns once it is gone.
    pub fn kill(&self) -> io::Result<()> {
        self.signal(Signal::KILL)?;
        if !self.ends_within(LAST_WORDS) {
            return Err(io::Error::other(format!("process {} does not end", self.pid)));
        }
        Ok(())
    }
}

impl From<Process> for OwnedFd {
    /// Becomes readable when the process ends.
    fn from(process: Process) -> Self {
        process.handle
    }
}
