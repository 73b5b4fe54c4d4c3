//! The way from the rules that a group has to those that it should have, one cloud call at a time.
//!
//! Additions come first, so that nothing which stays allowed is ever blocked. When the cloud takes
//! no more, what can go at no cost goes to make room. Then what closes access goes at any cost.

use std::collections::BTreeMap;

use fairlead_proto::{Code, Error, Result};

use super::{Coverage, Rule};

/// A rule that the group has.
#[derive(Clone, Debug)]
pub struct Held {
    pub id: String,
    /// None if no spec could say it.
    pub rule: Option<Rule>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Add(Vec<Rule>),
    /// By id.
    Remove(Vec<String>),
}

/// What one pass wants, and what it has learnt from the cloud's refusals.
pub struct Plan<'a> {
    /// As `merge` returns them.
    wanted: &'a [Rule],
    /// A bulk addition is all or nothing, so a refused one is halved until it fits or the culprit is alone.
    batch: usize,
    /// Rules that the cloud does not accept, with its reasons.
    rejected: BTreeMap<Rule, Error>,
    /// Why nothing more can be added.
    stalled: Option<Error>,
    /// Why nothing can be removed.
    stuck: Option<Error>,
    /// The surplus rules at the first refusal. What replaces them gets the room before new access does.
    replaced: Option<Vec<Rule>>,
}

/// How a group differs from what is wanted.
pub struct Difference<'a> {
    pub missing: Vec<&'a Rule>,
    pub surplus: Vec<&'a Held>,
}

impl<'a> Difference<'a> {
    /// `wanted` is sorted.
    pub fn new(wanted: &'a [Rule], held: &'a [Held]) -> Self {
        let mut found = vec![false; wanted.len()];
        let mut is_first_match = |held: &Held| {
            let index = held.rule.as_ref().and_then(|rule| wanted.binary_search(rule).ok());
            index.is_some_and(|index| !std::mem::replace(&mut found[index], true))
        };
        let surplus = held.iter().filter(|held| !is_first_match(held)).collect();
        Self { missing: wanted.iter().zip(found).filter(|(_, found)| !found).map(|(rule, _)| rule).collect(), surplus }
    }

    /// The surplus rules that admit something which is not wanted.
    pub fn excess(&self, wanted: &[Rule]) -> Vec<&'a Held> {
        if self.surplus.is_empty() {
            return Vec::new();
        }
        let wanted = Coverage::new(wanted.iter().cloned());
        self.surplus.iter().copied().filter(|held| !held.rule.as_ref().is_some_and(|it| wanted.covers(it))).collect()
    }

    /// The surplus rules whose removal blocks nothing that is wanted.
    fn spare(&self, wanted: &[Rule]) -> Vec<&'a Held> {
        if self.missing.is_empty() {
            return self.surplus.clone();
        }
        let kept = Coverage::new(wanted.iter().filter(|rule| self.missing.binary_search(rule).is_err()).cloned());
        let needed = |rule: &Rule| self.missing.iter().any(|it| it.overlaps(rule)) && !kept.covers(rule);
        self.surplus.iter().copied().filter(|held| !held.rule.as_ref().is_some_and(needed)).collect()
    }
}

impl<'a> Plan<'a> {
    pub fn new(wanted: &'a [Rule]) -> Self {
        Self { wanted, batch: usize::MAX, rejected: BTreeMap::new(), stalled: None, stuck: None, replaced: None }
    }

    /// None when the group is right, or as right as the cloud lets it be.
    pub fn next(&mut self, held: &[Held]) -> Option<Step> {
        let difference = Difference::new(self.wanted, held);
        let mut addable: Vec<_> = difference.missing.iter().filter(|it| !self.rejected.contains_key(it)).collect();
        if self.replaced.is_none() && (self.batch < usize::MAX || self.stalled.is_some()) {
            self.replaced = Some(difference.surplus.iter().filter_map(|held| held.rule.clone()).collect());
        }
        if !addable.is_empty() && self.stalled.is_none() {
            if let Some(replaced) = &self.replaced {
                addable.sort_by_cached_key(|rule| !replaced.iter().any(|old| old.overlaps(rule)));
            }
            return Some(Step::Add(addable.into_iter().take(self.batch).map(|rule| Rule::clone(rule)).collect()));
        }
        let mut going = difference.spare(self.wanted);
        if going.is_empty() {
            going = difference.excess(self.wanted);
        }
        let ids: Vec<_> = going.iter().map(|held| held.id.clone()).collect();
        (!ids.is_empty() && self.stuck.is_none()).then_some(Step::Remove(ids))
    }

