//! The listeners that send a PROXY protocol header, which the kernel cannot do.
//!
//! Each core has a thread with its own socket for every frontend, so a connection never changes threads.
//! No thread exists until a listener needs one.

mod connection;
mod post;
mod pump;
mod route;
mod worker;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use route::Route;
use socket2::{Domain, Socket, Type};
use worker::{Listener, Order, Worker};

use crate::config::{FrontendPort, ProxyVersion};
use crate::decision::Decision;
use crate::rules::Counters;
use crate::selection::affinity_slots;

#[derive(Default)]
pub struct Proxy {
    workers: Vec<Worker>,
    routes: BTreeMap<FrontendPort, Arc<ArcSwap<Route>>>,
}

impl Proxy {
    /// Opens and updates listeners. Call it before the rules send connections to them.
    pub fn open(&mut self, decision: &Decision) -> Result<()> {
        for balancer in &decision.config.balancers {
            for (frontend, listener, choice) in decision.frontends(balancer) {
                let Some(version) = listener.proxy else { continue };
                let slots = balancer.affinity.then(|| affinity_slots(listener.endpoints.len()));
                let meter = self.routes.get(&frontend).map(|known| known.load().meter.clone()).unwrap_or_default();
                let route = Arc::new(Route::new(version, listener.idle_seconds, &choice.endpoints, slots, meter));
                match self.routes.get(&frontend) {
                    // Without endpoints the rules refuse. Until they do, the old ones are better than none.
                    Some(_) if route.is_empty() => {}
                    Some(known) => known.store(route),
                    None => self.listen(frontend, route).with_context(|| format!("cannot listen on {frontend:?}"))?,
                }
            }
        }
        Ok(())
    }

    /// Closes the listeners that the rules no longer send connections to. Their connections go on.
    pub fn close_unused(&mut self, decision: &Decision) -> io::Result<()> {
        let frontends = decision.config.balancers.iter().flat_map(|balancer| balancer.frontends());
        let used: Vec<_> = frontends.filter(|(_, listener)| listener.proxy.is_some()).map(|it| it.0).collect();
        for (frontend, _) in self.routes.extract_if(.., |frontend, _| !used.contains(frontend)) {
            let address = SocketAddr::new(frontend.address, frontend.port);
            self.workers.iter().try_for_each(|worker| worker.order(Order::Close(address)))?;
        }
        Ok(())
    }

    /// Fills in the bytes of its listeners. A rule that counted them would cost a stream 1% of its rate.
    pub fn count(&self, counters: &mut Counters) {
        for (frontend, route) in &self.routes {
            let counts = counters.entry(*frontend).or_default();
            [counts.bytes_in, counts.bytes_out] = route.load().meter.each_ref().map(|bytes| bytes.load(Relaxed));
        }
    }

    fn listen(&mut self, frontend: FrontendPort, route: Arc<Route>) -> io::Result<()> {
        while self.workers.len() < std::thread::available_parallelism()?.get() {
            self.workers.push(Worker::start()?);
        }
        let (address, route) = (SocketAddr::new(frontend.address, frontend.port), Arc::new(ArcSwap::new(route)));
        let sockets: Vec<_> = self.workers.iter().map(|_| bind(address)).collect::<io::Result<_>>()?;
        for (worker, socket) in self.workers.iter().zip(sockets) {
            worker.order(Order::Listen(Listener { socket, address, route: route.clone() }))?;
        }
        self.routes.insert(frontend, route);
        Ok(())
    }
}

fn bind(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    socket.set_freebind_v4(true)?;
    // Accepted sockets inherit it.
    send_at_once(&socket)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    // And this, which listening resets.
    socket.set_tcp_quickack(false)?;
    Ok(socket)
}

/// Neither Nagle's algorithm nor pacing holds a packet back. Where BBR is the default, it sets a timer for nearly every
/// packet of a stream, which costs a virtual machine a tenth of its rate.
fn send_at_once(socket: &Socket) -> io::Result<()> {
    // A kernel without it keeps its default.
    _ = socket.set_tcp_congestion(b"cubic");
    socket.set_tcp_nodelay(true)
}

pub fn header(version: ProxyVersion, from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    use ppp::v2::{Builder, Command, Protocol, Version};
    match version {
        ProxyVersion::V1 => ppp::v1::Addresses::from((from, to)).to_string().into_bytes(),
        ProxyVersion::V2 => Builder::with_addresses(Version::Two | Command::Proxy, Protocol::Stream, (from, to))
            .build()
            .expect("two addresses fit a header"),
    }
}
