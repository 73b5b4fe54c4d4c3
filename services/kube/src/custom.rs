//! The one controller of all Fairlead CRDs: the spec goes to the gateway, and the status comes back.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use fairlead_proto::v1::{LoadBalancer, WatchEvent, WatchRequest};
use fairlead_proto::{AnyResource, Error, Kind, KindInfo, READY, Result, manifest};
use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};

use crate::Shim;
use crate::cache::{Cache, Object};
use crate::cluster::Api;
use crate::objects::Custom;
use crate::queue::Queue;

pub const FINALIZER: &str = "fairlead.dev/cleanup";
const ROLE: &str = "custom-resource";

struct Controller<'a> {
    shim: &'a Shim,
    kind: &'static KindInfo,
    api: Api,
    objects: Cache<Custom>,
    /// The gateway's side, by name.
    resources: RefCell<HashMap<String, AnyResource>>,
    queue: Queue,
}

pub async fn run(shim: &Shim, kind: &'static KindInfo) {
    let api = Api { version: manifest::API_VERSION, kind: kind.name(), plural: &kind.options.plural };
    let (objects, queue) = (Cache::watch(&shim.cluster, &api), Queue::default());
    objects.synced().await;
    let waker = queue.clone();
    objects.on_change(move |object| waker.wake(&object.meta.name));
    let controller = &Controller { shim, kind, api, objects, resources: RefCell::default(), queue };
    let pass = |name: String| async move { controller.pass(&name).await }.boxed_local();
    tokio::join!(controller.mirror(), controller.queue.run(kind.name(), &pass));
}

impl Controller<'_> {
    async fn mirror(&self) {
        let request = WatchRequest { selector: self.shim.fairlead.selector(ROLE), ..WatchRequest::default() };
        loop {
            let mut events = self.shim.fairlead.gateway.follow(self.kind, request.clone());
            while let Some(Ok((event, resource))) = events.next().await {
                let name = resource.metadata.name.clone();
                match event {
                    WatchEvent::Put => self.resources.borrow_mut().insert(name.clone(), resource),
                    WatchEvent::Delete => self.resources.borrow_mut().remove(&name),
                    _ => continue,
                };
                self.queue.wake(&name);
            }
            self.resources.take().keys().for_each(|name| self.queue.wake(name));
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn pass(&self, name: &str) -> Result<()> {
        let Shim { cluster, fairlead, .. } = self.shim;
        let stored = self.resources.borrow().get(name).cloned();
        let Some(object) = self.objects.get(name) else { return self.remove_orphan(stored).await };
        if object.meta.deleting {
            let going = stored.as_ref().is_some_and(|it| it.metadata.delete_time.is_some());
            if !going && fairlead.delete(self.kind.name(), name, "").await? {
                return cluster.set_finalizer(&self.api, &object.meta, FINALIZER, false).await;
            }
            return self.report(&object, stored.as_ref(), None).await;
        }
        if !object.meta.has_finalizer(FINALIZER) {
            return cluster.set_finalizer(&self.api, &object.meta, FINALIZER, true).await;
        }
        match self.apply(&object, stored.as_ref()).await {
            // The mirror is behind our write. Its status would pass for that of the new spec.
            Ok(revision) if stored.as_ref().is_none_or(|it| it.metadata.revision < revision) => Ok(()),
            Ok(_) => self.report(&object, stored.as_ref(), None).await,
            Err(error) if error.is_transient() => Err(error),
            Err(error) => {
                self.shim.events.warning(&self.api, &object.meta, "ApplyFailed", &error);
                self.report(&object, stored.as_ref(), Some(&error)).await.and(Err(error))
            }
        }
    }

    async fn apply(&self, object: &Object<Custom>, stored: Option<&AnyResource>) -> Result<i64> {
        let given = json!({
            "apiVersion": self.api.version,
            "kind": self.api.kind,
            "metadata": {"name": object.meta.name, "labels": object.meta.labels},
            "spec": object.body.spec,
        });
        let (_, mut resource) = manifest::read(&given)?;
        self.shim.fairlead.mark(&mut resource.metadata, ROLE);
        self.shim
            .fairlead
            .ensure_any(self.kind, resource, given.to_string().as_bytes(), stored.map(|it| &it.metadata))
            .await
    }

    async fn report(
        &self,
        object: &Object<Custom>,
        stored: Option<&AnyResource>,
        refusal: Option<&Error>,
    ) -> Result<()> {
        let status = status(self.kind, object.meta.generation, stored, refusal)?;
        if status == object.body.status {
            return Ok(());
        }
        self.shim.cluster.set_status(&self.api, &object.meta, "/status", &status).await
    }

    async fn remove_orphan(&self, stored: Option<AnyResource>) -> Result<()> {
        let Some(stored) = stored.filter(|it| it.metadata.delete_time.is_none()) else { return Ok(()) };
        let (name, fairlead) = (&stored.metadata.name, &self.shim.fairlead);
        if !self.shim.cluster.is_gone(&self.api, "", name, None).await? {
            return Ok(());
        }
        if self.api.kind == LoadBalancer::KIND
            && let Some(address) = crate::keep_floating_ip(&fairlead.gateway, &stored.typed()?).await?
        {
            tracing::warn!(name, address, "a LoadBalancer vanished from the cluster: its floating IP is kept");
        }
        fairlead.delete(self.api.kind, name, &stored.metadata.uid).await.map(drop)
    }
}

/// The resource's status, with conditions that speak of the Kubernetes object's generation.
fn status(kind: &KindInfo, generation: i64, stored: Option<&AnyResource>, refusal: Option<&Error>) -> Result<Value> {
    let mut status = match stored {
        Some(stored) => manifest::write(kind, stored)?["status"].take(),
        None => json!({}),
    };
    let mut conditions = status["conditions"].as_array().cloned().unwrap_or_default();
    for condition in &mut conditions {
        let current =
            refusal.is_none() && condition["observedGeneration"].as_i64() >= stored.map(|it| it.metadata.generation);
        condition["observedGeneration"] = json!(if current { generation } else { generation - 1 });
    }
    if let Some(error) = refusal {
        conditions.retain(|condition| condition["type"] != READY);
        let (reason, message) = (&error.reason, error.to_string());
        conditions.push(json!({"type": READY, "status": "False", "reason": reason, "message": message, "observedGeneration": generation}));
    }
    status["conditions"] = conditions.into();
    Ok(status)
}
