//! A set of namespaces, held by an init process: a machine, a router, or the fabric that joins them.
//!
//! Each has a folder that says what it is, so tools reach a machine while no service runs.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::process::Signal;
use rustix::thread::move_into_link_name_space;
use serde::{Deserialize, Serialize};

use crate::daemon::{Daemon, Process};
use crate::system;

/// The host cloud's state folder.
#[derive(Clone, Debug)]
pub struct State(PathBuf);

#[derive(Clone, Debug)]
pub struct Sandbox(PathBuf);

/// What a sandbox's init is to do.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Boot {
    pub project: String,
    pub name: String,
    pub image: Image,
    /// The fabric's end of eth0, eth1 and so on.
    pub taps: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Image {
    Idle,
    Echo,
    Agent { gateway: String },
    Router,
    Fabric,
}

impl State {
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self(folder.into())
    }

    pub(crate) fn objects(&self) -> PathBuf {
        self.0.join("objects")
    }

    pub(crate) fn sandbox(&self, id: &str) -> Sandbox {
        Sandbox(self.0.join("sandboxes").join(id))
    }

    /// Holds every network's bridge and every port's filter.
    pub fn fabric(&self) -> Sandbox {
        self.sandbox("fabric")
    }

    pub fn sandboxes(&self) -> Vec<Sandbox> {
        fs::read_dir(self.0.join("sandboxes")).into_iter().flatten().flatten().map(|it| Sandbox(it.path())).collect()
    }

    /// The project's machines that run, with what they are.
    pub fn machines(&self, project: &str) -> Vec<(Sandbox, Boot)> {
        let running = self.sandboxes().into_iter().filter(|sandbox| sandbox.init().is_some());
        let described = running.filter_map(|sandbox| Some((sandbox.clone(), sandbox.boot().ok()?)));
        described.filter(|(_, boot)| boot.project == project).collect()
    }

    /// Ends every sandbox, and whatever was started in its network from outside.
    pub fn power_off(&self) -> anyhow::Result<()> {
        let networks: Vec<_> = self.sandboxes().iter().filter_map(|sandbox| sandbox.namespace("net").ok()).collect();
        // The kernel would take its time over these, the only links that the host can see.
        self.fabric().in_network(crate::wiring::leave_host_bridges).ok();
        let processes = in_networks(&networks)?;
        processes.iter().try_for_each(|process| process.signal(Signal::KILL))?;
        Ok(processes.iter().try_for_each(Process::kill)?)
    }
}

impl Sandbox {
    pub(crate) const BOOT: &str = "boot.json";
    pub(crate) const DISK: &str = "disk";
    pub(crate) const USER_DATA: &str = "user-data";
    /// Exists once its links are up, and holds the commands that last configured them.
    pub(crate) const WIRED: &str = "wired";

    pub(crate) fn at(folder: impl Into<PathBuf>) -> Self {
        Self(folder.into())
    }

    pub(crate) fn id(&self) -> String {
        self.0.file_name().unwrap_or_default().display().to_string()
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// What the machine keeps across restarts.
    pub fn disk(&self) -> PathBuf {
        self.0.join(Self::DISK)
    }

    /// What its processes print.
    pub fn console(&self) -> PathBuf {
        self.0.join("console.log")
    }

    pub fn boot(&self) -> anyhow::Result<Boot> {
        Ok(serde_json::from_slice(&fs::read(self.0.join(Self::BOOT))?)?)
    }

    pub(crate) fn daemon(&self) -> Daemon {
        Daemon::at(self.0.join("init.pid"))
    }

    /// None while it is off. Killing it ends all of the sandbox's processes.
    pub fn init(&self) -> Option<Process> {
        self.daemon().process()
    }

    /// All that run in its network.
    pub fn processes(&self) -> io::Result<Vec<Process>> {
        in_networks(&[self.namespace("net")?])
    }

    /// `kind` is as under /proc/PID/ns.
    pub fn namespace(&self, kind: &str) -> io::Result<File> {
        let init = self.init().ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "the machine is off"))?;
        File::open(init.proc("ns").join(kind))
    }

    /// Moves the calling thread into one of its namespaces.
    fn join(&self, kind: &str) -> io::Result<()> {
        Ok(move_into_link_name_space(self.namespace(kind)?.as_fd(), None)?)
    }

    /// Gives the process, which must have one thread, the privileges of the sandbox's root.
    pub fn join_users(&self) -> anyhow::Result<()> {
        if identity(&self.namespace("user")?.metadata()?) != identity(&fs::metadata("/proc/self/ns/user")?) {
            self.join("user").context("cannot enter the host cloud's user namespace")?;
        }
        Ok(())
    }

    /// Gives the process the sandbox's network and host name, and a /sys that shows them. It keeps its files.
    pub fn visit(&self) -> io::Result<()> {
        self.join("net")?;
        self.join("uts")?;
        system::own_mounts()
    }

    /// Sets one of its network's sysctls, through its own /proc: a container's is read-only.
    pub(crate) fn set_network_option(&self, name: &str, value: &str) -> anyhow::Result<()> {
        let file = self.init().context("the sandbox is off")?.proc("root/proc/sys/net").join(name);
        self.in_network(|| fs::write(file, value)).flatten().with_context(|| format!("cannot set net/{name}"))
    }

    /// Runs `work` on a thread in its network. Sockets and child processes made there stay there.
    pub fn in_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        let outcome = std::thread::scope(|scope| scope.spawn(|| self.join("net").map(|()| work())).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn identity(namespace: &fs::Metadata) -> (u64, u64) {
    (namespace.dev(), namespace.ino())
}

/// The open files keep the namespaces' numbers from being used again meanwhile.
fn in_networks(networks: &[File]) -> io::Result<Vec<Process>> {
    let wanted = networks.iter().map(|it| Ok(identity(&it.metadata()?))).collect::<io::Result<Vec<_>>>()?;
    Ok(Process::all(|folder| folder.join("ns/net").metadata().is_ok_and(|it| wanted.contains(&identity(&it)))))
}
