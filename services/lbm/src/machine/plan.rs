//! What a Machine's spec asks of the cloud, and what to do about its server.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use fairlead_cloud::{Held, ObjectExt};
use fairlead_proto::internal::{Object, ServerState};
use fairlead_proto::v1::{Machine, MachineSpec, MachineStatus, PortSpec};
use fairlead_proto::{Conditions, Error, Kind, SERVICE_OWNER, Timestamp, age};

use crate::firewalls;

pub(super) const SERVER_SLOT: &str = "server";
/// True from a failed boot until the next try.
const BOOT_FAILED: &str = "BootFailed";
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(600);
const NEWBORN: Duration = Duration::from_secs(120);

pub(super) fn port_slot(index: usize) -> String {
    format!("port-{index}")
}

pub(super) fn trunk_slot(index: usize) -> String {
    format!("trunk-{index}")
}

pub(super) fn subport_slot(index: usize, vlan: u32) -> String {
    format!("subport-{index}-{vlan}")
}

/// Whether the slot is that of a subport which the spec no longer has.
pub(super) fn is_dropped(spec: &MachineSpec, slot: &str) -> bool {
    let has = |(index, port): (usize, &PortSpec)| port.subports.iter().any(|it| subport_slot(index, it.vlan) == slot);
    slot.starts_with("subport-") && !spec.ports.iter().enumerate().any(has)
}

pub(super) fn suffix(index: usize, port: &PortSpec) -> String {
    if port.name_suffix.is_empty() { index.to_string() } else { port.name_suffix.clone() }
}

/// A very long machine name is cut, to leave room for the suffix and a VLAN.
pub(super) fn port_name(machine: &Machine, index: usize) -> String {
    format!("{:.180}-{}", machine.name(), suffix(index, &machine.spec.ports[index]))
}

pub(super) fn is_trunked(machine: &MachineSpec, port: &PortSpec) -> bool {
    port.trunk.unwrap_or(machine.trunk)
}

/// The Firewalls of a port and its subports.
pub(super) fn firewalls(machine: &MachineSpec, port: &PortSpec) -> BTreeSet<String> {
    match port.port_security {
        Some(false) => BTreeSet::new(),
        _ if machine.firewalls.is_empty() && port.firewalls.is_empty() => [firewalls::fallback(&machine.cloud)].into(),
        _ => machine.firewalls.iter().chain(&port.firewalls).cloned().collect(),
    }
}

/// A service replaces its machines itself, and must see what became of each.
fn mends_itself(machine: &Machine) -> bool {
    !machine.metadata.owner.starts_with(SERVICE_OWNER)
}

/// A create that lands late can give Nova two servers for the same ports, and deleting the surplus one takes the ports
/// from both. That shows within moments of the first boot, when the server has nothing to lose and is best made again.
pub(super) fn is_disposable(machine: &Machine, server: &Held) -> bool {
    let newborn = age(machine.status.boot_time).is_some_and(|age| age < NEWBORN);
    mends_itself(machine) && (newborn || has_just_booted(&machine.status, server))
}

pub(super) fn has_run(status: &MachineStatus, server: &Object) -> bool {
    status.id == server.id && status.boot_time.is_some()
}

/// The server runs, and the status does not say so yet.
pub(super) fn has_just_booted(status: &MachineStatus, server: &Held) -> bool {
    matches!(server, Held::Is(it) if it.server().state() == ServerState::Running && !has_run(status, it))
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Create,
    /// Delete a server that never ran, then create another.
    Retry,
    Keep,
    RetryAfter(Duration),
}

pub(super) fn step(machine: &Machine, status: &MachineStatus, server: &Held, now: SystemTime) -> Step {
    let failed_at = status.condition(BOOT_FAILED).filter(|it| it.is_true()).and_then(|it| it.last_transition_time);
    match (server, failed_at.and_then(|time| SystemTime::try_from(time).ok())) {
        (Held::Nothing, _) => Step::Create,
        _ if !mends_itself(machine) => Step::Keep,
        (Held::Gone(_), _) => Step::Create,
        (Held::Is(server), Some(time)) if server.id == status.id && server.server().state() == ServerState::Failed => {
            let pause = FIRST_RETRY.saturating_mul(2_u32.saturating_pow(status.failed_boots.saturating_sub(1)));
            (time + pause.min(LAST_RETRY)).duration_since(now).map_or(Step::Retry, Step::RetryAfter)
        }
        _ => Step::Keep,
    }
}

