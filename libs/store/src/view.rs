//! A service's resources at one revision, in memory. Planners read nothing else.

use std::sync::Arc;

use fairlead_proto::{Error, Kind, Result};
use imbl::OrdMap;

use crate::{Change, Key, Record};

/// The condition of a resource whose deletion was asked for. True once clean-up has begun.
pub const DELETING: &str = "Deleting";

/// Holds the cached kinds. Cloning is free, and a clone never changes.
#[derive(Clone, Default)]
pub struct View {
    pub(crate) revision: i64,
    records: OrdMap<Key, Arc<Record>>,
    /// (target, source) of every link, and whether it holds the target.
    backlinks: OrdMap<(Key, Key), bool>,
    /// How many resources each `Kind/project/` has, of uncached kinds too.
    pub(crate) counts: OrdMap<String, i64>,
}

impl View {
    pub fn revision(&self) -> i64 {
        self.revision
    }

    pub fn get<K: Kind>(&self, project: &str, name: &str) -> Option<Arc<K>> {
        self.record(&Key::new::<K>(project, name))?.shared()
    }

    /// As `get`, borrowed.
    pub fn find<K: Kind>(&self, project: &str, name: &str) -> Option<&K> {
        self.record(&Key::new::<K>(project, name))?.get()
    }

    /// A resource to build on. One that is being deleted counts, until its clean-up begins.
    pub fn usable<K: Kind>(&self, project: &str, name: &str) -> Result<Arc<K>> {
        match self.get::<K>(project, name) {
            Some(resource) if resource.is(DELETING) => {
                Err(Error::blocked("Missing", format!("{} {name:?} is being deleted", K::KIND)))
            }
            found => found.ok_or_else(|| Error::blocked("Missing", Error::not_found(K::KIND, name))),
        }
    }

    pub fn record(&self, key: &Key) -> Option<&Arc<Record>> {
        self.records.get(key)
    }

    /// In the order of their names. An empty project stands for all.
    pub fn list<K: Kind>(&self, project: &str) -> impl Iterator<Item = &K> + use<'_, K> {
        self.under(Key::prefix::<K>(project)).filter_map(|(_, record)| record.get())
    }

    /// The resources of every kind.
    pub fn records(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.records.values()
    }

    pub(crate) fn under(&self, prefix: Key) -> impl Iterator<Item = (&Key, &Arc<Record>)> {
        self.records.range(prefix.clone()..).take_while(move |(key, _)| key.starts_with(&prefix))
    }

    /// The resources of one kind that link to `target`, in the order of their names.
    pub fn linked<K: Kind>(&self, target: &Key) -> impl Iterator<Item = &K> + use<'_, K> {
        self.sources(target, Key::prefix::<K>("")).filter_map(|(source, _)| self.record(source)?.get())
    }

    /// The resources that hold up the deletion of `target`.
    pub fn users(&self, target: &Key) -> impl Iterator<Item = &Key> + use<'_> {
        self.sources(target, Key::from_text("")).filter_map(|(source, holds)| holds.then_some(source))
    }

    pub(crate) fn sources(&self, target: &Key, prefix: Key) -> impl Iterator<Item = (&Key, bool)> + use<'_> {
        let target = target.clone();
        let links = self.backlinks.range((target.clone(), prefix.clone())..);
        links
            .take_while(move |((to, source), _)| *to == target && source.starts_with(&prefix))
            .map(|((_, source), holds)| (source, *holds))
    }

    pub(crate) fn count(&mut self, change: &Change) {
        let (scope, growth) = (change.key.scope(), i64::from(change.new.is_some()) - i64::from(change.old.is_some()));
        if growth == 0 {
            return;
        }
        match self.counts.get_mut(scope) {
            Some(count) if *count + growth > 0 => *count += growth,
            Some(_) => _ = self.counts.remove(scope),
            None => _ = self.counts.insert(scope.to_owned(), growth),
        }
    }

    pub(crate) fn apply(&mut self, change: &Change) {
        let Change { key, old, new, .. } = change;
        let [old_links, new_links] = [old, new].map(|record| record.as_ref().map_or(&[][..], |it| &it.links));
        if old_links != new_links {
            for link in old_links {
                self.backlinks.remove(&(link.target.clone(), key.clone()));
            }
            for link in new_links {
                *self.backlinks.entry((link.target.clone(), key.clone())).or_default() |= link.holds;
            }
        }
        match new {
            Some(record) => self.records.insert(key.clone(), record.clone()),
            None => self.records.remove(key),
        };
    }
}
