//! The Frontend kind: holds its balancers' addresses, and keeps them on a group that fits.

use std::collections::BTreeSet;

use fairlead_cloud::{ProjectCloud, object_topic};
use fairlead_proto::balancing::ADDRESS_PAIRS;
use fairlead_proto::internal::{Frontend, FrontendSpec};
use fairlead_proto::v1::{
    DefaultNetwork, Infrastructure, LoadBalancer, MachineGroup, MachineGroupSpec, Network, NetworkStatus, PortSpec,
    PortStatus,
};
use fairlead_proto::{Error, Kind, READY, Result};
use fairlead_store::{Change, Key, Link, Next, Reconciler, Stored, Task, Tx, View};
use futures::future::try_join_all;

use super::floating::Floating;
use super::placement::{self, Placement};
use super::topology::{self, Crew};
use super::{Balancing, LOOK_AGAIN, fence, obstacle, routes, spec};
use crate::network;
use crate::ports::{self, PortRequest};

const PORT_SLOT: &str = "frontend";

pub struct Frontends(pub Balancing);

impl Stored for Frontends {
    type Kind = Frontend;

    fn links(frontend: &Frontend) -> Vec<Link> {
        let (project, status) = (frontend.project(), &frontend.status);
        let Some(infrastructure) = &frontend.spec.infrastructure else { return Vec::new() };
        let networks = infrastructure.networks.iter().map(|it| Key::new::<Network>(project, &it.network));
        let awaited = Some(&status.next_group).filter(|it| !it.is_empty()).map(|it| fence::topic(project, it));
        let brought = Some(&status.brought_floating_id).filter(|it| !it.is_empty());
        let brought = brought.map(|id| object_topic(&infrastructure.cloud, id));
        networks.chain(topology::groups_of(frontend)).chain(awaited).chain(brought).map(Link::follows).collect()
    }
}

/// A balancer on the same address that asks for other networks or machines than this one.
pub fn dissenter<'a>(view: &'a View, balancer: &LoadBalancer) -> Option<&'a str> {
    let wanted = spec::frontend(topology::in_force(view, balancer));
    let mut others = topology::balancers_of(view, &topology::frontend_key(balancer));
    others.find(|other| spec::frontend(topology::in_force(view, other)) != wanted).map(Kind::name)
}

enum Wish {
    Stay,
    Become(Box<FrontendSpec>),
    Go,
}

/// A frontend changes once all of its balancers agree, and goes with the last.
fn wish(view: &View, key: &Key) -> Wish {
    let stored = view.find::<Frontend>(key.project(), key.name());
    let first = topology::balancers_of(view, key).next();
    match (stored, first.map(|it| (it, spec::frontend(topology::in_force(view, it))))) {
        (Some(frontend), _) if frontend.is_deleting() => Wish::Stay,
        (Some(_), None) => Wish::Go,
        (None, None) => Wish::Stay,
        (Some(frontend), Some((first, wanted))) if frontend.spec == wanted || dissenter(view, first).is_some() => {
            Wish::Stay
        }
        (_, Some((_, wanted))) => Wish::Become(wanted.into()),
    }
}

pub fn follow_balancers(tx: &mut Tx<'_>, key: &Key) -> Result<()> {
    match wish(tx.view(), key) {
        Wish::Stay => {}
        Wish::Go => tx.delete::<Frontend>(key.project(), key.name()),
        Wish::Become(spec) => {
            let stored = tx.get::<Frontend>(key.project(), key.name());
            let status = stored.map(|it| it.status.clone()).unwrap_or_default();
            tx.put(Frontend { status, ..Frontend::new(key.name(), *spec).in_project(key.project()) });
        }
    }
    Ok(())
}

fn parts(frontend: &Frontend) -> Result<(&DefaultNetwork, &Infrastructure)> {
    let FrontendSpec { default_network, infrastructure } = &frontend.spec;
    default_network.as_ref().zip(infrastructure.as_ref()).ok_or_else(|| Error::internal("the frontend has no spec"))
}