/// Writes what the cloud says of the server into the status, and returns why that is not ready.
pub(super) fn observe(status: &mut MachineStatus, generation: i64, server: &Held, now: Timestamp) -> Option<Error> {
    let server = match server {
        Held::Is(server) => server,
        Held::Nothing => return Some(Error::blocked("Building", "the server is about to be made")),
        Held::Gone(id) => {
            "Gone".clone_into(&mut status.state);
            return Some(Error::blocked("Gone", format!("server {id} was deleted in the cloud")));
        }
    };
    if status.id != server.id {
        (status.id, status.boot_time) = (server.id.clone(), None);
        status.remove_condition(BOOT_FAILED);
    }
    let fault = &server.server().fault;
    let (state, message) = match server.server().state() {
        ServerState::Running => ("Running", String::new()),
        ServerState::Building | ServerState::Unspecified => ("Building", "the cloud is building the server".to_owned()),
        ServerState::Stopped | ServerState::Deleting => ("Stopped", "the server is not running".to_owned()),
        ServerState::Failed => ("Failed", format!("the server failed: {fault}")),
    };
    state.clone_into(&mut status.state);
    if state == "Running" || state == "Stopped" {
        (status.boot_time, status.failed_boots) = (status.boot_time.or(Some(now)), 0);
        status.remove_condition(BOOT_FAILED);
    } else if state == "Failed" && status.boot_time.is_none() {
        status.failed_boots += u32::from(status.condition(BOOT_FAILED).is_none());
        status.set_condition(BOOT_FAILED, generation, true, "Failed", fault);
    }
    (state != "Running").then(|| Error::blocked(state, message))
}

#[cfg(test)]
mod tests {
    use fairlead_cloud::object;
    use fairlead_proto::internal::object::Body;
    use fairlead_proto::internal::{Object, Server};

    use super::*;

    fn server(id: &str, state: ServerState) -> Held {
        let server = Server { state: state.into(), ..Server::default() };
        Held::Is(Object { id: id.into(), ..object("web", Body::Server(server)) }.into())
    }

    /// The step that follows, `later` seconds after these sights.
    fn after(owner: &str, sights: &[Held], later: u64) -> Step {
        let mut machine = Machine::new("web", MachineSpec::default()).owned_by(owner);
        sights.iter().for_each(|it| _ = observe(&mut machine.status, 1, it, fairlead_proto::now()));
        step(&machine, &machine.status, sights.last().unwrap(), SystemTime::now() + Duration::from_secs(later))
    }

    #[test]
    fn failed_boots_are_tried_again_ever_more_slowly() {
        let failed = |id| server(id, ServerState::Failed);
        assert_eq!(after("", &[failed("a"), failed("a"), failed("a")], 3), Step::Retry);
        let sights = ["a", "b", "c", "d", "e", "f", "g", "h"].map(failed);
        assert!(matches!(after("", &sights, 3), Step::RetryAfter(_)));
        assert_eq!(after("", &sights, 600), Step::Retry);
    }

    #[test]
    fn a_server_that_has_run_is_never_deleted_for_failing() {
        assert_eq!(after("", &[server("a", ServerState::Running), server("a", ServerState::Failed)], 9999), Step::Keep);
    }

    #[test]
    fn only_a_users_machine_gets_a_new_server() {
        assert_eq!(after("", &[Held::Gone("a".into())], 0), Step::Create);
        assert_eq!(after("fairlead:group", &[Held::Gone("a".into())], 0), Step::Keep);
        assert_eq!(after("fairlead:group", &[server("a", ServerState::Failed)], 9999), Step::Keep);
    }
}
