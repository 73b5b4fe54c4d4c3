//! Elections among simulated machines on two networks, each with one other host.

use std::net::IpAddr;
use std::sync::Arc;

use fairlead_proto::v1::{AgentConfig, AgentInterface, AgentPeer};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::election::Election;
use super::{Heard, Situation, Standing};
use crate::config::{Config, Group};

const ROUTER: u8 = 1;
const MOVING: u8 = 2;

struct Machine {
    election: Election,
    situation: Situation,
    /// For each network.
    connected: [bool; 2],
    /// Its agent runs. Its kernel always does.
    awake: bool,
    /// For each network: the lease of its addresses has not run out.
    leased: [bool; 2],
}

struct World {
    machines: Vec<Machine>,
    ticks: u64,
    serial: u64,
}

fn address(network: usize, host: u8) -> IpAddr {
    [10, 0, network as u8, host].into()
}

fn group(own: u8, size: u8, handovers: u64) -> Arc<Group> {
    let interface = |network| AgentInterface {
        mac: format!("02:00:00:00:0{network}:0{own}"),
        network_id: format!("network-{network}"),
        addresses: vec![format!("{}/24", address(network, 10 + own))],
        gateways: vec![address(network, ROUTER).to_string()],
        snat_addresses: vec![address(network, MOVING).to_string()],
        ..Default::default()
    };
    let peer = |peer: u8| AgentPeer {
        machine: peer.to_string(),
        addresses: [0, 1].map(|network| address(network, 10 + peer).to_string()).into(),
        retiring: false,
    };
    let config = AgentConfig {
        machine: own.to_string(),
        interfaces: [0, 1].map(interface).into(),
        peers: (0..size).filter(|peer| *peer != own).map(peer).collect(),
        advert_milliseconds: 50,
        handovers,
        ..Default::default()
    };
    Config::parse(&config).unwrap().group
}

impl Machine {
    fn standing(&self) -> Standing {
        self.election.standing(&self.situation)
    }
}

impl World {
    fn new(size: u8) -> Self {
        let machine = |own| {
            let group = group(own, size, 0);
            let situation = Situation { loaded: true, ..Situation::new(group.clone(), Default::default(), false) };
            Machine {
                election: Election::new(group, false),
                situation,
                connected: [true; 2],
                awake: true,
                leased: [true; 2],
            }
        };
        let mut world = Self { machines: (0..size).map(machine).collect(), ticks: 0, serial: 0 };
        world.run(60);
        world
    }

    fn run(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.ticks += 1;
            for index in (0..self.machines.len()).filter(|index| self.machines[*index].awake).collect::<Vec<_>>() {
                self.step(index);
            }
        }
    }

    fn step(&mut self, own: usize) {
        let group = self.machines[own].situation.group.clone();
        for (tag, super::Question { address: asked, .. }) in self.machines[own].election.tick() {
            let network = group.interfaces.iter().position(|interface| interface.tag == tag).unwrap();
            let holders =
                self.machines.iter().filter(|it| it.connected[network] && it.leased[network] && it.standing().active);
            let answers: Vec<_> = match asked == address(network, MOVING) {
                true => holders.map(|holder| holder.situation.group.interfaces[network].mac).collect(),
                false => vec![[9; 6]],
            };
            let Machine { election, connected, .. } = &mut self.machines[own];
            for mac in answers.into_iter().filter(|_| connected[network]) {
                election.hear_neighbour(tag, Heard { address: asked, mac });
            }
        }
        let Standing { leader, successor, .. } = self.machines[own].standing();
        let Machine { election, situation, connected, .. } = &mut self.machines[own];
        (situation.copied_from, situation.copied_to) = (leader, successor);
        let news = election.advert(situation).news();
        election.decide(situation);
        if (self.ticks + own as u64).is_multiple_of(2) {
            election.next_sequence();
        } else if election.advert(situation).news() == news {
            return;
        }
        self.serial += 1;
        let (advert, connected) = (super::Advert { serial: self.serial, ..election.advert(situation) }, *connected);
        for peer in &mut self.machines {
            for network in (0..2).filter(|network| connected[*network] && peer.connected[*network]) {
                peer.election.hear_peer(group.interfaces[network].tag, advert.clone());
            }
        }
    }

    /// The active machines that anyone can reach.
    fn active(&self) -> Vec<usize> {
        let serves = |it: &Machine| it.standing().active && it.connected.contains(&true);
        (0..self.machines.len()).filter(|index| serves(&self.machines[*index])).collect()
    }
}

