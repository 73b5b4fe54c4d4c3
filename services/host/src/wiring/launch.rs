//! The service's side of a sandbox's init process.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use rustix::thread::UnshareFlags;

use super::plan::Guest;
use crate::{Process, Sandbox, init, system};

pub(super) struct Launcher {
    /// Read once: when the file is replaced, the kernel's name for it changes.
    program: PathBuf,
}

pub(super) struct Starting(Child);

pub(super) struct Running {
    init: Process,
    /// None if an earlier service started it.
    child: Option<Child>,
    /// The commands that last configured it.
    script: String,
    /// Keeps its network whole after its death. A namespace that the kernel takes apart loses its rules before its
    /// links, and would answer a balancer's connections with resets, as no machine without power does.
    network: File,
}

impl Launcher {
    pub(super) fn new() -> anyhow::Result<Self> {
        Ok(Self { program: std::env::current_exe()? })
    }

    pub(super) fn start(&self, sandbox: &Sandbox, guest: &Guest) -> anyhow::Result<Starting> {
        let folder = sandbox.folder();
        DirBuilder::new().recursive(true).mode(0o700).create(sandbox.disk())?;
        fs::remove_file(folder.join(Sandbox::WIRED)).ok();
        fs::write(folder.join(Sandbox::BOOT), serde_json::to_vec(&guest.boot)?)?;
        fs::write(folder.join(Sandbox::USER_DATA), &guest.user_data)?;

        let mut command = Command::new(&self.program);
        command.args(init::ARGUMENTS).arg(sandbox.id()).current_dir(folder).stdout(Stdio::piped());
        command.stderr(File::options().create(true).append(true).open(sandbox.console())?);
        let is_harmless = |name: &str| name == "PATH" || name.starts_with("FAIRLEAD_LOG");
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_harmless)));
        // The first child of a thread that has left its pid namespace is the new one's init.
        let spawn = || {
            system::unshare(UnshareFlags::NEWPID).context(system::NEEDS_NAMESPACES)?;
            sandbox.daemon().spawn(command).with_context(|| format!("cannot run {}", self.program.display()))
        };
        Ok(Starting(std::thread::scope(|scope| scope.spawn(spawn).join()).expect("spawning does not panic")?))
    }
}

impl Starting {
    /// Waits until the init has made its namespaces.
    pub(super) fn booted(mut self, sandbox: &Sandbox) -> anyhow::Result<Running> {
        let said = std::io::read_to_string(self.0.stdout.take().expect("it is piped"))?;
        if let Some(init) = sandbox.init().filter(|_| said == init::READY) {
            return Ok(Running {
                init,
                child: Some(self.0),
                script: String::new(),
                network: sandbox.namespace("net")?,
            });
        }
        let status = self.0.wait()?;
        anyhow::bail!("{}", if said.is_empty() { format!("its init ended with {status}") } else { said })
    }
}

impl Running {
    /// None if it has just ended.
    pub(super) fn adopted(sandbox: &Sandbox, script: String) -> Option<Self> {
        Some(Self { init: sandbox.init()?, child: None, script, network: sandbox.namespace("net").ok()? })
    }

    pub(super) fn pid(&self) -> u32 {
        self.init.pid()
    }

    pub(super) fn has_ended(&mut self) -> bool {
        let ended = self.init.ends_within(Duration::ZERO);
        if ended {
            self.child.take().map(|mut child| child.wait());
        }
        ended
    }

    /// Gives its network, which lives until that is dropped.
    pub(super) fn stop(mut self) -> std::io::Result<File> {
        if !self.has_ended() {
            self.init.kill()?;
            self.has_ended();
        }
        Ok(self.network)
    }

    /// Runs the script in the sandbox, unless that was the last one. The first lets its image start.
    pub(super) fn configure(&mut self, sandbox: &Sandbox, script: &str) -> anyhow::Result<()> {
        if self.script != script {
            sandbox.in_network(|| system::run("ip", &["-batch", "-"], script))??;
            fs::write(sandbox.folder().join(Sandbox::WIRED), script)?;
            script.clone_into(&mut self.script);
        }
        Ok(())
    }
}
