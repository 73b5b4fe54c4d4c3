//! Apply, Get, List and Delete, the same for every kind. A service may route a call to a handler that wraps one.

use std::sync::Arc;

use fairlead_proto::labels::{self, Selector};
use fairlead_proto::v1::{DeleteRequest, DeleteResponse, GetRequest, ListRequest, Metadata, Outcome, Role};
use fairlead_proto::{
    ApplyRequest, ApplyResponse, Code, Error, Kind, ListResponse, Result, SERVICE_OWNER, Spec, Streaming, Unary, fields,
};
use fairlead_rpc::{Caller, Router};

use crate::{Admission, Deletion, Key, Rules, Store, Stored, Tx, database, watch};

const DEFAULT_PAGE: usize = 500;
const MAX_PAGE: usize = 5000;
/// Keeps a page within the 4 MiB that gRPC clients accept by default.
const MAX_PAGE_BYTES: usize = 3 << 20;
/// A page ends after this many rows, however few of them the selector took.
const MAX_SCAN: usize = 100_000;
/// Of one kind in a project, unless it has a limit of its own. Cached kinds take memory in every replica.
const MAX_CACHED: u32 = 100_000;
const MAX_UNCACHED: u32 = 10_000_000;
const MAX_OWNER_BYTES: usize = 512;
/// How many of a resource's users a reply or a condition names.
pub(crate) const NAMED_USERS: usize = 10;

pub(crate) fn route_reads<S: Stored>(store: &Store, router: &mut Router) {
    let paths = <S::Kind as Kind>::Spec::PATHS;
    router.unary(Unary::new(paths.get), store, get::<S::Kind>);
    router.unary(Unary::new(paths.list), store, list::<S::Kind>);
    router.streaming(Streaming::new(paths.watch), store, watch::watch::<S::Kind>);
}

pub(crate) fn route_writes<R: Rules>(store: &Store, router: &mut Router) {
    let paths = <R::Kind as Kind>::Spec::PATHS;
    router.unary(Unary::new(paths.apply), store, apply::<R>);
    router.unary(Unary::new(paths.delete), store, delete::<R>);
}

impl Key {
    /// The key of the resource that a caller names.
    pub fn named<K: Kind>(caller: &Caller, field: &str, name: &str) -> Result<Self> {
        fields::name(field, name)?;
        Ok(Self::new::<K>(if K::Spec::GLOBAL { "" } else { caller.one_project()? }, name))
    }
}

pub async fn get<K: Kind>(store: Store, caller: Caller, request: GetRequest) -> Result<K> {
    let key = Key::named::<K>(&caller, "name", &request.name)?;
    store.fetch(key.project(), key.name()).await?.ok_or_else(|| Error::not_found(K::KIND, key.name()))
}

pub async fn list<K: Kind>(store: Store, caller: Caller, request: ListRequest) -> Result<ListResponse<K>> {
    let selector = Selector::parse(&request.selector)?;
    let size = match request.page_size as usize {
        0 => DEFAULT_PAGE,
        size => size.min(MAX_PAGE),
    };
    let prefix = Key::prefix::<K>(&caller.project);
    let token = request.page_token;
    if !token.is_empty() && (!token.starts_with(prefix.as_str()) || !token.bytes().all(|byte| byte.is_ascii_graphic()))
    {
        return Err(Error::invalid("pageToken", "is not from a page of this list"));
    }

    let mut page = ListResponse { items: Vec::new(), next_page_token: token };
    let (mut bytes, mut scanned) = (0, 0);
    // One row more than the page takes tells whether it is the last.
    let chunk = (size + 1).clamp(if selector.0.is_empty() { 0 } else { DEFAULT_PAGE }, 2 * DEFAULT_PAGE + 1);
    loop {
        let rows = database::page(store.pool(), &prefix, &page.next_page_token, chunk).await;
        let rows = rows.map_err(database::unavailable)?;
        let last = rows.len() < chunk;
        for (key, body) in rows {
            if page.items.len() == size || scanned == MAX_SCAN || (bytes > 0 && bytes + body.len() > MAX_PAGE_BYTES) {
                return Ok(page);
            }
            let resource = K::decode(body.as_slice()).map_err(Error::internal)?;
            if selector.matches(&resource.metadata().labels) {
                bytes += body.len();
                page.items.push(resource);
            }
            (page.next_page_token, scanned) = (key, scanned + 1);
        }
        if last {
            page.next_page_token.clear();
            return Ok(page);
        }
    }
}

async fn apply<R: Rules>(
    store: Store,
    caller: Caller,
    request: ApplyRequest<R::Kind>,
) -> Result<ApplyResponse<R::Kind>> {
    let ApplyRequest { resource, validate_only } = request;
    let key = Key::named::<R::Kind>(&caller, "metadata.name", resource.name())?;
    let write = move |tx: &mut Tx<'_>| {
        tx.attempt(|tx| tx.apply::<R>(&caller, resource.clone(), validate_only), |_| !validate_only)
    };
    let mut reply = store.write_keys(vec![key], write).await?;
    if validate_only {
        reply.notes.extend(R::preview(&store.view(), &reply.resource));
    }
    Ok(reply)
}

