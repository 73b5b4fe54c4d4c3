//! Watch: a snapshot, the synced mark, then every change in the order of its commit.

use std::convert::Infallible;
use std::sync::Arc;

use async_stream::try_stream;
use fairlead_proto::labels::Selector;
use fairlead_proto::v1::{WatchEvent, WatchRequest};
use fairlead_proto::{Code, Error, Kind, Result, WatchResponse};
use fairlead_rpc::{Caller, Replies};
use prost::Message;
use tokio::sync::broadcast::Receiver;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::{Change, Commit, Key, Store, database};

const SNAPSHOT_PAGE: usize = 1000;
/// A watcher that leaves more than this unread is dropped.
const BACKLOG_BYTES: usize = 32 << 20;

struct Filter {
    /// A prefix of keys, or with `exact` the one key.
    key: Key,
    exact: bool,
    selector: Selector,
}

impl Filter {
    fn covers(&self, key: &Key) -> bool {
        if self.exact { *key == self.key } else { key.starts_with(&self.key) }
    }

    fn selects<K: Kind>(&self, resource: &K) -> bool {
        self.selector.matches(&resource.metadata().labels)
    }

    fn event<K: Kind>(&self, change: &Change) -> Option<WatchResponse<K>> {
        if !self.covers(&change.key) {
            return None;
        }
        if let Some(new) = change.after::<K>().filter(|new| self.selects(*new)) {
            return Some(reply(WatchEvent::Put, new.clone()));
        }
        let old = change.before::<K>().filter(|old| self.selects(*old))?;
        let mut last = change.after::<K>().unwrap_or(old).clone();
        last.parts_mut().metadata.revision = change.revision;
        Some(reply(WatchEvent::Delete, last))
    }
}

fn reply<K: Kind>(event: WatchEvent, resource: K) -> WatchResponse<K> {
    WatchResponse { event: event.into(), resource: Some(resource) }
}

/// An event, and the part of the watcher's backlog that it takes up.
type Queued<K> = Result<(WatchResponse<K>, OwnedSemaphorePermit)>;

/// Takes in commits whether or not the watcher reads, so that a stalled one keeps none of them in memory.
struct Follower<K: Kind> {
    commits: Receiver<Arc<Commit>>,
    filter: Arc<Filter>,
    since: i64,
    events: mpsc::UnboundedSender<Queued<K>>,
    backlog: Arc<Semaphore>,
}

impl<K: Kind> Follower<K> {
    /// `snapshot` gives the revision after which the synced mark is due.
    async fn run(&mut self, mut snapshot: oneshot::Receiver<i64>) -> Result<Infallible> {
        let (mut reached, mut synced_at) = (self.since, None);
        loop {
            tokio::select! {
                revision = &mut snapshot, if !snapshot.is_terminated() => synced_at = revision.ok(),
                commit = self.commits.recv() => {
                    let commit = commit.map_err(|_| too_slow())?;
                    if commit.reloaded {
                        return Err(Error::unavailable("the service reloaded its data: watch again"));
                    }
                    let changes = commit.changes.iter().filter(|change| change.revision > self.since);
                    changes.filter_map(|change| self.filter.event(change)).try_for_each(|event| self.queue(event))?;
                    reached = reached.max(commit.view.revision());
                }
            }
            if synced_at.take_if(|revision| *revision <= reached).is_some() {
                self.queue(WatchResponse { event: WatchEvent::Synced.into(), resource: None })?;
            }
        }
    }

    fn queue(&self, event: WatchResponse<K>) -> Result<()> {
        let size = (event.encoded_len() + size_of::<K>()).min(BACKLOG_BYTES) as u32;
        let room = self.backlog.clone().try_acquire_many_owned(size).map_err(|_| too_slow())?;
        _ = self.events.send(Ok((event, room)));
        Ok(())
    }
}

fn too_slow() -> Error {
    Error::new(Code::ResourceExhausted, "SlowWatcher", "the watch fell too far behind: watch again")
}

pub(crate) async fn watch<K: Kind>(
    store: Store,
    caller: Caller,
    request: WatchRequest,
) -> Result<Replies<WatchResponse<K>>> {
    let exact = !request.name.is_empty();
    let key = if exact { Key::named::<K>(&caller, "name", &request.name)? } else { Key::prefix::<K>(&caller.project) };
    let filter = Arc::new(Filter { key, exact, selector: Selector::parse(&request.selector)? });
    let commits = store.subscribe();
    let start = store.latest_view().await?;
    let since = start.revision();

    let ((events, mut queued), (snapshot_done, snapshot)) = (mpsc::unbounded_channel(), oneshot::channel());
    let backlog = Arc::new(Semaphore::new(BACKLOG_BYTES));
    let mut follower = Follower::<K> { commits, filter: filter.clone(), since, events, backlog };
    let follower = AbortOnDropHandle::new(tokio::spawn(async move {
        let Err(error) = follower.run(snapshot).await;
        _ = follower.events.send(Err(error));
    }));

    Ok(Box::pin(try_stream! {
        let _follower = follower;
        let mut synced_at = since;
        let matches = |resource: &K| filter.selects(resource) && resource.metadata().revision <= since;
        if store.shared.kinds.is_cached(&filter.key) {
            for (_, record) in start.under(filter.key.clone()).take_while(|(key, _)| filter.covers(key)) {
                if let Some(resource) = record.get::<K>().filter(|resource| matches(resource)) {
                    yield reply(WatchEvent::Put, resource.clone());
                }
            }
        } else {
            // Pages are read at different times. A row that is newer than the start is left to its
            // changes, so that nothing goes backwards, and the synced mark waits for those.
            let mut after = String::new();
            loop {
                let rows = match filter.exact {
                    true => database::fetch(store.pool(), &[filter.key.as_str()]).await,
                    false => database::page(store.pool(), &filter.key, &after, SNAPSHOT_PAGE).await,
                };
                let rows = rows.map_err(database::unavailable)?;
                let last = rows.len() < SNAPSHOT_PAGE;
                for (key, body) in rows {
                    let resource = K::decode(body.as_slice()).map_err(Error::internal)?;
                    if matches(&resource) {
                        yield reply(WatchEvent::Put, resource);
                    }
                    after = key;
                }
                if last {
                    break;
                }
            }
            synced_at = store.latest_view().await?.revision();
        }
        drop(start);
        _ = snapshot_done.send(synced_at);
        while let Some(queued) = queued.recv().await {
            yield queued?.0;
        }
    }))
}
