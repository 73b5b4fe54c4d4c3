//! Keeps one balancer for each Service of type LoadBalancer that is ours.

mod annotations;
mod endpoints;
mod options;
mod plan;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::v1::{LoadBalancer, LoadBalancerSpec, Network};
use fairlead_proto::{Error, Kind, Result};
use fairlead_rpc::Mirror;
use futures::FutureExt;
use serde_json::{Value, json};
use tokio::sync::Notify;

use self::annotations::ADOPTED_FROM;
use self::endpoints::Endpoints;
pub use self::options::ServiceArgs;
use self::options::{Options, Severity};
use self::plan::{Claim, NOBODY};
pub use self::survey::{Survey, survey};
use crate::Shim;
use crate::cache::{Cache, Object};
use crate::cluster::Meta;
use crate::custom::FINALIZER;
use crate::fairlead::{UID, named};
use crate::objects::{ENDPOINT_SLICES, EndpointSlice, SERVICES, Service};
use crate::queue::Queue;

/// Marks the balancers of Services.
pub const ROLE: &str = "service";
const SERVICE_NAME: &str = "kubernetes.io/service-name";
/// Nodes come in bursts, and each change concerns every Service.
pub const NODE_BURST: Duration = Duration::from_millis(200);

struct Controller<'a> {
    shim: &'a Shim,
    args: &'a ServiceArgs,
    slices: Cache<EndpointSlice>,
    balancers: Mirror<LoadBalancer>,
}

pub async fn run(shim: &Shim, args: &ServiceArgs) {
    if args.network.is_none() {
        return;
    }
    let (queue, nodes_changed) = (Queue::default(), Arc::new(Notify::new()));
    let waker = queue.clone();
    let balancers =
        Mirror::start(shim.fairlead.gateway.clone(), &shim.fairlead.selector(ROLE), move |it: &LoadBalancer| {
            waker.wake(&it.name().split('.').skip(1).collect::<Vec<_>>().join("/"));
        });
    let slices = Cache::<EndpointSlice>::watch(&shim.cluster, &ENDPOINT_SLICES);
    tokio::join!(shim.services().synced(), shim.nodes().synced(), slices.synced(), balancers.synced());
    let waker = queue.clone();
    shim.services().on_change(move |service| waker.wake(&service.meta.key()));
    let waker = queue.clone();
    slices.on_change(move |slice| {
        slice.meta.labels.get(SERVICE_NAME).inspect(|name| waker.wake(&format!("{}/{name}", slice.meta.namespace)));
    });
    let notify = nodes_changed.clone();
    shim.nodes().on_change(move |_| notify.notify_one());

    let follow_nodes = async {
        loop {
            nodes_changed.notified().await;
            let ours = |service: &&Arc<Object<Service>>| service.meta.has_finalizer(FINALIZER);
            shim.services().all().values().filter(ours).for_each(|service| queue.wake(&service.meta.key()));
            tokio::time::sleep(NODE_BURST).await;
        }
    };
    let controller = &Controller { shim, args, slices, balancers };
    let pass = |key: String| async move { controller.pass(&key).await }.boxed_local();
    tokio::join!(follow_nodes, queue.run("Service", &pass));
}

