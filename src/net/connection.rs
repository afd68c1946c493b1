//! Blocking connections for messages.

use std::fmt;
use std::io::IoSlice;
use std::mem::ManuallyDrop;
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::{Range, RangeBounds};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::engine::{
    Atomic, Close, Dial, Flush, Open, OwnedSocket, Read, ReadInto, ReadList, Recv, RecvInto, Send, SendFrom, Shutdown,
    Side, TrySend, Write, WriteList, prepare_recv,
};
use super::options::ConnectionOptions;
use super::protocol::Message;
use crate::cm::{Redials, first_that_works};
use crate::error::Result;
use crate::memory::{DeviceRegion, Pd, RemoteSlice, Shared};
use crate::request::{Attachable, Writable};
use crate::util::within;
#[cfg(doc)]
use crate::{device::Features, error::ErrorKind::*, memory::Access, memory::Frozen};

/// A reliable connection for messages and one-sided operations. It works the same on InfiniBand, RoCE and iWARP.
///
/// ```no_run
/// # fn main() -> rdma_verbs::Result<()> {
/// let connection = rdma_verbs::Connection::connect("192.0.2.1:7471")?;
/// connection.send(b"hello")?;
/// let reply = connection.recv()?;
/// # Ok(()) }
/// ```
///
/// Every method takes `&self`, so threads can share a connection. It has no background thread: it makes progress
/// inside your calls.
///
/// # Failure
/// Any call can report that the connection has failed, and later calls repeat the error. You can still receive the
/// messages that arrived before the failure.
///
/// | Kind | Cause |
/// |---|---|
/// | [`Disconnected`] | The peer's process ended, or it aborted the connection. |
/// | [`Unreachable`] | The peer's machine or the link is dead. |
/// | [`Protocol`](crate::ErrorKind::Protocol) | The peer broke the protocol. |
///
/// # Dropping
/// Dropping a connection [closes](Self::close) it, for at most [`ConnectionOptions::linger`]. If the peer's machine
/// does not answer within 200 ms, the drop returns and a background thread waits instead. The peer keeps its access to
/// your regions until that thread is done. To end that access at a known moment, call `close` or
/// [`abort`](Self::abort).
///
/// # Event loops
/// Register the descriptor from [`AsFd`] for *reading*. After a `try_` method has failed with [`WouldBlock`], the
/// descriptor becomes readable when that method is worth calling again, whether it sends or receives.
pub struct Connection(pub(super) OwnedSocket);

