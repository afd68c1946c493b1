//! Connections for bytes, in tasks.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::ToSocketAddrs;

use super::connection::Connection;
use super::driver::Driver;
use crate::error::Result;
use crate::net::close::Shutdown;
use crate::net::receive::RecvBytes;
use crate::net::send::SendBytes;
use crate::net::waiters::Ticket;

/// The most that one read zeroes of a buffer that is not initialised, as only safe code is used to fill it.
const ZEROED: usize = 64 << 10;

/// A [`Stream`](crate::Stream) with `AsyncRead` and `AsyncWrite`; from [`connect`](Self::connect) or
/// [`Connection::into_stream`]. `poll_shutdown` ends writing, and reading goes on.
#[derive(Debug)]
pub struct Stream {
    connection: Connection,
    reader: Ticket,
    writer: Ticket,
}

impl Stream {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, reader: Ticket::default(), writer: Ticket::default() }
    }

    /// Connects to a listener. For settings, start from [`Connection::connect_with`].
    ///
    /// # Errors
    /// As [`Connection::connect`](crate::Connection::connect).
    pub async fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Connection::connect(address).await.map(Self::new)
    }

    /// Ends the stream once everything written is in the peer's memory.
    ///
    /// # Errors
    /// As [`Connection::close`](crate::Connection::close).
    pub async fn close(&self) -> Result<()> {
        self.connection.close().await
    }

    /// Ends the stream at once, so that the peer reads an error and not the end.
    ///
    /// # Errors
    /// As [`Connection::abort`](crate::Connection::abort).
    pub fn abort(&self) -> Result<()> {
        self.connection.abort()
    }

    /// Separates reading from writing, for different tasks. The connection closes when both halves are gone.
    pub fn split(self) -> (ReadHalf, WriteHalf) {
        let (connection, reader, writer) = (Arc::new(self.connection), self.reader, self.writer);
        (ReadHalf { connection: connection.clone(), reader }, WriteHalf { connection, writer })
    }

    /// This side's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.connection.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.connection.peer_addr()
    }
}

/// The reading half of a [`Stream`].
#[derive(Debug)]
pub struct ReadHalf {
    connection: Arc<Connection>,
    reader: Ticket,
}

impl Drop for ReadHalf {
    fn drop(&mut self) {
        self.connection.driver().link.waiters.remove(&mut self.reader);
    }
}

/// The writing half of a [`Stream`]. Dropping it shuts writing down; in a panic, it fails the connection.
#[derive(Debug)]
pub struct WriteHalf {
    connection: Arc<Connection>,
    writer: Ticket,
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        let link = &self.connection.driver().link;
        link.waiters.remove(&mut self.writer);
        link.writer_gone();
    }
}

fn poll_read(
    driver: &Driver,
    cx: &mut Context<'_>,
    ticket: &mut Ticket,
    buf: &mut ReadBuf<'_>,
) -> Poll<io::Result<()>> {
    let initialised = buf.initialized().len() - buf.filled().len();
    let into = buf.initialize_unfilled_to(buf.remaining().min(initialised.max(ZEROED)));
    let len = ready!(driver.poll(cx, ticket, &mut RecvBytes(&mut [IoSliceMut::new(into)])))?;
    buf.advance(len);
    Poll::Ready(Ok(()))
}

macro_rules! impl_read {
    ($($reader:ty),*) => {$(
        impl AsyncRead for $reader {
            fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
                let this = self.get_mut();
                poll_read(this.connection.driver(), cx, &mut this.reader, buf)
            }
        }
    )*};
}

macro_rules! impl_write {
    ($($writer:ty),*) => {$(
        impl AsyncWrite for $writer {
            fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
                let this = self.get_mut();
                this.connection.driver().poll(cx, &mut this.writer, &mut SendBytes(data)).map_err(io::Error::from)
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                data: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                let this = self.get_mut();
                this.connection.driver().poll(cx, &mut this.writer, &mut SendBytes(data)).map_err(io::Error::from)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                let this = self.get_mut();
                this.connection.driver().poll(cx, &mut this.writer, &mut Shutdown).map_err(io::Error::from)
            }
        }
    )*};
}

impl_read!(Stream, ReadHalf);
impl_write!(Stream, WriteHalf);
