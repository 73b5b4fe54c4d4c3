//! The quickstart's traffic, checked the same way however Fairlead was installed.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{Ran, eventually};

/// Applies the quickstart from `file` with the `fairlead` that the closure runs. Gives the
/// balancer's address, once both web servers have answered through it.
pub async fn pass(file: &str, fairlead: impl AsyncFn(&[&str]) -> Ran) -> String {
    fairlead(&["apply", "-f", file, "--wait", "--timeout=90s"]).await.ok();
    let balancer = fairlead(&["get", "loadbalancer", "web", "-o", "json"]).await.ok();
    let balancer: Value = serde_json::from_str(&balancer).expect("the CLI prints JSON");
    let address = balancer["status"]["addresses"][0].as_str().expect("the balancer has an address").to_owned();
    both_answer(&address, fairlead).await;
    address
}

/// No request may fail.
pub async fn both_answer(address: &str, fairlead: impl AsyncFn(&[&str]) -> Ran) {
    let (url, mut servers) = (format!("http://{address}"), BTreeSet::new());
    eventually("web-1 and web-2 have answered", async || {
        let reply = fairlead(&["dev", "exec", "client", "--", "curl", "-sS", "--max-time", "20", &url]).await.ok();
        servers.extend(reply.split(' ').next().map(str::to_owned));
        anyhow::ensure!(servers.iter().eq(["web-1", "web-2"]), "{servers:?} have");
        Ok(())
    })
    .await;
}
