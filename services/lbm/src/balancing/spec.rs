//! Checks a LoadBalancer's spec on its own, puts it in canonical form, and knows its defaults.

use std::collections::HashMap;
use std::net::IpAddr;

use fairlead_cloud::HOST;
use fairlead_proto::balancing::{DEFAULT_REPLICAS, MAX_WEIGHT};
use fairlead_proto::internal::FrontendSpec;
use fairlead_proto::v1::{
    AdditionalNetwork, DefaultNetwork, Endpoint, HealthCheck, Infrastructure, Listener, LoadBalancerSpec,
};
use fairlead_proto::{Error, Result, fields, labels};

use crate::addresses;

const MAX_LISTENERS: usize = 2_000;
const MAX_ENDPOINTS: usize = 10_000;
/// Endpoints counted once for each listener that has them.
const MAX_TARGETS: usize = 100_000;
const MAX_SOURCE_RANGES: usize = 1_000;
const MAX_ADDITIONAL_NETWORKS: usize = 8;
const MAX_ZONES: usize = 16;
const MAX_TEXT: usize = 255;
const MAX_PATH: usize = 1024;

pub fn canonicalise(spec: &mut LoadBalancerSpec) -> Result<()> {
    let default = spec.default_network.as_mut().ok_or_else(|| Error::invalid("spec.defaultNetwork", "is required"))?;
    default_network(default)?;
    additional_networks(&mut spec.additional_networks, default)?;
    let networks: Vec<String> = networks(spec).into_iter().map(|it| it.network).collect();

    endpoints("spec.endpoints", &mut spec.endpoints, &networks)?;
    listeners(spec, &networks)?;
    labels::validate("spec.machineSelector", &spec.machine_selector)?;
    source_ranges("spec.sourceRanges", &mut spec.source_ranges)?;
    spec.health_check.iter_mut().try_for_each(|check| health_check("spec.healthCheck", check))?;
    fields::choice("spec.affinity", &mut spec.affinity, &["None", "ClientIP"])?;
    machines(spec)
}

/// Refuses the edits that would cost a balancer its address.
pub fn check_edit(old: &LoadBalancerSpec, new: &LoadBalancerSpec) -> Result<()> {
    fields::immutable("spec.sharedAddress", &old.shared_address, &new.shared_address)?;
    let (Some(old), Some(new)) = (&old.default_network, &new.default_network) else { return Ok(()) };
    fields::immutable("spec.defaultNetwork.network", &old.network, &new.network)?;
    fields::immutable("spec.defaultNetwork.subnet", &old.subnet, &new.subnet)?;
    fields::immutable("spec.defaultNetwork.addresses", &old.addresses, &new.addresses)?;
    fields::immutable("spec.defaultNetwork.pool", &old.pool, &new.pool)?;
    fields::immutable("spec.defaultNetwork.families", &old.families, &new.families)
}

fn text(field: impl std::fmt::Display, text: &str) -> Result<()> {
    fields::at_most(&field, text.len(), MAX_TEXT)?;
    if text.contains(char::is_control) {
        return Err(Error::invalid(field, format!("{text:?} has a control character")));
    }
    Ok(())
}

fn attachment(field: &str, network: &str, subnet: &str) -> Result<()> {
    if network.is_empty() {
        return Err(Error::invalid(format!("{field}.network"), "is required"));
    }
    text(format_args!("{field}.network"), network)?;
    text(format_args!("{field}.subnet"), subnet)
}

fn default_network(default: &mut DefaultNetwork) -> Result<()> {
    let field = |name: &str| format!("spec.defaultNetwork.{name}");
    attachment("spec.defaultNetwork", &default.network, &default.subnet)?;
    text(field("floatingNetwork"), &default.floating_network)?;
    text(field("floatingIp"), &default.floating_ip)?;
    if !default.pool.is_empty() {
        fields::name(field("pool"), &default.pool)?;
    }
    if default.adopt_floating_ip && default.floating_ip.is_empty() {
        return Err(Error::invalid(field("adoptFloatingIp"), "needs a floatingIp to adopt"));
    }

    fields::at_most(field("families"), default.families.len(), 2)?;
    for family in &mut default.families {
        fields::choice(field("families"), family, &["IPv4", "IPv6"])?;
    }
    default.families.retain(|family| !family.is_empty());
    default.families.sort();
    default.families.dedup();

    fields::at_most(field("addresses"), default.addresses.len(), 2)?;
    let read = |(index, text): (usize, &String)| unicast(field(&format!("addresses[{index}]")), text);
    let mut addresses = default.addresses.iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;
    addresses.sort();
    default.addresses = addresses.iter().map(IpAddr::to_string).collect();
    if matches!(addresses[..], [a, b] if a.is_ipv4() == b.is_ipv4()) {
        return Err(Error::invalid(field("addresses"), "give at most one address of each family"));
    }
    if !default.subnet.is_empty() && (addresses.len() > 1 || default.families.len() > 1) {
        return Err(Error::invalid(field("subnet"), "has one family: leave it out for dual stack"));
    }
    if let Some(stray) = addresses.iter().find(|address| !wants_family(default, **address)) {
        return Err(Error::invalid(
            field("addresses"),
            format!("{stray} is not of the families {:?}", default.families),
        ));
    }
    Ok(())
}

