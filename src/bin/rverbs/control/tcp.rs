//! Control frames over TCP.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, bail, ensure};

use super::message::{MAGIC, MAX_FRAME, frame_len};
use super::wire::Wire;

pub struct TcpWire {
    stream: TcpStream,
    unread: Vec<u8>,
    /// Whether the peer may be written to.
    is_known: bool,
}

impl TcpWire {
    pub fn connected(stream: TcpStream) -> Result<Self> {
        Ok(Self { is_known: true, ..Self::accepted(stream)? })
    }

    /// Nothing is sent until the peer has sent the magic number. It may be an iWARP device that has the wrong port,
    /// and an answer that siw (Linux 6.12) cannot parse crashes its kernel.
    pub fn accepted(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self { stream, unread: Vec::new(), is_known: false })
    }
}

impl Wire for TcpWire {
    /// The two ends take turns, so the socket's buffer is full only when the peer has broken the protocol.
    fn send(&mut self, frame: &[u8]) -> Result<()> {
        ensure!(self.is_known, "the peer has not shown that it speaks the rverbs protocol");
        self.stream.write_all(frame).context("the control connection broke")
    }

    fn try_recv(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            self.is_known |= self.unread.starts_with(&MAGIC);
            if let Some(len) = frame_len(&self.unread)?.filter(|&len| len <= self.unread.len()) {
                return Ok(Some(self.unread.drain(..len).collect()));
            }
            let mut chunk = [0; MAX_FRAME];
            match self.stream.read(&mut chunk) {
                Ok(0) => bail!("the peer went away"),
                Ok(count) => self.unread.extend_from_slice(&chunk[..count]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    return Ok(None);
                }
                Err(error) => return Err(error).context("the peer went away"),
            }
        }
    }

    fn fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.stream.as_fd(); 2]
    }
}
