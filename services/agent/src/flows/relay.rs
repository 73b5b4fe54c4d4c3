//! Lets a machine finish connections after the addresses have left it.
//!
//! A proxied connection lives in one agent, and a flow through a network that the successor lacks in one
//! kernel. Their clients' packets now reach the successor, which does not know them and wraps them in UDP,
//! since port security lets it send from no client's address. The old machine unwraps them, and answers directly.

use std::net::{IpAddr, UdpSocket};
use std::sync::Arc;

use anyhow::Result;
use socket2::{SockRef, Type};

use super::packet::{Packet, RawSockets, segments};
use crate::RELAY_PORT;
use crate::failover::Failover;
use crate::kernel;
use crate::kernel::netlink::{self, Batch, Netlink};
use crate::rules::RELAY_GROUP;

pub fn start(failover: Arc<Failover>) -> Result<()> {
    const CONFIGURE_LOG: u16 = 4 << 8 | 1;
    let (mut log, mut subscribe) = (Netlink::open()?, Batch::default());
    subscribe.push(CONFIGURE_LOG, 0, 0, RELAY_GROUP, |out| {
        // Bind, copy whole packets, and hand each over at once.
        out.bytes(1, &[1]).bytes(2, &[0, 0, 0xff, 0xff, 2, 0]).bytes(5, &1_u32.to_be_bytes());
    });
    log.execute(subscribe, &[])?;
    let socket = UdpSocket::from(kernel::bind_everywhere(Type::DGRAM, RELAY_PORT)?);
    SockRef::from(&socket).set_recv_buffer_size(2 << 20)?;
    let (inbound, shared) = (socket.try_clone()?, failover.clone());
    crate::spawn_vital("relay-in", move || unwrap(&inbound, &shared))?;
    Ok(crate::spawn_vital("relay-out", move || wrap(log, &socket, &failover))?)
}

fn wrap(mut log: Netlink, socket: &UdpSocket, failover: &Failover) -> Result<()> {
    const PAYLOAD: u16 = 9;
    loop {
        log.listen(|message| {
            let standing = failover.standing();
            for peer in standing.peers.iter().filter(|peer| standing.active && peer.draining) {
                _ = SockRef::from(socket).set_mark(peer.network.0);
                for segment in segments(netlink::find(message, &[PAYLOAD])).unwrap_or_default() {
                    _ = socket.send_to(&segment, (peer.address, RELAY_PORT));
                }
            }
        })?;
    }
}

fn unwrap(socket: &UdpSocket, failover: &Failover) -> Result<()> {
    let (raw, mut buffer) = (RawSockets::open()?, [0; 1500]);
    loop {
        let Ok((length, from)) = socket.recv_from(&mut buffer) else { continue };
        let (packet, group) = (&buffer[..length], failover.situation().group);
        let to = Packet::parse(packet).map(|packet| packet.destination);
        let wanted = |to: &IpAddr| group.peer_at(from.ip()).is_some() && group.interfaces[0].frontends.contains(to);
        if let Some(to) = to.filter(wanted) {
            raw.send(packet, to, None);
        }
    }
}
