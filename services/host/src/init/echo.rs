//! The `echo` image: answers HTTP and UDP with the machine's name and the peer's address.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use socket2::{Domain, MsgHdr, MsgHdrMut, SockAddr, Socket, Type};
use tokio::net::TcpListener;

const PORT: u16 = 8080;

pub(super) struct Echo {
    name: String,
    tcp: Socket,
    udp: Socket,
}

fn everywhere() -> SockAddr {
    SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT)).into()
}

fn line(name: &str, peer: SocketAddr) -> String {
    format!("{name} {}\n", peer.ip().to_canonical())
}

impl Echo {
    pub(super) fn bind(name: String) -> io::Result<Self> {
        let bind = |kind| {
            let socket = Socket::new(Domain::IPV6, kind, None)?;
            socket.set_only_v6(false).and_then(|()| socket.bind(&everywhere())).map(|()| socket)
        };
        let (tcp, udp) = (bind(Type::STREAM)?, bind(Type::DGRAM)?);
        tcp.set_tcp_nodelay(true)?;
        tcp.set_nonblocking(true)?;
        tcp.listen(4096)?;
        let (on, size): (libc::c_int, _) = (1, size_of::<libc::c_int>() as libc::socklen_t);
        let (level, option) = (libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO);
        // SAFETY: the option takes an int, and `on` outlives the call.
        if unsafe { libc::setsockopt(udp.as_raw_fd(), level, option, (&raw const on).cast(), size) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { name, tcp, udp })
    }

    pub(super) fn serve(self) -> anyhow::Result<Infallible> {
        let (name, udp) = (self.name.clone(), self.udp);
        std::thread::spawn(move || {
            loop {
                // A peer that cannot be reached is no reason to stop.
                answer_datagram(&udp, &name).ok();
            }
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { Ok(answer_http(TcpListener::from_std(self.tcp.into())?, &self.name).await) })
    }
}

/// The control message names the address that was dialled. Sent back, it makes that the reply's source.
fn answer_datagram(socket: &Socket, name: &str) -> io::Result<usize> {
    let (mut peer, mut control) = (everywhere(), [MaybeUninit::new(0_u8); 64]);
    let mut received = MsgHdrMut::new().with_addr(&mut peer).with_control(&mut control);
    socket.recvmsg(&mut received, 0)?;
    let length = received.control_len();
    // SAFETY: every byte was initialised above.
    let control = unsafe { control[..length].assume_init_ref() };
    let reply = line(name, peer.as_socket().ok_or(io::ErrorKind::InvalidData)?);
    socket.sendmsg(
        &MsgHdr::new().with_addr(&peer).with_buffers(&[IoSlice::new(reply.as_bytes())]).with_control(control),
        0,
    )
}

async fn answer_http(listener: TcpListener, name: &str) -> Infallible {
    let mut http = http1::Builder::new();
    http.auto_date_header(false).half_close(true).writev(false).title_case_headers(true);
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let reply = Bytes::from(line(name, peer));
        let answer = move |request: Request<Incoming>| {
            let (reply, mut body) = (reply.clone(), request.into_body());
            async move {
                while body.frame().await.transpose()?.is_some() {}
                hyper::Result::Ok(Response::new(Full::new(reply)))
            }
        };
        tokio::spawn(http.serve_connection(TokioIo::new(stream), service_fn(answer)));
    }
}