pub async fn delete<R: Rules>(store: Store, caller: Caller, request: DeleteRequest) -> Result<DeleteResponse> {
    let key = Key::named::<R::Kind>(&caller, "name", &request.name)?;
    let write = move |tx: &mut Tx<'_>| {
        let (kind, project, name) = (R::Kind::KIND, caller.project.as_str(), request.name.as_str());
        let resource: Arc<R::Kind> = tx.get(project, name).ok_or_else(|| Error::not_found(kind, name))?;
        let stored = resource.metadata();
        check_version(kind, stored, "uid", &stored.uid, &request.uid)?;
        check_version(kind, stored, "etag", &stored.etag, &request.etag)?;
        check_owner(kind, stored, request.owner.as_ref().unwrap_or(&stored.owner), &caller)?;
        let key = Key::of(&*resource);
        match R::delete(tx, &resource)? {
            Deletion::Immediate => tx.remove(&key),
            Deletion::Reconciled => tx.delete::<R::Kind>(project, name),
        }
        let users = tx.view().users(&key).take(NAMED_USERS).map(|user| format!("{}/{}", user.kind(), user.name()));
        Ok(DeleteResponse {
            gone: tx.get::<R::Kind>(project, name).is_none(),
            users: users.collect(),
            uid: stored.uid.clone(),
        })
    };
    store.write_keys(vec![key], write).await
}

impl Tx<'_> {
    /// All that an Apply call does. A dry run is the caller's to undo, with `attempt`.
    pub fn apply<R: Rules>(
        &mut self,
        caller: &Caller,
        mut new: R::Kind,
        dry_run: bool,
    ) -> Result<ApplyResponse<R::Kind>> {
        let kind = R::Kind::KIND;
        let given = std::mem::take(&mut new.parts_mut().metadata);
        check_metadata::<R::Kind>(&given, caller)?;
        let old: Option<Arc<R::Kind>> = self.get(&caller.project, &given.name);
        match old.as_deref().map(Kind::metadata) {
            Some(stored) => {
                check_owner(kind, stored, &given.owner, caller)?;
                check_version(kind, stored, "etag", &stored.etag, &given.etag)?;
                if stored.delete_time.is_some() {
                    return Err(Error::blocked("BeingDeleted", format!("{kind} {:?} is being deleted", given.name)));
                }
            }
            None if !given.etag.is_empty() => return Err(Error::not_found(kind, &given.name)),
            None => self.check_room::<R::Kind>(caller)?,
        }

        let Metadata { name, labels, owner, .. } = given;
        let stored = old.as_deref().map(|old| old.metadata().clone()).unwrap_or_default();
        let parts = new.parts_mut();
        parts.metadata = Metadata { name, labels, owner, project: caller.project.clone(), ..stored };
        parts.status = old.as_deref().map(|old| old.parts().status.clone()).unwrap_or_default();
        let mut admission = Admission { caller, old: old.as_deref(), dry_run, notes: Vec::new() };
        R::admit(self, &mut admission, &mut new)?;

        let resource = self.put(new);
        let outcome = match &old {
            None => Outcome::Created,
            Some(old) if old.metadata().etag != resource.metadata().etag => Outcome::Configured,
            Some(_) => Outcome::Unchanged,
        };
        Ok(ApplyResponse { resource: Arc::unwrap_or_clone(resource), outcome: outcome.into(), notes: admission.notes })
    }

    /// What services make for a resource is bounded by that resource, and is never refused.
    fn check_room<K: Kind>(&self, caller: &Caller) -> Result<()> {
        let scope = Key::new::<K>(&caller.project, "");
        let limit =
            caller.max_resources.unwrap_or(if self.kinds.is_cached(&scope) { MAX_CACHED } else { MAX_UNCACHED });
        if caller.role != Role::Service && self.view().counts.get(scope.as_str()).is_some_and(|it| *it >= limit.into())
        {
            let message = format!(
                "project {:?} is at its limit of {limit} of the kind {} (maxResources)",
                caller.project,
                K::KIND
            );
            return Err(Error::new(Code::ResourceExhausted, "TooManyResources", message));
        }
        Ok(())
    }
}

fn check_metadata<K: Kind>(given: &Metadata, caller: &Caller) -> Result<()> {
    fields::name("metadata.name", &given.name)?;
    labels::validate("metadata.labels", &given.labels)?;
    fields::at_most("metadata.owner", given.owner.len(), MAX_OWNER_BYTES)?;
    if given.owner.starts_with(SERVICE_OWNER) && caller.role != Role::Service {
        let message = format!("owners that start with {SERVICE_OWNER:?} are Fairlead's own");
        return Err(Error::forbidden(message).at("metadata.owner"));
    }
    if !K::Spec::GLOBAL && !given.project.is_empty() && given.project != caller.project {
        return Err(Error::invalid("metadata.project", format!("the call is for project {:?}", caller.project)));
    }
    Ok(())
}

fn check_owner(kind: &str, stored: &Metadata, owner: &str, caller: &Caller) -> Result<()> {
    if stored.owner == owner && (caller.role == Role::Service || !owner.starts_with(SERVICE_OWNER)) {
        return Ok(());
    }
    let message = match stored.owner.as_str() {
        "" => format!("{kind} {:?} exists with no owner, and {owner:?} may not take it over", stored.name),
        other => format!("{kind} {:?} belongs to {other:?}", stored.name),
    };
    Err(Error::conflict("OtherOwner", message))
}

fn check_version(kind: &str, stored: &Metadata, what: &str, actual: &str, expected: &str) -> Result<()> {
    if expected.is_empty() || expected == actual {
        return Ok(());
    }
    Err(Error::new(
        Code::Aborted,
        "Stale",
        format!("{kind} {:?} has changed: its {what} is now {actual:?}", stored.name),
    ))
}
