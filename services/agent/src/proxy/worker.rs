//! One thread's event loop. It uses no async runtime: tasks and wakers would double what a small request costs
//! outside the kernel.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use mio::{Events, Poll, Token, Waker};
use slab::Slab;
use socket2::Socket;

use super::connection::{Connection, Next, key_of, register};
use super::post::Post;
use super::pump::Scratch;
use super::route::Route;

const ORDERS: Token = Token(usize::MAX);
const TICK: Duration = Duration::from_secs(1);
/// After this many, the open connections have their turn.
const ACCEPTS: usize = 64;
/// So many events at once show that the thread is under load, until none have come for `LULL`.
const CROWD: usize = 8;
const LULL: Duration = Duration::from_millis(20);
/// Under load, a new connection saves packets by holding its header and its first ACK for up to this long.
const GRACE: Duration = Duration::from_millis(10);

pub struct Listener {
    pub socket: Socket,
    pub address: SocketAddr,
    pub route: Arc<ArcSwap<Route>>,
}

pub enum Order {
    Listen(Listener),
    Close(SocketAddr),
}

pub struct Worker {
    orders: mpsc::Sender<Order>,
    waker: Waker,
}

#[expect(clippy::large_enum_variant, reason = "nearly all entries are connections")]
enum Entry {
    Listener(Listener),
    Connection(Connection),
}

struct Loop {
    poll: Poll,
    entries: Slab<Entry>,
    scratch: Scratch,
    /// The entries that have work, and may get no event for it.
    busy: Vec<usize>,
    /// The connections that have letters.
    sending: Vec<usize>,
    post: Post,
    /// The listeners that could not accept. They try again at the next tick.
    stalled: Vec<usize>,
    /// When the thread was last seen under load. None after a lull.
    crowded_at: Option<Instant>,
    /// When each new connection's grace ends, the earliest first.
    graces: VecDeque<(Instant, usize)>,
}

impl Worker {
    pub fn start() -> io::Result<Self> {
        let (poll, (orders, inbox)) = (Poll::new()?, mpsc::channel());
        let waker = Waker::new(poll.registry(), ORDERS)?;
        let (entries, scratch, [busy, sending, stalled]) = (Slab::new(), Scratch::new(), Default::default());
        let (post, graces) = (Post::open(), VecDeque::new());
        let state = Loop { poll, entries, scratch, busy, sending, post, stalled, crowded_at: None, graces };
        crate::spawn_vital("proxy", move || Ok(state.run(&inbox)?))?;
        Ok(Self { orders, waker })
    }

    pub fn order(&self, order: Order) -> io::Result<()> {
        self.orders.send(order).expect("the agent ends with its workers");
        self.waker.wake()
    }
}

