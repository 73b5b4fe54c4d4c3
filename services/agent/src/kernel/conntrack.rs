//! The kernel's connection table, as far as it holds the listeners' flows.
//! The numbers are those of `linux/netfilter/nfnetlink_conntrack.h`.

use std::io;
use std::net::SocketAddr;

use rustix::io::Errno;

use super::netlink::{self, Attributes, Batch, Netlink, find, index, number};
use crate::config::{FrontendPort, Protocol, Tag, from_octets, octets};

const NEW: u16 = 1 << 8;
const GET: u16 = 1 << 8 | 1;
const DELETE: u16 = 1 << 8 | 2;

const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_INFO: u16 = 4;
const SOURCE_NAT: u16 = 6;
const TIMEOUT: u16 = 7;
const MARK: u16 = 8;
const DESTINATION_NAT: u16 = 13;
const MARK_MASK: u16 = 21;

const SEEN_REPLY_AND_ASSURED: u32 = 0b110;
const CONFIRMED: u32 = 0b1000;
const DESTINATION_TRANSLATED: u32 = 0b10_0000;
/// The window scale is known, and sequence numbers are not checked, since a copy does not know them.
const COPIED_TCP_FLAGS: u8 = 0b1001;

/// The answers to a batch must fit the socket's buffer.
const MAX_BATCH: usize = 96;

/// Names a flow.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Key {
    pub client: SocketAddr,
    pub frontend: FrontendPort,
}

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub key: Key,
    /// None if it ends at this machine's proxy.
    pub translation: Option<Translation>,
    pub network: Tag,
    pub seconds_left: u32,
    /// The kernel's TCP state, and 0 for UDP.
    pub state: u8,
    status: u32,
    window_scales: [u8; 2],
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Translation {
    pub source: SocketAddr,
    pub endpoint: SocketAddr,
}

impl Key {
    pub fn parse(message: &[u8]) -> Option<Self> {
        Self::from_tuple(find(message, &[ORIGINAL]))
    }

    /// What `parse` reads.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Attributes::default();
        self.write(&mut out);
        out.0
    }

    fn from_tuple(tuple: &[u8]) -> Option<Self> {
        let (protocol, client, to) = read_tuple(tuple)?;
        Some(Self { client, frontend: FrontendPort { address: to.ip(), protocol, port: to.port() } })
    }

    fn write(&self, out: &mut Attributes) {
        write_tuple(out, ORIGINAL, self.frontend.protocol, self.client, self.destination());
    }

    pub fn destination(&self) -> SocketAddr {
        SocketAddr::new(self.frontend.address, self.frontend.port)
    }

    fn family(&self) -> u8 {
        (if self.client.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
    }
}

impl Flow {
    /// An established connection that ends at this machine's proxy.
    pub fn proxied(key: Key) -> Self {
        let (translation, network, status) = (None, Tag::DEFAULT, SEEN_REPLY_AND_ASSURED);
        Self { key, translation, network, seconds_left: 0, state: 3, status, window_scales: [0; 2] }
    }

    pub fn parse(message: &[u8]) -> Option<Self> {
        let [_, original, reply, status, info, _, _, timeout, mark] = index(message);
        let (_, endpoint, source) = read_tuple(reply)?;
        let [_, state, scale_original, scale_reply] = index(find(info, &[1])).map(|value| number(value) as u8);
        let status = number(status) as u32;
        Some(Self {
            key: Key::from_tuple(original)?,
            translation: (status & DESTINATION_TRANSLATED != 0).then_some(Translation { source, endpoint }),
            network: Tag(number(mark) as u32),
            seconds_left: number(timeout) as u32,
            state,
            status,
            window_scales: [scale_original, scale_reply],
        })
    }

    /// The endpoint has not answered the SYN.
    pub fn is_unanswered(&self) -> bool {
        self.state == 1
    }

    pub fn is_opening(&self) -> bool {
        matches!(self.state, 1 | 2)
    }

    /// It is TCP, and at least one end may still send.
    pub fn is_open(&self) -> bool {
        matches!(self.state, 3..=5)
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, 7 | 8)
    }
}

pub struct Conntrack {
    netlink: Netlink,
    pending: Batch,
}

impl Conntrack {
    pub fn open() -> io::Result<Self> {
        Ok(Self { netlink: Netlink::open()?, pending: Batch::default() })
    }

