//! Moves bytes from one socket to another. An idle connection holds no buffer, a small message costs one read and
//! a share of one write, and a stream is spliced without a copy.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use mio::event::Event;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use socket2::Socket;

use super::post::{Letter, Receipt};

const BUFFER_BYTES: usize = 16 << 10;
/// Less than this is cheaper to copy.
const SMALL_BYTES: usize = 4 << 10;
const PIPE_BYTES: usize = 1 << 20;
/// The largest packet that TCP hands to a link, which cuts it into segments: 64 KiB, less the room kept for headers.
const PACKET_BYTES: usize = 65_215;
/// The kernel sends from 16 of a pipe's buffers at a time, and then lets a half-full packet go. So many packets fit
/// those, and a write of just that much makes only full ones.
const PORTION_PACKETS: usize = 5;
/// For each worker. What a slow reader leaves in a pipe is outside TCP's limits on memory, so further streams are copied.
const MAX_PIPES: usize = 32;
/// After this many reads, the other connections have their turn.
const TURN: usize = 4;
const SPLICE: SpliceFlags = SpliceFlags::MOVE.union(SpliceFlags::NONBLOCK);

/// What a worker lends to one connection after another.
pub struct Scratch {
    buffer: Vec<u8>,
    /// All empty.
    pipes: Vec<Pipe>,
    /// Every pipe, lent or not, holds a reference.
    tally: Arc<()>,
    /// A stream had a whole portion waiting, which shows that the worker is under load.
    pub flooded: bool,
}

struct Pipe {
    outlet: OwnedFd,
    inlet: OwnedFd,
    _counted: Arc<()>,
}

/// A socket, and what its events have said. They are hints: a wrong one costs a call, and no data.
pub struct End {
    pub socket: Socket,
    /// Bytes read from it, and not counted yet.
    pub received: usize,
    readable: bool,
    writable: bool,
    /// A short read may not have emptied it.
    eventful: bool,
    /// Its FIN has come, so the last bytes can share a packet with ours.
    closing: bool,
    /// The most that one splice writes to it. None until it gets a stream.
    portion: Option<usize>,
}

/// One direction of a connection.
#[derive(Default)]
pub struct Pump {
    held: Held,
    streaming: bool,
    /// All that will come has been passed on.
    pub ended: bool,
}

/// Read, and not yet written.
#[derive(Default)]
enum Held {
    #[default]
    Nothing,
    /// The worker posts them, together with other connections'.
    Bytes(Vec<u8>),
    Piped(Pipe, usize),
}

impl Scratch {
    pub fn new() -> Self {
        Self { buffer: vec![0; BUFFER_BYTES], pipes: Vec::new(), tally: Arc::default(), flooded: false }
    }

    fn take_pipe(&mut self) -> Option<Pipe> {
        if !self.pipes.is_empty() || Arc::strong_count(&self.tally) > MAX_PIPES {
            return self.pipes.pop();
        }
        let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC).ok()?;
        // The usual size works too, only more slowly.
        _ = fcntl_setpipe_size(&inlet, PIPE_BYTES);
        Some(Pipe { outlet, inlet, _counted: self.tally.clone() })
    }
}

impl End {
    pub fn new(socket: Socket) -> Self {
        Self { socket, received: 0, readable: false, writable: true, eventful: false, closing: false, portion: None }
    }

    pub fn note(&mut self, event: &Event) {
        self.eventful |= event.is_read_closed() || event.is_priority() || event.is_error();
        self.closing = event.is_read_closed() && !event.is_error();
        self.readable |= event.is_readable() || self.eventful;
        self.writable |= event.is_writable() || event.is_error();
    }

    /// Empty if none have come.
    pub fn first_bytes<'a>(&mut self, scratch: &'a mut Scratch) -> io::Result<&'a [u8]> {
        let length = self.receive(&mut scratch.buffer)?;
        Ok(&scratch.buffer[..length.unwrap_or(0)])
    }

    fn portion(&mut self) -> usize {
        *self.portion.get_or_insert_with(|| portion_for(self.socket.tcp_mss().unwrap_or(0) as usize))
    }

    /// None if nothing has come.
    fn receive(&mut self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        let length = unless_blocked(rustix::net::recv(&self.socket, &mut *buffer, RecvFlags::empty()).map(|it| it.0))?;
        self.received += length.unwrap_or(0);
        // A short read has emptied the socket, which saves the call that would find it empty.
        self.readable = length.is_some_and(|length| self.eventful || length == buffer.len());
        Ok(length)
    }
}

