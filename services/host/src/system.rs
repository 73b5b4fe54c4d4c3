//! What the cloud needs of its host: programs, kernel features and privileges.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Context;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{Resource, Rlimit, getegid, geteuid, getrlimit, setrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::State;

/// Each with its Debian package.
const PROGRAMS: [(&str, &str); 2] = [("ip", "iproute2"), ("nft", "nftables")];

/// In a user namespace, /proc and /sys can be mounted only with the flags that the host's have.
pub(crate) const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

pub(crate) const NEEDS_NAMESPACES: &str = "the host cloud needs namespaces. Run it as root, in a container with \
    CAP_SYS_ADMIN and CAP_NET_ADMIN, or let ordinary users have them: `sudo sysctl user.max_user_namespaces=10000`, \
    and on Ubuntu `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`";

/// An ordinary user's PATH lacks the folders of the network tools.
pub(crate) fn path() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/local/sbin:/usr/sbin:/sbin");
    path
}

pub(crate) fn check() -> anyhow::Result<()> {
    let is_missing = |program| !std::env::split_paths(&path()).any(|folder| folder.join(program).exists());
    let (programs, packages): (Vec<_>, Vec<_>) = PROGRAMS.into_iter().filter(|it| is_missing(it.0)).unzip();
    anyhow::ensure!(
        programs.is_empty(),
        "cannot find {}: run `sudo apt-get install {}`",
        programs.join(", "),
        packages.join(" ")
    );
    anyhow::ensure!(
        Path::new("/proc/sys/net/bridge").exists(),
        "the kernel does not filter bridged packets: run `sudo modprobe br_netfilter`"
    );
    Ok(())
}

/// An ordinary user becomes the root of a user namespace: the fabric's, if that still runs.
pub(crate) fn become_root(state: &State) -> anyhow::Result<()> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let fabric = state.fabric();
    if fabric.init().is_some() {
        return fabric.join_users();
    }
    // Machines that outlived their fabric are cut off for good, and a new user namespace could not reach them.
    state.power_off()?;
    let (user, group) = (geteuid(), getegid());
    if user.is_root() {
        return Ok(());
    }
    let enter = || {
        unshare(UnshareFlags::NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {} 1", user.as_raw()))?;
        fs::write("/proc/self/gid_map", format!("0 {} 1", group.as_raw()))
    };
    enter().context(NEEDS_NAMESPACES)
}

/// Gives the calling thread new namespaces.
pub(crate) fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    assert!(!namespaces.contains(UnshareFlags::FILES));
    // SAFETY: only a file table of its own could make a thread's descriptors invalid.
    Ok(unsafe { unshare_unsafe(namespaces) }?)
}

/// Gives the calling thread mounts that the host does not see, with a /sys for its present network.
pub(crate) fn own_mounts() -> io::Result<()> {
    unshare(UnshareFlags::NEWNS)?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    Ok(mount("sysfs", "/sys", "sysfs", INERT | MountFlags::RDONLY, None)?)
}

/// Runs a program in the calling thread's network, and gives what it printed.
pub(crate) fn run(program: &str, arguments: &[&str], input: &str) -> anyhow::Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    let mut stdin = child.stdin.take().expect("it is piped");
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output()
    })?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    anyhow::ensure!(output.status.success(), "{program}: {}", complaints.lines().take(4).collect::<Vec<_>>().join(" "));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
