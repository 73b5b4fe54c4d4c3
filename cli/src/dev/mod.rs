//! A whole stack on this machine.

mod discard;
mod exec;
mod folder;
mod forward;
mod postgres;
mod stack;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Context;
use fairlead_proto::fields;

use self::folder::Folder;
use crate::connection::{Connection, Endpoint};
use crate::output;

/// The project that `dev up` creates.
const PROJECT: &str = "dev";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a private Postgres and whichever services are not running
    Up(stack::Up),
    /// Stop every process and machine
    Down {
        /// Delete the stack's data too
        #[arg(long)]
        wipe: bool,
    },
    /// Print the variables that point a client at the stack, for `eval`
    Env,
    /// Run a command in a machine's network
    Exec {
        machine: String,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Reach a balancer from this host, until interrupted
    Forward {
        balancer: String,
        /// A TCP listener's port, as PORT, LOCAL:PORT, or :PORT for any free local one
        port: forward::Ports,
    },
    /// Delete objects in the host cloud that no resource owns, such as those that a restored database has forgotten
    Discard(discard::Discard),
    /// The first process of a machine, which the host service starts
    #[command(hide = true)]
    Init { sandbox: String },
}

impl Command {
    pub fn run(self, connection: &Connection) -> anyhow::Result<ExitCode> {
        let project = connection.project.as_deref().unwrap_or(PROJECT);
        match self {
            Self::Up(up) => up.run(&Folder::locate()?)?,
            Self::Down { wipe } => stack::down(&Folder::locate()?, wipe)?,
            Self::Forward { balancer, port } => {
                fields::name("--project", project)?;
                let folder = Folder::locate()?;
                let client = folder.client(&folder.endpoint()?.token)?.in_project(project);
                folder.host().fabric().join_users()?;
                crate::block_on(forward::run(&folder, &client, &balancer, port))?;
            }
            Self::Discard(discard) => crate::block_on(discard.run())?,
            Self::Init { sandbox: _ } => match fairlead_host::init::run()? {},
            Self::Env => {
                let Endpoint { address, ca, token } = Folder::locate()?.endpoint()?;
                // Other gRPC clients take one address, however many replicas there are.
                let address = address.split(',').next().unwrap_or_default().to_owned();
                for (name, value) in [("ADDRESS", address), ("CA", ca.display().to_string()), ("TOKEN", token)] {
                    output::print(format_args!("export FAIRLEAD_{name}={}", shell_word(&value)))?;
                }
            }
            Self::Exec { machine, command } => {
                return exec::run(&exec::find(&Folder::locate()?, project, &machine)?, &command);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// How to reach the dev stack.
pub fn endpoint() -> anyhow::Result<Endpoint> {
    Folder::locate()?.endpoint().context("FAIRLEAD_ADDRESS is not set")
}

fn shell_word(text: &str) -> String {
    if text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_./:".contains(letter)) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
