//! Commands for who may do what, and for which installation the CLI talks to.

pub mod contexts;
mod projects;
mod tokens;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::connection::Connection;
use crate::{output, resources};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make and revoke a project's tokens
    #[command(subcommand)]
    Token(tokens::Command),
    /// Manage projects, as an operator
    #[command(subcommand)]
    Project(projects::Command),
    /// Save the installations that you work with, and switch between them
    #[command(subcommand)]
    Context(contexts::Command),
    /// Print the completion script for a shell
    Completion { shell: clap_complete::Shell },
}

impl Command {
    pub async fn run(self, connection: &Connection) -> anyhow::Result<ExitCode> {
        match self {
            Self::Token(command) => command.run(connection).await?,
            Self::Project(command) => command.run(connection).await?,
            Self::Context(command) => command.run(connection)?,
            Self::Completion { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut crate::Cli::command(), "fairlead", &mut script);
                output::print(String::from_utf8(script)?.replace('\t', "    "))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Runs the general command, such as `get tokens`, that one of these is another name for.
async fn general(words: &[&str], connection: &Connection) -> anyhow::Result<()> {
    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct General {
        #[command(subcommand)]
        command: resources::Command,
    }
    General::try_parse_from(words)?.command.run(connection).await.map(drop)
}
