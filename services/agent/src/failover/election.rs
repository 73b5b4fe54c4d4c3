//! Which machine is active: a state machine with no sockets and no clock.
//!
//! Time is counted in ticks of half an advert interval. A stalled agent ticks no more, so it never
//! mistakes its own pause for another's silence.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::{Advert, Heard, NetworkAdvert, PeerPath, Question, Situation, Standing};
use crate::config::{Group, Interface, Mac, Tag, from_octets, octets};
use crate::kernel::links::LEASE_SECONDS;

/// An advert is overdue, and the machine starts asking around.
const LATE: u32 = 3;
/// Three adverts are missing.
pub const LOST: u32 = 6;
/// Questions without an answer, or adverts that came by other networks only, that make it certain.
const TRIES: u32 = 3;
/// How long a better candidate, or a named successor, is given to take over.
const COURTESY: u32 = 20;
/// How long a kernel that answers for the addresses is believed, with no agent to speak for it.
const GRACE: Duration = Duration::from_secs(2 * LEASE_SECONDS as u64);
/// After this, a peer is reported as silent.
const SILENT: Duration = Duration::from_secs(5);
/// After this, the machine that was active before has handed over all that it had.
const SETTLED: Duration = Duration::from_secs(3);
const MAX_WITNESSES: usize = 4;

pub struct Election {
    group: Arc<Group>,
    role: Role,
    /// Ticks in this role.
    age: u32,
    networks: BTreeMap<Tag, Network>,
    peers: BTreeMap<String, Peer>,
    /// The other machine that was last known to be active, or about to be.
    last_leader: Option<String>,
    /// Ticks since then.
    leaderless: u32,
    highest_term: u64,
    /// The value of the configuration's `handovers` that has been acted on.
    served: u64,
    handover_asked: bool,
    takeovers: u64,
    sequence: u32,
    reigns: u32,
    /// Neighbours may have learnt a wrong MAC for the addresses.
    contested: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Role {
    Standby,
    Resigned {
        successor: String,
    },
    /// Of two active machines the one with the higher term stays. The term is 0 until the machine
    /// knows that its default network works, so one that was cut off loses when it is back.
    Active {
        term: u64,
    },
}

#[derive(Default)]
struct Network {
    /// Ticks since anyone was heard here.
    quiet: u32,
    /// Ticks since a peer was.
    lonely: u32,
    /// Ticks since it was last quiet for long.
    working: u32,
    /// Ticks for which the moving addresses have been asked for in vain.
    unanswered: u32,
    /// Hosts that were heard here, the latest first.
    witnesses: Vec<Heard>,
}

#[derive(Default)]
struct Peer {
    advert: Option<Advert>,
    silent: u32,
    /// Adverts in a row that did not come by this network.
    missed: BTreeMap<Tag, u32>,
}

impl Peer {
    fn present(&self) -> Option<&Advert> {
        self.advert.as_ref().filter(|_| self.silent < LOST)
    }

    fn mac(&self, tag: Tag) -> Option<Mac> {
        self.advert.as_ref()?.on(tag).and_then(|it| Mac::try_from(&it.mac[..]).ok())
    }
}

impl Election {
    /// `holding` says that the machine already answers for the addresses.
    pub fn new(group: Arc<Group>, holding: bool) -> Self {
        let mut election = Self {
            group: group.clone(),
            role: if holding { Role::Active { term: 0 } } else { Role::Standby },
            age: 0,
            networks: BTreeMap::new(),
            peers: BTreeMap::new(),
            last_leader: None,
            leaderless: 0,
            highest_term: 0,
            served: group.handovers,
            handover_asked: false,
            takeovers: 0,
            sequence: 0,
            reigns: holding.into(),
            contested: false,
        };
        election.configure(group);
        election
    }

    pub fn configure(&mut self, group: Arc<Group>) {
        // The machine that resigned may have had the request first, and must not get the addresses back for it.
        if group.handovers != self.group.handovers && group.handovers != self.served {
            (self.served, self.handover_asked) = (group.handovers, self.is_active());
        }
        let peers =
            group.peers.iter().map(|it| (it.machine.clone(), self.peers.remove(&it.machine).unwrap_or_default()));
        self.peers = peers.collect();
        let unheard = || Network { quiet: LOST, ..Network::default() };
        let networks =
            group.interfaces.iter().map(|it| (it.tag, self.networks.remove(&it.tag).unwrap_or_else(unheard)));
        self.networks = networks.collect();
        self.group = group;
    }

