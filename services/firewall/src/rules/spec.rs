//! Reads the `allow` lists of specs.

use std::fmt::Display;

use fairlead_proto::v1::Allow;
use fairlead_proto::{Error, Result, fields};

use super::{Direction, Family, Peer, Protocol, Rule, Span};

const MAX_ENTRIES: usize = 5000;
/// In one resource, over all its entries.
const MAX_PEERS: usize = 10_000;
const MAX_DESCRIPTION_BYTES: usize = 255;
const ANY: &str = "any";

/// Validates the list and rewrites it in its one spelling.
pub fn admit(list: &mut [Allow]) -> Result<()> {
    fields::at_most("spec.allow", list.len(), MAX_ENTRIES)?;
    let peers = |it: &Allow| {
        it.sources.len() + it.source_firewalls.len() + it.destinations.len() + it.destination_firewalls.len()
    };
    fields::at_most("spec.allow[*].sources and destinations", list.iter().map(peers).sum(), MAX_PEERS)?;
    list.iter_mut().enumerate().try_for_each(|(index, allow)| {
        canonicalise(allow).map_err(|error| {
            let field = format!("spec.allow[{index}].{}", error.field);
            error.at(field)
        })
    })
}

fn canonicalise(allow: &mut Allow) -> Result<()> {
    fields::at_most("description", allow.description.len(), MAX_DESCRIPTION_BYTES)?;
    fields::choice("family", &mut allow.family, &Family::BOTH.map(Family::name))?;
    allow.protocol = protocol("protocol", &allow.protocol)?.to_string();
    read(allow, &mut Vec::new())?;
    for text in allow.sources.iter_mut().chain(&mut allow.destinations) {
        *text = if is_any(text) { ANY.to_owned() } else { fields::cidr("", text)?.to_string() };
    }
    Ok(())
}

/// Appends one rule for each peer and family. Errors name fields from the entry down.
pub fn read(allow: &Allow, rules: &mut Vec<Rule>) -> Result<()> {
    let protocol = protocol("protocol", &allow.protocol)?;
    let span = span(allow, protocol)?;
    let only = only_family(allow, protocol)?;
    let families = || Family::BOTH.into_iter().filter(move |family| only.is_none_or(|only| only == *family));
    let direction = direction(allow)?;
    let (side, nets, firewalls) = match direction {
        Direction::Ingress => ("source", &allow.sources, &allow.source_firewalls),
        Direction::Egress => ("destination", &allow.destinations, &allow.destination_firewalls),
    };
    let rule = |peer: Peer| Rule { direction, protocol: protocol.over(peer.family()), peer, span };

    for (index, text) in nets.iter().enumerate() {
        if is_any(text) {
            rules.extend(families().map(|family| rule(Peer::Net(family.everyone()))));
            continue;
        }
        let field = format_args!("{side}s[{index}]");
        let net = fields::cidr(field, text)?;
        if let Some(only) = only.filter(|only| *only != Family::of(net.addr())) {
            let message =
                format!("{net} is not {}, which the rule's family, protocol or ICMP type is for", only.name());
            return Err(Error::invalid(field, message));
        }
        rules.push(rule(Peer::Net(net)));
    }
    for (index, name) in firewalls.iter().enumerate() {
        fields::name(format_args!("{side}Firewalls[{index}]"), name)?;
        rules.extend(families().map(|family| rule(Peer::Members(family, name.as_str().into()))));
    }
    Ok(())
}

/// The Firewalls whose members the list names.
pub fn peer_firewalls(list: &[Allow]) -> impl Iterator<Item = &String> {
    list.iter().flat_map(|allow| allow.source_firewalls.iter().chain(&allow.destination_firewalls))
}

pub fn is_egress(allow: &Allow) -> bool {
    !allow.destinations.is_empty() || !allow.destination_firewalls.is_empty()
}

pub fn protocol(field: impl Display, text: &str) -> Result<Protocol> {
    let text = text.trim();
    let named = Protocol::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, it)| *it);
    // To iptables, protocol 0 is every protocol.
    named.or_else(|| text.parse().ok().filter(|number| *number != 0).map(Protocol::Number)).ok_or_else(|| {
        let choices = "TCP, UDP, SCTP, ICMP, ICMPv6, a number from 1 to 255, or any";
        match text {
            "" => Error::invalid(field, format!("is required: write {choices}")),
            _ => Error::invalid(field, format!("{text:?} is not {choices}")),
        }
    })
}

fn is_any(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case(ANY)
}

fn direction(allow: &Allow) -> Result<Direction> {
    match (!allow.sources.is_empty() || !allow.source_firewalls.is_empty(), is_egress(allow)) {
        (true, false) => Ok(Direction::Ingress),
        (false, true) => Ok(Direction::Egress),
        (true, true) => Err(Error::invalid("destinations", "a rule has sources or destinations: write two rules")),
        (false, false) => {
            Err(Error::invalid("sources", "a rule needs a peer: to admit everyone, write sources: [any]"))
        }
    }
}

