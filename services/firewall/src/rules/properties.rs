//! Checks merging and planning against the plain meaning of rules, on every packet of a small world.

use std::net::IpAddr;

use fairlead_proto::v1::Allow;
use fairlead_proto::{Code, Error};
use ipnet::IpNet;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::plan::{Held, Plan, Step};
use super::{Coverage, Direction, Family, Peer, Protocol, Rule, Span, merge, spec, wire};

/// Reads `tcp 80-90 10.0.0.0/8; 112 - web`.
pub fn rules(text: &str) -> Vec<Rule> {
    let mut rules = Vec::new();
    for entry in text.split("; ") {
        let [protocol, span, peer] = entry.split(' ').collect::<Vec<_>>()[..] else { panic!("{entry}") };
        let mut ports = span.split('-').map(|port| port.parse().unwrap_or(0));
        let (port, end_port) = (ports.next().unwrap(), ports.next().unwrap_or(0));
        let mut allow = Allow { protocol: protocol.into(), port, end_port, ..Allow::default() };
        if peer.contains(['.', ':']) { &mut allow.sources } else { &mut allow.source_firewalls }.push(peer.into());
        spec::read(&allow, &mut rules).unwrap();
    }
    rules
}

/// A security group that refuses as Neutron does.
pub struct Group {
    pub held: Vec<Held>,
    pub quota: usize,
    pub rejects: Option<Protocol>,
}

impl Group {
    pub fn new(rules: Vec<Rule>, quota: usize) -> Self {
        let held = rules.into_iter().enumerate().map(|(id, rule)| Held { id: id.to_string(), rule: Some(rule) });
        Self { held: held.collect(), quota, rejects: None }
    }

    pub fn rules(&self) -> Vec<Rule> {
        self.held.iter().filter_map(|held| held.rule.clone()).collect()
    }

    /// Carries out a plan, and shows the rules after each step.
    pub fn follow(&mut self, wanted: &[Rule], mut show: impl FnMut(&[Rule])) {
        let mut plan = Plan::new(wanted);
        while let Some(step) = plan.next(&self.held) {
            let refusal = self.take(&step).map(|code| Error::new(code, "Refused", ""));
            plan.learn(step, refusal, &self.held).unwrap();
            show(&self.rules());
        }
    }

    fn take(&mut self, step: &Step) -> Option<Code> {
        match step {
            Step::Add(rules) if self.held.len() + rules.len() > self.quota => return Some(Code::ResourceExhausted),
            Step::Add(rules) if rules.iter().any(|it| Some(it.protocol) == self.rejects) => {
                return Some(Code::InvalidArgument);
            }
            Step::Add(rules) => {
                self.held.extend(rules.iter().map(|rule| Held { id: rule.to_string(), rule: Some(rule.clone()) }));
            }
            Step::Remove(ids) => self.held.retain(|held| !ids.contains(&held.id)),
        }
        None
    }
}

/// Rules name the first four addresses of these, and the fifth stands for all others.
fn address(family: Family, host: u8) -> IpAddr {
    if family == Family::V4 { [10, 0, 0, host].into() } else { [0xfd00, 0, 0, 0, 0, 0, 0, host.into()].into() }
}

/// Which packets the rules admit, by the definition and nothing else. Any address may be a member or not.
fn admitted(rules: &[Rule]) -> Vec<bool> {
    let ports = [1, 2, 3, 4, 5, 6, 65535];
    let icmp = [0, 1, 2, 256, 257, 258, 512];
    let mut verdicts = Vec::new();
    for (direction, family) in
        [Direction::Ingress, Direction::Egress].into_iter().flat_map(|it| Family::BOTH.map(|f| (it, f)))
    {
        let traffic = [(Protocol::TCP, &ports[..]), (Protocol::UDP, &ports), (Protocol::ICMP.over(family), &icmp)];
        for (protocol, points) in
            traffic.into_iter().chain([(Protocol::Number(112), &[0][..]), (Protocol::Number(50), &[0])])
        {
            let applies =
                |rule: &&Rule| rule.direction == direction && [Protocol::Any, protocol].contains(&rule.protocol);
            let rules: Vec<_> = rules.iter().filter(applies).collect();
            for (host, member) in (0..5).flat_map(|host| [(host, false), (host, true)]) {
                let is_peer = |rule: &Rule| match &rule.peer {
                    Peer::Net(net) => net.contains(&address(family, host)),
                    Peer::Members(of, _) => member && *of == family,
                };
                let admits =
                    |point| rules.iter().any(|it| (it.span.first..=it.span.last).contains(point) && is_peer(it));
                verdicts.extend(points.iter().map(admits));
            }
        }
    }
    verdicts
}