fn wants_family(default: &DefaultNetwork, address: IpAddr) -> bool {
    default.families.is_empty() || default.families.iter().any(|wanted| wanted == addresses::family(address))
}

fn additional_networks(networks: &mut Vec<AdditionalNetwork>, default: &DefaultNetwork) -> Result<()> {
    fields::at_most("spec.additionalNetworks", networks.len(), MAX_ADDITIONAL_NETWORKS)?;
    for (index, AdditionalNetwork { network, subnet }) in networks.iter().enumerate() {
        let field = format!("spec.additionalNetworks[{index}]");
        attachment(&field, network, subnet)?;
        let other_subnet = networks.iter().any(|other| other.network == *network && other.subnet != *subnet);
        if other_subnet || (*network == default.network && !subnet.is_empty() && *subnet != default.subnet) {
            return Err(Error::invalid(field, format!("network {network:?} is named twice, with different subnets")));
        }
    }
    networks.retain(|additional| additional.network != default.network);
    networks.sort_by(|a, b| a.network.cmp(&b.network));
    networks.dedup();
    Ok(())
}

/// An address that another host can have.
fn unicast(field: impl std::fmt::Display, text: &str) -> Result<IpAddr> {
    let address = fields::address(&field, text)?.to_canonical();
    let class = match address {
        _ if address.is_loopback() => "a loopback",
        _ if address.is_multicast() => "a multicast",
        _ if address.is_unspecified() => "the unspecified",
        IpAddr::V4(v4) if v4.is_link_local() => "a link-local",
        IpAddr::V6(v6) if v6.is_unicast_link_local() => "a link-local",
        IpAddr::V4(v4) if v4.is_broadcast() || v4.octets()[0] == 0 => "a reserved",
        _ => return Ok(address),
    };
    Err(Error::invalid(field, format!("{address} is {class} address")))
}

fn endpoints(field: &str, endpoints: &mut [Endpoint], networks: &[String]) -> Result<()> {
    fields::at_most(field, endpoints.len(), MAX_ENDPOINTS)?;
    let mut seen = HashMap::with_capacity(endpoints.len());
    for (index, endpoint) in endpoints.iter_mut().enumerate() {
        let address = unicast(format_args!("{field}[{index}].address"), &endpoint.address)?;
        endpoint.address = address.to_string();
        fields::within(format_args!("{field}[{index}].port"), endpoint.port, 0..=65535)?;
        fields::within(format_args!("{field}[{index}].weight"), endpoint.weight.unwrap_or(1), 0..=MAX_WEIGHT)?;
        if !endpoint.network.is_empty() && !networks.contains(&endpoint.network) {
            let message = format!("{:?} is not one of the balancer's networks, {networks:?}", endpoint.network);
            return Err(Error::invalid(format!("{field}[{index}].network"), message));
        }
        if let Some(first) = seen.insert((address, endpoint.port), index) {
            return Err(Error::invalid(format!("{field}[{index}]"), format!("{address} is also {field}[{first}]")));
        }
    }
    Ok(())
}

fn listeners(spec: &mut LoadBalancerSpec, networks: &[String]) -> Result<()> {
    if spec.listeners.is_empty() {
        return Err(Error::invalid("spec.listeners", "at least one is required"));
    }
    fields::at_most("spec.listeners", spec.listeners.len(), MAX_LISTENERS)?;
    let targets: usize = spec.listeners.iter().map(|it| spec.endpoints.len() + it.endpoints.len()).sum();
    fields::at_most("spec.endpoints, counted for each listener", targets, MAX_TARGETS)?;

    let mut seen = HashMap::new();
    for (index, listener) in spec.listeners.iter_mut().enumerate() {
        let field = |name: &str| format!("spec.listeners[{index}].{name}");
        fields::choice(field("protocol"), &mut listener.protocol, &["TCP", "UDP"])?;
        if listener.protocol.is_empty() {
            "TCP".clone_into(&mut listener.protocol);
        }
        fields::port(field("port"), listener.port)?;
        fields::within(field("targetPort"), listener.target_port, 0..=65535)?;
        fields::within(field("idleTimeoutSeconds"), listener.idle_timeout_seconds, 0..=7 * 86_400)?;
        fields::choice(field("proxyProtocol"), &mut listener.proxy_protocol, &["v1", "v2"])?;
        if is_udp(listener) && !listener.proxy_protocol.is_empty() {
            return Err(Error::invalid(field("proxyProtocol"), "works with TCP only"));
        }
        if let Some(check) = &mut listener.health_check {
            health_check(&field("healthCheck"), check)?;
        }
        endpoints(&field("endpoints"), &mut listener.endpoints, networks)?;
        if let Some(first) = seen.insert((is_udp(listener), listener.port), index) {
            let message = format!("{} port {} is also spec.listeners[{first}]", listener.protocol, listener.port);
            return Err(Error::invalid(field("port"), message));
        }
    }
    Ok(())
}

