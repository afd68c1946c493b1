//! Programs on `Connection` and `Stream`.

use std::io::{self, Read, Write};
use std::net::SocketAddr;

use rdma_verbs::{Connection, ConnectionOptions, Error, ErrorKind, Listener, Result, Stream};

use crate::layer::{Acceptor, Layer, Limits, Talk, Talker};

fn options(limits: Limits) -> ConnectionOptions {
    // The window is shorter than the longest messages, so that faults meet senders that wait for credit too.
    let options = ConnectionOptions::new().window(64 << 10).linger(limits.call);
    options.connect_timeout(limits.handshake).peer_timeout(limits.silence)
}

fn talker(layer: Layer, connection: Connection, limits: Limits) -> Talker {
    connection.set_recv_timeout(limits.call);
    connection.set_send_timeout(limits.call);
    if layer == Layer::Stream { Box::new(connection.into_stream()) } else { Box::new(connection) }
}

pub fn listen(layer: Layer, address: SocketAddr, limits: Limits) -> Result<Acceptor> {
    let listener = Listener::bind_with(address, &options(limits))?;
    Ok(Box::new(move |wait| Ok(talker(layer, listener.accept_timeout(wait)?, limits))))
}

pub fn connect(layer: Layer, address: SocketAddr, limits: Limits) -> Result<Talker> {
    Ok(talker(layer, Connection::connect_with(address, &options(limits))?, limits))
}

/// No test takes this kind for a lost connection.
fn ended_early() -> Error {
    Error::new(ErrorKind::Other, "the end of the stream came in the place of data or an error")
}

impl Talk for Connection {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        Connection::send(self, message)
    }

    fn recv(&mut self, _: usize) -> Result<Vec<u8>> {
        Connection::recv(self)?.map(|message| message.to_vec()).ok_or_else(ended_early)
    }

    fn close(self: Box<Self>) -> Result<()> {
        Connection::close(&self)
    }

    fn await_close(self: Box<Self>) -> Result<()> {
        Connection::recv(&self).map(|more| assert!(more.is_none(), "a message came that was not sent"))
    }
}

/// `write_all` and `read_exact` would hide an interrupted call.
impl Talk for Stream {
    fn send(&mut self, mut message: &[u8]) -> Result<()> {
        while !message.is_empty() {
            message = &message[progress(self.write(message))?..];
        }
        Ok(())
    }

    fn recv(&mut self, len: usize) -> Result<Vec<u8>> {
        let (mut message, mut filled) = (vec![0; len], 0);
        while filled < len {
            filled += progress(self.read(&mut message[filled..]))?;
        }
        Ok(message)
    }

    fn close(self: Box<Self>) -> Result<()> {
        Stream::close(&self)
    }

    fn await_close(mut self: Box<Self>) -> Result<()> {
        assert_eq!(self.read(&mut [0])?, 0, "a byte came that was not sent");
        Ok(())
    }
}

fn progress(count: io::Result<usize>) -> Result<usize> {
    Some(count?).filter(|&count| count > 0).ok_or_else(ended_early)
}
