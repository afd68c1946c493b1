//! The engine: the devices that it uses, its pools, and how sessions begin.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::channel::fabric;
use super::control::{greet, read_greeting};
use super::listener::Listener;
use super::nic::Nic;
use super::peer::Peer;
use super::pending::check_message;
use super::settings::{Settings, random, spawn};
use super::shared::{Local, Remote};
use super::signal::Signal;
use super::wire::{Frame, MAX_NICS, unexpected};
use crate::device::{Context, Device};
use crate::error::{Error, Result, error};
use crate::memory::Pd;
use crate::memory::pool::PoolBuilder;
use crate::util::debug_as;
use crate::util::fd::sleep;
use crate::util::wait::Deadline;

/// A set of RDMA ports, with a protection domain on each device. It makes pools and sessions. Clones share it.
///
/// A forked child cannot use its parent's engine, listeners or peers. Its calls fail with
/// [`InvalidInput`](crate::ErrorKind::InvalidInput).
#[derive(Clone)]
pub struct Engine(Arc<Local>);

/// The settings of an [`Engine`]; from [`Engine::builder`]. The two sides of a session need not agree on any.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EngineBuilder {
    devices: Option<Vec<String>>,
    settings: Settings,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.settings.$name = $name;
            self
        }
    )*};
}

impl EngineBuilder {
    /// Uses only these devices, each named as `mlx5_0` for all its ports or as `mlx5_0:1` for one. By default the
    /// engine uses every device that it can open and use. A port that is down joins when it comes up.
    pub fn devices(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.devices = Some(names.into_iter().map(Into::into).collect());
        self
    }

    setters! {
        /// The most bytes in one work request, from 1 KiB to 64 MiB; 128 KiB by default.
        slice_size: usize;
        /// The bytes in flight at which a path takes no more; 8 MiB by default. A path needs its bandwidth times its
        /// round trip. More than that only makes a cancellation wait longer.
        window: usize;
        /// How long a path may go without a completion before it counts as failed; 2 s by default. An idle path is
        /// probed after half of this. One completion can stand for a quarter of the `window`, so a path needs the time
        /// to carry that much.
        path_timeout: Duration;
        /// How long transfers wait while no path works, and how long a TCP connection of the control channel may go
        /// unanswered; 10 s by default.
        patience: Duration;
        /// How long a peer's thread keeps polling after its last work before it sleeps; zero by default. On a card,
        /// some tens of microseconds save an interrupt for each short transfer. On rxe and siw they starve the kernel's
        /// threads.
        spin: Duration;
        /// The most sessions at once; 256 by default. Each has a thread, and a queue pair for each path.
        max_peers: usize;
        /// The most bytes in the unfinished transfers with one peer; 64 GiB by default. A transfer on its own may be
        /// longer.
        max_bytes: usize;
        /// The traffic class, which on RoCE v2 and iWARP is the IP header's DSCP and ECN; 0 by default.
        traffic_class: u8;
    }

    /// Lets a pull over iWARP into pages that have slices go through a buffer, at the cost of a copy. Other devices
    /// still READ in place.
    ///
    /// iWARP READs only into memory that peers may write, and a slice of that would not be safe from a faulty peer.
    /// Without this or [`PoolBuilder::trust_peers`], such a pull is refused. Each iWARP path then registers a buffer of
    /// 2 MiB, or of eight slices if that is more. [`PathStats::copied_bytes`](super::PathStats::copied_bytes) counts
    /// the copies.
    pub fn copy_on_iwarp(mut self) -> Self {
        self.settings.copy_on_iwarp = true;
        self
    }

    /// Uses the [direct path](crate::CqBuilder::direct) on mlx5 and EFA, and the provider on other devices. That path
    /// has run over a model of the card, and not on a card.
    pub fn direct(mut self) -> Self {
        self.settings.direct = true;
        self
    }

    /// Opens the devices.
    ///
    /// # Errors
    /// - [`NoDevice`](crate::ErrorKind::NoDevice) for an unknown name, or if no device can be used.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) for a named device that the engine cannot use.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for more than 32 ports, or a setting out of range.
    pub fn build(&self) -> Result<Engine> {
        self.check()?;
        let (mut nics, mut unusable) = (Vec::new(), Vec::new());
        match &self.devices {
            Some(names) => names.iter().try_for_each(|name| add_ports(&mut nics, name))?,
            None => {
                unusable.extend(Device::list()?.iter().filter_map(|device| add_ports(&mut nics, device.name()).err()))
            }
        }
        match nics.len() {
            0 if unusable.is_empty() => Err(error!(NoDevice, "a transfer engine needs at least one RDMA device")),
            0 => {
                let causes = Vec::from_iter(unusable.iter().map(Error::to_string)).join("; ");
                Err(error!(NoDevice, "no RDMA device can be used for transfers: {causes}"))
            }
            1..=MAX_NICS => Ok(Engine(Arc::new(Local::new(random(), nics, self.settings)))),
            count => Err(error!(InvalidInput, "an engine can use {MAX_NICS} ports, not {count}: choose the devices")),
        }
    }

    fn check(&self) -> Result<()> {
        fn within<T: PartialOrd + std::fmt::Debug>(name: &str, value: T, least: T, most: T) -> Result<()> {
            if value < least || value > most {
                return Err(error!(
                    InvalidInput,
                    "an engine's {name} cannot be {value:?}: it is from {least:?} to {most:?}"
                ));
            }
            Ok(())
        }
        let (settings, least, day) = (&self.settings, Duration::from_millis(10), Duration::from_secs(24 * 60 * 60));
        within("slice_size", settings.slice_size, 1 << 10, 64 << 20)?;
        within("window", settings.window, 1 << 10, 1 << 30)?;
        within("path_timeout", settings.path_timeout, least, Duration::from_secs(600))?;
        within("patience", settings.patience, least, day)?;
        within("spin", settings.spin, Duration::ZERO, day)?;
        within("max_peers", settings.max_peers, 1, 1 << 20)
    }
}

