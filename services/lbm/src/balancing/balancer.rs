//! The LoadBalancer kind. Its reconciler only keeps the status: frontends and groups do the work.

use fairlead_proto::internal::Frontend;
use fairlead_proto::v1::{Listener, LoadBalancer, LoadBalancerSpec, MachineGroup, Network};
use fairlead_proto::{Error, Kind, Result, fields};
use fairlead_store::{Admission, Change, Key, Link, Next, Reconciler, Rules, Stored, Task, Tx, View};

use super::topology::{self, Crew};
use super::{Balancing, fence, frontend, obstacle, routes, spec, status};

pub struct Balancers(pub Balancing);

impl Stored for Balancers {
    type Kind = LoadBalancer;

    fn links(balancer: &LoadBalancer) -> Vec<Link> {
        let project = balancer.project();
        let label = balancer.spec.machine_selector.first_key_value().map(|label| topology::label_topic(project, label));
        let followed = [topology::frontend_key(balancer), fence::topic(project, &balancer.status.group)];
        let networks = spec::networks(&balancer.spec).into_iter().map(|it| Key::new::<Network>(project, &it.network));
        followed.into_iter().chain(label).map(Link::follows).chain(networks.map(Link::uses)).collect()
    }
}

impl Rules for Balancers {
    fn admit(tx: &mut Tx<'_>, admission: &mut Admission<'_, LoadBalancer>, new: &mut LoadBalancer) -> Result<()> {
        admission.caller.settle_cloud(&mut new.spec.cloud, admission.old.map(|old| old.spec.cloud.as_str()))?;
        spec::canonicalise(&mut new.spec)?;
        match admission.old {
            Some(old) if old.spec == new.spec => return Ok(()),
            Some(old) => spec::check_edit(&old.spec, &new.spec)?,
            None => {}
        }
        check_networks(tx.view(), new)?;
        check_shared_address(tx.view(), new, admission.old.is_none())?;
        // In the same commit, so that a deletion right after an edit finds the frontend edited.
        tx.put(new.clone());
        frontend::follow_balancers(tx, &topology::frontend_key(new))
    }
}

/// As far as they are Networks that exist. The frontend checks the rest once it knows them.
fn check_networks(view: &View, balancer: &LoadBalancer) -> Result<()> {
    let named = spec::networks(&balancer.spec);
    let mut ranges = Vec::new();
    for network in named.iter().filter_map(|it| view.find::<Network>(balancer.project(), &it.network)) {
        if network.spec.cloud != balancer.spec.cloud {
            let message = format!("network {:?} is in cloud {:?}", network.name(), network.spec.cloud);
            return Err(Error::invalid("spec.cloud", message));
        }
        let cidrs = network.spec.cidrs.iter().chain(&network.status.cidrs);
        ranges.push((network.name(), cidrs.filter_map(|cidr| fields::cidr("", cidr).ok()).collect()));
    }
    routes::refuse_overlap(&ranges)
}

fn check_shared_address(view: &View, new: &LoadBalancer, joins: bool) -> Result<()> {
    let key = &new.spec.shared_address;
    for other in topology::balancers_of(view, &topology::frontend_key(new)).filter(|other| other.name() != new.name()) {
        let held: [&LoadBalancerSpec; 2] = [&other.spec, topology::in_force(view, other)];
        let same_port = |a: &Listener, b: &Listener| a.port == b.port && a.protocol == b.protocol;
        let taken = |listener: &Listener| held.iter().flat_map(|it| &it.listeners).any(|it| same_port(it, listener));
        if let Some((index, Listener { protocol, port, .. })) =
            new.spec.listeners.iter().enumerate().find(|(_, it)| taken(it))
        {
            let message = format!("{protocol} port {port} of the shared address {key:?} belongs to {:?}", other.name());
            return Err(Error::conflict("PortTaken", message).at(format!("spec.listeners[{index}].port")));
        }
        if joins && spec::frontend(&other.spec) != spec::frontend(&new.spec) {
            let message =
                format!("to share the address of {:?}, use the same networks, share key and machines", other.name());
            return Err(Error::conflict("SharedAddress", message).at("spec.sharedAddress"));
        }
    }
    Ok(())
}

impl Reconciler for Balancers {
    type Kind = LoadBalancer;

    async fn reconcile(&self, task: &Task<LoadBalancer>) -> Result<Next> {
        let key = topology::frontend_key(&task.resource);
        if task.view().record(&key).is_none() {
            // The one of this name that was being deleted when the balancer came has gone.
            task.write(move |tx| frontend::follow_balancers(tx, &key)).await?;
        }
        let view = task.view();
        let Some(balancer) = view.find(task.project(), task.key.name()) else { return Ok(Next::Done) };
        let status = status::evaluate(&view, &self.0.fences, balancer);
        task.update_status(move |stored, _| stored.clone_from(&status)).await?;
        Ok(Next::Done)
    }

    /// The last balancer of a frontend stays until that is gone, so that a finished deletion has left nothing behind.
    async fn clean_up(&self, task: &Task<LoadBalancer>) -> Result<Next> {
        let (view, key) = (task.view(), topology::frontend_key(&task.resource));
        let Some(frontend) = view.record(&key).and_then(|record| record.get::<Frontend>()) else {
            return Ok(Next::Done);
        };
        if !frontend.is_deleting() && topology::balancers_of(&view, &key).next().is_some() {
            return Ok(Next::Done);
        }
        obstacle::await_removal(frontend)
    }

    fn wakes(&self, change: &Change, view: &View) -> Vec<Key> {
        let crews = change.both::<MachineGroup>().map(Key::of).chain(topology::group_of_changed_machine(change));
        let crews = crews.take(1).filter_map(|group| Crew::find(view, group.project(), group.name()));
        let carried = crews.flat_map(|crew| crew.balancers()).map(|(_, balancer)| balancer);
        carried.chain(topology::balancers_changed(change, view)).map(Key::of).collect()
    }
}
