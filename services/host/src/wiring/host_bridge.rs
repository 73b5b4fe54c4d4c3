//! The one place where the cloud touches the host's own network.

use fairlead_proto::internal::CloudNetwork;
use fairlead_proto::{Error, Result};
use serde_json::Value;

use super::plan::UPLINKS;
use crate::system;

/// Checks that a new network can join its `host_bridge`. It gets the bridge's MTU, since a link
/// with another would change that.
pub(crate) fn fit_host_bridge(network: &mut CloudNetwork) -> Result<()> {
    let name = &network.host_bridge;
    if name.is_empty() {
        return Ok(());
    }
    if name.len() > 15 || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
        return Err(Error::invalid("hostBridge", format!("{name:?} is not the name of a link")));
    }
    let shown = system::run("ip", &["-json", "-details", "link", "show", "dev", name], "").ok();
    let link = shown.and_then(|text| serde_json::from_str::<Value>(&text).ok()).unwrap_or_default()[0].clone();
    let Some(mtu) = link["mtu"].as_u64().filter(|_| link["linkinfo"]["info_kind"] == "bridge") else {
        return Err(Error::blocked("Missing", format!("the host has no bridge {name:?}")).at("hostBridge"));
    };
    // This changes nothing, but takes the same privilege.
    if system::run("ip", &["link", "set", "dev", name], "").is_err() {
        return Err(Error::blocked("Unprivileged", "the host cloud joins a host's bridge only when it runs as root"));
    }
    if ![0, mtu].contains(&network.mtu.into()) {
        return Err(Error::invalid("mtu", format!("must be {mtu}, as on the bridge {name:?}")));
    }
    network.mtu = mtu.try_into().map_err(Error::internal)?;
    Ok(())
}

/// To be run in the fabric. It fails if there is no such link.
pub(crate) fn leave_host_bridges() {
    system::run("ip", &["link", "delete", "group", &UPLINKS.to_string()], "").ok();
}
