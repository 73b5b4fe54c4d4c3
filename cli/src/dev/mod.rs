//! A whole stack on this machine.

use std::process::ExitCode;

use crate::connection::{Connection, Endpoint};

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _: &Connection) -> anyhow::Result<ExitCode> {
        match self {}
    }
}

/// How to reach the dev stack.
pub fn endpoint() -> anyhow::Result<Endpoint> {
    anyhow::bail!("set FAIRLEAD_ADDRESS, FAIRLEAD_CA and FAIRLEAD_TOKEN, or run `fairlead dev up`")
}
