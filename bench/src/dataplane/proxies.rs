//! The peers' configurations: TCP mode, no logs, a thread and a socket a core, and the same checks as Fairlead's.

use std::fmt::Write;
use std::path::Path;

use anyhow::Result;
use serde_json::json;
use tokio::process::Command;

use super::scene::{PROXY_ADDRESS, Shape};

pub const HAPROXY_SOCKET: &str = "haproxy.sock";
/// Splicing speeds up bulk and slows small requests, so HAProxy has a port for each.
pub const SPLICED_PORT: u16 = 79;

pub fn haproxy(folder: &Path, shape: Shape) -> Result<Command> {
    let (socket, ports) = (folder.join(HAPROXY_SOCKET), shape.ports());
    let mut config = format!(
        "global\n maxconn 4000\n tune.pipesize 1048576\n stats socket {} level admin\n\
         defaults\n mode tcp\n option tcp-smart-accept\n option tcp-smart-connect\n\
          timeout connect 5s\n timeout client 1h\n timeout server 1h\n\
         frontend bulk\n bind {PROXY_ADDRESS}:{SPLICED_PORT} shards by-thread\n option splice-response\n default_backend web\n\
         listen web\n bind {PROXY_ADDRESS}:{}-{} shards by-thread\n balance roundrobin\n",
        socket.display(),
        ports.start(),
        ports.end()
    );
    if shape.endpoints > 4095 {
        // The most that roundrobin takes.
        config += " balance static-rr\n";
    }
    let header = if shape.proxied { "send-proxy" } else { "" };
    for (index, (address, weight)) in shape.endpoints().enumerate() {
        writeln!(config, " server s{index} {address} weight {weight} check inter 2s {header}")?;
    }
    let file = folder.join("haproxy.cfg");
    std::fs::write(&file, config)?;
    let mut command = in_own_session("haproxy");
    command.args(["-q", "-db", "-f"]).arg(file);
    Ok(command)
}

pub fn envoy(folder: &Path, shape: Shape) -> Result<Command> {
    let at = |address: String, port: u16| json!({"socket_address": {"address": address, "port_value": port}});
    let typed = |name: &str| format!("type.googleapis.com/envoy.extensions.{name}");
    let proxy =
        json!({"@type": typed("filters.network.tcp_proxy.v3.TcpProxy"), "stat_prefix": "web", "cluster": "web"});
    let chains = json!([{"filters": [{"name": "tcp", "typed_config": proxy}]}]);
    let listener = |port| json!({"address": at(PROXY_ADDRESS.to_string(), port), "filter_chains": chains});
    let endpoints = shape.endpoints().map(|(address, weight)| {
        json!({"endpoint": {"address": at(address.ip().to_string(), address.port())}, "load_balancing_weight": weight})
    });
    let mut cluster = json!({
        "name": "web", "circuit_breakers": {"thresholds": [{"max_connections": 4000}]},
        "load_assignment": {"cluster_name": "web", "endpoints": [{"lb_endpoints": endpoints.collect::<Vec<_>>()}]},
        "health_checks": [{
            "interval": "2s", "timeout": "1s", "healthy_threshold": 2, "unhealthy_threshold": 2, "tcp_health_check": {},
        }],
    });
    if shape.proxied {
        let raw = json!({"name": "raw", "typed_config": {"@type": typed("transport_sockets.raw_buffer.v3.RawBuffer")}});
        let kind = typed("transport_sockets.proxy_protocol.v3.ProxyProtocolUpstreamTransport");
        let header = json!({"@type": kind, "config": {"version": "V1"}, "transport_socket": raw});
        cluster["transport_socket"] = json!({"name": "header", "typed_config": header});
    }
    let resources = json!({"listeners": shape.ports().map(listener).collect::<Vec<_>>(), "clusters": [cluster]});
    let file = folder.join("envoy.json");
    std::fs::write(&file, json!({"static_resources": resources}).to_string())?;
    let mut command = in_own_session("envoy");
    command.args(["--disable-hot-restart", "--log-level", "error", "--config-path"]).arg(file);
    Ok(command)
}

/// As a daemon or an agent is. Linux shares the cores between sessions first, and HAProxy gains by that.
fn in_own_session(program: &str) -> Command {
    let mut command = Command::new("setsid");
    command.arg(program);
    command
}