#[test]
fn a_lost_machine_or_network_is_made_up_for_within_five_intervals_and_nothing_moves_back() {
    for size in 2..=4 {
        for connected in [[false, false], [false, true], [true, false]] {
            let mut world = World::new(size);
            let [first] = world.active()[..] else { panic!("active are {:?}", world.active()) };
            world.machines[first].connected = connected;
            world.run(10);
            let second = world.active();
            assert!(second.len() == 1 && second != [first], "{size} machines, {connected:?}: {second:?}");
            world.run(200);
            world.machines[first].connected = [true; 2];
            world.run(4);
            assert_eq!(world.active(), second, "{size} machines, {connected:?}");
        }
    }
}

#[test]
fn no_pattern_of_stalls_moves_the_addresses() {
    let (mut world, mut random) = (World::new(3), StdRng::seed_from_u64(1));
    let active = world.active();
    for _ in 0..300 {
        world.machines.iter_mut().for_each(|machine| machine.awake = random.random());
        world.run(random.random_range(1..20));
        assert_eq!(world.active(), active);
    }
}

#[test]
fn an_agent_that_wakes_after_its_lease_has_run_out_takes_nothing_back() {
    let ends = [[false, false], [true, false], [false, true]];
    for (stall, leased) in (200..220).flat_map(|stall| ends.map(|leased| (stall, leased))) {
        let mut world = World::new(2);
        let first = world.active()[0];
        world.machines[first].awake = false;
        world.run(stall);
        world.machines[first].leased = leased;
        world.run(8);
        (world.machines[first].awake, world.machines[first].leased) = (true, [true; 2]);
        world.run(4);
        assert_eq!(world.active(), [1 - first], "after {stall} ticks, with the leases {leased:?}");
    }
}

#[test]
fn a_standby_that_was_cut_off_yields_whatever_it_hears_first() {
    for outage in 100..140 {
        let mut world = World::new(2);
        let first = world.active()[0];
        world.machines[1 - first].connected = [false; 2];
        world.run(outage);
        // The router answers before the next advert comes.
        (world.machines[1 - first].connected, world.machines[first].awake) = ([true; 2], false);
        world.run(2);
        world.machines[first].awake = true;
        world.run(4);
        assert_eq!(world.active(), [first], "after {outage} ticks");
    }
}

#[test]
fn a_standby_that_gets_only_one_network_back_leaves_the_addresses_alone() {
    for (outage, connected) in (1..60).flat_map(|outage| [(outage, [true, false]), (outage, [false, true])]) {
        let mut world = World::new(2);
        let first = world.active()[0];
        world.machines[1 - first].connected = [false; 2];
        world.run(outage);
        (world.machines[1 - first].connected, world.machines[first].awake) = (connected, false);
        world.run(2);
        world.machines[first].awake = true;
        for _ in 0..60 {
            world.run(1);
            assert!(world.machines[first].standing().active, "after {outage} ticks, with {connected:?}");
        }
    }
}

#[test]
fn no_pattern_of_standbys_stalls_and_outages_unseats_the_active_machine() {
    for seed in 0..60 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut world = World::new(random.random_range(2..=3));
        let first = world.active()[0];
        for _ in 0..12 {
            for (_, machine) in world.machines.iter_mut().enumerate().filter(|(index, _)| *index != first) {
                (machine.connected, machine.awake) = (random.random(), random.random_bool(0.8));
            }
            for _ in 0..random.random_range(1..70) {
                world.run(1);
                assert!(world.machines[first].standing().active, "seed {seed}, tick {}", world.ticks);
            }
        }
    }
}

#[test]
fn after_any_faults_the_one_active_machine_is_a_whole_one() {
    for seed in 0..60 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut world = World::new(random.random_range(2..=4));
        for _ in 0..6 {
            world.machines.iter_mut().for_each(|machine| machine.connected = random.random());
            world.run(random.random_range(1..40));
        }
        let whole = random.random_range(0..world.machines.len());
        world.machines[whole].connected = [true; 2];
        world.run(100);
        let active = world.active();
        assert!(active.len() == 1 && world.machines[active[0]].connected == [true; 2], "seed {seed}: {active:?}");
    }
}

#[test]
fn a_request_to_hand_over_is_served_once_however_late_the_successor_gets_it() {
    let mut world = World::new(2);
    let first = world.active()[0];
    for index in [first, 1 - first] {
        world.machines[index].election.configure(group(index as u8, 2, 1));
        world.run(40);
        assert_eq!(world.active(), [1 - first]);
    }
}
