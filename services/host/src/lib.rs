//! The built-in cloud of Linux namespaces.

mod daemon;
mod sandbox;

use std::path::PathBuf;

pub use daemon::{Daemon, Process};
use fairlead_rpc::{Router, ServeArgs};
pub use sandbox::{Boot, Image, Sandbox, State};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    serve: ServeArgs,
    /// The folder that keeps the cloud's objects and its machines' disks
    #[arg(long, env = "FAIRLEAD_STATE", value_name = "DIR")]
    state: PathBuf,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    args.serve.serve(Router::default()).await
}