/// Lopsided, so that rules often meet.
fn rule() -> impl Strategy<Value = Rule> {
    let direction = prop_oneof![9 => Just(Direction::Ingress), 1 => Just(Direction::Egress)];
    let family = prop_oneof![5 => Just(Family::V4), 1 => Just(Family::V6)];
    let peer = (family, 0..4_u8, 0..12_u8).prop_map(|(family, host, width)| {
        let single = IpNet::from(address(family, host));
        match width {
            10 => Peer::Net(family.everyone()),
            11 => Peer::Members(family, "web".into()),
            _ => Peer::Net(IpNet::new_assert(single.addr(), single.prefix_len() - width / 4).trunc()),
        }
    });
    let ports = (1..=5_u16, 0..7_u16)
        .prop_map(|(first, more)| Span { first, last: if more == 6 { u16::MAX } else { (first + more / 2).min(5) } });
    let traffic = prop_oneof![
        16 => ports.clone().prop_map(|span| (Protocol::TCP, span)),
        2 => ports.prop_map(|span| (Protocol::UDP, span)),
        4 => (0..2_u8, prop::option::of(0..2_u8)).prop_map(|(kind, code)| (Protocol::ICMP, Span::icmp(kind, code))),
        2 => prop::sample::select(&[Protocol::Any, Protocol::ICMP, Protocol::Number(112)][..]).prop_map(|it| (it, it.whole())),
    ];
    (direction, traffic, peer).prop_map(|(direction, (protocol, span), peer)| Rule {
        direction,
        protocol: protocol.over(peer.family()),
        peer,
        span,
    })
}

fn some_rules() -> impl Strategy<Value = Vec<Rule>> {
    prop::collection::vec(rule(), 0..16)
}

fn implies(these: &[bool], those: &[bool]) -> bool {
    these.iter().zip(those).all(|(this, that)| !this || *that)
}

fn combine(these: &[bool], those: &[bool], how: fn(bool, bool) -> bool) -> Vec<bool> {
    these.iter().zip(those).map(|(this, that)| how(*this, *that)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_merged_set_admits_exactly_what_its_inputs_admit(rules in some_rules()) {
        let merged = merge(rules.clone());
        prop_assert!(admitted(&merged) == admitted(&rules), "{merged:?}");
        prop_assert!(merged.len() <= rules.len() && merged.is_sorted());
        prop_assert_eq!(&merge(rules.into_iter().rev().collect()), &merged);
        prop_assert_eq!(&merge(merged.clone()), &merged);
    }

    #[test]
    fn merged_rules_come_back_from_the_cloud_as_they_went(rules in some_rules()) {
        let (merged, groups) = (merge(rules), wire::GroupIds::from([("web".into(), "id".into())]));
        let spelt: Vec<_> = merged.iter().map(|rule| wire::write(rule, &groups)).collect();
        prop_assert_eq!(Plan::new(&merged).next(&wire::read(&spelt, &groups)), None);
    }

    #[test]
    fn a_rule_is_covered_when_all_its_packets_are(rules in some_rules(), rule in rule()) {
        let expected = implies(&admitted(std::slice::from_ref(&rule)), &admitted(&rules));
        prop_assert_eq!(Coverage::new(rules).covers(&rule), expected);
    }

    #[test]
    fn within_quota_no_step_blocks_what_stays_or_admits_what_never_was(held in some_rules(), wanted in some_rules()) {
        let (before, after, wanted) = (admitted(&held), admitted(&wanted), merge(wanted));
        let (both, either) = (combine(&before, &after, |a, b| a && b), combine(&before, &after, |a, b| a || b));
        let quota = held.len() + wanted.len();
        let mut group = Group::new(held, quota);
        group.follow(&wanted, |rules| assert!(implies(&both, &admitted(rules)) && implies(&admitted(rules), &either)));
        let mut held = group.rules();
        held.sort();
        prop_assert_eq!(held, wanted);
    }

    #[test]
    fn at_any_quota_access_closes_and_only_closing_opens_a_gap(
        held in some_rules(), more in some_rules(), kept in 0..32_usize, quota in 0..12_usize,
    ) {
        let wanted = merge(held.iter().take(kept).cloned().chain(more).collect());
        let (before, after) = (admitted(&held), admitted(&wanted));
        let (either, closes) = (combine(&before, &after, |a, b| a || b), !implies(&before, &after));
        let mut group = Group::new(held, quota);
        group.follow(&wanted, |rules| {
            let now = admitted(rules);
            assert!(implies(&now, &either) && (closes || implies(&before, &now)));
        });
        prop_assert!(implies(&admitted(&group.rules()), &after));
    }
}
