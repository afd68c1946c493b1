//! Blocking connections for bytes.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::connection::Connection;
use super::engine::{RecvBytes, SendBytes};
use crate::error::Result;

/// A reliable stream of bytes, which you use like a `TcpStream`.
///
/// Get one from [`connect`](Self::connect) or [`Connection::into_stream`]. Failure, dropping and event loops work as
/// they do for a [`Connection`].
///
/// ```no_run
/// use std::io::{Read, Write};
/// # fn main() -> std::io::Result<()> {
/// let mut stream = rdma_verbs::Stream::connect("192.0.2.1:7471")?;
/// stream.write_all(b"hello")?;
/// stream.shutdown()?;
/// let mut reply = String::new();
/// stream.read_to_string(&mut reply)?;
/// # Ok(()) }
/// ```
///
/// Each write is posted at once, so `flush` does nothing. A read returns 0 only after the peer has shut down or closed.
/// `&Stream` implements `Read` and `Write` too, so threads can share a stream.
#[derive(Debug)]
pub struct Stream(Connection);

impl Connection {
    /// Turns the connection into a stream of bytes.
    pub fn into_stream(self) -> Stream {
        Stream(self)
    }
}

impl Stream {
    /// Connects to a [`Listener`](crate::Listener). For options, start from [`Connection::connect_with`].
    ///
    /// # Errors
    /// As [`Connection::connect`].
    pub fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Connection::connect(address).map(Self)
    }

    /// Reads without waiting.
    ///
    /// # Errors
    /// `WouldBlock`, or the connection's failure.
    pub fn try_read(&self, into: &mut [u8]) -> io::Result<usize> {
        Ok(self.0.0.try_run(RecvBytes(&mut [IoSliceMut::new(into)]))?)
    }

    /// Writes without waiting.
    ///
    /// # Errors
    /// `WouldBlock`, or the connection's failure.
    pub fn try_write(&self, data: &[u8]) -> io::Result<usize> {
        Ok(self.0.0.try_run(SendBytes(data))?)
    }

    /// Ends writing. The peer reads the bytes written so far, and then the end of the stream. You can still read.
    ///
    /// # Errors
    /// As [`Connection::shutdown`].
    pub fn shutdown(&self) -> Result<()> {
        self.0.shutdown()
    }

    /// Waits until everything written is in the peer's memory, and ends the stream.
    ///
    /// # Errors
    /// As [`Connection::close`].
    pub fn close(&self) -> Result<()> {
        self.0.close()
    }

    /// Ends the stream at once, so that the peer reads an error and not the end.
    ///
    /// # Errors
    /// As [`Connection::abort`].
    pub fn abort(&self) -> Result<()> {
        self.0.abort()
    }

    /// Splits the stream into halves that can have different owners. The connection closes when both are dropped.
    pub fn split(self) -> (ReadHalf, WriteHalf) {
        let stream = Arc::new(self);
        (ReadHalf(stream.clone()), WriteHalf(stream))
    }

    /// Limits how long a read may wait before it fails with `TimedOut`. By default there is no limit.
    pub fn set_read_timeout(&self, timeout: impl Into<Option<Duration>>) {
        self.0.set_recv_timeout(timeout);
    }

    /// Limits how long a write, shutdown or close may wait. By default there is no limit.
    pub fn set_write_timeout(&self, timeout: impl Into<Option<Duration>>) {
        self.0.set_send_timeout(timeout);
    }

    /// This side's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.peer_addr()
    }

    fn stream(&self) -> &Self {
        self
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The reading half of a [`Stream`], to which it derefs.
#[derive(Debug)]
pub struct ReadHalf(Arc<Stream>);

/// The writing half of a [`Stream`], to which it derefs. Dropping it shuts writing down. Dropping it during a panic
/// fails the connection instead, so that the peer does not take a part of the data for the whole.
#[derive(Debug)]
pub struct WriteHalf(Arc<Stream>);

impl Deref for ReadHalf {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl Deref for WriteHalf {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        self.0.0.0.writer_dropped();
    }
}

macro_rules! impl_read {
    ($($reader:ty),*) => {$(
        impl io::Read for $reader {
            #[inline]
            fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
                self.read_vectored(&mut [IoSliceMut::new(into)])
            }

            #[inline]
            fn read_vectored(&mut self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
                Ok(self.stream().0.0.run(RecvBytes(into))?)
            }
        }
    )*};
}

macro_rules! impl_write {
    ($($writer:ty),*) => {$(
        impl io::Write for $writer {
            #[inline]
            fn write(&mut self, data: &[u8]) -> io::Result<usize> {
                Ok(self.stream().0.0.run(SendBytes(data))?)
            }

            fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
                Ok(self.stream().0.0.run(SendBytes::vectored(data))?)
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
    )*};
}

impl_read!(Stream, &Stream, ReadHalf);
impl_write!(Stream, &Stream, WriteHalf);
