//! TCP packets that the agent sends on a connection's behalf.

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Protocol, Socket, Type};

use crate::config::{Tag, from_octets, octets};
use crate::kernel::netlink;

const TCP: u8 = 6;
/// With every header and the relay's wrapping, it fits IPv6's least MTU.
const MAX_SEGMENT_BYTES: usize = 1100;

/// Sends whole packets, whatever their source address.
pub struct RawSockets([Socket; 2]);

impl RawSockets {
    pub fn open() -> io::Result<Self> {
        let raw = |domain| Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::from(libc::IPPROTO_RAW)));
        Ok(Self([raw(Domain::IPV4)?, raw(Domain::IPV6)?]))
    }

    /// A packet that cannot be sent is lost, as any may be. One for this machine takes no network.
    pub fn send(&self, packet: &[u8], to: IpAddr, network: Option<Tag>) {
        let socket = &self.0[usize::from(to.is_ipv6())];
        _ = socket.set_mark(network.map_or(0, |tag| tag.0));
        _ = socket.send_to(packet, &SocketAddr::new(to, 0).into());
    }
}

/// A TCP packet of either family.
pub struct Packet<'a> {
    ip_header: &'a [u8],
    /// Source and destination, as the checksum wants them.
    addresses: &'a [u8],
    pub destination: IpAddr,
    tcp_header: &'a [u8],
    data: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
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
pub fn segments(packet: &[u8]) -> Option<Vec<Vec<u8>>> {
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

/// An ACK with no data, whose sequence numbers are 0.
pub fn empty_ack(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    const HOPS: u8 = 64;
    const ACK: u8 = 0b1_0000;
    let ip: &[u8] = match to {
        SocketAddr::V4(_) => &[0x45, 0, 0, 0, 0, 0, 0, 0, HOPS, TCP, 0, 0],
        SocketAddr::V6(_) => &[0x60, 0, 0, 0, 0, 0, TCP, HOPS],
    };
    let ports = [from, to].map(|end| end.port().to_be_bytes()).concat();
    let draft = [ip, &octets(from.ip()), &octets(to.ip()), &ports, &[0; 8], &[5 << 4, ACK, 4, 0], &[0; 4]].concat();
    segments(&draft).expect("it is TCP").concat()
}

/// Only the last part may be of odd length.
fn checksum(parts: &[&[u8]]) -> u16 {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    let sum: u32 = words.map(|word| u32::from(word[0]) << 8 | u32::from(*word.get(1).unwrap_or(&0))).sum();
    let folded = (sum >> 16) + (sum & 0xffff);
    !((folded >> 16) + folded) as u16
}
