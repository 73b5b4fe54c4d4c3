//! The record of what a service has tried to make in a cloud, and what follows from it for an object found there.

use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::internal::{Claim, ClaimSpec, Mark, Object, ObjectType};
use fairlead_store::{Key, Link, Stored, Tx, View};

use crate::object_topic;

/// Every service that makes cloud objects stores these.
pub struct Claims;

impl Claims {
    /// Whether anything may have been made for the resource with this uid. If not, it can go without its cloud.
    pub fn exist(view: &View, owner_uid: &str) -> bool {
        of_owner(view, owner_uid).next().is_some()
    }
}

impl Stored for Claims {
    type Kind = Claim;

    fn links(Claim { spec, .. }: &Claim) -> Vec<Link> {
        let mut topics = vec![owner_topic(&spec.owner_uid), shelf_topic("Claims", &spec.cloud, spec.r#type())];
        topics.extend((!spec.id.is_empty()).then(|| object_topic(&spec.cloud, &spec.id)));
        topics.extend((spec.doubts > 0).then(|| shelf_topic("Doubts", &spec.cloud, spec.r#type())));
        topics.into_iter().map(Link::follows).collect()
    }
}

fn owner_topic(uid: &str) -> Key {
    Key::topic("ClaimOwner", "", uid)
}

fn shelf_topic(topic: &str, cloud: &str, kind: ObjectType) -> Key {
    Key::topic(topic, cloud, kind.as_str_name())
}

pub(crate) fn name(owner_uid: &str, slot: &str) -> String {
    format!("{owner_uid}/{slot}")
}

pub(crate) fn get(view: &View, owner_uid: &str, slot: &str) -> Option<Arc<Claim>> {
    view.get("", &name(owner_uid, slot))
}

pub(crate) fn of_owner<'a>(view: &'a View, uid: &str) -> impl Iterator<Item = &'a ClaimSpec> + use<'a> {
    view.linked::<Claim>(&owner_topic(uid)).map(|claim| &claim.spec)
}

pub(crate) fn any_for(view: &View, cloud: &str, kind: ObjectType) -> bool {
    view.linked::<Claim>(&shelf_topic("Claims", cloud, kind)).next().is_some()
}

/// The claims with a create that may yet land.
pub(crate) fn in_doubt<'a>(view: &'a View, cloud: &str, kind: ObjectType) -> Vec<&'a ClaimSpec> {
    view.linked::<Claim>(&shelf_topic("Doubts", cloud, kind)).map(|claim| &claim.spec).collect()
}

pub(crate) fn owner(claim: &ClaimSpec) -> Key {
    Key::topic(&claim.owner_kind, &claim.owner_project, &claim.owner_name)
}

/// The time since the latest attempt.
pub(crate) fn age(claim: &ClaimSpec) -> Duration {
    fairlead_proto::age(claim.attempt_time).unwrap_or_default()
}

/// Whether an attempt may have made an object that the owner can still take.
pub(crate) fn is_pending(claim: &ClaimSpec) -> bool {
    claim.doubts > 0 && claim.attempt > claim.settled
}

/// Stores the claim, or removes it once it speaks of no object and of no doubt.
pub(crate) fn save(tx: &mut Tx<'_>, claim: ClaimSpec) {
    let name = name(&claim.owner_uid, &claim.slot);
    if claim.id.is_empty() && claim.doubts == 0 {
        tx.remove(&Key::new::<Claim>("", &name));
    } else {
        tx.put(Claim::new(name, claim));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    /// The owner has it, is deleting it, or will find it.
    Owned,
    /// No later state of the claim can want it, so even a stale view may act on this.
    Surplus,
    /// The claim knows nothing of the attempt, as after a restore.
    Unknown,
}

/// Judges an object that carries the claim's owner and slot.
pub(crate) fn judge(claim: &ClaimSpec, object: &Object, mark: &Mark) -> Verdict {
    if object.id == claim.id {
        Verdict::Owned
    } else if mark.attempt <= claim.settled {
        Verdict::Surplus
    } else if mark.attempt <= claim.attempt {
        Verdict::Owned
    } else {
        Verdict::Unknown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_settled_attempt_that_lost_is_surplus() {
        let claim = ClaimSpec { id: "winner".into(), settled: 20, attempt: 30, doubts: 2, ..ClaimSpec::default() };
        for (id, attempt, verdict) in [
            ("winner", 20, Verdict::Owned),
            ("late", 10, Verdict::Surplus),
            ("twin", 20, Verdict::Surplus),
            ("under way", 30, Verdict::Owned),
            ("made after the backup", 40, Verdict::Unknown),
        ] {
            let object = Object { id: id.into(), ..Object::default() };
            assert_eq!(judge(&claim, &object, &Mark { attempt, ..Mark::default() }), verdict, "{id}");
        }
    }
}
