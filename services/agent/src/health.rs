//! Checks endpoints. Listeners that ask for the same check of the same port share it.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::balancing::MAX_WEIGHT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use crate::config::{Check, Config, Tag, Target};
use crate::{kernel, proxy};

/// Checks that fall due within this of each other start together.
const BATCH: Duration = Duration::from_millis(25);
/// An endpoint that has never passed is probably starting: it is tried after this, then half as often each time.
const EAGER: Duration = Duration::from_millis(50);
const MAX_HEAD_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Verdict {
    /// The first check is under way.
    #[default]
    Unknown,
    /// With the weight that the endpoint asked for, if it did.
    Healthy(Option<u32>),
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub reason: String,
    /// Something answered, so the network works.
    answered: bool,
}

#[derive(Clone, Eq, Hash, PartialEq)]
struct Probe {
    target: Target,
    check: Arc<Check>,
}

#[derive(Default)]
struct Record {
    verdict: Verdict,
    /// Results in a row that speak against the verdict.
    against: u32,
    has_passed: bool,
    started: u32,
    running: bool,
    /// None is at once.
    due: Option<Instant>,
}

#[derive(Default)]
pub struct Health {
    records: RefCell<HashMap<Probe, Record>>,
    added: Notify,
    changes: watch::Sender<()>,
}

impl Health {
    pub fn follow(&self, config: &Config) {
        let checked = config.listeners().filter_map(|it| Some((it.check.as_ref()?, &it.endpoints)));
        let wanted = checked.flat_map(|(check, endpoints)| endpoints.iter().map(|it| Probe::new(it.target, check)));
        let wanted: HashSet<_> = wanted.collect();
        let mut records = self.records.borrow_mut();
        records.retain(|probe, _| wanted.contains(probe));
        for probe in wanted {
            records.entry(probe).or_default();
        }
        self.added.notify_one();
    }

    pub fn verdict(&self, target: Target, check: Option<&Arc<Check>>) -> Verdict {
        let Some(check) = check else { return Verdict::Healthy(None) };
        self.records.borrow().get(&Probe::new(target, check)).map(|it| it.verdict.clone()).unwrap_or_default()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Waits until every endpoint has a verdict.
    pub async fn known(&self) {
        let known = |_: &()| self.records.borrow().values().all(|record| record.verdict != Verdict::Unknown);
        self.changes().wait_for(known).await.expect("the sender is in self");
    }

    /// The networks with endpoints of which none answers at all.
    pub fn mute_networks(&self) -> Vec<Tag> {
        let mut mute = std::collections::BTreeMap::new();
        for (probe, record) in self.records.borrow().iter() {
            *mute.entry(probe.target.network).or_insert(true) &=
                matches!(&record.verdict, Verdict::Failed(failure) if !failure.answered);
        }
        mute.into_iter().filter_map(|(network, mute)| mute.then_some(network)).collect()
    }

    pub async fn run(&self) -> anyhow::Result<()> {
        let (mut running, mut waiting, mut next) = (JoinSet::new(), Vec::<Probe>::new(), Instant::now());
        loop {
            tokio::select! {
                biased;
                Some(finished) = running.join_next() => {
                    let (probe, result) = finished?;
                    if self.records.borrow_mut().get_mut(&probe).is_some_and(|it| it.note(&probe.check, result)) {
                        self.changes.send_replace(());
                    }
                }
                () = self.added.notified() => next = self.collect_due(&mut waiting),
                // A few at a time, so that thousands of quick checks never hold thousands of sockets.
                () = tokio::task::yield_now(), if !waiting.is_empty() => {
                    for probe in waiting.drain(waiting.len().saturating_sub(32)..) {
                        running.spawn(async move {
                            let result = probe.run().await;
                            (probe, result)
                        });
                    }
                }
                () = sleep_until(next) => next = self.collect_due(&mut waiting),
            }
        }
    }

    /// Returns when to look again.
    fn collect_due(&self, waiting: &mut Vec<Probe>) -> Instant {
        let now = Instant::now();
        let mut next = now + Duration::from_secs(3600);
        for (probe, record) in self.records.borrow_mut().iter_mut() {
            if !record.running && record.due.is_none_or(|due| due <= now) {
                record.due = Some(next_due(record.due.unwrap_or(now), record.start(&probe.check), now));
                waiting.push(probe.clone());
            }
            next = next.min(record.due.unwrap_or(now));
        }
        next.max(now + BATCH)
    }
}

/// It keeps to the beat. Else all checks that a stall made late would go together from then on.
fn next_due(due: Instant, pause: Duration, now: Instant) -> Instant {
    let late = (now - due).as_nanos().checked_rem(pause.as_nanos()).unwrap_or(0);
    now + pause - Duration::from_nanos(late as u64)
}

impl Record {
    /// Returns the time until the check after this one.
    fn start(&mut self, check: &Check) -> Duration {
        self.running = true;
        self.started = self.started.saturating_add(1);
        match (self.has_passed, self.started) {
            (false, started) => check.interval.min(EAGER * (1 << (started - 1).min(16))),
            // Endpoints that came together would else be checked together for ever.
            (true, 2) => check.interval.mul_f32(rand::random()),
            (true, _) => check.interval,
        }
    }

