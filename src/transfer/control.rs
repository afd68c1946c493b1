//! The control channel: one stream of frames, carried by one or two TCP connections.
//!
//! Each connection carries all of the stream, and the receiver takes each byte from whichever brings it first. So the
//! loss of one connection needs no detection, no acknowledgements and no replay.

use std::io::{ErrorKind as Io, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::sockopt;

use super::wire::{Frame, MAX_FRAME, MAX_GREETING};
use crate::error::{Error, Result, error};
use crate::util::fd::sleep;

/// The most bytes that may wait for a connection that does not take them.
const MAX_BACKLOG: u64 = 256 << 20;
/// The least room for one read.
const READ_SIZE: usize = 64 << 10;
/// The most bytes of one read. They are all decoded at once, and a frame of 5 bytes takes over 100 when it is.
const MAX_READ: usize = 1 << 20;

struct Socket {
    stream: TcpStream,
    /// Positions in the two streams.
    sent: u64,
    received: u64,
    /// The position at which a later connection begins, and how many of its bytes have come.
    opening: Option<([u8; 8], usize)>,
    /// Writing has failed. What the peer sent before can still be read.
    is_broken: bool,
}

pub(super) struct Control {
    sockets: Vec<Socket>,
    /// The outgoing stream, from the position `output_start` on.
    output: Vec<u8>,
    output_start: u64,
    /// The part of the incoming stream that is not decoded yet, which ends at the position `input_end`.
    input: Vec<u8>,
    input_end: u64,
    patience: Duration,
}

impl Control {
    /// A connection counts as lost once it has been unanswered for `patience`.
    pub(super) fn new(stream: TcpStream, patience: Duration) -> Result<Self> {
        let (output, input) = (Vec::new(), Vec::new());
        let mut control = Self { sockets: Vec::new(), output, output_start: 0, input, input_end: 0, patience };
        control.adopt(stream, None).map(|()| control)
    }

    /// Adds a connection that the peer adds too.
    pub(super) fn add(&mut self, mut stream: TcpStream) -> Result<()> {
        stream.write_all(&self.output_start.to_be_bytes())?;
        self.adopt(stream, Some(Default::default()))
    }

    fn adopt(&mut self, stream: TcpStream, opening: Option<([u8; 8], usize)>) -> Result<()> {
        let interval = (self.patience / 4).clamp(Duration::from_secs(1), Duration::from_secs(60));
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)
            .and_then(|()| sockopt::set_tcp_keepidle(&stream, interval))
            .and_then(|()| sockopt::set_tcp_keepintvl(&stream, interval))
            .and_then(|()| sockopt::set_tcp_user_timeout(&stream, self.patience.as_millis().max(1000) as u32))
            .map_err(|errno| Error::system(errno, "set up the control connection"))?;
        self.sockets.push(Socket { stream, sent: self.output_start, received: 0, opening, is_broken: false });
        Ok(())
    }

    /// The local address of each connection.
    pub(super) fn local_ips(&self) -> Vec<IpAddr> {
        self.sockets.iter().filter_map(|socket| Some(socket.stream.local_addr().ok()?.ip().to_canonical())).collect()
    }

    pub(super) fn connections(&self) -> usize {
        self.sockets.len()
    }

    /// Queues a frame for [`flush`](Self::flush).
    pub(super) fn send(&mut self, frame: &Frame) {
        frame.encode(&mut self.output);
    }

    fn output_end(&self) -> u64 {
        self.output_start + self.output.len() as u64
    }

    /// Writes as much as the connections take.
    pub(super) fn flush(&mut self) -> Result<()> {
        if self.output.is_empty() {
            return Ok(());
        }
        let end = self.output_end();
        for socket in &mut self.sockets {
            while socket.sent < end && !socket.is_broken {
                match socket.stream.write(&self.output[(socket.sent - self.output_start) as usize..]) {
                    Ok(len) => socket.sent += len as u64,
                    Err(cause) if cause.kind() == Io::WouldBlock => break,
                    Err(cause) => socket.is_broken = cause.kind() != Io::Interrupted,
                }
            }
            socket.sent = if socket.is_broken { end } else { socket.sent };
        }
        self.sockets.retain(|socket| end - socket.sent <= MAX_BACKLOG);
        let Some(oldest) = self.sockets.iter().map(|socket| socket.sent).min() else {
            return Err(error!(Exhausted, "the peer has not read the last {MAX_BACKLOG} bytes of the control channel"));
        };
        let done = (oldest - self.output_start) as usize;
        if done >= self.output.len() / 2 {
            self.output.drain(..done);
            self.output_start = oldest;
        }
        Ok(())
    }

    /// Adds the descriptors to sleep on, one for each connection that has something to wait for.
    pub(super) fn watch<'a>(&'a self, fds: &mut Vec<PollFd<'a>>) {
        // One that began at a later position than the stream has reached must wait for the other.
        for socket in self.sockets.iter().filter(|socket| socket.received <= self.input_end) {
            let out = if socket.sent < self.output_end() { PollFlags::OUT } else { PollFlags::empty() };
            fds.push(PollFd::new(&socket.stream, PollFlags::IN | out));
        }
    }

    /// Appends the frames that have arrived. An error comes after those, once no connection can go on.
    pub(super) fn receive(&mut self, frames: &mut Vec<Frame>) -> Result<()> {
        let (Self { sockets, input, input_end, .. }, mut lost) = (self, None);
        sockets.retain_mut(|socket| socket.read(input, input_end).map_err(|error| lost = Some(error)).is_ok());
        let mut rest = &input[..];
        while let Some(frame) = Frame::decode(&mut rest, MAX_FRAME)? {
            frames.push(frame);
        }
        let (decoded, missing) = (input.len() - rest.len(), Frame::needs(rest, MAX_FRAME)? - rest.len());
        input.drain(..decoded);
        // A long frame is not copied again and again as it arrives.
        input.reserve(missing + READ_SIZE);
        match sockets.iter().any(|socket| socket.received <= *input_end) {
            true => Ok(()),
            false => Err(lost.unwrap_or_else(|| error!(Disconnected, "a part of the control channel was lost"))),
        }
    }

    /// Delivers what is queued, and waits for the peer to close too. Closing with unread bytes would reset the
    /// connection, and could lose those frames.
    pub(super) fn close(&mut self, limit: Duration) {
        let (deadline, count) = (Instant::now() + limit, self.sockets.len());
        while self.flush().is_ok() && self.sockets.len() == count && Instant::now() < deadline {
            let end = self.output_end();
            self.sockets.iter().filter(|it| it.sent == end).for_each(|it| drop(it.stream.shutdown(Shutdown::Write)));
            let mut fds = Vec::new();
            self.watch(&mut fds);
            let slept = sleep(&mut fds, Some(deadline.saturating_duration_since(Instant::now())));
            if slept.and_then(|()| self.receive(&mut Vec::new())).is_err() {
                break;
            }
        }
        self.sockets.clear();
    }
}

