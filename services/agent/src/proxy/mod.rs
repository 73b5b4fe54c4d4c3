//! The listeners that send a PROXY protocol header, which the kernel cannot do.
//!
//! Each core has a thread with its own socket for every frontend, so a connection never changes threads.
//! No thread exists until a listener needs one.

mod pump;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::task::AbortHandle;
use tokio::time::timeout;

use crate::config::{Endpoint, Frontend, ProxyVersion, Target, octets};
use crate::decision::Decision;
use crate::kernel;
use crate::selection::{GOLDEN, affinity_slots, deal, stable_hash};

const CONNECT: Duration = Duration::from_secs(5);
/// Endpoints that one connection may try.
const ATTEMPTS: usize = 3;

#[derive(Default)]
pub struct Proxy {
    workers: Vec<Handle>,
    listeners: BTreeMap<Frontend, Listening>,
}

struct Listening {
    route: Arc<ArcSwap<Route>>,
    acceptors: Vec<AbortHandle>,
}

struct Route {
    version: ProxyVersion,
    idle: Duration,
    /// Each with the sum of the weights up to and with its own.
    endpoints: Vec<(u64, Target)>,
    /// Empty without client affinity.
    slots: Vec<Target>,
    turn: AtomicU64,
}

impl Proxy {
    /// Opens and updates listeners. Call it before the rules send connections to them.
    pub fn open(&mut self, decision: &Decision) -> Result<()> {
        for balancer in &decision.config.balancers {
            for (frontend, listener, choice) in decision.frontends(balancer) {
                let Some(version) = listener.proxy else { continue };
                let slots = balancer.affinity.then(|| affinity_slots(listener.endpoints.len()));
                let route = Arc::new(Route::new(version, listener.idle_seconds, &choice.endpoints, slots));
                match self.listeners.get(&frontend) {
                    // Without endpoints the rules refuse. Until they do, the old ones are better than none.
                    Some(_) if route.endpoints.is_empty() => {}
                    Some(listening) => listening.route.store(route),
                    None => self.listen(frontend, route).with_context(|| format!("cannot listen on {frontend:?}"))?,
                }
            }
        }
        Ok(())
    }

    /// Closes the listeners that the rules no longer send connections to. Their connections go on.
    pub fn close_unused(&mut self, decision: &Decision) {
        let frontends = decision.config.balancers.iter().flat_map(|balancer| balancer.frontends());
        let used: Vec<_> = frontends.filter(|(_, listener)| listener.proxy.is_some()).map(|it| it.0).collect();
        self.listeners.retain(|frontend, _| used.contains(frontend));
    }

    fn listen(&mut self, frontend: Frontend, route: Arc<Route>) -> io::Result<()> {
        while self.workers.len() < std::thread::available_parallelism()?.get() {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
            self.workers.push(runtime.handle().clone());
            crate::spawn_vital("proxy", move || runtime.block_on(std::future::pending()))?;
        }
        let address = SocketAddr::new(frontend.address, frontend.port);
        let mut listening = Listening { route: Arc::new(route.into()), acceptors: Vec::new() };
        for worker in &self.workers {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
            socket.set_reuse_address(true)?;
            socket.set_reuse_port(true)?;
            socket.set_freebind_v4(true)?;
            // Accepted sockets inherit it.
            socket.set_tcp_nodelay(true)?;
            socket.bind(&address.into())?;
            socket.listen(i32::MAX)?;
            let _runtime = worker.enter();
            let accepting = accept(TcpListener::from_std(socket.into())?, address, listening.route.clone());
            listening.acceptors.push(worker.spawn(accepting).abort_handle());
        }
        self.listeners.insert(frontend, listening);
        Ok(())
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.acceptors.iter().for_each(AbortHandle::abort);
    }
}

impl Route {
    fn new(version: ProxyVersion, idle_seconds: u32, endpoints: &[Endpoint], slots: Option<usize>) -> Self {
        let summed = endpoints.iter().filter(|endpoint| endpoint.weight > 0).scan(0, |sum, endpoint| {
            *sum += u64::from(endpoint.weight);
            Some((*sum, endpoint.target))
        });
        Self {
            version,
            idle: Duration::from_secs(idle_seconds.into()),
            endpoints: summed.collect(),
            slots: slots.map(|slots| deal(endpoints, slots)).unwrap_or_default(),
            turn: AtomicU64::new(0),
        }
    }

    /// The endpoints to try, in order.
    fn candidates(&self, client: IpAddr) -> impl Iterator<Item = Target> {
        let total = self.endpoints.last().map_or(0, |(sum, _)| *sum);
        let point = ((u128::from(self.turn.fetch_add(GOLDEN, Ordering::Relaxed)) * u128::from(total)) >> 64) as u64;
        let first = self.endpoints.partition_point(|(sum, _)| *sum <= point);
        let own = (!self.slots.is_empty()).then(|| self.slots[stable_hash(octets(client)) as usize % self.slots.len()]);
        let in_turn = self.endpoints[first..].iter().chain(&self.endpoints[..first]).map(|(_, target)| *target);
        own.into_iter().chain(in_turn.filter(move |target| Some(*target) != own)).take(ATTEMPTS)
    }
}

async fn accept(listener: TcpListener, address: SocketAddr, route: Arc<ArcSwap<Route>>) {
    loop {
        match listener.accept().await {
            Ok((client, from)) => drop(tokio::spawn(serve(client, from, address, route.load_full()))),
            Err(error) => {
                tracing::warn!(%address, "cannot accept: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn serve(client: TcpStream, from: SocketAddr, to: SocketAddr, route: Arc<Route>) {
    let mut server = None;
    for target in route.candidates(from.ip()) {
        if let Ok(Ok(connected)) = timeout(CONNECT, dial(target)).await {
            server = Some(connected);
            break;
        }
    }
    let (header, idle) = (header(route.version, from, to), route.idle);
    drop(route);
    let finished = match &server {
        Some(server) => pump::both_ways(&client, server, header, idle).await.is_ok(),
        None => false,
    };
    // Neither side may take a broken connection for one that ended in good order.
    if !finished {
        server.iter().chain([&client]).for_each(|stream| _ = SockRef::from(stream).set_linger(Some(Duration::ZERO)));
    }
}

async fn dial(target: Target) -> io::Result<TcpStream> {
    let socket = kernel::socket_towards(target)?;
    socket.set_tcp_nodelay(true)?;
    // The header follows at once, and carries the handshake's last ACK.
    socket.set_tcp_quickack(false)?;
    kernel::connect(socket, target).await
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