impl Reconciler for Frontends {
    type Kind = Frontend;

    async fn reconcile(&self, task: &Task<Frontend>) -> Result<Next> {
        let (view, key) = (task.view(), task.key.clone());
        if !matches!(wish(&view, &key), Wish::Stay) {
            return task.write(move |tx| follow_balancers(tx, &key)).await.map(|()| Next::After(LOOK_AGAIN));
        }
        let (default, infrastructure) = parts(&task.resource)?;
        let cloud = self.0.context.clouds.open(&infrastructure.cloud, task.project())?;
        let named = &infrastructure.networks;
        let resolving: Vec<_> =
            named.iter().map(|it| network::resolve(&view, &cloud, task.project(), &it.network)).collect();
        let networks = try_join_all(resolving).await?;
        let ranges = |network: &NetworkStatus| network.cidrs.iter().filter_map(|cidr| cidr.parse().ok()).collect();
        routes::refuse_overlap(
            &named.iter().map(|it| &*it.network).zip(networks.iter().map(ranges)).collect::<Vec<_>>(),
        )?;

        // The group's machines boot while the addresses are being made.
        let (placed, addressed) = tokio::join!(self.place(task, &networks[0]), async {
            let port = self.ensure_port(task, &cloud, default).await?;
            let floating = Floating { task, clouds: &self.0.context.clouds, cloud: &cloud, port_id: &port.id }
                .attach(default)
                .await?;
            task.update_status(move |status, _| status.floating_address.clone_from(&floating)).await
        });
        obstacle::worst([placed, self.complete_move(task).await, addressed])?;
        task.report_ready(None).await.map(|()| Next::Done)
    }

    /// The addresses are given back only once no machine can answer for them.
    async fn clean_up(&self, task: &Task<Frontend>) -> Result<Next> {
        let (context, frontend) = (&self.0.context, &*task.resource);
        let (default, infrastructure) = parts(frontend)?;
        let cloud = context.clouds.open_for_clean_up(&infrastructure.cloud, task)?;
        if let Some(cloud) = &cloud {
            Floating { task, clouds: &context.clouds, cloud, port_id: &frontend.status.port_id }
                .give_up(default.keep_floating_ip)
                .await?;
        }
        let view = task.view();
        for crew in topology::groups_of(frontend).filter_map(|it| Crew::find(&view, it.project(), it.name())) {
            if crew.frontends().next().is_none() {
                return obstacle::await_removal(crew.group);
            }
            let holds = |seat: &topology::Seat<'_>| frontend.status.addresses.iter().any(|it| seat.may_use(it));
            if let Some(seat) = crew.living().find(holds) {
                return Err(seat.awaited());
            }
        }
        if let Some(cloud) = &cloud {
            ports::release(context, task, cloud, PORT_SLOT).await?;
        }
        Ok(Next::Done)
    }

    fn wakes(&self, change: &Change, view: &View) -> Vec<Key> {
        let on_group =
            topology::group_of_changed_machine(change).into_iter().flat_map(|group| view.linked::<Frontend>(&group));
        let waiting = on_group.filter(|it| it.is_deleting() || !it.status.next_group.is_empty()).map(Key::of);
        waiting.chain(topology::balancers_changed(change, view).map(topology::frontend_key)).collect()
    }

    fn removed(tx: &mut Tx<'_>, resource: &Frontend) {
        crate::tombstones::leave(tx, resource);
    }
}

impl Frontends {
    async fn ensure_port(
        &self,
        task: &Task<Frontend>,
        cloud: &ProjectCloud,
        default: &DefaultNetwork,
    ) -> Result<PortStatus> {
        let known = &task.resource.status.addresses;
        let mut spec = PortSpec {
            network: default.network.clone(),
            subnet: default.subnet.clone(),
            addresses: default.addresses.clone(),
            pool: default.pool.clone(),
            ..PortSpec::default()
        };
        // If someone deletes the port, its successor has the same addresses. Where ipam has a part, it sees to that.
        if !known.is_empty() && !cloud.is_host() && spec.pool.is_empty() {
            spec.addresses.clone_from(known);
        }
        let name = format!("{:.240}-frontend", placement::purpose(&task.resource));
        let request = PortRequest {
            slot: PORT_SLOT,
            name: &name,
            spec: &spec,
            families: &default.families,
            security_group_ids: &[],
        };
        let port = ports::status(&*ports::ensure(&self.0.context, task, cloud, request).await?);
        let made = port.clone();
        let record = task.update_status(move |status, _| {
            (status.port_id, status.addresses) = (made.id.clone(), made.addresses.clone())
        });
        record.await.map(|()| port)
    }

