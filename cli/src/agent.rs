//! The `fairlead-agent` program.

use std::process::ExitCode;

use clap::Parser;

/// The data plane of a Fairlead balancer machine
#[derive(Parser)]
#[command(name = "fairlead-agent", version)]
struct Cli {
    #[command(subcommand)]
    command: fairlead_agent::Command,
}

fn main() -> ExitCode {
    match Cli::parse().command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
