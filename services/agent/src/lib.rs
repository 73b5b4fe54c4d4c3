//! The data plane on a balancer machine.
//!
//! Packets stay in the kernel, and the agent only tells it what to do. `control` brings the configuration,
//! `health` and `decision` choose the endpoints, `rules` and `proxy` put the choice in force, `failover`
//! says which machine holds the addresses, and `flows` keeps the others able to take over.

mod agent;
mod config;
mod control;
mod decision;
mod failover;
mod flows;
mod health;
mod kernel;
mod proxy;
mod report;
mod rules;
mod selection;
mod status;

use std::path::PathBuf;

/// UDP for adverts, and TCP for copies of flows.
const PEER_PORT: u16 = 3780;
/// UDP, for the packets of connections that are draining.
const RELAY_PORT: u16 = 3781;
/// Those from which the machine opens connections of its own. Nothing listens on them at its own addresses.
const OWN_PORTS: std::ops::RangeInclusive<u16> = 10000..=65535;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Take over this machine's network, and balance
    Run {
        /// The machine's user data: an AgentSetup as JSON
        #[arg(long, value_name = "FILE")]
        setup: PathBuf,
        /// Where the credential and the last configuration are kept
        #[arg(long, value_name = "DIR")]
        state: PathBuf,
    },
    /// Show what the running agent sees. Needs no control plane
    Status,
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Status => status::print(),
            Self::Run { setup, state } => {
                fairlead_rpc::telemetry::init();
                let control = control::Control::open(&setup, state)?;
                tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(agent::run(control))
            }
        }
    }
}

/// Starts a thread that the agent cannot do without. If it ends, so does the agent, to be started again.
fn spawn_vital(name: &'static str, work: impl FnOnce() -> anyhow::Result<()> + Send + 'static) -> std::io::Result<()> {
    let watched = move || {
        if let Ok(Err(error)) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)) {
            tracing::error!("{name}: {error:#}");
        }
        std::process::exit(1)
    };
    std::thread::Builder::new().name(name.to_owned()).spawn(watched).map(drop)
}

/// Tells a channel's receivers of real changes alone.
fn publish<T: PartialEq>(channel: &tokio::sync::watch::Sender<T>, value: T) -> bool {
    channel.send_if_modified(|held| {
        let changed = *held != value;
        *held = value;
        changed
    })
}
