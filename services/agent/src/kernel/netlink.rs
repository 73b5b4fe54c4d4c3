//! Netfilter's netlink, read in place. The whole connection table passes through here every second,
//! so nothing is allocated for a message or an attribute.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with};

pub const DUMP: u16 = libc::NLM_F_DUMP as u16;
pub const CREATE: u16 = (libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16;
const NESTED: u16 = libc::NLA_F_NESTED as u16;
const HEADER_BYTES: usize = 16;

/// Attributes being written.
#[derive(Default)]
pub struct Attributes(pub Vec<u8>);

impl Attributes {
    pub fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.enclose(kind, |out| out.0.extend(value))
    }

    pub fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.enclose(kind, |out| out.0.extend(value.bytes().chain([0])))
    }

    pub fn nest(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) -> &mut Self {
        self.enclose(kind | NESTED, fill)
    }

    fn enclose(&mut self, kind: u16, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.0.len();
        self.0.extend([0, 0].into_iter().chain(kind.to_ne_bytes()));
        fill(self);
        let length = (self.0.len() - start) as u16;
        self.0[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }
}

/// Requests that go to the kernel in one call.
#[derive(Default)]
pub struct Batch {
    written: Attributes,
    pub requests: usize,
}

impl Batch {
    pub fn one(kind: u16, flags: u16, family: u8, fill: impl FnOnce(&mut Attributes)) -> Self {
        let mut batch = Self::default();
        batch.push(kind, flags, family, 0, fill);
        batch
    }

    pub fn push(&mut self, kind: u16, flags: u16, family: u8, resource: u16, fill: impl FnOnce(&mut Attributes)) {
        let (out, flags) = (&mut self.written, flags | libc::NLM_F_REQUEST as u16);
        let start = out.0.len();
        out.0.extend([0; 4].into_iter().chain(kind.to_ne_bytes()).chain(flags.to_ne_bytes()).chain([0; 8]));
        out.0.extend([family, 0].into_iter().chain(resource.to_be_bytes()));
        fill(out);
        let length = (out.0.len() - start) as u32;
        out.0[start..start + 4].copy_from_slice(&length.to_ne_bytes());
        self.requests += 1;
    }
}

pub struct Netlink {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let socket =
            socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(netlink::NETFILTER))?;
        rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 2 << 20)?;
        // Room for the largest packet that the log can hand over.
        Ok(Self { socket, buffer: vec![0; 72 << 10] })
    }

    /// Calls `each` with the attributes of every reply.
    pub fn dump(&mut self, request: &Batch, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        send(&self.socket, &request.written.0, SendFlags::empty())?;
        loop {
            for (kind, body) in self.receive(RecvFlags::empty())? {
                match i32::from(kind) {
                    libc::NLMSG_DONE | libc::NLMSG_ERROR => return Ok(outcome(body)?),
                    _ => each(body.get(4..).unwrap_or_default()),
                }
            }
        }
    }

    /// Carries out every request. Fails with the first error that is not `expected`.
    pub fn execute(&mut self, batch: Batch, expected: &[Errno]) -> io::Result<()> {
        if batch.requests == 0 {
            return Ok(());
        }
        // The kernel has done the work when this returns, and answers only the requests that failed.
        send(&self.socket, &batch.written.0, SendFlags::empty())?;
        let mut failure = None;
        loop {
            match self.receive(RecvFlags::DONTWAIT) {
                Ok(replies) => {
                    failure = failure
                        .or(replies.filter_map(|(_, body)| outcome(body).err()).find(|it| !expected.contains(it)));
                }
                Err(Errno::AGAIN) => return failure.map_or(Ok(()), |errno| Err(errno.into())),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Waits for messages that the kernel sends unasked, and calls `each` with their attributes.
    pub fn listen(&mut self, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        match self.receive(RecvFlags::empty()) {
            Ok(messages) => messages.for_each(|(_, body)| each(body.get(4..).unwrap_or_default())),
            // Some were dropped, as a busy link would drop them.
            Err(Errno::NOBUFS) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok(())
    }

    fn receive(&mut self, flags: RecvFlags) -> Result<impl Iterator<Item = (u16, &[u8])>, Errno> {
        let (length, _) = retry_on_intr(|| recv(&self.socket, &mut self.buffer[..], flags))?;
        let mut rest = &self.buffer[..length];
        Ok(std::iter::from_fn(move || {
            let &[a, b, c, d, low, high] = rest.first_chunk()?;
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let body = rest.get(HEADER_BYTES..length)?;
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((u16::from_ne_bytes([low, high]), body))
        }))
    }
}

fn outcome(body: &[u8]) -> Result<(), Errno> {
    match body.first_chunk().map(|code| i32::from_ne_bytes(*code)) {
        Some(code @ ..0) => Err(Errno::from_raw_os_error(-code)),
        _ => Ok(()),
    }
}

/// Each attribute's type and value, up to the first that is malformed.
pub fn attributes(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[a, b, c, d] = rest.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = rest.get(4..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16, value))
    })
}

/// The values of the types below `N`. One that is absent is empty.
pub fn index<const N: usize>(bytes: &[u8]) -> [&[u8]; N] {
    let mut values = [&[][..]; N];
    for (kind, value) in attributes(bytes) {
        if let Some(slot) = values.get_mut(usize::from(kind)) {
            *slot = value;
        }
    }
    values
}

/// The value at the end of a path of nested types. Empty if absent.
pub fn find<'a>(bytes: &'a [u8], path: &[u16]) -> &'a [u8] {
    path.iter().fold(bytes, |bytes, step| attributes(bytes).find(|(kind, _)| kind == step).map_or(&[], |it| it.1))
}

/// A number of any width, in network order. 0 if absent.
pub fn number(value: &[u8]) -> u64 {
    value.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}
