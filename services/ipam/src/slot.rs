//! Folds a space and a CIDR into one IPv6 prefix, so that one column can carry the constraint for all spaces.
//!
//! The upper 64 bits of a slot are a hash, its lane, and the lower 64 are address bits. That is enough
//! for IPv4, and for IPv6 down to a /64. A smaller IPv6 block lies in a lane of its /64's own, and
//! that /64 is held by a marker, which keeps larger blocks out. Two lanes with the same hash could only
//! make Postgres refuse too much, never too little.

use std::net::Ipv6Addr;

use ipnet::{IpNet, Ipv6Net};
use ring::digest::{SHA256, digest};

use crate::spans::{Family, Span};

const HALF: u8 = 64;

/// One project's address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place<'a> {
    pub project: &'a str,
    pub space: &'a str,
}

/// The /64 that needs a marker while this block exists.
pub fn marked_by(cidr: IpNet) -> Option<IpNet> {
    (cidr.prefix_len() > HALF).then(|| IpNet::new_assert(cidr.addr(), HALF).trunc())
}

impl Place<'_> {
    pub fn slot(self, cidr: IpNet) -> IpNet {
        let family = Family::of(cidr);
        let bits = Span::of(cidr).first << (128 - family.width());
        match marked_by(cidr) {
            None => self.in_lane(&[family.width()], (bits >> HALF) as u64, cidr.prefix_len()),
            Some(marked) => self.in_marked(marked, bits as u64, cidr.prefix_len() - HALF),
        }
    }

    /// Covers the slots of all blocks in a marked /64.
    pub fn lane(self, marked: IpNet) -> IpNet {
        self.in_marked(marked, 0, 0)
    }

    fn in_marked(self, marked: IpNet, bits: u64, length: u8) -> IpNet {
        self.in_lane(&Span::of(marked).first.to_be_bytes(), bits, length)
    }

    fn in_lane(self, lane: &[u8], bits: u64, length: u8) -> IpNet {
        let hash = digest(&SHA256, &[self.project.as_bytes(), self.space.as_bytes(), lane].join(&0));
        let mut slot = u128::from(bits).to_be_bytes();
        slot[..8].copy_from_slice(&hash.as_ref()[..8]);
        Ipv6Net::new_assert(Ipv6Addr::from(slot), HALF + length).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spans::overlap;

    /// Whether Postgres would refuse the two blocks together. Blocks share a marker, if they have the same.
    fn refused(one: (Place<'_>, IpNet), other: (Place<'_>, IpNet)) -> bool {
        let [slot, other_slot] = [one, other].map(|(place, cidr)| place.slot(cidr));
        let [marker, other_marker] = [one, other].map(|(place, cidr)| marked_by(cidr).map(|it| place.slot(it)));
        [(Some(other_slot), slot), (marker, other_slot), (other_marker, slot)]
            .into_iter()
            .any(|(row, slot)| row.is_some_and(|row| overlap(row, slot)))
    }

    #[test]
    fn slots_collide_exactly_when_blocks_of_one_space_overlap() {
        let addresses = ["0.0.0.0", "10.0.0.0", "10.0.0.1", "::", "a00::", "a00::1", "a00:0:0:1::1", "a00::8000:0:0:1"];
        let lengths = [0, 8, 31, 32, 63, 64, 65, 127, 128];
        let cidrs = addresses.iter().flat_map(|it| lengths.map(|length| IpNet::new(it.parse().unwrap(), length)));
        let places = [("a", "b"), ("a", "c"), ("ab", ""), ("c", "b")].map(|(project, space)| Place { project, space });
        let blocks: Vec<_> = cidrs.flatten().flat_map(|cidr| places.map(|place| (place, cidr.trunc()))).collect();
        for one in &blocks {
            for other in &blocks {
                assert_eq!(refused(*one, *other), one.0 == other.0 && overlap(one.1, other.1), "{one:?} {other:?}");
            }
        }
    }

    #[test]
    fn slots_are_stored_and_so_never_change() {
        let slot = Place { project: "dev", space: "default" }.slot("10.1.0.0/16".parse().unwrap());
        assert_eq!(slot.to_string(), "ca6a:cda3:4891:453a:a01::/80");
    }
}