impl Socket {
    /// Reads a bounded amount, and appends to `input` the bytes that are new.
    fn read(&mut self, input: &mut Vec<u8>, input_end: &mut u64) -> Result<()> {
        if self.received > *input_end {
            return Ok(());
        }
        input.reserve(READ_SIZE);
        let (start, room) = (input.len(), input.capacity() - input.len());
        let read = match &mut self.opening {
            Some((position, filled)) => rustix::io::read(&self.stream, &mut position[*filled..]),
            None if room > MAX_READ => self.read_bounded(input),
            None => rustix::io::read(&self.stream, spare_capacity(input)),
        };
        let len = match read {
            Ok(0) => return Err(error!(Disconnected, "the peer has gone")),
            Ok(len) => len,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
            Err(cause) => return Err(error!(Disconnected, "the control channel was lost: {cause}")),
        };
        if let Some((position, filled)) = &mut self.opening {
            *filled += len;
            if *filled == position.len() {
                (self.received, self.opening) = (u64::from_be_bytes(*position), None);
            }
        } else {
            let known = (*input_end - self.received).min(len as u64) as usize;
            input.drain(start..start + known);
            self.received += len as u64;
            *input_end = self.received.max(*input_end);
        }
        Ok(())
    }

    /// Appends at most [`MAX_READ`] bytes, however much room a long frame has left in `input`.
    #[cold]
    fn read_bounded(&self, input: &mut Vec<u8>) -> Result<usize, Errno> {
        let start = input.len();
        match (&self.stream).take(MAX_READ as u64).read_to_end(input) {
            Err(cause) if input.len() == start => Err(Errno::from_io_error(&cause).unwrap_or(Errno::IO)),
            // The next read finds that a connection has ended.
            _ => Ok(input.len() - start),
        }
    }
}

