//! The admin port: whether the process lives, whether it should get calls, and its metrics.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{LazyLock, Mutex, MutexGuard};

use anyhow::Context;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use prometheus::{Registry, TextEncoder};
use tokio::net::TcpListener;

/// What every process lacks until it is at work. `serve` reports it for those that listen.
pub const SERVING: &str = "serving";

fn unmet() -> MutexGuard<'static, BTreeSet<&'static str>> {
    static UNMET: LazyLock<Mutex<BTreeSet<&str>>> = LazyLock::new(|| Mutex::new([SERVING].into()));
    UNMET.lock().expect("editing a set does not panic")
}

/// The process is ready while every need that it has reported is met.
pub fn report(need: &'static str, met: bool) {
    _ = if met { unmet().remove(need) } else { unmet().insert(need) };
}

pub fn is_ready() -> bool {
    unmet().is_empty()
}

async fn readiness() -> (StatusCode, String) {
    match Vec::from_iter(unmet().iter().copied()).join(", ") {
        needs if needs.is_empty() => (StatusCode::OK, "ready\n".to_owned()),
        needs => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {needs}\n")),
    }
}

pub(super) async fn listen(address: SocketAddr, registry: Registry) -> anyhow::Result<()> {
    super::metrics::gauge("fairlead_ready", "1 while /readyz succeeds", |out| out.observe(is_ready().into(), &[]));
    let scrape = move || match TextEncoder::new().encode_to_string(&registry.gather()) {
        Ok(text) => Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    };
    let routes = axum::Router::new()
        .route("/livez", get(async || "alive\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(move || std::future::ready(scrape())));
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
