//! An HTTP server that does as little as it can, so that the figures show what lies in between.

use std::net::Ipv4Addr;

use fairlead_tests::HostMachine;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

pub const FIRST_PORT: u16 = 9000;
pub const PORTS: u16 = 20;
pub const BULK_PATH: &str = "/bulk";
const REPLY: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok\n";
const LAST_REPLY: &[u8] = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 3\r\n\r\nok\n";
static FILLER: [u8; 1 << 20] = [0; 1 << 20];

/// Serves until it is dropped, with a thread and its own sockets for each core. It passes over a PROXY protocol v1 header.
pub fn start(machine: &HostMachine) -> std::io::Result<watch::Sender<()>> {
    let alive = watch::Sender::new(());
    for _ in 0..std::thread::available_parallelism()?.get() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        for port in FIRST_PORT..FIRST_PORT + PORTS {
            let (address, _runtime) = ((Ipv4Addr::UNSPECIFIED, port).into(), runtime.enter());
            let socket = machine.tcp_socket(address);
            socket.set_reuseport(true)?;
            socket.bind(address)?;
            let listener = socket.listen(4096)?;
            runtime.spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(answer(stream));
                }
            });
        }
        let mut alive = alive.subscribe();
        std::thread::spawn(move || runtime.block_on(alive.changed()));
    }
    Ok(alive)
}

async fn answer(mut stream: TcpStream) -> std::io::Result<()> {
    let mut buffer = Vec::with_capacity(512);
    while stream.read_buf(&mut buffer).await? > 0 {
        let Some(request) = buffer.strip_suffix(b"\r\n\r\n") else { continue };
        while request.ends_with(BULK_PATH.as_bytes()) {
            stream.write_all(&FILLER).await?;
        }
        if request.windows(5).any(|word| word == b"close") {
            return stream.write_all(LAST_REPLY).await;
        }
        stream.write_all(REPLY).await?;
        buffer.clear();
    }
    Ok(())
}
