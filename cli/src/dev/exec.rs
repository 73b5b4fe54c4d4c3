//! `dev exec`: this process moves into a machine's network and becomes the command.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Context;
use fairlead_host::Sandbox;

use super::folder::Folder;

pub fn find(folder: &Folder, project: &str, name: &str) -> anyhow::Result<Sandbox> {
    let machines = folder.host().machines(project);
    if let Some((sandbox, _)) = machines.iter().find(|(_, boot)| boot.name == name) {
        return Ok(sandbox.clone());
    }
    let mut names: Vec<_> = machines.into_iter().map(|(_, boot)| boot.name).collect();
    names.sort();
    anyhow::bail!("no machine {name:?} runs in project {project:?} on the host cloud; those that do: {names:?}")
}

/// Returns only if the command cannot be started, with the status that a shell would give.
pub fn run(machine: &Sandbox, words: &[OsString]) -> anyhow::Result<ExitCode> {
    machine.join_users()?;
    machine.visit().context("cannot enter the machine")?;

    let (program, arguments) = words.split_first().context("name a command")?;
    let mut command = Command::new(program);
    // No proxy can be reached from a machine.
    for proxy in ["http_proxy", "https_proxy", "all_proxy"] {
        command.env_remove(proxy).env_remove(proxy.to_uppercase());
    }
    let error = command.args(arguments).exec();
    eprintln!("error: cannot run {}: {error}", program.display());
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}
