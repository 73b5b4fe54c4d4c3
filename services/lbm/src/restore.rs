//! Once the database turns out to be a restored one: tells the other services, and tells ipam of the
//! addresses that the clouds show to be in use.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fairlead_cloud::{HOST, ObjectExt};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{ModeSpec, NoticeRestoreRequest, Object, ObjectType, store_service};
use fairlead_proto::v1::{AddressPool, Allocation, AllocationSpec, Finding, Network};
use fairlead_proto::{Kind, Result};
use fairlead_store::View;
use ipnet::IpNet;

use crate::addresses::{self, Holder, NETWORK_LABEL};
use crate::context::Context;

/// Starts the name of an allocation that keeps an address of a forgotten object taken. It has no owner,
/// because only an operator can tell when that object is done with.
pub(crate) const KEEPER: &str = "restored.";
const POLL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(crate) struct Recovery {
    context: Context,
    /// The last epoch whose addresses were imported.
    imported: Arc<AtomicU64>,
}

impl Recovery {
    pub(crate) fn start(context: &Context) -> Self {
        let mode = context.store.view().mode();
        let imported = if mode.restored.is_empty() { mode.epoch } else { 0 };
        let recovery = Self { context: context.clone(), imported: Arc::new(imported.into()) };
        tokio::spawn(recovery.clone().run());
        recovery
    }

    /// An operator who resumes early does not stop it.
    async fn run(self) {
        let mut failing = false;
        loop {
            let epoch = self.context.store.view().mode().epoch;
            if self.is_due() {
                let outcome = self.recover().await.inspect(|()| self.imported.store(epoch, Ordering::Relaxed));
                if let (Err(error), false) = (&outcome, failing) {
                    tracing::warn!(%error, "cannot import the addresses in use yet");
                }
                failing = outcome.is_err();
            }
            tokio::time::sleep(if failing { POLL * 4 } else { POLL }).await;
        }
    }

    fn is_due(&self) -> bool {
        self.context.store.view().mode().epoch != self.imported.load(Ordering::Relaxed)
    }

    pub(crate) fn finding(&self) -> Option<Finding> {
        self.is_due().then(|| Finding {
            subject: "lbm".to_owned(),
            problem: "it is still importing the addresses that are in use".to_owned(),
            remedy: "do not resume yet; if this lasts, see its log".to_owned(),
        })
    }

    async fn recover(&self) -> Result<()> {
        let Context { store, ipam, firewall, .. } = &self.context;
        let view = store.view();
        if view.is_restored() {
            let ModeSpec { restored, restore_time, .. } = view.mode();
            let request = NoticeRestoreRequest { evidence: format!("lbm found that {restored}"), restore_time };
            ipam.call(store_service::NOTICE_RESTORE, &request).await?;
            firewall.call(store_service::NOTICE_RESTORE, &request).await?;
        }
        for network in view.list::<Network>("").filter(|it| it.spec.cloud == HOST) {
            self.import_ports(&view, network).await?;
        }
        let mut pools = BTreeMap::<_, Vec<_>>::new();
        for pool in ipam.list::<AddressPool>(&format!("!{NETWORK_LABEL}")).await? {
            pools.entry(pool.project().to_owned()).or_default().push(pool);
        }
        for (project, pools) in &pools {
            self.import_drawn(&view, project, pools).await?;
        }
        Ok(())
    }

    /// The addresses of a host network's ports, into the network's own space.
    async fn import_ports(&self, view: &View, network: &Network) -> Result<()> {
        let Context { clouds, .. } = &self.context;
        let ports = clouds.open(HOST, network.project())?.list_within(ObjectType::Port, Duration::ZERO).await?;
        for port in ports.iter().filter(|it| it.port().network_id == network.status.id) {
            let Some(mark) = clouds.mark(port).filter(|_| !clouds.is_claimed(view, port)) else { continue };
            if view.records().any(|it| it.metadata().uid == mark.owner) {
                // The owner will take the port back, and find its allocations under their usual names.
                let addresses: Vec<_> = cidrs(port).iter().map(IpNet::addr).collect();
                let holder = Holder::new(&self.context, network.project(), &mark.owner, &mark.slot);
                if is_taken(holder.take(network, &addresses, &[]).await.map(drop))? {
                    continue;
                }
            }
            for (index, cidr) in cidrs(port).into_iter().enumerate() {
                let keeper = keeper(port, index, &addresses::space(network), cidr, &network.metadata.uid);
                is_taken(self.context.ipam.in_project(network.project()).apply(keeper).await.map(drop))?;
            }
        }
        Ok(())
    }

    /// What forgotten networks and ports may have drawn from users' pools. Nothing records which pool, so any
    /// that contains an address counts. Networks go first, since their blocks cover their ports.
    async fn import_drawn(&self, view: &View, project: &str, pools: &[AddressPool]) -> Result<()> {
        let Context { clouds, ipam, .. } = &self.context;
        for kind in [ObjectType::Network, ObjectType::Port] {
            for cloud in clouds.names() {
                let objects = clouds.open(&cloud, project)?.list_within(kind, Duration::ZERO).await?;
                for object in objects.iter().filter(|it| clouds.mark(it).is_some() && !clouds.is_claimed(view, it)) {
                    let cidrs = cidrs(object);
                    let places = cidrs.iter().flat_map(|cidr| pools.iter().map(move |pool| (*cidr, pool)));
                    let places = places.enumerate().filter(|(_, (cidr, pool))| contains(pool, *cidr));
                    let keeper = |(index, (cidr, pool)): (usize, (IpNet, &AddressPool))| {
                        keeper(object, format_args!("pool-{index}"), &pool.spec.space, cidr, "none")
                    };
                    for keeper in places.map(keeper).collect::<Vec<_>>() {
                        is_taken(ipam.in_project(project).apply(keeper).await.map(drop))?;
                    }
                }
            }
        }
        Ok(())
    }
}

fn cidrs(object: &Object) -> Vec<IpNet> {
    let texts: Vec<_> = match &object.body {
        Some(Body::Network(network)) => network.subnets.iter().map(|subnet| &subnet.cidr).collect(),
        Some(Body::Port(port)) => port.fixed_ips.iter().map(|fixed| &fixed.address).collect(),
        _ => Vec::new(),
    };
    texts.into_iter().filter_map(|text| fairlead_proto::fields::cidr("", text).ok()).collect()
}

fn contains(pool: &AddressPool, cidr: IpNet) -> bool {
    pool.spec.ipv4.iter().chain(&pool.spec.ipv6).any(|it| it.cidr.parse::<IpNet>().is_ok_and(|it| it.contains(&cidr)))
}

fn keeper(object: &Object, part: impl std::fmt::Display, space: &str, cidr: IpNet, network: &str) -> Allocation {
    let spec = AllocationSpec { space: space.to_owned(), cidrs: vec![cidr.to_string()], ..AllocationSpec::default() };
    Allocation::new(format!("{KEEPER}{}.{part}", object.id), spec).labelled(NETWORK_LABEL, network)
}

/// A refusal means that the backup gives the address to something else, which keeps it taken just as well.
fn is_taken(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if error.is_transient() => Err(error),
        outcome => Ok(outcome.inspect_err(|error| tracing::info!(%error, "not imported")).is_ok()),
    }
}
