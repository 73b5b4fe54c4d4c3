//! Where a proxied listener sends its new connections.

use std::iter::Flatten;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::config::{Endpoint, ProxyVersion, Target, octets};
use crate::selection::{GOLDEN, deal, stable_hash};

/// Endpoints that one connection may try.
const ATTEMPTS: usize = 3;

pub type Candidates = Flatten<std::array::IntoIter<Option<Target>, ATTEMPTS>>;

/// The bytes that a frontend's clients have sent, and those that its endpoints have. It outlives changes of the route.
pub type Meter = Arc<[AtomicU64; 2]>;

pub struct Route {
    pub meter: Meter,
    pub version: ProxyVersion,
    pub idle_seconds: u32,
    /// The last client spoke without waiting for its server.
    pub clients_begin: AtomicBool,
    /// Each with the sum of the weights up to and with its own.
    endpoints: Vec<(u64, Target)>,
    /// Empty without client affinity.
    slots: Vec<Target>,
    turn: AtomicU64,
}

impl Route {
    pub fn new(
        version: ProxyVersion,
        idle_seconds: u32,
        endpoints: &[Endpoint],
        slots: Option<usize>,
        meter: Meter,
    ) -> Self {
        let summed = endpoints.iter().filter(|endpoint| endpoint.weight > 0).scan(0, |sum, endpoint| {
            *sum += u64::from(endpoint.weight);
            Some((*sum, endpoint.target))
        });
        Self {
            meter,
            version,
            idle_seconds,
            clients_begin: AtomicBool::new(false),
            endpoints: summed.collect(),
            slots: slots.map(|slots| deal(endpoints, slots)).unwrap_or_default(),
            turn: AtomicU64::new(0),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.endpoints.is_empty()
    }

    /// The endpoints to try, in order.
    pub fn candidates(&self, client: IpAddr) -> Candidates {
        let total = self.endpoints.last().map_or(0, |(sum, _)| *sum);
        let point = ((u128::from(self.turn.fetch_add(GOLDEN, Ordering::Relaxed)) * u128::from(total)) >> 64) as u64;
        let first = self.endpoints.partition_point(|(sum, _)| *sum <= point);
        let own = (!self.slots.is_empty()).then(|| self.slots[stable_hash(octets(client)) as usize % self.slots.len()]);
        let in_turn = self.endpoints[first..].iter().chain(&self.endpoints[..first]).map(|(_, target)| *target);
        let mut all = own.into_iter().chain(in_turn.filter(|target| Some(*target) != own));
        [(); ATTEMPTS].map(|()| all.next()).into_iter().flatten()
    }
}
