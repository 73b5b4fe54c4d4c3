//! Turns many owners' rules into few that admit exactly the same packets.
//!
//! The fewest possible is a rectangle cover, which is NP-hard, and would reshuffle at each edit.
//! These three steps are local, so that a small edit changes few of the cloud's rules.

use super::coverage::join_spans;
use super::{Coverage, Peer, Protocol, Rule};

/// Sorted, and the same for any order of the input.
pub fn merge(mut rules: Vec<Rule>) -> Vec<Rule> {
    loop {
        // A cloud's rule has one ICMP type or all of them, never a range.
        join_spans(&mut rules, Protocol::has_ports);
        let coverage = Coverage::new(rules.iter().cloned());
        rules.retain(|rule| !coverage.outdoes(rule));
        let joined = join_nets(rules.clone());
        if joined.len() == rules.len() {
            return rules;
        }
        rules = joined;
    }
}

/// Replaces the two halves of a network with the whole, where all else is equal.
fn join_nets(mut rules: Vec<Rule>) -> Vec<Rule> {
    let traffic = |rule: &Rule| (rule.direction, rule.protocol, rule.span);
    // Stable, so peers stay in order.
    rules.sort_by_key(traffic);
    let mut joined: Vec<Rule> = Vec::with_capacity(rules.len());
    for mut rule in rules {
        while let Some(last) = joined.last().filter(|last| traffic(last) == traffic(&rule))
            && let (Peer::Net(low), Peer::Net(high)) = (&last.peer, &rule.peer)
            && let Some(whole) = low.supernet().filter(|_| low != high && low.is_sibling(high))
        {
            rule.peer = Peer::Net(whole);
            joined.pop();
        }
        joined.push(rule);
    }
    joined
}

#[cfg(test)]
mod tests {
    use super::super::properties::rules;
    use super::*;

    #[test]
    fn rules_merge_as_far_as_they_admit_the_same() {
        for (input, output) in [
            ("tcp 80 10.0.0.0/8; TCP 80 10.0.0.0/8; 6 81-90 10.0.0.0/8", "TCP 80-90 from 10.0.0.0/8"),
            ("tcp 80 10.0.0.0/8; tcp 82 10.0.0.0/8", "TCP 80 from 10.0.0.0/8; TCP 82 from 10.0.0.0/8"),
            ("udp 53 10.0.0.0/25; udp 53 10.0.0.128/26; udp 53 10.0.0.192/26", "UDP 53 from 10.0.0.0/24"),
            ("udp 53 10.0.1.0/24; udp 53 10.0.2.0/24", "UDP 53 from 10.0.1.0/24; UDP 53 from 10.0.2.0/24"),
            ("tcp 1 10.0.0.0; tcp 1 10.0.0.1; tcp 2 10.0.0.0/31", "TCP 1-2 from 10.0.0.0/31"),
            ("tcp 1-9 10.0.0.0/8; tcp 10-65535 10.0.0.0/8; tcp 22 10.1.0.0/16", "TCP from 10.0.0.0/8"),
            ("any - fd00::/8; sctp 9 fd00::1; 112 - fd00::/64", "everything from fd00::/8"),
            ("tcp 22 0.0.0.0/0; tcp 22 web", "TCP 22 from 0.0.0.0/0; TCP 22 from the IPv6 members of web"),
        ] {
            let merged: Vec<_> = merge(rules(input)).iter().map(Rule::to_string).collect();
            assert_eq!(merged.join("; "), output, "{input}");
        }
    }
}
