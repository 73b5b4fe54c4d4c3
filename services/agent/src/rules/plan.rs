//! The part of the rule set that follows the configuration, and the `nft` commands from one such plan to the next.
//!
//! Endpoints sit in one flat map, by frontend and slot. A listener's chain only picks a slot, so it is
//! bound to no map and loads in constant time. Endpoints of equal weight form a class that takes
//! turns, which makes any weights exact with one element an endpoint.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Write;
use std::net::IpAddr;

use fairlead_proto::balancing::SNAT_PORTS;
use ipnet::IpNet;

use super::{Counters, Counts};
use crate::OWN_PORTS;
use crate::config::{Balancer, Config, Endpoint, FrontendPort, Group, Protocol, Tag, Target, same_family};
use crate::decision::Decision;
use crate::selection::{affinity_slots, deal, stable_hash};

/// The kernel counts a balancer's connections in a list, which suits only small limits. `flows` watches all limits.
const MAX_EXACT_LIMIT: u32 = 1000;
/// Classes take turns if a round is no longer than this. Else a turn would be a burst, and chance decides.
const MAX_ROUND: u32 = 32;
const LEAST_ROOM: usize = 192;
/// Chains with hooks, by which the proxy's connections to endpoints skip the connection table.
/// Every packet pays for a hook, so they exist only while a listener is proxied.
const UNTRACKED: [(&str, &str, &str, &str); 2] =
    [("untrack_in", "prerouting", "daddr", "dport"), ("untrack_out", "output", "saddr", "sport")];

#[derive(Default)]
pub struct Plan {
    pub idle: Idle,
    /// Whether any listener is proxied.
    pub proxies: bool,
    /// No rule uses the connection table. It is fixed when the table is made.
    pub bare: bool,
    /// The frontends that the table's sets can hold. It is fixed when the table is made.
    pub room: usize,
    timeouts: BTreeSet<(Protocol, u32)>,
    chains: BTreeMap<String, Vec<String>>,
    /// A set's name, and an element.
    members: BTreeSet<(String, String)>,
    pools: BTreeMap<FrontendPort, Pool>,
}

/// The kernel's default timeouts, in seconds. A copied flow can have no other, so they are the longest in use.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Idle {
    pub tcp: u32,
    pub udp: u32,
}

#[derive(Default, PartialEq)]
enum Pool {
    #[default]
    Empty,
    /// By weight. An endpoint keeps its place in its class, so that a change touches few elements.
    Classes(BTreeMap<u32, Vec<Target>>),
    Affinity {
        endpoints: Vec<Endpoint>,
        slots: usize,
    },
}

/// What the rules depend on besides the decision.
pub struct Circumstances<'a> {
    /// The balancers that may start no connection.
    pub full: &'a BTreeSet<String>,
    pub settled: bool,
    pub tracking: Tracking,
}

/// Whether the kernel tracks connections.
#[derive(Clone, Copy, PartialEq)]
pub enum Tracking {
    Off,
    /// It does not know all of the proxy's yet, and lets their packets pass.
    Starting,
    On,
}

