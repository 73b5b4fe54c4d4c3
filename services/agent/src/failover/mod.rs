//! Runs the election on a thread of its own, which nothing else can hold up, and tells the
//! neighbours where the addresses are.

mod advert;
mod election;
#[cfg(test)]
mod simulation;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use advert::{Advert, NetworkAdvert};
use anyhow::Result;
use election::Election;
use prost::Message;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;
use wire::Wire;

use crate::config::{Group, Mac, Tag};
use crate::kernel::links::Indices;

/// An announcement is repeated after this, then ever less often up to the second: any one may be lost.
const ANNOUNCE: [Duration; 2] = [Duration::from_millis(20), Duration::from_secs(180)];
/// Three times a busy thread's weight. Linux divides a session's share among the cores by weight, sleepers included,
/// so with much more this thread would take most of it from the proxy's.
const NICE: i32 = -5;

/// What the rest of the agent tells the election.
#[derive(Clone, PartialEq)]
pub struct Situation {
    pub group: Arc<Group>,
    pub indices: Indices,
    /// The rules are in force, and have been chosen by checks.
    pub loaded: bool,
    /// The peer whose flows this machine has.
    pub copied_from: Option<String>,
    /// The peer that has all flows, while no new ones start.
    pub copied_to: Option<String>,
    /// The machine has connections that no other can carry, or has not looked since it was active.
    pub carrying: bool,
    /// It is handing over, and has yet to nudge the idle connections.
    pub parting: bool,
    /// The networks on which no endpoint answers.
    pub mute: Vec<Tag>,
    /// A digest of the checks' latest results.
    pub findings: u64,
}

impl Situation {
    fn new(group: Arc<Group>, indices: Indices, carrying: bool) -> Self {
        let (loaded, parting, mute) = (false, false, Vec::new());
        Self { group, indices, loaded, copied_from: None, copied_to: None, carrying, parting, mute, findings: 0 }
    }
}

/// What the election tells the rest of the agent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standing {
    pub active: bool,
    /// It could take over with no loss.
    pub ready: bool,
    /// It is retiring, and nothing would be lost with it.
    pub drained: bool,
    /// The peer that is active, or was last.
    pub leader: Option<String>,
    /// An active peer is heard, and its checks have found what this machine's have.
    pub concurs: bool,
    /// The machine wants to hand over to this peer, and will once `copied_to` names it.
    pub successor: Option<String>,
    /// No other machine can have a live connection that this one lacks.
    pub settled: bool,
    /// The networks whose moving addresses it answers for.
    pub held: BTreeSet<Tag>,
    /// Its networks that the leader lacks.
    pub stranded: BTreeSet<Tag>,
    /// Those that are heard.
    pub peers: Vec<PeerPath>,
    pub silent_peers: Vec<String>,
    /// The networks on which a living peer is not heard.
    pub split: Vec<Tag>,
    pub takeovers: u64,
}

/// A working way to a peer.
#[derive(Clone, Debug, PartialEq)]
pub struct PeerPath {
    pub machine: String,
    pub address: IpAddr,
    pub network: Tag,
    pub draining: bool,
}

/// A host that has shown itself on a link.
#[derive(Clone, Copy)]
struct Heard {
    address: IpAddr,
    mac: Mac,
}

/// Who has this address? A question that names a MAC spares all others on the network: when a network is slow, every
/// group on it asks at once, and broadcasts would keep it slow.
struct Question {
    address: IpAddr,
    of: Option<Mac>,
}

pub struct Failover {
    situation: Mutex<Situation>,
    bell: OwnedFd,
    standing: watch::Sender<Standing>,
}

impl Failover {
    /// `holding` says that the machine already answers for the addresses.
    pub fn start(group: Arc<Group>, indices: Indices, holding: bool) -> Result<Arc<Self>> {
        let election = Election::new(group.clone(), holding);
        let situation = Situation::new(group, indices, holding);
        let failover = Arc::new(Self {
            standing: watch::Sender::new(election.standing(&situation)),
            situation: situation.into(),
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        });
        let shared = failover.clone();
        crate::spawn_vital("election", move || shared.run(election))?;
        Ok(failover)
    }

