//! Watch: a snapshot, the synced mark, then every change in the order of its commit.

use std::sync::Arc;

use async_stream::try_stream;
use fairlead_proto::labels::Selector;
use fairlead_proto::v1::{WatchEvent, WatchRequest};
use fairlead_proto::{Code, Error, Kind, Result, WatchResponse};
use fairlead_rpc::{Caller, Replies};
use tokio::sync::broadcast::Receiver;

use crate::{Change, Commit, Key, Store, database};

const SNAPSHOT_PAGE: usize = 1000;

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

async fn next(commits: &mut Receiver<Arc<Commit>>) -> Result<Arc<Commit>> {
    match commits.recv().await {
        Ok(commit) if commit.reloaded => Err(Error::unavailable("the service reloaded its data: watch again")),
        Ok(commit) => Ok(commit),
        Err(_) => Err(Error::new(Code::ResourceExhausted, "SlowWatcher", "the watch fell too far behind: watch again")),
    }
}

pub(crate) async fn watch<K: Kind>(
    store: Store,
    caller: Caller,
    request: WatchRequest,
) -> Result<Replies<WatchResponse<K>>> {
    let exact = !request.name.is_empty();
    let key = if exact { Key::named::<K>(&caller, "name", &request.name)? } else { Key::prefix::<K>(&caller.project) };
    let filter = Filter { key, exact, selector: Selector::parse(&request.selector)? };
    let mut commits = store.subscribe();
    let start = store.latest_view().await?;

    Ok(Box::pin(try_stream! {
        let since = start.revision();
        let mut synced_at = Some(since);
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
            synced_at = Some(store.latest_view().await?.revision());
        }
        drop(start);

        let mut reached = since;
        loop {
            if synced_at.take_if(|revision| *revision <= reached).is_some() {
                yield WatchResponse { event: WatchEvent::Synced.into(), resource: None };
            }
            let commit = next(&mut commits).await?;
            for change in commit.changes.iter().filter(|change| change.revision > since) {
                if let Some(event) = filter.event(change) {
                    yield event;
                }
            }
            reached = reached.max(commit.view.revision());
        }
    }))
}
