//! Reaching into a host machine, and breaking it. This needs root, or the root of a user namespace.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use fairlead_host::{Boot, Process, Sandbox, State};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::{PATIENCE, Ran, Stack};

/// How long `get` and `ask` wait for an answer that a filter may have dropped.
const SILENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct HostMachine {
    sandbox: Sandbox,
    boot: Boot,
    fabric: Sandbox,
}

impl Stack {
    /// A running machine of the project `dev`.
    #[track_caller]
    pub fn machine(&self, name: &str) -> HostMachine {
        self.machine_in("dev", name)
    }

    #[track_caller]
    pub fn machine_in(&self, project: &str, name: &str) -> HostMachine {
        let state = State::at(self.folder().join("host"));
        let Some((sandbox, boot)) = state.machines(project).into_iter().find(|(_, boot)| boot.name == name) else {
            panic!("no machine {name} runs in project {project}");
        };
        HostMachine { sandbox, boot, fabric: state.fabric() }
    }

    /// `fairlead dev exec MACHINE -- COMMAND`
    pub async fn exec(&self, machine: &str, command: &[&str]) -> Ran {
        self.cli(&[&["dev", "exec", machine, "--"], command].concat()).await
    }
}

impl HostMachine {
    pub fn name(&self) -> &str {
        &self.boot.name
    }

