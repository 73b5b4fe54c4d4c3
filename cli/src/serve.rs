//! `fairlead serve`: one service in the foreground.

use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// The public endpoint
    Gateway(fairlead_gateway::Args),
    /// Address pools and allocations
    Ipam(fairlead_ipam::Args),
    /// Networks, machines and load balancers
    Lbm(fairlead_lbm::Args),
    /// Firewalls and their rules
    Firewall(fairlead_firewall::Args),
    /// The built-in cloud of Linux namespaces
    Host(fairlead_host::Args),
    /// The shim for one Kubernetes cluster
    Kube(fairlead_kube::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        tokio::runtime::Runtime::new()?.block_on(async {
            fairlead_rpc::telemetry::init();
            match self {
                Self::Gateway(args) => fairlead_gateway::run(args).await,
                Self::Ipam(args) => fairlead_ipam::run(args).await,
                Self::Lbm(args) => fairlead_lbm::run(args).await,
                Self::Firewall(args) => fairlead_firewall::run(args).await,
                Self::Host(args) => fairlead_host::run(args).await,
                Self::Kube(args) => fairlead_kube::run(args).await,
            }
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
