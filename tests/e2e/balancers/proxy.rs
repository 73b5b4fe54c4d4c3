//! Listeners with PROXY protocol, whose connections pass through the agent.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use fairlead_proto::Kind;
use fairlead_proto::v1::LoadBalancerSpec;
use fairlead_tests::{PATIENCE, eventually};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rustix::net::SendFlags;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;

use super::*;

/// Port 1 of a balancer, and the one endpoint that listens.
struct Path {
    stack: Stack,
    web: LoadBalancer,
    client: HostMachine,
    backend: TcpListener,
}

impl Path {
    /// `more` goes into the listener. The checks pass on both endpoints, but only web-1 takes connections.
    async fn new(more: &str) -> Self {
        let stack = Stack::start().await;
        let (client, backend) = (scene(&stack).await, stack.machine("web-1").listen(([0; 4], 9000).into()));
        let spec = format!(
            "listeners: [{{port: 1, targetPort: 9000, proxyProtocol: v2, {more}}}], healthCheck: {{port: 8080}},
             endpoints: [{{address: {WEB_1}}}, {{address: {WEB_2}}}]"
        );
        let path = Self { web: serve(&stack, "web", &spec).await, stack, client, backend };
        path.machine().until_tracking(false).await;
        path
    }

    fn machine(&self) -> HostMachine {
        self.stack.machine(active(&self.web))
    }

    /// Applies the first spec with this change, and waits until it is in force.
    async fn edit(&self, edit: impl FnOnce(&mut LoadBalancerSpec)) {
        let mut spec = self.web.spec.clone();
        edit(&mut spec);
        self.stack.client.apply(LoadBalancer::new("web", spec)).await.unwrap();
        self.stack.ready::<LoadBalancer>("web").await;
    }

    /// Waits until the connection table has this many open flows of port 1.
    async fn until_open_flows(&self, count: usize) {
        eventually("the table has the open flows", async || {
            let table = self.machine().flows();
            let open = |flow: &&str| !flow.contains(" TIME_WAIT ") && !flow.contains(" CLOSE ");
            anyhow::ensure!(
                table.lines().filter(open).filter(|it| it.contains("dport=1 ")).count() == count,
                "{table}"
            );
            Ok(())
        })
        .await;
    }

    /// The client's end and the server's, past the header.
    async fn open(&self) -> [TcpStream; 2] {
        let client = self.client.connect(at(&self.web, 1)).await.unwrap();
        let mut server = within_patience(self.backend.accept()).await.unwrap().0;
        server.read_exact(&mut [0; 28]).await.unwrap();
        [client, server]
    }
}

async fn within_patience<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("it does not hang")
}

async fn rest_of(stream: &mut (impl AsyncReadExt + Unpin)) -> Result<Vec<u8>, ErrorKind> {
    let mut bytes = Vec::new();
    within_patience(stream.read_to_end(&mut bytes)).await.map(|_| bytes).map_err(|error| error.kind())
}