    /// Runs `work` on a thread in the machine's network, and blocks until it ends. Sockets, threads
    /// and child processes that it makes stay in that network.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let runtime = tokio::runtime::Handle::try_current().ok();
        let outcome = self.sandbox.in_network(|| {
            let _runtime = runtime.as_ref().map(|runtime| runtime.enter());
            work()
        });
        outcome.unwrap_or_else(|error| panic!("cannot enter {}: {error}", self.boot.name))
    }

    /// Starts a program in the machine's network. It is killed when dropped.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        self.enter(|| command.kill_on_drop(true).spawn())
    }

    /// The output of a program that ran in the machine's network, and succeeded.
    pub async fn output(&self, program: impl AsRef<OsStr>, arguments: &[&str]) -> anyhow::Result<String> {
        let mut command = Command::new(program);
        let output = self.spawn(command.args(arguments).stdout(Stdio::piped()))?.wait_with_output().await?;
        anyhow::ensure!(output.status.success(), "{command:?} failed");
        Ok(String::from_utf8(output.stdout)?)
    }

    /// An unbound socket of `peer`'s family.
    pub fn tcp_socket(&self, peer: SocketAddr) -> TcpSocket {
        self.enter(if peer.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 }).expect("a socket")
    }

    pub async fn connect(&self, peer: SocketAddr) -> io::Result<TcpStream> {
        self.tcp_socket(peer).connect(peer).await
    }

    pub fn listen(&self, local: SocketAddr) -> TcpListener {
        let socket = self.tcp_socket(local);
        let listener = socket.set_reuseaddr(true).and_then(|()| socket.bind(local)).and_then(|()| socket.listen(4096));
        listener.unwrap_or_else(|error| panic!("cannot listen on {local}: {error}"))
    }

    pub fn udp(&self, local: SocketAddr) -> UdpSocket {
        let socket = self.enter(|| std::net::UdpSocket::bind(local));
        let socket = socket.and_then(|socket| socket.set_nonblocking(true).and_then(|()| UdpSocket::from_std(socket)));
        socket.unwrap_or_else(|error| panic!("cannot bind {local}: {error}"))
    }

    /// One HTTP request on a new connection. Gives the trimmed body, which from `echo` is `NAME PEER`.
    pub async fn get(&self, peer: SocketAddr) -> io::Result<String> {
        let exchange = async {
            let (mut stream, mut reply) = (self.connect(peer).await?, String::new());
            stream.write_all(b"GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").await?;
            stream.read_to_string(&mut reply).await?;
            Ok(reply.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?.1.trim().to_owned())
        };
        timeout(SILENCE, exchange).await?
    }

    /// One datagram from a new port. Gives the trimmed reply, which must come from `peer`.
    pub async fn ask(&self, peer: SocketAddr) -> io::Result<String> {
        let socket = self.udp(if peer.is_ipv4() { ([0; 4], 0).into() } else { ([0_u16; 8], 0).into() });
        socket.connect(peer).await?;
        socket.send(b"?").await?;
        let mut reply = Vec::with_capacity(2048);
        timeout(SILENCE, socket.recv_buf(&mut reply)).await??;
        Ok(String::from_utf8_lossy(&reply).trim().to_owned())
    }

    /// The kernel's connection table, a line for each flow.
    pub fn flows(&self) -> String {
        std::fs::read_to_string(format!("/proc/{}/net/nf_conntrack", self.pid())).expect("the machine runs")
    }

    /// The same for the cloud's firewalls, with a line for each port that a flow passes.
    pub fn cloud_flows(&self) -> String {
        let table = self.fabric.in_network(|| fs::read_to_string("/proc/thread-self/net/nf_conntrack"));
        table.flatten().expect("the cloud runs")
    }

    /// Waits until the rules of a balancer's machine use the connection table, or until none does.
    pub async fn until_tracking(&self, wanted: bool) {
        crate::eventually("tracking is as wanted", async || {
            let rules = self.output("nft", &["list ruleset"]).await?;
            anyhow::ensure!(rules.matches("chain admit").count() == 1 && rules.contains("\tct ") == wanted, "{rules}");
            Ok(())
        })
        .await;
    }

    /// The pid of its init. Its private /run is under `/proc/PID/root`.
    pub fn pid(&self) -> u32 {
        self.sandbox.init().expect("the machine runs").pid()
    }

    pub fn is_running(&self) -> bool {
        self.sandbox.init().is_some()
    }

    /// Its processes with this name, such as `fairlead-agent`.
    pub fn processes(&self, program: &str) -> Vec<Process> {
        let named = |process: &Process| fs::read_to_string(process.proc("comm")).is_ok_and(|it| it.trim() == program);
        self.sandbox.processes().expect("the machine runs").into_iter().filter(named).collect()
    }

    pub fn disk(&self) -> PathBuf {
        self.sandbox.disk()
    }

    /// All that its processes have printed.
    pub fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.sandbox.console()).expect("the machine has a console")).into_owned()
    }

    /// Kills all its processes. Its links go, and the cloud reports it STOPPED.
    pub fn power_off(&self) {
        self.sandbox.init().expect("the machine runs").kill().expect("its init can be killed");
    }

    /// SIGKILL for the agent alone. The machine's init starts another.
    pub fn kill_agent(&self) {
        let agents = self.processes("fairlead-agent");
        assert!(!agents.is_empty(), "no agent runs on {}", self.boot.name);
        agents.iter().try_for_each(Process::kill).expect("the agent can be killed");
    }

    /// Stops the agent where it is, or lets it go on.
    pub fn freeze_agent(&self, frozen: bool) {
        let signal = if frozen { Signal::STOP } else { Signal::CONT };
        let (agents, deadline) = (self.processes("fairlead-agent"), Instant::now() + PATIENCE);
        agents.iter().try_for_each(|it| it.signal(signal)).expect("it takes signals");
        // The signal stops one thread first, and the others run on for a moment.
        while frozen && agents.iter().any(has_running_thread) {
            assert!(Instant::now() < deadline, "the agent on {} does not stop", self.boot.name);
            std::thread::yield_now();
        }
    }

    /// Makes eth`interface` lose every packet both ways, with its carrier up.
    pub fn cut_link(&self, interface: usize) {
        let tap = &self.boot.taps[interface];
        self.in_fabric(&format!(
            "table bridge cut_{tap} {{
                chain sent {{ type filter hook prerouting priority -300; iifname {tap} drop; }}
                chain received {{ type filter hook postrouting priority -300; oifname {tap} drop; }}
            }}\n"
        ));
    }

    pub fn mend_link(&self, interface: usize) {
        self.in_fabric(&format!("delete table bridge cut_{}\n", self.boot.taps[interface]));
    }

    fn in_fabric(&self, script: &str) {
        let nft = || {
            let mut nft = std::process::Command::new("nft").args(["-f", "-"]).stdin(Stdio::piped()).spawn()?;
            nft.stdin.take().expect("it is piped").write_all(script.as_bytes())?;
            nft.wait()
        };
        assert!(self.fabric.in_network(nft).flatten().expect("nft runs").success(), "nft refused {script}");
    }
}

/// One that starts a child waits for it in state D, and the child may have been stopped too.
fn has_running_thread(process: &Process) -> bool {
    let threads = fs::read_dir(process.proc("task")).into_iter().flatten().flatten();
    let mut states = threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
    states.any(|status| status.contains("State:\tR") || status.contains("State:\tS"))
}
