//! The order in which a space's pools are offered an allocation, which is ClusterCIDR's.

use std::cmp::Reverse;
use std::collections::HashMap;

use fairlead_proto::labels::{Labels, Test};
use ipnet::IpNet;

use crate::pool::Pool;
use crate::selector::Term;
use crate::spans::host_bits;

/// The lowest goes first. A pool has one for each of its terms.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank<'a> {
    requirements: Reverse<usize>,
    /// The logarithm of the number of blocks, in the family that has fewer.
    blocks: Option<u8>,
    host_bits: u8,
    selector: &'a str,
    cidr: IpNet,
    name: &'a str,
}

impl<'a> Rank<'a> {
    pub fn of(pool: &'a Pool, term: &'a Term) -> Self {
        Self {
            requirements: Reverse(term.selector.0.len()),
            blocks: pool.ranges.iter().map(|range| host_bits(range.cidr) - range.host_bits).min(),
            host_bits: pool.ranges[0].host_bits,
            selector: &term.text,
            cidr: pool.ranges[0].cidr,
            name: &pool.name,
        }
    }

    /// Why this comes after `winner`.
    pub fn behind(&self, winner: &Self) -> &'static str {
        let rules = [
            (self.requirements != winner.requirements && self.selector.is_empty(), "it has no selector"),
            (self.requirements != winner.requirements, "it matches with fewer requirements"),
            (self.blocks != winner.blocks, "it has more blocks"),
            (self.host_bits != winner.host_bits, "its blocks are larger"),
            (self.selector != winner.selector, "its selector sorts later"),
            (self.cidr != winner.cidr, "its CIDR is higher"),
        ];
        rules.iter().find(|(decides, _)| *decides).map_or("its name sorts later", |(_, why)| why)
    }
}

/// Every term of every pool by rank, filed so that labels meet few of the terms that they cannot match.
#[derive(Default)]
pub struct Order {
    /// Indexes of a pool and of its term.
    ranked: Vec<(usize, usize)>,
    /// Places in `ranked`, by a key and a value that the term requires.
    by_label: HashMap<String, HashMap<String, Vec<usize>>>,
    /// The places of the terms that require no particular value.
    others: Vec<usize>,
}

impl Order {
    pub fn of(pools: &[Pool]) -> Self {
        let terms = |(index, pool): (usize, &Pool)| (0..pool.terms.len()).map(move |term| (index, term));
        let mut order = Self { ranked: pools.iter().enumerate().flat_map(terms).collect(), ..Self::default() };
        order.ranked.sort_by_cached_key(|(pool, term)| Rank::of(&pools[*pool], &pools[*pool].terms[*term]));
        for (place, (pool, term)) in order.ranked.iter().enumerate() {
            let required = pools[*pool].terms[*term].selector.0.iter().find_map(|it| match &it.test {
                Test::In(values) => Some((&it.key, values)),
                _ => None,
            });
            let Some((key, values)) = required else {
                order.others.push(place);
                continue;
            };
            let by_value = order.by_label.entry(key.clone()).or_default();
            values.iter().for_each(|value| by_value.entry(value.clone()).or_default().push(place));
        }
        order
    }

    /// Best first. `pools` are those that the order was made of. A pool comes once for each term that matches.
    pub fn matching<'a>(&'a self, pools: &'a [Pool], labels: &'a Labels) -> impl Iterator<Item = (&'a Pool, &'a Term)> {
        let filed = labels.iter().filter_map(|(key, value)| self.by_label.get(key)?.get(value));
        let places = itertools::kmerge(filed.chain([&self.others]));
        let terms =
            places.map(|place| self.ranked[*place]).map(|(pool, term)| (&pools[pool], &pools[pool].terms[term]));
        terms.filter(|(_, term)| term.selector.matches(labels))
    }
}
