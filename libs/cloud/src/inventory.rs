//! What one cloud is known to hold of one type, so that passes need not ask.
//!
//! Each piece of knowledge has the time at which it was true, and never replaces a later one. So a slow listing
//! cannot undo a write that finished while it was under way.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::internal::Object;
use tokio::time::Instant;

/// How long to remember what is gone. No listing takes longer.
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Known {
    Is(Arc<Object>),
    Gone,
    /// A write to it did not report its result.
    Unsure,
}

#[derive(Default)]
pub(crate) struct Inventory {
    entries: HashMap<String, (Instant, Known)>,
    /// When the latest listing began.
    listed: Option<Instant>,
    pub(crate) version: u64,
}

impl Inventory {
    pub(crate) fn is_listed_since(&self, time: Instant) -> bool {
        self.listed.is_some_and(|listed| listed >= time)
    }

    /// What was learnt no earlier than `since`. That a listing lacks an object does not prove it gone.
    pub(crate) fn get(&self, id: &str, since: Instant) -> Option<Option<Arc<Object>>> {
        match self.entries.get(id)? {
            (_, Known::Gone) => Some(None),
            (time, Known::Is(object)) if *time >= since || self.is_listed_since(since) => Some(Some(object.clone())),
            _ => None,
        }
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.entries.values().filter_map(|(_, known)| if let Known::Is(object) = known { Some(object) } else { None })
    }

    /// Returns whether that is news.
    pub(crate) fn learn(&mut self, id: &str, time: Instant, known: Known) -> bool {
        if self.entries.get(id).is_some_and(|(later, _)| *later > time) {
            return false;
        }
        if known == Known::Unsure {
            self.version = 0;
        }
        self.entries.insert(id.to_owned(), (time, known.clone())).is_none_or(|(_, old)| old != known)
    }

    /// Takes in a listing that began at `time`, None if nothing changed. Returns the ids that it had news of.
    pub(crate) fn take_listing(&mut self, time: Instant, objects: Option<Vec<Object>>) -> Vec<String> {
        self.listed = Some(time);
        let Some(objects) = objects else { return Vec::new() };
        let mut news = Vec::new();
        for object in objects {
            let id = object.id.clone();
            if self.learn(&id, time, Known::Is(Arc::new(object))) {
                news.push(id);
            }
        }
        self.entries.retain(|id, (learnt, known)| match known {
            Known::Gone => learnt.elapsed() < MEMORY,
            _ if *learnt >= time => true,
            _ => {
                news.push(id.clone());
                false
            }
        });
        news
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(id: &str, revision: u64) -> Object {
        Object { id: id.into(), revision, ..Object::default() }
    }

    #[test]
    fn a_slow_listing_undoes_no_write() {
        let began = Instant::now();
        let wrote = began + Duration::from_secs(1);
        let mut inventory = Inventory::default();
        inventory.learn("updated", wrote, Known::Is(port("updated", 2).into()));
        inventory.learn("created", wrote, Known::Is(port("created", 1).into()));
        inventory.learn("deleted", wrote, Known::Gone);

        assert!(inventory.take_listing(began, Some(vec![port("updated", 1), port("deleted", 1)])).is_empty());
        assert_eq!(inventory.get("updated", began), Some(Some(port("updated", 2).into())));
        assert_eq!(inventory.get("created", began), Some(Some(port("created", 1).into())));
        assert_eq!(inventory.get("deleted", began), Some(None));
    }

    #[test]
    fn what_a_listing_lacks_is_news_but_not_proven_gone() {
        let first = Instant::now();
        let mut inventory = Inventory::default();
        inventory.take_listing(first, Some(vec![port("stays", 1), port("goes", 1)]));
        assert_eq!(inventory.take_listing(first + Duration::from_secs(1), Some(vec![port("stays", 1)])), ["goes"]);
        assert_eq!(inventory.get("goes", first), None);
    }

    #[test]
    fn knowledge_from_before_a_lease_moved_is_not_used() {
        let first = Instant::now();
        let moved = first + Duration::from_secs(1);
        let mut inventory = Inventory::default();
        inventory.take_listing(first, Some(vec![port("port", 1)]));
        assert_eq!(inventory.get("port", moved), None);
        inventory.take_listing(moved, None);
        assert_eq!(inventory.get("port", moved), Some(Some(port("port", 1).into())));
    }
}
