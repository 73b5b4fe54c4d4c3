//! Translates between a Kubernetes cluster and the gateway.

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: Args) -> anyhow::Result<()> {
    anyhow::bail!("kube is not built yet")
}
