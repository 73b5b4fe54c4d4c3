//! One project's call, tried on a copy of the world. If it is refused, the copy is thrown away.

use std::collections::HashSet;
use std::sync::Arc;

use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{Object, ObjectType};
use fairlead_proto::{Code, Error, Result, fields};

use super::{Entry, Record, Table, World, kind, unsupported};

const MAX_TEXT: usize = 255;
const MAX_TAGS: usize = 50;

pub(crate) enum Change {
    Put(Box<Record>),
    Remove(String),
}

pub(crate) struct Draft {
    pub world: World,
    pub changes: Vec<Change>,
    /// Whether links or machines must change, and not only filters.
    pub rewires: bool,
    pub(super) project: String,
    pub(super) rule_quota: Option<usize>,
}

pub(super) fn new_id() -> String {
    uuid::Uuid::new_v4().to_string()
}

pub(super) fn over_quota(message: String) -> Error {
    Error::new(Code::ResourceExhausted, "OverQuota", message)
}

pub(super) fn in_use(what: &str, id: &str, user: &Record) -> Error {
    let Object { name, id: user_id, .. } = &user.object;
    Error::blocked("InUse", format!("{what} {id} is in use by {:?} {name:?} ({user_id})", kind(&user.object)))
}

/// The lowest above 0 that is not taken.
pub(super) fn free_number(taken: impl Iterator<Item = u32>) -> Result<u32> {
    let taken: HashSet<_> = taken.collect();
    let free = (1..=u32::from(u16::MAX)).find(|number| !taken.contains(number));
    free.ok_or_else(|| over_quota(format!("the host cloud holds at most {} objects", u16::MAX)))
}

impl Draft {
    pub(crate) fn new(world: World, project: &str, rule_quota: Option<usize>) -> Self {
        Self { world, changes: Vec::new(), rewires: false, project: project.to_owned(), rule_quota }
    }

    /// Gives the new object's id.
    pub(crate) fn create(&mut self, mut object: Object) -> Result<String> {
        (object.id, object.project, object.revision) = (new_id(), self.project.clone(), 0);
        let (id, number) = (object.id.clone(), free_number(self.world.records().map(|record| record.number))?);
        let mut router_number = 0;
        match &mut object.body {
            Some(Body::Network(network)) => router_number = self.admit_network(&id, network)?,
            Some(Body::Port(port)) => self.admit_port(port)?,
            Some(Body::Server(server)) => self.admit_server(server)?,
            Some(Body::SecurityGroup(group)) => self.admit_group(group)?,
            _ => return Err(unsupported(kind(&object))),
        }
        self.put(Record { object, number, router_number })?;
        Ok(id)
    }

    /// Takes the mutable fields from `wanted`. Gives the object's id.
    pub(crate) fn update(&mut self, wanted: Object) -> Result<String> {
        let old = self.world.find(&self.project, kind(&wanted), &wanted.id)?.clone();
        if ![0, old.object.revision].contains(&wanted.revision) {
            let message = format!("{} is at revision {}, not {}", wanted.id, old.object.revision, wanted.revision);
            return Err(Error::new(Code::Aborted, "Stale", message));
        }
        let mut new = old.clone();
        (new.object.description, new.object.tags) = (wanted.description, wanted.tags);
        match (&mut new.object.body, wanted.body) {
            (Some(Body::Network(network)), Some(Body::Network(change))) => {
                new.router_number = self.change_network(&wanted.id, network, change)?;
            }
            (Some(Body::Port(port)), Some(Body::Port(change))) => self.change_port(port, change)?,
            _ => {}
        }
        if new != old {
            self.put(new)?;
        }
        Ok(wanted.id)
    }

    /// As in Neutron, a port that a server uses can be deleted, and a server's ports outlive it.
    pub(crate) fn delete(&mut self, kind: ObjectType, id: &str) -> Result<()> {
        self.world.find(&self.project, kind, id)?;
        match kind {
            ObjectType::SecurityGroup => self.release_group(id)?,
            ObjectType::Port => self.rewires = self.world.devices.contains_key(id),
            _ => self.rewires = true,
        }
        if let Some(port) = self.world.ports.values().find(|port| port.network == id) {
            return Err(in_use("network", id, &port.record));
        }
        self.world.forget(id);
        self.changes.push(Change::Remove(id.to_owned()));
        Ok(())
    }

    pub(super) fn put(&mut self, mut record: Record) -> Result<()> {
        let Object { name, description, tags, revision, .. } = &mut record.object;
        fields::at_most("name", name.len(), MAX_TEXT)?;
        fields::at_most("description", description.chars().count(), MAX_TEXT)?;
        fields::at_most("tags", tags.len(), MAX_TAGS)?;
        tags.iter().try_for_each(|tag| fields::at_most("tags", tag.chars().count(), MAX_TEXT))?;
        *revision += 1;
        self.world.load(record.clone())?;
        self.changes.push(Change::Put(Box::new(record)));
        Ok(())
    }

    /// An object that the call refers to. NOT_FOUND is kept for the call's own.
    pub(super) fn referred<'a, T>(&self, table: &'a Table<T>, what: &str, id: &str) -> Result<&'a Arc<Entry<T>>> {
        let found = table.get(id).filter(|entry| entry.record.object.project == self.project);
        found.ok_or_else(|| Error::blocked("Missing", format!("{what} {id:?} does not exist")))
    }
}