impl Controller<'_> {
    async fn pass(&self, key: &str) -> Result<()> {
        let (namespace, name) = key.split_once('/').unwrap_or_default();
        let balancer = self.shim.fairlead.id.name(&[namespace, name]);
        let (service, stored) = (self.shim.services().get(key), named(&self.balancers, &balancer)?);
        if let Some(stored) = &stored {
            let uid = stored.metadata.labels.get(UID).cloned().unwrap_or_default();
            if service.as_ref().is_none_or(|service| service.meta.uid != uid) {
                let meta = Meta { namespace: namespace.to_owned(), name: name.to_owned(), uid, ..Meta::default() };
                return self.remove_orphan(&meta, stored).await;
            }
        }
        let Some(service) = service else { return Ok(()) };
        let (meta, events) = (&service.meta, &self.shim.events);
        let outcome = match plan::claim(self.args, &service, stored.is_some()) {
            Claim::Ours if !meta.has_finalizer(FINALIZER) => {
                self.shim.cluster.set_finalizer(&SERVICES, meta, FINALIZER, true).await
            }
            Claim::Ours => self.serve(&service, balancer, stored.as_deref()).await,
            Claim::Taken(sign) => {
                let message =
                    format!("it has {sign} from another controller: annotate fairlead.dev/adopt=true to take it over");
                events.normal(&SERVICES, meta, "LeftAlone", message);
                Ok(())
            }
            Claim::NotOurs if meta.has_finalizer(FINALIZER) || stored.is_some() => {
                self.clean_up(&service, &balancer, stored.as_deref()).await
            }
            Claim::NotOurs => Ok(()),
        };
        if let Some(error) = outcome.as_ref().err().filter(|it| it.code != fairlead_proto::Code::Aborted) {
            events.warning(&SERVICES, meta, "SyncLoadBalancerFailed", error);
        }
        outcome
    }

    async fn serve(&self, service: &Object<Service>, name: String, stored: Option<&LoadBalancer>) -> Result<()> {
        let (meta, Shim { fairlead, events, .. }) = (&service.meta, self.shim);
        if stored.is_some_and(Kind::is_deleting) {
            return self.publish(service, Vec::new()).await;
        }
        let options = Options::read(self.args, &meta.annotations, &service.body);
        if let Some(complaint) = options.complaint(true) {
            events.warning(&SERVICES, meta, "UnsupportedAnnotation", complaint);
        }
        if !service.body.spec.ports.iter().all(plan::is_supported) {
            events.warning(&SERVICES, meta, "UnsupportedProtocol", "SCTP ports are not balanced");
        }
        let mut wanted = self.wanted(service, &options, stored).await?;
        let closed = options.severity() == Some(Severity::Closed);
        if closed {
            wanted.source_ranges = vec![NOBODY.to_owned()];
        }
        let ensure = async |spec: LoadBalancerSpec| {
            let mut balancer = LoadBalancer::new(&name, spec).labelled(UID, &meta.uid);
            fairlead.mark(&mut balancer.metadata, ROLE);
            fairlead.ensure(&balancer, stored).await
        };

        let outcome = match options.complaint(false) {
            Some(complaint) => Err(Error::blocked("BadAnnotation", complaint)),
            None => {
                if stored.is_none() {
                    events.normal(&SERVICES, meta, "EnsuringLoadBalancer", format!("Ensuring load balancer {name}"));
                }
                ensure(wanted.clone()).await
            }
        };
        let Some(stored) = stored else { return outcome.map(drop) };
        let (revision, refusal) = match outcome {
            Ok(revision) => (revision, None),
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => {
                if error.field.starts_with("spec.sourceRanges") {
                    wanted.source_ranges = vec![NOBODY.to_owned()];
                }
                let revision = match ensure(plan::rerouted(&stored.spec, &wanted, &options)).await {
                    Err(error) if !error.is_transient() => {
                        ensure(plan::restricted(&stored.spec, &wanted, &options)).await
                    }
                    outcome => outcome,
                };
                (revision?, Some(error))
            }
        };
        // A mirror that is behind our write brings another pass when it catches up.
        if stored.metadata.revision >= revision {
            self.report(service, &options, stored, closed).await?;
        }
        refusal.map_or(Ok(()), Err)
    }

    async fn wanted(
        &self,
        service: &Object<Service>,
        options: &Options,
        stored: Option<&LoadBalancer>,
    ) -> Result<LoadBalancerSpec> {
        let fairlead = &self.shim.fairlead;
        let mut adopt = plan::to_adopt(&service.body, options, stored)?;
        if adopt.is_some() && stored.is_none() && fairlead_proto::fields::name("", &options.network.network).is_ok() {
            // The host cloud has no floating IPs, so there the Service gets a new address.
            let network = fairlead.gateway.get::<Network>(&options.network.network).await?;
            adopt = adopt.filter(|_| network.is_none_or(|network| network.spec.cloud != fairlead_proto::HOST));
        }
        let (nodes, mut slices) = (self.shim.nodes().all(), self.slices.in_namespace(&service.meta.namespace));
        slices.retain(|it| it.meta.labels.get(SERVICE_NAME) == Some(&service.meta.name));
        let near = stored.iter().flat_map(|it| it.status.frontend_addresses.iter().chain(&it.status.source_addresses));
        let backends =
            Endpoints { nodes: &nodes, slices, near: near.filter_map(|address| address.parse().ok()).collect() };
        Ok(plan::spec(&fairlead.id, self.args, service, options, adopt, &backends))
    }

    /// Tells the Service how its balancer is doing. An address that is published stays so through any trouble.
    async fn report(
        &self,
        service: &Object<Service>,
        options: &Options,
        balancer: &LoadBalancer,
        closed: bool,
    ) -> Result<()> {
        let (meta, status) = (&service.meta, &balancer.status);
        if let Some(trouble) = plan::trouble(balancer) {
            self.shim.events.warning(&SERVICES, meta, "SyncLoadBalancerFailed", trouble);
        }
        let port = &status.adopted_from_port_id;
        if !port.is_empty() && meta.annotations.get(ADOPTED_FROM) != Some(port) {
            self.shim
                .cluster
                .patch(&SERVICES, meta, json!({"metadata": {"annotations": {ADOPTED_FROM: port}}}))
                .await?;
            self.shim.events.normal(
                &SERVICES,
                meta,
                "AdoptedLoadBalancer",
                format!("Took the floating IP from port {port}"),
            );
        }
        match plan::may_publish(&service.body, options, balancer) {
            _ if closed => self.publish(service, Vec::new()).await,
            true => self.publish(service, plan::ingress(&service.body.spec, options, balancer)).await,
            false => Ok(()),
        }
    }

    async fn publish(&self, service: &Object<Service>, ingress: Vec<Value>) -> Result<()> {
        if service.body.status.load_balancer.ingress == ingress {
            return Ok(());
        }
        self.shim
            .cluster
            .set_status(&SERVICES, &service.meta, "/status/loadBalancer", &json!({"ingress": ingress}))
            .await?;
        if !ingress.is_empty() {
            self.shim.events.normal(&SERVICES, &service.meta, "EnsuredLoadBalancer", "Ensured load balancer");
        }
        Ok(())
    }

    async fn clean_up(&self, service: &Object<Service>, name: &str, stored: Option<&LoadBalancer>) -> Result<()> {
        let (meta, Shim { cluster, fairlead, events, .. }) = (&service.meta, self.shim);
        events.normal(&SERVICES, meta, "DeletingLoadBalancer", format!("Deleting load balancer {name}"));
        if stored.is_some_and(Kind::is_deleting) || !fairlead.delete(LoadBalancer::KIND, name, "").await? {
            return Ok(());
        }
        // Kubernetes clears the status when the type changes, and a Service that is handed back needs its address.
        cluster.set_finalizer(&SERVICES, meta, FINALIZER, false).await?;
        events.normal(&SERVICES, meta, "DeletedLoadBalancer", "Deleted load balancer");
        Ok(())
    }

    /// `meta` is that of the Service which the balancer was made for.
    async fn remove_orphan(&self, meta: &Meta, stored: &LoadBalancer) -> Result<()> {
        let Shim { cluster, fairlead, events, .. } = self.shim;
        if stored.is_deleting() || !cluster.is_gone(&SERVICES, &meta.namespace, &meta.name, Some(&meta.uid)).await? {
            return Ok(());
        }
        if let Some(address) = crate::keep_floating_ip(&fairlead.gateway, stored).await? {
            let message =
                format!("Service {} vanished without clean-up. Its floating IP {address} is kept", meta.key());
            tracing::warn!("{message}");
            events.warning(&SERVICES, meta, "FloatingIPKept", message);
        }
        fairlead.delete(LoadBalancer::KIND, stored.name(), &stored.metadata.uid).await.map(drop)
    }
}
