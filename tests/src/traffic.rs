//! Traffic that notices when it is broken: flows of every shape, and the backend that answers them.

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::{HostMachine, PATIENCE, eventually};

/// Where a `Backend` listens, for TCP and UDP. It skips a PROXY protocol v1 header.
pub const PORT: u16 = 9000;
const PACE: Duration = Duration::from_millis(10);
/// Several packets, of an odd length.
const MESSAGE_BYTES: usize = 5001;

/// Serves until it is dropped.
pub struct Backend {
    _tasks: JoinSet<()>,
}

impl Backend {
    pub fn start(machine: &HostMachine) -> Self {
        let everywhere = SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT));
        let (listener, socket, mut tasks) = (machine.listen(everywhere), machine.udp(everywhere), JoinSet::new());
        tasks.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(answer(stream));
            }
        });
        tasks.spawn(answer_datagrams(socket));
        Self { _tasks: tasks }
    }
}

async fn answer(stream: TcpStream) -> Result<()> {
    stream.set_nodelay(true)?;
    let (mut stream, mut order) = (BufReader::new(stream), String::new());
    while order.is_empty() || order.starts_with("PROXY ") {
        order.clear();
        ensure!(stream.read_line(&mut order).await? > 0, "it was only a check");
    }
    if order == "download\n" {
        for count in 0.. {
            stream.write_u64(count).await?;
            sleep(PACE).await;
        }
    }
    let (mut from, mut to) = tokio::io::split(stream);
    Ok(tokio::io::copy(&mut from, &mut to).await.map(drop)?)
}

/// Each datagram names the flow as the backend sees it, so that a flow which was dealt anew shows.
async fn answer_datagrams(socket: UdpSocket) {
    let (mut names, mut subscribers) = (HashMap::new(), Vec::new());
    let (mut buffer, mut pace) = ([0; 16], tokio::time::interval(PACE));
    loop {
        let to = tokio::select! {
            Ok((length, from)) = socket.recv_from(&mut buffer) => {
                subscribers.extend((&buffer[..length] == b"feed").then_some(from));
                vec![from]
            }
            _ = pace.tick() => subscribers.clone(),
        };
        for to in to {
            _ = socket.send_to(names.entry(to).or_insert_with(rand::random::<[u8; 8]>), to).await;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// One TCP connection, with request after request.
    Requests,
    /// One TCP connection, on which only the backend sends.
    Download,
    /// One UDP flow, with question after question.
    Datagrams,
    /// One UDP flow, on which only the backend sends.
    Feed,
    /// A new TCP connection for each request.
    Connections,
}

impl Shape {
    /// Those that are one flow each.
    pub const LASTING: [Self; 4] = [Self::Requests, Self::Download, Self::Datagrams, Self::Feed];
}

/// Flows until it is dropped.
#[derive(Default)]
pub struct Traffic {
    flows: Vec<(String, Arc<Progress>)>,
    tasks: JoinSet<()>,
}

#[derive(Default)]
struct Progress {
    steps: AtomicU64,
    failure: OnceLock<String>,
}

impl Traffic {
    /// Starts a flow of each shape to each address, and returns once all are under way.
    pub async fn start(client: &HostMachine, addresses: &[SocketAddr], shapes: &[Shape]) -> Self {
        let mut traffic = Self::default();
        for (&to, &shape) in addresses.iter().flat_map(|to| shapes.iter().map(move |shape| (to, shape))) {
            let (client, progress) = (client.clone(), Arc::<Progress>::default());
            traffic.flows.push((format!("{shape:?} to {to}"), progress.clone()));
            traffic.tasks.spawn(async move {
                let Err(error) = flow(&client, to, shape, &progress.steps).await;
                _ = progress.failure.set(format!("{error:#}"));
            });
        }
        traffic.goes_on().await;
        traffic
    }

    /// Waits until every flow has moved on from where it is now. Panics if one has ever failed.
    pub async fn goes_on(&self) {
        self.goes_on_for(5).await;
    }

    /// The same, for this many steps of at least 10 ms.
    pub async fn goes_on_for(&self, steps: u64) {
        let goals: Vec<_> = self.flows.iter().map(|(_, progress)| progress.steps.load(Relaxed) + steps).collect();
        eventually("every flow goes on", async || {
            for ((name, progress), goal) in self.flows.iter().zip(&goals) {
                assert_eq!(progress.failure.get(), None, "{name} failed");
                ensure!(progress.steps.load(Relaxed) >= *goal, "{name} is stuck");
            }
            Ok(())
        })
        .await;
    }
}

async fn flow(
    client: &HostMachine,
    to: SocketAddr,
    shape: Shape,
    steps: &AtomicU64,
) -> Result<std::convert::Infallible> {
    let step = async || {
        steps.fetch_add(1, Relaxed);
        sleep(PACE).await;
    };
    match shape {
        Shape::Requests => {
            let mut stream = open(client.tcp_socket(to), to, "echo\n").await?;
            loop {
                request(&mut stream).await?;
                step().await;
            }
        }
        Shape::Connections => loop {
            request(&mut open(client.tcp_socket(to), to, "echo\n").await?).await?;
            step().await;
        },
        Shape::Download => {
            let mut stream = open(client.tcp_socket(to), to, "download\n").await?;
            loop {
                ensure!(stream.read_u64().await? == steps.fetch_add(1, Relaxed), "the download is corrupt");
            }
        }
        Shape::Datagrams | Shape::Feed => {
            let socket = client.udp(if to.is_ipv4() { ([0; 4], 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() });
            socket.connect(to).await?;
            let (mut first, mut name) = (None, [0; 8]);
            loop {
                if shape == Shape::Datagrams || first.is_none() {
                    sleep(PACE).await;
                    socket.send(if shape == Shape::Feed { b"feed" } else { b"name" }).await?;
                }
                if timeout(10 * PACE, socket.recv(&mut name)).await.ok().transpose()?.is_some() {
                    ensure!(*first.get_or_insert(name) == name, "the backend sees another flow");
                    steps.fetch_add(1, Relaxed);
                }
            }
        }
    }
}

async fn open(socket: TcpSocket, to: SocketAddr, order: &str) -> Result<TcpStream> {
    let mut stream = timeout(PATIENCE, socket.connect(to)).await??;
    stream.set_nodelay(true)?;
    stream.write_all(order.as_bytes()).await?;
    Ok(stream)
}

async fn request(stream: &mut TcpStream) -> Result<()> {
    let seed: u8 = rand::random();
    let message: Vec<u8> = (0..MESSAGE_BYTES).map(|index| (index % 251) as u8 ^ seed).collect();
    let mut reply = vec![0; MESSAGE_BYTES];
    stream.write_all(&message).await?;
    stream.read_exact(&mut reply).await?;
    ensure!(reply == message, "the reply is corrupt");
    Ok(())
}
