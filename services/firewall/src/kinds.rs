//! What the store accepts as a Firewall or a FirewallRule, and how they find each other.

use fairlead_cloud::object_topic;
use fairlead_proto::v1::{Allow, Firewall, FirewallRule, Metadata, Role};
use fairlead_proto::{Conditions, Error, Kind, READY, Result, SERVICE_OWNER, fields};
use fairlead_store::{Admission, Deletion, Key, Link, Rules, Stored, Tx, View};

use crate::rules::{merge, spec};
use crate::wanted;

const MAX_TARGETS: usize = 5000;
const MAX_TARGET_BYTES: usize = 255;

/// What a Firewall's FirewallRules link to. A link to the Firewall itself would wake it for each status that it writes.
pub fn rules_of(project: &str, firewall: &str) -> Key {
    Key::topic("RulesOf", project, firewall)
}

/// What everything links to that names a Firewall's members as a peer.
pub fn members_of(project: &str, firewall: &str) -> Key {
    Key::topic("MembersOf", project, firewall)
}

fn peer_links(project: &str, list: &[Allow]) -> Vec<Link> {
    spec::peer_firewalls(list).map(|peer| Link::follows(members_of(project, peer))).collect()
}

/// Only Fairlead's services add to the Firewalls that they own.
pub fn check_access(firewall: &Firewall, rule: &Metadata) -> Result<()> {
    let owner = &firewall.metadata.owner;
    if owner.starts_with(SERVICE_OWNER) && !rule.owner.starts_with(SERVICE_OWNER) {
        let message = format!("Firewall {:?} belongs to {owner:?}, and takes no rules from others", firewall.name());
        return Err(Error::forbidden(message).at("spec.firewall"));
    }
    Ok(())
}

pub struct Firewalls;

impl Stored for Firewalls {
    type Kind = Firewall;

    fn links(firewall: &Firewall) -> Vec<Link> {
        let ports = firewall.status.ports.iter().map(|id| Link::follows(object_topic(&firewall.spec.cloud, id)));
        ports.chain(peer_links(firewall.project(), &firewall.spec.allow)).collect()
    }
}

impl Rules for Firewalls {
    fn admit(_: &mut Tx<'_>, admission: &mut Admission<'_, Firewall>, new: &mut Firewall) -> Result<()> {
        let new = &mut new.spec;
        spec::admit(&mut new.allow)?;
        if let Some(index) = new.allow.iter().position(spec::is_egress).filter(|_| !new.limit_egress) {
            let message = "egress is open, so this rule would limit nothing: set spec.limitEgress to true";
            return Err(Error::invalid(format_args!("spec.allow[{index}].destinations"), message));
        }
        for (list, names) in new.targets.iter().flat_map(|it| [("servers", &it.servers), ("ports", &it.ports)]) {
            fields::at_most(format_args!("spec.targets.{list}"), names.len(), MAX_TARGETS)?;
            for (index, name) in names.iter().enumerate() {
                let field = format_args!("spec.targets.{list}[{index}]");
                fields::at_most(field, name.len(), MAX_TARGET_BYTES)?;
                if name.is_empty() {
                    return Err(Error::invalid(field, "is empty: give an id or a name"));
                }
            }
        }
        admission.caller.settle_cloud(&mut new.cloud, admission.old.map(|old| old.spec.cloud.as_str()))
    }

    fn preview(view: &View, new: &Firewall) -> Vec<String> {
        let old = view.get::<Firewall>(new.project(), new.name());
        if old.as_ref().is_some_and(|old| old.spec == new.spec) {
            return Vec::new();
        }
        let merged = |firewall| wanted::merged(firewall, view.linked(&rules_of(new.project(), new.name())));
        wanted::changes(&old.as_deref().map(merged).unwrap_or_default(), &merged(new))
    }
}

/// They have no reconciler: their Firewall's one pass reports on them, and removes those that are withdrawn.
pub struct FirewallRules;

impl Stored for FirewallRules {
    type Kind = FirewallRule;

    fn links(rule: &FirewallRule) -> Vec<Link> {
        let mut links = peer_links(rule.project(), &rule.spec.allow);
        links.push(Link::follows(rules_of(rule.project(), &rule.spec.firewall)));
        links
    }
}

impl Rules for FirewallRules {
    fn admit(tx: &mut Tx<'_>, admission: &mut Admission<'_, FirewallRule>, new: &mut FirewallRule) -> Result<()> {
        fields::name("spec.firewall", &new.spec.firewall)?;
        spec::admit(&mut new.spec.allow)?;
        if let Some(old) = admission.old {
            fields::immutable("spec.firewall", &old.spec.firewall, &new.spec.firewall)?;
        }
        match tx.view().usable::<Firewall>(new.project(), &new.spec.firewall) {
            Ok(firewall) => {
                if admission.caller.role != Role::Service {
                    check_access(&firewall, &new.metadata)?;
                }
                if !firewall.spec.limit_egress && new.spec.allow.iter().any(spec::is_egress) {
                    admission.notes.push(format!("Firewall {:?} leaves all egress open", firewall.name()));
                }
            }
            Err(missing) => {
                let edited = admission.old.is_none_or(|old| old.spec != new.spec);
                new.status.report(READY, new.metadata.generation + i64::from(edited), Some(&missing));
            }
        }
        Ok(())
    }

    fn preview(view: &View, new: &FirewallRule) -> Vec<String> {
        let Some(firewall) = view.get::<Firewall>(new.project(), &new.spec.firewall) else {
            return wanted::changes(&[], &merge(wanted::read(&new.spec.allow)));
        };
        if view.get::<FirewallRule>(new.project(), new.name()).is_some_and(|old| old.spec == new.spec) {
            return Vec::new();
        }
        let stored = || view.linked::<FirewallRule>(&rules_of(new.project(), firewall.name()));
        let replaced = stored().filter(|rule| rule.name() != new.name()).chain([new]);
        wanted::changes(&wanted::merged(&firewall, stored()), &wanted::merged(&firewall, replaced))
    }

    fn delete(tx: &mut Tx<'_>, rule: &FirewallRule) -> Result<Deletion> {
        let firewall = tx.get::<Firewall>(rule.project(), &rule.spec.firewall);
        let cleaned_up = |firewall: &Firewall| firewall.is("Deleting") && firewall.status.id.is_empty();
        Ok(if firewall.as_deref().is_none_or(cleaned_up) { Deletion::Immediate } else { Deletion::Reconciled })
    }
}