    pub fn hear_peer(&mut self, tag: Tag, advert: Advert) {
        let (Some(peer), Some(network)) = (self.peers.get_mut(&advert.machine), self.networks.get_mut(&tag)) else {
            return;
        };
        (network.quiet, network.lonely) = (0, 0);
        // It may have been active, and have announced the addresses, while it was not heard.
        self.contested |= advert.active || peer.advert.as_ref().is_none_or(|before| before.reigns != advert.reigns);
        let before = peer.present().map(|before| (before.sequence, before.serial));
        if before.is_none_or(|(sequence, _)| advert.sequence > sequence) {
            advert.networks.iter().for_each(|network| *peer.missed.entry(Tag(network.tag)).or_default() += 1);
        }
        peer.missed.insert(tag, 0);
        // Networks deliver in any order among themselves.
        if before.is_some_and(|(_, serial)| advert.serial <= serial) {
            return;
        }
        self.highest_term = self.highest_term.max(advert.highest_term);
        (peer.advert, peer.silent) = (Some(advert), 0);
    }

    pub fn hear_neighbour(&mut self, tag: Tag, heard: Heard) {
        let holder = self.leaders_mac(tag);
        let (Some(interface), Some(network)) = (self.group.interface(tag), self.networks.get_mut(&tag)) else { return };
        if interface.moving().any(|address| address == heard.address) {
            // A cloud may answer for an address itself, with another MAC.
            if holder.is_none_or(|holder| holder == heard.mac) {
                network.unanswered = 0;
                // The holder lives, so a network on which nobody answers may only be lost to this machine.
                // One question stays counted, which has the witnesses there asked at once.
                for lost in self.networks.values_mut().filter(|it| it.quiet > LATE) {
                    lost.unanswered = lost.unanswered.min(1);
                }
            }
        } else if self.group.peer_at(heard.address).is_none()
            && self.peers.values().all(|it| it.mac(tag) != Some(heard.mac))
        {
            self.contested |= network.quiet >= 2 * COURTESY;
            network.quiet = 0;
            network.witnesses.retain(|witness| witness.address != heard.address);
            network.witnesses.insert(0, heard);
            network.witnesses.truncate(MAX_WITNESSES);
        }
    }

    /// Returns what to ask on each network.
    pub fn tick(&mut self) -> Vec<(Tag, Question)> {
        let count = |ticks: &mut u32| *ticks = ticks.saturating_add(1);
        count(&mut self.age);
        count(&mut self.leaderless);
        self.peers.values_mut().for_each(|peer| count(&mut peer.silent));
        if self.is_active() || self.is_led() {
            self.leaderless = 0;
        }
        let (group, company) = (self.group.clone(), self.present().next().is_some());
        // Leases run out one by one, and the first is enough for a takeover.
        let takeover_near = self.vacancy() > 0;
        let mut questions = Vec::new();
        for interface in &group.interfaces {
            let shared = group.peers.iter().any(|peer| peer.address_on(interface).is_some());
            let (watched, witnesses) =
                (self.leaderless > 0 && self.leader_has(interface.tag), self.witnesses(interface));
            let holder = self.leaders_mac(interface.tag);
            let network = self.networks.get_mut(&interface.tag).expect("it was configured");
            for ticks in [&mut network.quiet, &mut network.lonely] {
                *ticks = if shared { ticks.saturating_add(1) } else { 0 };
            }
            network.working = if network.quiet <= COURTESY { network.working.saturating_add(1) } else { 0 };
            network.unanswered = if watched { network.unanswered.saturating_add(1) } else { 0 };
            let mut ask =
                |more: &mut dyn Iterator<Item = Question>| questions.extend(more.map(|it| (interface.tag, it)));
            if watched {
                ask(&mut interface.moving().take(3).map(|address| Question { address, of: holder }));
            }
            // With no peer left to compare with, an answer now and then will do, until a takeover is near.
            let urgent =
                company || takeover_near || network.lonely < COURTESY || network.lonely.is_multiple_of(COURTESY);
            if network.lonely >= LATE && network.quiet >= 2 && urgent {
                ask(&mut witnesses.into_iter().take(if network.quiet == 2 { 1 } else { usize::MAX }));
            }
        }
        questions
    }

    pub fn decide(&mut self, situation: &Situation) {
        if let Some((_, leader)) = self.leader() {
            self.last_leader = Some(leader.machine.clone());
        }
        match self.role.clone() {
            Role::Active { term } => self.lead(term, situation),
            Role::Resigned { .. } if self.leader().is_some() || self.age > COURTESY => self.assume(Role::Standby),
            Role::Resigned { .. } => {}
            Role::Standby if situation.loaded && self.leader().is_none() => self.stand(situation),
            Role::Standby => {}
        }
    }