/// Writes one frame to a connection that has no [`Control`] yet.
pub(super) fn greet(mut stream: &TcpStream, frame: &Frame) -> Result<()> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    Ok(stream.write_all(&bytes)?)
}

/// Goes on reading the first frame of a non-blocking connection into `input`, and reads nothing that follows it.
pub(super) fn read_greeting(mut stream: &TcpStream, input: &mut Vec<u8>) -> Result<Option<Frame>> {
    loop {
        if let Some(frame) = Frame::decode(&mut &input[..], MAX_GREETING)? {
            return Ok(Some(frame));
        }
        let mut more = vec![0; Frame::needs(input, MAX_GREETING)? - input.len()];
        match stream.read(&mut more) {
            Ok(0) => return Err(error!(Disconnected, "the peer closed the connection without a greeting")),
            Ok(len) => input.extend_from_slice(&more[..len]),
            Err(cause) if matches!(cause.kind(), Io::WouldBlock | Io::Interrupted) => return Ok(None),
            Err(cause) => return Err(cause.into()),
        }
    }
}

/// The server's half of a second connection: the first client that knows `token`.
pub(super) fn await_backup(listener: &TcpListener, token: u64, limit: Duration) -> Option<TcpStream> {
    let deadline = Instant::now() + limit;
    listener.set_nonblocking(true).ok()?;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        sleep(&mut [PollFd::new(listener, PollFlags::IN)], Some(left)).ok()?;
        let (mut stream, mut shown) = (listener.accept().ok()?.0, [0; 8]);
        stream.set_read_timeout(Some(left)).ok()?;
        if stream.read_exact(&mut shown).is_ok() && shown == token.to_be_bytes() {
            return Some(stream);
        }
    }
    None
}

/// The client's half of a second connection.
pub(super) fn call_backup(address: SocketAddr, token: u64, limit: Duration) -> Option<TcpStream> {
    let mut stream = TcpStream::connect_timeout(&address, limit).ok()?;
    stream.write_all(&token.to_be_bytes()).ok().map(|()| stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connection() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
    }

    #[test]
    fn frames_arrive_once_and_in_order_while_connections_come_and_go() {
        let ((near, far), patience) = (connection(), Duration::from_secs(30));
        let (mut near, mut far) = (Control::new(near, patience).unwrap(), Control::new(far, patience).unwrap());
        let (mut frames, deadline) = (Vec::new(), Instant::now() + patience);
        for lease in 0..300 {
            near.send(&Frame::Revoke { lease });
            match lease % 30 {
                10 => {
                    let (one, other) = connection();
                    near.add(one).and_then(|()| far.add(other)).unwrap();
                }
                20 => drop(near.sockets.remove(0)),
                _ => {}
            }
            near.flush().unwrap();
            while lease % 7 == 5 && frames.len() as u64 <= lease {
                assert!(Instant::now() < deadline);
                far.receive(&mut frames).unwrap();
            }
        }
        assert_eq!(frames, Vec::from_iter((0..300).map(|lease| Frame::Revoke { lease })));
    }

    #[test]
    fn a_long_frame_does_not_raise_how_much_is_decoded_at_once() {
        const FRAMES: usize = MAX_READ;
        let ((mut near, far), patience) = (connection(), Duration::from_secs(30));
        let (mut far, mut short) = (Control::new(far, patience).unwrap(), Vec::new());
        Frame::Credit.encode(&mut short);
        let mut bytes = [&(MAX_FRAME as u32).to_be_bytes()[..], &vec![128; MAX_FRAME], &short.repeat(FRAMES)].concat();
        Frame::Revoke { lease: 7 }.encode(&mut bytes);
        near.set_nonblocking(true).unwrap();
        let (mut rest, mut frames, deadline) = (&bytes[..], Vec::new(), Instant::now() + patience);
        while frames.len() < FRAMES + 2 {
            while let Ok(len @ 1..) = near.write(rest) {
                rest = &rest[len..];
            }
            let before = frames.len();
            far.receive(&mut frames).unwrap();
            assert!(frames.len() - before <= MAX_READ / short.len() + 1, "{} frames at once", frames.len() - before);
            assert!(Instant::now() < deadline);
        }
        assert_eq!((&frames[0], &frames[FRAMES + 1]), (&Frame::Optional, &Frame::Revoke { lease: 7 }));
    }
}
