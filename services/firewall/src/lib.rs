//! Firewalls, kept equal to the sum of their owners' rules.
//!
//! `rules` is pure: it reads, merges and plans. One pass over a Firewall (`reconcile`) puts the sum
//! (`wanted`) in force, and tells every owner where it stands (`report`).

mod check;
mod doctor;
mod kinds;
mod reconcile;
mod report;
mod rules;
mod targets;
mod wanted;

use fairlead_cloud::{Claims, CloudArgs, Clouds};
use fairlead_proto::internal::ObjectType;
use fairlead_proto::v1::{firewall_service, system_service};
use fairlead_rpc::ServeArgs;
use fairlead_store::{Store, StoreArgs};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    serve: ServeArgs,
    #[command(flatten)]
    store: StoreArgs,
    #[command(flatten)]
    clouds: CloudArgs,
}

#[derive(Clone)]
struct Service {
    store: Store,
    clouds: Clouds,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let kinds = Store::builder("firewall").serves::<kinds::Firewalls>().serves::<kinds::FirewallRules>();
    let (store, mut router) = kinds.stores::<Claims>().open(&args.store).await?;
    let clouds = Clouds::start(&args.clouds, &args.serve, &store, &[ObjectType::SecurityGroup])?;
    let service = Service { store: store.clone(), clouds };
    router.unary(firewall_service::CHECK, &service, check::check);
    router.unary(system_service::DIAGNOSE, &service, doctor::diagnose);
    store.reconcile(service);
    args.serve.serve(router).await
}
