//! Moves bytes between two sockets. An idle connection holds no buffer, a small message costs one read and
//! one write, and a stream is spliced without a copy.

use std::cell::RefCell;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::net::SendFlags;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

const BUFFER_BYTES: usize = 16 << 10;
const PIPE_BYTES: usize = 256 << 10;
const MAX_SPARE_PIPES: usize = 16;
/// The idle timeout is looked at this many times in its course.
const LOOKS: u32 = 8;

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; BUFFER_BYTES]);
    /// All empty.
    static PIPES: RefCell<Vec<(OwnedFd, OwnedFd)>> = const { RefCell::new(Vec::new()) };
}

/// Ends well when both sides have finished sending.
pub async fn both_ways(client: &TcpStream, server: &TcpStream, mut header: Vec<u8>, idle: Duration) -> io::Result<()> {
    // A request that has already come goes out in the header's packet.
    BUFFER.with_borrow_mut(|buffer| {
        let length = unless_blocked(rustix::io::read(client, &mut buffer[..]).map_err(Into::into))?;
        header.extend(&buffer[..length.unwrap_or(0)]);
        io::Result::Ok(())
    })?;
    let (moved, half_closed) = (AtomicBool::new(false), AtomicBool::new(false));
    let direction = async |from, to, first: Vec<u8>| {
        write_all(to, first).await?;
        one_way(from, to, &moved).await?;
        // After the second, closing does it.
        if half_closed.swap(true, Relaxed) { Ok(()) } else { SockRef::from(to).shutdown(Shutdown::Write) }
    };
    let watchdog = async {
        let mut quiet = 0;
        while quiet < LOOKS {
            tokio::time::sleep(idle / LOOKS).await;
            quiet = if moved.swap(false, Relaxed) { 0 } else { quiet + 1 };
        }
    };
    tokio::select! {
        biased;
        ended = futures::future::try_join(direction(client, server, header), direction(server, client, Vec::new())) => {
            ended.map(drop)
        }
        () = watchdog => Err(io::ErrorKind::TimedOut.into()),
    }
}

/// Returns at the end of `from`.
async fn one_way(from: &TcpStream, to: &TcpStream, moved: &AtomicBool) -> io::Result<()> {
    loop {
        std::future::poll_fn(|context| from.poll_read_ready(context)).await?;
        let Some((length, unsent)) = BUFFER.with_borrow_mut(|buffer| pass(from, to, buffer))? else { continue };
        if length == 0 {
            return Ok(());
        }
        moved.store(true, Relaxed);
        write_all(to, unsent).await?;
        if length == BUFFER_BYTES {
            Box::pin(stream(from, to, moved)).await?;
        }
    }
}

/// One read and one write. Gives how much was read, and what of it `to` had no room for. None if nothing had come.
fn pass(from: &TcpStream, to: &TcpStream, buffer: &mut [u8]) -> io::Result<Option<(usize, Vec<u8>)>> {
    let mut length = None;
    let read = from.try_io(Interest::READABLE, || {
        // A short read has emptied the socket. Saying so saves the call that would find it empty.
        match *length.insert(rustix::io::read(from, &mut *buffer)?) {
            1..BUFFER_BYTES => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(()),
        }
    });
    unless_blocked(read)?;
    let Some(length) = length else { return Ok(None) };
    let sent = if length == 0 { 0 } else { unless_blocked(send(to, &buffer[..length]))?.unwrap_or(0) };
    Ok(Some((length, buffer[sent..length].to_vec())))
}

/// Splices until `from` has nothing more for now.
async fn stream(from: &TcpStream, to: &TcpStream, moved: &AtomicBool) -> io::Result<()> {
    let (outlet, inlet) = match PIPES.with_borrow_mut(Vec::pop) {
        Some(pipe) => pipe,
        // The usual size works too, only more slowly.
        None => pipe_with(PipeFlags::CLOEXEC).inspect(|(_, inlet)| _ = fcntl_setpipe_size(inlet, PIPE_BYTES))?,
    };
    let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
    while let Some(mut left @ 1..) =
        unless_blocked(splice(from, None, &inlet, None, PIPE_BYTES, flags).map_err(Into::into))?
    {
        while left > 0 {
            left -= to.async_io(Interest::WRITABLE, || Ok(splice(&outlet, None, to, None, left, flags)?)).await?;
            moved.store(true, Relaxed);
        }
    }
    PIPES.with_borrow_mut(|pipes| pipes.extend((pipes.len() < MAX_SPARE_PIPES).then_some((outlet, inlet))));
    Ok(())
}

async fn write_all(to: &TcpStream, mut bytes: Vec<u8>) -> io::Result<()> {
    while !bytes.is_empty() {
        std::future::poll_fn(|context| to.poll_write_ready(context)).await?;
        let sent = unless_blocked(to.try_io(Interest::WRITABLE, || send(to, &bytes)))?;
        bytes.drain(..sent.unwrap_or(0));
    }
    Ok(())
}

fn send(to: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(to, bytes, SendFlags::NOSIGNAL)?)
}

fn unless_blocked<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}
