//! The election's sockets on one link: adverts, and ARP and its IPv6 counterpart.
//!
//! ARP passes every firewall and is answered by the kernel, so it tells whether a host can be reached
//! and whether a machine still holds an address, when no program there would say so.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use prost::Message;
use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, Socket, Type};

use super::{Advert, Heard, Question};
use crate::PEER_PORT;
use crate::config::{Group, Interface, Mac, from_octets, octets};

const ARP_REQUEST_HEADER: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
const EVERYONE: Mac = [0xff; 6];
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const OVERRIDE: u8 = 0x20;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
/// More than a socket holds, yet a flood cannot keep the election from its ticks.
const MAX_READS: usize = 1024;

pub struct Wire {
    index: u32,
    /// One for each of the machine's addresses.
    adverts: Vec<(IpAddr, UdpSocket)>,
    arp: Socket,
    discovery: Option<Socket>,
}

impl Wire {
    pub fn open(interface: &Interface, index: u32) -> io::Result<Self> {
        let (mut adverts, mut discovery) = (Vec::new(), None);
        for own in interface.addresses.iter().map(|it| it.addr()) {
            let socket = UdpSocket::bind((own, PEER_PORT))?;
            socket.set_nonblocking(true)?;
            adverts.push((own, socket));
            if own.is_ipv6() {
                let socket = Socket::new(Domain::IPV6, Type::RAW.nonblocking(), Some(Protocol::ICMPV6))?;
                socket.bind_device_by_index_v6(std::num::NonZero::new(index))?;
                socket.bind(&std::net::SocketAddr::new(own, 0).into())?;
                socket.set_multicast_hops_v6(255)?;
                socket.set_multicast_loop_v6(false)?;
                discovery = Some(socket);
            }
        }
        let arp = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
        arp.bind(&link_address(index, EVERYONE))?;
        Ok(Self { index, adverts, arp, discovery })
    }

    pub fn advert_sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.adverts.iter().map(|(_, socket)| socket.as_fd())
    }

    /// Like all that is sent here, it may be lost without a word.
    pub fn tell(&self, interface: &Interface, peer: IpAddr, advert: &[u8]) {
        if let Some((_, socket)) = self.adverts.iter().find(|(own, _)| Some(*own) == interface.own_beside(peer)) {
            _ = socket.send_to(advert, (peer, PEER_PORT));
        }
    }

    pub fn ask(&self, interface: &Interface, &Question { address, of }: &Question) {
        match (address, interface.own_like(address)) {
            (IpAddr::V4(_), Some(own)) => self.send_arp(interface.mac, own, address, of.unwrap_or(EVERYONE)),
            (IpAddr::V6(address), _) => {
                let group = SOLICITED_NODES | Ipv6Addr::from_bits(address.to_bits() & 0xff_ffff);
                self.send_discovery([SOLICITATION, 0, 1], interface.mac, address, group);
            }
            _ => {}
        }
    }

    pub fn announce(&self, interface: &Interface, address: IpAddr) {
        match address {
            IpAddr::V4(_) => self.send_arp(interface.mac, address, address, EVERYONE),
            IpAddr::V6(address) => self.send_discovery([ADVERTISEMENT, OVERRIDE, 2], interface.mac, address, ALL_NODES),
        }
    }

    /// The adverts that have come from peers, each from an address of its own.
    pub fn adverts(&self, group: &Group) -> Vec<Advert> {
        let (mut buffer, mut adverts) = ([0; 2048], Vec::new());
        for (_, socket) in &self.adverts {
            for _ in 0..MAX_READS {
                let Ok((length, from)) = socket.recv_from(&mut buffer) else { break };
                let genuine = |advert: &Advert| group.peer_at(from.ip()).is_some_and(|it| it.machine == advert.machine);
                adverts.extend(Advert::decode(&buffer[..length]).ok().filter(genuine));
            }
        }
        adverts
    }

    pub fn neighbours(&self) -> Vec<Heard> {
        let (mut buffer, mut heard) = ([0; 64], Vec::new());
        for socket in [&self.arp].into_iter().chain(&self.discovery) {
            for _ in 0..MAX_READS {
                let flags = rustix::net::RecvFlags::empty();
                let Ok((length, _, from)) = rustix::net::recvfrom(socket, &mut buffer, flags) else { break };
                heard.extend(match from.and_then(|from| SocketAddrV6::try_from(from).ok()) {
                    Some(from) => read_discovery(&buffer[..length], *from.ip()),
                    None => read_arp(&buffer[..length]),
                });
            }
        }
        heard.retain(|heard| !heard.address.is_unspecified());
        heard
    }

    fn send_arp(&self, mac: Mac, sender: IpAddr, target: IpAddr, to: Mac) {
        let packet = [&ARP_REQUEST_HEADER[..], &mac, &octets(sender), &[0; 6], &octets(target)].concat();
        _ = self.arp.send_to(&packet, &link_address(self.index, to));
    }

    /// The kernel fills in the checksum.
    fn send_discovery(&self, [kind, flags, option]: [u8; 3], mac: Mac, target: Ipv6Addr, to: Ipv6Addr) {
        let packet = [&[kind, 0, 0, 0, flags, 0, 0, 0][..], &target.octets(), &[option, 1], &mac].concat();
        if let Some(socket) = &self.discovery {
            _ = socket.send_to(&packet, &SocketAddrV6::new(to, 0, 0, self.index).into());
        }
    }
}

fn read_arp(packet: &[u8]) -> Option<Heard> {
    Some(Heard { mac: packet.get(8..14)?.try_into().ok()?, address: from_octets(packet.get(14..18)?)? })
}

/// Only messages whose first option is the sender's MAC count, as all do that were sent or asked for by multicast.
fn read_discovery(packet: &[u8], from: Ipv6Addr) -> Option<Heard> {
    let address = match (*packet.first()?, packet.get(24..26)?) {
        (SOLICITATION, [1, 1]) => from.into(),
        (ADVERTISEMENT, [2, 1]) => from_octets(&packet[8..24])?,
        _ => return None,
    };
    Some(Heard { mac: packet.get(26..32)?.try_into().ok()?, address })
}

/// Where ARP is sent on a link, and what a socket binds to receive it.
fn link_address(index: u32, [a, b, c, d, e, f]: Mac) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: the storage is large enough for any address, and is then given with the family and size of what it holds.
    unsafe {
        *storage.view_as() = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ARP as u16).to_be(),
            sll_ifindex: index as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 6,
            sll_addr: [a, b, c, d, e, f, 0, 0],
        };
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t)
    }
}