impl Plan {
    pub fn new(decision: &Decision, circumstances: &Circumstances, before: &Self) -> Self {
        let config = &*decision.config;
        let mut plan = Self { idle: Idle::longest(config), timeouts: before.timeouts.clone(), ..Self::default() };
        plan.room = if before.room > 0 { before.room } else { (4 * decision.choices.len()).max(LEAST_ROOM) };
        plan.bare = circumstances.tracking == Tracking::Off;
        plan.chains.insert("ssh".to_owned(), only_from(&config.ssh_ranges));
        plan.proxies = config.listeners().any(|listener| listener.proxy.is_some());
        if !plan.bare {
            plan.chains.insert("sources".to_owned(), sources(&config.group));
            for (name, _, address, port) in UNTRACKED.into_iter().filter(|_| plan.proxies) {
                plan.chains.insert(name.to_owned(), untrack(&config.group, address, port));
            }
        }
        let flags = [("settled", circumstances.settled), ("adopting", circumstances.tracking == Tracking::Starting)];
        plan.members.extend(flags.iter().filter(|(_, on)| *on).map(|(set, _)| (set.to_string(), "tcp".to_owned())));
        for interface in &config.group.interfaces {
            let frontends = interface.frontends.iter().map(|address| ("frontends", *address));
            for (set, address) in frontends.chain(interface.moving().map(|address| ("moving", address))) {
                plan.members.insert((format!("{set}_{}", family(address)), address.to_string()));
            }
        }
        for balancer in &config.balancers {
            let gate = gate(balancer, circumstances.full.contains(&balancer.name));
            let gate_name = format!("gate_{:016x}", stable_hash(balancer.name.bytes()));
            for (frontend, listener, choice) in decision.frontends(balancer) {
                let mut rules = Vec::from_iter((!gate.is_empty()).then(|| format!("jump {gate_name}")));
                if listener.idle_seconds != plan.idle.of(listener.protocol) && listener.proxy.is_none() {
                    plan.timeouts.insert((listener.protocol, listener.idle_seconds));
                    rules.push(format!("ct timeout set \"idle_{}_{}\"", listener.protocol, listener.idle_seconds));
                }
                let endpoints: Vec<_> = choice.endpoints.iter().filter(|it| it.weight > 0).copied().collect();
                let pool = if endpoints.is_empty() || listener.proxy.is_some() {
                    rules.push(if endpoints.is_empty() { "goto refuse" } else { "goto proxied" }.to_owned());
                    Pool::Empty
                } else if balancer.affinity {
                    let (ip, slots) = (family(frontend.address), affinity_slots(listener.endpoints.len()));
                    rules.push(format!("meta mark set jhash {ip} saddr mod {slots} seed 1 goto translate"));
                    Pool::Affinity { endpoints, slots }
                } else {
                    let classes = classify(&endpoints, before.pools.get(&frontend));
                    rules.extend(take_turns(&classes));
                    Pool::Classes(classes)
                };
                plan.chains.insert(chain(frontend), rules);
                plan.pools.insert(frontend, pool);
            }
            if !gate.is_empty() {
                plan.chains.insert(gate_name, gate);
            }
        }
        plan
    }

    /// New frontends come before the old ones go.
    pub fn has_room_for(&self, decision: &Decision) -> bool {
        let new = decision.choices.keys().filter(|frontend| !self.pools.contains_key(frontend));
        self.pools.len() + new.count() <= self.room
    }

    /// The steps from `before` to this plan. The rule set is sound after each, so that a
    /// transaction may end between any two. New frontends start counting at `counters`.
    pub fn steps_from(&self, before: &Self, table: &str, counters: &Counters) -> Vec<String> {
        let table = format!("inet {table}");
        let element = |verb: &str, set: &str, element: &str| format!("{verb} element {table} {set} {{ {element} }}\n");
        // What new rules need comes first, then the rules, then the removal of what the old ones needed.
        let (mut steps, mut last) = (Vec::new(), Vec::new());

        for (protocol, seconds) in self.timeouts.difference(&before.timeouts) {
            let states =
                if *protocol == Protocol::Tcp { ["established", "close_wait"] } else { ["unreplied", "replied"] };
            let policy = states.map(|state| format!("{state}: {seconds}")).join(", ");
            let body = format!("protocol {protocol}; l3proto ip; policy = {{ {policy} }};");
            steps.push(format!("add ct timeout {table} idle_{protocol}_{seconds} {{ {body} }}\n"));
        }
        let frontends: BTreeSet<_> = self.pools.keys().chain(before.pools.keys()).collect();
        for frontend in frontends {
            let [old, new] = [before, self].map(|plan| plan.pools.get(frontend).unwrap_or(&Pool::Empty));
            if old == new {
                continue;
            }
            let (ip, key, old, new) = (family(frontend.address), key(*frontend), old.slots(), new.slots());
            let write = |out: &mut String, verb: &str, slot: u32, Target { address, network }: Target| {
                let (endpoint, key) = (format!("{} . {}", address.ip(), address.port()), format!("{key} . {slot}"));
                *out += &element(verb, &format!("endpoints_{ip}"), &format!("{key} : {endpoint}"));
                if network != Tag::DEFAULT {
                    *out += &element(verb, &format!("networks_{ip}"), &format!("{key} : {}", network.0));
                }
            };
            for (&slot, &target) in new.iter().filter(|(slot, target)| old.get(slot) != Some(target)) {
                let mut step = String::new();
                old.get(&slot).inspect(|old| write(&mut step, "delete", slot, **old));
                write(&mut step, "add", slot, target);
                steps.push(step);
            }
            for (&slot, &target) in old.iter().filter(|(slot, _)| !new.contains_key(slot)) {
                let mut step = String::new();
                write(&mut step, "delete", slot, target);
                last.push(step);
            }
        }
        // Gates sort before the listeners that jump to them.
        for (name, rules) in self.chains.iter().filter(|(name, rules)| before.chains.get(*name) != Some(rules)) {
            let mut step = match UNTRACKED.iter().find(|it| it.0 == name) {
                _ if before.chains.contains_key(name) => format!("flush chain {table} {name}\n"),
                Some((_, hook, ..)) => {
                    format!("add chain {table} {name} {{ type filter hook {hook} priority raw; }}\n")
                }
                None => format!("add chain {table} {name}\n"),
            };
            rules.iter().for_each(|rule| writeln!(step, "add rule {table} {name} {rule}").expect("it is a string"));
            steps.push(step);
        }
        steps.extend(self.members.difference(&before.members).map(|(set, member)| element("add", set, member)));
        for frontend in self.pools.keys().filter(|frontend| !before.pools.contains_key(frontend)) {
            let entries = entries(*frontend, counters.get(frontend).copied().unwrap_or_default());
            steps.push(entries.map(|(set, key, rest)| element("add", &set, &format!("{key} {rest}"))).concat());
        }
        for frontend in before.pools.keys().filter(|frontend| !self.pools.contains_key(frontend)) {
            steps.push(
                entries(*frontend, Counts::default()).map(|(set, key, _)| element("delete", &set, &key)).concat(),
            );
        }
        steps.extend(before.members.difference(&self.members).map(|(set, member)| element("delete", set, member)));
        steps.append(&mut last);
        let gone = before.chains.keys().rev().filter(|name| !self.chains.contains_key(*name));
        steps.extend(gone.map(|name| format!("flush chain {table} {name}\ndelete chain {table} {name}\n")));
        steps
    }
}

