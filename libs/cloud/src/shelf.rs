//! Reads and writes one type of object in one cloud, and keeps the inventory in step.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fairlead_proto::internal::{Claim, Object, ObjectType};
use fairlead_proto::{Error, Result};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::inventory::{Inventory, Known};
use crate::object::is_busy;
use crate::{Cloud, Clouds, ObjectExt, claim, object_topic};

pub(crate) struct Shelf {
    pub(crate) clouds: Clouds,
    pub(crate) cloud: String,
    pub(crate) kind: ObjectType,
    inventory: Mutex<Inventory>,
    /// Held while listing. Has the latest failure and its time, for those who waited meanwhile.
    listing: tokio::sync::Mutex<Option<(Instant, Error)>>,
    /// Something began that deserves a closer watch.
    pub(crate) stirred: Notify,
}

impl Shelf {
    pub(crate) fn new(clouds: Clouds, cloud: &str, kind: ObjectType) -> Self {
        let (inventory, listing, stirred) = Default::default();
        Self { clouds, cloud: cloud.to_owned(), kind, inventory, listing, stirred }
    }

    pub(crate) fn inventory(&self) -> MutexGuard<'_, Inventory> {
        self.inventory.lock().expect("nothing panics under the lock")
    }

    pub(crate) fn api(&self) -> Result<Arc<dyn Cloud>> {
        self.clouds.cloud(&self.cloud)
    }

    /// Makes the inventory no older than `time`. Callers at the same time share one listing.
    pub(crate) async fn list_since(&self, time: Instant) -> Result<()> {
        if self.inventory().is_listed_since(time) {
            return Ok(());
        }
        let asked = Instant::now();
        let mut failure = self.listing.lock().await;
        if self.inventory().is_listed_since(time) {
            return Ok(());
        }
        if let Some((_, error)) = failure.as_ref().filter(|(failed, _)| *failed > asked) {
            return Err(error.clone());
        }
        let (began, version) = (Instant::now(), self.inventory().version);
        let listing = self.api()?.list(self.kind, version).await;
        let listing = listing.inspect_err(|error| *failure = Some((Instant::now(), error.clone())))?;
        let news = {
            let mut inventory = self.inventory();
            inventory.version = listing.as_ref().map_or(version, |it| it.version);
            inventory.take_listing(began, listing.map(|it| it.objects))
        };
        news.iter().for_each(|id| self.announce(id));
        Ok(())
    }

    /// The objects that `matches` takes, of any project, as of no longer ago than `age`.
    pub(crate) async fn select(&self, age: Duration, matches: impl Fn(&Object) -> bool) -> Result<Vec<Arc<Object>>> {
        let leased = self.clouds.leased_since();
        self.list_since(Instant::now().checked_sub(age).map_or(leased, |time| time.max(leased))).await?;
        Ok(self.inventory().objects().filter(|it| matches(it)).cloned().collect())
    }

    /// From the inventory if it can be trusted to know. None only if the cloud has said that it is gone.
    pub(crate) async fn get(&self, project: &str, id: &str) -> Result<Option<Arc<Object>>> {
        let since = self.clouds.leased_since();
        if let Some(known) = self.inventory().get(id, since) {
            return Ok(known);
        }
        self.list_since(since).await?;
        let known = self.inventory().get(id, since);
        match known {
            Some(known) => Ok(known),
            None => self.fetch(project, id).await,
        }
    }

    /// Asks the cloud, and remembers the object if there is one.
    pub(crate) async fn peek(&self, project: &str, id: &str) -> Result<Option<Arc<Object>>> {
        let began = Instant::now();
        let found = self.api()?.get(project, self.kind, id).await?.map(Arc::new);
        Ok(found.inspect(|object| _ = self.inventory().learn(id, began, Known::Is(object.clone()))))
    }

    /// As `peek`, and remembers its absence too. So `project` must be the object's own.
    pub(crate) async fn fetch(&self, project: &str, id: &str) -> Result<Option<Arc<Object>>> {
        let found = self.peek(project, id).await?;
        if found.is_none() {
            self.inventory().learn(id, Instant::now(), Known::Gone);
        }
        Ok(found)
    }

    /// Wakes the object's owner, and those who follow it.
    pub(crate) fn announce(&self, id: &str) {
        let (store, topic) = (&self.clouds.0.store, object_topic(&self.cloud, id));
        store.view().linked::<Claim>(&topic).for_each(|claim| store.waker().wake(&claim::owner(&claim.spec)));
        store.waker().wake(&topic);
    }

    pub(crate) fn wrote(&self, object: Object) -> Arc<Object> {
        let object = Arc::new(object);
        self.inventory().learn(&object.id, Instant::now(), Known::Is(object.clone()));
        self.watch(&object);
        object
    }

    /// Looks at the object often, for as long as the cloud is at work on it.
    pub(crate) fn watch(&self, object: &Object) {
        if is_busy(object) {
            self.stirred.notify_one();
        }
    }

    /// Runs a write to an existing object. Unless it returns the object, the next read asks the cloud.
    pub(crate) async fn change(&self, id: &str, write: impl Future<Output = Result<Object>>) -> Result<Arc<Object>> {
        let doubt = Doubt(self, id);
        let object = write.await?;
        std::mem::forget(doubt);
        Ok(self.wrote(object))
    }

    /// Returns whether it is gone already.
    pub(crate) async fn delete(&self, project: &str, id: &str) -> Result<bool> {
        // A cloud would delete an attached port, and the server would lose the interface.
        if self.kind == ObjectType::Port
            && let Some(port) = self.peek(project, id).await?
            && let server = &port.port().device_id
            && !server.is_empty()
            && self.api()?.get(project, ObjectType::Server, server).await?.is_some()
        {
            return Err(Error::blocked("InUse", format!("port {id} is still attached to server {server}")));
        }
        let doubt = Doubt(self, id);
        self.api()?.delete(project, self.kind, id).await?;
        drop(doubt);
        if self.kind == ObjectType::Server {
            return Ok(self.fetch(project, id).await?.is_none());
        }
        self.inventory().learn(id, Instant::now(), Known::Gone);
        Ok(true)
    }
}

/// Marks an object unsure when dropped, which covers a write that is cancelled too.
struct Doubt<'a>(&'a Shelf, &'a str);

impl Drop for Doubt<'_> {
    fn drop(&mut self) {
        self.0.inventory().learn(self.1, Instant::now(), Known::Unsure);
    }
}
