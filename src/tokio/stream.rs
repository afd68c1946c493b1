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
use crate::net::engine::{RecvBytes, SendBytes, Shutdown, Ticket};

/// Safe code must zero an uninitialised buffer before it fills it. One read zeroes at most this much.
const ZEROED: usize = 64 << 10;

/// The async form of [`Stream`](crate::Stream), with `AsyncRead` and `AsyncWrite`.
///
/// Get one from [`connect`](Self::connect) or [`Connection::into_stream`]. `poll_shutdown` ends writing, and you can
/// still read afterwards.
#[derive(Debug)]
pub struct Stream {
    connection: Connection,
    reader: Ticket,
    writer: Ticket,
}

impl Connection {
    /// Turns the connection into a stream of bytes.
    pub fn into_stream(self) -> Stream {
        Stream { connection: self, reader: Ticket::default(), writer: Ticket::default() }
    }
}

impl Stream {
    /// Connects to a listener. For options, start from [`Connection::connect_with`].
    ///
    /// # Errors
    /// As [`Connection::connect`](crate::Connection::connect).
    pub async fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Connection::connect(address).await.map(Connection::into_stream)
    }

    /// Waits until everything written is in the peer's memory, and ends the stream.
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

    /// Splits the stream into halves for different tasks. The connection closes when both are dropped.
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
        self.connection.driver().socket.waiters.remove(&mut self.reader);
    }
}

/// The writing half of a [`Stream`]. Dropping it shuts writing down, or during a panic fails the connection.
#[derive(Debug)]
pub struct WriteHalf {
    connection: Arc<Connection>,
    writer: Ticket,
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        let socket = &self.connection.driver().socket;
        socket.waiters.remove(&mut self.writer);
        socket.writer_dropped();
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
                let (this, mut write) = (self.get_mut(), SendBytes::vectored(data));
                this.connection.driver().poll(cx, &mut this.writer, &mut write).map_err(io::Error::from)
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
