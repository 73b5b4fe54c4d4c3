//! Networks, machines and load balancers.

use fairlead_rpc::ServeArgs;
use fairlead_store::{Store, StoreArgs};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    serve: ServeArgs,
    #[command(flatten)]
    store: StoreArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (_, router) = Store::builder("lbm").open(&args.store).await?;
    args.serve.serve(router).await
}
