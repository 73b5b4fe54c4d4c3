//! `fairlead serve`: one service in the foreground.

use std::process::ExitCode;

use fairlead_rpc::telemetry::TelemetryArgs;

use crate::connection::Connection;

#[derive(clap::Args)]
pub struct Command {
    #[command(subcommand)]
    service: Service,
    #[command(flatten)]
    telemetry: TelemetryArgs,
}

#[derive(clap::Subcommand)]
enum Service {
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
    Kube(Box<fairlead_kube::Args>),
}

impl Command {
    pub fn run(self, connection: &Connection) -> anyhow::Result<ExitCode> {
        let Self { service, telemetry } = self;
        if let Service::Host(args) = &service {
            // SAFETY: no runtime has started a thread yet.
            unsafe { args.prepare() }?;
        }
        tokio::runtime::Runtime::new()?.block_on(async {
            match service {
                Service::Gateway(args) => telemetry.observe("gateway", fairlead_gateway::run(args)).await,
                Service::Ipam(args) => telemetry.observe("ipam", fairlead_ipam::run(args)).await,
                Service::Lbm(args) => telemetry.observe("lbm", fairlead_lbm::run(args)).await,
                Service::Firewall(args) => telemetry.observe("firewall", fairlead_firewall::run(args)).await,
                Service::Host(args) => telemetry.observe("host", fairlead_host::run(args)).await,
                Service::Kube(args) => telemetry.observe("kube", fairlead_kube::run(*args, connection.client()?)).await,
            }
        })?;
        Ok(ExitCode::SUCCESS)
    }
}
