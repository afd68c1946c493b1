//! Pings with RDMA READ and WRITE, over a connection made through rdma_cm. It talks to rdma-core's `rping`.
//!
//! ```sh
//! rping -s -a 192.0.2.1             # the server
//! rping -c -a 192.0.2.1 -C 3 -vV    # the client
//! ```
//!
//! In one ping the client offers a C string, which the server READs, and then a place, to which the server WRITEs it.
//! An offer is a SEND of 16 bytes: the address in 8, the key in 4 and the length in 4, big-endian. The server answers
//! each with any 16 bytes once it is done with that memory. The client ends by disconnecting.

#![forbid(unsafe_code)]

mod common;

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use common::args::{invalid, lookup, parse_flags};
use common::{PATIENCE, printable, silence, violation};
use rdma_verbs::ErrorKind::{Disconnected, QpFailed, RequestFailed};
use rdma_verbs::{Access, CmId, Completion, Cq, Error, Op, PortSpace, Qp, RemoteSlice, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const USAGE: &str = "\
Usage: rping -s [FLAG...]
       rping -c -a ADDRESS [FLAG...]

  -s          be the server
  -c          be the client
  -a ADDRESS  the server's address; a server listens on 0.0.0.0 without it
  -p PORT     the server's port (7174)
  -I ADDRESS  the client's own address
  -C COUNT    how many pings the client sends (0: no end)
  -S BYTES    the size of a ping, from 26 to 65535; for a server, the most that it takes (64)
  -V          check each ping that comes back
  -v          print each ping
  -d          print each step
  -P          serve any number of clients, not just one
  -q          changes nothing: the crate always makes and connects its own queue pairs";

const SIZES: RangeInclusive<usize> = 26..=65535;
const MESSAGE_LEN: usize = 16;

#[derive(Default)]
struct Options {
    is_server: bool,
    source: Option<SocketAddr>,
    count: u32,
    size: usize,
    validate: bool,
    verbose: bool,
    debug: bool,
    persistent: bool,
}

fn main() -> ExitCode {
    common::finish(parse().and_then(|(address, options)| match options.is_server {
        true => listen(address, &options),
        false => ping(address, &options),
    }))
}

fn parse() -> Result<(SocketAddr, Options)> {
    let (mut options, mut is_server, mut host, mut port) =
        (Options { size: 64, ..Options::default() }, None, None, 7174);
    parse_flags(USAGE, |flag, args| {
        match flag {
            "-s" | "-c" => is_server = Some(flag == "-s"),
            "-a" => host = Some(args.text()?),
            "-p" => port = args.number()?,
            "-I" => options.source = Some(lookup(&args.text()?, 0)?),
            "-C" => options.count = args.number()?,
            "-S" => options.size = args.number()?,
            "-V" => options.validate = true,
            "-v" => options.verbose = true,
            "-d" => options.debug = true,
            "-P" => options.persistent = true,
            "-q" => {}
            _ => return Err(args.unknown()),
        }
        Ok(())
    })?;
    options.is_server = is_server.ok_or_else(|| invalid("give -s or -c"))?;
    if !SIZES.contains(&options.size) {
        return Err(invalid(format!("-S is {}, but must be in {SIZES:?}", options.size)));
    }
    match host {
        Some(host) => Ok((lookup(&host, port)?, options)),
        None if options.is_server => Ok((SocketAddr::from(([0; 4], port)), options)),
        None => Err(invalid("a client needs -a")),
    }
}

fn ping(server: SocketAddr, options: &Options) -> Result<()> {
    let id = CmId::new(PortSpace::TCP)?;
    if let Some(source) = options.source {
        id.bind(source)?;
    }
    id.resolve(server, PATIENCE)?;
    let mut link = Link::new(id, options)?;
    let source = link.qp.pd().alloc_shared(options.size, Access::REMOTE_READ)?;
    let sink = link.qp.pd().alloc_shared(options.size, Access::REMOTE_WRITE)?;
    link.id.connect(&link.qp, &[], PATIENCE)?;

    let mut echo = vec![0; options.size];
    for number in (0..).take_while(|&number| options.count == 0 || number < u64::from(options.count)) {
        let text = ping_text(number, options.size);
        source.write_at(0, &text)?;
        for offer in [source.remote(), sink.remote()] {
            link.send(offer)?;
            link.receive()?;
        }
        sink.read_at(0, &mut echo)?;
        if options.validate && echo != text {
            return Err(violation(format!("ping {number} came back as \"{}\"", printable(&echo))));
        }
        if options.verbose {
            println!("ping data: {}", printable(&echo));
        }
    }
    link.id.disconnect()
}

/// The ping's number, then the characters from `A` to `z`, starting one further for each ping.
fn ping_text(number: u64, size: usize) -> Vec<u8> {
    let letters = b'A'..=b'z';
    let first = (number % letters.len() as u64) as usize;
    format!("rdma-ping-{number}: ").bytes().chain(letters.cycle().skip(first)).take(size - 1).chain([0]).collect()
}

fn listen(address: SocketAddr, options: &Options) -> Result<()> {
    let listener = CmId::listening(address)?;
    let next_client = || listener.next_request(None);
    if !options.persistent {
        return serve(next_client()?, options);
    }
    thread::scope(|scope| {
        loop {
            let id = next_client()?;
            thread::Builder::new().spawn_scoped(scope, || common::finish(serve(id, options)))?;
        }
    })
}

fn serve(id: CmId, options: &Options) -> Result<()> {
    let mut link = Link::new(id, options)?;
    // iWARP carries out a READ as a WRITE by the peer.
    let store = link.qp.attach(&link.qp.pd().alloc_shared(options.size, Access::REMOTE_WRITE)?)?;
    link.id.accept(&link.qp, &[], PATIENCE)?;

    let go_ahead = RemoteSlice::new(0, 0, 0)?;
    loop {
        let source = match link.receive() {
            Err(error) if error.kind() == Disconnected => return Ok(()),
            offer => offer?,
        };
        if source.len() > options.size {
            return Err(violation(format!("a ping has {} bytes, but -S is {}", source.len(), options.size)));
        }
        let mut text = vec![0; source.len()];
        link.qp.read(store.span(..text.len())?, source, 0)?;
        drop(link.wait_for(Op::Read)?);
        store.read_at(0, &mut text)?;
        if options.verbose {
            println!("server ping data: {}", printable(&text));
        }
        link.send(go_ahead)?;

        let sink = link.receive()?;
        let len = text.iter().position(|&byte| byte == 0).map_or(text.len(), |nul| nul + 1);
        link.qp.write(store.span(..len)?, sink, 0)?;
        drop(link.wait_for(Op::Write)?);
        link.send(go_ahead)?;
    }
}

/// One end of a connection, with a receive always posted.
struct Link {
    id: CmId,
    qp: Qp,
    cq: Cq,
    debug: bool,
}

impl Link {
    fn new(id: CmId, options: &Options) -> Result<Self> {
        let context = id.context()?;
        let (pd, cq) = (context.alloc_pd()?, context.cq(32).build()?);
        let mut qp = pd.qp().max_inline(MESSAGE_LEN).read_depth(1).build(&cq, &cq)?;
        qp.recv(pd.alloc(MESSAGE_LEN)?.into_buf()?, 0)?;
        Ok(Self { id, qp, cq, debug: options.debug })
    }

    fn send(&mut self, offer: RemoteSlice) -> Result<()> {
        let message = u128::from(offer.addr()) << 64 | u128::from(offer.rkey()) << 32 | offer.len() as u128;
        Ok(self.qp.send(&message.to_be_bytes(), 0)?)
    }

    fn receive(&mut self) -> Result<RemoteSlice> {
        let done = self.wait_for(Op::Recv)?;
        let message = done.bufs().iter().find_map(|buf| buf[..].try_into().ok()).map(u128::from_be_bytes);
        let message = message.ok_or_else(|| violation(format!("a message has {} bytes, not 16", done.received())))?;
        self.qp.recv(done.into_bufs(), 0)?;
        RemoteSlice::new((message >> 64) as u64, message as u32 as usize, (message >> 32) as u32)
    }

    /// Waits for the completion of an `op`, past those of SENDs.
    fn wait_for(&mut self, op: Op) -> Result<Completion> {
        loop {
            let done = self.next_completion()?;
            if let Err(error) = done.status() {
                // siw reports an error of its own for the SEND that it was finishing when the peer left.
                let cut_off = matches!((done.op(), error.kind()), (_, QpFailed) | (Op::Send, RequestFailed));
                let left = cut_off && self.id.wait_disconnected(PATIENCE).is_ok();
                return Err(if left { Error::new(Disconnected, "the peer has disconnected") } else { error });
            }
            if self.debug {
                println!("completed: {}", done.op());
            }
            match done.op() {
                Op::Send => {}
                other if other == op => return Ok(done),
                _ => return Err(violation("the peer sent a message out of turn")),
            }
        }
    }

    /// Sleeps on the connection's events too: on RoCE and InfiniBand nothing else tells that the peer has gone.
    fn next_completion(&mut self) -> Result<Completion> {
        let patience = Timespec { tv_sec: PATIENCE.as_secs() as _, tv_nsec: 0 };
        loop {
            if let Some(done) = self.cq.wait(Duration::ZERO)?.next() {
                return Ok(done);
            }
            if self.id.is_disconnected()? {
                // The queue pair has failed, so its requests are coming back.
                return self.cq.wait(PATIENCE)?.next().ok_or_else(silence);
            }
            let mut fds = vec![PollFd::new(&self.id, PollFlags::IN)];
            fds.extend(self.cq.fd().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            if rustix::io::retry_on_intr(|| poll(&mut fds, Some(&patience))).map_err(std::io::Error::from)? == 0 {
                return Err(silence());
            }
        }
    }
}
