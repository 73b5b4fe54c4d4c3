//! The one table of annotations: ours, those of other controllers that mean the same, and what each sets.

use std::str::FromStr;

use fairlead_proto::labels::Selector;
use fairlead_proto::v1::AdditionalNetwork;
use ipnet::IpNet;

use super::options::Options;

pub const PREFIX: &str = "fairlead.dev/";
pub const THEIR_PREFIXES: [&str; 4] = [
    "yawol.stackit.cloud/",
    "logging.yawol.stackit.cloud/",
    "loadbalancer.openstack.org/",
    "service.beta.kubernetes.io/openstack-",
];
/// The port that an adopted floating IP was taken from.
pub const ADOPTED_FROM: &str = "fairlead.dev/adopted-from-port";
/// Written by controllers, not by users.
pub const RECORDS: [&str; 3] =
    [ADOPTED_FROM, "loadbalancer.openstack.org/load-balancer-id", "loadbalancer.openstack.org/load-balancer-address"];

/// Annotations that look as if they had a counterpart, and why they have none.
pub const FALSE_FRIENDS: [(&str, &str); 2] = [
    ("yawol.stackit.cloud/imageId", "a yawol image has no Fairlead agent: see fairlead.dev/image"),
    ("loadbalancer.openstack.org/flavor-id", "an Octavia flavor is not a server's: see fairlead.dev/flavor"),
];
/// Names a section of another controller's configuration, which may well pick a less public network.
pub const OCTAVIA_CLASS: &str = "loadbalancer.openstack.org/class";

