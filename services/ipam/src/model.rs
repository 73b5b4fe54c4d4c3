//! Checks the ledger and the planner against an allocator that tries every block of every pool.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use fairlead_proto::labels::Labels;
use fairlead_proto::v1::{
    AddressPool, AddressPoolSpec, Allocation, AllocationSpec, LabelRequirement, PoolRange, PoolSelector,
    PoolSelectorTerm,
};
use ipnet::IpNet;
use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::ledger::{Event, Ledger};
use crate::plan;
use crate::slot::Place;
use crate::spans::{Family, overlap};
use crate::wish::{Wish, held};

const PLACE: Place<'_> = Place { project: "", space: "default" };
/// Each family has 2^6 addresses here: the first of IPv4 and the last of IPv6, where arithmetic overflows.
const UNIVERSE: u8 = 6;

#[derive(Clone, Debug)]
enum Step {
    Apply(Box<AddressPool>),
    Delete(String),
    Allocate { spec: AllocationSpec, labels: Labels, dry_run: bool },
    Release { which: Index, dry_run: bool },
}

fn cidr(family: Family, host_bits: impl Strategy<Value = u8>) -> impl Strategy<Value = IpNet> {
    let base = [0, u128::MAX << UNIVERSE][family as usize];
    (host_bits, 0..1_u128 << UNIVERSE).prop_map(move |(bits, offset)| family.block(base + offset, bits).trunc())
}

fn small(family: Family) -> impl Strategy<Value = String> {
    cidr(family, 0..3_u8).prop_map(|cidr| cidr.to_string())
}

fn word(words: &'static [&'static str]) -> impl Strategy<Value = String> {
    select(words).prop_map(str::to_owned)
}

fn pool_name() -> impl Strategy<Value = String> {
    word(&["a", "b", "c", "d", "e"])
}

