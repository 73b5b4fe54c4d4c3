//! The `fairlead` program.

mod access;
mod addresses;
mod balancers;
mod connection;
mod dev;
mod firewall;
mod kube;
mod output;
mod resources;
mod secrets;
mod serve;

use std::process::ExitCode;

use clap::Parser;

use crate::connection::Connection;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Load balancers, addresses, machine ports and firewalls for private clouds
#[derive(Parser)]
#[command(name = "fairlead", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(flatten)]
    Resources(resources::Command),
    #[command(flatten)]
    Addresses(addresses::Command),
    #[command(flatten)]
    Firewall(firewall::Command),
    #[command(flatten)]
    Balancers(balancers::Command),
    #[command(flatten)]
    Access(access::Command),
    #[command(flatten)]
    Kube(kube::Command),
    /// Run a whole stack on this machine
    #[command(subcommand)]
    Dev(dev::Command),
    /// Generate an installation's certificates, keys and operator token
    Secrets(secrets::Command),
    /// Run one service
    Serve(Box<serve::Command>),
}

fn main() -> ExitCode {
    let Cli { command, connection } = Cli::parse();
    let outcome = match command {
        Command::Resources(command) => block_on(command.run(&connection)),
        Command::Addresses(command) => block_on(command.run(&connection)),
        Command::Firewall(command) => block_on(command.run(&connection)),
        Command::Balancers(command) => block_on(command.run(&connection)),
        Command::Access(command) => block_on(command.run(&connection)),
        Command::Kube(command) => block_on(command.run(&connection)),
        Command::Secrets(command) => command.run(),
        // These two start their own runtimes: a process can enter a user namespace only while it has one thread.
        Command::Dev(command) => command.run(&connection),
        Command::Serve(command) => command.run(&connection),
    };
    outcome.unwrap_or_else(|error| {
        output::warn(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
