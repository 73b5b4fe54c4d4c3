//! The built-in cloud of Linux namespaces.

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: Args) -> anyhow::Result<()> {
    anyhow::bail!("host is not built yet")
}