impl Idle {
    fn longest(config: &Config) -> Self {
        Self { tcp: config.longest_idle_seconds(Protocol::Tcp), udp: config.longest_idle_seconds(Protocol::Udp) }
    }

    fn of(self, protocol: Protocol) -> u32 {
        if protocol == Protocol::Tcp { self.tcp } else { self.udp }
    }
}

impl Pool {
    fn slots(&self) -> BTreeMap<u32, Target> {
        match self {
            Self::Empty => BTreeMap::new(),
            Self::Classes(classes) => {
                classes.iter().flat_map(|(weight, class)| (first_slot(*weight)..).zip(class.iter().copied())).collect()
            }
            Self::Affinity { endpoints, slots } => (0..).zip(deal(endpoints, *slots)).collect(),
        }
    }
}

/// Above the slots of affinity, and of every lighter class.
fn first_slot(weight: u32) -> u32 {
    weight << 20
}

fn classify(endpoints: &[Endpoint], before: Option<&Pool>) -> BTreeMap<u32, Vec<Target>> {
    let mut classes = BTreeMap::<u32, Vec<Target>>::new();
    endpoints.iter().for_each(|endpoint| classes.entry(endpoint.weight).or_default().push(endpoint.target));
    let Some(Pool::Classes(before)) = before else { return classes };
    for (class, before) in classes.iter_mut().filter_map(|(weight, class)| Some((class, before.get(weight)?))) {
        let stays = |target: &Target| class.binary_search(target).is_ok();
        let kept: Vec<_> = (0..class.len()).map(|place| before.get(place).copied().filter(stays)).collect();
        let placed: HashSet<_> = kept.iter().flatten().copied().collect();
        let mut others = class.iter().copied().filter(|target| !placed.contains(target));
        *class = kept.into_iter().filter_map(|target| target.or_else(|| others.next())).collect();
    }
    classes
}

/// One rule a class. Each takes its share of the connections that the rules before it left.
fn take_turns(classes: &BTreeMap<u32, Vec<Target>>) -> impl Iterator<Item = String> {
    let share = |weight: u32, class: &[Target]| weight * class.len() as u32;
    let mut left: u32 = classes.iter().map(|(weight, class)| share(*weight, class)).sum();
    classes.iter().rev().map(move |(&weight, class)| {
        let share = share(weight, class);
        let unit = greatest_common_divisor(share, left);
        let (round, turns) = (left / unit, share / unit);
        left -= share;
        let test = match round {
            1 => String::new(),
            ..=MAX_ROUND => format!("numgen inc mod {round} < {turns} "),
            _ => format!("numgen random mod {round} < {turns} "),
        };
        format!("{test}meta mark set numgen inc mod {} offset {} goto translate", class.len(), first_slot(weight))
    })
}

fn greatest_common_divisor(one: u32, other: u32) -> u32 {
    if other == 0 { one } else { greatest_common_divisor(other, one % other) }
}

fn gate(balancer: &Balancer, full: bool) -> Vec<String> {
    let mut rules = if balancer.ranges.is_empty() { Vec::new() } else { only_from(&balancer.ranges) };
    match balancer.max_connections {
        Some(limit @ ..=MAX_EXACT_LIMIT) => rules.push(format!("ct count over {limit} goto refuse")),
        _ if full => rules.push("goto refuse".to_owned()),
        _ => {}
    }
    rules
}