    async fn place(&self, task: &Task<Frontend>, network: &NetworkStatus) -> Result<()> {
        let (frontend, balancing) = (task.resource.clone(), self.0.clone());
        let (default, wanted) = parts(&frontend)?;
        let families = network.cidrs.iter().map(|cidr| cidr.contains(':')).collect::<BTreeSet<_>>().len();
        let snat_pairs = if default.subnet.is_empty() { families } else { 1 };
        let pairs = spec::or(default.families.len(), spec::or(default.addresses.len(), snat_pairs)) as u32;
        let limit =
            if wanted.cloud == fairlead_cloud::HOST { ADDRESS_PAIRS } else { balancing.context.args.address_pairs };
        let room = limit.saturating_sub(snat_pairs as u32);

        let (status, wanted) = (&frontend.status, wanted.clone());
        let destination = spec::or(status.next_group.clone(), status.group.clone());
        if placement::choose(&task.view(), &frontend, &wanted, pairs, room) == Placement::Join(destination) {
            return Ok(());
        }
        let write = task.write(move |tx| {
            let (project, infrastructure) = (frontend.project(), Some(wanted.clone()));
            let group = match placement::choose(tx.view(), &frontend, &wanted, pairs, room) {
                Placement::Join(group) => group,
                Placement::Remake(name) => {
                    tx.update(project, &name, |group: &mut MachineGroup| balancing.remake(&mut group.spec, &wanted));
                    name
                }
                Placement::Found => {
                    let mut spec = MachineGroupSpec { infrastructure, ..MachineGroupSpec::default() };
                    balancing.set_defaults(&mut spec);
                    let group = placement::new_group(tx.view(), &frontend, spec);
                    tx.put(group).name().to_owned()
                }
            };
            tx.update(project, frontend.name(), |Frontend { status, .. }: &mut Frontend| {
                status.pairs = pairs;
                match status.group.is_empty() || status.group == group {
                    true => (status.group, status.next_group) = (group, String::new()),
                    false => status.next_group = group,
                }
            });
            Ok(())
        });
        write.await
    }

    /// Moves in one step, once the next group can take over, so that two groups never answer for one address.
    async fn complete_move(&self, task: &Task<Frontend>) -> Result<()> {
        let view = task.view();
        let Some(frontend) = view.find::<Frontend>(task.project(), task.key.name()) else { return Ok(()) };
        let Some(crew) = Crew::find(&view, task.project(), &frontend.status.next_group) else { return Ok(()) };
        let admitted = topology::balancers_of(&view, &task.key).map(|it| self.0.fences.admits(&crew, frontend, it));
        obstacle::worst([obstacle::of(crew.group, READY), crew.check_pairs(frontend)].into_iter().chain(admitted))?;
        let group = crew.group.name().to_owned();
        task.update_status(move |status, _| (status.group, status.next_group) = (group.clone(), String::new())).await
    }
}

impl Balancing {
    /// An edit brings the present default only where the balancer has stopped naming its own.
    fn remake(&self, spec: &mut MachineGroupSpec, wanted: &Infrastructure) {
        let kept = spec.clone();
        spec.infrastructure = Some(wanted.clone());
        self.set_defaults(spec);
        spec.default_image = spec::or(kept.default_image, spec.default_image.clone());
        spec.default_flavor = spec::or(kept.default_flavor, spec.default_flavor.clone());
        spec.control_network = kept.control_network;
    }
}
