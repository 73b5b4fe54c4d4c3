//! Answers whether a set of rules, taken together, admits all that another rule admits.

use std::collections::BTreeSet;

use ipnet::IpNet;

use super::{Peer, Protocol, Rule};

pub struct Coverage {
    /// Sorted, with the spans of each peer apart from each other.
    rules: Vec<Rule>,
    /// The prefix lengths that occur, so that a look-up tries no others.
    lengths: BTreeSet<u8>,
}

impl Coverage {
    pub fn new(rules: impl IntoIterator<Item = Rule>) -> Self {
        let mut rules: Vec<_> = rules.into_iter().collect();
        join_spans(&mut rules, |_| true);
        let length = |rule: &Rule| if let Peer::Net(net) = rule.peer { Some(net.prefix_len()) } else { None };
        Self { lengths: rules.iter().filter_map(length).collect(), rules }
    }

    pub fn covers(&self, rule: &Rule) -> bool {
        sweep(rule, |port| self.reach(rule, &rule.peer, port))
    }

    /// Whether rules with a wider peer or a wider protocol cover it. That order has no cycle, so all
    /// rules of which this holds can be dropped at once.
    pub(super) fn outdoes(&self, rule: &Rule) -> bool {
        let wider = |(protocol, peer): &(Protocol, Peer)| (*protocol, peer) != (rule.protocol, &rule.peer);
        sweep(rule, |port| self.furthest(rule, self.around(rule, &rule.peer).filter(wider), port))
    }

    /// The last port up to which `peer` is covered, starting at `port`.
    fn reach(&self, rule: &Rule, peer: &Peer, port: u16) -> Option<u16> {
        self.furthest(rule, self.around(rule, peer), port).or_else(|| {
            let net = widest(peer);
            if !self.has_rules_inside(rule, net) {
                return None;
            }
            let mut halves = net.subnets(net.prefix_len() + 1).ok()?;
            halves.try_fold(u16::MAX, |last, half| Some(last.min(self.reach(rule, &Peer::Net(half), port)?)))
        })
    }

    /// The protocols and peers that include the rule's protocol and `peer`.
    fn around(&self, rule: &Rule, peer: &Peer) -> impl Iterator<Item = (Protocol, Peer)> {
        let (net, protocol) = (widest(peer), rule.protocol);
        let nets = self.lengths.range(..=net.prefix_len());
        let nets = nets.map(move |length| Peer::Net(IpNet::new_assert(net.addr(), *length).trunc()));
        let members = matches!(peer, Peer::Members(..)).then(|| peer.clone());
        nets.chain(members).flat_map(move |peer| [(Protocol::Any, peer.clone()), (protocol, peer)])
    }

    fn furthest(&self, rule: &Rule, places: impl Iterator<Item = (Protocol, Peer)>, port: u16) -> Option<u16> {
        let end = |(protocol, peer): (Protocol, Peer)| {
            let place = (rule.direction, protocol, &peer);
            let after = self.rules.partition_point(|it| (place_of(it), it.span.first) <= (place, port));
            self.rules[..after].last().filter(|it| place_of(it) == place && it.span.last >= port).map(|it| it.span.last)
        };
        places.filter_map(end).max()
    }

    fn has_rules_inside(&self, rule: &Rule, net: IpNet) -> bool {
        [Protocol::Any, rule.protocol].into_iter().any(|protocol| {
            let next = self.rules.partition_point(|it| place_of(it) <= (rule.direction, protocol, &Peer::Net(net)));
            self.rules.get(next).is_some_and(|it| {
                (it.direction, it.protocol) == (rule.direction, protocol)
                    && matches!(it.peer, Peer::Net(inner) if net.contains(&inner))
            })
        })
    }
}

fn place_of(rule: &Rule) -> (super::Direction, Protocol, &Peer) {
    (rule.direction, rule.protocol, &rule.peer)
}

/// The network that is sure to hold the peer.
fn widest(peer: &Peer) -> IpNet {
    match peer {
        Peer::Net(net) => *net,
        Peer::Members(family, _) => family.everyone(),
    }
}

/// Whether `reach` leads from the rule's first port to its last.
fn sweep(rule: &Rule, reach: impl Fn(u16) -> Option<u16>) -> bool {
    let mut port = rule.span.first;
    while let Some(last) = reach(port) {
        if last >= rule.span.last {
            return true;
        }
        port = last + 1;
    }
    false
}

/// Sorts the rules, drops those inside a neighbour's span, and joins spans that touch where `may_grow` allows.
pub(super) fn join_spans(rules: &mut Vec<Rule>, may_grow: impl Fn(Protocol) -> bool) {
    rules.sort_unstable();
    rules.dedup_by(|next, kept| {
        let nested = next.span.last <= kept.span.last || next.span.first == kept.span.first;
        let touching = next.span.first <= kept.span.last.saturating_add(1) && may_grow(kept.protocol);
        let joined = (nested || touching) && next.is_beside(kept);
        if joined {
            kept.span.last = kept.span.last.max(next.span.last);
        }
        joined
    });
}
