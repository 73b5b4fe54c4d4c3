//! The Network kind, and what a port's `network` field leads to.

use std::sync::Arc;
use std::time::Duration;

use fairlead_cloud::{HOST, ObjectExt, ProjectCloud, object, object_topic};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{CloudNetwork, Object, ObjectType, Subnet};
use fairlead_proto::v1::{AllocationSpec, Network, NetworkStatus, Role, SubnetStatus};
use fairlead_proto::{Conditions, Error, Kind, READY, Result, fields};
use fairlead_store::{Admission, Link, Next, Reconciler, Rules, Stored, Task, Tx, View};
use ipnet::IpNet;

use crate::addresses::{self, Holder};
use crate::context::Context;
use crate::firewalls::waiting_for;

const SLOT: &str = "network";
const MAX_EXCLUSIONS: usize = 1000;
/// The longest name of anything in a cloud.
pub(crate) const MAX_NAME: usize = 255;

/// The Network of that name in that cloud. Its `spec.cidrs`, or with a pool its `status.cidrs`, are its subnets.
pub(crate) fn declared(view: &View, project: &str, cloud: &str, name: &str) -> Option<Arc<Network>> {
    view.get::<Network>(project, name).filter(|it| it.spec.cloud == cloud)
}

/// The Network that the cloud's network was made for.
pub(crate) fn with_id<'a>(view: &'a View, cloud: &str, id: &str) -> Option<&'a Network> {
    view.linked(&object_topic(cloud, id)).next()
}

/// The id, subnets and MTU of a Network, or else of the cloud's network with that id or unique name.
///
/// Link to `Key::new::<Network>(project, name)` to be woken when a Network of that name changes.
pub(crate) async fn resolve(view: &View, cloud: &ProjectCloud, project: &str, name: &str) -> Result<NetworkStatus> {
    if let Some(network) = declared(view, project, cloud.name(), name) {
        view.usable::<Network>(project, name)?;
        if network.status.id.is_empty() {
            return Err(waiting_for(&*network));
        }
        return Ok(network.status.clone());
    }
    match (cloud.find(ObjectType::Network, name).await, view.get::<Network>(project, name)) {
        (Err(error), Some(other)) if error.reason == "Missing" => {
            let message = format!("Network {name:?} is in cloud {:?}, not in {:?}", other.spec.cloud, cloud.name());
            Err(Error::blocked("WrongCloud", message))
        }
        (Err(error), None) if error.reason == "Missing" => {
            Err(Error::blocked("Missing", format!("Network {name:?} does not exist, and {error}")))
        }
        (found, _) => Ok(describe(&*found?)),
    }
}

fn describe(object: &Object) -> NetworkStatus {
    let status = |Subnet { id, name, cidr, gateway }| SubnetStatus { id, name, cidr, gateway };
    let mut subnets: Vec<_> = object.network().subnets.iter().cloned().map(status).collect();
    subnets.sort_by_key(|it| it.cidr.parse::<IpNet>().ok());
    let cidrs = subnets.iter().map(|it| it.cidr.clone()).collect();
    NetworkStatus { conditions: Vec::new(), id: object.id.clone(), cidrs, mtu: object.network().mtu, subnets }
}

/// A subnet needs room for a router and a port.
fn check_size(field: &str, cidr: IpNet) -> Result<()> {
    if cidr.max_prefix_len() - cidr.prefix_len() < 2 || cidr.prefix_len() == 0 {
        let longest = cidr.max_prefix_len() - 2;
        return Err(Error::invalid(field, format!("{cidr} is no subnet: its prefix must be from /1 to /{longest}")));
    }
    Ok(())
}

pub(crate) struct Networks;

impl Stored for Networks {
    type Kind = Network;

    fn links(network: &Network) -> Vec<Link> {
        let id = Some(&network.status.id).filter(|id| !id.is_empty());
        id.map(|id| Link::follows(object_topic(&network.spec.cloud, id))).into_iter().collect()
    }
}

