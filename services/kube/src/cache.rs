//! A copy of every Kubernetes object of one kind, kept current by a watch.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};
use std::time::Duration;

use futures::StreamExt;
use kube::api::DynamicObject;
use kube::runtime::watcher::{self, Event, watcher};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::cluster::{Api, Cluster, Meta};

/// A page is held whole while it is read, and a real Node has tens of kilobytes of image names.
const PAGE: u32 = 50;
const RETRY: Duration = Duration::from_secs(2);

/// What is kept of an object beside its metadata.
pub trait Body: DeserializeOwned + PartialEq + Send + Sync + 'static {
    /// Whether its annotations are kept.
    const ANNOTATED: bool = true;
}

#[derive(Debug, Default)]
pub struct Object<T> {
    pub meta: Meta,
    pub body: T,
}

impl<T: Body> Object<T> {
    pub fn read(object: DynamicObject) -> serde_json::Result<Self> {
        let given = object.metadata;
        let meta = Meta {
            namespace: given.namespace.unwrap_or_default(),
            name: given.name.unwrap_or_default(),
            uid: given.uid.unwrap_or_default(),
            resource_version: given.resource_version.unwrap_or_default(),
            generation: given.generation.unwrap_or_default(),
            labels: given.labels.unwrap_or_default(),
            annotations: given.annotations.filter(|_| T::ANNOTATED).unwrap_or_default(),
            finalizers: given.finalizers.unwrap_or_default(),
            deleting: given.deletion_timestamp.is_some(),
        };
        Ok(Self { meta, body: serde_json::from_value(object.data)? })
    }

    /// False for a change that touched nothing that is kept, such as a Node's heartbeat.
    fn differs(&self, other: &Self) -> bool {
        let version = other.meta.resource_version.clone();
        self.body != other.body || (Meta { resource_version: version, ..self.meta.clone() }) != other.meta
    }
}

/// By `Meta::key`.
pub type Objects<T> = BTreeMap<String, Arc<Object<T>>>;
type Listener<T> = Box<dyn Fn(&Object<T>) + Send>;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Reading,
    /// The cluster does not serve the kind: its CRD is missing, or Kubernetes is too old.
    Unserved,
    Synced,
}

pub struct Cache<T>(Arc<Shared<T>>);

struct Shared<T> {
    objects: RwLock<Objects<T>>,
    listeners: Mutex<Vec<Listener<T>>>,
    state: watch::Receiver<State>,
}

impl<T> Clone for Cache<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Body> Cache<T> {
    pub fn watch(cluster: &Cluster, api: &Api) -> Self {
        let (sender, state) = watch::channel(State::Reading);
        let shared = Arc::new(Shared { objects: RwLock::default(), listeners: Mutex::default(), state });
        tokio::spawn(follow(cluster.all(api), api.plural, shared.clone(), sender));
        Self(shared)
    }

    /// Calls `listener` with each object there is, then with the old and the new state of each that changes.
    pub fn on_change(&self, listener: impl Fn(&Object<T>) + Send + 'static) {
        let mut listeners = self.0.listeners.lock().expect("listeners do not panic");
        self.all().values().for_each(|object| listener(object));
        listeners.push(Box::new(listener));
    }

    /// Not to be held across an await.
    pub fn all(&self) -> RwLockReadGuard<'_, Objects<T>> {
        self.0.objects.read().expect("editing a map does not panic")
    }

    pub fn get(&self, key: &str) -> Option<Arc<Object<T>>> {
        self.all().get(key).cloned()
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<Arc<Object<T>>> {
        // '0' is the character after '/'.
        self.all().range(format!("{namespace}/")..format!("{namespace}0")).map(|(_, it)| it.clone()).collect()
    }

    /// Until then, an object's absence means nothing.
    pub async fn synced(&self) {
        _ = self.0.state.clone().wait_for(|state| *state == State::Synced).await;
    }

    /// Waits until it is synced, or the cluster is known not to serve the kind.
    pub async fn settled(&self) {
        _ = self.0.state.clone().wait_for(|state| *state != State::Reading).await;
    }
}

/// A cache without its type, so that the watcher is compiled once.
trait Sink: Send + Sync {
    fn set(&self, key: String, object: Option<DynamicObject>);
    fn keys(&self) -> HashSet<String>;
}

impl<T: Body> Sink for Shared<T> {
    fn set(&self, key: String, object: Option<DynamicObject>) {
        let new = match object.map(Object::read).transpose() {
            Ok(new) => new.map(Arc::new),
            Err(error) => return tracing::warn!(key, %error, "cannot read an object"),
        };
        let mut objects = self.objects.write().expect("editing a map does not panic");
        let old = match new.clone() {
            Some(new) => objects.insert(key, new),
            None => objects.remove(&key),
        };
        drop(objects);
        if old.as_ref().zip(new.as_ref()).is_none_or(|(old, new)| old.differs(new)) {
            for listener in self.listeners.lock().expect("listeners do not panic").iter() {
                old.iter().chain(&new).for_each(|object| listener(object));
            }
        }
    }

    fn keys(&self) -> HashSet<String> {
        self.objects.read().expect("editing a map does not panic").keys().cloned().collect()
    }
}

async fn follow(api: kube::Api<DynamicObject>, plural: &str, sink: Arc<dyn Sink>, state: watch::Sender<State>) {
    let key = |object: &DynamicObject| {
        let parts = object.metadata.namespace.iter().chain(&object.metadata.name);
        parts.map(String::as_str).collect::<Vec<_>>().join("/")
    };
    let mut events = watcher(api, watcher::Config::default().page_size(PAGE)).boxed();
    let mut unseen = HashSet::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => unseen = sink.keys(),
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                unseen.remove(&key(&object));
                sink.set(key(&object), Some(object));
            }
            Ok(Event::Delete(object)) => sink.set(key(&object), None),
            Ok(Event::InitDone) => {
                std::mem::take(&mut unseen).into_iter().for_each(|key| sink.set(key, None));
                state.send_replace(State::Synced);
            }
            Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
            Err(error) => {
                let unserved =
                    matches!(&error, watcher::Error::InitialListFailed(kube::Error::Api(it)) if it.code == 404);
                if !unserved {
                    tracing::warn!(%error, "cannot watch {plural}");
                } else if *state.borrow() == State::Reading {
                    tracing::info!("the cluster does not serve {plural}: see `fairlead crds`");
                    state.send_replace(State::Unserved);
                }
                tokio::time::sleep(RETRY).await;
            }
        }
    }
}
