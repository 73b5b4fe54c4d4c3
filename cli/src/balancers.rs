//! Commands for balancers.

use std::process::ExitCode;

use crate::connection::Connection;

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub async fn run(self, connection: &Connection) -> anyhow::Result<ExitCode> {
        connection.client()?;
        match self {}
    }
}