impl Rules for Networks {
    fn admit(_: &mut Tx<'_>, admission: &mut Admission<'_, Network>, new: &mut Network) -> Result<()> {
        let (spec, old) = (&mut new.spec, admission.old.map(|it| &it.spec));
        fields::at_most("spec.cidrs", spec.cidrs.len(), 2)?;
        fields::at_most("spec.exclude", spec.exclude.len(), MAX_EXCLUSIONS)?;
        fields::at_most("spec.router", spec.router.len(), MAX_NAME)?;
        fields::at_most("spec.hostBridge", spec.host_bridge.len(), 15)?;
        fields::cidrs("spec.exclude", &mut spec.exclude)?;
        let cidrs = fields::cidrs("spec.cidrs", &mut spec.cidrs)?;
        for (index, cidr) in cidrs.iter().enumerate() {
            check_size(&format!("spec.cidrs[{index}]"), *cidr)?;
        }
        match (cidrs.as_slice(), spec.pool.as_str()) {
            ([], "") => return Err(Error::invalid("spec.cidrs", "is required, unless there is a pool")),
            ([], pool) => fields::name("spec.pool", pool)?,
            ([a, b], "") if a.addr().is_ipv6() == b.addr().is_ipv6() => {
                return Err(Error::invalid("spec.cidrs", "give at most one CIDR of each family"));
            }
            (_, "") => {}
            _ => return Err(Error::invalid("spec.pool", "give either cidrs or a pool")),
        }
        if spec.mtu != 0 {
            let least = if cidrs.iter().any(|it| it.addr().is_ipv6()) { 1280 } else { 576 };
            fields::within("spec.mtu", spec.mtu, least..=9216)?;
        }

        admission.caller.settle_cloud(&mut spec.cloud, old.map(|it| it.cloud.as_str()))?;
        for (field, unset) in
            [("spec.hostBridge", spec.host_bridge.is_empty()), ("spec.exclude", spec.exclude.is_empty())]
        {
            if !unset && spec.cloud != HOST {
                return Err(Error::invalid(field, "only the host cloud has it"));
            }
        }
        if !spec.host_bridge.is_empty() && admission.caller.role < Role::Admin && old != Some(spec) {
            return Err(Error::forbidden("only an admin may join a bridge of the host").at("spec.hostBridge"));
        }
        if let Some(old) = old {
            fields::immutable("spec.cidrs", &old.cidrs, &spec.cidrs)?;
            fields::immutable("spec.pool", &old.pool, &spec.pool)?;
            fields::immutable("spec.hostBridge", &old.host_bridge, &spec.host_bridge)?;
        }
        Ok(())
    }
}

pub(crate) struct NetworkReconciler(pub(crate) Context);

impl NetworkReconciler {
    fn holder(&self, network: &Network) -> Holder {
        Holder::new(&self.0, network.project(), &network.metadata.uid, SLOT)
    }

    async fn cidrs(&self, network: &Network) -> Result<Vec<IpNet>> {
        let Network { spec, status, .. } = network;
        if spec.pool.is_empty() || !status.cidrs.is_empty() {
            let known = if spec.pool.is_empty() { &spec.cidrs } else { &status.cidrs };
            return fields::cidrs("spec.cidrs", &mut known.clone());
        }
        let request = AllocationSpec { pool: spec.pool.clone(), ..AllocationSpec::default() };
        let cidrs = self.holder(network).draw(request).await?;
        cidrs.iter().try_for_each(|cidr| check_size("spec.pool", *cidr)).map(|()| cidrs)
    }
}

impl Reconciler for NetworkReconciler {
    type Kind = Network;

    async fn reconcile(&self, task: &Task<Network>) -> Result<Next> {
        let network = &*task.resource;
        let cloud = self.0.clouds.open(&network.spec.cloud, task.project())?;
        let cidrs = self.cidrs(network).await?;
        let subnet = |cidr: &IpNet| Subnet {
            name: format!("{:.240}-{}", network.name(), addresses::family(cidr.addr()).to_lowercase()),
            cidr: cidr.to_string(),
            ..Subnet::default()
        };
        let wanted = CloudNetwork {
            subnets: cidrs.iter().map(subnet).collect(),
            mtu: network.spec.mtu,
            router: network.spec.router.clone(),
            host_bridge: network.spec.host_bridge.clone(),
            router_name: String::new(),
        };
        if cloud.is_host() && !network.is_ready() {
            addresses::apply_pool(&self.0, network, &cidrs).await?;
        }
        let found = describe(&*cloud.ensure(task, SLOT, &object(network.name(), Body::Network(wanted))).await?);
        task.update_status(move |status, generation| {
            *status = NetworkStatus { conditions: std::mem::take(&mut status.conditions), ..found.clone() };
            status.report(READY, generation, None);
        })
        .await?;
        Ok(Next::Done)
    }

    async fn clean_up(&self, task: &Task<Network>) -> Result<Next> {
        let network = &*task.resource;
        if let Some(cloud) = self.0.clouds.open_for_clean_up(&network.spec.cloud, task)? {
            cloud.release(task, SLOT).await?;
        }
        if !network.spec.pool.is_empty() {
            self.holder(network).release().await?;
        }
        if network.spec.cloud == HOST && !addresses::delete_pool(&self.0, network).await? {
            return Ok(Next::After(Duration::from_millis(100)));
        }
        Ok(Next::Done)
    }

    fn removed(tx: &mut Tx<'_>, resource: &Network) {
        crate::tombstones::leave(tx, resource);
    }
}
