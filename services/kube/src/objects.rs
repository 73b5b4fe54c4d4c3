//! The parts of Kubernetes' objects that the shim reads. All else is dropped on arrival, so caches stay small.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;

use crate::cache::Body;
use crate::cluster::Api;

pub const NODES: Api = Api { version: "v1", kind: "Node", plural: "nodes" };
pub const SERVICES: Api = Api { version: "v1", kind: "Service", plural: "services" };
pub const ENDPOINT_SLICES: Api =
    Api { version: "discovery.k8s.io/v1", kind: "EndpointSlice", plural: "endpointslices" };
pub const INGRESSES: Api = Api { version: "networking.k8s.io/v1", kind: "Ingress", plural: "ingresses" };
pub const SERVICE_CIDRS: Api = Api { version: "networking.k8s.io/v1", kind: "ServiceCIDR", plural: "servicecidrs" };
pub const CLUSTER_CIDRS: Api = Api { version: "networking.x-k8s.io/v1", kind: "ClusterCIDR", plural: "clustercidrs" };

/// Kubernetes writes an empty list as null in places.
fn or_empty<'a, D: serde::Deserializer<'a>, T: Deserialize<'a>>(input: D) -> Result<Vec<T>, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Node {
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

impl Body for Node {
    const ANNOTATED: bool = false;
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub taints: Vec<Taint>,
}

#[derive(Debug, Deserialize, PartialEq)]
pub struct Taint {
    pub key: String,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct NodeStatus {
    pub addresses: Vec<NodeAddress>,
}

#[derive(Debug, Deserialize, PartialEq)]
pub struct NodeAddress {
    pub r#type: String,
    pub address: String,
}

impl Node {
    /// IPv4 first, as an allocation lists them.
    pub fn pod_cidrs(&self) -> Vec<IpNet> {
        let mut cidrs: Vec<_> =
            self.spec.pod_cidrs.iter().filter_map(|it| it.parse().ok()).map(|it: IpNet| it.trunc()).collect();
        cidrs.sort();
        cidrs
    }

    /// The internal ones first.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let of = |kind| self.status.addresses.iter().filter(move |it| it.r#type == kind);
        of("InternalIP").chain(of("ExternalIP")).filter_map(|it| it.address.parse().ok())
    }
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Service {
    pub spec: ServiceSpec,
    pub status: ServiceStatus,
}

impl Body for Service {}

impl Service {
    /// The addresses and host names in its status.
    pub fn published(&self) -> impl Iterator<Item = &str> {
        self.status.load_balancer.ingress.iter().filter_map(|it| it["ip"].as_str().or(it["hostname"].as_str()))
    }
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    pub r#type: String,
    pub ports: Vec<ServicePort>,
    pub load_balancer_class: Option<String>,
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: String,
    pub load_balancer_source_ranges: Vec<String>,
    pub external_traffic_policy: String,
    pub health_check_node_port: u32,
    pub session_affinity: String,
    pub ip_families: Vec<String>,
    pub ip_family_policy: String,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub name: String,
    pub protocol: String,
    pub port: u32,
    /// 0 if it has none.
    pub node_port: u32,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceStatus {
    pub load_balancer: Published,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Published {
    /// Whole, to compare with what we would write.
    pub ingress: Vec<serde_json::Value>,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct EndpointSlice {
    #[serde(deserialize_with = "or_empty")]
    pub endpoints: Vec<SliceEndpoint>,
    #[serde(deserialize_with = "or_empty")]
    pub ports: Vec<SlicePort>,
}

impl Body for EndpointSlice {
    const ANNOTATED: bool = false;
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct SliceEndpoint {
    pub addresses: Vec<String>,
    pub conditions: EndpointConditions,
    pub node_name: String,
}

/// Unset counts as true.
#[derive(Debug, Default, Deserialize, PartialEq)]
pub struct EndpointConditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    /// Unset counts as false.
    pub terminating: Option<bool>,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct SlicePort {
    pub name: String,
    pub port: u32,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Ingress {
    pub spec: IngressSpec,
}

impl Body for Ingress {}

impl Ingress {
    pub fn backends(&self) -> impl Iterator<Item = &ServiceBackend> {
        let paths = self.spec.rules.iter().flat_map(|rule| &rule.http.paths).map(|path| &path.backend);
        paths.chain([&self.spec.default_backend]).filter_map(|backend| backend.service.as_ref())
    }
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct IngressSpec {
    pub ingress_class_name: String,
    default_backend: IngressBackend,
    rules: Vec<IngressRule>,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct IngressRule {
    http: IngressPaths,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
struct IngressPaths {
    paths: Vec<IngressPath>,
}

#[derive(Debug, Deserialize, PartialEq)]
struct IngressPath {
    backend: IngressBackend,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
struct IngressBackend {
    service: Option<ServiceBackend>,
}

#[derive(Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd)]
pub struct ServiceBackend {
    pub name: String,
    pub port: BackendPort,
}

#[derive(Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd)]
#[serde(rename_all = "camelCase")]
pub enum BackendPort {
    Name(String),
    Number(u32),
}

impl BackendPort {
    pub fn is(&self, port: &ServicePort) -> bool {
        port.protocol == "TCP"
            && match self {
                Self::Name(name) => *name == port.name,
                Self::Number(number) => *number == port.port,
            }
    }
}

impl std::fmt::Display for BackendPort {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Name(name) => name.fmt(out),
            Self::Number(number) => number.fmt(out),
        }
    }
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct ServiceCidr {
    pub spec: ServiceCidrSpec,
}

impl Body for ServiceCidr {}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct ServiceCidrSpec {
    pub cidrs: Vec<String>,
}

/// A custom resource, whose spec the proto crate reads.
#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Custom {
    pub spec: serde_json::Value,
    pub status: serde_json::Value,
}

impl Body for Custom {
    const ANNOTATED: bool = false;
}
