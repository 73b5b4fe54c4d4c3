//! What one machine is to run. Nothing of it is stored: any replica derives the same from its view.

use std::net::IpAddr;

use fairlead_proto::Kind;
use fairlead_proto::internal::Frontend;
use fairlead_proto::v1::{
    AgentBalancer, AgentConfig, AgentEndpoint, AgentInterface, AgentListener, AgentPeer, GroupNetwork, Listener,
    LoadBalancer, MachineSpec, PortStatus,
};
use fairlead_store::View;
use ipnet::IpNet;
use prost::Message;
use ring::digest::{SHA256, digest};

use super::routes::{Routes, Target};
use super::spec::{self, or};
use super::topology::{Crew, Seat};

/// A generation is a revision below its epoch, so that a restored database's are the newer ones.
const REVISION_BITS: u32 = 44;

pub fn generation(view: &View, revision: i64) -> i64 {
    (view.mode().epoch as i64) << REVISION_BITS | revision
}

pub fn epoch_of(generation: i64) -> u64 {
    (generation >> REVISION_BITS) as u64
}

/// Equal in every replica and release.
pub fn fingerprint(message: &impl Message) -> u64 {
    let hash = digest(&SHA256, &message.encode_to_vec());
    u64::from_be_bytes(*hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
}

/// Without generation and seal. None while the machine must not start, or must stay as it is.
pub fn for_machine(crew: &Crew<'_>, seat: Seat<'_>) -> Option<AgentConfig> {
    // Peers that have not heard of a new machine send it no adverts, and it would take the addresses too.
    let introduced = generation(crew.view, seat.machine.metadata.revision);
    let known = crew.living().filter_map(|peer| peer.report()).all(|report| report.generation >= introduced);
    if crew.view.is_restored() || !(known || seat.report().is_some()) {
        return None;
    }

    let peer = |peer: &Seat<'_>| AgentPeer {
        machine: peer.name().to_owned(),
        addresses: peer.addresses().cloned().collect(),
        retiring: is_leaving(*peer),
    };
    let peers = crew.seats.iter().filter(|peer| peer.name() != seat.name() && peer.addresses().next().is_some());
    let carried = crew.balancers().filter(|(it, _)| it.status.group == crew.group.name() && seat.may_carry(it));
    Some(AgentConfig {
        machine: seat.name().to_owned(),
        interfaces: interfaces(crew, &seat.machine.spec, &seat.machine.status.ports)?,
        peers: peers.map(peer).collect(),
        balancers: carried
            .map(|(frontend, it)| balancer(&Routes::new(crew, frontend, it), frontend, it, seat))
            .collect(),
        advert_milliseconds: crew.infrastructure.advert_milliseconds,
        retiring: is_leaving(seat),
        handovers: crew.group.status.handovers,
        ssh_source_ranges: crew.infrastructure.ssh.iter().flat_map(|ssh| ssh.source_ranges.clone()).collect(),
        ..AgentConfig::default()
    })
}

/// One that was declared dead may yet come back, and must then leave the addresses alone.
fn is_leaving(seat: Seat<'_>) -> bool {
    seat.member.spec.retire_time.is_some() || !seat.member.spec.death.is_empty()
}

/// Changes whenever the machines must confirm a new generation, even of the same configuration.
pub fn summons(crew: &Crew<'_>) -> i64 {
    let newcomers = crew.living().filter(|seat| seat.report().is_none());
    let introductions = newcomers.map(|seat| generation(crew.view, seat.machine.metadata.revision));
    introductions.chain(crew.group.status.roll_call.map(|call| call.generation)).max().unwrap_or_default()
}

/// None until all of the ports exist.
pub fn interfaces(crew: &Crew<'_>, spec: &MachineSpec, ports: &[PortStatus]) -> Option<Vec<AgentInterface>> {
    let made = |index: usize| ports.get(index).filter(|port| !port.id.is_empty());
    let interfaces =
        spec.ports.iter().enumerate().map(|(index, port)| Some(interface(made(index)?, crew.network(port)?)));
    let mut interfaces = interfaces.collect::<Option<Vec<_>>>()?;
    if !interfaces.iter().any(|interface| interface.control) {
        interfaces.first_mut()?.control = true;
    }
    Some(interfaces)
}

fn interface(port: &PortStatus, network: &GroupNetwork) -> AgentInterface {
    let in_subnet = |address: &String| {
        let address: IpAddr = address.parse().ok()?;
        network.subnets.iter().find_map(|subnet| {
            let cidr = subnet.cidr.parse::<IpNet>().ok().filter(|cidr| cidr.contains(&address))?;
            Some((format!("{address}/{}", cidr.prefix_len()), subnet.gateway.clone()))
        })
    };
    let (addresses, mut gateways): (Vec<_>, Vec<_>) = port.addresses.iter().filter_map(in_subnet).unzip();
    gateways.retain(|gateway| !gateway.is_empty());
    AgentInterface {
        mac: port.mac.clone(),
        network_id: network.id.clone(),
        addresses,
        gateways,
        mtu: network.mtu,
        snat_addresses: network.snat_addresses.clone(),
        control: network.control,
    }
}

fn interface_on(seat: Seat<'_>, network: Option<&GroupNetwork>) -> Option<u32> {
    let network = network?;
    seat.machine.status.ports.iter().position(|port| port.network_id == network.id).map(|index| index as u32)
}

pub fn has_all_networks(routes: &Routes<'_>, seat: Seat<'_>) -> bool {
    routes.networks().all(|network| interface_on(seat, network).is_some())
}

pub fn balancer(routes: &Routes<'_>, frontend: &Frontend, balancer: &LoadBalancer, seat: Seat<'_>) -> AgentBalancer {
    let spec = routes.spec;
    let mut stranded = false;
    let listener = |listener: &Listener| {
        let targets = routes.targets(listener);
        let endpoint = |target: &Target<'_>| {
            let interface = interface_on(seat, target.network)?;
            Some(AgentEndpoint {
                address: target.address.to_string(),
                port: target.port,
                weight: target.weight,
                interface,
            })
        };
        let endpoints: Vec<_> = targets.iter().filter_map(endpoint).collect();
        stranded |= endpoints.is_empty() && !targets.is_empty();
        let udp = spec::is_udp(listener);
        AgentListener {
            udp,
            port: listener.port,
            proxy_protocol: listener.proxy_protocol.trim_start_matches('v').parse().unwrap_or_default(),
            idle_timeout_seconds: or(listener.idle_timeout_seconds, if udp { 60 } else { 3600 }),
            health_check: spec::check_of(spec, listener),
            endpoints,
        }
    };
    let listeners = spec.listeners.iter().map(listener).collect();
    let config = AgentBalancer {
        name: balancer.name().to_owned(),
        digest: 0,
        addresses: frontend.status.addresses.clone(),
        source_ranges: spec.source_ranges.clone(),
        client_affinity: spec.affinity == "ClientIP",
        max_connections: spec.max_connections,
        listeners,
        keep_endpoints: stranded,
    };
    AgentBalancer { digest: fingerprint(&config), ..config }
}
