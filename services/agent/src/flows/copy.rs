//! Copies flows from the active machine straight into each peer's kernel, so that a takeover has nothing to load.
//!
//! A TCP connection to a peer starts with every flow, and goes on with changes. A frame is a kind, a
//! length of two bytes, and a flow as the sender's kernel described it.

use std::collections::HashSet;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::Type;

use crate::PEER_PORT;
use crate::config::Target;
use crate::failover::{Failover, PeerPath};
use crate::kernel;
use crate::kernel::conntrack::{Conntrack, Flow, Key};

const PUT: u8 = 1;
const REMOVE: u8 = 2;
/// Ends a walk.
const END: u8 = 3;
/// Ends a walk, and is answered with one byte.
const CONFIRM: u8 = 4;

const CONNECT: Duration = Duration::from_millis(250);
/// A peer that takes nothing for this long is left behind, and starts over.
const STALL: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(10);

/// The seconds that a copy lasts. The margin spares sending a busy flow again at every walk.
pub fn lifetime(flow: &Flow) -> u32 {
    flow.seconds_left.saturating_add((flow.seconds_left / 4).max(10))
}

/// The sender's connections. One that fails is dropped.
#[derive(Default)]
pub struct Links(Vec<(String, Target, BufWriter<TcpStream>)>);

impl Links {
    /// Returns whether a connection is new, and needs every flow.
    pub fn connect(&mut self, peers: &[PeerPath]) -> bool {
        let target =
            |peer: &PeerPath| Target { address: SocketAddr::new(peer.address, PEER_PORT), network: peer.network };
        self.0.retain(|(_, linked, _)| peers.iter().any(|peer| target(peer) == *linked));
        let before = self.0.len();
        for peer in peers {
            if self.0.iter().all(|(machine, ..)| *machine != peer.machine) {
                match dial(target(peer)) {
                    Ok(stream) => self.0.push((peer.machine.clone(), target(peer), BufWriter::new(stream))),
                    Err(error) => tracing::warn!(peer = peer.machine, "cannot copy flows: {error}"),
                }
            }
        }
        self.0.len() > before
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn put(&mut self, message: &[u8]) {
        self.each(|_, stream| write_frame(stream, PUT, message));
    }

    pub fn remove(&mut self, key: Key) {
        self.each(|_, stream| write_frame(stream, REMOVE, &key.encode()));
    }

    /// Returns whether the peer `confirming` has put all in its kernel.
    pub fn finish(&mut self, confirming: Option<&str>) -> bool {
        let mut confirmed = false;
        self.each(|machine, stream| {
            let confirms = confirming == Some(machine);
            write_frame(stream, if confirms { CONFIRM } else { END }, &[])?;
            stream.flush()?;
            if confirms {
                stream.get_ref().read_exact(&mut [0])?;
                confirmed = true;
            }
            Ok(())
        });
        confirmed
    }

    fn each(&mut self, mut send: impl FnMut(&str, &mut BufWriter<TcpStream>) -> io::Result<()>) {
        self.0.retain_mut(|(peer, _, stream)| {
            let sent = send(peer, stream).inspect_err(|error| tracing::info!(peer, "stopped copying flows: {error}"));
            // Dropping the writer would else wait for the peer once more.
            sent.inspect_err(|_| _ = stream.get_ref().shutdown(std::net::Shutdown::Both)).is_ok()
        });
    }
}

fn dial(target: Target) -> io::Result<TcpStream> {
    let socket = kernel::socket_towards(target)?;
    socket.connect_timeout(&target.address.into(), CONNECT)?;
    socket.set_nonblocking(false)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_write_timeout(Some(STALL))?;
    socket.set_read_timeout(Some(3 * STALL))?;
    socket.set_tcp_user_timeout(Some(3 * STALL))?;
    Ok(socket.into())
}

fn write_frame(out: &mut impl Write, kind: u8, body: &[u8]) -> io::Result<()> {
    let [high, low] = (body.len() as u16).to_be_bytes();
    out.write_all(&[kind, high, low])?;
    out.write_all(body)
}

/// Takes flows from peers, and from no one else.
pub fn receive(failover: Arc<Failover>) -> Result<()> {
    let socket = kernel::bind_everywhere(Type::STREAM, PEER_PORT)?;
    socket.listen(16)?;
    let listener = TcpListener::from(socket);
    Ok(crate::spawn_vital("copies", move || {
        loop {
            let Ok((stream, from)) = listener.accept() else {
                std::thread::sleep(CONNECT);
                continue;
            };
            let Some(peer) = failover.situation().group.peer_at(from.ip()).map(|it| it.machine.clone()) else {
                continue;
            };
            let failover = failover.clone();
            std::thread::spawn(move || {
                let Err(error) = follow(&stream, &peer, &failover);
                tracing::debug!(peer, "stopped taking flows: {error:#}");
            });
        }
    })?)
}

/// Only the leader's word replaces or removes a flow. Any other peer, such as one that has
/// just resigned, can only add those that this machine lacks.
fn follow(mut stream: &TcpStream, peer: &str, failover: &Failover) -> Result<std::convert::Infallible> {
    stream.set_read_timeout(Some(SILENCE))?;
    let (mut reader, mut table, mut body) = (BufReader::new(stream), Conntrack::open()?, Vec::new());
    let standing = failover.changes();
    let leads = || standing.borrow().leader.as_deref() == Some(peer);
    let mut obeyed = leads();
    // The flows of the first walk, which has them all.
    let mut snapshot = obeyed.then(HashSet::new);
    let mut group = failover.situation().group;
    loop {
        let mut header = [0; 3];
        reader.read_exact(&mut header)?;
        body.resize(u16::from_be_bytes([header[1], header[2]]).into(), 0);
        reader.read_exact(&mut body)?;
        ensure!(obeyed || !leads(), "it has become the leader, and must start over");
        obeyed = leads();
        match header[0] {
            PUT => {
                let flow = Flow::parse(&body).context("a flow is malformed")?;
                let Some(translation) = flow.translation.filter(|_| group.interface(flow.network).is_some()) else {
                    continue;
                };
                if obeyed {
                    table.make_room(flow.key, translation)?;
                }
                table.insert(&flow, lifetime(&flow))?;
                snapshot.as_mut().map(|snapshot| snapshot.insert(flow.key));
            }
            REMOVE if obeyed => table.delete(Key::parse(&body).context("a flow is malformed")?)?,
            END | CONFIRM => {
                table.flush()?;
                if let Some(snapshot) = snapshot.take().filter(|_| obeyed) {
                    sweep(&mut table, &snapshot, failover)?;
                }
                if obeyed {
                    failover.update(|situation| situation.copied_from = Some(peer.to_owned()));
                }
                if header[0] == CONFIRM {
                    ensure!(obeyed, "it is not the leader");
                    stream.write_all(&[CONFIRM])?;
                }
                group = failover.situation().group;
            }
            _ => {}
        }
    }
}

/// Deletes the flows that ended while no one was telling this machine. Those that the leader cannot carry stay.
fn sweep(table: &mut Conntrack, alive: &HashSet<Key>, failover: &Failover) -> io::Result<()> {
    let (stranded, mut ended) = (failover.standing().stranded, Vec::new());
    table.each(|flow, _| {
        if flow.translation.is_some() && !stranded.contains(&flow.network) && !alive.contains(&flow.key) {
            ended.push(flow.key);
        }
    })?;
    ended.into_iter().try_for_each(|key| table.delete(key))?;
    table.flush()
}
