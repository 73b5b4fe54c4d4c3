//! Translates between a Kubernetes cluster and the gateway, and decides nothing that a service could decide.
//!
//! Each controller reads caches of both sides, and is woken by changes on either.

mod cache;
mod cluster;
mod crds;
mod custom;
mod events;
mod fairlead;
mod firewall;
mod leader;
mod leftovers;
mod nodes;
mod objects;
mod queue;
mod services;

use std::sync::OnceLock;

use fairlead_rpc::Client;
use fairlead_rpc::telemetry::probes;
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};

use crate::cache::Cache;
use crate::cluster::Cluster;
pub use crate::crds::crds;
use crate::events::Events;
use crate::fairlead::{ClusterId, Fairlead};
use crate::leader::Lease;
pub use crate::leftovers::{keep_floating_ip, leftovers};
use crate::objects::{Node, Service};
pub use crate::services::{ServiceArgs, Survey, survey};

#[derive(clap::Args)]
pub struct Args {
    /// A DNS label of at most 32 characters that no other cluster in the project has
    #[arg(long, env = "FAIRLEAD_CLUSTER_ID")]
    cluster_id: ClusterId,
    /// Let replicas choose one to work. Turn it off only for a single process
    #[arg(long, env = "FAIRLEAD_LEADER_ELECT", default_value = "true", action = clap::ArgAction::Set)]
    leader_elect: bool,
    #[command(flatten)]
    services: ServiceArgs,
    #[command(flatten)]
    nodes: nodes::NodeArgs,
    #[command(flatten)]
    firewall: firewall::FirewallArgs,
}

/// What the controllers share.
struct Shim {
    cluster: Cluster,
    fairlead: Fairlead,
    events: Events,
    nodes: OnceLock<Cache<Node>>,
    services: OnceLock<Cache<Service>>,
}

impl Shim {
    /// Watched from its first use on.
    fn nodes(&self) -> &Cache<Node> {
        self.nodes.get_or_init(|| Cache::watch(&self.cluster, &objects::NODES))
    }

    /// Of every type. Watched from its first use on.
    fn services(&self) -> &Cache<Service> {
        self.services.get_or_init(|| Cache::watch(&self.cluster, &objects::SERVICES))
    }
}

pub async fn run(args: Args, gateway: Client) -> anyhow::Result<()> {
    args.services.check()?;
    args.nodes.check()?;
    let cluster = Cluster::connect().await?;
    let lease = args.leader_elect.then(|| Lease::new(&cluster, &args.cluster_id));
    let work = async {
        let fairlead = Fairlead::join(gateway, args.cluster_id.clone(), &cluster).await?;
        probes::report(probes::SERVING, true);
        let (events, cluster) = (Events::start(&cluster), cluster.clone());
        let shim = Shim { cluster, fairlead, events, nodes: OnceLock::new(), services: OnceLock::new() };
        match &lease {
            Some(lease) => lease.while_held(control(&shim, &args)).await,
            None => control(&shim, &args).await,
        }
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        () = fairlead_rpc::shutdown_signal() => Ok(()),
    };
    if let Some(lease) = lease {
        lease.release().await;
    }
    outcome
}

/// Runs every controller until it is dropped. One that its flags leave off ends at once.
async fn control(shim: &Shim, args: &Args) -> anyhow::Result<()> {
    tracing::info!(cluster = %args.cluster_id, "at work");
    let others = async {
        shim.fairlead.join_fully().await?;
        let mut controllers: Vec<LocalBoxFuture<()>> = vec![
            services::run(shim, &args.services).boxed_local(),
            firewall::run(shim, &args.firewall, &args.services).boxed_local(),
        ];
        controllers.extend(crds::kinds().map(|kind| custom::run(shim, kind).boxed_local()));
        FuturesUnordered::from_iter(controllers).count().await;
        anyhow::Ok(())
    };
    tokio::try_join!(nodes::run(shim, &args.nodes).map(Ok), others).map(drop)
}