fn health_check(field: &str, check: &mut HealthCheck) -> Result<()> {
    let field = |name: &str| format!("{field}.{name}");
    fields::choice(field("protocol"), &mut check.protocol, &["TCP", "HTTP", "None"])?;
    fields::within(field("port"), check.port, 0..=65535)?;
    fields::at_most(field("path"), check.path.len(), MAX_PATH)?;
    let is_target = check.path.starts_with('/') && check.path.bytes().all(|byte| byte.is_ascii_graphic());
    if !check.path.is_empty() && !is_target {
        return Err(Error::invalid(field("path"), "must start with /, and have spaces and the like percent-encoded"));
    }
    fields::at_most(field("weightHeader"), check.weight_header.len(), MAX_TEXT)?;
    if !check.weight_header.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
        return Err(Error::invalid(field("weightHeader"), "may have only letters, digits, '-' and '_'"));
    }
    if check.protocol == "TCP" && !(check.path.is_empty() && check.weight_header.is_empty()) {
        return Err(Error::invalid(field("protocol"), "a path or a weight header needs HTTP"));
    }
    fields::within(field("intervalMilliseconds"), or(check.interval_milliseconds, 50), 50..=300_000)?;
    fields::within(field("timeoutMilliseconds"), or(check.timeout_milliseconds, 10), 10..=60_000)?;
    fields::within(field("rise"), check.rise, 0..=10)?;
    fields::within(field("fall"), check.fall, 0..=10).map(drop)
}

fn source_ranges(field: &str, ranges: &mut [String]) -> Result<()> {
    fields::at_most(field, ranges.len(), MAX_SOURCE_RANGES)?;
    fields::cidrs(field, ranges).map(drop)
}

fn machines(spec: &mut LoadBalancerSpec) -> Result<()> {
    for (field, key) in [("spec.share", &spec.share), ("spec.sharedAddress", &spec.shared_address)] {
        if !key.is_empty() {
            fields::name(field, key)?;
        }
    }
    fields::within("spec.replicas", or(spec.replicas, 1), 1..=9)?;
    fields::within("spec.advertMilliseconds", or(spec.advert_milliseconds, 10), 10..=10_000)?;
    text("spec.image", &spec.image)?;
    text("spec.flavor", &spec.flavor)?;
    fields::at_most("spec.zones", spec.zones.len(), MAX_ZONES)?;
    spec.zones.iter().try_for_each(|zone| text("spec.zones", zone))?;
    spec.zones.sort();
    spec.zones.dedup();
    let policies = ["soft-anti-affinity", "anti-affinity", "none"];
    fields::choice("spec.serverGroupPolicy", &mut spec.server_group_policy, &policies)?;
    if let Some(ssh) = &mut spec.ssh {
        text("spec.ssh.keyPair", &ssh.key_pair)?;
        source_ranges("spec.ssh.sourceRanges", &mut ssh.source_ranges)?;
        if ssh.key_pair.is_empty() || ssh.source_ranges.is_empty() {
            return Err(Error::invalid("spec.ssh", "needs both a keyPair and sourceRanges"));
        }
    }
    if spec.cloud == HOST { refuse_on_host(spec) } else { Ok(()) }
}

fn refuse_on_host(spec: &LoadBalancerSpec) -> Result<()> {
    let default = spec.default_network.clone().unwrap_or_default();
    let asked = [
        ("spec.defaultNetwork.floatingNetwork", !default.floating_network.is_empty(), "floating IPs"),
        ("spec.defaultNetwork.floatingIp", !default.floating_ip.is_empty(), "floating IPs"),
        ("spec.zones", !spec.zones.is_empty(), "zones"),
        ("spec.serverGroupPolicy", spec.server_group_policy == "anti-affinity", "second host"),
        ("spec.ssh", spec.ssh.is_some(), "SSH: use `fairlead dev exec`"),
        ("spec.image", !["", "agent"].contains(&spec.image.as_str()), "image for balancers but `agent`"),
    ];
    match asked.into_iter().find(|(_, asked, _)| *asked) {
        Some((field, _, what)) => Err(Error::invalid(field, format!("the host cloud has no {what}"))),
        None => Ok(()),
    }
}

