//! A stored resource of any kind, and how resources are named and refer to each other.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use fairlead_proto::v1::Metadata;
use fairlead_proto::{Kind, Spec};
use fairlead_rpc::telemetry::trace::Cause;

use crate::Stored;

/// `Kind/project/name`. Keys sort by kind, then project, then name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Arc<str>);

impl Key {
    pub fn new<K: Kind>(project: &str, name: &str) -> Self {
        Self::topic(K::KIND, if K::Spec::GLOBAL { "" } else { project }, name)
    }

    pub fn of<K: Kind>(resource: &K) -> Self {
        Self::new::<K>(resource.project(), resource.name())
    }

    /// A key that names no stored resource. Resources link to it in order to be found or woken by it.
    pub fn topic(kind: &str, project: &str, name: &str) -> Self {
        Self([kind, "/", project, "/", name].concat().into())
    }

    /// What the keys of a project's resources start with. An empty project stands for all.
    pub(crate) fn prefix<K: Kind>(project: &str) -> Self {
        match project {
            "" => Self([K::KIND, "/"].concat().into()),
            _ => Self::new::<K>(project, ""),
        }
    }

    pub(crate) fn from_text(text: &str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn kind(&self) -> &str {
        self.part(0)
    }

    pub fn project(&self) -> &str {
        self.part(1)
    }

    pub fn name(&self) -> &str {
        self.part(2)
    }

    /// `Kind/project/`
    pub(crate) fn scope(&self) -> &str {
        &self.0[..self.0.len() - self.name().len()]
    }

    fn part(&self, index: usize) -> &str {
        self.0.splitn(3, '/').nth(index).unwrap_or_default()
    }

    pub(crate) fn starts_with(&self, prefix: &Self) -> bool {
        self.0.starts_with(&*prefix.0)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// A reference from one resource to another. A change at either end wakes the other's reconciler.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub target: Key,
    /// The target's deletion waits until this link is gone.
    pub holds: bool,
}

impl Link {
    pub fn uses(target: Key) -> Self {
        Self { target, holds: true }
    }

    pub fn follows(target: Key) -> Self {
        Self { target, holds: false }
    }
}

trait AnyResource: Any + Send + Sync {
    fn any_metadata(&self) -> &Metadata;
}

impl<K: Kind> AnyResource for K {
    fn any_metadata(&self) -> &Metadata {
        self.metadata()
    }
}

pub struct Record {
    pub(crate) links: Vec<Link>,
    resource: Arc<dyn AnyResource>,
}

impl Record {
    pub fn metadata(&self) -> &Metadata {
        self.resource.any_metadata()
    }

    /// None if it is of another kind.
    pub fn get<K: Kind>(&self) -> Option<&K> {
        (&*self.resource as &dyn Any).downcast_ref()
    }

    pub fn shared<K: Kind>(&self) -> Option<Arc<K>> {
        (self.resource.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }
}

/// One revision: a creation, an update or a removal.
#[derive(Clone)]
pub struct Change {
    pub key: Key,
    pub revision: i64,
    pub old: Option<Arc<Record>>,
    pub new: Option<Arc<Record>>,
    /// The span of the write.
    pub cause: Cause,
}

impl Change {
    /// The resource before and after, as far as it existed and is of this kind.
    pub fn both<K: Kind>(&self) -> impl Iterator<Item = &K> {
        self.old.iter().chain(&self.new).filter_map(|record| record.get())
    }

    pub fn before<K: Kind>(&self) -> Option<&K> {
        self.old.as_ref()?.get()
    }

    pub fn after<K: Kind>(&self) -> Option<&K> {
        self.new.as_ref()?.get()
    }

    pub(crate) fn reversed(self) -> Self {
        Self { old: self.new, new: self.old, ..self }
    }
}

type Decoded = Result<Arc<dyn AnyResource>, prost::DecodeError>;

/// How to store one kind, with its type erased.
pub(crate) struct KindInfo {
    pub(crate) cached: bool,
    links: fn(&dyn Any) -> Vec<Link>,
    decode: fn(&[u8]) -> Decoded,
    encode: fn(&Record) -> Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Kinds(HashMap<&'static str, KindInfo>);

impl Kinds {
    pub(crate) fn add<S: Stored>(&mut self) {
        use prost::Message;
        let info = KindInfo {
            cached: S::CACHED,
            links: |resource| resource.downcast_ref().map(S::links).unwrap_or_default(),
            decode: |body| Ok(Arc::new(S::Kind::decode(body)?)),
            encode: |record| record.get::<S::Kind>().map(Message::encode_to_vec).unwrap_or_default(),
        };
        self.0.insert(S::Kind::KIND, info);
    }

    pub(crate) fn cached(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().filter(|(_, info)| info.cached).map(|(kind, _)| *kind)
    }

    pub(crate) fn is_cached(&self, key: &Key) -> bool {
        self.0.get(key.kind()).is_some_and(|info| info.cached)
    }

    pub(crate) fn record<K: Kind>(&self, resource: Arc<K>) -> Arc<Record> {
        let info = self.0.get(K::KIND).unwrap_or_else(|| panic!("{} was not added to the store", K::KIND));
        Arc::new(Record { links: (info.links)(&*resource), resource })
    }

    /// None for an empty body, and for a kind that only a later release knows.
    pub(crate) fn decode(&self, key: &Key, body: &[u8]) -> sqlx::Result<Option<Arc<Record>>> {
        let Some(info) = self.0.get(key.kind()).filter(|_| !body.is_empty()) else { return Ok(None) };
        let resource = (info.decode)(body).map_err(sqlx::Error::decode)?;
        Ok(Some(Arc::new(Record { links: (info.links)(&*resource as &dyn Any), resource })))
    }

    /// Empty for no record.
    pub(crate) fn encode(&self, key: &Key, record: Option<&Record>) -> Bytes {
        record.map(|record| (self.0[key.kind()].encode)(record)).unwrap_or_default().into()
    }
}
