//! Security groups.

use std::collections::{BTreeSet, HashSet};

use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{ObjectType, SecurityGroup, SecurityRule};
use fairlead_proto::{Error, Result, fields};

use super::draft::{in_use, new_id, over_quota};
use super::{Detail, Draft, Peer, Rule};

const MAX_RULES: usize = 50_000;

#[derive(Debug)]
pub(crate) struct Group {
    pub rules: Vec<Rule>,
    /// The groups that its rules name as peers.
    pub remotes: BTreeSet<String>,
}

impl Group {
    pub(super) fn parse(group: &SecurityGroup) -> Result<Self> {
        fields::at_most("rules", group.rules.len(), MAX_RULES)?;
        let rules = group.rules.iter().map(Rule::parse).collect::<Result<_>>()?;
        let remotes = group.rules.iter().map(|rule| &rule.remote_group_id).filter(|id| !id.is_empty());
        Ok(Self { rules, remotes: remotes.cloned().collect() })
    }
}

impl Draft {
    pub(super) fn admit_group(&self, group: &mut SecurityGroup) -> Result<()> {
        let all_egress = |ipv6| SecurityRule { id: new_id(), egress: true, ipv6, ..SecurityRule::default() };
        group.rules = vec![all_egress(false), all_egress(true)];
        self.check_quota(group.rules.len())
    }

    pub(crate) fn add_rules(&mut self, id: &str, mut added: Vec<SecurityRule>) -> Result<()> {
        self.world.find(&self.project, ObjectType::SecurityGroup, id)?;
        let parsed = added.iter().map(Rule::parse).collect::<Result<Vec<_>>>()?;
        let mut known: HashSet<_> = self.world.groups[id].rules.iter().collect();
        for (index, (rule, parsed)) in added.iter_mut().zip(&parsed).enumerate() {
            if let Peer::Group(remote) = &parsed.peer {
                self.referred(&self.world.groups, "security group", remote)?;
            }
            if !known.insert(parsed) {
                let duplicate = Error::conflict("DuplicateRule", "the group has this rule already");
                return Err(duplicate.at(format_args!("rules[{index}]")));
            }
            if parsed.detail == Detail::Any {
                (rule.port_min, rule.port_max) = (None, None);
            }
            (rule.id, rule.protocol) = (new_id(), parsed.protocol);
        }
        self.check_quota(added.len())?;
        self.edit_rules(id, |rules| rules.extend(added))
    }

    pub(crate) fn remove_rules(&mut self, id: &str, removed: &[String]) -> Result<()> {
        let removed: HashSet<_> = removed.iter().collect();
        self.edit_rules(id, |rules| rules.retain(|rule| !removed.contains(&rule.id)))
    }

    /// Before a group is deleted, other groups lose the rules that name it.
    pub(super) fn release_group(&mut self, id: &str) -> Result<()> {
        if let Some(port) = self.world.ports.values().find(|port| port.groups.iter().any(|group| group == id)) {
            return Err(in_use("security group", id, &port.record));
        }
        for other in self.world.groups.clone().values().filter(|other| other.remotes.contains(id)) {
            self.edit_rules(other.id(), |rules| rules.retain(|rule| rule.remote_group_id != id))?;
        }
        Ok(())
    }

    /// `edit` either adds or removes.
    fn edit_rules(&mut self, id: &str, edit: impl FnOnce(&mut Vec<SecurityRule>)) -> Result<()> {
        let mut record = self.world.find(&self.project, ObjectType::SecurityGroup, id)?.clone();
        if let Some(Body::SecurityGroup(group)) = &mut record.object.body {
            edit(&mut group.rules);
            if group.rules.len() != self.world.groups[id].rules.len() {
                return self.put(record);
            }
        }
        Ok(())
    }

    fn check_quota(&self, more: usize) -> Result<()> {
        let own = self.world.groups.values().filter(|group| group.record.object.project == self.project);
        let used: usize = own.map(|group| group.rules.len()).sum();
        match self.rule_quota {
            Some(quota) if more > 0 && used + more > quota => Err(over_quota(format!(
                "the project has {used} of its {quota} security group rules, and needs {more} more"
            ))),
            _ => Ok(()),
        }
    }
}