/// Adds the ports that `name` stands for, unless they are there already.
fn add_ports(nics: &mut Vec<Nic>, name: &str) -> Result<()> {
    let (device, port) = match name.rsplit_once(':').and_then(|(device, port)| Some((device, port.parse().ok()?))) {
        Some((device, port)) => (device, Some(port)),
        None => (name, None),
    };
    let known = nics.iter().find(|nic| nic.pd.context().name() == device).map(|nic| nic.pd.clone());
    let pd = known.map_or_else(|| Context::open(device)?.alloc_pd(), Ok)?;
    for port in port.map_or(1..=pd.context().capabilities().ports, |port| port..=port) {
        if !nics.iter().any(|nic| nic.pd.context().name() == device && nic.port == port) {
            nics.push(Nic::new(&pd, port, fabric(pd.context(), port)?)?);
        }
    }
    Ok(())
}

impl Engine {
    /// Returns a builder with the default settings.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// Starts a pool of pages of `page_size` bytes, which is registered once on each of the engine's devices.
    pub fn pool(&self, page_size: usize) -> PoolBuilder {
        PoolBuilder::new(self.domains(), page_size)
    }

    /// The protection domain of each port. The ports of one device share theirs.
    pub fn domains(&self) -> impl Iterator<Item = &Pd> {
        self.0.nics.iter().map(|nic| &nic.pd)
    }

    /// Listens for peers on a TCP address, which need not be that of an RDMA device.
    ///
    /// # Errors
    /// [`AddrInUse`](crate::ErrorKind::AddrInUse), and the other errors of binding a socket.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        Listener::new(&self.0, address)
    }

    /// Starts a session with the engine that listens on `address`, and returns once the paths have been tried.
    /// `credentials`, of up to 4,096 bytes, are for its [`Applicant`](super::Applicant) to judge. `None` sets no limit.
    ///
    /// The server can then reach your pools as an admitted client can reach its own.
    ///
    /// # Errors
    /// - [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) if nobody listens.
    /// - [`Rejected`](crate::ErrorKind::Rejected), with the server's reason.
    /// - [`Unreachable`](crate::ErrorKind::Unreachable) if no path works, with the cause for each.
    /// - [`Protocol`](crate::ErrorKind::Protocol) if something else listens there.
    /// - [`Exhausted`](crate::ErrorKind::Exhausted) past [`max_peers`](EngineBuilder::max_peers).
    /// - [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn connect(
        &self,
        address: impl ToSocketAddrs,
        credentials: &[u8],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Peer> {
        let deadline = Deadline::after(timeout.into());
        self.0.refuse_inherited()?;
        check_message(credentials).and_then(|()| Peer::check_room(&self.0, |_| {}))?;
        let addresses =
            address.to_socket_addrs().map_err(|cause| error!(InvalidInput, "cannot look the peer up: {cause}"))?;
        let mut failure = error!(InvalidInput, "the peer's name has no address");
        for address in addresses {
            let stream = match deadline.remaining() {
                Some(left) => TcpStream::connect_timeout(&address, left.max(Duration::from_millis(1))),
                None => TcpStream::connect(address),
            };
            let explain = |error: Error| error.context(format_args!("cannot connect to {address}"));
            match stream {
                Ok(stream) => return self.begin(stream, address, credentials, deadline).map_err(explain),
                Err(cause) => failure = explain(cause.into()),
            }
        }
        Err(failure)
    }

    /// The async form of [`connect`](Self::connect), which runs it on a thread. If you drop the future, that thread
    /// ends the session as soon as it has begun.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect).
    pub async fn connect_async(
        &self,
        address: impl ToSocketAddrs + Send + 'static,
        credentials: &[u8],
        timeout: Duration,
    ) -> Result<Peer> {
        self.0.refuse_inherited()?;
        let (engine, credentials, outcome) = (self.clone(), credentials.to_vec(), Arc::new(Signal::default()));
        let its = Arc::clone(&outcome);
        spawn("transfer-dial", move || {
            let peer = engine.connect(address, &credentials, timeout);
            its.update(|outcome| *outcome = Some(peer));
        })?;
        outcome.until(Option::take).await
    }

    fn begin(&self, stream: TcpStream, address: SocketAddr, credentials: &[u8], deadline: Deadline) -> Result<Peer> {
        greet(&stream, &Frame::Hello { engine: self.0.id, nics: self.0.infos(), credentials: credentials.to_vec() })?;
        stream.set_nonblocking(true)?;
        let mut input = Vec::new();
        let remote = loop {
            match read_greeting(&stream, &mut input)? {
                Some(Frame::Welcome { engine, session, nics }) => break Remote { address, engine, session, nics },
                Some(Frame::Close { reason }) => return Err(error!(Rejected, "it refused: {reason}")),
                Some(_) => return Err(unexpected("its first frame is no greeting")),
                None if deadline.remaining() == Some(Duration::ZERO) => {
                    return Err(error!(TimedOut, "it has not admitted this client in time"));
                }
                None => sleep(&mut [PollFd::new(&stream, PollFlags::IN)], deadline.remaining())?,
            }
        };
        let peer = Peer::start(&self.0, remote, stream, None)?;
        peer.await_paths(deadline.remaining()).map(|()| peer)
    }
}

debug_as!([] Engine, "Engine", |this| ports: Vec::from_iter(this.0.nics.iter().map(|nic| &nic.info.name)));
