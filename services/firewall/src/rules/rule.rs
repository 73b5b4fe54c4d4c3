//! One rule in canonical form: two spellings of the same packets compare equal.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;

/// The order of the fields is the sort order, on which merging and coverage rely.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub direction: Direction,
    pub protocol: Protocol,
    pub peer: Peer,
    pub span: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Ingress,
    Egress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Any,
    Number(u8),
}

/// The other end. A network sorts directly before the networks inside it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Net(IpNet),
    /// The addresses of the ports that have the named Firewall.
    Members(Family, Arc<str>),
}

/// Destination ports, both ends included. For ICMP, the type is the high byte and the code the low one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub first: u16,
    pub last: u16,
}

impl Rule {
    /// Everything, to or from anyone.
    pub fn open(direction: Direction, family: Family) -> Self {
        Self { direction, protocol: Protocol::Any, peer: Peer::Net(family.everyone()), span: Protocol::Any.whole() }
    }

    /// Whether some packet may match both. A Firewall's members can have any address.
    pub fn overlaps(&self, other: &Self) -> bool {
        let peers = match (&self.peer, &other.peer) {
            (Peer::Net(one), Peer::Net(other)) => one.contains(other) || other.contains(one),
            (one, other) => one.family() == other.family(),
        };
        let protocols = self.protocol.includes(other.protocol) || other.protocol.includes(self.protocol);
        let spans = self.span.first <= other.span.last && other.span.first <= self.span.last;
        self.direction == other.direction && protocols && spans && peers
    }

    /// Whether it lets `packet` through, which is a rule for one address and one port.
    pub fn admits(&self, packet: &Self, is_member: impl Fn(&str) -> bool) -> bool {
        self.overlaps(packet)
            && match &self.peer {
                Peer::Net(_) => true,
                Peer::Members(_, firewall) => is_member(firewall),
            }
    }

    /// Whether the two differ in their spans alone.
    pub(super) fn is_beside(&self, other: &Self) -> bool {
        (self.direction, self.protocol, &self.peer) == (other.direction, other.protocol, &other.peer)
    }
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn everyone(self) -> IpNet {
        match self {
            Self::V4 => IpNet::new_assert(Ipv4Addr::UNSPECIFIED.into(), 0),
            Self::V6 => IpNet::new_assert(Ipv6Addr::UNSPECIFIED.into(), 0),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

impl Protocol {
    pub const ICMP: Self = Self::Number(1);
    pub const TCP: Self = Self::Number(6);
    pub const UDP: Self = Self::Number(17);
    pub const ICMPV6: Self = Self::Number(58);
    pub const SCTP: Self = Self::Number(132);
    pub const NAMES: [(&str, Self); 6] = [
        ("TCP", Self::TCP),
        ("UDP", Self::UDP),
        ("SCTP", Self::SCTP),
        ("ICMP", Self::ICMP),
        ("ICMPv6", Self::ICMPV6),
        ("any", Self::Any),
    ];

    pub fn has_ports(self) -> bool {
        matches!(self, Self::TCP | Self::UDP | Self::SCTP)
    }

    pub fn is_icmp(self) -> bool {
        matches!(self, Self::ICMP | Self::ICMPV6)
    }

    /// ICMP over IPv6 means ICMPv6, here as in Neutron.
    pub fn over(self, family: Family) -> Self {
        if (self, family) == (Self::ICMP, Family::V6) { Self::ICMPV6 } else { self }
    }

    /// Port 0 is no port: Neutron stores 1-65535 as "any".
    pub fn whole(self) -> Span {
        Span { first: self.has_ports().into(), last: u16::MAX }
    }

    fn includes(self, other: Self) -> bool {
        self == Self::Any || self == other
    }
}

impl Peer {
    pub fn family(&self) -> Family {
        match self {
            Self::Net(net) => Family::of(net.addr()),
            Self::Members(family, _) => *family,
        }
    }
}

impl Span {
    pub fn icmp(kind: u8, code: Option<u8>) -> Self {
        let at = |code| u16::from_be_bytes([kind, code]);
        Self { first: at(code.unwrap_or(0)), last: at(code.unwrap_or(u8::MAX)) }
    }

    /// The type and the code of a span that `icmp` made.
    pub fn type_and_code(self) -> (u8, Option<u8>) {
        let [kind, code] = self.first.to_be_bytes();
        (kind, (self.first == self.last).then_some(code))
    }
}

impl Display for Protocol {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (Self::NAMES.iter().find(|(_, protocol)| protocol == self), self) {
            (None, Self::Number(number)) => write!(out, "{number}"),
            (named, _) => out.write_str(named.map_or("", |(name, _)| name)),
        }
    }
}

impl Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { direction, protocol, peer, span } = self;
        match protocol {
            Protocol::Any => write!(out, "everything")?,
            named if named.has_ports() || named.is_icmp() => write!(out, "{named}")?,
            number => write!(out, "protocol {number}")?,
        }
        match span.type_and_code() {
            _ if *span == protocol.whole() => {}
            (kind, None) if protocol.is_icmp() => write!(out, " type {kind}")?,
            (kind, Some(code)) if protocol.is_icmp() => write!(out, " type {kind} code {code}")?,
            _ if span.first == span.last => write!(out, " {}", span.first)?,
            _ => write!(out, " {}-{}", span.first, span.last)?,
        }
        out.write_str(if *direction == Direction::Ingress { " from " } else { " to " })?;
        match peer {
            Peer::Net(net) if net.prefix_len() == net.max_prefix_len() => write!(out, "{}", net.addr()),
            Peer::Net(net) => write!(out, "{net}"),
            Peer::Members(family, firewall) => write!(out, "the {} members of {firewall}", family.name()),
        }
    }
}