#[tokio::test]
async fn proxy_protocol_tells_the_backend_the_clients_address() {
    let stack = Stack::start().await;
    let client = scene(&stack).await;
    let backend = stack.machine("web-1").listen(([0; 4], 9000).into());
    let listeners = "[{port: 1, targetPort: 9000, proxyProtocol: v1}, {port: 2, targetPort: 9000, proxyProtocol: V2}]";
    let spec = format!("listeners: {listeners}, healthCheck: {{port: 8080}}, endpoints: [{{address: {WEB_1}}}]");
    let web = serve(&stack, "web", &spec).await;

    for port in [1, 2] {
        let frontend = at(&web, port);
        let mut stream = client.connect(frontend).await.unwrap();
        let local = stream.local_addr().unwrap();
        stream.write_all(b"hello").await.unwrap();
        stream.shutdown().await.unwrap();
        let mut received = Vec::new();
        backend.accept().await.unwrap().0.read_to_end(&mut received).await.unwrap();

        let (SocketAddr::V4(from), SocketAddr::V4(to)) = (local, frontend) else { panic!("{frontend} is IPv4") };
        let header = match port {
            1 => format!("PROXY TCP4 {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port()).into_bytes(),
            _ => {
                let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
                [&b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c"[..], &from.ip().octets(), &to.ip().octets(), &ports].concat()
            }
        };
        assert_eq!(received, [&header[..], b"hello"].concat());
    }
    stack.assert_clean().await;
}

#[tokio::test]
async fn every_byte_and_every_ending_is_passed_on() {
    let path = Path::new("").await;
    let mut bytes = vec![0; 24 << 20];
    StdRng::seed_from_u64(1).fill_bytes(&mut bytes);
    for (round, length) in [0, 1, 16_383, 16_384, 16_385, 300_000, bytes.len()].into_iter().enumerate() {
        // One side finishes, and only then does the other begin. A small buffer keeps the proxy waiting for room.
        let (mut ends, sent) = (path.open().await, &bytes[..length]);
        for turn in [round, round + 1] {
            let [from, to] = ends.get_disjoint_mut([turn % 2, (turn + 1) % 2]).unwrap();
            rustix::net::sockopt::set_socket_recv_buffer_size(&*to, 128 << 10).unwrap();
            let send = async { from.write_all(sent).await.and(from.shutdown().await).unwrap() };
            assert!(tokio::join!(send, rest_of(to)).1.as_deref() == Ok(sent), "{length} bytes in turn {turn}");
        }
    }

    for broken in [0, 1] {
        let mut ends = Vec::from(path.open().await);
        ends.remove(broken).set_zero_linger().unwrap();
        assert_eq!(rest_of(&mut ends[0]).await, Err(ErrorKind::ConnectionReset));
    }

    // An upload is refused, and the proxy fails to pass on more of it before it has passed on the refusal.
    let ([mut client, mut server], mut upload) = (path.open().await, vec![0; 48 << 10]);
    let (machine, mut refusal) = (path.machine(), [0; 3]);
    machine.freeze_agent(true);
    client.write_all(&upload).await.unwrap();
    machine.freeze_agent(false);
    server.read_exact(&mut upload).await.unwrap();
    machine.freeze_agent(true);
    server.write_all(b"413").await.and(server.set_zero_linger()).unwrap();
    drop(server);
    client.write_all(&upload[..8 << 10]).await.unwrap();
    machine.freeze_agent(false);
    within_patience(client.read_exact(&mut refusal)).await.unwrap();
    assert_eq!((&refusal, rest_of(&mut client).await), (b"413", Err(ErrorKind::ConnectionReset)));

    // A read stops at urgent data, with the rest still in the socket.
    let ([mut client, mut server], mut received) = (path.open().await, [0; 11]);
    machine.freeze_agent(true);
    client.set_nodelay(true).unwrap();
    rustix::net::send(&client, b"before!", SendFlags::OOB).unwrap();
    client.write_all(b"after").await.unwrap();
    machine.freeze_agent(false);
    within_patience(server.read_exact(&mut received)).await.unwrap();
    assert_eq!(&received, b"beforeafter");

    let table = machine.flows();
    assert!(!table.contains("dport=1 ") && !table.contains("dport=9000 "), "neither leg is tracked: {table}");
    path.stack.assert_clean().await;
}

#[tokio::test]
async fn many_connections_that_speak_at_once_each_get_their_own_bytes() {
    let (path, mut pairs) = (Path::new("").await, Vec::new());
    for _ in 0..200 {
        pairs.push(path.open().await);
    }
    let message = |number: usize| format!("{number} ").repeat(1 + number).into_bytes();
    let machine = path.machine();
    machine.freeze_agent(true);
    // Every tenth loses its server, so that some sends fail among those that work.
    let broken: Vec<_> = (0..20).map(|number| pairs.remove(number * 9)).collect();
    let mut orphans = Vec::new();
    for [mut client, server] in broken {
        client.write_all(b"lost").await.unwrap();
        server.set_zero_linger().unwrap();
        orphans.push(client);
    }
    for (number, end) in pairs.as_flattened_mut().iter_mut().enumerate() {
        end.write_all(&message(number)).await.and(end.shutdown().await).unwrap();
    }
    machine.freeze_agent(false);
    for (number, end) in pairs.as_flattened_mut().iter_mut().enumerate() {
        assert_eq!(rest_of(end).await, Ok(message(number ^ 1)));
    }
    for client in &mut orphans {
        assert_eq!(rest_of(client).await, Err(ErrorKind::ConnectionReset));
    }
    path.stack.assert_clean().await;
}

#[tokio::test]
async fn under_load_a_client_that_waits_for_a_greeting_is_served_among_those_that_speak_first() {
    let (path, mut crowd, mut clients) = (Path::new("").await, Vec::new(), HashMap::new());
    for _ in 0..100 {
        crowd.push(path.open().await);
    }
    let machine = path.machine();
    machine.freeze_agent(true);
    for end in crowd.as_flattened_mut() {
        end.write_all(b"noise").await.unwrap();
    }
    for number in 0..60 {
        let mut client = path.client.connect(at(&path.web, 1)).await.unwrap();
        let opening = if number % 3 == 0 { "" } else { "hello " };
        client.write_all(opening.as_bytes()).await.unwrap();
        clients.insert(client.local_addr().unwrap().port(), (client, opening));
    }
    machine.freeze_agent(false);
    while !clients.is_empty() {
        let (mut server, mut header) = (within_patience(path.backend.accept()).await.unwrap().0, [0; 28]);
        within_patience(server.read_exact(&mut header)).await.unwrap();
        let (mut client, opening) = clients.remove(&u16::from_be_bytes([header[24], header[25]])).unwrap();
        server.write_all(b"welcome").await.and(server.shutdown().await).unwrap();
        assert_eq!(rest_of(&mut client).await.unwrap(), b"welcome");
        client.write_all(b"thanks").await.and(client.shutdown().await).unwrap();
        assert_eq!(rest_of(&mut server).await.unwrap(), format!("{opening}thanks").as_bytes());
    }
    path.stack.assert_clean().await;
}

#[tokio::test]
async fn a_limit_and_a_narrower_source_range_reach_connections_that_are_open() {
    let path = Path::new("").await;
    let _ends = path.open().await;
    path.edit(|spec| spec.max_connections = 1).await;
    let degraded = path.stack.wait_for::<LoadBalancer>("web", "Degraded").await.condition("Degraded").cloned();
    assert_eq!(degraded.unwrap().reason, "ConnectionLimit");
    let table = path.machine().flows();
    assert!(table.contains("dport=1 ") && !table.contains("dport=9000 "), "only the client's leg is tracked: {table}");

    path.edit(|_| {}).await;
    path.machine().until_tracking(false).await;
    path.edit(|spec| spec.source_ranges = vec!["198.18.9.0/24".to_owned()]).await;
    path.machine().until_tracking(true).await;
    path.until_open_flows(0).await;
    path.stack.assert_clean().await;
}

#[tokio::test]
async fn connections_in_every_state_outlive_the_start_and_the_end_of_tracking() {
    let (path, tail) = (Path::new("").await, vec![7; 300_000]);
    let [mut idle, mut half_closed, mut unread] = [path.open().await, path.open().await, path.open().await];
    for [client, server] in [&mut half_closed, &mut unread] {
        client.shutdown().await.unwrap();
        assert_eq!(rest_of(server).await.unwrap(), b"");
    }
    // The proxy is done with this one, and the kernel still holds what the client has no room for.
    unread[1].write_all(&tail).await.and(unread[1].shutdown().await).unwrap();

    for last in [false, true] {
        // This one closes unseen, and leaves its entry behind.
        let brief = if last { None } else { Some(path.open().await) };
        path.edit(|spec| spec.max_connections = 5000).await;
        path.machine().until_tracking(true).await;
        path.until_open_flows(3 + brief.iter().count()).await;
        idle[0].write_u8(1).await.unwrap();
        assert_eq!(within_patience(idle[1].read_u8()).await.unwrap(), 1);
        if !last {
            path.edit(|_| {}).await;
            path.machine().until_tracking(false).await;
        }
    }
    assert!(rest_of(&mut unread[0]).await == Ok(tail));
    half_closed[1].write_all(b"late").await.and(half_closed[1].shutdown().await).unwrap();
    assert_eq!(rest_of(&mut half_closed[0]).await.unwrap(), b"late");
    path.until_open_flows(1).await;
    drop(idle);
    path.until_open_flows(0).await;

    let counts = |it: &LoadBalancer| it.status.listeners.first().map(|it| (it.connections, it.bytes_in, it.bytes_out));
    path.stack.wait_until("web", "all is counted", |it| counts(it) == Some((4, 2, 300_004))).await;
    path.stack.assert_clean().await;
}

#[tokio::test]
async fn a_translated_connection_keeps_tracking_on_until_it_ends() {
    let path = Path::new("").await;
    path.edit(|spec| {
        spec.listeners[0].proxy_protocol.clear();
        spec.endpoints.truncate(1);
    })
    .await;
    let mut client = path.client.connect(at(&path.web, 1)).await.unwrap();
    let mut server = within_patience(path.backend.accept()).await.unwrap().0;

    path.edit(|_| {}).await;
    let _proxied = path.open().await;
    path.machine().until_tracking(true).await;
    client.write_all(b"still here").await.and(client.shutdown().await).unwrap();
    assert_eq!(rest_of(&mut server).await.unwrap(), b"still here");
    drop(server);
    path.machine().until_tracking(false).await;
    path.stack.assert_clean().await;
}

#[tokio::test]
async fn without_tracking_a_listener_with_no_endpoint_refuses_at_once() {
    let path = Path::new("").await;
    let mut spec = path.web.spec.clone();
    spec.endpoints.clear();
    path.stack.client.apply(LoadBalancer::new("web", spec)).await.unwrap();
    path.stack.wait_for::<LoadBalancer>("web", "Serving").await;
    path.machine().until_tracking(false).await;
    let outcome = within_patience(path.client.connect(at(&path.web, 1))).await;
    assert_eq!(outcome.map(drop).map_err(|error| error.kind()), Err(ErrorKind::ConnectionRefused));
    path.stack.assert_clean().await;
}

#[tokio::test]
async fn a_connection_goes_on_when_its_listener_stops_proxying_and_ends_when_idle() {
    let path = Path::new("idleTimeoutSeconds: 3").await;
    let ([mut idle, _server], opened) = (path.open().await, Instant::now());
    let [mut client, mut server] = path.open().await;
    let chat = async {
        let mut pace = tokio::time::interval(Duration::from_millis(100));
        loop {
            pace.tick().await;
            client.write_u8(7).await.unwrap();
            assert_eq!(server.read_u8().await.unwrap(), 7);
        }
    };
    let meanwhile = async {
        serve(&path.stack, "web", &web(&[WEB_1]).replace("port: 80,", "port: 1,")).await;
        let machine = path.machine();
        eventually("the proxy's sockets are closed", async || {
            let listening = machine.output("ss", &["-Hltn", "sport = 1"]).await?;
            anyhow::ensure!(listening.is_empty(), "{listening}");
            Ok(())
        })
        .await;
        assert_eq!(rest_of(&mut idle).await, Err(ErrorKind::ConnectionReset));
        assert!(opened.elapsed() > Duration::from_secs(2));
    };
    tokio::select! { () = meanwhile => {}, () = chat => {} }
    client.write_all(b"end").await.and(client.shutdown().await).unwrap();
    assert!(rest_of(&mut server).await.unwrap().ends_with(b"end"));
    path.stack.assert_clean().await;
}

#[tokio::test]
async fn a_client_whom_no_endpoint_takes_gets_a_reset() {
    let Path { stack, web, client, backend } = Path::new("").await;
    drop(backend);
    let outcome = async { rest_of(&mut client.connect(at(&web, 1)).await.map_err(|error| error.kind())?).await };
    assert_eq!(outcome.await, Err(ErrorKind::ConnectionReset));
    stack.assert_clean().await;
}