    fn lead(&mut self, term: u64, situation: &Situation) {
        if self.leader().is_some_and(|(_, rival)| (rival.term, &self.group.machine) > (term, &rival.machine)) {
            return self.assume(Role::Standby);
        }
        let better_off = self
            .present()
            .find(|(peer, advert)| advert.loaded && self.advantage(peer, advert, situation) == Some(true));
        let planned = || self.successor(situation).filter(|name| situation.copied_to.as_ref() == Some(name));
        if let Some(successor) = better_off.map(|(_, advert)| advert.machine.clone()).or_else(planned) {
            self.last_leader = Some(successor.clone());
            return self.assume(Role::Resigned { successor });
        }
        // On a network that has just come back, a neighbour may be heard before the rival.
        let connected = self.networks[&Tag::DEFAULT].working > COURTESY;
        if term == 0 && self.age > 2 * COURTESY && self.leader().is_none() && connected {
            self.highest_term += 1;
            self.role = Role::Active { term: self.highest_term };
        }
    }

    /// No active peer is heard. Takes over, if that is this machine's part.
    fn stand(&mut self, situation: &Situation) {
        let resigned = self.present().find(|(_, advert)| !advert.successor.is_empty());
        if let Some((_, resigned)) = resigned {
            if resigned.successor == self.group.machine {
                self.served = resigned.served;
                self.take_over();
            }
            return;
        }
        let vacancy = self.vacancy();
        let all_heard = self.present().count() == self.peers.len();
        let vacant = all_heard || vacancy > TRIES || self.elapsed(self.leaderless) > GRACE;
        let led_elsewhere = self.present().any(|(_, advert)| advert.led);
        let own = self.advert(situation);
        let best = self.present().all(|(_, other)| !other.loaded || own.rank() < other.rank());
        if vacant && !led_elsewhere && (best || vacancy > COURTESY) {
            self.take_over();
        }
    }

    /// The longest that any network's moving addresses have gone unanswered.
    fn vacancy(&self) -> u32 {
        self.networks.values().map(|network| network.unanswered).max().unwrap_or(0)
    }

    fn take_over(&mut self) {
        self.takeovers += u64::from(self.last_leader.take().is_some());
        let connected = self.networks[&Tag::DEFAULT].quiet <= LATE;
        self.highest_term += u64::from(connected);
        self.reigns = self.reigns.wrapping_add(1);
        self.assume(Role::Active { term: if connected { self.highest_term } else { 0 } });
    }

    fn assume(&mut self, role: Role) {
        (self.role, self.age, self.handover_asked) = (role, 0, false);
    }

    /// Over the networks on which the two no longer hear each other: whether the peer reaches more of them.
    /// None if they reach the same, or each has one that the other lacks.
    fn advantage(&self, peer: &Peer, advert: &Advert, situation: &Situation) -> Option<bool> {
        let split = advert.networks.iter().filter(|it| self.networks.contains_key(&Tag(it.tag)));
        let split = split.filter(|it| peer.missed.get(&Tag(it.tag)).is_some_and(|missed| *missed >= TRIES));
        let verdicts = split.filter_map(|theirs| match (self.quiet(Tag(theirs.tag), situation), theirs.quiet) {
            (LOST.., ..=LATE) => Some(true),
            (..LOST, LOST..) => Some(false),
            _ => None,
        });
        let verdicts: BTreeSet<bool> = verdicts.collect();
        verdicts.first().copied().filter(|_| verdicts.len() == 1)
    }

    /// A network on which neither a peer nor any endpoint answers is no good, whatever else is heard there.
    fn quiet(&self, tag: Tag, situation: &Situation) -> u32 {
        let network = &self.networks[&tag];
        if situation.mute.contains(&tag) { network.lonely } else { network.quiet }
    }

    /// The peer to hand over to in good order, if that is wanted.
    fn successor(&self, situation: &Situation) -> Option<String> {
        let wanted = |advert: &Advert| (self.group.retiring || self.handover_asked) && !advert.retiring;
        let fit = self
            .present()
            .filter(|(peer, it)| it.ready && wanted(it) && self.advantage(peer, it, situation) != Some(false));
        fit.map(|(_, advert)| advert.machine.clone()).next().filter(|_| self.is_active())
    }

    fn present(&self) -> impl Iterator<Item = (&Peer, &Advert)> {
        self.peers.values().filter_map(|peer| Some((peer, peer.present()?)))
    }

    /// The active peer.
    fn leader(&self) -> Option<(&Peer, &Advert)> {
        self.present().filter(|(_, advert)| advert.active).max_by_key(|(_, advert)| advert.term)
    }

    /// Whether the last active peer has this network. All have the default one.
    fn leader_has(&self, tag: Tag) -> bool {
        let advert = self.last_leader.as_ref().and_then(|name| self.peers.get(name)?.advert.as_ref());
        tag == Tag::DEFAULT || advert.is_some_and(|advert| advert.on(tag).is_some())
    }

