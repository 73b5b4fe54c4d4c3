//! Sends to many sockets in one system call.
//!
//! Each send can wake a process that then takes the core. After one call for all, it finds a whole batch of work.

use std::io;
use std::io::ErrorKind::{Interrupted, OutOfMemory, WouldBlock};
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::{IoUring, opcode, types};
use rustix::io::Errno;
use rustix::net::SendFlags;

const RING_ENTRIES: usize = 128;
/// With the first, the kernel finishes a send or refuses it before the call returns.
const ALWAYS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub struct Letter<'a> {
    pub socket: BorrowedFd<'a>,
    pub bytes: &'a [u8],
    pub flags: SendFlags,
}

impl Letter<'_> {
    pub fn send(&self) -> Receipt {
        rustix::net::send(self.socket, self.bytes, self.flags | ALWAYS)
    }
}

/// The bytes that the socket took.
pub type Receipt = rustix::io::Result<usize>;

/// None where io_uring is forbidden, as it is in Docker. Each send is then a call of its own.
pub struct Post(Option<IoUring>);

impl Post {
    pub fn open() -> Self {
        Self(IoUring::new(RING_ENTRIES as u32).ok())
    }

    /// The receipts are in the letters' order.
    pub fn send(&mut self, letters: &[Letter<'_>]) -> io::Result<Vec<Receipt>> {
        let Some(ring) = self.0.as_mut().filter(|_| letters.len() > 1) else {
            return Ok(letters.iter().map(Letter::send).collect());
        };
        let mut receipts = vec![Err(Errno::AGAIN); letters.len()];
        for (letters, receipts) in letters.chunks(RING_ENTRIES).zip(receipts.chunks_mut(RING_ENTRIES)) {
            for (index, Letter { socket, bytes, flags }) in letters.iter().enumerate() {
                let send = opcode::Send::new(types::Fd(socket.as_raw_fd()), bytes.as_ptr(), bytes.len() as u32);
                let entry = send.flags((*flags | ALWAYS).bits() as i32).build().user_data(index as u64);
                // SAFETY: the bytes outlive this function, which returns once every send is done, or ends the agent.
                unsafe { ring.submission().push(&entry) }.expect("the ring was empty, and has room for a chunk");
            }
            while ring.completion().len() < letters.len() {
                match ring.submit_and_wait(letters.len()) {
                    Err(error) if !matches!(error.kind(), Interrupted | WouldBlock | OutOfMemory) => return Err(error),
                    _ => {}
                }
            }
            for done in ring.completion() {
                let receipt = usize::try_from(done.result()).map_err(|_| Errno::from_raw_os_error(-done.result()));
                receipts[done.user_data() as usize] = receipt;
            }
        }
        Ok(receipts)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn each_letter_has_its_own_receipt_with_a_ring_and_without() {
        for mut post in [Post::open(), Post(None)] {
            let (near, mut far): (Vec<_>, Vec<_>) = (0..200).map(|_| UnixStream::pair().unwrap()).unzip();
            near[3].set_nonblocking(true).unwrap();
            while (&near[3]).write(&[0; 4096]).is_ok() {}
            far[150].shutdown(std::net::Shutdown::Both).unwrap();
            let letter =
                |at: usize| Letter { socket: near[at].as_fd(), bytes: &[7; 256][..=at], flags: SendFlags::empty() };
            let receipts = post.send(&(0..200).map(letter).collect::<Vec<_>>()).unwrap();
            for (at, receipt) in receipts.into_iter().enumerate() {
                match at {
                    3 => assert_eq!(receipt, Err(Errno::AGAIN)),
                    150 => assert_eq!(receipt, Err(Errno::PIPE)),
                    _ => assert_eq!((receipt, far[at].read(&mut [0; 256]).unwrap()), (Ok(at + 1), at + 1)),
                }
            }
        }
    }
}
