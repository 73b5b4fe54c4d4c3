//! The clouds that a service was given, and the shelves that keep what is known of each.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fairlead_proto::internal::{Mark, Object, ObjectType};
use fairlead_proto::{Error, Kind, Result};
use fairlead_rpc::ServeArgs;
use fairlead_store::{Key, Store, Task};
use tokio::time::Instant;

use crate::entries::Entries;
use crate::measured::Measured;
use crate::shelf::Shelf;
use crate::{Claims, Cloud, HOST, HostCloud, ProjectCloud, sweep};

/// An unchanged list costs the host cloud next to nothing.
const HOST_REFRESH: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, clap::Args)]
pub struct CloudArgs {
    /// The host cloud's address
    #[arg(long, env = "FAIRLEAD_HOST", value_name = "ADDR")]
    pub host: Option<String>,
    /// A clouds.yaml with the OpenStack clouds. A secure.yaml beside it is read too
    #[arg(long, env = "FAIRLEAD_CLOUDS", value_name = "FILE")]
    pub clouds: Option<PathBuf>,
    /// How often to look in OpenStack for changes that others made
    #[arg(long, env = "FAIRLEAD_CLOUD_REFRESH", default_value = "30s", value_parser = humantime::parse_duration)]
    pub cloud_refresh: Duration,
}

/// Woken when the cloud's object changes unasked. A resource that uses an object which it does not own links to this.
pub fn object_topic(cloud: &str, id: &str) -> Key {
    Key::topic("CloudObject", cloud, id)
}

#[derive(Clone)]
pub struct Clouds(pub(crate) Arc<Registry>);

pub(crate) struct Registry {
    pub(crate) store: Store,
    pub(crate) installation: String,
    /// The types that this service makes. No two services make the same.
    pub(crate) owned: &'static [ObjectType],
    host: Option<Arc<dyn Cloud>>,
    openstack: Entries,
    refresh: Duration,
    shelves: Mutex<HashMap<(String, ObjectType), Arc<Shelf>>>,
    leases: Mutex<(Box<dyn FnMut() -> bool + Send>, Instant)>,
}

impl Clouds {
    /// `owned` are the types that this service makes, in the order in which they can be deleted.
    /// The store must hold [`crate::Claims`].
    pub fn start(
        args: &CloudArgs,
        serve: &ServeArgs,
        store: &Store,
        owned: &'static [ObjectType],
    ) -> anyhow::Result<Self> {
        let host = args.host.as_deref().map(|address| serve.peer(address)).transpose()?;
        let clouds = Self(Arc::new(Registry {
            store: store.clone(),
            installation: serve.secrets.installation()?,
            owned,
            host: host.map(|client| Arc::new(Measured { name: HOST.to_owned(), cloud: HostCloud(client) }) as _),
            openstack: args.clouds.clone().map(Entries::follow).transpose()?.unwrap_or_default(),
            refresh: args.cloud_refresh,
            shelves: Mutex::default(),
            leases: Mutex::new((Box::new(store.leases_moved()), Instant::now())),
        }));
        tokio::spawn(sweep::watch_claimed(clouds.clone()));
        Ok(clouds)
    }

    /// Does no I/O. That the project was granted the cloud is for admission to check.
    pub fn open(&self, name: &str, project: &str) -> Result<ProjectCloud> {
        Ok(ProjectCloud::new(self.clone(), self.cloud(name)?, name, project))
    }

    /// As `open`, but None for an unknown cloud in which nothing was ever made, so that a mistake can be deleted.
    pub fn open_for_clean_up<K: Kind>(&self, name: &str, task: &Task<K>) -> Result<Option<ProjectCloud>> {
        match self.open(name, task.project()) {
            Err(_) if !Claims::exist(&task.view(), &task.resource.metadata().uid) => Ok(None),
            opened => opened.map(Some),
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.0.host.iter().map(|_| HOST.to_owned()).chain(self.0.openstack.names()).collect()
    }

    pub(crate) fn cloud(&self, name: &str) -> Result<Arc<dyn Cloud>> {
        let (found, flag) = if name == HOST {
            (self.0.host.clone().map(Ok), "--host")
        } else {
            (self.0.openstack.get(name), "--clouds")
        };
        let service = self.0.store.service();
        found.ok_or_else(|| {
            Error::blocked(
                "UnknownCloud",
                format!("{service} knows no cloud {name:?}: an operator must add it to {flag}"),
            )
        })?
    }

    /// The shelf is kept fresh from its first use on.
    pub(crate) fn shelf(&self, cloud: &str, kind: ObjectType) -> Arc<Shelf> {
        let mut shelves = self.0.shelves.lock().expect("nothing panics under the lock");
        let start = || {
            let shelf = Arc::new(Shelf::new(self.clone(), cloud, kind));
            tokio::spawn(sweep::tend(shelf.clone(), if cloud == HOST { HOST_REFRESH } else { self.0.refresh }));
            shelf
        };
        shelves.entry((cloud.to_owned(), kind)).or_insert_with(start).clone()
    }

    /// Until this time, another replica may have been writing to objects that are now this one's.
    pub(crate) fn leased_since(&self) -> Instant {
        let (moved, since) = &mut *self.0.leases.lock().expect("nothing panics under the lock");
        if moved() {
            *since = Instant::now();
        }
        *since
    }

    /// The object's mark, if this installation made it.
    pub fn mark<'a>(&self, object: &'a Object) -> Option<&'a Mark> {
        object.mark.as_ref().filter(|mark| mark.installation == self.0.installation)
    }
}
