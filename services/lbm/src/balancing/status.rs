//! A balancer's status, worked out from its frontend, its group and what the agents report.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use fairlead_proto::internal::Frontend;
use fairlead_proto::v1::{
    BalancerMachine, BalancerReport, EndpointStatus, ListenerStatus, LoadBalancer, LoadBalancerStatus,
};
use fairlead_proto::{Error, Kind, READY, Result};
use fairlead_store::View;

use super::fence::Fences;
use super::obstacle::{self, pending};
use super::routes::Routes;
use super::topology::{self, Crew, Seat};
use super::{DEGRADED, PROVISIONED, SERVING, config, floating, frontend, spec};

pub fn evaluate(view: &View, fences: &Fences, balancer: &LoadBalancer) -> LoadBalancerStatus {
    let generation = balancer.metadata.generation;
    let mut status = LoadBalancerStatus {
        conditions: balancer.status.conditions.clone(),
        paused: topology::pause_of(view, balancer).is_some(),
        ..LoadBalancerStatus::default()
    };
    let frontend = topology::frontend_of(view, balancer);
    let crew = frontend.and_then(|frontend| Crew::find(view, balancer.project(), &frontend.status.group));

    let mut provisioned = vec![check_frontend(view, balancer, frontend)];
    let (mut serving, mut manned, mut trouble) = (Err(pending("machines")), Ok(()), None);
    if let (Some(frontend), Some(crew)) = (frontend, &crew) {
        let routes = Routes::new(crew, frontend, balancer);
        describe(&mut status, crew, frontend, balancer, &routes);
        let admitted = fences.admits(crew, frontend, balancer);
        provisioned.extend([obstacle::of(crew.group, PROVISIONED), admitted.clone(), crew.check_pairs(frontend)]);
        serving = check_serving(&status, crew, &routes).and(admitted);
        manned = obstacle::of(crew.group, READY);
        trouble = find_trouble(crew, balancer, &routes);
    }
    if *topology::in_force(view, balancer) != balancer.spec {
        let waiting = Err(Error::blocked("Paused", "the edit waits until the balancer is resumed"));
        (provisioned, serving) = (vec![waiting.clone()], waiting);
    }

    let provisioned = obstacle::settle(&mut status, PROVISIONED, generation, obstacle::worst(provisioned));
    let serving = obstacle::settle(&mut status, SERVING, generation, serving);
    let ready = obstacle::worst([provisioned, serving, manned]).and_then(|()| check_endpoints(&status));
    _ = obstacle::settle(&mut status, READY, generation, ready);
    obstacle::degrade(&mut status, generation, trouble);
    status
}

fn check_frontend(view: &View, balancer: &LoadBalancer, frontend: Option<&Frontend>) -> Result<()> {
    let frontend = frontend.ok_or_else(|| pending("its address"))?;
    if frontend.spec != spec::frontend(&balancer.spec) {
        return Err(match frontend::dissenter(view, balancer) {
            Some(other) => Error::blocked(
                "SharedAddress",
                format!("waiting for the same edit of {other:?}, which shares the address"),
            ),
            None => pending("its address"),
        });
    }
    // Users know nothing of frontends, so the cause goes without its name.
    let ready = frontend.condition(READY).filter(|it| it.observed_generation >= frontend.metadata.generation);
    match ready.ok_or_else(|| pending("its address"))? {
        ready if ready.is_true() => Ok(()),
        ready => Err(Error::blocked(&ready.reason, &ready.message)),
    }
}

fn check_serving(status: &LoadBalancerStatus, crew: &Crew<'_>, routes: &Routes<'_>) -> Result<()> {
    if crew.living().all(|seat| seat.report().is_none()) && !crew.seats.iter().all(Seat::lives) {
        return Err(Error::blocked("NoMachine", "none of its machines runs"));
    }
    let active = crew.active().ok_or_else(|| pending("a machine to enrol and take the addresses"))?;
    if !config::has_all_networks(routes, active) {
        return Err(pending("machines on its new networks"));
    }
    let current = status.machines.iter().any(|machine| machine.name == active.name() && machine.current);
    current.then_some(()).ok_or_else(|| pending(format!("{} to run the configuration", active.name())))
}

pub fn check_endpoints(status: &LoadBalancerStatus) -> Result<()> {
    let usable = |endpoint: &EndpointStatus| endpoint.healthy() && endpoint.weight > 0;
    let Some(listener) = status.listeners.iter().find(|listener| !listener.endpoints.iter().any(usable)) else {
        return Ok(());
    };
    let subject = format!("{} port {}", listener.protocol, listener.port);
    Err(match listener.endpoints.first() {
        None => Error::blocked("NoEndpoints", format!("{subject} has no endpoint")),
        Some(EndpointStatus { address, port, reason, .. }) => {
            let reason = spec::or(reason.as_str(), "its weight is 0");
            Error::blocked(
                "NoHealthyEndpoint",
                format!("{subject} has no healthy endpoint: {address} port {port}: {reason}"),
            )
        }
    })
}

