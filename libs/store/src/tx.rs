//! What a write sees and does: the latest resources, with the batch's earlier changes on top.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use fairlead_proto::{Kind, Spec, Timestamp};
use fairlead_rpc::telemetry::trace::Cause;

use crate::record::Kinds;
use crate::{Change, Index, Key, Record, View};

pub struct Tx<'a> {
    pub(crate) kinds: &'a Kinds,
    index: Option<&'a mut dyn Index>,
    view: View,
    /// The resources of uncached kinds that the batch's writes named beforehand.
    fetched: HashMap<Key, Option<Arc<Record>>>,
    changes: Vec<Change>,
    now: Timestamp,
    /// Of the write that is running.
    pub(crate) cause: Cause,
}

impl<'a> Tx<'a> {
    pub(crate) fn new(
        kinds: &'a Kinds,
        index: Option<&'a mut dyn Index>,
        view: View,
        fetched: HashMap<Key, Option<Arc<Record>>>,
    ) -> Self {
        Self { kinds, index, view, fetched, changes: Vec::new(), now: fairlead_proto::now(), cause: Cause::default() }
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// # Panics
    /// If the store was built with no index of this type.
    pub fn index<I: Index>(&mut self) -> &mut I {
        self.index.as_deref_mut().and_then(|index| (index as &mut dyn Any).downcast_mut()).expect("the service's index")
    }

    /// # Panics
    /// If the kind is uncached and the write did not name the key to `Store::write_keys`.
    pub fn get<K: Kind>(&self, project: &str, name: &str) -> Option<Arc<K>> {
        self.record(&Key::new::<K>(project, name))?.shared()
    }

    fn record(&self, key: &Key) -> Option<&Arc<Record>> {
        match self.fetched.get(key) {
            Some(record) => record.as_ref(),
            None if self.kinds.is_cached(key) => self.view.record(key),
            None => panic!("{key} is of no cached kind, and was not fetched"),
        }
    }

    /// Stores the resource and sets the server's part of its metadata. If nothing differs, nothing is written.
    pub fn put<K: Kind>(&mut self, mut resource: K) -> Arc<K> {
        let key = Key::of(&resource);
        let stored = self.record(&key).and_then(|record| record.shared::<K>());
        let revision = self.view.revision + 1;
        let new = resource.parts_mut();
        if K::Spec::GLOBAL {
            new.metadata.project.clear();
        }
        let edited = match &stored {
            Some(stored) => {
                let old = stored.parts();
                let respecified = old.spec != new.spec;
                let edited = respecified || old.metadata.labels != new.metadata.labels;
                let given = std::mem::replace(&mut new.metadata, old.metadata.clone());
                (new.metadata.labels, new.metadata.owner) = (given.labels, given.owner);
                new.metadata.delete_time = old.metadata.delete_time.or(given.delete_time);
                if !edited && old.metadata == new.metadata && old.status == new.status {
                    return stored.clone();
                }
                new.metadata.generation += i64::from(respecified);
                edited
            }
            None => {
                new.metadata.uid = uuid::Uuid::new_v4().to_string();
                (new.metadata.generation, new.metadata.create_time) = (1, Some(self.now));
                true
            }
        };
        if edited {
            (new.metadata.etag, new.metadata.update_time) = (revision.to_string(), Some(self.now));
        }
        new.metadata.revision = revision;
        let resource = Arc::new(resource);
        self.change(key, Some(self.kinds.record(resource.clone())));
        resource
    }

    /// Edits a resource, if it exists.
    pub fn update<K: Kind>(&mut self, project: &str, name: &str, edit: impl FnOnce(&mut K)) -> Option<Arc<K>> {
        let mut resource = K::clone(&*self.get(project, name)?);
        edit(&mut resource);
        Some(self.put(resource))
    }

    /// Asks for a deletion, which the kind's reconciler carries out.
    pub fn delete<K: Kind>(&mut self, project: &str, name: &str) {
        let now = self.now;
        self.update(project, name, |resource: &mut K| resource.parts_mut().metadata.delete_time = Some(now));
    }

    /// Removes a resource at once.
    pub fn remove(&mut self, key: &Key) {
        if self.record(key).is_some() {
            self.change(key.clone(), None);
        }
    }

    /// Runs `write`, then undoes it unless `keep` says otherwise.
    pub fn attempt<T>(&mut self, write: impl FnOnce(&mut Self) -> T, keep: impl FnOnce(&T) -> bool) -> T {
        let before = self.changes.len();
        let result = write(self);
        if !keep(&result) {
            for change in self.changes.split_off(before).into_iter().rev() {
                self.view.revision -= 1;
                self.index.iter_mut().for_each(|index| index.undo(&change));
                self.take_in(&change.reversed());
            }
        }
        result
    }

    fn change(&mut self, key: Key, new: Option<Arc<Record>>) {
        self.view.revision += 1;
        let change = Change {
            old: self.record(&key).cloned(),
            key,
            revision: self.view.revision,
            new,
            cause: self.cause.clone(),
        };
        self.index.iter_mut().for_each(|index| index.observe(&change));
        self.take_in(&change);
        self.changes.push(change);
    }

    fn take_in(&mut self, change: &Change) {
        self.view.count(change);
        match self.fetched.get_mut(&change.key) {
            Some(record) => record.clone_from(&change.new),
            None => self.view.apply(change),
        }
    }

    pub(crate) fn finish(self) -> (View, Vec<Change>) {
        (self.view, self.changes)
    }
}