    /// Returns whether the verdict changed.
    fn note(&mut self, check: &Check, result: Result<Option<u32>, Failure>) -> bool {
        self.running = false;
        let needed = match (&self.verdict, &result) {
            (Verdict::Healthy(_), Err(_)) => check.fall,
            (Verdict::Failed(_), Ok(_)) if self.has_passed => check.rise,
            _ => 1,
        };
        self.has_passed |= result.is_ok();
        self.against += 1;
        if self.against < needed {
            return false;
        }
        self.against = 0;
        let verdict = result.map_or_else(Verdict::Failed, Verdict::Healthy);
        std::mem::replace(&mut self.verdict, verdict) != self.verdict
    }
}

impl Probe {
    fn new(mut target: Target, check: &Arc<Check>) -> Self {
        target.address.set_port(check.port.unwrap_or(target.address.port()));
        Self { target, check: check.clone() }
    }

    async fn run(&self) -> Result<Option<u32>, Failure> {
        let port = self.target.address.port();
        let (reason, answered) = match timeout(self.check.timeout, self.ask()).await {
            Ok(Ok(weight)) => return Ok(weight),
            Err(_) => (format!("no answer from port {port} within {:?}", self.check.timeout), false),
            Ok(Err(error)) => match error.kind() {
                io::ErrorKind::ConnectionRefused => (format!("connection refused on port {port}"), true),
                io::ErrorKind::HostUnreachable => ("the address does not answer".to_owned(), false),
                io::ErrorKind::NetworkUnreachable => ("its network has no route to it".to_owned(), true),
                _ => (format!("port {port}: {error}"), true),
            },
        };
        Err(Failure { reason, answered })
    }

    async fn ask(&self) -> io::Result<Option<u32>> {
        let socket = kernel::socket_towards(self.target)?;
        // With the handshake's last ACK held back, a reset ends the check before the server has accepted it.
        socket.set_tcp_quickack(false)?;
        if self.check.http_path.is_none() {
            socket.set_linger(Some(Duration::ZERO))?;
        }
        let mut stream = TcpSocket::from_std_stream(socket.into()).connect(self.target.address).await?;
        let Some(path) = &self.check.http_path else { return Ok(None) };

        let host: SocketAddr = self.target.address;
        let mut request = match self.check.proxy {
            Some(version) => proxy::header(version, stream.local_addr()?, host),
            None => Vec::new(),
        };
        let get = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: fairlead\r\nConnection: close\r\n\r\n");
        request.extend(get.bytes());
        stream.write_all(&request).await?;
        let mut head = Vec::with_capacity(1024);
        while head.len() < MAX_HEAD_BYTES && stream.read_buf(&mut head).await? > 0 {
            if let Some(weight) = judge(&head, self.check.weight_header.as_deref())? {
                return Ok(weight);
            }
        }
        Err(io::Error::other("no whole HTTP answer"))
    }
}

/// None until the head is complete, then the weight that it asks for.
fn judge(head: &[u8], weight_header: Option<&str>) -> io::Result<Option<Option<u32>>> {
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut response = httparse::Response::new(&mut headers);
    if response.parse(head).map_err(|_| io::Error::other("the answer is not HTTP"))?.is_partial() {
        return Ok(None);
    }
    if let Some(code @ (..200 | 300..)) = response.code {
        return Err(io::Error::other(format!("HTTP status {code}")));
    }
    let header = weight_header.and_then(|name| response.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name)));
    let weight = header.and_then(|header| str::from_utf8(header.value).ok()?.trim().parse::<u32>().ok());
    Ok(Some(weight.map(|weight| weight.min(MAX_WEIGHT))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_pass_counts_at_once_and_later_changes_need_a_run() {
        let (interval, timeout) = (Duration::from_secs(2), Duration::from_secs(1));
        let check = Check {
            port: None,
            http_path: None,
            weight_header: None,
            proxy: None,
            interval,
            timeout,
            rise: 3,
            fall: 2,
        };
        let mut record = Record::default();
        let verdicts: String = "-+-+--++-+++"
            .chars()
            .map(|result| {
                let failure = Failure { reason: String::new(), answered: true };
                record.note(&check, if result == '+' { Ok(None) } else { Err(failure) });
                if record.verdict == Verdict::Healthy(None) { '+' } else { '-' }
            })
            .collect();
        assert_eq!(verdicts, "-++++------+");
    }

    #[test]
    fn a_stall_does_not_bring_checks_together() {
        let (start, millis) = (Instant::now(), Duration::from_millis);
        let next = [100, 1900, 7000].map(|due| next_due(start + millis(due), millis(2000), start + millis(7000)));
        assert_eq!(next, [8100, 7900, 9000].map(|due| start + millis(due)));
    }

    #[test]
    fn an_answer_is_judged_by_its_status_and_weighed_by_its_header() {
        let judge = |head: &str| judge(head.as_bytes(), Some("X-Weight")).map_err(|error| error.to_string());
        assert_eq!(judge("HTTP/1.1 200 OK\r\nx-weight: 4"), Ok(None));
        assert_eq!(judge("HTTP/1.1 200 OK\r\nx-weight: 4\r\n\r\n"), Ok(Some(Some(4))));
        assert_eq!(judge("HTTP/1.0 204 \r\nX-Weight: 9000\r\n\r\n"), Ok(Some(Some(MAX_WEIGHT))));
        assert_eq!(judge("HTTP/1.1 200 OK\r\nX-Weight: many\r\n\r\n"), Ok(Some(None)));
        assert_eq!(judge("HTTP/1.1 503 No\r\n\r\n"), Err("HTTP status 503".to_owned()));
        assert_eq!(judge("SSH-2.0\r\n"), Err("the answer is not HTTP".to_owned()));
    }
}
