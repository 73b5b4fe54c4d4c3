//! Puts the proxy's connections into the connection table when the machine starts tracking again, so that limits,
//! source ranges and draining find them there as if they had always been.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use procfs::net::{TcpState, tcp, tcp6};

use crate::config::{Config, FrontendPort, Protocol};
use crate::kernel::conntrack::{Conntrack, Flow, Key};

/// Listing many sockets is slow, so the pause after a review is this many times its length.
const REST: u32 = 20;
/// A drain may be waiting for the next.
const LONGEST_REST: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Adoption {
    /// The entries that may never close by themselves, because the table missed a packet of their ending.
    doubtful: HashSet<Key>,
    next_review: Option<Instant>,
}

impl Adoption {
    /// Call it once new connections are tracked.
    pub fn adopt(&mut self, table: &mut Conntrack, config: &Config) -> Result<()> {
        let frontends = &config.group.interfaces[0].frontends;
        // These may be left from the last time of tracking. One that began as it ended has no mark.
        let proxied = |flow: &Flow| flow.translation.is_none() && frontends.contains(&flow.key.frontend.address);
        table.each_marked(0, |flow, _| self.doubtful.extend(proxied(&flow).then_some(flow.key)))?;
        for key in sockets(|address| frontends.contains(address))?.into_keys() {
            table.delete(key)?;
            table.insert(&Flow::proxied(key), config.longest_idle_seconds(Protocol::Tcp))?;
            self.doubtful.insert(key);
        }
        self.next_review = None;
        Ok(table.flush()?)
    }

    /// Has the next review look for this flow's socket.
    pub fn doubt(&mut self, key: Key) {
        self.doubtful.insert(key);
    }

    /// Removes the doubtful entries whose sockets are gone. One that is still open both ways will end in plain sight.
    pub fn review(&mut self, table: &mut Conntrack) -> Result<()> {
        let started = Instant::now();
        if self.doubtful.is_empty() || self.next_review.is_some_and(|next| started < next) {
            return Ok(());
        }
        let frontends: HashSet<_> = self.doubtful.iter().map(|key| key.frontend.address).collect();
        let sockets = sockets(|address| frontends.contains(address))?;
        self.doubtful.extract_if(|key| !sockets.contains_key(key)).try_for_each(|key| table.delete(key))?;
        self.doubtful.retain(|key| sockets[key] != TcpState::Established);
        self.doubtful.shrink_to_fit();
        self.next_review = Some(Instant::now() + LONGEST_REST.min(started.elapsed() * REST));
        Ok(table.flush()?)
    }
}

/// The connections to some addresses. They include those that the proxy has closed while the kernel has bytes to send.
fn sockets(wanted: impl Fn(&IpAddr) -> bool) -> Result<HashMap<Key, TcpState>> {
    let mut sockets = HashMap::new();
    // Twice, since a listing can pass over a socket when another closes.
    for list in [tcp, tcp6, tcp, tcp6] {
        let open = list()?.into_iter().filter(|it| !matches!(it.state, TcpState::Listen | TcpState::TimeWait));
        for socket in open.filter(|it| wanted(&it.local_address.ip())) {
            let (address, port) = (socket.local_address.ip(), socket.local_address.port());
            let frontend = FrontendPort { address, protocol: Protocol::Tcp, port };
            sockets.insert(Key { client: socket.remote_address, frontend }, socket.state);
        }
    }
    Ok(sockets)
}
