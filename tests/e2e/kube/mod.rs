//! The Kubernetes shim, against a real API server and under the RBAC of the chart.

mod adoption;
mod custom;
mod firewall;
mod nodes;
mod services;
mod traffic;

use std::net::IpAddr;

use fairlead_tests::kube::KubeLab;
use serde_json::{Value, json};

const NODES: &str = "/api/v1/nodes";
const SERVICES: &str = "/api/v1/namespaces/default/services";

/// Waits until the Service is published.
async fn address(lab: &KubeLab, name: &str) -> IpAddr {
    let address = lab.field(&format!("{SERVICES}/{name}"), "/status/loadBalancer/ingress/0/ip").await;
    serde_json::from_value(address).unwrap()
}

fn slice(service: &str, endpoints: Value) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
        "ports": [{"name": "", "port": 8080}], "endpoints": endpoints,
    })
}
