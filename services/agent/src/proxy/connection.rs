//! One proxied connection, from finding an endpoint to the end of both directions. An error ends it with resets.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::net::SendFlags;
use socket2::Socket;

use super::post::{Letter, Receipt};
use super::pump::{End, Pump, Scratch};
use super::route::{Candidates, Meter, Route};
use crate::config::Target;
use crate::kernel;

const CONNECT_SECONDS: u32 = 5;
const CLIENT: usize = 0;
const SERVER: usize = 1;

pub struct Connection {
    key: usize,
    client: End,
    server: End,
    stage: Stage,
    meter: Meter,
    idle_seconds: u32,
    /// Ticks since the last event.
    quiet: u32,
    /// Until then, the header and the first ACK to the client may wait for bytes to share a packet with.
    grace: Option<Instant>,
}

enum Stage {
    /// The client is not listened to yet.
    Dialing {
        header: Vec<u8>,
        others: Candidates,
        route: Arc<Route>,
    },
    /// The server has answered, and the header waits for the client's first bytes.
    Waiting {
        header: Vec<u8>,
        route: Arc<Route>,
    },
    Open {
        up: Pump,
        down: Pump,
    },
}

pub enum Next {
    Wait,
    /// It has more to do, after the others.
    Resume,
    /// It has letters, and goes on when it has their receipts.
    Send,
    Close,
}

/// Each of a worker's entries has two tokens.
pub fn key_of(token: Token) -> usize {
    token.0 / 2
}

pub fn register(registry: &Registry, socket: &Socket, key: usize, side: usize) -> io::Result<()> {
    let interest = Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY;
    registry.register(&mut SourceFd(&socket.as_raw_fd()), Token(2 * key + side), interest)
}

impl Connection {
    /// None if no endpoint can be dialled. The addresses are the client's and the frontend's.
    pub fn open(
        client: Socket,
        addresses: [SocketAddr; 2],
        route: Arc<Route>,
        grace: Option<Instant>,
        registry: &Registry,
        key: usize,
    ) -> Option<Self> {
        let [from, to] = addresses;
        let mut others = route.candidates(from.ip());
        let Ok(server) = dial_next(&mut others, registry, key) else {
            reset(&client);
            return None;
        };
        if grace.is_none() {
            acknowledge(&client);
        }
        let (meter, idle_seconds) = (route.meter.clone(), route.idle_seconds);
        let stage = Stage::Dialing { header: super::header(route.version, from, to), others, route };
        Some(Self { key, client: End::new(client), server, stage, meter, idle_seconds, quiet: 0, grace })
    }

    pub fn hear(&mut self, event: &Event, registry: &Registry, scratch: &mut Scratch) -> io::Result<Next> {
        self.quiet = 0;
        // The socket is asked, since the event may be for an earlier connection with this key:
        // a closed socket's go on for as long as a child process holds it.
        if matches!(self.stage, Stage::Dialing { .. }) && self.server.socket.peer_addr().is_err() {
            return self.server.socket.take_error()?.map_or(Ok(Next::Wait), |_| self.redial(registry));
        }
        if event.token().0 % 2 == CLIENT { &mut self.client } else { &mut self.server }.note(event);
        match &self.stage {
            Stage::Dialing { route, .. } => {
                let may_wait = self.grace.is_some() && route.clients_begin.load(Relaxed);
                self.begin(may_wait, scratch)?;
                register(registry, &self.client.socket, self.key, CLIENT)?;
            }
            Stage::Waiting { .. } if event.is_readable() => self.begin(false, scratch)?,
            _ => {}
        }
        self.advance(scratch)
    }

    /// Lets go of what waits for company, if the time for that is over.
    pub fn hurry(&mut self, now: Instant, scratch: &mut Scratch) -> io::Result<Next> {
        if self.grace.take_if(|end| *end <= now).is_none() {
            return Ok(Next::Wait);
        }
        acknowledge(&self.client.socket);
        if matches!(self.stage, Stage::Waiting { .. }) {
            self.begin(false, scratch)?;
        }
        self.advance(scratch)
    }

