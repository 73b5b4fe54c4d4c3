//! What a machine tells each peer, over every network that they share, once an interval and on every change.

use crate::config::Tag;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Advert {
    #[prost(string, tag = 1)]
    pub machine: String,
    /// Rises with each advert, also across restarts.
    #[prost(uint64, tag = 2)]
    pub serial: u64,
    /// Rises once an interval.
    #[prost(uint32, tag = 3)]
    pub sequence: u32,
    #[prost(bool, tag = 4)]
    pub active: bool,
    #[prost(uint64, tag = 5)]
    pub term: u64,
    #[prost(uint64, tag = 6)]
    pub highest_term: u64,
    /// It has just resigned in favour of this machine.
    #[prost(string, tag = 7)]
    pub successor: String,
    /// The last request for a handover that it has seen.
    #[prost(uint64, tag = 8)]
    pub served: u64,
    /// It hears an active machine.
    #[prost(bool, tag = 9)]
    pub led: bool,
    /// Its rules are in force.
    #[prost(bool, tag = 10)]
    pub loaded: bool,
    /// It has the flows too.
    #[prost(bool, tag = 11)]
    pub ready: bool,
    #[prost(bool, tag = 12)]
    pub retiring: bool,
    /// It still carries connections from when it was active, and wants their packets.
    #[prost(bool, tag = 13)]
    pub draining: bool,
    #[prost(message, repeated, tag = 14)]
    pub networks: Vec<NetworkAdvert>,
    /// Changes each time that it becomes active.
    #[prost(uint32, tag = 15)]
    pub reigns: u32,
    /// A digest of its checks' latest results.
    #[prost(fixed64, tag = 16)]
    pub findings: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct NetworkAdvert {
    #[prost(uint32, tag = 1)]
    pub tag: u32,
    #[prost(bytes, tag = 2)]
    pub mac: Vec<u8>,
    /// Ticks since it heard anyone there.
    #[prost(uint32, tag = 3)]
    pub quiet: u32,
    /// The addresses of hosts that it has heard there.
    #[prost(bytes, repeated, tag = 4)]
    pub witnesses: Vec<Vec<u8>>,
}

impl Advert {
    pub fn on(&self, tag: Tag) -> Option<&NetworkAdvert> {
        self.networks.iter().find(|network| network.tag == tag.0)
    }

    /// Of several standbys, the one with the lowest takes over.
    pub fn rank(&self) -> (usize, bool, bool, &str) {
        let cut_off = self.networks.iter().filter(|network| network.quiet >= super::election::LOST).count();
        (cut_off, !self.ready, self.retiring, &self.machine)
    }

    /// What peers must hear of at once.
    pub fn news(&self) -> ([bool; 5], String) {
        ([self.active, self.loaded, self.ready, self.retiring, self.draining], self.successor.clone())
    }
}