fn pool() -> impl Strategy<Value = AddressPool> {
    let range = |family| {
        let parts = (cidr(family, 2..=UNIVERSE), 0..3_u32);
        option::weighted(0.7, parts.prop_map(|(cidr, host_bits)| PoolRange { cidr: cidr.to_string(), host_bits }))
    };
    let operators = word(&["In", "In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]);
    let requirement = (word(&["x", "y"]), operators, 1..3_u8).prop_map(|(key, operator, value)| {
        let values = match operator.as_str() {
            "In" | "NotIn" => value..value + 2,
            "Gt" | "Lt" => value..value + 1,
            _ => 0..0,
        };
        LabelRequirement { key, operator, values: values.map(|value| value.to_string()).collect() }
    });
    let term = vec(requirement, 0..3).prop_map(|match_expressions| PoolSelectorTerm { match_expressions });
    let selector = option::of(vec(term, 1..3).prop_map(|terms| PoolSelector { terms }));
    let exclude = vec(prop_oneof![small(Family::V4), small(Family::V6)], 0..4);
    (pool_name(), range(Family::V4), range(Family::V6), selector, exclude)
        .prop_filter("a pool has a range", |(_, ipv4, ipv6, ..)| ipv4.is_some() || ipv6.is_some())
        .prop_map(|(name, ipv4, ipv6, selector, exclude)| {
            AddressPool::new(name, AddressPoolSpec { space: String::new(), ipv4, ipv6, selector, exclude })
        })
}

fn step() -> impl Strategy<Value = Step> {
    let bits = || option::weighted(0.2, 0..5_u32);
    let chosen = (bits(), bits(), word(&["", "", "", "IPv4", "IPv6"])).prop_map(|(ipv4, ipv6, family)| {
        AllocationSpec { ipv4_host_bits: ipv4, ipv6_host_bits: ipv6, family, ..AllocationSpec::default() }
    });
    let specific = (option::of(small(Family::V4)), option::of(small(Family::V6))).prop_map(|(ipv4, ipv6)| {
        AllocationSpec { cidrs: ipv4.into_iter().chain(ipv6).collect(), ..Default::default() }
    });
    let spec = (prop_oneof![4 => chosen, 1 => specific], option::weighted(0.3, pool_name()))
        .prop_map(|(spec, pool)| AllocationSpec { pool: pool.unwrap_or_default(), ..spec });
    let labels = btree_map(word(&["x", "y"]), word(&["1", "2", "3", "z"]), 0..3);
    let dry_run = || proptest::bool::weighted(0.1);
    prop_oneof![
        4 => pool().prop_map(|pool| Step::Apply(Box::new(pool))),
        1 => pool_name().prop_map(Step::Delete),
        24 => (spec, labels, dry_run()).prop_map(|(spec, labels, dry_run)| Step::Allocate { spec, labels, dry_run }),
        8 => (any::<Index>(), dry_run()).prop_map(|(which, dry_run)| Step::Release { which, dry_run }),
    ]
}

#[derive(Default)]
struct Slow {
    pools: BTreeMap<String, AddressPool>,
    allocations: Vec<Allocation>,
    /// By pool and block: the last one chosen of its family and size, and whether it was kept.
    cursors: BTreeMap<(String, Family, u8), (IpNet, bool)>,
}

fn ranges(pool: &AddressPool) -> Vec<(IpNet, u32)> {
    pool.spec.ipv4.iter().chain(&pool.spec.ipv6).map(|range| (range.cidr.parse().unwrap(), range.host_bits)).collect()
}

fn blocks(range: IpNet, host_bits: u32) -> Vec<IpNet> {
    range.subnets(range.max_prefix_len() - host_bits as u8).into_iter().flatten().collect()
}

fn excludes(pool: &AddressPool, block: IpNet) -> bool {
    pool.spec.exclude.iter().any(|excluded| overlap(excluded.parse().unwrap(), block))
}

/// None if the labels do not meet it, else how Kubernetes prints it.
fn met(LabelRequirement { key, operator, values }: &LabelRequirement, labels: &Labels) -> Option<String> {
    let listed = labels.get(key).is_some_and(|value| values.contains(value));
    let number = labels.get(key).filter(|value| *value != "z");
    match operator.as_str() {
        "In" => listed.then(|| format!("{key} in ({})", values.join(","))),
        "NotIn" => (!listed).then(|| format!("{key} notin ({})", values.join(","))),
        "Exists" => labels.contains_key(key).then(|| key.clone()),
        "DoesNotExist" => (!labels.contains_key(key)).then(|| format!("!{key}")),
        "Gt" => (*number? > values[0]).then(|| format!("{key}>{}", values[0])),
        _ => (*number? < values[0]).then(|| format!("{key}<{}", values[0])),
    }
}

impl Slow {
    fn is_taken(&self, block: IpNet) -> bool {
        self.allocations.iter().flat_map(|allocation| held(&allocation.status)).any(|held| overlap(held, block))
    }

    fn by_rank(&self, labels: &Labels) -> Vec<&AddressPool> {
        let term = |term: &PoolSelectorTerm| {
            let mut requirements: Vec<_> = term.match_expressions.iter().collect();
            requirements.sort_by_key(|requirement| &requirement.key);
            let texts = requirements.into_iter().map(|it| met(it, labels)).collect::<Option<Vec<_>>>()?;
            (!texts.is_empty()).then(|| (Reverse(texts.len()), texts.join(",")))
        };
        let rank = |pool: &AddressPool| {
            let (matched, text) = match &pool.spec.selector {
                Some(selector) => selector.terms.iter().filter_map(term).min()?,
                None => (Reverse(0), String::new()),
            };
            let ranges = ranges(pool);
            let size = ranges.iter().map(|(range, host_bits)| blocks(*range, *host_bits).len()).min();
            Some((matched, size, ranges[0].1, text, ranges[0].0))
        };
        let mut pools: Vec<_> = self.pools.values().filter(|pool| rank(pool).is_some()).collect();
        pools.sort_by_key(|pool| rank(pool));
        pools
    }

    fn next(&self, pool: &AddressPool, spec: &AllocationSpec) -> Option<Vec<IpNet>> {
        let next = |(range, host_bits): (IpNet, u32)| {
            let family = Family::of(range);
            let host_bits = [spec.ipv4_host_bits, spec.ipv6_host_bits][family as usize].unwrap_or(host_bits);
            let mut free = blocks(range, host_bits);
            free.retain(|block| !excludes(pool, *block) && !self.is_taken(*block));
            let cursor = self.cursors.get(&(pool.metadata.name.clone(), family, host_bits as u8));
            let ahead = |block: &&IpNet| cursor.is_none_or(|(last, kept)| *block > last || (*block == last && !kept));
            free.iter().find(ahead).or(free.first()).copied()
        };
        let mut ranges = ranges(pool);
        ranges.retain(|(range, _)| spec.family.is_empty() || spec.family == Family::of(*range).to_string());
        ranges.into_iter().map(next).collect::<Option<Vec<_>>>().filter(|blocks| !blocks.is_empty())
    }

    /// The pool and the blocks.
    fn grant(&self, spec: &AllocationSpec, labels: &Labels) -> Option<(String, Vec<IpNet>)> {
        let asked: Vec<IpNet> = spec.cidrs.iter().map(|cidr| cidr.parse().unwrap()).collect();
        let mut pools = match spec.pool.as_str() {
            "" if asked.is_empty() => self.by_rank(labels),
            "" => self.by_rank(labels).into_iter().chain(self.pools.values()).collect(),
            name => self.pools.get(name).into_iter().collect(),
        };
        pools.retain(|pool| pool.metadata.delete_time.is_none());
        if asked.is_empty() {
            return pools.iter().find_map(|pool| Some((pool.metadata.name.clone(), self.next(pool, spec)?)));
        }
        pools.retain(|pool| asked.iter().all(|cidr| ranges(pool).iter().any(|(range, _)| range.contains(cidr))));
        let allowed = |pool: &&AddressPool| !asked.iter().any(|cidr| excludes(pool, *cidr));
        let granted = !asked.iter().any(|it| self.is_taken(*it)) && (spec.pool.is_empty() || pools.iter().any(allowed));
        granted.then(|| (pools.first().map(|pool| pool.metadata.name.clone()).unwrap_or_default(), asked))
    }

    fn users(&self, pool: &str) -> usize {
        self.allocations.iter().filter(|allocation| allocation.status.pool == pool).count()
    }

    fn put_pool(&mut self, name: &str, new: Option<AddressPool>, ledger: &mut Ledger) {
        ledger.note_pool(self.pools.remove(name).as_ref(), new.as_ref());
        let families: Vec<_> = new.iter().flat_map(ranges).map(|(range, _)| Family::of(range)).collect();
        self.cursors.retain(|(pool, family, _), _| pool != name || families.contains(family));
        self.pools.extend(new.map(|pool| (name.to_owned(), pool)));
    }

    fn take(&mut self, step: Step, ledger: &mut Ledger) {
        match step {
            Step::Apply(pool) => self.put_pool(&pool.metadata.name.clone(), Some(*pool), ledger),
            Step::Delete(name) => {
                let mut waiting = self.pools.get(&name).filter(|_| self.users(&name) > 0).cloned();
                waiting.iter_mut().for_each(|pool| pool.metadata.delete_time = Some(Default::default()));
                self.put_pool(&name, waiting, ledger);
            }
            Step::Allocate { mut spec, labels, dry_run } => {
                let fast = plan::grant(ledger.space(PLACE), &Wish::read(&mut spec).unwrap(), &labels).ok();
                let fast = fast.map(|it| (it.pool.map(|pool| pool.name.clone()).unwrap_or_default(), it.cidrs));
                assert_eq!(fast, self.grant(&spec, &labels));
                let Some((pool, blocks)) = fast else { return };
                for block in blocks.iter().filter(|_| spec.cidrs.is_empty()) {
                    let key = (pool.clone(), Family::of(*block), crate::spans::host_bits(*block));
                    self.cursors.insert(key, (*block, !dry_run));
                }
                let mut allocation = Allocation::new("", spec);
                (allocation.status.pool, allocation.status.space) = (pool, PLACE.space.to_owned());
                allocation.status.cidrs = blocks.iter().map(IpNet::to_string).collect();
                ledger.note(&allocation, Event::Made);
                if dry_run { ledger.note(&allocation, Event::Unmade) } else { self.allocations.push(allocation) }
            }
            Step::Release { .. } if self.allocations.is_empty() => {}
            Step::Release { which, dry_run } => {
                let allocation = self.allocations.swap_remove(which.index(self.allocations.len()));
                ledger.note(&allocation, Event::Released);
                if dry_run {
                    ledger.note(&allocation, Event::Kept);
                    self.allocations.push(allocation);
                }
            }
        }
    }

    fn check_counts(&self, ledger: &mut Ledger) {
        let space = ledger.space(PLACE);
        assert_eq!(space.pools().len(), self.pools.len());
        for (fast, slow) in space.pools().iter().zip(self.pools.values()) {
            assert_eq!(fast.allocations as usize, self.users(&fast.name));
            for (fast, (range, host_bits)) in fast.ranges.iter().zip(ranges(slow)) {
                let mut blocks = blocks(range, host_bits);
                blocks.retain(|block| !excludes(slow, *block));
                let used = blocks.iter().filter(|block| self.is_taken(**block)).count();
                let usage = fast.usage(range, &space.taken);
                assert_eq!((usage.used as usize, usage.total as usize), (used, blocks.len()));
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_choice_and_count_agrees_with_the_slow_allocator(steps in vec(step(), 0..150)) {
        let (mut slow, mut ledger) = (Slow::default(), Ledger::default());
        for (index, step) in steps.into_iter().enumerate() {
            slow.take(step, &mut ledger);
            if index % 10 == 9 {
                slow.check_counts(&mut ledger);
            }
        }
    }
}
