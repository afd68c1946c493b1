//! Connections for messages, in tasks.

use std::fmt;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::time::Instant;

use tokio::net::{ToSocketAddrs, lookup_host};

use super::driver::{Driver, Owner};
use super::events::EventChannel;
use super::timer::timeout;
use crate::cm::{CmEventKind, CmId, Redials, unknown_name};
use crate::error::Result;
use crate::memory::{DeviceRegion, Pd, RemoteSlice, Shared};
use crate::net::engine::{
    Atomic, Close, Dial, Flush, Open, Read, ReadInto, ReadList, Recv, RecvInto, Send, SendFrom, Shutdown, Write,
    WriteList, no_answer, prepare_recv,
};
use crate::net::{ConnectionOptions, Message};
use crate::request::{Attachable, Writable};
use crate::util::within;

/// The async form of [`Connection`](crate::Connection). Each method has the meaning and the errors of the blocking one.
///
/// Any number of futures can be in flight, in one task or, through an `Arc`, in many. You can cancel any by dropping
/// it:
///
/// | Dropped future | Effect |
/// |---|---|
/// | `send`, `send_from` | The peer receives none of the message. |
/// | `recv` | The message goes to the next call. |
/// | `recv_into` | The message goes to the next call. Leave the range alone until then. |
/// | one-sided operations | Any part may still be carried out, until a `flush`. The connection keeps the regions alive. |
/// | `close` | Sending has ended. The peer keeps its access until a `close` or `abort` returns. |
///
/// Dropping the connection spawns a task that closes it, for at most [`ConnectionOptions::linger`]. The peer's
/// one-sided operations reach your regions until that task has finished. [`abort`](Self::abort) ends them at once.
pub struct Connection(Owner);

/// Resolves `address` without blocking.
async fn resolve(address: SocketAddr, options: &ConnectionOptions) -> Result<CmId> {
    let id = options.client_id()?;
    let events = EventChannel::new(id.channel().clone())?;
    id.start_resolve(address, options.connect_timeout)?;
    loop {
        match events.next().await?.kind {
            CmEventKind::Resolved => return Ok(id),
            CmEventKind::Failed(error) => return Err(error),
            _ => {}
        }
    }
}

async fn dial(address: SocketAddr, options: &ConnectionOptions) -> Result<Driver> {
    let start = Instant::now();
    let dial = Dial::new(resolve(address, options).await?, options, start)?;
    let socket = match dial.blocks() {
        true => tokio::task::spawn_blocking(|| dial.start(None)).await.map_err(std::io::Error::from)??,
        false => dial.start(None)?,
    };
    let driver = Driver::new(socket)?;
    driver.run(Open).await?;
    driver.socket.opened();
    Ok(driver)
}

#[allow(clippy::missing_errors_doc, reason = "the type's documentation refers to the blocking calls")]
impl Connection {
    pub(super) fn new(driver: Driver) -> Self {
        Self(Owner(Arc::new(driver)))
    }

    pub(super) fn driver(&self) -> &Driver {
        &self.0.0
    }

