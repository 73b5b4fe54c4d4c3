//! A security group's rule, in a form where two spellings of one rule are equal.

use fairlead_proto::internal::SecurityRule;
use fairlead_proto::{Error, Result, fields};
use ipnet::IpNet;

const ICMP: u32 = 1;
const ICMPV6: u32 = 58;
/// TCP, UDP, DCCP, SCTP and UDP-Lite.
const WITH_PORTS: [u32; 5] = [6, 17, 33, 132, 136];

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Rule {
    pub egress: bool,
    pub ipv6: bool,
    /// None is any.
    pub protocol: Option<u32>,
    pub detail: Detail,
    pub peer: Peer,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Detail {
    Any,
    Ports(u16, u16),
    /// A type, and perhaps a code.
    Icmp(u32, Option<u32>),
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Peer {
    Anyone,
    /// With host bits as sent, as Neutron keeps them.
    Cidr(IpNet),
    Group(String),
}

impl Rule {
    pub(super) fn parse(rule: &SecurityRule) -> Result<Self> {
        let protocol = match rule.protocol {
            Some(ICMP) if rule.ipv6 => Some(ICMPV6),
            Some(ICMPV6) if !rule.ipv6 => return Err(Error::invalid("protocol", "ICMPv6 needs an IPv6 rule")),
            number => number.map(|number| fields::within("protocol", number, 0..=255)).transpose()?,
        };
        let byte = |field, number| fields::within(field, number, 0..=255);
        let detail = match (protocol, rule.port_min, rule.port_max) {
            (_, None, None) => Detail::Any,
            (Some(ICMP | ICMPV6), Some(kind), code) => {
                Detail::Icmp(byte("portMin", kind)?, code.map(|code| byte("portMax", code)).transpose()?)
            }
            (Some(protocol), Some(first), Some(last)) if WITH_PORTS.contains(&protocol) && first <= last => {
                match (fields::port("portMin", first)?, fields::port("portMax", last)?) {
                    (1, u16::MAX) => Detail::Any,
                    (first, last) => Detail::Ports(first, last),
                }
            }
            _ => return Err(Error::invalid("portMin", "ports need a protocol that has them, and both ends in order")),
        };
        let peer = match (rule.remote_cidr.as_str(), rule.remote_group_id.as_str()) {
            ("", "") => Peer::Anyone,
            ("", group) => Peer::Group(group.to_owned()),
            (text, "") => match text.parse().or_else(|_| fields::cidr("remoteCidr", text))? {
                cidr if cidr.addr().is_ipv6() != rule.ipv6 => {
                    return Err(Error::invalid("remoteCidr", format!("{cidr} is not of the rule's family")));
                }
                cidr if cidr.prefix_len() == 0 => Peer::Anyone,
                cidr => Peer::Cidr(cidr),
            },
            _ => return Err(Error::invalid("remoteGroupId", "a rule has a remote CIDR or a remote group, not both")),
        };
        Ok(Self { egress: rule.egress, ipv6: rule.ipv6, protocol, detail, peer })
    }
}
