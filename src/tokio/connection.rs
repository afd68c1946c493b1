//! Connections for messages, in tasks.

use std::fmt;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::{ToSocketAddrs, lookup_host};

use super::driver::{Driver, Owner};
use super::events::EventChannel;
use super::stream::Stream;
use super::timer::timeout;
use crate::cm::{CmEventKind, CmId, PortSpace};
use crate::error::Result;
use crate::memory::{Pd, RemoteSlice, Shared};
use crate::net::close::{Close, Flush, Shutdown};
use crate::net::handshake::{Dial, Open, REDIALS, needs_redial, no_answer, unknown_name};
use crate::net::receive::{Recv, RecvInto, prepare_recv};
use crate::net::remote::{Atomic, Read, ReadInto, Write, WriteFrom};
use crate::net::send::{Send, SendVectored};
use crate::net::send_from::SendFrom;
use crate::net::{ConnectionOptions, Message, within};
use crate::request::Attachable;

/// A [`Connection`](crate::Connection) whose calls are awaited. Each means what it does there, with the same errors.
///
/// Any number of futures can be in flight, in one task or, through an `Arc`, in many. If one is dropped:
///
/// | Future | What has happened |
/// |---|---|
/// | `send`, `send_from` | nothing: the peer gets none of the message |
/// | `recv` | nothing: the message goes to the next call |
/// | `recv_into` | likewise, but leave the range alone until then |
/// | one-sided operations | any part may be carried out yet, until a `flush`; the regions stay alive for that |
/// | `close` | sending has ended, and the peer keeps its access until a `close` or `abort` returns |
///
/// Dropping the connection closes it in a task of its own, for at most [`ConnectionOptions::linger`]. Until that task
/// has finished, the peer's one-sided operations still reach the regions. [`abort`](Self::abort) ends them at once.
pub struct Connection(Owner);

/// Resolves `address` without blocking.
async fn resolve(address: SocketAddr, timeout: Duration) -> Result<CmId> {
    let id = CmId::new(PortSpace::TCP)?;
    let events = EventChannel::new(id.channel().clone())?;
    id.start_resolve(address, timeout)?;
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
    let dial = Dial::new(resolve(address, options.connect_timeout).await?, options, start)?;
    let link = match dial.blocks() {
        true => tokio::task::spawn_blocking(|| dial.start()).await.map_err(std::io::Error::from)??,
        false => dial.start()?,
    };
    let driver = Driver::new(link)?;
    driver.run(Open).await?;
    driver.link.opened();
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

    /// Connects with settings; see [`connect_with`](crate::Connection::connect_with).
    pub async fn connect_with(address: impl ToSocketAddrs, options: &ConnectionOptions) -> Result<Self> {
        let (options, mut first_error) = (options.checked()?, None);
        let addresses: Vec<_> = lookup_host(address).await.map_err(|cause| unknown_name(Some(cause)))?.collect();
        for address in addresses {
            let attempts = async {
                let mut dialled = dial(address, &options).await;
                for _ in 0..REDIALS {
                    if needs_redial(&dialled) {
                        dialled = dial(address, &options).await;
                    }
                }
                dialled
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
        self.driver().run(SendVectored::new(parts)).await
    }

    /// Sends a range of a region with no copy; see [`send_from`](crate::Connection::send_from).
    pub async fn send_from(&self, region: &impl Attachable, range: impl RangeBounds<usize>) -> Result<()> {
        self.driver().run(self.driver().link.prepare(|engine| SendFrom::new(engine, region, range))?).await
    }

    /// The next message, or `None` after the last; see [`recv`](crate::Connection::recv).
    pub async fn recv(&self) -> Result<Option<Message>> {
        self.driver().run(Recv).await
    }

    /// Receives into a region, and lends the peer all of it; see [`recv_into`](crate::Connection::recv_into).
    pub async fn recv_into(&self, region: &Shared, range: impl RangeBounds<usize>) -> Result<Option<usize>> {
        self.driver().run(self.driver().link.prepare(|engine| RecvInto::new(engine, region, range))?).await
    }

    /// Says ahead of time where a message is to be received; see [`prepare_recv`](crate::Connection::prepare_recv).
    pub fn prepare_recv(&self, region: &Shared, range: impl RangeBounds<usize>) -> Result<()> {
        self.driver().link.act(|engine| prepare_recv(engine, region, range))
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
        self.driver().run(self.driver().link.prepare(|engine| WriteFrom::new(engine, region, range, to))?).await
    }

    /// Fills `into` from the peer's memory; see [`read`](crate::Connection::read).
    pub async fn read(&self, into: &mut [u8], from: RemoteSlice) -> Result<()> {
        self.driver().run(Read::new(into, from)?).await
    }

    /// READs into a range of a region; see [`read_into`](crate::Connection::read_into).
    pub async fn read_into(&self, region: &Shared, range: impl RangeBounds<usize>, from: RemoteSlice) -> Result<()> {
        self.read_scattered(region, &[within(range, region.len())?], from).await
    }

    /// READs into several ranges of a region; see [`read_scattered`](crate::Connection::read_scattered).
    pub async fn read_scattered(&self, region: &Shared, ranges: &[Range<usize>], from: RemoteSlice) -> Result<()> {
        self.driver().run(self.driver().link.prepare(|engine| ReadInto::new(engine, region, ranges, from))?).await
    }

    /// Adds to a word of the peer's, and returns what it held; see [`fetch_add`](crate::Connection::fetch_add).
    pub async fn fetch_add(&self, at: RemoteSlice, amount: u64) -> Result<u64> {
        self.driver().run(Atomic::new(at, None, amount)).await
    }

    /// Replaces a word of the peer's if it is `expected`; see [`compare_swap`](crate::Connection::compare_swap).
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
        self.driver().link.hang_up(self.driver().run(Close::default()).await)
    }

    /// Ends the connection, and the device's access to its regions, before it returns; see
    /// [`abort`](crate::Connection::abort). It waits only for this side's device, so it is not async.
    pub fn abort(&self) -> Result<()> {
        self.driver().link.abort()
    }

    /// Goes on with bytes rather than messages.
    pub fn into_stream(self) -> Stream {
        Stream::new(self)
    }

    /// The domain to make this connection's regions in.
    pub fn pd(&self) -> &Pd {
        &self.driver().link.pd
    }

    /// This side's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.driver().link.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.driver().link.peer
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.driver().link.describe("Connection", f)
    }
}