/// Why a value cannot be used.
pub type Outcome<T = ()> = Result<T, String>;
/// Another controller's annotation, and how its value reads as ours.
type Theirs = (&'static str, fn(&str) -> Outcome<String>);

/// What the operator must have allowed a value to name.
#[derive(Clone, Copy, PartialEq)]
pub enum Names {
    Nothing,
    Networks,
    Addresses,
}

pub struct Annotation {
    /// Without the prefix.
    pub name: &'static str,
    #[cfg_attr(not(test), expect(dead_code, reason = "a test writes the manual from it"))]
    help: &'static str,
    pub set: fn(&mut Options, &str) -> Outcome,
    pub theirs: &'static [Theirs],
    /// It limits who can reach the Service, so a value that cannot be read closes it.
    pub restricts: bool,
    pub names: Names,
}

const fn row(name: &'static str, help: &'static str, set: fn(&mut Options, &str) -> Outcome) -> Annotation {
    Annotation { name, help, set, theirs: &[], restricts: false, names: Names::Nothing }
}

impl Annotation {
    const fn also(self, theirs: &'static [Theirs]) -> Self {
        Self { theirs, ..self }
    }

    const fn restricting(self) -> Self {
        Self { restricts: true, ..self }
    }

    const fn naming(self, names: Names) -> Self {
        Self { names, ..self }
    }
}

#[rustfmt::skip]
pub const TABLE: &[Annotation] = &[
    row("network", "The network that clients reach the balancer on. Immutable", |o, v| put(&mut o.network.network, v))
        .naming(Names::Networks)
        .also(&[("yawol.stackit.cloud/defaultNetworkID", same), ("loadbalancer.openstack.org/network-id", same)]),
    row("subnet", "Its subnet, by id or name. Immutable", |o, v| put(&mut o.network.subnet, v))
        .also(&[("yawol.stackit.cloud/defaultSubnetID", same), ("loadbalancer.openstack.org/subnet-id", same)]),
    row("addresses", "Fixed addresses on it, one a family. Immutable", |o, v| list(&mut o.network.addresses, v))
        .naming(Names::Addresses),
    row("pool", "The AddressPool to take them from. Immutable", |o, v| put(&mut o.network.pool, v))
        .naming(Names::Addresses),
    row("additional-networks", "Further networks that hold endpoints, each `NETWORK` or `NETWORK/SUBNET`", additional)
        .naming(Names::Networks)
        .also(&[("yawol.stackit.cloud/additionalNetworks", same)]),
    row("skip-cluster-network", "`true` leaves out the shim's `--network`, which is otherwise attached too",
        |o, v| flag(&mut o.skip_cluster_network, v))
        .also(&[("yawol.stackit.cloud/skipCloudControllerDefaultNetworkID", same)]),
    row("endpoint-network", "The attached network whose router leads to the endpoints",
        |o, v| put(&mut o.endpoint_network, v))
        .naming(Names::Networks),
    row("internal", "`true` gives it no floating IP", |o, v| flag(&mut o.internal, v))
        .restricting()
        .also(&[
            ("yawol.stackit.cloud/internalLB", truth),
            ("service.beta.kubernetes.io/openstack-internal-load-balancer", truth),
        ]),
    row("floating-network", "The external network to make its floating IP on",
        |o, v| put(&mut o.network.floating_network, v))
        .naming(Names::Networks)
        .also(&[
            ("yawol.stackit.cloud/floatingNetworkID", same),
            ("loadbalancer.openstack.org/floating-network-id", same),
        ]),
    row("floating-ip", "An existing floating IP, which is never deleted", |o, v| put(&mut o.network.floating_ip, v))
        .naming(Names::Addresses)
        .also(&[("yawol.stackit.cloud/existingFloatingIP", same)]),
    row("keep-floating-ip", "`true` leaves the floating IP in the cloud when the Service goes",
        |o, v| flag(&mut o.network.keep_floating_ip, v))
        .also(&[("loadbalancer.openstack.org/keep-floatingip", same)]),
    row("source-ranges", "The CIDRs that may connect, unless `spec.loadBalancerSourceRanges` is set",
        |o, v| source_ranges(items(v)).map(|it| o.spec.source_ranges = it))
        .restricting()
        .also(&[
            ("service.beta.kubernetes.io/load-balancer-source-ranges", same),
            ("yawol.stackit.cloud/loadBalancerSourceRanges", same),
        ]),
    row("hostname", "Publish this name instead of the address", |o, v| put(&mut o.hostname, v))
        .also(&[("loadbalancer.openstack.org/hostname", same)]),
    row("node-selector", "Use only the Nodes that this label selector takes",
        |o, v| Selector::parse(v).map(|it| o.node_selector = it).map_err(|error| error.message))
        .also(&[("loadbalancer.openstack.org/node-selector", same)]),
    row("affinity", "`ClientIP` or `None`. `spec.sessionAffinity: ClientIP` also turns it on",
        |o, v| put(&mut o.spec.affinity, v))
        .also(&[("loadbalancer.openstack.org/lb-method",
            |v| among(v, &[("ROUND_ROBIN", "None"), ("SOURCE_IP", "ClientIP"), ("SOURCE_IP_PORT", "None")]))]),
    row("proxy-protocol", "`v1`, `v2` or `none`: the PROXY protocol header on TCP ports",
        |o, v| among(v, &[("v1", "v1"), ("v2", "v2"), ("none", "")]).map(|it| o.proxy_protocol = it))
        .also(&[
            ("yawol.stackit.cloud/tcpProxyProtocol", |v| among(&truth(v)?, &[("true", "v2"), ("false", "none")])),
            ("loadbalancer.openstack.org/proxy-protocol",
                |v| among(v, &[("true", "v1"), ("v1", "v1"), ("v2", "v2"), ("false", "none")])),
        ]),
    row("proxy-protocol-ports", "Send the header on these ports only", |o, v| list(&mut o.proxy_protocol_ports, v))
        .also(&[("yawol.stackit.cloud/tcpProxyProtocolPortsFilter", same)]),
    row("tcp-idle-timeout", "Seconds, or a duration such as `5m30s`",
        |o, v| millis(v).map(|it| o.tcp_idle_seconds = it.div_ceil(1000)))
        .also(&[
            ("yawol.stackit.cloud/tcpIdleTimeout", same),
            ("loadbalancer.openstack.org/timeout-client-data", |v| Ok(format!("{v}ms"))),
        ]),
    row("udp-idle-timeout", "Seconds, or a duration", |o, v| millis(v).map(|it| o.udp_idle_seconds = it.div_ceil(1000)))
        .also(&[("yawol.stackit.cloud/udpIdleTimeout", same)]),
    row("max-connections", "Connections that it may hold at once", |o, v| put(&mut o.spec.max_connections, v))
        .also(&[("loadbalancer.openstack.org/connection-limit", |v| same(if v == "-1" { "0" } else { v }))]),
    row("health-check-protocol", "`HTTP`, `TCP` or `None`, instead of asking kube-proxy",
        |o, v| put(&mut o.check.protocol, v))
        .also(&[("loadbalancer.openstack.org/enable-health-monitor",
            |v| among(&truth(v)?, &[("true", ""), ("false", "None")]))]),
    row("health-check-port", "The port to check", |o, v| put(&mut o.check.port, v)),
    row("health-check-path", "The path of an HTTP check", |o, v| put(&mut o.check.path, v)),
    row("health-check-weight-header", "The header that carries an endpoint's weight",
        |o, v| put(&mut o.check.weight_header, v)),
    row("health-check-interval", "Seconds, or a duration", |o, v| millis(v).map(|it| o.check.interval_milliseconds = it))
        .also(&[("loadbalancer.openstack.org/health-monitor-delay", same)]),
    row("health-check-timeout", "Seconds, or a duration", |o, v| millis(v).map(|it| o.check.timeout_milliseconds = it))
        .also(&[("loadbalancer.openstack.org/health-monitor-timeout", same)]),
    row("health-check-rise", "Passes in a row that bring an endpoint back", |o, v| put(&mut o.check.rise, v))
        .also(&[("loadbalancer.openstack.org/health-monitor-max-retries", same)]),
    row("health-check-fall", "Failures in a row that take an endpoint out", |o, v| put(&mut o.check.fall, v))
        .also(&[("loadbalancer.openstack.org/health-monitor-max-retries-down", same)]),
    row("dedicated", "`true` gives it machines of its own", |o, v| flag(&mut o.dedicated, v)),
    row("share", "Share machines only with the cluster's Services that have the same key",
        |o, v| put(&mut o.spec.share, v)),
    row("shared-address", "Share one address with the namespace's Services that have the same key. Immutable",
        |o, v| put(&mut o.spec.shared_address, v)),
    row("cloud", "The cloud, if not the project's default. Immutable", |o, v| put(&mut o.spec.cloud, v))
        .naming(Names::Networks),
    row("replicas", "The number of machines", |o, v| put(&mut o.spec.replicas, v))
        .also(&[("yawol.stackit.cloud/replicas", same)]),
    row("image", "The machines' image, which must hold Fairlead's agent", |o, v| put(&mut o.spec.image, v)),
    row("flavor", "The machines' flavor", |o, v| put(&mut o.spec.flavor, v))
        .also(&[("yawol.stackit.cloud/flavorId", same)]),
    row("zones", "The availability zones to spread machines over", |o, v| list(&mut o.spec.zones, v))
        .also(&[("yawol.stackit.cloud/availabilityZone", same), ("loadbalancer.openstack.org/availability-zone", same)]),
    row("server-group-policy", "`soft-anti-affinity`, `anti-affinity` or `none`",
        |o, v| put(&mut o.spec.server_group_policy, v))
        .also(&[("yawol.stackit.cloud/serverGroupPolicy",
            |v| among(v, &[("anti-affinity", "anti-affinity"), ("soft-anti-affinity", "soft-anti-affinity")]))]),
    row("advert-interval", "The time between the machines' heartbeats, such as `200ms`",
        |o, v| millis(v).map(|it| o.spec.advert_milliseconds = it)),
    row("ssh-key-pair", "Let this key pair log in to the machines",
        |o, v| put(&mut o.spec.ssh.get_or_insert_default().key_pair, v)),
    row("ssh-source-ranges", "The CIDRs that may log in",
        |o, v| list(&mut o.spec.ssh.get_or_insert_default().source_ranges, v)),
    row("adopt", "`true` takes the Service over from another controller", |o, v| flag(&mut o.adopt, v)),
];

pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(move |_| !text.trim().is_empty())
}