fn find_trouble(crew: &Crew<'_>, balancer: &LoadBalancer, routes: &Routes<'_>) -> Option<Error> {
    let of_group = crew.group.condition(DEGRADED).map(|it| Error::blocked(&it.reason, &it.message));
    let reported = crew.living().find_map(|seat| {
        let problem = seat.report()?.problems.iter().find(|problem| problem.balancer == balancer.name())?;
        Some(Error::blocked(&problem.reason, format!("{}: {}", seat.name(), problem.message)))
    });
    let ignored = routes.ignored().map(|address| {
        Error::blocked(
            "EndpointIgnored",
            format!("{address} is the balancer's own address, or of a family that it lacks"),
        )
    });
    reported.or(of_group).or(ignored)
}

fn report_of<'a>(seat: Seat<'a>, balancer: &LoadBalancer) -> Option<&'a BalancerReport> {
    seat.report()?.balancers.iter().find(|report| report.name == balancer.name())
}

fn describe(
    status: &mut LoadBalancerStatus,
    crew: &Crew<'_>,
    frontend: &Frontend,
    balancer: &LoadBalancer,
    routes: &Routes<'_>,
) {
    let own = &frontend.status;
    let floats = frontend.spec.default_network.as_ref().is_some_and(floating::is_wanted);
    status.addresses = match own.floating_address.as_str() {
        "" if floats => Vec::new(),
        "" => own.addresses.clone(),
        // A floating IP stands for the IPv4 address alone.
        floating => [floating.to_owned()]
            .into_iter()
            .chain(own.addresses.iter().filter(|it| it.contains(':')).cloned())
            .collect(),
    };
    status.frontend_addresses.clone_from(&own.addresses);
    status.port_id.clone_from(&own.port_id);
    status.adopted_from_port_id.clone_from(&own.adopted_from_port_id);
    status.group.clone_from(&own.group);
    status.events.clone_from(&crew.group.status.events);

    let next = Crew::find(crew.view, balancer.project(), &own.next_group);
    let crews = || [crew].into_iter().chain(&next);
    let snat = || crews().flat_map(|crew| &crew.group.status.networks).flat_map(|network| &network.snat_addresses);
    status.snat_addresses = in_order(snat());
    status.source_addresses = in_order(snat().chain(crews().flat_map(|crew| &crew.seats).flat_map(Seat::addresses)));

    let active = crew.active();
    let machine = |seat: &Seat<'_>| BalancerMachine {
        name: seat.name().to_owned(),
        active: Some(active.is_some_and(|active| active.name() == seat.name())),
        current: seat.lives()
            && report_of(*seat, balancer)
                .is_some_and(|it| it.digest == config::balancer(routes, frontend, balancer, *seat).digest),
    };
    status.machines = crew.seats.iter().map(machine).collect();
    status.listeners = listeners(crew, balancer, routes);
    let endpoints = || status.listeners.iter().flat_map(|listener| &listener.endpoints);
    status.healthy = format!("{}/{}", endpoints().filter(|it| it.healthy()).count(), endpoints().count());
}

fn in_order<'a>(addresses: impl Iterator<Item = &'a String>) -> Vec<String> {
    let addresses: BTreeSet<IpAddr> = addresses.filter_map(|address| address.parse().ok()).collect();
    addresses.iter().map(IpAddr::to_string).collect()
}

/// Health as the active machine sees it, and the counts of all.
fn listeners(crew: &Crew<'_>, balancer: &LoadBalancer, routes: &Routes<'_>) -> Vec<ListenerStatus> {
    let blank = |(protocol, port): (&str, u32)| ListenerStatus {
        protocol: protocol.to_owned(),
        port,
        ..ListenerStatus::default()
    };
    let keys = || routes.spec.listeners.iter().map(|listener| (listener.protocol.as_str(), listener.port));
    let mut listeners: HashMap<(&str, u32), ListenerStatus> = keys().map(|key| (key, blank(key))).collect();
    let witness = crew.active().or(crew.living().find(|seat| seat.report().is_some())).map(|seat| seat.name());
    for seat in &crew.seats {
        for reported in report_of(*seat, balancer).into_iter().flat_map(|report| &report.listeners) {
            let Some(listener) = listeners.get_mut(&(reported.protocol.as_str(), reported.port)) else { continue };
            listener.connections = listener.connections.saturating_add(reported.connections);
            listener.bytes_in = listener.bytes_in.saturating_add(reported.bytes_in);
            listener.bytes_out = listener.bytes_out.saturating_add(reported.bytes_out);
            if witness == Some(seat.name()) {
                listener.endpoints.clone_from(&reported.endpoints);
            }
        }
    }
    keys().filter_map(|key| listeners.remove(&key)).collect()
}
