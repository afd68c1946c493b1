//! Blocking connections for messages.

use std::fmt;
use std::io::IoSlice;
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::{Range, RangeBounds};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::close::{Close, Flush, Shutdown};
use super::handshake::{Dial, Open, REDIALS, needs_redial, unknown_name};
use super::link::{Link, Side};
use super::message::Message;
use super::options::ConnectionOptions;
use super::receive::{Recv, RecvInto, prepare_recv};
use super::remote::{Atomic, Read, ReadInto, Write, WriteFrom};
use super::send::{Send, SendVectored};
use super::send_from::SendFrom;
use super::stream::Stream;
use crate::cm::CmId;
use crate::error::Result;
use crate::memory::{Pd, RemoteSlice, Shared};
use crate::request::Attachable;
#[cfg(doc)]
use crate::{Access, ErrorKind::*, Features, Frozen, Listener};

/// A reliable connection for messages and one-sided operations, the same on InfiniBand, RoCE and iWARP.
///
/// ```no_run
/// # fn main() -> rdma_verbs::Result<()> {
/// let connection = rdma_verbs::Connection::connect("192.0.2.1:7471")?;
/// connection.send(b"hello")?;
/// let reply = connection.recv()?;
/// # Ok(()) }
/// ```
///
/// Every call takes `&self`, so threads can share it. No thread serves it: the connection moves on inside calls.
///
/// **Dropping** it is like [`close`](Self::close), for at most [`ConnectionOptions::linger`]. If the peer's machine does
/// not answer within 200 ms, the drop returns and a thread of the crate's does the waiting. Until that ends, the peer
/// keeps its access to the regions. To be sure of the moment, call `close` or [`abort`](Self::abort).
///
/// **Failure.** Any call can report that the connection has failed, and later ones repeat it: [`Disconnected`] if the
/// peer's process ended, [`Unreachable`] if its machine or the link is dead, [`Protocol`](crate::ErrorKind::Protocol)
/// if it broke the rules. Messages that had arrived can still be received first.
///
/// **Event loops.** After a `try_` call has given [`WouldBlock`], the descriptor becomes *readable* when that call is
/// worth making again, for sending as for receiving.
pub struct Connection(pub(super) Link);

