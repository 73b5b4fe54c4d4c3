//! A group's conditions. Once all machines of a spec have been ready, trouble makes it Degraded and no longer not Ready.

use fairlead_proto::v1::MachineGroupStatus;
use fairlead_proto::{Conditions, Error, Kind, READY, Result};

use super::members::{self, DIED};
use super::plan::{GRACE, Observed, Situation};
use crate::balancing::PROVISIONED;
use crate::balancing::obstacle::{self, pending};
use crate::balancing::topology::Crew;

pub struct Assessment {
    provisioned: Result<()>,
    ready: Result<()>,
    trouble: Option<Error>,
    balancers: Vec<String>,
    active: String,
    /// Whether time alone may change the plan.
    pub waiting: bool,
}

impl Assessment {
    /// `resources` says how the group's own ports, server group and firewall stand.
    pub fn of(crew: &Crew<'_>, resources: Result<()>) -> Self {
        let machines = members::observe(crew);
        let situation = members::situation(crew, &machines);
        let wanted = || crew.seats.iter().zip(&machines).filter(|(_, it)| it.is_wanted());

        let built = wanted().map(|(seat, _)| obstacle::of(seat.machine, READY));
        let enough = if wanted().count() >= situation.replicas { Ok(()) } else { Err(shortage(crew)) };
        let provisioned = obstacle::worst([resources].into_iter().chain(built).chain([enough]));

        let unready = wanted().find(|(_, it)| !it.says(|report| report.ready)).map(|(seat, it)| match it.report {
            None => format!("{} to enrol", seat.name()),
            Some(_) => format!("{} to be ready", seat.name()),
        });
        let leaving = machines.iter().find(|it| !it.is_wanted() || machines.len() > situation.replicas);
        let waited_for = unready.or(leaving.map(|_| "an old machine to go".to_owned()));
        let ready = provisioned.clone().and(waited_for.map_or(Ok(()), |it| Err(pending(it))));

        let failure = ready.clone().err().filter(|error| !obstacle::is_pending(error) && crew.group.is_ready());
        let placed = crew.balancers().filter(|(frontend, _)| frontend.status.group == crew.group.name());
        Self {
            provisioned,
            ready,
            trouble: failure.or_else(|| trouble(crew, &situation)),
            balancers: placed.map(|(_, balancer)| balancer.name().to_owned()).collect(),
            active: crew.active().map(|seat| seat.name().to_owned()).unwrap_or_default(),
            waiting: situation.is_waiting(),
        }
    }

    pub fn write(&self, status: &mut MachineGroupStatus, generation: i64) {
        for (name, result) in [(PROVISIONED, &self.provisioned), (READY, &self.ready)] {
            if !status.condition(name).is_some_and(|it| it.is_true() && it.observed_generation >= generation) {
                status.report(name, generation, result.as_ref().err());
            }
        }
        obstacle::degrade(status, generation, self.trouble.clone());
        status.balancers.clone_from(&self.balancers);
        if self.is_failover(status) {
            members::record(status, "Failover", format!("{} took over from {}", self.active, status.active));
        }
        if !self.active.is_empty() {
            status.active.clone_from(&self.active);
        }
    }

    pub fn is_failover(&self, before: &MachineGroupStatus) -> bool {
        !self.active.is_empty() && !before.active.is_empty() && before.active != self.active
    }
}

/// Why there are too few machines.
fn shortage(crew: &Crew<'_>) -> Error {
    let status = &crew.group.status;
    match status.events.iter().rfind(|event| event.reason == DIED).filter(|_| status.deaths > 1) {
        _ if crew.is_paused() => Error::blocked("Paused", "no machine is made while one of its balancers is paused"),
        Some(death)
            if crew.seats.iter().all(|seat| seat.lives() && seat.report().is_some()) && !crew.group.is_ready() =>
        {
            Error::blocked(DIED, &death.message)
        }
        _ => pending("new machines"),
    }
}

fn trouble(crew: &Crew<'_>, situation: &Situation<'_>) -> Option<Error> {
    let dead = crew.seats.iter().find(|seat| !seat.member.spec.death.is_empty());
    let dead = dead.map(|seat| Error::blocked(DIED, format!("{} is dead: {}", seat.name(), seat.member.spec.death)));
    let overdue = |it: &&Observed| situation.roll_call >= Some(GRACE) && it.says(|report| !report.answered);
    let unheard = situation.machines.iter().find(overdue);
    let unheard =
        unheard.map(|it| Error::blocked("MachineSilent", format!("{} does not answer the control plane", it.name)));
    let reported = crew.living().find_map(|seat| {
        let report = seat.report()?;
        let problem = report.problems.iter().find(|problem| problem.balancer.is_empty());
        let problem = problem.map(|it| Error::blocked(&it.reason, format!("{}: {}", seat.name(), it.message)));
        let silent = crew
            .living()
            .find(|peer| peer.report().is_some() && report.silent_peers.iter().any(|it| it == peer.name()));
        problem
            .or(silent
                .map(|peer| Error::blocked("PeerSilent", format!("{} does not hear {}", seat.name(), peer.name()))))
    });
    dead.or(reported).or(unheard)
}
