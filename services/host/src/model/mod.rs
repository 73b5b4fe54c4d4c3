//! The cloud's objects, parsed. Nothing here touches the disk or the kernel.

mod draft;
mod groups;
mod networks;
mod ports;
mod rule;
mod servers;
#[cfg(test)]
pub(crate) mod tests;

use std::ops::Deref;
use std::sync::Arc;

pub(crate) use draft::{Change, Draft};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{Object, ObjectType};
use fairlead_proto::{Error, Result};
pub(crate) use groups::Group;
use imbl::OrdMap;
pub(crate) use networks::Network;
pub(crate) use ports::{Mac, Port};
pub(crate) use rule::{Detail, Peer, Rule};
pub(crate) use servers::{Program, Server};

/// An object as it is kept.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Record {
    #[prost(message, required, tag = "1")]
    pub object: Object,
    /// Names the object's links and chains, and is a port's conntrack zone, so it fits in 16 bits.
    #[prost(uint32, tag = "2")]
    pub number: u32,
    /// Shared by the networks on one router. 0 for all else.
    #[prost(uint32, tag = "3")]
    pub router_number: u32,
}

#[derive(Debug)]
pub(crate) struct Entry<T> {
    pub record: Record,
    parsed: T,
}

impl<T> Deref for Entry<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.parsed
    }
}

impl<T> Entry<T> {
    pub(crate) fn id(&self) -> &str {
        &self.record.object.id
    }

    pub(crate) fn number(&self) -> u32 {
        self.record.number
    }
}

/// Within one world's history, an object's revision settles all else.
impl<T> PartialEq for Entry<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.id(), self.record.object.revision) == (other.id(), other.record.object.revision)
    }
}

/// By id.
type Table<T> = OrdMap<String, Arc<Entry<T>>>;

/// Cheap to clone.
#[derive(Clone, Default)]
pub(crate) struct World {
    pub networks: Table<Network>,
    pub ports: Table<Port>,
    pub servers: Table<Server>,
    pub groups: Table<Group>,
    /// The server that each attached port is on.
    devices: OrdMap<String, String>,
}

fn records<T>(table: &Table<T>) -> impl Iterator<Item = &Record> {
    table.values().map(|entry| &entry.record)
}

fn insert<T>(table: &mut Table<T>, parsed: T, record: Record) {
    table.insert(record.object.id.clone(), Arc::new(Entry { record, parsed }));
}

fn unsupported(kind: ObjectType) -> Error {
    let what = match kind {
        ObjectType::Trunk => "trunks",
        ObjectType::FloatingIp => "floating IPs",
        ObjectType::ServerGroup => "server groups",
        _ => return Error::invalid("type", "is required"),
    };
    Error::blocked("Unsupported", format!("the host cloud has no {what}"))
}

fn kind(object: &Object) -> ObjectType {
    match object.body {
        None => ObjectType::Unspecified,
        Some(Body::Network(_)) => ObjectType::Network,
        Some(Body::Port(_)) => ObjectType::Port,
        Some(Body::Server(_)) => ObjectType::Server,
        Some(Body::SecurityGroup(_)) => ObjectType::SecurityGroup,
        Some(Body::Trunk(_)) => ObjectType::Trunk,
        Some(Body::FloatingIp(_)) => ObjectType::FloatingIp,
        Some(Body::ServerGroup(_)) => ObjectType::ServerGroup,
    }
}

impl World {
    /// Adds or replaces an object, if it can be read.
    pub(crate) fn load(&mut self, record: Record) -> Result<()> {
        match &record.object.body {
            Some(Body::Network(network)) => insert(&mut self.networks, Network::parse(network)?, record),
            Some(Body::Port(port)) => insert(&mut self.ports, Port::parse(port)?, record),
            Some(Body::SecurityGroup(group)) => insert(&mut self.groups, Group::parse(group)?, record),
            Some(Body::Server(server)) => {
                let server = Server::parse(server)?;
                self.devices.extend(server.ports.iter().map(|port| (port.clone(), record.object.id.clone())));
                insert(&mut self.servers, server, record);
            }
            _ => return Err(unsupported(kind(&record.object))),
        }
        Ok(())
    }

    fn forget(&mut self, id: &str) {
        self.networks.remove(id);
        self.ports.remove(id);
        self.groups.remove(id);
        for port in self.servers.remove(id).iter().flat_map(|server| &server.ports) {
            self.devices.remove(port);
        }
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &Record> {
        records(&self.networks).chain(records(&self.servers)).chain(records(&self.groups)).chain(records(&self.ports))
    }

    pub(crate) fn of_type(&self, wanted: ObjectType) -> Result<impl Iterator<Item = &Record>> {
        use ObjectType::{Network, Port, SecurityGroup, Server};
        if !matches!(wanted, Network | Port | SecurityGroup | Server) {
            return Err(unsupported(wanted));
        }
        Ok(self.records().filter(move |record| kind(&record.object) == wanted))
    }

    /// Another project's object does not exist.
    pub(crate) fn find(&self, project: &str, kind: ObjectType, id: &str) -> Result<&Record> {
        let found = self.of_type(kind)?.find(|record| record.object.id == id && record.object.project == project);
        found.ok_or_else(|| Error::not_found(&format!("{kind:?}"), id))
    }

    /// A server's ports by interface number. One that was deleted leaves a gap.
    pub(crate) fn interfaces<'a>(&'a self, server: &'a Server) -> impl Iterator<Item = (usize, &'a Arc<Entry<Port>>)> {
        server.ports.iter().enumerate().filter_map(|(index, id)| Some((index, self.ports.get(id)?)))
    }

    /// The object as a client sees it, but for a server's state.
    pub(crate) fn show(&self, record: &Record) -> Object {
        let mut object = record.object.clone();
        match &mut object.body {
            Some(Body::Port(port)) => port.device_id = self.devices.get(&object.id).cloned().unwrap_or_default(),
            Some(Body::Server(server)) => {
                server.user_data.clear();
                server.port_ids.retain(|id| self.ports.contains_key(id));
            }
            _ => {}
        }
        object
    }
}
