//! The `agent` image: keeps `fairlead-agent` running, and relays its private link to the gateway.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use fairlead_proto::balancing::PRIVATE_LINK;
use rustix::process::{Pid, WaitOptions};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use super::FOLDER;
use crate::Sandbox;

/// The least time from one start of the agent to the next.
const RESTART: Duration = Duration::from_millis(500);

pub(super) struct Agent {
    program: PathBuf,
    to_relay: oneshot::Sender<std::net::TcpListener>,
}

impl Agent {
    /// Starts the relay's thread, and so must be called while still on the host's network.
    pub(super) fn prepare(gateways: &str) -> anyhow::Result<Self> {
        let program = std::env::current_exe()?.with_file_name("fairlead-agent");
        anyhow::ensure!(program.exists(), "{} is missing: install it beside fairlead", program.display());
        let gateways = gateways.split(',').map(|address| address.trim().to_owned()).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (to_relay, listener) = oneshot::channel();
        std::thread::spawn(move || {
            let Err(error) = runtime.block_on(async { relay(TcpListener::from_std(listener.await?)?, gateways).await });
            eprintln!("init: the link to the gateway has closed: {error:#}");
        });
        Ok(Self { program, to_relay })
    }

    /// When the agent dies, the processes that it started live on.
    pub(super) fn supervise(self) -> anyhow::Result<Infallible> {
        let folder = Path::new(FOLDER);
        while !folder.join(Sandbox::WIRED).exists() {
            std::thread::sleep(Duration::from_millis(3));
        }
        let listener = std::net::TcpListener::bind(PRIVATE_LINK)?;
        listener.set_nonblocking(true)?;
        self.to_relay.send(listener).ok().context("the relay has ended")?;

        let mut command = Command::new(&self.program);
        command.arg("run").arg("--setup").arg(folder.join(Sandbox::USER_DATA));
        command.arg("--state").arg(folder.join(Sandbox::DISK)).stdin(Stdio::null());
        loop {
            let started = Instant::now();
            match command.spawn() {
                Ok(agent) => reap_until(Pid::from_child(&agent))?,
                Err(error) => eprintln!("init: cannot run {}: {error}", self.program.display()),
            }
            std::thread::sleep(RESTART.saturating_sub(started.elapsed()));
        }
    }
}

/// Orphans become the init's children.
fn reap_until(agent: Pid) -> std::io::Result<()> {
    loop {
        let ended = rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()))?;
        if let Some((_, status)) = ended.filter(|(pid, _)| *pid == agent) {
            eprintln!("init: the agent has ended ({status:?}), and starts again");
            return Ok(());
        }
    }
}

/// Each connection goes to the next gateway that takes it.
async fn relay(listener: TcpListener, gateways: Arc<[String]>) -> anyhow::Result<Infallible> {
    let mut turn = rand::random_range(0..gateways.len());
    loop {
        let (mut inside, _) = listener.accept().await?;
        turn = (turn + 1) % gateways.len();
        let gateways = gateways.clone();
        tokio::spawn(async move {
            for gateway in gateways.iter().cycle().skip(turn).take(gateways.len()) {
                if let Ok(mut outside) = TcpStream::connect(gateway).await {
                    inside.set_nodelay(true).and_then(|()| outside.set_nodelay(true))?;
                    return tokio::io::copy_bidirectional(&mut inside, &mut outside).await.map(drop);
                }
            }
            Ok(())
        });
    }
}