/// Drops every packet from outside `ranges`.
fn only_from(ranges: &[IpNet]) -> Vec<String> {
    let rule = |(ip, protocol): (&str, &str)| {
        let own: Vec<_> = ranges.iter().filter(|it| family(it.addr()) == ip).map(IpNet::to_string).collect();
        match own.is_empty() {
            true => format!("meta nfproto {protocol} drop"),
            false => format!("{ip} saddr != {{ {} }} drop", own.join(", ")),
        }
    };
    [("ip", "ipv4"), ("ip6", "ipv6")].map(rule).into()
}

fn sources(group: &Group) -> Vec<String> {
    let mut rules = Vec::new();
    for interface in &group.interfaces {
        for (index, &address) in interface.snat.iter().enumerate() {
            let left = interface.snat[index..].iter().filter(|other| same_family(**other, address)).count();
            let chance = if left > 1 { format!("numgen random mod {left} 0") } else { String::new() };
            let (ip, mark) = (family(address), interface.tag.0);
            let range = format!("{}-{}", std::net::SocketAddr::new(address, *SNAT_PORTS.start()), SNAT_PORTS.end());
            rules.extend(
                ["tcp", "udp"].map(|l4| format!("ct mark {mark} meta l4proto {l4} {chance} snat {ip} to {range}")),
            );
        }
    }
    rules.push("drop".to_owned());
    rules
}

/// The arguments name the fields that hold the machine's end of a connection that it opened.
fn untrack(group: &Group, address: &str, port: &str) -> Vec<String> {
    let (first, last) = OWN_PORTS.into_inner();
    let rule = |own: IpAddr| format!("{} {address} {own} tcp {port} {first}-{last} notrack accept", family(own));
    group.interfaces.iter().rev().flat_map(|interface| &interface.addresses).map(IpNet::addr).map(rule).collect()
}

/// The elements that every frontend has: the set, the key, and what follows the key.
fn entries(frontend: FrontendPort, counts: Counts) -> [(String, String, String); 4] {
    let FrontendPort { address, protocol, port } = frontend;
    let entry =
        |set: &str, rest| (format!("{set}_{protocol}_{}", family(address)), format!("{address} . {port}"), rest);
    [
        entry("connections", format!("counter packets {} bytes 0", counts.connections)),
        entry("in", format!("counter packets 0 bytes {}", counts.bytes_in)),
        entry("out", format!("counter packets 0 bytes {}", counts.bytes_out)),
        entry("listeners", format!(": goto {}", chain(frontend))),
    ]
}

fn key(FrontendPort { address, protocol, port }: FrontendPort) -> String {
    // By number, which spares nft a look into /etc/protocols for each element.
    format!("{address} . {} . {port}", protocol as u8)
}

fn chain(FrontendPort { address, protocol, port }: FrontendPort) -> String {
    format!("{protocol}_{address}_{port}").replace(':', ".")
}

fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "ip" } else { "ip6" }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decision::tests::config;
    use crate::health::Verdict;

    fn plan(endpoints: &[(u16, u32)], before: &Plan) -> Plan {
        let decision = Decision::new(config(endpoints), |_, _| Verdict::Healthy(None), None);
        Plan::new(&decision, &Circumstances { full: &BTreeSet::new(), settled: false, tracking: Tracking::On }, before)
    }

    #[test]
    fn each_class_takes_its_share_of_what_is_left() {
        let plan = plan(&[(1, 2), (2, 2), (3, 200), (4, 1), (5, 0)], &Plan::default());
        assert_eq!(
            plan.chains["tcp_10.0.0.9_80"][1..],
            [
                "numgen random mod 41 < 40 meta mark set numgen inc mod 1 offset 209715200 goto translate",
                "numgen inc mod 5 < 4 meta mark set numgen inc mod 2 offset 2097152 goto translate",
                "meta mark set numgen inc mod 1 offset 1048576 goto translate",
            ]
        );
    }

    #[test]
    fn one_endpoint_among_thousands_leaves_in_three_steps_and_a_second_pass_takes_none() {
        let mut endpoints: Vec<_> = (1..5000).map(|number| (number, u32::from(number % 7) + 1)).collect();
        let before = plan(&endpoints, &Plan::default());
        endpoints.remove(10);
        let after = plan(&endpoints, &before);
        assert_eq!(after.steps_from(&before, "t", &Counters::new()).len(), 3);
        assert_eq!(plan(&endpoints, &after).steps_from(&after, "t", &Counters::new()), [""; 0]);
    }
}