    pub fn situation(&self) -> Situation {
        self.lock().clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut Situation)) {
        let mut situation = self.lock();
        let before = situation.clone();
        change(&mut situation);
        if *situation != before {
            _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
        }
    }

    pub fn standing(&self) -> Standing {
        self.standing.borrow().clone()
    }

    pub fn changes(&self) -> watch::Receiver<Standing> {
        self.standing.subscribe()
    }

    fn lock(&self) -> MutexGuard<'_, Situation> {
        self.situation.lock().expect("a panic ends the agent")
    }

    fn run(&self, mut election: Election) -> Result<()> {
        // Refused in a user namespace. A late advert costs nothing there either, since peers ask the kernel first.
        _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICE);
        let (mut wires, mut wired) = (BTreeMap::new(), Indices::new());
        let (mut announcer, mut told, mut readable) = (Announcer::default(), None, Vec::new());
        let (mut next_tick, mut ticks) = (Instant::now(), 0_u64);
        loop {
            let situation = self.situation();
            let group = &*situation.group;
            election.configure(situation.group.clone());
            if wired != situation.indices {
                wires.clear();
                for interface in &group.interfaces {
                    wires.insert(interface.tag, Wire::open(interface, situation.indices[&interface.tag])?);
                }
                wired = situation.indices.clone();
            }
            for (tag, wire) in wires.iter().filter(|(tag, _)| readable.contains(*tag)) {
                wire.adverts(group).into_iter().for_each(|advert| election.hear_peer(*tag, advert));
            }
            let mut round = false;
            if Instant::now() >= next_tick {
                (next_tick, ticks) = (Instant::now() + group.advert / 2, ticks + 1);
                // Only a tick weighs them, so no other host's broadcast need wake this thread.
                for (tag, wire) in &wires {
                    wire.neighbours().into_iter().for_each(|heard| election.hear_neighbour(*tag, heard));
                }
                for (tag, question) in election.tick() {
                    group.interface(tag).inspect(|interface| wires[&tag].ask(interface, &question));
                }
                round = ticks % 2 == 1;
            }
            election.decide(&situation);

            let standing = election.standing(&situation);
            announcer.run(group, &wires, &standing.held, election.take_contested());
            if round {
                election.next_sequence();
            }
            let advert = election.advert(&situation);
            if told.replace(advert.news()) != told || round {
                tell_peers(group, &wires, advert);
            }
            let (changed, active) = (standing.active != self.standing.borrow().active, standing.active);
            crate::publish(&self.standing, standing);
            if changed {
                tracing::info!(active, "changed role");
                self.update(|situation| situation.carrying = true);
            }
            readable = self.wait(&wires, next_tick)?;
        }
    }

    /// Returns the networks with adverts to read.
    fn wait(&self, wires: &BTreeMap<Tag, Wire>, until: Instant) -> Result<Vec<Tag>> {
        let sockets = || wires.iter().flat_map(|(tag, wire)| wire.advert_sockets().map(|socket| (*tag, socket)));
        let polled = sockets().map(|(_, socket)| socket).chain([self.bell.as_fd()]);
        let mut polled: Vec<_> = polled.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
        let timeout = until.saturating_duration_since(Instant::now()).try_into()?;
        rustix::io::retry_on_intr(|| poll(&mut polled, Some(&timeout)))?;
        if polled.last().is_some_and(|bell| !bell.revents().is_empty()) {
            rustix::io::read(&self.bell, &mut [0; 8])?;
        }
        Ok(sockets().zip(&polled).filter(|(_, polled)| !polled.revents().is_empty()).map(|((tag, _), _)| tag).collect())
    }
}

fn tell_peers(group: &Group, wires: &BTreeMap<Tag, Wire>, advert: Advert) {
    let now = clock_gettime(ClockId::Boottime);
    let advert = Advert { serial: now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64, ..advert }.encode_to_vec();
    for interface in &group.interfaces {
        for address in group.peers.iter().filter_map(|peer| peer.address_on(interface)) {
            wires[&interface.tag].tell(interface, address, &advert);
        }
    }
}

#[derive(Default)]
struct Announcer {
    /// When each held address is next announced, and the pause before that.
    schedule: BTreeMap<(Tag, IpAddr), (Instant, Duration)>,
}

impl Announcer {
    fn run(&mut self, group: &Group, wires: &BTreeMap<Tag, Wire>, held: &BTreeSet<Tag>, afresh: bool) {
        let (now, mut before) = (Instant::now(), std::mem::take(&mut self.schedule));
        if afresh {
            before.clear();
        }
        // The last network first: replies must find this machine as soon as requests do.
        for interface in group.interfaces.iter().rev().filter(|interface| held.contains(&interface.tag)) {
            for address in interface.moving() {
                let (mut due, mut pause) =
                    before.get(&(interface.tag, address)).copied().unwrap_or((now, Duration::ZERO));
                if due <= now {
                    wires[&interface.tag].announce(interface, address);
                    pause = (pause * 6).clamp(ANNOUNCE[0], ANNOUNCE[1]);
                    due = now + pause;
                }
                self.schedule.insert((interface.tag, address), (due, pause));
            }
        }
    }
}