    /// Calls `each` with every flow that a listener admitted, and the message that it was parsed from.
    pub fn each(&mut self, each: impl FnMut(Flow, &[u8])) -> io::Result<()> {
        self.each_marked(1, each)
    }

    /// The same, for those whose mark has these bits.
    pub fn each_marked(&mut self, bits: u32, mut each: impl FnMut(Flow, &[u8])) -> io::Result<()> {
        let request = Batch::one(GET, netlink::DUMP, 0, |out| {
            out.bytes(MARK, &bits.to_be_bytes()).bytes(MARK_MASK, &bits.to_be_bytes());
        });
        self.netlink.dump(&request, |message| Flow::parse(message).into_iter().for_each(|flow| each(flow, message)))
    }

    /// In force after `flush`.
    pub fn delete(&mut self, key: Key) -> io::Result<()> {
        self.push(DELETE, 0, key, |out| key.write(out))
    }

    /// Removes whatever stands in the way of `insert`.
    pub fn make_room(&mut self, key: Key, Translation { source, endpoint }: Translation) -> io::Result<()> {
        self.delete(key)?;
        self.push(DELETE, 0, key, |out| write_tuple(out, REPLY, key.frontend.protocol, endpoint, source))
    }

    /// In force after `flush`, unless the table has a flow with the same ports on either side.
    pub fn insert(&mut self, flow: &Flow, seconds: u32) -> io::Result<()> {
        let Flow { key, translation, status, state, window_scales, network, .. } = *flow;
        self.push(NEW, netlink::CREATE, key, |out| {
            key.write(out);
            // The reply as it would be untranslated: the kernel then translates, as it would a first packet.
            write_tuple(out, REPLY, key.frontend.protocol, key.destination(), key.client);
            for (kind, to) in
                translation.iter().flat_map(|it| [(DESTINATION_NAT, it.endpoint), (SOURCE_NAT, it.source)])
            {
                out.nest(kind, |out| {
                    out.bytes(if to.is_ipv4() { 1 } else { 4 }, &octets(to.ip()));
                    out.nest(3, |out| _ = out.bytes(1, &to.port().to_be_bytes()));
                });
            }
            out.bytes(STATUS, &(status & SEEN_REPLY_AND_ASSURED | CONFIRMED).to_be_bytes());
            out.bytes(TIMEOUT, &seconds.to_be_bytes()).bytes(MARK, &network.0.to_be_bytes());
            if key.frontend.protocol == Protocol::Tcp {
                out.nest(PROTOCOL_INFO, |out| {
                    out.nest(1, |out| {
                        out.bytes(1, &[state]).bytes(2, &window_scales[..1]).bytes(3, &window_scales[1..]);
                        out.bytes(4, &[COPIED_TCP_FLAGS; 2]).bytes(5, &[COPIED_TCP_FLAGS; 2]);
                    });
                });
            }
        })
    }

    pub fn flush(&mut self) -> io::Result<()> {
        // A full table takes no more copies, and is reported as a problem of its own.
        self.netlink.execute(std::mem::take(&mut self.pending), &[Errno::NOENT, Errno::EXIST, Errno::NOMEM])
    }

    fn push(&mut self, kind: u16, flags: u16, key: Key, fill: impl FnOnce(&mut Attributes)) -> io::Result<()> {
        self.pending.push(kind, flags, key.family(), 0, fill);
        if self.pending.requests < MAX_BATCH { Ok(()) } else { self.flush() }
    }
}

fn read_tuple(tuple: &[u8]) -> Option<(Protocol, SocketAddr, SocketAddr)> {
    let [_, addresses, ports] = index(tuple);
    let [_, protocol, from_port, to_port] = index(ports).map(number);
    let mut addresses = netlink::attributes(addresses).filter_map(|(_, address)| from_octets(address));
    let (from, to) = ((addresses.next()?, from_port as u16), (addresses.next()?, to_port as u16));
    Some((Protocol::from_number(protocol as u8)?, from.into(), to.into()))
}

fn write_tuple(out: &mut Attributes, kind: u16, protocol: Protocol, from: SocketAddr, to: SocketAddr) {
    let source = if from.is_ipv4() { 1 } else { 3 };
    out.nest(kind, |out| {
        out.nest(1, |out| _ = out.bytes(source, &octets(from.ip())).bytes(source + 1, &octets(to.ip())));
        out.nest(2, |out| {
            out.bytes(1, &[protocol as u8]).bytes(2, &from.port().to_be_bytes()).bytes(3, &to.port().to_be_bytes());
        });
    });
}
