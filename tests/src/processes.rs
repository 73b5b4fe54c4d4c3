//! Breaking a stack's processes, by the names that `Stack::processes` gives.

use std::fs;

use fairlead_host::{Daemon, Process};
use rustix::process::Signal;

use crate::{PATIENCE, Stack};

impl Stack {
    fn process(&self, name: &str) -> Process {
        let daemon = Daemon::at(self.folder().join(format!("run/{name}.pid")));
        daemon.process().unwrap_or_else(|| panic!("{name} does not run"))
    }

    /// The process, and for Postgres the one for each connection too.
    fn family(&self, name: &str) -> Vec<Process> {
        let parent = self.process(name);
        let line = format!("\nPPid:\t{}\n", parent.pid());
        let mut family = vec![parent];
        if name == "postgres" {
            family.extend(Process::all(|it| fs::read_to_string(it.join("status")).is_ok_and(|it| it.contains(&line))));
        }
        family
    }

    pub fn pid(&self, name: &str) -> u32 {
        self.process(name).pid()
    }

    /// All that the process has printed, in every life.
    pub fn log(&self, name: &str) -> String {
        fs::read_to_string(self.folder().join(format!("logs/{name}.log"))).expect("the process has a log")
    }

    /// SIGKILL. Returns once it is gone.
    pub fn kill(&self, name: &str) {
        self.family(name).iter().try_for_each(Process::kill).expect("the process can be killed");
    }

    /// SIGTERM, on which a service drains. Returns once it is gone.
    pub async fn terminate(&self, name: &str) {
        let process = self.process(name);
        process.signal(if name == "postgres" { Signal::INT } else { Signal::TERM }).expect("it takes signals");
        let ended = tokio::task::spawn_blocking(move || process.ends_within(PATIENCE)).await;
        assert!(ended.is_ok_and(|ended| ended), "{name} did not end");
    }

    pub fn freeze(&self, name: &str) {
        self.family(name).iter().try_for_each(|process| process.signal(Signal::STOP)).expect("it takes signals");
    }

    pub fn thaw(&self, name: &str) {
        self.family(name).iter().try_for_each(|process| process.signal(Signal::CONT)).expect("it takes signals");
    }

    /// Kills the process, starts it again, and waits until it is ready.
    pub async fn restart(&self, name: &str) {
        self.kill(name);
        self.start_process(name).await;
    }
}
