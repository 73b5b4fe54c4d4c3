//! What an operator can ask for on a bad night: a failover, a replacement, a pause and a roll.

use fairlead_proto::internal::{Member, MemberSpec, Pause, PauseSpec};
use fairlead_proto::v1::{
    FailoverRequest, FailoverResponse, LoadBalancer, MachineGroup, ReplaceRequest, RollRequest,
    SetBalancerPausedRequest, SetBalancerPausedResponse, load_balancer_service, machine_group_service,
};
use fairlead_proto::{Error, Kind, Result};
use fairlead_rpc::{Caller, Router};
use fairlead_store::{DELETING, Key, Link, Stored, View};

use super::Balancing;
use super::group::record;
use super::topology::{self, Crew};

pub struct Pauses;

impl Stored for Pauses {
    type Kind = Pause;

    fn links(pause: &Pause) -> Vec<Link> {
        vec![Link::uses(Key::new::<LoadBalancer>(pause.project(), pause.name()))]
    }
}

pub fn route(balancing: &Balancing, router: &mut Router) {
    router.unary(load_balancer_service::FAILOVER, balancing, failover);
    router.unary(load_balancer_service::SET_PAUSED, balancing, set_paused);
    router.unary(machine_group_service::REPLACE, balancing, replace);
    router.unary(machine_group_service::ROLL, balancing, roll);
}

fn named<'a, K: Kind>(view: &'a View, key: &Key) -> Result<&'a K> {
    view.find(key.project(), key.name()).ok_or_else(|| Error::not_found(K::KIND, key.name()))
}

async fn failover(balancing: Balancing, caller: Caller, request: FailoverRequest) -> Result<FailoverResponse> {
    let key = Key::named::<LoadBalancer>(&caller, "name", &request.name)?;
    let write = balancing.context.store.write(move |tx| {
        let view = tx.view().clone();
        let frontend = topology::frontend_of(&view, named(&view, &key)?);
        let crew = frontend.and_then(|frontend| Crew::find(&view, key.project(), &frontend.status.group));
        let no_active = || Error::blocked("NoMachine", "the balancer has no active machine");
        let (active, crew) = crew.and_then(|crew| Some((crew.active()?.name(), crew))).ok_or_else(no_active)?;
        let mut standbys = crew.living().filter(|seat| seat.name() != active && seat.member.spec.retire_time.is_none());
        if !standbys.any(|seat| seat.report().is_some_and(|report| report.ready)) {
            return Err(Error::blocked("NoStandby", format!("no machine is ready to take over from {active}")));
        }
        if view.is_restored() {
            return Err(Error::blocked("Restored", "agents take no orders until `fairlead resume`"));
        }
        tx.update(key.project(), crew.group.name(), |group: &mut MachineGroup| {
            group.status.handovers += 1;
            record(&mut group.status, "FailoverAsked", format!("an operator asked {active} to hand over"));
        });
        Ok(FailoverResponse { machine: active.to_owned() })
    });
    write.await
}

async fn set_paused(
    balancing: Balancing,
    caller: Caller,
    request: SetBalancerPausedRequest,
) -> Result<SetBalancerPausedResponse> {
    let key = Key::named::<LoadBalancer>(&caller, "name", &request.name)?;
    let write = balancing.context.store.write(move |tx| {
        let balancer: &LoadBalancer = named(tx.view(), &key)?;
        if balancer.is(DELETING) {
            return Err(Error::blocked("BeingDeleted", format!("{:?} is being deleted", key.name())));
        }
        let held = Some(topology::in_force(tx.view(), balancer).clone());
        let pause = Pause::new(key.name(), PauseSpec { held }).in_project(key.project());
        match request.paused {
            true => drop(tx.put(pause)),
            false => tx.remove(&Key::of(&pause)),
        }
        Ok(SetBalancerPausedResponse {})
    });
    write.await
}

async fn replace(balancing: Balancing, caller: Caller, request: ReplaceRequest) -> Result<MachineGroup> {
    let key = Key::named::<Member>(&caller, "machine", &request.machine)?;
    let write = balancing.context.store.write(move |tx| {
        let (project, machine) = (key.project(), key.name());
        let unknown = || Error::not_found("A balancer's machine", machine);
        let MemberSpec { group, condemned, .. } = tx.get::<Member>(project, machine).ok_or_else(unknown)?.spec.clone();
        tx.update(project, machine, |member: &mut Member| member.spec.condemned = true);
        let group =
            tx.update(project, &group, |group: &mut MachineGroup| group.spec.replacements += u32::from(!condemned));
        group.as_deref().cloned().ok_or_else(unknown)
    });
    write.await
}

async fn roll(balancing: Balancing, caller: Caller, request: RollRequest) -> Result<MachineGroup> {
    let key = Key::named::<MachineGroup>(&caller, "name", &request.name)?;
    let store = balancing.context.store.clone();
    let write = store.write(move |tx| {
        let group =
            tx.update(key.project(), key.name(), |group: &mut MachineGroup| balancing.set_defaults(&mut group.spec));
        group.as_deref().cloned().ok_or_else(|| Error::not_found(MachineGroup::KIND, key.name()))
    });
    write.await
}
