//! How the kinds hang together: balancers share a frontend, frontends share a group, and a group
//! has members, each with its Machine.

use fairlead_proto::internal::{Frontend, Member, Pause};
use fairlead_proto::v1::{
    AgentReport, GroupNetwork, Infrastructure, LoadBalancer, LoadBalancerSpec, Machine, MachineGroup, PortSpec,
};
use fairlead_proto::{Error, Kind, READY, Result, SERVICE_OWNER};
use fairlead_store::{Change, DELETING, Key, View};

use super::obstacle;

pub fn frontend_key(balancer: &LoadBalancer) -> Key {
    let name = match balancer.spec.shared_address.as_str() {
        "" => format!("balancer.{}", balancer.name()),
        key => format!("shared.{key}"),
    };
    Key::new::<Frontend>(balancer.project(), &name)
}

/// The owner of a group's Machines, Firewall and FirewallRules.
pub fn owner(group: &str) -> String {
    format!("{SERVICE_OWNER}MachineGroup/{group}")
}

pub fn group_of_owner(owner: &str) -> Option<&str> {
    owner.strip_prefix(SERVICE_OWNER)?.strip_prefix("MachineGroup/")
}

/// The key of a resource that was made for a group, with the group's name.
pub fn parent<K: Kind>(child: &K) -> Option<(Key, String)> {
    Some((Key::of(child), group_of_owner(&child.metadata().owner)?.to_owned()))
}

/// Balancers follow the first label of their machine selector, so that a Machine's change finds them.
pub fn label_topic(project: &str, (key, value): (&String, &String)) -> Key {
    Key::topic("Label", project, &format!("{key}={value}"))
}

pub fn pause_of<'a>(view: &'a View, balancer: &LoadBalancer) -> Option<&'a Pause> {
    view.find(balancer.project(), balancer.name())
}

/// The spec that counts, which for a paused balancer is not its latest.
pub fn in_force<'a>(view: &'a View, balancer: &'a LoadBalancer) -> &'a LoadBalancerSpec {
    pause_of(view, balancer).and_then(|pause| pause.spec.held.as_ref()).unwrap_or(&balancer.spec)
}

/// None while the frontend of that name is an earlier one that is on its way out.
pub fn frontend_of<'a>(view: &'a View, balancer: &LoadBalancer) -> Option<&'a Frontend> {
    view.record(&frontend_key(balancer))?.get::<Frontend>().filter(|frontend| !frontend.is_deleting())
}

pub fn balancers_of<'a>(view: &'a View, frontend: &Key) -> impl Iterator<Item = &'a LoadBalancer> + use<'a> {
    view.linked::<LoadBalancer>(frontend).filter(|balancer| !balancer.is(DELETING))
}

pub fn groups_of(frontend: &Frontend) -> impl Iterator<Item = Key> {
    let names = [&frontend.status.group, &frontend.status.next_group];
    names.into_iter().filter(|name| !name.is_empty()).map(|name| Key::new::<MachineGroup>(frontend.project(), name))
}

pub fn names(network: &GroupNetwork, name: &str, subnet: &str) -> bool {
    network.network == name && network.subnet == subnet
}

/// A group with all that hangs on it, at one revision.
pub struct Crew<'a> {
    pub view: &'a View,
    pub group: &'a MachineGroup,
    pub infrastructure: &'a Infrastructure,
    /// Oldest first.
    pub seats: Vec<Seat<'a>>,
}

#[derive(Clone, Copy)]
pub struct Seat<'a> {
    pub member: &'a Member,
    pub machine: &'a Machine,
}

impl<'a> Crew<'a> {
    pub fn find(view: &'a View, project: &str, group: &str) -> Option<Self> {
        let group: &MachineGroup = view.find(project, group)?;
        let seat = |member: &'a Member| Some(Seat { member, machine: view.find(project, member.name())? });
        let mut seats: Vec<Seat<'a>> = view.linked::<Member>(&Key::of(group)).filter_map(seat).collect();
        seats.sort_by_key(|seat| seat.member.metadata.create_time.map(|time| (time.seconds, time.nanos)));
        Some(Self { view, group, infrastructure: group.spec.infrastructure.as_ref()?, seats })
    }

    /// Those on the group, and those that are about to move to it.
    pub fn frontends(&self) -> impl Iterator<Item = &'a Frontend> + use<'a> {
        self.view.linked::<Frontend>(&Key::of(self.group)).filter(|frontend| !frontend.is_deleting())
    }

