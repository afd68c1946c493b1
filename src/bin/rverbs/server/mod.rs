//! `rverbs serve`: takes clients on rdma_cm and TCP, and gives each a thread.

mod quota;
mod session;
mod state;

use std::io::{ErrorKind as IoKind, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::thread::{self, Scope};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rdma_verbs::ErrorKind;
use rdma_verbs::cm::CmId;
use rdma_verbs::device::Device;
use rustix::event::{PollFd, PollFlags};

use self::quota::Quota;
use self::session::Incoming;
use self::state::ServerState;
use crate::args::{Address, ServerSettings, tcp_side};
use crate::control::{self, Control, Message, TcpWire};
use crate::{local_port, output};

/// After a failure to accept, such as for want of descriptors, which would otherwise repeat at full speed.
const PAUSE: Duration = Duration::from_millis(100);
/// How many `--tcp` clients can be waiting to be told why they are turned away. Any more are not told.
const MAX_REFUSALS: u64 = 16;

pub fn run(address: &Address, settings: ServerSettings) -> Result<()> {
    Device::list().context("there is nothing to serve with (`rverbs doctor` finds out why)")?;
    let server = Server::bind(*address.resolve()?.first().context("the name has no address")?, settings)?;
    match &server.rdma_cm {
        Ok(_) => server.state.log(format_args!(
            "rdma_cm clients arrive at {}, and --tcp clients at {}",
            server.address,
            tcp_side(server.address)
        )),
        Err(_) if local_port::is_efa(None) => server
            .state
            .log(format_args!("EFA has no rdma_cm, so clients arrive by TCP at {}", tcp_side(server.address))),
        Err(error) => {
            output::note(format_args!("serving only --tcp clients, at {}: {error}", tcp_side(server.address)))
        }
    }
    writeln!(std::io::stdout(), "listening on {}", server.address)?;
    server.serve(None)
}

pub struct Server {
    address: SocketAddr,
    tcp: TcpListener,
    /// An address that no RDMA device has can still serve `--tcp` clients.
    rdma_cm: rdma_verbs::Result<CmId>,
    state: ServerState,
    clients: Quota,
    refusals: Quota,
}

impl Server {
    pub fn bind(wanted: SocketAddr, settings: ServerSettings) -> Result<Self> {
        // For port 0 the system picks TCP's port, and the one below it may be taken.
        let any = wanted.port() == 0;
        for _ in 0..if any { 64 } else { 1 } {
            let tcp_address = if any { wanted } else { tcp_side(wanted) };
            let tcp = TcpListener::bind(tcp_address)
                .with_context(|| format!("cannot listen for --tcp clients on {tcp_address}"))?;
            tcp.set_nonblocking(true)?;
            let mut address = wanted;
            address.set_port(tcp.local_addr()?.port() - 1);
            let rdma_cm = CmId::listening(address);
            if !rdma_cm.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse) {
                let (clients, refusals) = (Quota::new(settings.max_clients), Quota::new(MAX_REFUSALS));
                return Ok(Self { address, tcp, rdma_cm, state: ServerState::new(settings), clients, refusals });
            }
        }
        bail!("cannot listen on {wanted}: another program has the port")
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves on another thread for as long as `work` takes.
    pub fn serve_during<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let (stop, stopper) = std::io::pipe()?;
        thread::scope(|scope| {
            scope.spawn(|| self.serve(Some(stop.as_fd())));
            let _stopper = stopper;
            work()
        })
    }

    /// Serves until `stop` is readable. This thread never waits for a client.
    fn serve(&self, stop: Option<BorrowedFd<'_>>) -> Result<()> {
        let fds = [stop, Some(self.tcp.as_fd()), self.rdma_cm.as_ref().ok().map(CmId::as_fd)];
        let mut fds: Vec<_> = fds.into_iter().flatten().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        thread::scope(|scope| {
            loop {
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, None))?;
                if stop.is_some() && !fds[0].revents().is_empty() {
                    return Ok(());
                }
                for error in [self.take_tcp(scope), self.take_rdma_cm(scope)].into_iter().filter_map(Result::err) {
                    self.state.log(format_args!("cannot take a client: {error:#}"));
                    thread::sleep(PAUSE);
                }
            }
        })
    }

    fn take_tcp<'s>(&'s self, scope: &'s Scope<'s, '_>) -> Result<()> {
        match self.tcp.accept() {
            Ok((stream, peer)) => self.admit(scope, Incoming::Tcp(stream), peer),
            Err(error) if matches!(error.kind(), IoKind::WouldBlock | IoKind::ConnectionAborted) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn take_rdma_cm<'s>(&'s self, scope: &'s Scope<'s, '_>) -> Result<()> {
        let Ok(listener) = &self.rdma_cm else { return Ok(()) };
        let id = match listener.next_request(Duration::ZERO) {
            Err(error) if error.kind() == ErrorKind::TimedOut => return Ok(()),
            id => id?,
        };
        let peer = id.peer_addr().context("a request has no address")?;
        match control::ticket(id.private_data()) {
            Some(0) => return self.admit(scope, Incoming::RdmaCm(id), peer),
            // Dropping a request turns it away.
            Some(ticket) => drop(self.state.tickets().get(&ticket).map(|test| test.try_send(id))),
            None => return self.turn_away(scope, Incoming::RdmaCm(id), peer, "this is an rverbs server".into()),
        }
        Ok(())
    }

    fn admit<'s>(&'s self, scope: &'s Scope<'s, '_>, incoming: Incoming, peer: SocketAddr) -> Result<()> {
        let Ok(place) = self.clients.take(1) else {
            let reason =
                format!("the server has its limit of {} clients (--max-clients)", self.state.settings.max_clients);
            return self.turn_away(scope, incoming, peer, reason);
        };
        thread::Builder::new().name("client".into()).spawn_scoped(scope, move || {
            let served = session::serve(&self.state, incoming, peer);
            drop(place);
            match served {
                Ok(tests) => self
                    .state
                    .log(format_args!("{peer}: left after {tests} {}", if tests == 1 { "test" } else { "tests" })),
                Err(error) => self.state.log(format_args!("{peer}: dropped: {error:#}")),
            }
        })?;
        Ok(())
    }

    /// Whether the reason arrives is the client's concern.
    fn turn_away<'s>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        incoming: Incoming,
        peer: SocketAddr,
        reason: String,
    ) -> Result<()> {
        self.state.log(format_args!("{peer}: turned away: {reason}"));
        match incoming {
            Incoming::RdmaCm(id) => drop(id.reject(reason.as_bytes())),
            Incoming::Tcp(stream) => {
                let Ok(place) = self.refusals.take(1) else { return Ok(()) };
                let mut control = Control::new(TcpWire::accepted(stream)?, self.state.settings.timeout);
                thread::Builder::new().name("refusal".into()).spawn_scoped(scope, move || {
                    // It has to speak first.
                    drop(control.recv());
                    control.leave(&Message::Failed(reason));
                    drop(place);
                })?;
            }
        }
        Ok(())
    }
}
