//! Reads a group's machines for the planner, and writes its steps to the store.

use std::time::Duration;

use fairlead_cloud::HOST;
use fairlead_proto::internal::{Member, MemberSpec};
use fairlead_proto::v1::{
    AdditionalNetwork, AddressPair, Event, Machine, MachineGroup, MachineGroupStatus, MachineSpec, PortSpec, RollCall,
};
use fairlead_proto::{Error, Kind, READY, Result, age};
use fairlead_rpc::Caller;
use fairlead_store::{Key, Link, Stored, Tx, View};

use super::equipment;
use super::plan::{Observed, Report, Situation, Step};
use crate::balancing::spec::or;
use crate::balancing::topology::{self, Crew, Seat};
use crate::balancing::{config, obstacle, placement};
use crate::context::Context;
use crate::machine::Machines;

const EVENTS_KEPT: usize = 20;
const FIRST_BACKOFF: Duration = Duration::from_secs(5);
/// The longest wait between replacements, and how long a group must go without a death to start afresh.
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);
/// When many machines die together the cause is seldom theirs, so only this many boot in their place at a time.
const REPLACEMENTS_AT_ONCE: usize = 5;
pub const DIED: &str = "MachineDied";

pub struct Members;

impl Stored for Members {
    type Kind = Member;

    fn links(member: &Member) -> Vec<Link> {
        vec![Link::follows(Key::new::<MachineGroup>(member.project(), &member.spec.group))]
    }
}

pub fn record(status: &mut MachineGroupStatus, reason: &str, message: String) {
    tracing::info!(reason, "{message}");
    status.events.push(Event { time: Some(fairlead_proto::now()), reason: reason.to_owned(), message });
    status.events.drain(..status.events.len().saturating_sub(EVENTS_KEPT));
}

/// What new machines are made from, but for their zone and address pairs.
fn template(crew: &Crew<'_>) -> MachineSpec {
    let (group, infrastructure) = (crew.group, crew.infrastructure);
    let port = |AdditionalNetwork { network, subnet }| PortSpec { network, subnet, ..PortSpec::default() };
    let ports = equipment::attachments(group).into_iter().map(port).collect();
    MachineSpec {
        cloud: infrastructure.cloud.clone(),
        image: or(infrastructure.image.clone(), group.spec.default_image.clone()),
        flavor: or(infrastructure.flavor.clone(), group.spec.default_flavor.clone()),
        key_pair: infrastructure.ssh.as_ref().map(|ssh| ssh.key_pair.clone()).unwrap_or_default(),
        server_group: group.status.server_group_id.clone(),
        firewalls: vec![group.name().to_owned()],
        ports,
        ..MachineSpec::default()
    }
}

/// Names what the operator or the user has yet to supply, before anything is made.
pub fn check_template(context: &Context, group: &MachineGroup) -> Result<()> {
    let Some(wanted) = group.spec.infrastructure.as_ref().filter(|it| it.cloud != HOST) else { return Ok(()) };
    let spec = &group.spec;
    for (what, own, default) in
        [("image", &wanted.image, &spec.default_image), ("flavor", &wanted.flavor, &spec.default_flavor)]
    {
        if own.is_empty() && default.is_empty() {
            let message = format!("set spec.{what}, or start lbm with --default-{what} and run `fairlead roll`");
            return Err(Error::blocked("Unconfigured", message));
        }
    }
    crate::balancing::agents::gateway(context, &wanted.cloud).map(drop)
}

pub fn observe(crew: &Crew<'_>) -> Vec<Observed> {
    let (template, zones) = (template(crew), &crew.infrastructure.zones);
    let called = crew.group.status.roll_call.map_or(0, |call| call.generation);
    let observe = |seat: &Seat<'_>| {
        let mut made_from = seat.machine.spec.clone();
        let zone = std::mem::take(&mut made_from.zone);
        made_from.ports.iter_mut().for_each(|port| port.allowed_address_pairs.clear());
        Observed {
            name: seat.name().to_owned(),
            outdated: made_from != template || !(zones.is_empty() || zones.contains(&zone)),
            condemned: seat.member.spec.condemned,
            dead: !seat.member.spec.death.is_empty(),
            deleting: seat.machine.is_deleting(),
            retiring_for: age(seat.member.spec.retire_time),
            cloud_verdict: seat.cloud_verdict().map(str::to_lowercase),
            report: seat.report().map(|report| Report {
                active: report.active,
                ready: report.ready,
                drained: report.drained,
                answered: report.generation >= called,
                silent_peers: report.silent_peers.clone(),
            }),
        }
    };
    crew.seats.iter().map(observe).collect()
}

pub fn situation<'a>(crew: &Crew<'_>, machines: &'a [Observed]) -> Situation<'a> {
    let status = &crew.group.status;
    let backoff = FIRST_BACKOFF.saturating_mul((1 << status.deaths.min(16)) / 4).min(LONGEST_BACKOFF);
    let rested = age(status.last_death_time).is_none_or(|age| age >= backoff);
    let crowded = || machines.iter().any(|it| it.dead) && replacements_under_way(crew.view) >= REPLACEMENTS_AT_ONCE;
    Situation {
        machines,
        replicas: crew.infrastructure.replicas as usize,
        roll_call: age(status.roll_call.and_then(|call| call.time)),
        may_create: rested && !crowded(),
    }
}

fn replacements_under_way(view: &View) -> usize {
    let booting =
        |member: &&Member| member.status.report.is_none() && age(member.metadata.create_time) < Some(LONGEST_BACKOFF);
    let replaces = |member: &&Member| {
        let group = Key::new::<MachineGroup>(member.project(), &member.spec.group);
        view.linked::<Member>(&group).any(|peer| !peer.spec.death.is_empty())
    };
    view.list::<Member>("").filter(booting).filter(replaces).count()
}

