//! Lets the messages of many calls leave in one write.
//!
//! Left alone, HTTP/2 writes each message as soon as it has it, and every write costs a TLS record, a trip through
//! the network stack and a wake-up at the other end. No timer is involved, so a lone call waits for nothing.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Before it writes, gives the tasks that are runnable now their turn to add to what is to be written.
///
/// It does not offer vectored writes, on purpose: with them h2 flushes after every message of 256 bytes or more.
pub(crate) struct Gathering<T> {
    stream: T,
    yielded: bool,
}

impl<T> Gathering<T> {
    pub(crate) fn new(stream: T) -> Self {
        Self { stream, yielded: false }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Gathering<T> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, out)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Gathering<T> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if !std::mem::replace(&mut self.yielded, true) {
            // A task that wakes itself goes to the back of the queue.
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(context))?;
        self.yielded = false;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
