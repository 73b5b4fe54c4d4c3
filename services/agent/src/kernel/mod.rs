//! The kernel's interfaces, other than the rule set.

pub mod conntrack;
pub mod links;
pub mod netlink;
pub mod settings;

use std::io;
use std::net::{Ipv6Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

use crate::config::Target;

/// A non-blocking TCP socket that is routed through the target's network, from the machine's address there.
pub fn socket_towards(target: Target) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(target.address), Type::STREAM.nonblocking(), None)?;
    socket.set_mark(target.network.0)?;
    Ok(socket)
}

/// A socket on a port of every address of both families. A proxied listener may still have that port on its own address.
pub fn bind_everywhere(kind: Type, port: u16) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV6, kind, None)?;
    socket.set_only_v6(false)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    Ok(socket)
}
