//! A sandbox's first process. It makes the namespaces, holds them, and runs the image.

mod agent;
mod echo;

use std::convert::Infallible;
use std::fs;
use std::io::Write;
use std::time::Duration;

use anyhow::Context;
use rustix::mount::{MountFlags, mount, mount_bind};
use rustix::thread::UnshareFlags;

use crate::{Boot, Image, Sandbox, system};

/// The arguments on which the `fairlead` program must call `run`. The sandbox's id follows, for `ps`.
pub const ARGUMENTS: [&str; 2] = ["dev", "init"];
/// What the init prints once its namespaces exist. Anything else says why they do not.
pub(crate) const READY: &str = "ready";
/// Where a sandbox finds its own folder.
const FOLDER: &str = "/run/machine";

type Work = Box<dyn FnOnce() -> anyhow::Result<Infallible>>;

/// Runs the sandbox whose folder is the working one, until it is killed.
pub fn run() -> anyhow::Result<Infallible> {
    anyhow::ensure!(std::process::id() == 1, "only the host service starts a sandbox");
    let work = boot();
    print!("{}", work.as_ref().map_or_else(|error| format!("{error:#}"), |_| READY.to_owned()));
    std::io::stdout().flush()?;
    rustix::stdio::dup2_stdout(std::io::stderr())?;
    work?()
}

fn boot() -> anyhow::Result<Work> {
    let boot = Sandbox::at(".").boot()?;
    let agent = if let Image::Agent { gateway } = &boot.image { Some(agent::Agent::prepare(gateway)?) } else { None };
    isolate(&boot.name).context(system::NEEDS_NAMESPACES)?;
    for (name, value) in settings(&boot) {
        fs::write(format!("/proc/sys/net/{name}"), value).with_context(|| format!("cannot set net/{name}"))?;
    }
    Ok(match agent {
        Some(agent) => Box::new(|| agent.supervise()),
        None if boot.image == Image::Echo => {
            let echo = echo::Echo::bind(boot.name)?;
            Box::new(|| echo.serve())
        }
        None => Box::new(|| {
            loop {
                std::thread::sleep(Duration::MAX);
            }
        }),
    })
}

/// Threads that exist already stay on the host's network.
fn isolate(name: &str) -> std::io::Result<()> {
    system::unshare(UnshareFlags::NEWNET | UnshareFlags::NEWUTS)?;
    rustix::system::sethostname(&name.as_bytes()[..name.len().min(64)])?;
    system::own_mounts()?;
    mount("proc", "/proc", "proc", system::INERT, None)?;
    mount("tmpfs", "/run", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
    fs::create_dir(FOLDER)?;
    Ok(mount_bind(".", FOLDER)?)
}

/// A new network namespace inherits some of the host's settings, which must not matter.
fn settings(boot: &Boot) -> Vec<(&'static str, &'static str)> {
    let forwards = if boot.image == Image::Router { "1" } else { "0" };
    let mut settings = vec![
        ("ipv4/ip_forward", forwards),
        ("ipv6/conf/all/forwarding", forwards),
        ("ipv4/conf/all/rp_filter", "0"),
        ("ipv4/conf/default/rp_filter", "0"),
        // The cloud gives no address twice.
        ("ipv6/conf/default/accept_dad", "0"),
    ];
    if boot.image == Image::Fabric {
        settings.extend([
            ("ipv6/conf/default/disable_ipv6", "1"),
            ("bridge/bridge-nf-call-iptables", "0"),
            ("bridge/bridge-nf-call-ip6tables", "0"),
            ("bridge/bridge-nf-call-arptables", "0"),
        ]);
    }
    settings
}
