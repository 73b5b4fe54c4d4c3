//! The built-in cloud: networks are bridges, and machines are namespaces on one Linux host.
//!
//! `model` holds the objects and decides each call. `filter` and `wiring` then bring the kernel in
//! line with it. All that they build is held by `init` processes, and so outlives the service.

mod cloud;
mod daemon;
mod disk;
mod filter;
pub mod init;
mod model;
mod sandbox;
mod system;
mod wiring;

use std::path::PathBuf;

pub use daemon::{Daemon, Process};
use fairlead_rpc::ServeArgs;
pub use sandbox::{Boot, Image, Sandbox, State};

use crate::cloud::Cloud;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    serve: ServeArgs,
    /// The folder that keeps the cloud's objects and its machines' disks
    #[arg(long, env = "FAIRLEAD_STATE", value_name = "DIR")]
    state: PathBuf,
    /// Where agents' private link leads: one host:port for each gateway, with commas between
    #[arg(long, env = "FAIRLEAD_GATEWAY", value_name = "ADDR")]
    gateway: String,
    /// The most security group rules that a project may have [default: no limit]
    #[arg(long, env = "FAIRLEAD_RULE_QUOTA", value_name = "COUNT")]
    rule_quota: Option<usize>,
}

impl Args {
    /// Checks the host and takes the privileges that `run` needs.
    ///
    /// # Safety
    /// The process must have one thread.
    pub unsafe fn prepare(&self) -> anyhow::Result<()> {
        // SAFETY: no other thread can be reading the environment.
        unsafe { std::env::set_var("PATH", system::path()) };
        system::check()?;
        system::become_root(&State::at(&self.state))
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let state = State::at(std::path::absolute(&args.state)?);
    let cloud = tokio::task::spawn_blocking(move || Cloud::open(state, args.gateway, args.rule_quota)).await??;
    tokio::select! {
        served = args.serve.serve(cloud.router()) => served,
        broken = cloud.tend() => Err(broken),
    }
}
