//! Rules as a cloud spells them, and as the `openstack` command does.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fairlead_proto::internal::SecurityRule;
use ipnet::IpNet;

use super::plan::Held;
use super::{Direction, Family, Peer, Protocol, Rule, Span};

/// The group of each Firewall that rules may name as their peer.
pub type GroupIds = BTreeMap<String, String>;

/// # Panics
/// If the peer is a Firewall that `groups` lacks.
pub fn write(rule: &Rule, groups: &GroupIds) -> SecurityRule {
    let Rule { direction, protocol, peer, span } = rule;
    let (port_min, port_max) = match span.type_and_code() {
        _ if *span == protocol.whole() => (None, None),
        (kind, code) if protocol.is_icmp() => (Some(kind.into()), code.map(u32::from)),
        _ => (Some(span.first.into()), Some(span.last.into())),
    };
    let (remote_cidr, remote_group_id) = match peer {
        Peer::Net(net) if net.prefix_len() == 0 => Default::default(),
        Peer::Net(net) => (net.to_string(), String::new()),
        Peer::Members(_, firewall) => (String::new(), groups[&**firewall].clone()),
    };
    SecurityRule {
        id: String::new(),
        egress: *direction == Direction::Egress,
        ipv6: peer.family() == Family::V6,
        protocol: if let Protocol::Number(number) = protocol { Some((*number).into()) } else { None },
        port_min,
        port_max,
        remote_cidr,
        remote_group_id,
    }
}

pub fn read(rules: &[SecurityRule], groups: &GroupIds) -> Vec<Held> {
    rules.iter().map(|rule| Held { id: rule.id.clone(), rule: canonical(rule, groups) }).collect()
}

fn canonical(rule: &SecurityRule, groups: &GroupIds) -> Option<Rule> {
    let family = if rule.ipv6 { Family::V6 } else { Family::V4 };
    let protocol = match rule.protocol {
        None => Protocol::Any,
        Some(number) => Protocol::Number(number.try_into().ok()?).over(family),
    };
    let span = match (rule.port_min, rule.port_max) {
        (None, None) => protocol.whole(),
        (Some(kind), code) if protocol.is_icmp() => {
            Span::icmp(kind.try_into().ok()?, code.map(u8::try_from).transpose().ok()?)
        }
        (Some(first), Some(last)) if protocol.has_ports() && first.max(1) <= last => {
            Span { first: first.max(1).try_into().ok()?, last: last.try_into().ok()? }
        }
        _ => return None,
    };
    let peer = match (rule.remote_cidr.as_str(), rule.remote_group_id.as_str()) {
        ("", "") => Peer::Net(family.everyone()),
        // Neutron keeps host bits as they were sent, and ignores them.
        (cidr, "") => Peer::Net(cidr.parse().or_else(|_| cidr.parse::<IpAddr>().map(IpNet::from)).ok()?.trunc()),
        (_, group) => Peer::Members(family, groups.iter().find(|(_, id)| *id == group)?.0.as_str().into()),
    };
    Some(Rule { direction: if rule.egress { Direction::Egress } else { Direction::Ingress }, protocol, peer, span })
}

/// What an admin runs to add the rule. Every word is a number, an address or an id, so none needs quotes.
pub fn create_command(rule: &Rule, group: &str, groups: &GroupIds) -> String {
    let spelt = write(rule, groups);
    let mut words = vec![
        format!("openstack security group rule create --{}", if spelt.egress { "egress" } else { "ingress" }),
        format!("--ethertype {}", rule.peer.family().name()),
        format!("--protocol {}", rule.protocol.to_string().to_lowercase().replace("icmpv6", "ipv6-icmp")),
    ];
    if rule.protocol.is_icmp() {
        words.extend(spelt.port_min.map(|kind| format!("--icmp-type {kind}")));
        words.extend(spelt.port_max.map(|code| format!("--icmp-code {code}")));
    } else {
        words.extend(spelt.port_min.zip(spelt.port_max).map(|(first, last)| format!("--dst-port {first}:{last}")));
    }
    words.push(match &rule.peer {
        Peer::Net(net) => format!("--remote-ip {net} {group}"),
        Peer::Members(..) => format!("--remote-group {} {group}", spelt.remote_group_id),
    });
    words.join(" ")
}

#[cfg(test)]
mod tests {
    use super::super::properties::rules;
    use super::*;

    #[test]
    fn neutrons_spellings_of_one_rule_are_equal() {
        let tcp = SecurityRule { protocol: Some(6), ..SecurityRule::default() };
        for (stored, wanted) in [
            (tcp.clone(), "TCP 1-65535 0.0.0.0/0"),
            (SecurityRule { port_min: Some(1), port_max: Some(65535), ..tcp.clone() }, "tcp 1-65535 0.0.0.0/0"),
            (SecurityRule { remote_cidr: "0.0.0.0/0".into(), ..tcp.clone() }, "6 1-65535 0.0.0.0/0"),
            (SecurityRule { remote_cidr: "10.0.0.7/24".into(), ..tcp.clone() }, "tcp 1-65535 10.0.0.0/24"),
            (SecurityRule { protocol: Some(1), ipv6: true, ..tcp }, "icmpv6 - ::/0"),
        ] {
            assert_eq!(canonical(&stored, &GroupIds::new()), rules(wanted).pop());
        }
    }

    #[test]
    fn the_admins_command_is_exact() {
        let groups = GroupIds::from([("web".into(), "id-of-web".into())]);
        for (rule, flags) in [
            ("tcp 80 10.0.0.0/8", "IPv4 --protocol tcp --dst-port 80:80 --remote-ip 10.0.0.0/8"),
            ("icmp - ::/0", "IPv6 --protocol ipv6-icmp --remote-ip ::/0"),
            ("112 - web", "IPv4 --protocol 112 --remote-group id-of-web"),
        ] {
            let command = create_command(&rules(rule)[0], "id", &groups);
            assert_eq!(command, format!("openstack security group rule create --ingress --ethertype {flags} id"));
        }
    }
}
