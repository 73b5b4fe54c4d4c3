//! A local copy of another service's resources, kept current by a watch that outlives failures.

use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::v1::WatchRequest;
use fairlead_proto::{Error, Kind, Result};
use futures::StreamExt;
use imbl::OrdMap;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{Client, Watched};

const RETRY: Duration = Duration::from_millis(250);

/// Resources by project and name. Cloning is free.
pub type Mirrored<K> = OrdMap<(String, String), Arc<K>>;

#[derive(Clone)]
pub struct Mirror<K> {
    /// None until the first snapshot is whole.
    copy: watch::Receiver<Option<Mirrored<K>>>,
    _task: Arc<AbortOnDropHandle<()>>,
}

impl<K: Kind> Mirror<K> {
    /// `changed` is called with each resource that came, changed or went, once the copy shows it.
    pub fn start(client: Client, selector: &str, changed: impl Fn(&K) + Send + Sync + 'static) -> Self {
        let (sender, copy) = watch::channel(None);
        let request = WatchRequest { selector: selector.to_owned(), ..WatchRequest::default() };
        let task = tokio::spawn(async move {
            loop {
                let Err(error) = follow(&client, &request, &sender, &changed).await;
                tracing::debug!(kind = K::KIND, %error, "watching again");
                tokio::time::sleep(RETRY).await;
            }
        });
        Self { copy, _task: Arc::new(AbortOnDropHandle::new(task)) }
    }

    /// The last known state. Unavailable before the first snapshot, when absence would mean nothing.
    pub fn all(&self) -> Result<Mirrored<K>> {
        self.copy.borrow().clone().ok_or_else(|| Error::unavailable(format!("still reading every {}", K::KIND)))
    }

    pub fn get(&self, project: &str, name: &str) -> Result<Option<Arc<K>>> {
        Ok(self.all()?.get(&(project.to_owned(), name.to_owned())).cloned())
    }

    pub async fn synced(&self) {
        // The sender lives as long as the task, which this mirror keeps.
        _ = self.copy.clone().wait_for(Option::is_some).await;
    }
}

async fn follow<K: Kind>(
    client: &Client,
    request: &WatchRequest,
    copy: &watch::Sender<Option<Mirrored<K>>>,
    changed: &(impl Fn(&K) + Sync),
) -> Result<std::convert::Infallible> {
    let key = |resource: &K| (resource.project().to_owned(), resource.name().to_owned());
    let mut events = client.watch::<K>(request).await?;
    let mut resources = Mirrored::new();
    let mut synced = false;
    while let Some(event) = events.next().await {
        let resource = match event? {
            Watched::Put(resource) => {
                let resource = Arc::new(resource);
                resources.insert(key(&resource), resource.clone());
                resource
            }
            Watched::Delete(resource) => {
                resources.remove(&key(&resource));
                Arc::new(resource)
            }
            Watched::Synced => {
                synced = true;
                let before = copy.send_replace(Some(resources.clone())).unwrap_or_default();
                let gone = before.iter().filter(|(key, _)| !resources.contains_key(*key));
                let new = resources.iter().filter(|(key, resource)| before.get(*key) != Some(resource));
                gone.chain(new).for_each(|(_, resource)| changed(resource));
                continue;
            }
        };
        if synced {
            copy.send_replace(Some(resources.clone()));
            changed(&resource);
        }
    }
    Err(Error::unavailable("the watch ended"))
}
