//! Networks, machines and load balancers.

mod addresses;
mod balancing;
mod context;
mod firewalls;
mod machine;
mod network;
mod ports;
mod restore;
mod tombstones;

use std::sync::Arc;

use fairlead_cloud::{Claims, CloudArgs};
use fairlead_proto::Result;
use fairlead_proto::balancing::ADDRESS_PAIRS;
use fairlead_proto::v1::{DiagnoseRequest, DiagnoseResponse, system_service};
use fairlead_rpc::{Caller, ServeArgs};
use fairlead_store::{Store, StoreArgs};

use crate::balancing::Balancing;
use crate::context::Context;
use crate::restore::Recovery;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    serve: ServeArgs,
    #[command(flatten)]
    store: StoreArgs,
    #[command(flatten)]
    clouds: CloudArgs,
    /// The ipam replicas, with commas between
    #[arg(long, env = "FAIRLEAD_IPAM", value_name = "ADDRS")]
    ipam: String,
    /// The firewall replicas, with commas between
    #[arg(long, env = "FAIRLEAD_FIREWALL", value_name = "ADDRS")]
    firewall: String,
    /// Where balancer machines in OpenStack reach the gateway
    #[arg(long, env = "FAIRLEAD_AGENT_GATEWAY", value_name = "HOST:PORT")]
    agent_gateway: Option<String>,
    /// A network that balancer machines in OpenStack get a port on, to reach the gateway. By default they use their default network
    #[arg(long, env = "FAIRLEAD_AGENT_NETWORK", value_name = "NETWORK")]
    agent_network: Option<String>,
    /// How many allowed address pairs OpenStack lets a port have, which decides when a group is full
    #[arg(long, env = "FAIRLEAD_ADDRESS_PAIRS", default_value_t = ADDRESS_PAIRS, value_parser = clap::value_parser!(u32).range(4..))]
    address_pairs: u32,
    /// The image of balancer machines in OpenStack, unless a balancer names one
    #[arg(long, env = "FAIRLEAD_DEFAULT_IMAGE", value_name = "IMAGE")]
    default_image: Option<String>,
    /// The flavor of balancer machines in OpenStack, unless a balancer names one
    #[arg(long, env = "FAIRLEAD_DEFAULT_FLAVOR", value_name = "FLAVOR")]
    default_flavor: Option<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let kinds = Store::builder("lbm").stores::<Claims>().stores::<tombstones::Tombstones>();
    let kinds = kinds.serves::<network::Networks>().serves::<machine::Machines>();
    let (store, mut router) = balancing::kinds(kinds).open(&args.store).await?;
    let context = Context::new(Arc::new(args), store)?;
    let balancing = Balancing::start(&context, &mut router)?;
    context.store.reconcile(network::NetworkReconciler(context.clone()));
    context.store.reconcile(machine::MachineReconciler(context.clone()));
    tokio::spawn(tombstones::tend(context.clone()));
    let recovery = Recovery::start(&context);
    router.unary(system_service::DIAGNOSE, &(context.clone(), balancing, recovery), diagnose);
    context.args.serve.serve(router).await
}

async fn diagnose(
    (context, balancing, recovery): (Context, Balancing, Recovery),
    _: Caller,
    _: DiagnoseRequest,
) -> Result<DiagnoseResponse> {
    let importing = recovery.finding();
    let (mut findings, addresses) = tokio::try_join!(context.clouds.findings(), addresses::findings(&context))?;
    findings.extend(importing.into_iter().chain(addresses));
    findings.extend(balancing.findings().await?);
    Ok(context.store.diagnosis(findings))
}
