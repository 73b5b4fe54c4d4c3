//! Waiting on conditions.

use std::time::{Duration, Instant};

/// Generous, for a loaded machine. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Tries until `attempt` succeeds, and panics with its last error if it never does.
///
/// `eventually("the port opens", async || Ok(client.connect(address).await?)).await`
pub async fn eventually<T>(what: &str, attempt: impl AsyncFnMut() -> anyhow::Result<T>) -> T {
    eventually_within(PATIENCE, what, attempt).await
}

pub async fn eventually_within<T>(
    patience: Duration,
    what: &str,
    mut attempt: impl AsyncFnMut() -> anyhow::Result<T>,
) -> T {
    let started = Instant::now();
    loop {
        match tokio::time::timeout(patience, attempt()).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(value) => return value,
            Err(error) if started.elapsed() > patience => panic!("waited {patience:?} until {what}: {error:#}"),
            Err(_) => {
                let pause = (started.elapsed() / 8)
                    .clamp(Duration::from_millis(5), Duration::from_millis(200).max(patience / 200));
                tokio::time::sleep(pause).await;
            }
        }
    }
}