impl Pump {
    /// Sends `bytes` first.
    pub fn holding(bytes: Vec<u8>) -> Self {
        Self { held: Held::Bytes(bytes), ..Self::default() }
    }

    /// Returns whether it could go on without another event.
    pub fn run(&mut self, from: &mut End, to: &mut End, scratch: &mut Scratch) -> io::Result<bool> {
        for _ in 0..TURN {
            if !self.flush(to, scratch)? || self.ended || !from.readable {
                return Ok(false);
            }
            match self.streaming.then(|| scratch.take_pipe()).flatten() {
                Some(pipe) => scratch.flooded |= self.fill(pipe, from, to.portion())? >= to.portion(),
                None => self.copy(from, scratch)?,
            }
        }
        Ok(true)
    }

    /// What it has to send, if there may be room.
    pub fn letter<'a>(&'a self, from: &End, to: &'a End) -> Option<Letter<'a>> {
        let Held::Bytes(bytes) = &self.held else { return None };
        let flags = if from.closing { SendFlags::MORE } else { SendFlags::empty() };
        to.writable.then(|| Letter { socket: to.socket.as_fd(), bytes, flags })
    }

    pub fn note_receipt(&mut self, to: &mut End, receipt: Receipt) -> io::Result<()> {
        let sent = unless_blocked(receipt)?;
        to.writable = sent.is_some();
        match (&mut self.held, sent) {
            (Held::Bytes(bytes), Some(sent)) if sent < bytes.len() => drop(bytes.drain(..sent)),
            (_, Some(_)) => self.held = Held::Nothing,
            (_, None) => {}
        }
        Ok(())
    }

    fn copy(&mut self, from: &mut End, scratch: &mut Scratch) -> io::Result<()> {
        let Some(length) = from.receive(&mut scratch.buffer)? else { return Ok(()) };
        (self.ended, self.streaming) = (length == 0, length == BUFFER_BYTES);
        if length > 0 {
            self.held = Held::Bytes(scratch.buffer[..length].to_vec());
        }
        Ok(())
    }

    /// Reads whole portions if that much has come, and returns the bytes read.
    fn fill(&mut self, pipe: Pipe, from: &mut End, portion: usize) -> io::Result<usize> {
        let most = PIPE_BYTES - PIPE_BYTES % portion;
        let length = unless_blocked(splice(&from.socket, None, &pipe.inlet, None, most, SPLICE))?;
        from.received += length.unwrap_or(0);
        self.held = Held::Piped(pipe, length.unwrap_or(0));
        match length {
            None if !from.eventful => from.readable = false,
            // Splicing also stops at the end and at urgent data, which a plain read tells apart.
            _ => self.streaming = length.is_some_and(|length| length >= SMALL_BYTES),
        }
        Ok(length.unwrap_or(0))
    }

    /// Returns whether nothing is held any more.
    fn flush(&mut self, to: &mut End, scratch: &mut Scratch) -> io::Result<bool> {
        while let (Held::Piped(pipe, left @ 1..), true) = (&mut self.held, to.writable) {
            let most = to.portion().min(*left);
            let sent = unless_blocked(splice(&pipe.outlet, None, &to.socket, None, most, SPLICE))?;
            (to.writable, *left) = (sent.is_some(), *left - sent.unwrap_or(0));
        }
        match std::mem::take(&mut self.held) {
            Held::Piped(pipe, 0) => scratch.pipes.push(pipe),
            held => self.held = held,
        }
        Ok(matches!(self.held, Held::Nothing))
    }
}

/// A packet holds whole segments.
fn portion_for(segment_bytes: usize) -> usize {
    PORTION_PACKETS * (PACKET_BYTES - PACKET_BYTES % segment_bytes.clamp(1, PACKET_BYTES))
}

fn unless_blocked<T>(outcome: rustix::io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(Errno::AGAIN) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_portion_is_full_packets_and_fits_a_pipe() {
        // The segments of an MTU of 1,500 and of 9,000.
        assert_eq!([1448, 8948].map(portion_for), [5 * 65_160, 5 * 62_636]);
        assert!((0..=65_535).map(portion_for).all(|portion| (SMALL_BYTES..=PIPE_BYTES).contains(&portion)));
    }
}