impl Loop {
    fn run(mut self, inbox: &mpsc::Receiver<Order>) -> io::Result<()> {
        let (mut events, mut tick) = (Events::with_capacity(256), Instant::now() + TICK);
        loop {
            let now = Instant::now();
            if tick <= now {
                tick = now + TICK;
                self.tick();
            }
            self.end_graces(now);
            let due = self.graces.front().map_or(tick, |(end, _)| tick.min(*end));
            let idle = self.busy.is_empty() && self.sending.is_empty();
            match self.poll.poll(&mut events, Some(if idle { due - now } else { Duration::ZERO })) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                polled => polled?,
            }
            let flooded = std::mem::take(&mut self.scratch.flooded);
            self.note_load(flooded || events.iter().nth(CROWD - 1).is_some());
            for event in &events {
                let key = key_of(event.token());
                match self.entries.get_mut(key) {
                    Some(Entry::Connection(connection)) => {
                        let next = connection.hear(event, self.poll.registry(), &mut self.scratch);
                        self.follow(key, next);
                    }
                    // Not at once: a new connection may get the key of a closed one, whose events are still to come.
                    Some(Entry::Listener(_)) => self.busy.push(key),
                    None if event.token() == ORDERS => inbox.try_iter().try_for_each(|order| self.obey(order))?,
                    None => {}
                }
            }
            self.send()?;
            self.resume();
        }
    }

    fn note_load(&mut self, crowded: bool) {
        let (now, before) = (Instant::now(), self.crowded_at);
        self.crowded_at = if crowded { Some(now) } else { before.filter(|at| now - *at < LULL) };
        if before.is_some() != self.crowded_at.is_some() {
            wait_for_batches(before.is_none());
        }
    }

    fn end_graces(&mut self, now: Instant) {
        while let Some((_, key)) = self.graces.pop_front_if(|(end, _)| *end <= now) {
            if let Some(Entry::Connection(connection)) = self.entries.get_mut(key) {
                let next = connection.hurry(now, &mut self.scratch);
                self.follow(key, next);
            }
        }
    }

    fn obey(&mut self, order: Order) -> io::Result<()> {
        match order {
            Order::Listen(listener) => {
                register(self.poll.registry(), &listener.socket, self.entries.vacant_key(), 0)?;
                self.entries.insert(Entry::Listener(listener));
            }
            Order::Close(address) => {
                self.entries.retain(|_, entry| !matches!(entry, Entry::Listener(it) if it.address == address));
            }
        }
        Ok(())
    }

    fn send(&mut self) -> io::Result<()> {
        let keys = take_each_once(&mut self.sending);
        let (mut senders, mut letters) = (Vec::with_capacity(keys.len()), Vec::with_capacity(keys.len()));
        for &key in &keys {
            if let Some(Entry::Connection(connection)) = self.entries.get(key) {
                for (side, letter) in connection.letters() {
                    senders.push((key, side));
                    letters.push(letter);
                }
            }
        }
        // They end once all receipts are noted, or a letter would go twice.
        let mut broken = Vec::new();
        for ((key, side), receipt) in senders.into_iter().zip(self.post.send(&letters)?) {
            if let Some(Entry::Connection(connection)) = self.entries.get_mut(key)
                && let Err(error) = connection.note_receipt(side, receipt)
            {
                broken.push((key, error));
            }
        }
        broken.dedup_by_key(|(key, _)| *key);
        broken.into_iter().for_each(|(key, error)| self.follow(key, Err(error)));
        self.busy.extend(keys);
        Ok(())
    }

    fn resume(&mut self) {
        for key in take_each_once(&mut self.busy) {
            match self.entries.get_mut(key) {
                Some(Entry::Connection(connection)) => {
                    let next = connection.advance(&mut self.scratch);
                    self.follow(key, next);
                }
                Some(Entry::Listener(_)) => self.accept(key),
                None => {}
            }
        }
    }

    fn accept(&mut self, key: usize) {
        let grace = self.crowded_at.map(|_| Instant::now() + GRACE);
        for _ in 0..ACCEPTS {
            let Entry::Listener(Listener { socket, address, route }) = &self.entries[key] else { return };
            match socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                Ok((client, from)) => {
                    let addresses = [from.as_socket().expect("it is a TCP socket"), *address];
                    let (registry, vacant) = (self.poll.registry(), self.entries.vacant_key());
                    let connection = Connection::open(client, addresses, route.load_full(), grace, registry, vacant);
                    let entry = connection.map(|connection| self.entries.insert(Entry::Connection(connection)));
                    self.graces.extend(grace.zip(entry));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    if !self.stalled.contains(&key) {
                        tracing::warn!(%address, "cannot accept: {error}");
                        self.stalled.push(key);
                    }
                    return;
                }
            }
        }
        self.busy.push(key);
    }

    fn follow(&mut self, key: usize, next: io::Result<Next>) {
        match (next, &self.entries[key]) {
            (Ok(Next::Wait), _) => return,
            (Ok(Next::Resume), _) => return self.busy.push(key),
            (Ok(Next::Send), _) => return self.sending.push(key),
            (Err(_), Entry::Connection(connection)) => connection.abort(),
            _ => {}
        }
        self.entries.remove(key);
    }

    fn tick(&mut self) {
        self.busy.append(&mut self.stalled);
        self.entries.retain(|_, entry| match entry {
            Entry::Connection(it) => it.tick(self.poll.registry()).inspect_err(|_| it.abort()).is_ok(),
            Entry::Listener(_) => true,
        });
    }
}

fn take_each_once(keys: &mut Vec<usize>) -> Vec<usize> {
    keys.sort_unstable();
    keys.dedup();
    std::mem::replace(keys, Vec::with_capacity(keys.len()))
}

/// Whether this thread, when it is woken, lets the one that has the core finish its turn. Under load that gathers more
/// work for each round. At other times it would only add delay.
fn wait_for_batches(wait: bool) {
    let policy = if wait { libc::SCHED_BATCH } else { libc::SCHED_OTHER };
    // SAFETY: zeros are a valid sched_param, and the call only reads it.
    unsafe { libc::pthread_setschedparam(libc::pthread_self(), policy, &std::mem::zeroed()) };
}
