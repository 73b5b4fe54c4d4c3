//! Compares what the clouds hold with the claims, and changes nothing.

use std::collections::HashSet;

use fairlead_proto::Result;
use fairlead_proto::internal::{Claim, ClaimSpec, Object, ObjectType};
use fairlead_proto::v1::Finding;
use fairlead_store::View;
use futures::future::join_all;

use crate::claim::{self, Verdict};
use crate::{Clouds, noun};

impl Clouds {
    /// Objects with this installation's mark that nothing accounts for, and clouds that cannot be read.
    pub async fn findings(&self) -> Result<Vec<Finding>> {
        let names = self.names();
        let mut findings = Vec::new();
        for cloud in &names {
            let checks: Vec<_> = self.0.owned.iter().map(|kind| self.check(cloud, *kind)).collect();
            match join_all(checks).await.into_iter().collect::<Result<Vec<_>>>() {
                Ok(found) => findings.extend(found.into_iter().flatten()),
                Err(error) => findings.push(Finding {
                    subject: format!("cloud {cloud}"),
                    problem: format!("{} cannot check it: {error}", self.0.store.service()),
                    remedy: "check the cloud's address and credentials".to_owned(),
                }),
            }
        }
        let view = self.0.store.view();
        for Claim { spec: claim, .. } in view.list::<Claim>("").filter(|it| !it.spec.id.is_empty()) {
            let owner = claim::owner(claim);
            if view.record(&owner).is_none_or(|it| it.metadata().uid != claim.owner_uid) {
                findings.push(Finding {
                    subject: format!("{} {}", noun(claim.r#type()), claim.id),
                    problem: format!("{owner} went without deleting it from cloud {:?}", claim.cloud),
                    remedy: "delete it in the cloud, and report this as a bug".to_owned(),
                });
            }
        }
        // Two entries of clouds.yaml may lead to the same objects.
        findings.sort_by(|a, b| a.subject.cmp(&b.subject));
        findings.dedup_by(|a, b| a.subject == b.subject);
        Ok(findings)
    }

    async fn check(&self, cloud: &str, kind: ObjectType) -> Result<Vec<Finding>> {
        let api = self.cloud(cloud)?;
        // The service that makes networks speaks for the cloud as a whole.
        let mut findings = if kind == ObjectType::Network { api.findings().await? } else { Vec::new() };
        let mut objects = api.list(kind, 0).await?.map(|it| it.objects).unwrap_or_default();
        let view = self.0.store.latest_view().await?;
        findings.extend(missed_deletions(&view, cloud, kind, &objects));
        objects.retain(|object| self.finding(cloud, &view, object, kind).is_some());
        if objects.is_empty() {
            return Ok(findings);
        }
        // An object that was deleted between the listing and the view only looks like a stray.
        let mut again = api.list(kind, 0).await?.map(|it| it.objects).unwrap_or_default();
        again.retain(|object| objects.iter().any(|it| it.id == object.id));
        findings.extend(again.iter().filter_map(|object| self.finding(cloud, &view, object, kind)));
        Ok(findings)
    }

    /// Whether the database knows the object as the one in its owner's slot.
    pub fn is_claimed(&self, view: &View, object: &Object) -> bool {
        let claim = self.mark(object).and_then(|mark| claim::get(view, &mark.owner, &mark.slot));
        claim.is_some_and(|claim| claim.spec.id == object.id)
    }

    fn finding(&self, cloud: &str, view: &View, object: &Object, kind: ObjectType) -> Option<Finding> {
        let mark = self.mark(object)?;
        let claim = claim::get(view, &mark.owner, &mark.slot);
        let (problem, remedy) = match claim.map_or(Verdict::Unknown, |it| claim::judge(&it.spec, object, mark)) {
            Verdict::Owned => return None,
            Verdict::Surplus => ("is a surplus attempt", "it should go within a minute; if not, see the service's log"),
            Verdict::Unknown => (
                "was made by this installation for an owner that the database does not know",
                "Fairlead never deletes it: delete it in the cloud if nothing needs it",
            ),
        };
        Some(Finding {
            subject: format!("{} {}", noun(kind), object.id),
            problem: format!("{:?} in cloud {cloud:?} {problem}", object.name),
            remedy: remedy.to_owned(),
        })
    }
}

/// What a restored database believes in, but the cloud no longer has. At other times a pass makes it again at once.
fn missed_deletions(view: &View, cloud: &str, kind: ObjectType, objects: &[Object]) -> Vec<Finding> {
    if !view.is_restored() {
        return Vec::new();
    }
    let ids: HashSet<_> = objects.iter().map(|object| object.id.as_str()).chain([""]).collect();
    let claims = view.list::<Claim>("").map(|claim| &claim.spec).filter(|it| it.cloud == cloud && it.r#type() == kind);
    let finding = |claim: &ClaimSpec| Finding {
        subject: format!("{} {}", noun(kind), claim.id),
        problem: format!("the backup has it for {}, but it is gone from cloud {cloud:?}", claim::owner(claim)),
        remedy: "if that resource was deleted after the backup, delete it again; else resuming repairs it".to_owned(),
    };
    claims.filter(|claim| !claim.released && !ids.contains(claim.id.as_str())).map(finding).collect()
}
