//! The sum of what a Firewall and its FirewallRules ask for.

use std::collections::BTreeSet;

use fairlead_proto::v1::{Allow, Firewall, FirewallRule};
use fairlead_proto::{Error, Kind, Result};
use fairlead_store::View;

use crate::kinds::{check_access, rules_of};
use crate::rules::wire::GroupIds;
use crate::rules::{Direction, Family, Peer, Rule, merge, spec};

/// How many rules of each sign a dry run lists.
const LISTED_CHANGES: usize = 100;

/// What a group should hold, at one revision.
pub struct Wanted<'a> {
    pub firewall: &'a Firewall,
    pub parts: Vec<&'a FirewallRule>,
    /// The Firewalls that are named as peers and have a group in this cloud.
    pub groups: GroupIds,
    /// Merged, and without those whose peer has no group.
    pub rules: Vec<Rule>,
}

impl<'a> Wanted<'a> {
    /// `group` is the Firewall's own, which its status may not show yet.
    pub fn new(view: &'a View, firewall: &'a Firewall, group: &str) -> Self {
        let parts: Vec<&FirewallRule> = view.linked(&rules_of(firewall.project(), firewall.name())).collect();
        let mut rules = all(firewall, parts.iter().copied());
        let peers: BTreeSet<_> = rules.iter().filter_map(peer_firewall).collect();
        let with_id = |name: &str| Some((name.to_owned(), peer_group(view, firewall, name).ok()?));
        let mut groups: GroupIds = peers.into_iter().filter_map(with_id).collect();
        groups.insert(firewall.name().to_owned(), group.to_owned());
        rules.retain(|rule| peer_firewall(rule).is_none_or(|name| groups.contains_key(name)));
        Self { firewall, parts, groups, rules: merge(rules) }
    }

    /// Why a list cannot be put in force in full, whatever the cloud does.
    pub fn check_peers(&self, view: &View, list: &[Allow]) -> Result<()> {
        let mut absent = spec::peer_firewalls(list).filter(|name| !self.groups.contains_key(*name));
        absent.try_for_each(|name| peer_group(view, self.firewall, name).map(drop))
    }
}

fn peer_firewall(rule: &Rule) -> Option<&str> {
    if let Peer::Members(_, name) = &rule.peer { Some(name) } else { None }
}

fn peer_group(view: &View, firewall: &Firewall, name: &str) -> Result<String> {
    let peer = view.usable::<Firewall>(firewall.project(), name)?;
    if peer.spec.cloud != firewall.spec.cloud {
        return Err(Error::blocked("OtherCloud", format!("Firewall {name:?} is in cloud {:?}", peer.spec.cloud)));
    }
    if peer.status.id.is_empty() {
        return Err(Error::blocked("Pending", format!("Firewall {name:?} has no group yet")));
    }
    Ok(peer.status.id.clone())
}

/// Whether a FirewallRule has a say in its Firewall.
pub fn counts(firewall: &Firewall, part: &FirewallRule) -> bool {
    !part.is_deleting() && check_access(firewall, &part.metadata).is_ok()
}

/// The rules of admitted entries. One that this release cannot read allows nothing.
pub fn read<'a>(list: impl IntoIterator<Item = &'a Allow>) -> Vec<Rule> {
    let mut rules = Vec::new();
    for allow in list {
        let before = rules.len();
        if spec::read(allow, &mut rules).is_err() {
            rules.truncate(before);
        }
    }
    rules
}

/// What the Firewall asks for by itself, open egress included.
pub fn own(firewall: &Firewall) -> Vec<Rule> {
    let mut rules = read(&firewall.spec.allow);
    rules.extend(open_egress(firewall));
    rules
}

pub fn open_egress(firewall: &Firewall) -> impl Iterator<Item = Rule> {
    let families = Family::BOTH.into_iter().filter(|_| !firewall.spec.limit_egress);
    families.map(|family| Rule::open(Direction::Egress, family))
}

fn all<'a>(firewall: &Firewall, parts: impl Iterator<Item = &'a FirewallRule>) -> Vec<Rule> {
    let mut rules = read(parts.filter(|part| counts(firewall, part)).flat_map(|part| &part.spec.allow));
    rules.extend(own(firewall));
    rules
}

pub fn merged<'a>(firewall: &Firewall, parts: impl Iterator<Item = &'a FirewallRule>) -> Vec<Rule> {
    merge(all(firewall, parts))
}

/// A dry run's notes on two merged sets.
pub fn changes(before: &[Rule], after: &[Rule]) -> Vec<String> {
    let mut notes = Vec::new();
    for (verb, these, those) in [("add", after, before), ("remove", before, after)] {
        let mut changed = these.iter().filter(|rule| those.binary_search(rule).is_err());
        notes.extend(changed.by_ref().take(LISTED_CHANGES).map(|rule| format!("would {verb} {rule}")));
        if let more @ 1.. = changed.count() {
            notes.push(format!("would {verb} {more} more rules"));
        }
    }
    if notes.is_empty() {
        notes.push("the cloud's rules would stay as they are".to_owned());
    }
    notes
}
