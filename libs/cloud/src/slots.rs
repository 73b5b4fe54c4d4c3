//! Makes and deletes a resource's cloud objects, so that no failure leaves a duplicate or a leak.
//!
//! Each create is recorded before it is sent, and carries the record's mark. If its outcome is unknown, the next pass
//! looks for that mark before it tries again. Whatever lands after a winner was chosen is the sweep's to remove.

use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::internal::{ClaimSpec, Mark, Object, ObjectType};
use fairlead_proto::{Code, Error, Kind, Result, fields};
use fairlead_store::Task;
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::claim::Verdict;
use crate::object::amended;
use crate::project::STALE;
use crate::{ObjectExt, ProjectCloud, claim, noun};

/// Keeps a mark short enough for a description.
const MAX_SLOT: usize = 44;
/// How long one pass waits for a server to go.
const DELETION: Duration = Duration::from_secs(60);

/// What a slot holds.
#[derive(Clone, Debug)]
pub enum Held {
    Nothing,
    /// The cloud says that the object with this id no longer exists.
    Gone(String),
    Is(Arc<Object>),
}

/// A slot is a short name, such as `port-0`, for one object of the task's resource. It keeps its type and cloud.
impl ProjectCloud {
    /// The slots that hold an object, or may.
    pub fn slots<K: Kind>(&self, task: &Task<K>) -> Vec<(String, ObjectType)> {
        let view = task.view();
        let claims = claim::of_owner(&view, &task.resource.metadata().uid);
        claims
            .filter(|it| !it.id.is_empty() || claim::is_pending(it))
            .map(|it| (it.slot.clone(), it.r#type()))
            .collect()
    }

    /// Whether a create of unknown outcome may yet fill the slot.
    pub fn is_pending<K: Kind>(&self, task: &Task<K>, slot: &str) -> bool {
        stored(task, slot).is_some_and(|claim| claim::is_pending(&claim))
    }

    /// Looks, and makes nothing. Takes over what an earlier create made without telling.
    pub async fn held<K: Kind>(&self, task: &Task<K>, slot: &str) -> Result<Held> {
        let Some(claim) = stored(task, slot) else { return Ok(Held::Nothing) };
        if claim.released {
            self.release(task, slot).await?;
            return Ok(Held::Nothing);
        }
        if !claim.id.is_empty()
            && let Some(object) = self.shelf(claim.r#type()).get(&self.project, &claim.id).await?
        {
            return Ok(Held::Is(object));
        }
        if claim::is_pending(&claim)
            && let Some(object) = self.adopt(task, &claim).await?
        {
            return Ok(Held::Is(object));
        }
        Ok(if claim.id.is_empty() { Held::Nothing } else { Held::Gone(claim.id) })
    }

    /// Whether a create for the slot ended unknown, so that a second object may exist or have existed.
    pub fn is_in_doubt<K: Kind>(&self, task: &Task<K>, slot: &str) -> bool {
        stored(task, slot).is_some_and(|claim| claim.doubts > 0)
    }

    /// Deletes what the slot's other attempts have made so far, and returns once it is gone.
    pub async fn remove_surplus<K: Kind>(&self, task: &Task<K>, slot: &str) -> Result<()> {
        let Some(claim) = stored(task, slot) else { return Ok(()) };
        for (object, attempt) in self.marked(&claim).await? {
            if claim::judge(&claim, &object, &self.mark(&claim, attempt)) == Verdict::Surplus {
                self.delete(claim.r#type(), &object.id).await?;
            }
        }
        Ok(())
    }

    /// Creates the object unless the slot holds one, and gives it the mutable fields of `wanted`.
    /// Other fields count only at creation. If all is right, nothing is read or written.
    pub async fn ensure<K: Kind>(&self, task: &Task<K>, slot: &str, wanted: &Object) -> Result<Arc<Object>> {
        let mut tries = 0;
        loop {
            let object = match self.held(task, slot).await? {
                Held::Is(object) => object,
                _ => self.create(task, slot, wanted).await?,
            };
            tries += 1;
            match self.restore(task, slot, &object, wanted).await {
                // The other writer may be a replica with the lease and a newer spec, in which case this write fails.
                Err(error) if error.reason == STALE && tries < 3 => task.write(|_| Ok(())).await?,
                updated => return updated,
            }
        }
    }

    /// As `update`, and puts back a mark that someone took out of the description. Without it, the object is anyone's.
    async fn restore<K: Kind>(
        &self,
        task: &Task<K>,
        slot: &str,
        object: &Arc<Object>,
        wanted: &Object,
    ) -> Result<Arc<Object>> {
        let described = !matches!(object.kind(), ObjectType::Server | ObjectType::ServerGroup);
        match stored(task, slot).filter(|_| described && object.mark.is_none()) {
            Some(claim) => {
                let new = amended(object, wanted).unwrap_or_else(|| Object::clone(object));
                self.overwrite(object, &Object { mark: Some(self.mark(&claim, claim.settled)), ..new }).await
            }
            None => self.update(object, wanted).await,
        }
    }

    fn mark(&self, claim: &ClaimSpec, attempt: u64) -> Mark {
        let (installation, project) = (self.clouds.0.installation.clone(), self.digest.clone());
        Mark { installation, project, owner: claim.owner_uid.clone(), slot: claim.slot.clone(), attempt }
    }

    /// Deletes the slot's object, and returns once it is gone. An empty slot is no error.
    pub async fn release<K: Kind>(&self, task: &Task<K>, slot: &str) -> Result<()> {
        let Some(claim) = stored(task, slot) else { return Ok(()) };
        if claim.released && claim.id.is_empty() && !claim::is_pending(&claim) {
            return Ok(());
        }
        let claim = edit(task, &claim, |claim, _| claim.released = true).await?;
        let mut ids = vec![claim.id.clone()];
        if claim.doubts > 0 {
            let made = self.marked(&claim).await?.into_iter();
            ids.extend(
                made.filter(|(it, attempt)| it.id != claim.id && *attempt <= claim.attempt).map(|it| it.0.id.clone()),
            );
        }
        for id in ids.iter().filter(|id| !id.is_empty()) {
            self.delete(claim.r#type(), id).await?;
        }
        edit(task, &claim, close).await.map(|_| task.advance())
    }

    /// Releases the slots that `unwanted` takes, type by type in the order in which they can go.
    pub async fn release_where<K: Kind>(&self, task: &Task<K>, unwanted: impl Fn(&str) -> bool) -> Result<()> {
        let mut slots = self.slots(task);
        slots.retain(|(slot, _)| unwanted(slot));
        for kind in self.clouds.0.owned {
            let releases: Vec<_> =
                slots.iter().filter(|it| it.1 == *kind).map(|it| self.release(task, &it.0)).collect();
            join_all(releases).await.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }

    /// Empties the slot but leaves its object in the cloud, unmarked, as if a user had made it. OpenStack only.
    pub async fn let_go<K: Kind>(&self, task: &Task<K>, slot: &str) -> Result<()> {
        if let Held::Is(object) = self.held(task, slot).await?
            && object.mark.is_some()
        {
            self.overwrite(&object, &Object { mark: None, ..Object::clone(&object) }).await?;
        }
        match stored(task, slot) {
            Some(claim) if !claim.released => edit(task, &claim, close).await.map(drop),
            _ => Ok(()),
        }
    }

    async fn create<K: Kind>(&self, task: &Task<K>, slot: &str, wanted: &Object) -> Result<Arc<Object>> {
        let (kind, owner) = (wanted.kind(), task.resource.metadata());
        fields::at_most(slot, slot.len(), MAX_SLOT).map_err(Error::internal)?;
        self.require(kind).await?;
        let claim = stored(task, slot).unwrap_or_else(|| ClaimSpec {
            owner_kind: K::KIND.to_owned(),
            owner_project: self.project.clone(),
            owner_name: owner.name.clone(),
            owner_uid: owner.uid.clone(),
            slot: slot.to_owned(),
            cloud: self.name.clone(),
            r#type: kind.into(),
            ..ClaimSpec::default()
        });
        if claim::is_pending(&claim) && claim::age(&claim) < self.api.patience(kind) {
            return Err(Error::unavailable(format!("waiting to see whether the cloud made the {}", noun(kind))));
        }
        // A restored database may have forgotten an attempt.
        if task.view().mode().epoch > 0
            && let Some(object) = self.adopt(task, &claim).await?
        {
            return Ok(object);
        }

        let begin = |claim: &mut ClaimSpec, revision: u64| {
            claim.attempt = revision.max(claim.attempt + 1);
            (claim.attempt_time, claim.doubts, claim.released) = (Some(fairlead_proto::now()), claim.doubts + 1, false);
        };
        let claim = edit(task, &claim, begin).await?;
        let mark = self.mark(&claim, claim.attempt);
        let shelf = self.shelf(kind);
        match self.api.create(&self.project, &Object { mark: Some(mark), ..wanted.clone() }).await {
            Ok(object) => {
                tracing::info!(cloud = self.name, id = object.id, slot, "made a {}", noun(kind));
                let object = shelf.wrote(object);
                settle(task, &claim, &object, claim.attempt).await?;
                // Only now does the shelf know who waits for it.
                shelf.watch(&object);
                Ok(object)
            }
            Err(error) if error.is_transient() || error.code == Code::Internal => {
                shelf.stirred.notify_one();
                Err(error)
            }
            Err(error) => {
                edit(task, &claim, |claim, _| claim.doubts = claim.doubts.saturating_sub(1)).await?;
                Err(error)
            }
        }
    }

    /// The objects that carry the claim's owner and slot right now, with their attempts.
    async fn marked(&self, claim: &ClaimSpec) -> Result<Vec<(Arc<Object>, u64)>> {
        let attempt = |object: &Object| {
            let mark = self.clouds.mark(object)?;
            (mark.owner == claim.owner_uid && mark.slot == claim.slot).then_some(mark.attempt)
        };
        let found = self.shelf(claim.r#type()).select(Duration::ZERO, |it| attempt(it).is_some()).await?;
        Ok(found.into_iter().filter_map(|object| attempt(&object).map(|attempt| (object, attempt))).collect())
    }

    async fn adopt<K: Kind>(&self, task: &Task<K>, claim: &ClaimSpec) -> Result<Option<Arc<Object>>> {
        let open = self.marked(claim).await?.into_iter().filter(|(_, attempt)| *attempt > claim.settled);
        let Some((object, attempt)) = open.min_by_key(|(_, attempt)| *attempt) else { return Ok(None) };
        settle(task, claim, &object, attempt).await?;
        self.shelf(claim.r#type()).watch(&object);
        Ok(Some(object))
    }

    async fn delete(&self, kind: ObjectType, id: &str) -> Result<()> {
        let (shelf, began) = (self.shelf(kind), Instant::now());
        let mut gone = shelf.delete(&self.project, id).await?;
        while !gone {
            if began.elapsed() > DELETION {
                return Err(Error::blocked("Deleting", format!("the cloud is still deleting {} {id}", noun(kind))));
            }
            sleep((began.elapsed() / 8).max(Duration::from_millis(200))).await;
            gone = shelf.fetch(&self.project, id).await?.is_none();
        }
        tracing::info!(cloud = self.name, id, "deleted a {}", noun(kind));
        Ok(())
    }
}

fn stored<K: Kind>(task: &Task<K>, slot: &str) -> Option<ClaimSpec> {
    claim::get(&task.view(), &task.resource.metadata().uid, slot).map(|claim| claim.spec.clone())
}

/// Writes a change to the claim, unless the lease is lost, the service is paused, or `seen` is out of date.
/// `change` also gets a number higher than any that it got before.
async fn edit<K: Kind>(
    task: &Task<K>,
    seen: &ClaimSpec,
    change: impl Fn(&mut ClaimSpec, u64) + Send + 'static,
) -> Result<ClaimSpec> {
    let (seen, owner) = (seen.clone(), task.key.clone());
    task.write(move |tx| {
        let view = tx.view();
        let current = match claim::get(view, &seen.owner_uid, &seen.slot) {
            Some(stored) => stored.spec == seen,
            None => seen.attempt == 0,
        };
        if !current || view.is_paused() || view.record(&owner).is_none_or(|it| it.metadata().uid != seen.owner_uid) {
            return Err(Error::unavailable("the pass is out of date"));
        }
        let mut claim = seen.clone();
        change(&mut claim, view.revision().unsigned_abs() + 1);
        claim::save(tx, claim.clone());
        Ok(claim)
    })
    .await
}

/// Makes `winner` the slot's object, and all other attempts so far surplus.
async fn settle<K: Kind>(task: &Task<K>, claim: &ClaimSpec, winner: &Object, attempt: u64) -> Result<()> {
    let id = winner.id.clone();
    let change = move |claim: &mut ClaimSpec, _| {
        claim.attempt = claim.attempt.max(attempt);
        (claim.id, claim.settled, claim.released) = (id.clone(), claim.attempt, false);
        claim.doubts = claim.doubts.saturating_sub(1);
    };
    edit(task, claim, change).await.map(|_| task.advance())
}

fn close(claim: &mut ClaimSpec, _: u64) {
    (claim.id, claim.settled, claim.released) = (String::new(), claim.attempt, true);
}