    /// Hosts that would answer if the network worked. A standby has met few, so it borrows its peers'.
    fn witnesses(&self, interface: &Interface) -> Vec<Question> {
        let met = self.networks[&interface.tag].witnesses.iter();
        let met = met.map(|heard| Question { address: heard.address, of: Some(heard.mac) });
        let borrowed = self.peers.values().filter_map(|peer| peer.advert.as_ref()?.on(interface.tag));
        let borrowed = borrowed.flat_map(|network| &network.witnesses).filter_map(|it| from_octets(it));
        let others = interface.gateways.iter().chain(&interface.neighbours).copied().chain(borrowed);
        let mut seen = BTreeSet::new();
        met.chain(others.map(|address| Question { address, of: None })).filter(|it| seen.insert(it.address)).collect()
    }

    fn leaders_mac(&self, tag: Tag) -> Option<Mac> {
        self.peers.get(self.last_leader.as_ref()?)?.mac(tag)
    }

    fn is_active(&self) -> bool {
        matches!(self.role, Role::Active { .. })
    }

    fn is_led(&self) -> bool {
        self.leader().is_some_and(|(peer, _)| peer.silent < LATE)
    }

    fn is_ready(&self, situation: &Situation) -> bool {
        situation.loaded
            && (self.is_active() || situation.copied_from.is_some() && situation.copied_from == self.last_leader)
    }

    fn elapsed(&self, ticks: u32) -> Duration {
        self.group.advert / 2 * ticks
    }

    /// Whether the addresses should be announced again.
    pub fn take_contested(&mut self) -> bool {
        std::mem::take(&mut self.contested)
    }

    /// Starts the next round of adverts.
    pub fn next_sequence(&mut self) {
        self.sequence = self.sequence.wrapping_add(1);
    }

    /// All but its serial.
    pub fn advert(&self, situation: &Situation) -> Advert {
        let network = |interface: &Interface| NetworkAdvert {
            tag: interface.tag.0,
            mac: interface.mac.into(),
            quiet: self.quiet(interface.tag, situation),
            witnesses: self.networks[&interface.tag].witnesses.iter().map(|it| octets(it.address)).collect(),
        };
        Advert {
            machine: self.group.machine.clone(),
            serial: 0,
            sequence: self.sequence,
            reigns: self.reigns,
            findings: situation.findings,
            active: self.is_active(),
            term: if let Role::Active { term } = self.role { term } else { 0 },
            highest_term: self.highest_term,
            successor: if let Role::Resigned { successor } = &self.role { successor.clone() } else { String::new() },
            served: self.served,
            led: self.is_led(),
            loaded: situation.loaded,
            ready: self.is_ready(situation),
            retiring: self.group.retiring,
            draining: situation.carrying && !self.is_active(),
            networks: self.group.interfaces.iter().map(network).collect(),
        }
    }

    pub fn standing(&self, situation: &Situation) -> Standing {
        let (active, tags) = (self.is_active(), || self.networks.keys().copied());
        let path = |(peer, advert): (&Peer, &Advert)| {
            let configured = self.group.peers.iter().find(|it| it.machine == advert.machine)?;
            let mut working =
                self.group.interfaces.iter().filter(|it| peer.missed.get(&it.tag).is_some_and(|it| *it < TRIES));
            let (address, network) = working.find_map(|it| Some((configured.address_on(it)?, it.tag)))?;
            Some(PeerPath { machine: advert.machine.clone(), address, network, draining: advert.draining })
        };
        let split = |tag: &Tag| self.present().any(|(peer, _)| peer.missed.get(tag).is_some_and(|it| *it > COURTESY));
        let stranded: BTreeSet<_> =
            tags().filter(|tag| !active && self.last_leader.is_some() && !self.leader_has(*tag)).collect();
        let silent = self.peers.iter().filter(|(_, peer)| self.elapsed(peer.silent) >= SILENT);
        Standing {
            active,
            ready: self.is_ready(situation),
            drained: self.group.retiring && self.role == Role::Standby && !situation.carrying && !situation.parting,
            leader: self.last_leader.clone().filter(|_| !active),
            concurs: !active && self.leader().is_some_and(|(_, leader)| leader.findings == situation.findings),
            successor: self.successor(situation),
            settled: active
                && self.elapsed(self.age) >= SETTLED
                && self.present().all(|(_, it)| !it.draining && !it.active),
            held: tags().filter(|tag| active || situation.carrying && stranded.contains(tag)).collect(),
            stranded,
            peers: self.present().filter_map(path).collect(),
            silent_peers: silent.map(|(name, _)| name.clone()).collect(),
            split: tags().filter(split).collect(),
            takeovers: self.takeovers,
        }
    }
}
