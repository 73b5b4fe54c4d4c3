//! Answers whether a Firewall lets a packet through, and whose rules do.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use fairlead_cloud::ObjectExt;
use fairlead_proto::internal::{ObjectType, Port};
use fairlead_proto::v1::{Allow, CheckFirewallRequest, CheckFirewallResponse, Firewall, FirewallMatch, Metadata};
use fairlead_proto::{Error, Kind, Result, fields};
use fairlead_rpc::Caller;
use fairlead_store::Key;

use crate::Service;
use crate::rules::{Direction, Family, Peer, Protocol, Rule, Span, spec, wire};
use crate::wanted::{self, Wanted};

const MAX_MATCHES: usize = 100;
/// How old the cloud's side of an answer may be.
const RECENT: Duration = Duration::from_millis(200);

pub async fn check(service: Service, caller: Caller, request: CheckFirewallRequest) -> Result<CheckFirewallResponse> {
    let key = Key::named::<Firewall>(&caller, "name", &request.name)?;
    let (address, packet) = packet(&request)?;
    let view = service.store.latest_view().await?;
    let firewall: std::sync::Arc<Firewall> =
        view.get(key.project(), key.name()).ok_or_else(|| Error::not_found(Firewall::KIND, key.name()))?;
    let (cloud, id) = (service.cloud(&firewall)?, &firewall.status.id);
    let wanted = Wanted::new(&view, &firewall, id);

    let mut joined = BTreeSet::new();
    if wanted.rules.iter().any(|rule| matches!(rule.peer, Peer::Members(..))) {
        let ports = cloud.list_within(ObjectType::Port, RECENT).await?;
        let ports = ports.iter().map(|it| it.port()).filter(|port| has_address(port, address));
        joined.extend(ports.flat_map(|port| port.security_group_ids.iter().cloned()));
    }
    let is_member = |firewall: &str| wanted.groups.get(firewall).is_some_and(|id| joined.contains(id));
    let admits = |rule: &Rule| rule.admits(&packet, is_member);

    let matches: Vec<_> = find_matches(&wanted, &admits).take(MAX_MATCHES).collect();
    let allowed = !matches.is_empty();
    let groups = cloud.list_within(ObjectType::SecurityGroup, RECENT).await?;
    let held =
        groups.iter().find(|group| group.id == *id).map(|it| wire::read(&it.security_group().rules, &wanted.groups));
    let in_force = held.iter().flatten().filter_map(|held| held.rule.as_ref()).any(admits) == allowed;
    let message = match (allowed, in_force) {
        (true, true) => format!("{packet} is allowed"),
        (true, false) => format!("{packet} is allowed, but the cloud still blocks it"),
        (false, true) => format!("{packet} is blocked: no rule allows it"),
        (false, false) => format!("{packet} is allowed by no rule, but the cloud still admits it"),
    };
    Ok(CheckFirewallResponse { allowed, in_force, message, matches })
}

fn find_matches<'a>(wanted: &'a Wanted, admits: &'a impl Fn(&Rule) -> bool) -> impl Iterator<Item = FirewallMatch> {
    let firewall = wanted.firewall;
    let found = |kind: &str, metadata: &Metadata, field: String, rule: &Rule| FirewallMatch {
        resource: format!("{kind}/{}", metadata.name),
        owner: metadata.owner.clone(),
        field,
        rule: rule.to_string(),
        description: String::new(),
    };
    let open = wanted::open_egress(firewall).filter(admits);
    let open = open.map(move |rule| found("Firewall", &firewall.metadata, "spec.limitEgress".to_owned(), &rule));
    let parts = wanted.parts.iter().filter(|part| wanted::counts(firewall, part));
    let parts = parts.map(|part| ("FirewallRule", &part.metadata, &part.spec.allow));
    let lists = [("Firewall", &firewall.metadata, &firewall.spec.allow)].into_iter().chain(parts);
    open.chain(lists.flat_map(move |(kind, metadata, list)| {
        list.iter().enumerate().filter_map(move |(index, allow): (usize, &Allow)| {
            let rule = wanted::read([allow]).into_iter().find(admits)?;
            let description = allow.description.clone();
            Some(FirewallMatch { description, ..found(kind, metadata, format!("spec.allow[{index}]"), &rule) })
        })
    }))
}

fn has_address(port: &Port, address: IpAddr) -> bool {
    let own = port.fixed_ips.iter().map(|it| &it.address);
    let mut ranges = own.chain(port.allowed_addresses.iter().map(|it| &it.address));
    ranges.any(|range| fields::cidr("", range).is_ok_and(|range| range.contains(&address)))
}

/// The peer's address, and the rule that admits this one packet.
fn packet(request: &CheckFirewallRequest) -> Result<(IpAddr, Rule)> {
    let (direction, address) = match (request.source.as_str(), request.destination.as_str()) {
        (source, "") => (Direction::Ingress, fields::address("source", source)?),
        ("", destination) => (Direction::Egress, fields::address("destination", destination)?),
        _ => return Err(Error::invalid("destination", "give a source or a destination, not both")),
    };
    let protocol = match request.protocol.as_str() {
        "" => Protocol::TCP,
        text => spec::protocol("protocol", text)?.over(Family::of(address)),
    };
    let byte = |field, number| fields::within(field, number, 0..=255).map(|number| number as u8);
    let span = match protocol {
        Protocol::Any => return Err(Error::invalid("protocol", "a packet has one protocol: name it")),
        _ if protocol.has_ports() => fields::port("port", request.port).map(|port| Span { first: port, last: port })?,
        _ if request.port != 0 => return Err(Error::invalid("port", format!("protocol {protocol} has no ports"))),
        _ if protocol.is_icmp() => {
            let echo = if protocol == Protocol::ICMP { 8 } else { 128 };
            Span::icmp(byte("icmpType", request.icmp_type.unwrap_or(echo))?, Some(byte("icmpCode", request.icmp_code)?))
        }
        _ => protocol.whole(),
    };
    Ok((address, Rule { direction, protocol, peer: Peer::Net(address.into()), span }))
}