/// `value`, unless that is 0 or empty.
pub fn or<T: Default + PartialEq>(value: T, default: T) -> T {
    if value == T::default() { default } else { value }
}

pub fn is_udp(listener: &Listener) -> bool {
    listener.protocol == "UDP"
}

/// The default network, then the additional ones.
pub fn networks(spec: &LoadBalancerSpec) -> Vec<AdditionalNetwork> {
    let default = spec.default_network.iter();
    let default = default.map(|it| AdditionalNetwork { network: it.network.clone(), subnet: it.subnet.clone() });
    default.chain(spec.additional_networks.iter().cloned()).collect()
}

/// What the balancer asks of its frontend.
pub fn frontend(spec: &LoadBalancerSpec) -> FrontendSpec {
    let on_host = spec.cloud == HOST;
    let infrastructure = Infrastructure {
        cloud: spec.cloud.clone(),
        share: spec.share.clone(),
        networks: networks(spec),
        replicas: or(spec.replicas, DEFAULT_REPLICAS),
        image: if on_host { "agent" } else { &spec.image }.to_owned(),
        flavor: spec.flavor.clone(),
        zones: spec.zones.clone(),
        server_group_policy: if on_host { "none" } else { or(&spec.server_group_policy[..], "soft-anti-affinity") }
            .to_owned(),
        // Guests on a hypervisor can stall for longer than processes on one host.
        advert_milliseconds: or(spec.advert_milliseconds, if on_host { 50 } else { 200 }),
        ssh: spec.ssh.clone(),
    };
    FrontendSpec { default_network: spec.default_network.clone(), infrastructure: Some(infrastructure) }
}

/// The check that a listener's endpoints get, with its defaults filled in.
pub fn check_of(spec: &LoadBalancerSpec, listener: &Listener) -> Option<HealthCheck> {
    let check = listener.health_check.as_ref().or(spec.health_check.as_ref()).cloned().unwrap_or_default();
    // A UDP port cannot be probed, and a TCP port of the same number may be anything.
    if check.protocol == "None" || (is_udp(listener) && check.port == 0 && check.protocol.is_empty()) {
        return None;
    }
    let http = check.protocol == "HTTP" || !check.path.is_empty() || !check.weight_header.is_empty();
    Some(HealthCheck {
        protocol: if http { "HTTP" } else { "TCP" }.to_owned(),
        path: if http { or(check.path, "/".to_owned()) } else { String::new() },
        interval_milliseconds: or(check.interval_milliseconds, 2000),
        timeout_milliseconds: or(check.timeout_milliseconds, 1000),
        rise: or(check.rise, 2),
        fall: or(check.fall, 2),
        ..check
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec() -> LoadBalancerSpec {
        LoadBalancerSpec {
            cloud: HOST.into(),
            default_network: Some(DefaultNetwork { network: "front".into(), ..Default::default() }),
            listeners: vec![Listener { port: 80, ..Default::default() }],
            ..Default::default()
        }
    }

    #[test]
    fn addresses_that_no_backend_can_have_are_refused() {
        for (address, class) in [
            ("127.0.0.1", "loopback"),
            ("::1", "loopback"),
            ("::ffff:127.0.0.1", "loopback"),
            ("169.254.1.1", "link-local"),
            ("fe80::1", "link-local"),
            ("224.0.0.18", "multicast"),
            ("ff02::1", "multicast"),
            ("0.0.0.0", "unspecified"),
            ("255.255.255.255", "reserved"),
        ] {
            let mut spec = spec();
            spec.endpoints.push(Endpoint { address: address.into(), ..Default::default() });
            let error = canonicalise(&mut spec).unwrap_err();
            assert_eq!(error.field, "spec.endpoints[0].address");
            assert!(error.message.contains(class), "{error}");
        }
    }

    #[test]
    fn the_order_of_additional_networks_means_nothing() {
        let [one, other] = [["b", "a", "front"], ["a", "b", "a"]].map(|names| {
            let networks = names.map(|name| AdditionalNetwork { network: name.into(), ..Default::default() });
            let mut spec = LoadBalancerSpec { additional_networks: networks.into(), ..spec() };
            canonicalise(&mut spec).unwrap();
            spec
        });
        assert_eq!(one, other);
        assert_eq!(one.additional_networks.len(), 2);
    }

    #[test]
    fn tcp_is_checked_by_default_and_udp_once_a_port_is_named() {
        let udp = Listener { protocol: "UDP".into(), port: 53, ..Default::default() };
        let mut spec = spec();
        assert_eq!(check_of(&spec, &spec.listeners[0]).unwrap().protocol, "TCP");
        assert_eq!(check_of(&spec, &udp), None);
        spec.health_check = Some(HealthCheck { port: 10256, path: "/healthz".into(), ..Default::default() });
        assert_eq!(check_of(&spec, &udp).unwrap().protocol, "HTTP");
    }
}
