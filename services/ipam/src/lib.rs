//! Address pools and allocations.
//!
//! The `ledger` knows in memory which addresses are taken, `plan` chooses from it, and the `blocks`
//! table repeats each choice under a constraint. Allocations themselves stay in Postgres alone.

mod allocation;
mod blocks;
mod census;
mod doctor;
mod ledger;
mod metrics;
#[cfg(test)]
mod model;
mod order;
mod origins;
mod plan;
mod pool;
mod selector;
mod slot;
mod spans;
mod wish;

use fairlead_proto::v1::{address_pool_service, allocation_service, system_service};
use fairlead_rpc::ServeArgs;
use fairlead_store::{Migration, Store, StoreArgs};

const MIGRATIONS: &[Migration] = &[
    Migration(100, "blocks", include_str!("../migrations/0100_blocks.sql")),
    Migration(101, "origins", include_str!("../migrations/0101_origins.sql")),
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    serve: ServeArgs,
    #[command(flatten)]
    store: StoreArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (store, mut router) = Store::builder("ipam")
        .serves::<pool::Pools>()
        .serves::<allocation::Allocations>()
        .index(ledger::Ledger::default(), MIGRATIONS)
        .open(&args.store)
        .await?;
    metrics::describe(&store);
    let census = census::Census::start(store.clone());
    router.unary(address_pool_service::GET, &census, census::get);
    router.unary(address_pool_service::LIST, &census, census::list);
    router.unary(address_pool_service::GET_OCCUPANCY, &store, census::occupancy);
    router.unary(address_pool_service::DELETE, &store, pool::delete);
    router.unary(allocation_service::APPLY, &store, allocation::apply);
    router.unary(allocation_service::APPLY_BATCH, &store, allocation::apply_batch);
    router.unary(system_service::DIAGNOSE, &store, doctor::diagnose);
    args.serve.serve(router).await
}
