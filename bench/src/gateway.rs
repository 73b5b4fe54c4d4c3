//! Benchmarks: gateway.

pub async fn run(_only: Option<&str>) -> anyhow::Result<()> {
    Ok(())
}