impl Connection {
    /// Connects to a [`Listener`], trying each address of a name in turn.
    ///
    /// # Errors
    /// The first address's: [`NoDevice`] if no RDMA device has a route to it; [`ConnectionRefused`] if nobody listens;
    /// [`Protocol`](crate::ErrorKind::Protocol) or [`Rejected`] if something else does; [`TimedOut`];
    /// [`LockedMemory`]; [`Exhausted`]. [`InvalidInput`] for an unknown name.
    pub fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Self::connect_with(address, &ConnectionOptions::new())
    }

    /// Like [`connect`](Self::connect), with settings.
    ///
    /// # Errors
    /// As there; [`InvalidInput`] for a setting that is out of range.
    pub fn connect_with(address: impl ToSocketAddrs, options: &ConnectionOptions) -> Result<Self> {
        let (options, mut first_error) = (options.checked()?, None);
        for address in address.to_socket_addrs().map_err(|cause| unknown_name(Some(cause)))? {
            let mut dialled = Self::dial(address, &options);
            for _ in 0..REDIALS {
                if needs_redial(&dialled) {
                    dialled = Self::dial(address, &options);
                }
            }
            match dialled {
                Ok(connection) => return Ok(connection),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| unknown_name(None)))
    }

    fn dial(address: SocketAddr, options: &ConnectionOptions) -> Result<Self> {
        let (start, timeout) = (Instant::now(), options.connect_timeout);
        let dial = Dial::new(CmId::resolved(address, timeout)?, options, start)?;
        let link = dial.start_within(timeout.saturating_sub(start.elapsed()))?;
        link.run(Open)?;
        link.opened();
        Ok(Self(link))
    }

    /// Sends `message`, and returns once the device has all of it. After an error the peer gets none of it.
    ///
    /// It waits while the peer is behind with reading. Meanwhile it puts the peer's messages aside, until they add up to
    /// this side's [`max_message`](ConnectionOptions::max_message). So both sides can send that much, in messages of any
    /// sizes, before either receives.
    ///
    /// # Errors
    /// [`MessageTooLarge`] past the peer's limit, and [`TimedOut`], after both of which the connection still works;
    /// [`Disconnected`] once the peer has closed or this side has shut down.
    #[inline]
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.0.run(Send::new(message))
    }

    /// Sends `parts` as one message, such as a header and a body, without joining them first.
    ///
    /// # Errors
    /// As [`send`](Self::send).
    pub fn send_vectored(&self, parts: &[IoSlice<'_>]) -> Result<()> {
        self.0.run(SendVectored::new(parts))
    }

    /// Like [`send`](Self::send), without waiting. If only the start of a long message fits, the rest is copied and
    /// goes out during later calls: call [`try_flush`](Self::try_flush) until it succeeds.
    ///
    /// # Errors
    /// As there; [`WouldBlock`] if nothing of it was taken.
    pub fn try_send(&self, message: &[u8]) -> Result<()> {
        self.0.attempt(Send::hasty(message))
    }

    /// Like [`send`](Self::send), for a range of a [`Frozen`] or [`Shared`] region of this connection's
    /// [`pd`](Self::pd). This side copies nothing. Once the call has succeeded, a shared region can be written again;
    /// a frozen one may still be on its way, so [`flush`](Self::flush) before you thaw it.
    ///
    /// Above 16 KiB it waits until the peer receives or has [prepared](Self::prepare_recv), and goes straight to where a
    /// [`recv_into`](Self::recv_into) wants it.
    ///
    /// # Errors
    /// As there; [`OutOfBounds`]; [`InvalidInput`] for a region of another domain.
    pub fn send_from(&self, region: &impl Attachable, range: impl RangeBounds<usize>) -> Result<()> {
        self.0.run(self.0.prepare(|engine| SendFrom::new(engine, region, range))?)
    }

    /// Waits for the next message. `None` means that the peer has shut down or closed, and that every message of its
    /// has been received.
    ///
    /// # Errors
    /// [`TimedOut`], which loses nothing. A peer that dies is an error, never `None`.
    #[inline]
    pub fn recv(&self) -> Result<Option<Message>> {
        self.0.run(Recv)
    }

    /// Like [`recv`](Self::recv), without waiting.
    ///
    /// # Errors
    /// As there; [`WouldBlock`].
    pub fn try_recv(&self) -> Result<Option<Message>> {
        self.0.attempt(Recv)
    }

    /// Like [`recv`](Self::recv), into the start of `range`; returns the length. A long message from
    /// [`send_from`](Self::send_from) lands there with no copy, and any other is copied.
    ///
    /// This lends the peer the *whole* region: it learns the key, and can write there until the region is dropped.
    /// After a timeout a message may still be landing, so leave the range alone until a later call has received it.
    ///
    /// # Errors
    /// As there; [`MessageTooLarge`] once a message that is longer than the range has arrived whole, which then stays
    /// on the heap for a later call; [`OutOfBounds`]; [`InvalidInput`] unless the region is of this connection's
    /// [`pd`](Self::pd) and has [`Access::REMOTE_WRITE`], or if the range overlaps one that is
    /// [prepared](Self::prepare_recv) for another message.
    pub fn recv_into(&self, region: &Shared, range: impl RangeBounds<usize>) -> Result<Option<usize>> {
        self.0.run(self.0.prepare(|engine| RecvInto::new(engine, region, range))?)
    }

    /// Says ahead of time where a message is to be received, so that [`send_from`](Self::send_from) need not wait for
    /// this side. The first call is for the next message, and each further call for the one after.
    ///
    /// Receive each with [`recv_into`](Self::recv_into) and the same range, and leave the range alone until then. Up to
    /// four messages are on their way at once. After four in a row that were short or plain, the next long one waits for
    /// this side to receive. It lends the peer the whole region, as `recv_into` does, and the connection keeps the region
    /// until that message is received or the connection is dropped.
    ///
    /// ```no_run
    /// # fn demo(connection: &rdma_verbs::Connection) -> rdma_verbs::Result<()> {
    /// let pool = connection.pd().alloc_shared(4 << 20, rdma_verbs::Access::REMOTE_WRITE)?;
    /// let blocks = (0..4).map(|block| block << 20..(block + 1) << 20);
    /// blocks.clone().try_for_each(|block| connection.prepare_recv(&pool, block))?;
    /// for block in blocks.cycle() {
    ///     let Some(len) = connection.recv_into(&pool, block.clone())? else { break };
    ///     println!("{len} bytes at {}", block.start);
    ///     connection.prepare_recv(&pool, block)?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`QueueFull`] with 64 prepared; [`OutOfBounds`]; [`InvalidInput`] as for `recv_into`.
    pub fn prepare_recv(&self, region: &Shared, range: impl RangeBounds<usize>) -> Result<()> {
        self.0.act(|engine| prepare_recv(engine, region, range))
    }

    /// Copies `data` to the start of `to`, and returns once it has arrived. The peer's program is not involved.
    ///
    /// # Errors
    /// [`OutOfBounds`] if `to` is shorter; [`TimedOut`], after which any part may yet be carried out, until a
    /// [`flush`](Self::flush). If the peer's device refuses, the connection fails: with [`RemoteAccess`], or on iWARP
    /// with [`Disconnected`].
    pub fn write(&self, data: &[u8], to: RemoteSlice) -> Result<()> {
        self.0.run(Write::new(data, to)?)
    }

    /// Like [`write`](Self::write), from a range of a [`Frozen`] or [`Shared`] region, with no copy.
    ///
    /// # Errors
    /// As there; [`InvalidInput`] for a region that is not of this connection's [`pd`](Self::pd).
    pub fn write_from(&self, region: &impl Attachable, range: impl RangeBounds<usize>, to: RemoteSlice) -> Result<()> {
        self.0.run(self.0.prepare(|engine| WriteFrom::new(engine, region, range, to))?)
    }

    /// Fills `into` from the start of `from`. The peer's program is not involved.
    ///
    /// # Errors
    /// As [`write`](Self::write).
    pub fn read(&self, into: &mut [u8], from: RemoteSlice) -> Result<()> {
        self.0.run(Read::new(into, from)?)
    }

    /// Like [`read`](Self::read), into a range of a region, with no copy.
    ///
    /// # Errors
    /// As there; [`InvalidInput`] unless the region is of this connection's [`pd`](Self::pd) and has
    /// [`Access::REMOTE_WRITE`], which iWARP needs.
    pub fn read_into(&self, region: &Shared, range: impl RangeBounds<usize>, from: RemoteSlice) -> Result<()> {
        self.read_scattered(region, &[super::within(range, region.len())?], from)
    }

    /// Like [`read_into`](Self::read_into), filling any number of ranges in order. It takes as many READs as the
    /// device's limit on segments calls for.
    ///
    /// # Errors
    /// As there.
    pub fn read_scattered(&self, region: &Shared, ranges: &[Range<usize>], from: RemoteSlice) -> Result<()> {
        self.0.run(self.0.prepare(|engine| ReadInto::new(engine, region, ranges, from))?)
    }

    /// Adds `amount` to the aligned 64-bit word at the start of `at`, wrapping around, and returns what it held.
    ///
    /// # Errors
    /// As [`write`](Self::write); [`Unsupported`] without [`Features::ATOMICS`]; [`InvalidInput`] if it is not aligned.
    /// Without [`Features::TRUE_READ_STATUS`], [`RequestFailed`](crate::ErrorKind::RequestFailed) if the network lost
    /// the result: the word may have changed, and the connection still works.
    pub fn fetch_add(&self, at: RemoteSlice, amount: u64) -> Result<u64> {
        self.0.run(Atomic::new(at, None, amount))
    }

    /// Replaces the aligned 64-bit word at the start of `at` with `new` if it is `expected`, and returns what it held.
    ///
    /// # Errors
    /// As [`fetch_add`](Self::fetch_add).
    pub fn compare_swap(&self, at: RemoteSlice, expected: u64, new: u64) -> Result<u64> {
        self.0.run(Atomic::new(at, Some(expected), new))
    }

    /// Waits until every message sent so far is in the peer's memory, whether or not its program has received it.
    ///
    /// It also waits for what is left of earlier sends and one-sided operations, those that timed out too. The device has
    /// then finished with their regions, which can be used again or thawed.
    ///
    /// # Errors
    /// [`TimedOut`]; [`Disconnected`] if the peer closed before everything had arrived. If the connection has ended or
    /// failed, the device has finished with the regions all the same, unless the error is [`DeviceFailed`].
    pub fn flush(&self) -> Result<()> {
        self.0.run(Flush::default())
    }

    /// Like [`flush`](Self::flush), without waiting.
    ///
    /// # Errors
    /// As there; [`WouldBlock`].
    pub fn try_flush(&self) -> Result<()> {
        self.0.attempt(Flush::hasty())
    }

    /// Ends sending: after the messages so far, the peer receives `None`. Receiving and one-sided operations go on.
    ///
    /// # Errors
    /// [`TimedOut`]; [`Disconnected`] if the peer closed before everything had arrived.
    pub fn shutdown(&self) -> Result<()> {
        self.0.run(Shutdown)
    }

    /// Ends the connection once everything sent is in the peer's memory. The peer can receive it all afterwards, and
    /// then gets `None`. On this side, calls that wait in other threads fail with [`Disconnected`], as do later ones.
    /// The device's access to the regions has ended when it returns, as after [`abort`](Self::abort).
    ///
    /// # Errors
    /// As [`flush`](Self::flush). The connection and that access end all the same.
    pub fn close(&self) -> Result<()> {
        self.0.hang_up(self.0.run(Close::default()))
    }

    /// Ends the connection at once, without waiting for the peer. When it returns, the device has stopped: neither the
    /// peer's one-sided operations nor this side's unfinished ones touch any region again.
    ///
    /// What is still on its way may be lost. The peer gets [`Disconnected`] after the messages that have arrived, and
    /// `None` only if an earlier `shutdown` or `close` has reached it. On this side, calls that wait in other threads
    /// fail with `Disconnected`, as do later ones.
    ///
    /// # Errors
    /// [`DeviceFailed`] if the device has not stopped within 2 s.
    pub fn abort(&self) -> Result<()> {
        self.0.abort()
    }

    /// Limits how long a call that receives may wait; by default there is no limit.
    pub fn set_recv_timeout(&self, timeout: impl Into<Option<Duration>>) {
        self.0.set_timeout(Side::Recv, timeout.into());
    }

    /// Limits how long any other call may wait; by default there is no limit.
    pub fn set_send_timeout(&self, timeout: impl Into<Option<Duration>>) {
        self.0.set_timeout(Side::Send, timeout.into());
    }

    /// Goes on with bytes rather than messages.
    pub fn into_stream(self) -> Stream {
        Stream(self)
    }

    /// The domain to make this connection's regions in. The peer can reach those that have remote rights.
    pub fn pd(&self) -> &Pd {
        &self.0.pd
    }

    /// This side's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe("Connection", f)
    }
}