fn parse<T: FromStr>(text: &str) -> Outcome<T> {
    text.parse().map_err(|_| format!("{text:?} is not a whole number"))
}

/// For text and numbers.
fn put<T: FromStr>(slot: &mut T, text: &str) -> Outcome {
    parse(text).map(|value| *slot = value)
}

fn list<T: FromStr>(slot: &mut Vec<T>, text: &str) -> Outcome {
    items(text).filter(|item| !item.is_empty()).map(parse).collect::<Outcome<_>>().map(|values| *slot = values)
}

/// As Go reads one, since the other controllers do.
pub fn parse_bool(text: &str) -> Outcome<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    }
}

fn flag(slot: &mut bool, text: &str) -> Outcome {
    parse_bool(text).map(|value| *slot = value)
}

fn truth(text: &str) -> Outcome<String> {
    parse_bool(text).map(|value| value.to_string())
}

fn same(text: &str) -> Outcome<String> {
    Ok(text.to_owned())
}

fn among(text: &str, meanings: &[(&str, &str)]) -> Outcome<String> {
    let words = || meanings.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
    let found = meanings.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
    found.map(|(_, meaning)| (*meaning).to_owned()).ok_or_else(|| format!("{text:?} is not one of {}", words()))
}

fn millis(text: &str) -> Outcome<u32> {
    let duration = text.parse().map(std::time::Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    let millis = duration.ok().and_then(|duration| duration.as_millis().try_into().ok());
    millis.ok_or_else(|| format!("{text:?} is not a duration of at most 49 days, such as 90 or 1m30s"))
}

fn additional(options: &mut Options, text: &str) -> Outcome {
    let network = |item: &str| {
        let (network, subnet) = item.split_once('/').unwrap_or((item, ""));
        AdditionalNetwork { network: network.to_owned(), subnet: subnet.to_owned() }
    };
    options.spec.additional_networks = items(text).filter(|item| !item.is_empty()).map(network).collect();
    Ok(())
}

/// Kubernetes ignores host bits. An empty entry is a mistake, and must not come to mean everyone.
pub fn source_ranges<'a>(entries: impl Iterator<Item = &'a str>) -> Outcome<Vec<String>> {
    let range = |entry: &str| entry.trim().parse::<IpNet>().map_err(|_| format!("{entry:?} is not a CIDR"));
    entries.map(|entry| Ok(range(entry)?.trunc().to_string())).collect()
}

/// The table as the manual shows it.
#[cfg(test)]
pub fn reference() -> String {
    let mut text = format!("| `{PREFIX}` | Value | Also read from |\n|---|---|---|\n");
    for row in TABLE {
        let mark = match row.names {
            _ if row.restricts => " (restricts)",
            Names::Networks => " (needs `--allow-network`)",
            Names::Addresses => " (needs `--allow-address`)",
            Names::Nothing => "",
        };
        let theirs: Vec<_> = row.theirs.iter().map(|(name, _)| format!("`{name}`")).collect();
        text += &format!("| `{}` | {}{mark} | {} |\n", row.name, row.help, theirs.join("<br>"));
    }
    text
}
