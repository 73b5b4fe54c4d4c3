//! Walks the active machine's connection table once a second, to copy it to the peers, to end the flows
//! that the configuration no longer allows, and to count.
//!
//! Following the kernel's events instead would more than double the cost of a short connection.

mod adoption;
mod census;
mod copy;
mod nudge;
mod packet;
mod relay;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use adoption::Adoption;
use anyhow::Result;
use arc_swap::ArcSwapOption;
pub use census::Census;
use census::Tally;
use copy::Links;
pub use nudge::nudge;
use tokio::sync::{oneshot, watch};

use crate::config::{Config, FrontendPort, Protocol};
use crate::decision::Decision;
use crate::failover::{Failover, Standing};
use crate::kernel::conntrack::{Conntrack, Flow, Key, Translation};
use crate::kernel::settings;
use crate::rules::Rules;

const PERIOD: Duration = Duration::from_secs(1);
/// A new leader leaves its predecessor's table alone for this long, while stray packets still pass there.
const TRUCE: Duration = Duration::from_millis(300);

enum Request {
    Walk,
    /// Answered with whether this peer now has every flow.
    Flush(String, oneshot::Sender<bool>),
    LookAway(oneshot::Sender<()>),
    Adopt(Arc<Config>, oneshot::Sender<()>),
}

pub struct Flows {
    requests: mpsc::Sender<Request>,
    decision: Arc<ArcSwapOption<Decision>>,
    census: watch::Sender<Census>,
    /// The table may lack connections of the proxy.
    blind: watch::Sender<bool>,
}

impl Flows {
    pub fn start(failover: &Arc<Failover>) -> Result<Self> {
        let ((requests, inbox), rules) = (mpsc::channel(), Rules::open()?);
        let blind = watch::Sender::new(rules.are_bare());
        let flows = Self { requests, decision: Arc::default(), census: watch::Sender::default(), blind };
        let walker = Walker {
            failover: failover.clone(),
            decision: flows.decision.clone(),
            census: flows.census.clone(),
            blind: flows.blind.clone(),
            adoption: Adoption::default(),
            table: Conntrack::open()?,
            links: Links::default(),
            copied: HashMap::new(),
            born: Instant::now(),
            walks: 0,
            rules,
            idle_at: None,
        };
        crate::spawn_vital("flows", move || walker.run(&inbox))?;
        copy::receive(failover.clone())?;
        relay::start(failover.clone())?;
        Ok(flows)
    }

    /// Call it before the rules follow, so that no flow which they admit is judged by an older decision.
    pub fn judge_by(&self, decision: Arc<Decision>) {
        self.decision.store(Some(decision));
    }

    pub fn walk_now(&self) {
        _ = self.requests.send(Request::Walk);
    }

    /// Returns whether `peer` has confirmed that it has every flow.
    pub async fn flush(&self, peer: &str) -> bool {
        self.ask(|reply| Request::Flush(peer.to_owned(), reply)).await.unwrap_or(false)
    }

    /// Stops relying on the table, unless it has a translated flow. Call it once the rules admit no new one.
    pub async fn look_away(&self) {
        self.ask(Request::LookAway).await;
    }

    /// Completes the table, and relies on it again. Call it once the rules track new connections.
    pub async fn adopt(&self, config: Arc<Config>) {
        self.ask(|reply| Request::Adopt(config, reply)).await;
    }

    pub fn is_blind(&self) -> bool {
        *self.blind.borrow()
    }

    pub async fn regain_sight(&self) {
        _ = self.blind.subscribe().wait_for(|blind| !blind).await;
    }

    async fn ask<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        _ = self.requests.send(request(reply));
        answer.await.ok()
    }

    pub fn census(&self) -> watch::Receiver<Census> {
        self.census.subscribe()
    }
}

struct Walker {
    failover: Arc<Failover>,
    decision: Arc<ArcSwapOption<Decision>>,
    census: watch::Sender<Census>,
    blind: watch::Sender<bool>,
    adoption: Adoption,
    table: Conntrack,
    links: Links,
    /// What the peers have.
    copied: HashMap<Key, Copied>,
    born: Instant,
    walks: u8,
    /// For their counters.
    rules: Rules,
    /// The traffic before the last walk, if that met no flow that needs another.
    idle_at: Option<u64>,
}

struct Copied {
    /// Changes with the flow's state and translation.
    version: u32,
    /// When the copy runs out, in seconds since `born`.
    expiry: u32,
    /// The last walk that met the flow.
    walk: u8,
}