    /// Takes in how a step ended, and what the group holds after it. An error that calls for a new pass comes back.
    pub fn learn(&mut self, step: Step, refusal: Option<Error>, held: &[Held]) -> Result<()> {
        let Some(error) = refusal else {
            // Without this, a cloud that stores something else than it was sent would be asked for ever.
            let done = match &step {
                Step::Add(rules) => held.iter().any(|it| it.rule.as_ref() == rules.first()),
                Step::Remove(ids) => held.iter().all(|it| it.id != ids[0]),
            };
            if !done {
                return Err(Error::unavailable("the cloud accepted a change of rules, but does not show it"));
            }
            let full = |error: &mut Error| error.code == Code::ResourceExhausted;
            if matches!(step, Step::Remove(_)) && self.stalled.take_if(full).is_some() {
                self.batch = usize::MAX;
            }
            return Ok(());
        };
        match (step, error.code) {
            (Step::Add(_), Code::PermissionDenied) => self.stalled = Some(error),
            (Step::Add(rules), _) if rules.len() > 1 => self.batch = rules.len() / 2,
            (Step::Add(_), Code::ResourceExhausted) => self.stalled = Some(error),
            (Step::Add(mut rules), _) => {
                self.rejected.insert(rules.remove(0), error);
                self.batch = usize::MAX;
            }
            (Step::Remove(_), Code::PermissionDenied) => self.stuck = Some(error),
            (Step::Remove(_), _) => return Err(error),
        }
        Ok(())
    }

    /// Why a rule is still missing when the plan ends.
    pub fn why_missing(&self, rule: &Rule) -> Option<&Error> {
        self.rejected.get(rule).or(self.stalled.as_ref())
    }

    /// Why rules are still in excess when the plan ends.
    pub fn why_held(&self) -> Option<&Error> {
        self.stuck.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::super::properties::{Group, rules};
    use super::super::{Protocol, merge};

    fn story(mut group: Group, wanted: &str) -> String {
        let mut told = Vec::new();
        let mut before = group.rules();
        group.follow(&merge(rules(wanted)), |after| {
            told.extend(after.iter().filter(|it| !before.contains(it)).map(|it| format!("+{it}")));
            told.extend(before.iter().filter(|it| !after.contains(it)).map(|it| format!("-{it}")));
            before = after.to_vec();
        });
        told.join(", ").replace(" from 0.0.0.0/0", "").replace("TCP ", "")
    }

    fn tcp(spans: &str) -> String {
        spans.split(' ').map(|span| format!("tcp {span} 0.0.0.0/0")).collect::<Vec<_>>().join("; ")
    }

    #[test]
    fn additions_come_first_unless_a_full_quota_would_keep_access_open() {
        for (quota, held, wanted, steps) in [
            (9, "80", "80", ""),
            (9, "80", "81", "+81, -80"),
            (1, "80", "81", "-80, +81"),
            // The spare rule makes room, so that 80-85 is never blocked.
            (2, "22 80-90", "80-85", "-22, +80-85, -80-90"),
            // Closing wins, and what was open before gets the room ahead of port 1.
            (1, "80-90", "1 80-84 86-90", "-80-90, +80-84"),
            // Nothing closes, so nothing is worth a gap.
            (1, "80", "80-81", ""),
            (3, "80", "10 20 30 40 80", "+10, +20"),
        ] {
            assert_eq!(story(Group::new(rules(&tcp(held)), quota), &tcp(wanted)), steps, "{held} to {wanted}");
        }
    }

    #[test]
    fn a_rule_that_the_cloud_rejects_holds_up_no_other() {
        let group = Group { rejects: Some(Protocol::UDP), ..Group::new(rules(&tcp("22")), 9) };
        let wanted = format!("{}; udp 53 0.0.0.0/0; sctp 9 0.0.0.0/0", tcp("80 443"));
        assert_eq!(story(group, &wanted), "+80, +443, +SCTP 9, -22");
    }
}