fn span(allow: &Allow, protocol: Protocol) -> Result<Span> {
    let Allow { port, end_port, any_port, icmp_type, icmp_code, .. } = *allow;
    if !protocol.has_ports() && (port, end_port) != (0, 0) {
        return Err(Error::invalid("port", format!("protocol {protocol} has no ports: only TCP, UDP and SCTP do")));
    }
    if !protocol.is_icmp() && (icmp_type, icmp_code) != (None, None) {
        return Err(Error::invalid("icmpType", format!("is for ICMP, not for protocol {protocol}")));
    }
    let byte = |field, number| fields::within(field, number, 0..=255).map(|number| number as u8);
    match (icmp_type, icmp_code) {
        (Some(kind), code) => Ok(Span::icmp(byte("icmpType", kind)?, code.map(|it| byte("icmpCode", it)).transpose()?)),
        (None, Some(_)) => Err(Error::invalid("icmpCode", "needs an icmpType")),
        _ if any_port && (port, end_port) != (0, 0) => Err(Error::invalid("anyPort", "contradicts port and endPort")),
        _ if any_port || !protocol.has_ports() => Ok(protocol.whole()),
        _ if port == 0 => Err(Error::invalid("port", "is required: to open every port, write anyPort: true")),
        _ => {
            let first = fields::port("port", port)?;
            let last = if end_port == 0 { first } else { fields::within("endPort", end_port, port..=65535)? as u16 };
            Ok(Span { first, last })
        }
    }
}

/// ICMP's types mean other things in ICMPv6, so a type ties a rule to one family.
fn only_family(allow: &Allow, protocol: Protocol) -> Result<Option<Family>> {
    let stated = Family::BOTH.into_iter().find(|family| family.name() == allow.family);
    let implied = match protocol {
        Protocol::ICMPV6 => Some(Family::V6),
        Protocol::ICMP if allow.icmp_type.is_some() => Some(Family::V4),
        _ => None,
    };
    match (stated, implied) {
        (Some(stated), Some(implied)) if stated != implied => {
            Err(Error::invalid("family", format!("this {protocol} rule is for {}", implied.name())))
        }
        _ => Ok(stated.or(implied)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(protocol: &str, edit: fn(&mut Allow)) -> String {
        let mut list = [Allow { protocol: protocol.into(), sources: vec![" Any".into()], ..Allow::default() }];
        edit(&mut list[0]);
        let mut rules = Vec::new();
        match admit(&mut list).and_then(|()| read(&list[0], &mut rules)) {
            Ok(()) => rules.iter().map(Rule::to_string).collect::<Vec<_>>().join("; "),
            Err(error) => error.field,
        }
    }

    #[test]
    fn nothing_is_open_unless_it_says_so() {
        assert_eq!(outcome("tcp", |_| {}), "spec.allow[0].port");
        assert_eq!(outcome("6", |it| it.end_port = 90), "spec.allow[0].port");
        assert_eq!(outcome("", |it| it.port = 80), "spec.allow[0].protocol");
        assert_eq!(outcome("0", |_| {}), "spec.allow[0].protocol");
        assert_eq!(outcome("icmp", |it| it.sources.clear()), "spec.allow[0].sources");
        assert_eq!(outcome("tcp", |it| it.any_port = true), "TCP from 0.0.0.0/0; TCP from ::/0");
        assert_eq!(outcome("ANY", |it| it.family = "ipv6".into()), "everything from ::/0");
    }

    #[test]
    fn a_field_that_would_be_ignored_is_refused() {
        assert_eq!(outcome("any", |it| it.port = 80), "spec.allow[0].port");
        assert_eq!(outcome("udp", |it| (it.port, it.any_port) = (53, true)), "spec.allow[0].anyPort");
        assert_eq!(outcome("udp", |it| (it.port, it.end_port) = (53, 52)), "spec.allow[0].endPort");
        assert_eq!(outcome("udp", |it| it.port = 65536), "spec.allow[0].port");
        assert_eq!(outcome("112", |it| it.icmp_type = Some(8)), "spec.allow[0].icmpType");
        assert_eq!(outcome("icmp", |it| it.icmp_code = Some(0)), "spec.allow[0].icmpCode");
        assert_eq!(outcome("112", |it| it.destinations = vec!["any".into()]), "spec.allow[0].destinations");
        assert_eq!(outcome("icmpv6", |it| it.sources = vec!["10.0.0.0/8".into()]), "spec.allow[0].sources[0]");
    }

    #[test]
    fn icmp_covers_both_families_until_it_has_a_type() {
        assert_eq!(outcome("icmp", |_| {}), "ICMP from 0.0.0.0/0; ICMPv6 from ::/0");
        assert_eq!(outcome("icmp", |it| it.icmp_type = Some(0)), "ICMP type 0 from 0.0.0.0/0");
        assert_eq!(
            outcome("58", |it| (it.icmp_type, it.icmp_code) = (Some(1), Some(4))),
            "ICMPv6 type 1 code 4 from ::/0"
        );
    }
}