    pub fn balancers(&self) -> impl Iterator<Item = (&'a Frontend, &'a LoadBalancer)> + use<'a> {
        let view = self.view;
        self.frontends().flat_map(move |frontend| balancers_of(view, &Key::of(frontend)).map(move |it| (frontend, it)))
    }

    pub fn living(&self) -> impl Iterator<Item = Seat<'a>> {
        self.seats.iter().copied().filter(Seat::lives)
    }

    /// A machine that fell silent while active still says so, and so does the peer that took over.
    pub fn active(&self) -> Option<Seat<'a>> {
        let claimants = self.living().filter(|seat| seat.report().is_some_and(|report| report.active));
        claimants.max_by_key(|seat| seat.member.metadata.revision)
    }

    pub fn network(&self, port: &PortSpec) -> Option<&'a GroupNetwork> {
        self.group.status.networks.iter().find(|network| names(network, &port.network, &port.subnet))
    }

    /// Ok once the cloud lets every machine use the frontend's addresses.
    pub fn check_pairs(&self, frontend: &Frontend) -> Result<()> {
        obstacle::worst(self.living().filter(|seat| !seat.may_carry(frontend)).map(|seat| Err(seat.awaited())))
    }

    pub fn is_paused(&self) -> bool {
        self.balancers().any(|(_, balancer)| pause_of(self.view, balancer).is_some())
    }
}

impl<'a> Seat<'a> {
    pub fn name(&self) -> &'a str {
        self.member.name()
    }

    pub fn report(&self) -> Option<&'a AgentReport> {
        self.member.status.report.as_ref()
    }

    /// The cloud's word for a server that does not run and will not.
    pub fn cloud_verdict(&self) -> Option<&'a str> {
        Some(self.machine.status.state.as_str()).filter(|state| ["Stopped", "Failed", "Gone"].contains(state))
    }

    pub fn lives(&self) -> bool {
        self.member.spec.death.is_empty() && !self.machine.is_deleting() && self.cloud_verdict().is_none()
    }

    pub fn addresses(&self) -> impl Iterator<Item = &'a String> + use<'a> {
        self.machine.status.ports.iter().flat_map(|port| &port.addresses)
    }

    /// Whether the cloud lets the machine send from `address` on the default network.
    pub fn may_use(&self, address: &str) -> bool {
        let allowed = self.machine.status.ports.first().map_or(&[][..], |port| &port.allowed_addresses);
        allowed.iter().any(|pair| pair.split('/').next() == Some(address))
    }

    /// Why the machine's ports are not as its spec says yet.
    pub fn awaited(&self) -> Error {
        obstacle::of(self.machine, READY)
            .err()
            .unwrap_or_else(|| obstacle::pending(format!("the ports of {}", self.name())))
    }

    pub fn may_carry(&self, frontend: &Frontend) -> bool {
        let addresses = &frontend.status.addresses;
        !addresses.is_empty() && addresses.iter().all(|address| self.may_use(address))
    }
}

/// The group whose own machines changed, or what they report.
pub fn group_of_changed_machine(change: &Change) -> Option<Key> {
    let of_member = change.both::<Member>().map(|member| member.spec.group.as_str());
    let of_machine = change.both::<Machine>().filter_map(|machine| group_of_owner(&machine.metadata.owner));
    of_member.chain(of_machine).next().map(|group| Key::new::<MachineGroup>(change.key.project(), group))
}

/// The balancers whose spec in force, or whose selected Machines, changed.
pub fn balancers_changed<'a>(change: &'a Change, view: &'a View) -> impl Iterator<Item = &'a LoadBalancer> {
    let project = change.key.project();
    let version = |balancer: &'a LoadBalancer| (&balancer.metadata.etag, balancer.is(DELETING));
    let edited = change.before().map(version) != change.after().map(version);
    let labels = change.both::<Machine>().flat_map(|machine| &machine.metadata.labels);
    let selecting = labels.flat_map(move |label| view.linked::<LoadBalancer>(&label_topic(project, label)));
    let paused = change.both::<Pause>().filter_map(move |pause| view.find(project, pause.name()));
    change.both().filter(move |_| edited).chain(selecting).chain(paused)
}

/// The groups whose configuration a change may alter.
pub fn groups_changed(change: &Change, view: &View) -> Vec<Key> {
    let balancers = balancers_changed(change, view).filter_map(|balancer| frontend_of(view, balancer));
    let frontends = change.both::<Frontend>().chain(balancers).flat_map(groups_of);
    change.both::<MachineGroup>().map(Key::of).chain(group_of_changed_machine(change)).chain(frontends).collect()
}