    /// Connects to a listener; see [`connect`](crate::Connection::connect). Looking up a name, and on iWARP making the
    /// TCP connection, use the runtime's pool of blocking threads.
    pub async fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Self::connect_with(address, &ConnectionOptions::new()).await
    }

    /// Connects with options; see [`connect_with`](crate::Connection::connect_with).
    pub async fn connect_with(address: impl ToSocketAddrs, options: &ConnectionOptions) -> Result<Self> {
        options.check()?;
        let mut first_error = None;
        let addresses: Vec<_> = lookup_host(address).await.map_err(|cause| unknown_name(Some(cause)))?.collect();
        for address in addresses {
            let attempts = async {
                let mut redials = Redials::default();
                loop {
                    let dialled = dial(address, options).await;
                    if !redials.again(&dialled) {
                        break dialled;
                    }
                }
            };
            match timeout(options.connect_timeout, attempts).await?.unwrap_or_else(|| Err(no_answer(address))) {
                Ok(driver) => return Ok(Self::new(driver)),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| unknown_name(None)))
    }

    /// Sends a message; see [`send`](crate::Connection::send).
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        self.driver().run(Send::new(message)).await
    }

    /// Sends several slices as one message; see [`send_vectored`](crate::Connection::send_vectored).
    pub async fn send_vectored(&self, parts: &[IoSlice<'_>]) -> Result<()> {
        self.driver().run(Send::vectored(parts)).await
    }

    /// Sends a range of a region with no copy; see [`send_from`](crate::Connection::send_from).
    pub async fn send_from(&self, region: &impl Attachable, range: impl RangeBounds<usize>) -> Result<()> {
        self.driver().run(self.driver().socket.with(|engine| SendFrom::new(engine, region, range))?).await
    }

    /// The next message, or `None` after the last; see [`recv`](crate::Connection::recv).
    pub async fn recv(&self) -> Result<Option<Message>> {
        let mut message = None;
        self.driver().run(Recv(&mut message)).await?;
        Ok(message)
    }

    /// Receives into a region, all of which the peer can then write to; see
    /// [`recv_into`](crate::Connection::recv_into).
    pub async fn recv_into(&self, region: &Shared, range: impl RangeBounds<usize>) -> Result<Option<usize>> {
        self.driver().run(self.driver().socket.with(|engine| RecvInto::new(engine, region, range))?).await
    }

    /// Receives into a GPU's or another device's memory; see [`recv_into_device`](crate::Connection::recv_into_device).
    pub async fn recv_into_device(
        &self,
        region: &DeviceRegion,
        range: impl RangeBounds<usize>,
    ) -> Result<Option<usize>> {
        self.driver().run(self.driver().socket.with(|engine| RecvInto::new(engine, region, range))?).await
    }

    /// Tells the peer ahead of time where to write a message; see [`prepare_recv`](crate::Connection::prepare_recv).
    pub fn prepare_recv(&self, region: &Shared, range: impl RangeBounds<usize>) -> Result<()> {
        self.driver().socket.with(|engine| prepare_recv(engine, region, range))
    }

    /// Copies `data` into the peer's memory; see [`write`](crate::Connection::write).
    pub async fn write(&self, data: &[u8], to: RemoteSlice) -> Result<()> {
        self.driver().run(Write::new(data, to)?).await
    }

    /// WRITEs a range of a region; see [`write_from`](crate::Connection::write_from).
    pub async fn write_from(
        &self,
        region: &impl Attachable,
        range: impl RangeBounds<usize>,
        to: RemoteSlice,
    ) -> Result<()> {
        self.driver().run(self.driver().socket.with(|engine| WriteList::one(engine, region, range, to))?).await
    }

    /// WRITEs a list of ranges; see [`write_list`](crate::Connection::write_list).
    pub async fn write_list(&self, region: &impl Attachable, list: &[(Range<usize>, RemoteSlice)]) -> Result<()> {
        self.driver().run(self.driver().socket.with(|engine| WriteList::new(engine, region, list))?).await
    }

    /// Fills `into` from the peer's memory; see [`read`](crate::Connection::read).
    pub async fn read(&self, into: &mut [u8], from: RemoteSlice) -> Result<()> {
        self.driver().run(Read::new(into, from)?).await
    }

    /// READs into a range of a region; see [`read_into`](crate::Connection::read_into).
    pub async fn read_into(&self, region: &Shared, range: impl RangeBounds<usize>, from: RemoteSlice) -> Result<()> {
        self.read_scattered(region, &[within(range, region.len(), "region")?], from).await
    }

    /// READs into several ranges of a region; see [`read_scattered`](crate::Connection::read_scattered).
    pub async fn read_scattered(&self, region: &Shared, ranges: &[Range<usize>], from: RemoteSlice) -> Result<()> {
        self.driver().run(self.driver().socket.with(|engine| ReadInto::new(engine, region, ranges, from))?).await
    }

    /// READs a list of ranges; see [`read_list`](crate::Connection::read_list).
    pub async fn read_list(&self, region: &impl Writable, list: &[(Range<usize>, RemoteSlice)]) -> Result<()> {
        self.driver().run(self.driver().socket.with(|engine| ReadList::new(engine, region, list))?).await
    }

    /// Adds to a word in the peer's memory, and returns its old value; see [`fetch_add`](crate::Connection::fetch_add).
    pub async fn fetch_add(&self, at: RemoteSlice, amount: u64) -> Result<u64> {
        self.driver().run(Atomic::new(at, None, amount)).await
    }

    /// Replaces a remote word if it is `expected`; see [`compare_swap`](crate::Connection::compare_swap).
    pub async fn compare_swap(&self, at: RemoteSlice, expected: u64, new: u64) -> Result<u64> {
        self.driver().run(Atomic::new(at, Some(expected), new)).await
    }

    /// Waits until what was sent is in the peer's memory; see [`flush`](crate::Connection::flush).
    pub async fn flush(&self) -> Result<()> {
        self.driver().run(Flush::default()).await
    }

    /// Ends sending; see [`shutdown`](crate::Connection::shutdown).
    pub async fn shutdown(&self) -> Result<()> {
        self.driver().run(Shutdown).await
    }

    /// Delivers what was sent and ends the connection; see [`close`](crate::Connection::close).
    pub async fn close(&self) -> Result<()> {
        self.driver().socket.finish_close(self.driver().run(Close::default()).await)
    }

    /// Ends the connection, and the device's access to its regions, before it returns; see
    /// [`abort`](crate::Connection::abort). It waits only for this side's device, so it is not async.
    pub fn abort(&self) -> Result<()> {
        self.driver().socket.abort()
    }

    /// The protection domain in which to register this connection's regions.
    pub fn pd(&self) -> &Pd {
        &self.driver().socket.pd
    }

    /// This side's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.driver().socket.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.driver().socket.peer
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.driver().socket.describe("Connection", f)
    }
}