impl Connection {
    /// Connects to a [`Listener`](crate::Listener). If a name has several addresses, each is tried in turn.
    ///
    /// # Errors
    /// If no address works, the error is that of the first:
    /// - [`NoDevice`] if no RDMA device has a route to it.
    /// - [`ConnectionRefused`] if nothing listens on it.
    /// - [`Protocol`](crate::ErrorKind::Protocol) or [`Rejected`] if something other than a `Listener` does.
    /// - [`TimedOut`], [`LockedMemory`] or [`Exhausted`] if time, locked memory or descriptors run out.
    /// - [`InvalidInput`] for an unknown name.
    pub fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Self::connect_with(address, &ConnectionOptions::new())
    }

    /// Like [`connect`](Self::connect), with options.
    ///
    /// # Errors
    /// Those of `connect`, and [`InvalidInput`] for an option that is out of range.
    pub fn connect_with(address: impl ToSocketAddrs, options: &ConnectionOptions) -> Result<Self> {
        options.check()?;
        first_that_works(address, |address| {
            let mut redials = Redials::default();
            loop {
                let dialled = Self::dial(address, options);
                if !redials.again(&dialled) {
                    return dialled;
                }
            }
        })
    }

    fn dial(address: SocketAddr, options: &ConnectionOptions) -> Result<Self> {
        let (start, timeout) = (Instant::now(), options.connect_timeout);
        let id = options.client_id()?;
        id.resolve(address, timeout)?;
        let dial = Dial::new(id, options, start)?;
        let socket = dial.start(Some(timeout.saturating_sub(start.elapsed())))?;
        socket.run(Open)?;
        socket.opened();
        Ok(Self(socket))
    }

    /// Sends `message`, and returns once all of it has been posted. After an error the peer receives none of it.
    ///
    /// The call waits while the peer is behind with reading. Meanwhile it buffers the peer's messages, up to this
    /// side's [`max_message`](ConnectionOptions::max_message) bytes. So both sides can send that much, in messages of
    /// any size, before either receives.
    ///
    /// # Errors
    /// - [`MessageTooLarge`] if `message` is over the peer's limit, or [`TimedOut`]. The connection still works.
    /// - [`Disconnected`] once the peer has closed or this side has shut down.
    #[inline]
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.0.run(Send::new(message))
    }

    /// Sends `parts` as one message, such as a header and a body, without joining them first.
    ///
    /// # Errors
    /// As [`send`](Self::send).
    pub fn send_vectored(&self, parts: &[IoSlice<'_>]) -> Result<()> {
        self.0.run(Send::vectored(parts))
    }

    /// Like [`send`](Self::send), without waiting.
    ///
    /// If only the start of a long message fits, the rest is copied and goes out during later calls. Call
    /// [`try_flush`](Self::try_flush) until it succeeds.
    ///
    /// # Errors
    /// Those of `send`, and [`WouldBlock`] if none of the message was taken.
    pub fn try_send(&self, message: &[u8]) -> Result<()> {
        self.0.try_run(TrySend(Send::new(message)))
    }

    /// Sends a range of a registered region as one message, without copying it.
    ///
    /// The region is a [`Frozen`] or a [`Shared`] in this connection's [`pd`](Self::pd). When the call has succeeded,
    /// you can write to a shared region again. The device may still be reading a frozen one, so [`flush`](Self::flush)
    /// before you thaw it.
    ///
    /// A message above 16 KiB is written straight to the range of the peer's [`recv_into`](Self::recv_into). So the
    /// call waits until the peer receives, unless the peer has [prepared](Self::prepare_recv) a range.
    ///
    /// # Errors
    /// Those of [`send`](Self::send), [`OutOfBounds`], and [`InvalidInput`] for a region of another domain.
    pub fn send_from(&self, region: &impl Attachable, range: impl RangeBounds<usize>) -> Result<()> {
        self.0.run(self.0.with(|engine| SendFrom::new(engine, region, range))?)
    }

    /// Waits for the next message. Returns `None` once the peer has shut down or closed, and all its messages have been
    /// received.
    ///
    /// # Errors
    /// [`TimedOut`], which loses no message. A peer that dies gives an error, never `None`.
    #[inline(always)]
    pub fn recv(&self) -> Result<Option<Message>> {
        // Nothing else may see this message, or the compiler would make it here and then copy it.
        let mut message = ManuallyDrop::new(None);
        match self.0.shortcut(&mut Recv(&mut message)) {
            Some(()) => Ok(ManuallyDrop::into_inner(message)),
            None => self.recv_in_steps(),
        }
    }

    #[inline(never)]
    fn recv_in_steps(&self) -> Result<Option<Message>> {
        let mut message = None;
        self.0.run_in_steps(Recv(&mut message))?;
        Ok(message)
    }

    /// Like [`recv`](Self::recv), without waiting.
    ///
    /// # Errors
    /// Those of `recv`, and [`WouldBlock`].
    pub fn try_recv(&self) -> Result<Option<Message>> {
        let mut message = None;
        self.0.try_run(Recv(&mut message))?;
        Ok(message)
    }

    /// Receives the next message into the start of `range`, and returns its length.
    ///
    /// The peer writes a long message from [`send_from`](Self::send_from) straight into the range. Any other message is
    /// copied. After a timeout a message may still be arriving, so leave the range alone until a later call has
    /// received it.
    ///
    /// The peer learns the region's rkey, so it can write to the *whole* region until you drop the region.
    ///
    /// # Errors
    /// - Those of [`recv`](Self::recv), and [`OutOfBounds`].
    /// - [`MessageTooLarge`] once a message that is longer than the range has arrived. It stays for a later call.
    /// - [`InvalidInput`] unless the region is in this connection's [`pd`](Self::pd) and has [`Access::REMOTE_WRITE`],
    ///   or if the range overlaps one that is [prepared](Self::prepare_recv) for another message.
    pub fn recv_into(&self, region: &Shared, range: impl RangeBounds<usize>) -> Result<Option<usize>> {
        self.0.run(self.0.with(|engine| RecvInto::new(engine, region, range))?)
    }

    /// Like [`recv_into`](Self::recv_into), for memory that the processor cannot copy to, such as a GPU's.
    ///
    /// A message lands in the range only if it is longer than 16 KiB, comes from [`send_from`](Self::send_from), and
    /// has not been buffered by a waiting [`send`](Self::send) or sent to a prepared range. Once a message has begun to
    /// land, no other call can receive it, so after a timeout call this method again with the same range.
    ///
    /// # Errors
    /// Those of `recv_into`, and [`Unsupported`] for a message that arrived in host memory. That message stays for
    /// [`recv`](Self::recv).
    pub fn recv_into_device(&self, region: &DeviceRegion, range: impl RangeBounds<usize>) -> Result<Option<usize>> {
        self.0.run(self.0.with(|engine| RecvInto::new(engine, region, range))?)
    }

    /// Tells the peer ahead of time where to write a message, which saves [`send_from`](Self::send_from) a round trip.
    ///
    /// The first call is for the next message, and each further call is for the message after that. Receive each
    /// message with [`recv_into`](Self::recv_into) and the same range, and leave the range alone until then.
    ///
    /// Up to four prepared messages can be in flight. If four in a row were short or came from [`send`](Self::send),
    /// the next long one waits until this side receives. As with `recv_into`, the peer can write to the whole region.
    /// The connection keeps the region alive until the message is received or the connection is dropped.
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
    /// [`QueueFull`] if 64 ranges are prepared already; [`OutOfBounds`] and [`InvalidInput`] as for `recv_into`.
    pub fn prepare_recv(&self, region: &Shared, range: impl RangeBounds<usize>) -> Result<()> {
        self.0.with(|engine| prepare_recv(engine, region, range))
    }

    /// Copies `data` to the start of `to` with RDMA WRITEs, and returns once it has arrived. The peer's code is not
    /// involved.
    ///
    /// # Errors
    /// - [`OutOfBounds`] if `to` is shorter than `data`.
    /// - [`TimedOut`]. Any part of the operation may still be carried out, until a [`flush`](Self::flush).
    /// - [`RemoteAccess`], or [`Disconnected`] on iWARP, if the peer's device refuses. That fails the connection.
    pub fn write(&self, data: &[u8], to: RemoteSlice) -> Result<()> {
        self.0.run(Write::new(data, to)?)
    }

    /// Like [`write`](Self::write), from a range of a [`Frozen`] or [`Shared`] region, without a copy.
    ///
    /// # Errors
    /// Those of `write`, and [`InvalidInput`] for a region that is not in this connection's [`pd`](Self::pd).
    pub fn write_from(&self, region: &impl Attachable, range: impl RangeBounds<usize>, to: RemoteSlice) -> Result<()> {
        self.0.run(self.0.with(|engine| WriteList::one(engine, region, range, to))?)
    }

    /// WRITEs each range of `region` to the start of its remote slice, and returns once all have arrived.
    ///
    /// The WRITEs are in flight together, so this is much faster than a [`write_from`](Self::write_from) for each.
    ///
    /// # Errors
    /// As `write_from`. The whole list is checked before anything is posted.
    pub fn write_list(&self, region: &impl Attachable, list: &[(Range<usize>, RemoteSlice)]) -> Result<()> {
        self.0.run(self.0.with(|engine| WriteList::new(engine, region, list))?)
    }

    /// Fills `into` from the start of `from` with RDMA READs. The peer's code is not involved.
    ///
    /// # Errors
    /// As [`write`](Self::write).
    pub fn read(&self, into: &mut [u8], from: RemoteSlice) -> Result<()> {
        self.0.run(Read::new(into, from)?)
    }

    /// Like [`read`](Self::read), into a range of a region, without a copy.
    ///
    /// # Errors
    /// Those of `read`, and [`InvalidInput`] unless the region is in this connection's [`pd`](Self::pd) and has
    /// [`Access::REMOTE_WRITE`], which iWARP needs.
    pub fn read_into(&self, region: &Shared, range: impl RangeBounds<usize>, from: RemoteSlice) -> Result<()> {
        self.read_scattered(region, &[within(range, region.len(), "region")?], from)
    }

    /// Like [`read_into`](Self::read_into), but fills any number of ranges in order. It posts as few READs as the
    /// device's limit on segments allows.
    ///
    /// # Errors
    /// As `read_into`.
    pub fn read_scattered(&self, region: &Shared, ranges: &[Range<usize>], from: RemoteSlice) -> Result<()> {
        self.0.run(self.0.with(|engine| ReadInto::new(engine, region, ranges, from))?)
    }

    /// READs the start of each remote slice into its range of `region`, and returns once all are here.
    ///
    /// The region is a [`Shared`] or a [`DeviceRegion`]. The READs are in flight together, so this is much faster than
    /// a [`read_into`](Self::read_into) for each.
    ///
    /// ```no_run
    /// # use rdma_verbs::{Connection, RemoteSlice, Result, Shared};
    /// # fn demo(connection: &Connection, cache: &Shared, theirs: RemoteSlice) -> Result<()> {
    /// const PAGE: usize = 16 << 10;
    /// let page = |number: usize| number * PAGE..(number + 1) * PAGE;
    /// connection.read_list(cache, &[(page(0), theirs.slice(page(7))?), (page(5), theirs.slice(page(2))?)])
    /// # }
    /// ```
    ///
    /// # Errors
    /// As `read_into`. The whole list is checked before anything is posted.
    pub fn read_list(&self, region: &impl Writable, list: &[(Range<usize>, RemoteSlice)]) -> Result<()> {
        self.0.run(self.0.with(|engine| ReadList::new(engine, region, list))?)
    }

    /// Atomically adds `amount` to the 64-bit word at the start of `at`, wrapping around. Returns the word's old value.
    ///
    /// # Errors
    /// - Those of [`write`](Self::write).
    /// - [`Unsupported`] without [`Features::ATOMICS`], and [`InvalidInput`] if the word is not aligned.
    /// - Without [`Features::TRUE_READ_STATUS`], [`RequestFailed`](crate::ErrorKind::RequestFailed) if the network lost
    ///   the result. The word may have changed, and the connection still works.
    pub fn fetch_add(&self, at: RemoteSlice, amount: u64) -> Result<u64> {
        self.0.run(Atomic::new(at, None, amount))
    }

    /// Atomically replaces the 64-bit word at the start of `at` with `new` if it equals `expected`. Returns the word's
    /// old value.
    ///
    /// # Errors
    /// As [`fetch_add`](Self::fetch_add).
    pub fn compare_swap(&self, at: RemoteSlice, expected: u64, new: u64) -> Result<u64> {
        self.0.run(Atomic::new(at, Some(expected), new))
    }

    /// Waits until every message sent so far is in the peer's memory. The peer's code need not have received them.
    ///
    /// It also waits for earlier sends and one-sided operations that are still in flight, including those that timed
    /// out. The device has then finished with their regions, so you can reuse or thaw them.
    ///
    /// # Errors
    /// [`TimedOut`], or [`Disconnected`] if the peer closed before everything had arrived. If the connection has ended
    /// or failed, the device has still finished with the regions, unless the error is [`DeviceFailed`].
    pub fn flush(&self) -> Result<()> {
        self.0.run(Flush::default())
    }

    /// Like [`flush`](Self::flush), without waiting.
    ///
    /// # Errors
    /// Those of `flush`, and [`WouldBlock`].
    pub fn try_flush(&self) -> Result<()> {
        self.0.try_run(Flush::nonblocking())
    }

    /// Ends sending. The peer receives the messages sent so far, and then `None`. You can still receive, and make
    /// one-sided operations.
    ///
    /// # Errors
    /// [`TimedOut`], or [`Disconnected`] if the peer closed before everything had arrived.
    pub fn shutdown(&self) -> Result<()> {
        self.0.run(Shutdown)
    }

    /// Waits until everything sent is in the peer's memory, and ends the connection.
    ///
    /// The peer can still receive those messages, and then gets `None`. On this side, calls that are waiting in other
    /// threads fail with [`Disconnected`], and so do later calls. When `close` returns, the device has stopped using
    /// your regions, as after [`abort`](Self::abort).
    ///
    /// # Errors
    /// As [`flush`](Self::flush). The connection and the device's access end even then.
    pub fn close(&self) -> Result<()> {
        self.0.finish_close(self.0.run(Close::default()))
    }

    /// Ends the connection at once, without waiting for the peer.
    ///
    /// When `abort` returns, the device has stopped: neither the peer's one-sided operations nor your unfinished ones
    /// touch any region again. Calls that are waiting in other threads fail with [`Disconnected`], and so do later
    /// calls.
    ///
    /// Messages in flight may be lost. The peer receives those that have arrived, and then gets `Disconnected`. It gets
    /// `None` only if an earlier `shutdown` or `close` has reached it.
    ///
    /// # Errors
    /// [`DeviceFailed`] if the device has not stopped within 2 s.
    pub fn abort(&self) -> Result<()> {
        self.0.abort()
    }

    /// Limits how long a receiving call may wait. By default there is no limit.
    pub fn set_recv_timeout(&self, timeout: impl Into<Option<Duration>>) {
        self.0.set_timeout(Side::Recv, timeout.into());
    }

    /// Limits how long any other call may wait. By default there is no limit.
    pub fn set_send_timeout(&self, timeout: impl Into<Option<Duration>>) {
        self.0.set_timeout(Side::Send, timeout.into());
    }

    /// The protection domain in which to register this connection's regions. The peer can reach those that have remote
    /// rights.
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
        self.0.descriptors.as_fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.describe("Connection", f)
    }
}