/// The machine's spec with exactly the address pairs that it needs.
fn with_pairs(crew: &Crew<'_>, mut spec: MachineSpec) -> MachineSpec {
    for (index, port) in spec.ports.iter_mut().enumerate() {
        let network = crew.network(port);
        let frontends = crew.frontends().filter(|_| index == 0).flat_map(|frontend| &frontend.status.addresses);
        let addresses = network.into_iter().flat_map(|network| &network.snat_addresses).chain(frontends);
        port.allowed_address_pairs =
            addresses.map(|it| AddressPair { address: it.clone(), mac: String::new() }).collect();
    }
    spec
}

/// All that is to be written for a group's machines.
pub struct Work {
    steps: Vec<Step>,
    /// Machines whose address pairs change.
    repaired: Vec<Machine>,
    /// Members whose Machines are gone.
    vacated: Vec<Key>,
}

impl Work {
    /// Without `equipped`, the group's networks and server group are not those of its spec yet, and no machine comes or goes.
    pub fn of(crew: &Crew<'_>, equipped: bool) -> Self {
        let (view, project) = (crew.view, crew.group.project());
        let mut steps = Vec::new();
        if equipped && !crew.is_paused() {
            steps = situation(crew, &observe(crew)).plan();
        }
        // Reports that came back with a restored database say nothing of today.
        if crew.group.status.roll_call.map_or(0, |call| config::epoch_of(call.generation)) != view.mode().epoch {
            steps = vec![Step::CallRoll];
        }
        let repair = |seat: &Seat<'_>| {
            let spec = with_pairs(crew, seat.machine.spec.clone());
            (spec != seat.machine.spec && !seat.machine.is_deleting()).then(|| Machine { spec, ..seat.machine.clone() })
        };
        let vacant = |member: &&Member| view.find::<Machine>(project, member.name()).is_none();
        let vacated = view.linked::<Member>(&Key::of(crew.group)).filter(vacant).map(Key::of).collect();
        Self { steps, repaired: crew.seats.iter().filter_map(repair).collect(), vacated }
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.repaired.is_empty() && self.vacated.is_empty()
    }

    pub fn write(self, tx: &mut Tx<'_>, project: &str, group: &str) -> Result<()> {
        self.vacated.iter().for_each(|member| tx.remove(member));
        self.repaired.into_iter().for_each(|machine| drop(tx.put(machine)));
        self.steps.into_iter().try_for_each(|step| take(tx, project, group, step))
    }
}

fn take(tx: &mut Tx<'_>, project: &str, group: &str, step: Step) -> Result<()> {
    let now = Some(tx.now());
    let (reason, message) = match step {
        Step::CallRoll => {
            let call = RollCall { generation: config::generation(tx.view(), tx.view().revision() + 1), time: now };
            tx.update(project, group, |group: &mut MachineGroup| group.status.roll_call = Some(call));
            return Ok(());
        }
        Step::DeclareDead { machine, evidence } => {
            tx.update(project, &machine, |member: &mut Member| member.spec.death.clone_from(&evidence));
            tx.update(project, group, |MachineGroup { status, .. }: &mut MachineGroup| {
                let in_a_row = age(status.last_death_time).is_some_and(|age| age < LONGEST_BACKOFF * 2);
                (status.deaths, status.last_death_time) = (if in_a_row { status.deaths + 1 } else { 1 }, now);
            });
            let fault = tx.get::<Machine>(project, &machine).and_then(|it| obstacle::of(&*it, READY).err());
            (DIED, format!("{machine} is dead: {evidence}{}", fault.map(|it| format!(" ({it})")).unwrap_or_default()))
        }
        Step::Create { reason } => ("MachineCreated", format!("made {} {reason}", create(tx, project, group)?)),
        Step::Retire { machine, reason } => {
            tx.update(project, &machine, |member: &mut Member| member.spec.retire_time = now);
            ("MachineRetiring", format!("retiring {machine}: {reason}"))
        }
        Step::Delete { machine, reason } => {
            tx.delete::<Machine>(project, &machine);
            ("MachineDeleted", format!("deleting {machine}: {reason}"))
        }
    };
    tx.update(project, group, |group: &mut MachineGroup| record(&mut group.status, reason, message));
    Ok(())
}

/// In the zone that has the fewest of the machines that stay.
fn create(tx: &mut Tx<'_>, project: &str, group: &str) -> Result<String> {
    let view = tx.view().clone();
    let crew = Crew::find(&view, project, group).expect("the step was planned from this view");
    let observed = observe(&crew);
    let staying = || crew.seats.iter().zip(&observed).filter(|(_, it)| it.is_wanted());
    let zones = crew.infrastructure.zones.iter();
    let zone = zones.min_by_key(|zone| staying().filter(|(seat, _)| seat.machine.spec.zone == **zone).count());
    let spec = MachineSpec { zone: zone.cloned().unwrap_or_default(), ..template(&crew) };

    let name = placement::free_name::<Machine>(&view, project, group);
    let machine = Machine::new(&name, spec).owned_by(topology::owner(group)).labelled("fairlead.dev/group", group);
    tx.apply::<Machines>(&Caller::service(project), machine, false)?;
    // The operator may allow a group more pairs than a user's Machine.
    tx.update(project, &name, |machine: &mut Machine| machine.spec = with_pairs(&crew, machine.spec.clone()));
    tx.put(Member::new(&name, MemberSpec { group: group.to_owned(), ..MemberSpec::default() }).in_project(project));
    Ok(name)
}