    /// Sends the header, in one packet with a request that has come.
    fn begin(&mut self, may_wait: bool, scratch: &mut Scratch) -> io::Result<()> {
        let (Stage::Dialing { header, route, .. } | Stage::Waiting { header, route }) = &mut self.stage else {
            return Ok(());
        };
        let (mut header, request) = (std::mem::take(header), self.client.first_bytes(scratch)?);
        self.stage = if request.is_empty() && may_wait {
            Stage::Waiting { header, route: route.clone() }
        } else {
            route.clients_begin.store(!request.is_empty(), Relaxed);
            header.extend(request);
            Stage::Open { up: Pump::holding(header), down: Pump::default() }
        };
        Ok(())
    }

    pub fn advance(&mut self, scratch: &mut Scratch) -> io::Result<Next> {
        let Self { client, server, stage: Stage::Open { up, down }, meter, .. } = self else { return Ok(Next::Wait) };
        let had_ended = [up.ended, down.ended];
        let busy = up.run(client, server, scratch)? | down.run(server, client, scratch)?;
        for (end, bytes) in [&mut *client, &mut *server].into_iter().zip(&**meter).filter(|(end, _)| end.received > 0) {
            bytes.fetch_add(std::mem::take(&mut end.received) as u64, Relaxed);
        }
        if up.ended && down.ended {
            return Ok(Next::Close);
        }
        if had_ended != [up.ended, down.ended] {
            if up.ended { server } else { client }.socket.shutdown(Shutdown::Write)?;
        }
        Ok(match (self.letters().next(), busy) {
            (Some(_), _) => Next::Send,
            (None, true) => Next::Resume,
            (None, false) => Next::Wait,
        })
    }

    /// Each with the side that it is for.
    pub fn letters(&self) -> impl Iterator<Item = (usize, Letter<'_>)> {
        let Self { client, server, stage, .. } = self;
        let letters = match stage {
            Stage::Open { up, down } => [down.letter(server, client), up.letter(client, server)],
            Stage::Dialing { .. } | Stage::Waiting { .. } => [None, None],
        };
        [CLIENT, SERVER].into_iter().zip(letters).filter_map(|(side, letter)| Some((side, letter?)))
    }

    pub fn note_receipt(&mut self, side: usize, receipt: Receipt) -> io::Result<()> {
        let Self { client, server, stage: Stage::Open { up, down }, .. } = self else { return Ok(()) };
        if side == CLIENT { down.note_receipt(client, receipt) } else { up.note_receipt(server, receipt) }
    }

    /// Call it once a second.
    pub fn tick(&mut self, registry: &Registry) -> io::Result<Next> {
        self.quiet += 1;
        match self.stage {
            Stage::Dialing { .. } if self.quiet > CONNECT_SECONDS => self.redial(registry),
            Stage::Open { .. } if self.quiet > self.idle_seconds => Err(io::ErrorKind::TimedOut.into()),
            _ => Ok(Next::Wait),
        }
    }

    /// Neither side may take a broken connection for one that ended in good order. Last words, such as a refusal of an
    /// upload, are passed on first.
    pub fn abort(&self) {
        self.letters().for_each(|(_, letter)| _ = Letter { flags: SendFlags::empty(), ..letter }.send());
        reset(&self.client.socket);
        reset(&self.server.socket);
    }

    fn redial(&mut self, registry: &Registry) -> io::Result<Next> {
        if let Stage::Dialing { others, .. } = &mut self.stage {
            (self.server, self.quiet) = (dial_next(others, registry, self.key)?, 0);
        }
        Ok(Next::Wait)
    }
}

fn dial_next(candidates: &mut Candidates, registry: &Registry, key: usize) -> io::Result<End> {
    let socket = candidates.find_map(|target| dial(target).ok()).ok_or(io::ErrorKind::HostUnreachable)?;
    register(registry, &socket, key, SERVER)?;
    Ok(End::new(socket))
}

fn dial(target: Target) -> io::Result<Socket> {
    let socket = kernel::socket_towards(target)?;
    super::send_at_once(&socket)?;
    // The header follows at once, and carries the handshake's last ACK.
    socket.set_tcp_quickack(false)?;
    match socket.connect(&target.address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// A listener's sockets begin with their ACKs delayed.
fn acknowledge(socket: &Socket) {
    _ = socket.set_tcp_quickack(true);
}

/// Takes effect when the socket is closed.
fn reset(socket: &Socket) {
    _ = socket.set_linger(Some(Duration::ZERO));
}
