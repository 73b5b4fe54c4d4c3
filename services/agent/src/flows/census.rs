//! Counts flows, to find the balancers that have too many and what is running out.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use fairlead_proto::balancing::SNAT_PORTS;
use fairlead_proto::v1::AgentProblem;

use crate::config::Protocol;
use crate::decision::Decision;
use crate::kernel::conntrack::Flow;

/// With the table this full, in percent, a balancer above its equal part of that gets no more.
const CROWDED: usize = 75;
/// The kernel tries only some ports and buckets for each flow, and so begins to fail before all are taken.
const EXHAUSTED: usize = 90;

#[derive(Clone, Default, PartialEq)]
pub struct Census {
    /// The balancers that may start no connection.
    pub full: BTreeSet<String>,
    pub problems: Vec<AgentProblem>,
}

pub struct Tally<'a> {
    decision: &'a Decision,
    by_balancer: Vec<usize>,
    /// The ports in use on a SNAT address towards an endpoint, and a balancer that uses some.
    ports: HashMap<(IpAddr, Protocol, SocketAddr), (usize, usize)>,
}

impl<'a> Tally<'a> {
    pub fn new(decision: &'a Decision) -> Self {
        Self { decision, by_balancer: vec![0; decision.config.balancers.len()], ports: HashMap::new() }
    }

    pub fn add(&mut self, flow: &Flow) {
        let Some(choice) = self.decision.choices.get(&flow.key.frontend) else { return };
        self.by_balancer[choice.balancer] += 1;
        if let Some(translation) = flow.translation {
            let path = (translation.source.ip(), flow.key.frontend.protocol, translation.endpoint);
            self.ports.entry(path).or_insert((0, choice.balancer)).0 += 1;
        }
    }

    /// The arguments describe the whole table. No message holds a count, or each walk would be news.
    pub fn finish(self, entries: usize, capacity: usize) -> Census {
        let (balancers, mut census) = (&self.decision.config.balancers, Census::default());
        let mut note = |reason: &str, balancer: &str, message: String| {
            census.problems.push(AgentProblem { reason: reason.to_owned(), message, balancer: balancer.to_owned() });
        };
        if entries * 100 >= capacity * EXHAUSTED {
            let message = format!("the table of {capacity} connections is nearly full: use a flavor with more memory");
            note("ConnectionTableFull", "", message);
        }
        let crowded = capacity * CROWDED / 100;
        let fair_part = if entries >= crowded { crowded / balancers.len().max(1) } else { usize::MAX };
        for (balancer, count) in balancers.iter().zip(self.by_balancer) {
            let (limit, whose) = match balancer.max_connections {
                Some(limit) => (limit as usize, "its maxConnections"),
                None => (fair_part, "its part of the machine's table"),
            };
            if count >= limit {
                note("ConnectionLimit", &balancer.name, format!("new connections are refused: {limit} is {whose}"));
                census.full.insert(balancer.name.clone());
            }
        }
        let exhausted = self.ports.into_iter().filter(|(_, (used, _))| used * 100 >= SNAT_PORTS.len() * EXHAUSTED);
        for ((source, protocol, endpoint), (_, balancer)) in exhausted.collect::<BTreeSet<_>>() {
            let message = format!("{source} has almost no {protocol} port left towards {endpoint}: add endpoints");
            note("SnatPortsExhausted", &balancers[balancer].name, message);
        }
        census
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decision::tests::config;
    use crate::health::Verdict;

    #[test]
    fn what_runs_out_is_named() {
        let decision = Decision::new(config(&[(1, 1)]), |_, _| Verdict::Healthy(None), None);
        let reasons = |flows: usize, capacity: usize| {
            let path = ([10, 0, 0, 8].into(), Protocol::Tcp, ([10, 1, 0, 1], 80).into());
            let tally = Tally { decision: &decision, by_balancer: vec![flows], ports: [(path, (flows, 0))].into() };
            tally.finish(flows, capacity).problems.into_iter().map(|problem| problem.reason).collect::<Vec<_>>()
        };
        assert_eq!(reasons(700, 1000), [""; 0]);
        assert_eq!(reasons(800, 1000), ["ConnectionLimit"]);
        assert_eq!(reasons(950, 1000), ["ConnectionTableFull", "ConnectionLimit"]);
        assert_eq!(reasons(60_000, 1 << 20), ["SnatPortsExhausted"]);
    }
}
