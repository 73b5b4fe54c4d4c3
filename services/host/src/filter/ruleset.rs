//! What the kernel must hold for each port and group, in nftables' language.
//!
//! A packet's mark says which port's bridge it is on, and is odd on the way in. A connection's mark is
//! the epoch in which the rules last admitted it, or 0 once they refused it. Each change starts an
//! epoch, so an established packet passes on one comparison, and yet a removed rule cuts its
//! connections, as in Neutron.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;

use crate::model::{Detail, Entry, Group, Peer, Port, Rule, World};
use crate::wiring::entrance;

pub(super) const TABLE_PREFIX: &str = "ports_";
/// The mean length of the chains that a group's rules are cut into.
const CHUNK: u64 = 32;
/// A frame with a VLAN tag would skip the IP hooks, and its receiver ignores the tag if that names VLAN 0.
/// So every rule that accepts a frame names its type.
const UNTAGGED: [&str; 4] = ["ether type ip accept", "ether type ip6 accept", "ether type arp accept", "drop"];
/// Two entries for each port that there can be. A map of known size gets the kernel's fastest hash table.
const MAP_SIZE: u32 = 2 << 16;

/// What the kernel holds for one object. Those that others refer to sort first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Subject {
    Members(u32),
    Group(u32),
    Port(u32),
}

/// All that a subject's items follow from. Cheap to compare.
#[derive(PartialEq)]
pub(super) enum Source {
    Members(u32, Vec<IpNet>),
    Group(Arc<Entry<Group>>),
    Port(Arc<Entry<Port>>),
}

/// Each with its table's family. Those that others refer to sort first.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Item {
    /// A name and a type. Its lines are its elements.
    Set(String, &'static str),
    /// Part of a group's rules, named after its content.
    Chunk(String),
    Chain(&'static str, String),
    /// A map and a key. Its one line is the value, which never changes.
    Element(&'static str, &'static str, String),
}

pub(super) type Items = BTreeMap<Item, Vec<String>>;

/// Only ports that are on a server carry packets, and only their groups need be loaded.
pub(super) fn sources(world: &World) -> BTreeMap<Subject, Source> {
    let attached = world.servers.values().flat_map(|server| world.interfaces(server));
    let ports: Vec<_> = attached.map(|(_, port)| port).filter(|port| port.secured).collect();
    let groups: BTreeSet<_> = ports.iter().flat_map(|port| &port.groups).collect();
    let groups: Vec<_> = groups.into_iter().map(|id| &world.groups[id]).collect();
    let remotes = groups.iter().flat_map(|group| &group.remotes);
    let mut members: BTreeMap<_, Vec<IpNet>> = remotes.map(|id| (id, Vec::new())).collect();
    for (port, group) in world.ports.values().flat_map(|port| port.groups.iter().map(move |group| (port, group))) {
        if let Some(members) = members.get_mut(group) {
            members.extend(port.sources().map(|(_, cidr)| cidr));
        }
    }

    let members = members.into_iter().map(|(id, members)| (world.groups[id].number(), members));
    let members = members.map(|(number, members)| (Subject::Members(number), Source::Members(number, members)));
    let groups = groups.into_iter().map(|group| (Subject::Group(group.number()), Source::Group(group.clone())));
    let ports = ports.into_iter().map(|port| (Subject::Port(port.number()), Source::Port(port.clone())));
    members.chain(groups).chain(ports).collect()
}

impl Source {
    pub(super) fn items(&self, world: &World) -> Items {
        match self {
            Self::Members(number, members) => member_sets(*number, members),
            Self::Group(group) => group_chains(world, group),
            Self::Port(port) => port_chains(world, port),
        }
    }
}

fn protocol(ipv6: bool) -> &'static str {
    if ipv6 { "ip6" } else { "ip" }
}

fn way(egress: bool) -> &'static str {
    if egress { "out" } else { "in" }
}

fn member_sets(number: u32, members: &Vec<IpNet>) -> Items {
    let members = IpNet::aggregate(members);
    let set = |(ipv6, kind)| {
        let elements = members.iter().filter(|cidr| cidr.addr().is_ipv6() == ipv6).map(IpNet::to_string);
        (Item::Set(format!("g{number}_{}", protocol(ipv6)), kind), elements.collect())
    };
    [(false, "ipv4_addr"), (true, "ipv6_addr")].map(set).into()
}

