//! Lets a machine finish connections after the addresses have left it.
//!
//! A proxied connection lives in one agent, and a flow through a network that the successor lacks in one
//! kernel. Their clients' packets now reach the successor, which does not know them and wraps them in UDP,
//! since port security lets it send from no client's address. The old machine unwraps them, and answers directly.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;

use anyhow::Result;
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use crate::RELAY_PORT;
use crate::config::from_octets;
use crate::failover::Failover;
use crate::kernel;
use crate::kernel::netlink::{self, Batch, Netlink};
use crate::rules::RELAY_GROUP;

const TCP: u8 = 6;
/// With every header and the wrapping, it fits IPv6's least MTU.
const MAX_SEGMENT_BYTES: usize = 1100;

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
    let raw = |domain| Socket::new(domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)));
    let (raw, mut buffer) = ([raw(Domain::IPV4)?, raw(Domain::IPV6)?], [0; 1500]);
    loop {
        let Ok((length, from)) = socket.recv_from(&mut buffer) else { continue };
        let (packet, group) = (&buffer[..length], failover.situation().group);
        let to = Packet::parse(packet).map(|packet| packet.destination);
        let wanted = |to: &IpAddr| group.peer_at(from.ip()).is_some() && group.interfaces[0].frontends.contains(to);
        if let Some(to) = to.filter(wanted) {
            _ = raw[usize::from(to.is_ipv6())].send_to(packet, &SocketAddr::new(to, 0).into());
        }
    }
}

/// A TCP packet of either family.
struct Packet<'a> {
    ip_header: &'a [u8],
    /// Source and destination, as the checksum wants them.
    addresses: &'a [u8],
    destination: IpAddr,
    tcp_header: &'a [u8],
    data: &'a [u8],
}

impl<'a> Packet<'a> {
    fn parse(packet: &'a [u8]) -> Option<Self> {
        let (length, protocol, addresses) = match packet.first()? >> 4 {
            4 => (usize::from(packet[0] & 15) * 4, *packet.get(9)?, packet.get(12..20)?),
            _ => (40, *packet.get(6)?, packet.get(8..40)?),
        };
        let (ip_header, rest) = packet.split_at_checked(length).filter(|_| protocol == TCP && length >= 20)?;
        let (tcp_header, data) = rest.split_at_checked(usize::from(rest.get(12)? >> 4).max(5) * 4)?;
        Some(Self {
            ip_header,
            addresses,
            destination: from_octets(&addresses[addresses.len() / 2..])?,
            tcp_header,
            data,
        })
    }
}

/// The packet as it would be on a wire. Offloads deliver up to 64 KiB in one piece, with the checksum unfinished.
fn segments(packet: &[u8]) -> Option<Vec<Vec<u8>>> {
    const FIN_AND_PUSH: u8 = 0b1001;
    let Packet { ip_header, addresses, destination, tcp_header, data } = Packet::parse(packet)?;
    let sequence = netlink::number(&tcp_header[4..8]) as u32;
    let segment = |start: usize| {
        let end = data.len().min(start + MAX_SEGMENT_BYTES);
        let mut tcp = [tcp_header, &data[start..end]].concat();
        tcp[4..8].copy_from_slice(&sequence.wrapping_add(start as u32).to_be_bytes());
        if end < data.len() {
            tcp[13] &= !FIN_AND_PUSH;
        }
        tcp[16..18].fill(0);
        let length = (tcp.len() as u16).to_be_bytes();
        let sum = checksum(&[addresses, &[0, TCP], &length, &tcp]);
        tcp[16..18].copy_from_slice(&sum.to_be_bytes());
        let mut segment = [ip_header, &tcp].concat();
        // A raw socket fills in IPv4's length and checksum itself.
        if destination.is_ipv6() {
            segment[4..6].copy_from_slice(&length);
        }
        segment
    };
    Some((0..data.len().max(1)).step_by(MAX_SEGMENT_BYTES).map(segment).collect())
}

/// Only the last part may be of odd length.
fn checksum(parts: &[&[u8]]) -> u16 {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    let sum: u32 = words.map(|word| u32::from(word[0]) << 8 | u32::from(*word.get(1).unwrap_or(&0))).sum();
    let folded = (sum >> 16) + (sum & 0xffff);
    !((folded >> 16) + folded) as u16
}
