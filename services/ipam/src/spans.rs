//! Addresses as numbers, so that both families share all arithmetic, and sets of them.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];
    pub const NAMES: [&str; 2] = ["IPv4", "IPv6"];

    pub fn of(cidr: IpNet) -> Self {
        if cidr.addr().is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The bits in an address.
    pub fn width(self) -> u8 {
        [32, 128][self as usize]
    }

    /// As manifests spell it in the names of fields.
    pub fn field(self) -> &'static str {
        ["ipv4", "ipv6"][self as usize]
    }

    /// The block of 2^`host_bits` addresses that starts at `first`.
    pub fn block(self, first: u128, host_bits: u8) -> IpNet {
        let address = match self {
            Self::V4 => IpAddr::from(Ipv4Addr::from_bits(first as u32)),
            Self::V6 => IpAddr::from(Ipv6Addr::from_bits(first)),
        };
        IpNet::new_assert(address, self.width() - host_bits)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(Self::NAMES[*self as usize])
    }
}

pub fn host_bits(cidr: IpNet) -> u8 {
    cidr.max_prefix_len() - cidr.prefix_len()
}

pub fn overlap(one: IpNet, other: IpNet) -> bool {
    one.contains(&other) || other.contains(&one)
}

fn host_mask(host_bits: u8) -> u128 {
    u128::MAX.unbounded_shr(128 - u32::from(host_bits))
}

/// Consecutive addresses, both ends included. Empty if `first` is past `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub first: u128,
    pub last: u128,
}

impl Span {
    pub fn of(cidr: IpNet) -> Self {
        let first = match cidr.network() {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        Self { first, last: first | host_mask(host_bits(cidr)) }
    }

    /// The start of the first aligned block that lies wholly inside.
    pub fn first_block(self, host_bits: u8) -> Option<u128> {
        let mask = host_mask(host_bits);
        Some(self.first.checked_add(mask)? & !mask).filter(|first| first | mask <= self.last)
    }

    /// How many aligned blocks lie wholly inside. The span must be less than all of IPv6.
    pub fn blocks(self, host_bits: u8) -> u128 {
        self.first_block(host_bits).map_or(0, |first| (self.last - first + 1) >> host_bits)
    }
}

/// A set of addresses. Neighbours are merged, so its size follows the holes and not the addresses.
///
/// The `rangemap` crate does the same in about three times the memory.
#[derive(Debug, Default, PartialEq)]
pub struct SpanSet(BTreeMap<u128, u128>);

impl SpanSet {
    /// The spans may overlap.
    pub fn new(mut spans: Vec<Span>) -> Self {
        spans.sort_unstable();
        spans.dedup_by(|next, run| {
            let joins = next.first <= run.last.saturating_add(1);
            if joins {
                run.last = run.last.max(next.last);
            }
            joins
        });
        Self(spans.into_iter().map(|span| (span.first, span.last)).collect())
    }

    /// The span must not overlap the set.
    pub fn insert(&mut self, span: Span) {
        let last = span.last.checked_add(1).and_then(|next| self.0.remove(&next)).unwrap_or(span.last);
        match self.0.range_mut(..span.first).next_back() {
            Some((_, end)) if *end == span.first - 1 => *end = last,
            _ => _ = self.0.insert(span.first, last),
        }
    }

    /// The span must lie in the set.
    pub fn remove(&mut self, span: Span) {
        let Some(run) = self.last_from(span.first) else { return };
        if run.first < span.first {
            self.0.insert(run.first, span.first - 1);
        } else {
            self.0.remove(&run.first);
        }
        if span.last < run.last {
            self.0.insert(span.last + 1, run.last);
        }
    }

    /// The last run that starts at `address` or before.
    fn last_from(&self, address: u128) -> Option<Span> {
        self.0.range(..=address).next_back().map(|(first, last)| Span { first: *first, last: *last })
    }

    /// The set's highest address in `span`.
    pub fn highest(&self, span: Span) -> Option<u128> {
        self.last_from(span.last).map(|run| run.last.min(span.last)).filter(|highest| *highest >= span.first)
    }

    pub fn overlaps(&self, span: Span) -> bool {
        self.highest(span).is_some()
    }

    /// The parts of `span` that are not in the set, in order.
    pub fn gaps(&self, span: Span) -> impl Iterator<Item = Span> + use<'_> {
        let mut runs = self.0.range(self.last_from(span.first).map_or(span.first, |run| run.first)..);
        let mut rest = Some(span.first);
        std::iter::from_fn(move || {
            loop {
                let first = rest.take().filter(|first| *first <= span.last)?;
                let Some((start, end)) = runs.next() else { return Some(Span { first, last: span.last }) };
                rest = end.checked_add(1).map(|next| next.max(first));
                if *start > first {
                    return Some(Span { first, last: span.last.min(start - 1) });
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(cidr: &str) -> Span {
        Span::of(cidr.parse().unwrap())
    }

    #[test]
    fn neighbours_merge_and_part_again() {
        let mut set = SpanSet::default();
        ["10.0.0.0/24", "10.0.2.0/23", "10.0.1.0/24"].iter().for_each(|cidr| set.insert(span(cidr)));
        assert_eq!(set, SpanSet::new(vec![span("10.0.0.0/22"), span("10.0.1.0/25")]));
        set.remove(span("10.0.1.0/24"));
        assert_eq!(set.gaps(span("10.0.0.0/21")).collect::<Vec<_>>(), [span("10.0.1.0/24"), span("10.0.4.0/22")]);
    }

    #[test]
    fn the_ends_of_ipv6_do_not_overflow() {
        let (all, top) = (span("::/0"), span("ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff/128"));
        let mut set = SpanSet::default();
        set.insert(all);
        assert_eq!(set.gaps(all).count(), 0);
        set.remove(top);
        assert_eq!(set.gaps(all).collect::<Vec<_>>(), [top]);
        assert_eq!((top.blocks(0), top.blocks(1), span("8000::/1").blocks(0)), (1, 0, 1 << 127));
    }
}