fn digest(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// The cuts depend on the rules' content and not on their positions, so a change of one rule
/// replaces one short chain, however long the group is.
fn group_chains(world: &World, group: &Entry<Group>) -> Items {
    let mut items = Items::new();
    for egress in [false, true] {
        let name = format!("g{}_{}", group.number(), way(egress));
        let rules: Vec<_> = group.rules.iter().filter(|it| it.egress == egress).map(|it| rule(world, it)).collect();
        let runs = rules.split_inclusive(|rule| digest(rule).is_multiple_of(CHUNK));
        let mut jumps = Vec::new();
        for chunk in runs.flat_map(|run| run.chunks(4 * CHUNK as usize)) {
            let name = format!("{name}_{:016x}", digest(chunk));
            jumps.push(format!("jump {name}"));
            items.insert(Item::Chunk(name), chunk.to_vec());
        }
        items.insert(Item::Chain("inet", name), jumps);
    }
    items
}

/// The transport's fields come first, since they rule out the most.
fn rule(world: &World, rule: &Rule) -> String {
    let transport = match (rule.protocol, rule.detail) {
        (None, _) => String::new(),
        (Some(number), Detail::Any) => format!("meta l4proto {number} "),
        (Some(number), Detail::Ports(first, last)) if first == last => {
            format!("meta l4proto {number} th dport {first} ")
        }
        (Some(number), Detail::Ports(first, last)) => format!("meta l4proto {number} th dport {first}-{last} "),
        (Some(number), Detail::Icmp(kind, None)) => format!("meta l4proto {number} @th,0,8 {kind} "),
        (Some(number), Detail::Icmp(kind, Some(code))) => {
            format!("meta l4proto {number} @th,0,16 {} ", kind << 8 | code)
        }
    };
    let (protocol, field) = (protocol(rule.ipv6), if rule.egress { "daddr" } else { "saddr" });
    match &rule.peer {
        Peer::Anyone => format!("{transport}meta nfproto ipv{} goto admit", if rule.ipv6 { 6 } else { 4 }),
        Peer::Cidr(cidr) => format!("{transport}{protocol} {field} {} goto admit", cidr.trunc()),
        Peer::Group(id) => {
            format!("{transport}{protocol} {field} @g{}_{protocol} goto admit", world.groups[id].number())
        }
    }
}

fn port_chains(world: &World, port: &Entry<Port>) -> Items {
    let (number, mut items) = (port.number(), Items::new());
    for egress in [true, false] {
        let (mark, chain) = (entrance(number, egress).to_string(), format!("p{number}_{}", way(egress)));
        let jumps = port.groups.iter().map(|id| format!("jump g{}_{}", world.groups[id].number(), way(egress)));
        items.insert(Item::Chain("inet", chain.clone()), jumps.collect());
        items.insert(Item::Element("inet", "ports", mark.clone()), vec![format!("jump {chain}")]);
        items.insert(Item::Element("inet", "zones", mark.clone()), vec![number.to_string()]);
        let mut rules = vec![format!("meta mark set {mark}")];
        rules.extend(if egress { against_spoofing(port) } else { UNTAGGED.map(str::to_owned).into() });
        items.insert(Item::Chain("bridge", chain.clone()), rules);
        items.insert(Item::Element("bridge", "entrances", mark), vec![format!("goto {chain}")]);
    }
    items
}

/// A port may send, and answer neighbours, only from its own addresses.
fn against_spoofing(port: &Port) -> Vec<String> {
    let macs: BTreeSet<_> = port.sources().map(|(mac, _)| mac).chain([port.mac]).collect();
    let link_local = macs.into_iter().map(|mac| (mac, IpNet::from(mac.link_local())));
    let (ipv6, ipv4): (Vec<_>, Vec<_>) = port.sources().chain(link_local).partition(|it| it.1.addr().is_ipv6());
    let sender = |(mac, cidr): &(_, IpNet)| {
        format!("ether saddr {mac} ether type {0} {0} saddr {cidr} accept", protocol(cidr.addr().is_ipv6()))
    };
    let bits = |address| if let IpAddr::V6(address) = address { address.to_bits() } else { 0 };
    let other_target =
        |(_, cidr): &(_, IpNet)| format!("@th,64,128 & {:#x} != {:#x}", bits(cidr.netmask()), bits(cidr.addr()));

    let mut rules: Vec<_> = ipv4.iter().map(sender).collect();
    rules.push(format!(
        "icmpv6 type nd-neighbor-advert {} drop",
        ipv6.iter().map(other_target).collect::<Vec<_>>().join(" ")
    ));
    rules.extend(ipv6.iter().map(sender));
    // Probes for a duplicate address come from no address.
    let probe = (port.mac, IpAddr::from(Ipv4Addr::UNSPECIFIED).into());
    let arp = ipv4.iter().chain([&probe]);
    rules.extend(arp.map(|(mac, cidr)| {
        format!("ether saddr {mac} ether type arp arp saddr ether {mac} arp saddr ip {cidr} accept")
    }));
    rules.push(format!(
        "ether saddr {} ether type ip6 ip6 saddr {} icmpv6 type nd-neighbor-solicit accept",
        port.mac,
        Ipv6Addr::UNSPECIFIED
    ));
    rules.push("drop".to_owned());
    rules
}

/// Tables that no packet passes yet.
pub(super) fn declare(table: &str) -> String {
    format!(
        "table bridge {table} {{
            map entrances {{ typeof iifgroup : verdict; size {MAP_SIZE}; }}
        }}
        table inet {table} {{
            map zones {{ typeof meta mark : ct zone; size {MAP_SIZE}; }}
            map ports {{ type mark : verdict; }}
            chain admit {{}}
            chain judge {{
                meta mark & 1 == 0 udp sport . udp dport {{ 67 . 68, 547 . 546 }} drop
                meta mark & 1 == 0 icmpv6 type nd-router-advert drop
                icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert, mld-listener-query, mld2-listener-report }} accept
                ct state invalid drop
                ct state related ct mark != 0 accept
                ct direction reply ct mark != 0 accept
                meta mark vmap @ports
                ct mark set 0
            }}
        }}\n"
    )
}

/// The bridge hook runs before the bridge hands a packet to the IP hooks.
pub(super) fn hook(table: &str) -> String {
    format!(
        "table bridge {table} {{
            chain enter {{
                type filter hook prerouting priority filter
                iifgroup vmap @entrances
            }}
        }}
        table inet {table} {{
            chain track {{
                type filter hook prerouting priority raw
                ct zone set meta mark map @zones
            }}
            chain cross {{ type filter hook forward priority filter; }}
        }}\n"
    )
}

pub(super) fn start_epoch(table: &str, epoch: u32) -> String {
    format!(
        "flush chain inet {table} admit
        add rule inet {table} admit ct mark set {epoch} accept
        flush chain inet {table} cross
        add rule inet {table} cross ct mark {epoch} accept
        add rule inet {table} cross jump judge
        add rule inet {table} cross drop\n"
    )
}