impl Walker {
    fn run(mut self, inbox: &mpsc::Receiver<Request>) -> Result<()> {
        let (mut next, mut was_active) = (Instant::now(), false);
        loop {
            let first = match inbox.recv_timeout(next.saturating_duration_since(Instant::now())) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                first => first.ok(),
            };
            let asked = first.is_some();
            let mut flush = None;
            for request in first.into_iter().chain(inbox.try_iter()) {
                match request {
                    Request::Walk => {}
                    Request::Flush(peer, reply) => flush = Some((peer, reply)),
                    Request::LookAway(reply) => self.look_away().map(|()| _ = reply.send(()))?,
                    Request::Adopt(config, reply) => self.adopt(&config).map(|()| _ = reply.send(()))?,
                }
            }
            self.adoption.review(&mut self.table)?;
            let (started, standing) = (Instant::now(), self.failover.standing());
            next = started + PERIOD;
            if standing.active && !was_active {
                self.failover.update(|situation| situation.copied_from = None);
                std::thread::sleep(TRUCE);
            }
            if standing.active && self.links.connect(&standing.peers) {
                self.copied.values_mut().for_each(|copied| copied.expiry = 0);
            }
            // A machine that has just resigned sends what it learnt since the last walk.
            if standing.active || was_active {
                // A walk visits every bucket, however few flows there are. Until it is settled, peers may add some.
                let traffic = self.traffic();
                if asked || flush.is_some() || !standing.settled || traffic.is_none() || traffic != self.idle_at {
                    let met = self.walk(flush.is_some() || !standing.active)?;
                    self.idle_at = traffic.filter(|_| !met);
                }
                let confirmed = self.links.finish(flush.as_ref().map(|(peer, _)| peer.as_str()));
                flush.map(|(_, reply)| reply.send(confirmed));
            }
            if !standing.active {
                (self.links, self.copied) = Default::default();
                crate::publish(&self.census, Census::default());
                self.drain(&standing)?;
            }
            was_active = standing.active;
        }
    }

    fn look_away(&mut self) -> Result<()> {
        let mut translating = false;
        self.table.each(|flow, _| translating |= flow.translation.is_some() && !flow.is_closed())?;
        if !translating {
            self.adoption = Adoption::default();
            self.blind.send_replace(true);
        }
        Ok(())
    }

    fn adopt(&mut self, config: &Config) -> Result<()> {
        self.adoption.adopt(&mut self.table, config)?;
        self.blind.send_replace(false);
        Ok(())
    }

    /// The bytes that have passed the listeners that need walks.
    /// None while the rules are being swapped, or the table is filling up.
    fn traffic(&mut self) -> Option<u64> {
        let counters = self.rules.counters().inspect_err(|_| self.rules.find_table()).ok()?;
        let (decision, (entries, capacity)) = (self.decision.load_full()?, settings::table_use().ok()?);
        let counts = counters.iter().filter(|(frontend, _)| needs_walks(&decision, frontend));
        (entries < capacity / 2).then(|| counts.map(|(_, counts)| counts.bytes_in + counts.bytes_out).sum())
    }

    /// Returns whether it met a flow that needs another walk.
    /// Connections that are still opening are worth copying only when the peer is about to need them.
    fn walk(&mut self, opening_too: bool) -> Result<bool> {
        let Some(decision) = self.decision.load_full() else { return Ok(true) };
        let Self { links, copied, .. } = self;
        self.walks = self.walks.wrapping_add(1);
        let (walk, now) = (self.walks, self.born.elapsed().as_secs() as u32);
        let (mut tally, mut suspects, mut met) = (Tally::new(&decision), Vec::new(), false);
        self.table.each(|flow, message| {
            met |= flow.translation.is_some() || needs_walks(&decision, &flow.key.frontend);
            if flow.is_closed() {
                return;
            }
            tally.add(&flow);
            if !allows(&decision, &flow) {
                suspects.push(flow);
            }
            let wanted = !links.is_empty() && (opening_too || !flow.is_opening());
            let Some(translation) = flow.translation.filter(|_| wanted) else { return };
            let version = version(&flow, translation);
            let copy = copied.entry(flow.key).or_insert(Copied { version, expiry: 0, walk });
            if copy.version != version || copy.expiry <= now + flow.seconds_left {
                links.put(message);
                (copy.version, copy.expiry) = (version, now + copy::lifetime(&flow));
            }
            copy.walk = walk;
        })?;
        copied.retain(|key, copy| {
            if copy.walk != walk {
                links.remove(*key);
            }
            copy.walk == walk
        });
        copied.shrink_to(2 * copied.len());

        let latest = self.decision.load_full().unwrap_or_else(|| decision.clone());
        suspects.iter().filter(|flow| !allows(&latest, flow)).try_for_each(|flow| self.table.delete(flow.key))?;
        self.table.flush()?;
        let (entries, capacity) = settings::table_use()?;
        crate::publish(&self.census, tally.finish(entries, capacity));
        Ok(met)
    }

    /// Notices the end of the last connection that only this machine can carry.
    fn drain(&mut self, standing: &Standing) -> Result<()> {
        if self.failover.situation().carrying && !*self.blind.borrow() {
            let mut carrying = false;
            self.table.each(|flow, _| {
                let stranded = flow.translation.is_none() || standing.stranded.contains(&flow.network);
                carrying |= stranded && flow.key.frontend.protocol == Protocol::Tcp && !flow.is_closed();
                // After a reset whose sequence number the table doubts, an entry outlives its socket by 5 minutes.
                if flow.translation.is_none() && !flow.is_closed() && !flow.is_opening() {
                    self.adoption.doubt(flow.key);
                }
            })?;
            self.failover.update(|situation| situation.carrying = carrying || self.failover.standing().active);
        }
        Ok(())
    }
}

fn version(flow: &Flow, translation: Translation) -> u32 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::new().hash_one((flow.state, translation)) as u32
}

/// A proxied connection is never copied, so only a limit needs it counted.
fn needs_walks(decision: &Decision, frontend: &FrontendPort) -> bool {
    let limited = |balancer: usize| decision.config.balancers[balancer].max_connections.is_some();
    decision.choices.get(frontend).is_none_or(|choice| !choice.proxied || limited(choice.balancer))
}

/// A TCP connection outlives its endpoint's and its listener's removal. Nothing outlives a narrower source range.
/// A flow that is deleted starts anew with its next packet, on an endpoint that is in use.
fn allows(decision: &Decision, flow: &Flow) -> bool {
    let Key { client, frontend } = flow.key;
    let drains = frontend.protocol == Protocol::Tcp && !flow.is_unanswered();
    let Some(choice) = decision.choices.get(&frontend) else {
        return drains && decision.config.group.interfaces[0].frontends.contains(&frontend.address);
    };
    let in_use = flow.translation.is_none_or(|translation| choice.has(translation.endpoint));
    decision.config.balancers[choice.balancer].admits(client.ip()) && (drains || in_use)
}
