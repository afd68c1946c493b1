//! The client's side of a connection: connect, negotiate, and run tests.

use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use rdma_verbs::ErrorKind;
use rdma_verbs::cm::{CmId, PortSpace};
use rdma_verbs::device::Features;
use rustix::io::Errno;

use crate::args::{ConnectionArgs, tcp_side};
use crate::connect;
use crate::control::{self, Control, Message, Offer, Preferences, RdmaWire, TcpWire};
use crate::engine::{AnyCq, Engine, Observer, Plan, Role, TestResources};
use crate::local_port::{self, GidChoice, LocalPort};
use crate::report::{Clock, Path};
use crate::spec::{Length, Op, Spec, Transport};
use crate::tally::{self, Tally, Times};
use crate::units::printable;

pub struct Client {
    control: Control,
    local_port: LocalPort,
    offer: Offer,
    server: SocketAddr,
    /// This end's address, if rdma_cm connected it.
    source: Option<SocketAddr>,
    /// Whether even reliable queue pairs are connected by hand.
    by_hand: bool,
    mtu: u32,
}

/// A test that is ready at both ends.
pub struct Test<'a> {
    control: &'a mut Control,
    engine: Engine<'a>,
    times: Times,
    pub clock: Clock,
}

impl Client {
    /// Connects to the first of a server's addresses that answers. `inline` is the most bytes that a test would send
    /// inline. `direct` asks both ends for the direct path.
    pub fn connect(addresses: &[SocketAddr], link: &ConnectionArgs, inline: u32, direct: bool) -> Result<Self> {
        let mut failure = None;
        for &server in addresses {
            match dial(server, link) {
                Ok(dialled) => return Self::negotiate(dialled, server, link, inline, direct),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or_else(|| anyhow!("the server's name has no address")))
    }

    fn negotiate(
        (mut control, mut local_port, source): Dialled,
        server: SocketAddr,
        link: &ConnectionArgs,
        inline: u32,
        direct: bool,
    ) -> Result<Self> {
        let by_hand = link.tcp || link.mtu.is_some() || link.gid_index.is_some();
        let mut hello = || {
            if by_hand {
                local_port.require_by_hand("--mtu and --gid-index")?;
            }
            local_port.choose_path(direct)?;
            let answer = control.greet(&Message::Hello(Preferences {
                cpu: link.remote_cpu,
                device: link.remote_device.clone(),
                gid_index: link.remote_gid_index,
                like: Some((local_port.gid.gid.ip(), local_port.gid.kind.as_raw())),
                inline: local_port.inline_up_to(inline)?,
                direct,
            }))?;
            let offer = match answer {
                Message::Welcome(offer) => Offer { device: printable(&offer.device), ..offer },
                other => return Err(other.instead_of("Welcome")),
            };
            let ours = local_port.port.mtu.bytes() as u32;
            let mtu = link.mtu.unwrap_or(ours.min(offer.mtu));
            ensure!(
                mtu <= ours.min(offer.mtu),
                "--mtu {mtu} is more than the ports take: {ours} here and {} at the server",
                offer.mtu
            );
            Ok((offer, mtu))
        };
        let (offer, mtu) = hello().map_err(|error| control.fail(error))?;
        // rdma_cm would start from this port's MTU, and a server of an earlier version would let it.
        let by_hand = by_hand || (local_port.is_roce() && mtu < local_port.port.mtu.bytes() as u32);
        Ok(Self { control, local_port, offer, server, source, by_hand, mtu })
    }

    pub fn path(&self) -> Path {
        let name = |is_direct| if is_direct { "direct" } else { "provider" };
        Path {
            server: self.server.to_string(),
            connection: if self.source.is_some() { "rdma_cm" } else { "tcp" },
            device: self.local_port.context().name().to_owned(),
            remote_device: self.offer.device.clone(),
            mtu: self.mtu,
            data_path: self.local_port.direct.map(name),
            remote_data_path: self.local_port.direct.map(|_| name(self.offer.direct == Some(true))),
        }
    }

    /// Whether the server was asked for the direct path, and is too old to understand.
    pub fn server_ignores_direct(&self) -> bool {
        self.local_port.direct.is_some() && self.offer.direct.is_none()
    }

    pub fn features(&self) -> Features {
        self.local_port.context().capabilities().features
    }

    /// As much of what was asked for at connecting as both devices send inline.
    pub fn max_inline(&self) -> u64 {
        self.offer.max_inline.into()
    }

    /// Refuses what this end's device or the path cannot do, in the words of the command line.
    pub fn check(&self, spec: &Spec) -> Result<()> {
        let (name, can) = (self.local_port.context().name(), self.local_port.context().capabilities());
        let Spec { op, transport, size, segments, .. } = *spec;
        ensure!(op != Op::Atomic || can.has(Features::ATOMICS), "{name} has no atomics");
        if can.has(Features::SCALABLE) {
            ensure!(
                matches!(transport, Transport::Srd | Transport::Ud),
                "{name} is an EFA, which has no {transport}: use --transport srd"
            );
            ensure!(op != Op::Read || can.has(Features::SCALABLE_READ), "{name} has no READ on this instance type");
            ensure!(
                op != Op::Write || can.has(Features::SCALABLE_WRITE),
                "{name} has no WRITE, which needs rdma-core 46 or later and an instance type that has it"
            );
            let most = if op == Op::Send { can.max_message } else { can.max_one_sided };
            ensure!(size <= most.into(), "--size {size} is more than the {most} bytes that {name} takes in a {op}");
        } else {
            ensure!(transport != Transport::Srd, "{name} has no SRD, which only AWS's EFA has");
        }
        ensure!(transport == Transport::Rc || can.has(Features::UNRELIABLE), "{name} has no {transport}, only RC");
        ensure!(
            transport != Transport::Ud || size <= self.mtu.into(),
            "--size {size} is more than a datagram holds: the MTU is {}",
            self.mtu
        );
        let most = if op == Op::Read { can.max_sge_rd } else { can.max_sge - u32::from(transport == Transport::Ud) };
        ensure!(segments <= most, "--segments {segments} is more than the {most} that {name} takes in a {op}");
        let (most, remote) = (self.max_inline(), &self.offer.device);
        ensure!(
            !spec.inline || size <= most,
            "--size {size} is more than the {most} bytes that go inline from {name} to {remote}"
        );
        Ok(())
    }

    /// Sets a test up at both ends, lends it to `body`, and takes it down.
    pub fn test<R>(&mut self, spec: Spec, body: impl FnOnce(&mut Test) -> Result<R>) -> Result<R> {
        self.try_test(spec, body).map_err(|error| self.control.fail(error))
    }

    fn try_test<R>(&mut self, spec: Spec, body: impl FnOnce(&mut Test) -> Result<R>) -> Result<R> {
        let Self { control, local_port, .. } = self;
        let source = self.source.filter(|_| !self.by_hand && spec.transport == Transport::Rc);
        control.send(&Message::Setup { spec, by_hand: source.is_none().then_some(self.mtu) })?;
        let ticket = match control.recv_patiently()? {
            Message::Ready { ticket } => ticket,
            other => return Err(other.instead_of("Ready")),
        };
        let mut resources = TestResources::new(local_port, Plan::new(spec, Role::Client))?;
        control.send(&Message::Ready { ticket })?;
        let _ids = match source {
            Some(source) => connect::through_rdma_cm(local_port, &mut resources, |qp| {
                let id = resolve(Some(source), self.server, control.timeout)?;
                id.connect(qp, &control::greeting(ticket), control.timeout)?;
                Ok(id)
            })?,
            None => connect::by_hand(local_port, &mut resources, control, self.mtu).map(|()| Vec::new())?,
        };
        let clock = if matches!(resources.events, AnyCq::Stamped(_)) { Clock::Device } else { Clock::Host };
        let engine = resources.start(control)?;
        let result = body(&mut Test { control, engine, times: tally::times(), clock })?;
        control.send(&Message::Finish)?;
        match control.recv_patiently()? {
            Message::Finish => Ok(result),
            other => Err(other.instead_of("Finish")),
        }
    }

    pub fn close(mut self) {
        self.control.leave(&Message::Bye);
    }
}

impl Test<'_> {
    /// Makes one run and adds it to `tally`.
    pub fn run(&mut self, length: Length, observer: &Observer, tally: &mut Tally) -> Result<()> {
        self.times.reset();
        self.control.send(&Message::Start(length))?;
        match self.control.recv()? {
            Message::Started => {}
            other => return Err(other.instead_of("Started")),
        }
        let (local, early) = self.engine.run(self.control, length, observer, &mut self.times)?;
        match early.map_or_else(|| self.control.recv_patiently(), |outcome| Ok(Message::Outcome(outcome)))? {
            Message::Outcome(remote) => tally.add(&local, &remote, &self.times),
            other => return Err(other.instead_of("Outcome")),
        }
        Ok(())
    }
}

/// With this end's address, if rdma_cm connected it.
type Dialled = (Control, LocalPort, Option<SocketAddr>);

fn dial(server: SocketAddr, link: &ConnectionArgs) -> Result<Dialled> {
    if link.tcp {
        return dial_tcp(server, link);
    }
    let error = match dial_rdma_cm(server, link) {
        Ok(dialled) => return Ok(dialled),
        Err(error) => error,
    };
    let Some(cause) = error.downcast_ref::<rdma_verbs::Error>() else { return Err(error) };
    match cause.kind() {
        ErrorKind::NoDevice if local_port::is_efa(link.device.as_deref()) => dial_tcp(server, link),
        // The next request has the MTU that the server named.
        _ if cause.errno() == Some(Errno::MSGSIZE.raw_os_error()) => dial_rdma_cm(server, link),
        ErrorKind::Rejected | ErrorKind::ConnectionRefused if server.is_ipv6() => {
            Err(anyhow!("{error:#}. `rverbs serve 0.0.0.0` takes only IPv4 clients; `rverbs serve ::` takes IPv6"))
        }
        _ => Err(error),
    }
}

fn dial_tcp(server: SocketAddr, link: &ConnectionArgs) -> Result<Dialled> {
    let address = tcp_side(server);
    let stream = TcpStream::connect_timeout(&address, link.timeout).with_context(|| {
        format!("cannot reach TCP port {} of the server at {server} (is `rverbs serve` running?)", address.port())
    })?;
    let choice = GidChoice { index: link.gid_index, like: None, near: stream.local_addr()?.ip(), far: server.ip() };
    let local_port = LocalPort::beside_tcp(link.device.as_deref(), choice)?;
    Ok((Control::new(TcpWire::connected(stream)?, link.timeout), local_port, None))
}

fn dial_rdma_cm(server: SocketAddr, link: &ConnectionArgs) -> Result<Dialled> {
    let source = link.device.as_deref().map(|name| local_port::source_address(name, server)).transpose()?.flatten();
    let id = resolve(source, server, link.timeout).map_err(|error| match error.kind() {
        ErrorKind::NoDevice if local_port::is_efa(link.device.as_deref()) => error.into(),
        ErrorKind::NoDevice => anyhow!("{error}. Try `rverbs doctor`, or --tcp if the RDMA port has no IP address"),
        _ => error.into(),
    })?;
    let mut source = id.local_addr().context("rdma_cm chose no local address")?;
    source.set_port(0);
    let choice = GidChoice { index: link.gid_index, like: None, near: source.ip(), far: server.ip() };
    let local_port = LocalPort::new(id.context()?.alloc_pd()?, id.port(), choice)?;
    let (wanted, chosen) =
        (link.device.as_deref().and_then(|name| name.split(':').next()), local_port.context().name());
    ensure!(
        wanted.is_none_or(|name| name == chosen),
        "rdma_cm reaches {server} through {chosen}, not the --device given (give that an address, or use --tcp)"
    );
    let wire = RdmaWire::connect(id, &local_port.pd, link.timeout)?;
    Ok((Control::new(wire, link.timeout), local_port, Some(source)))
}

fn resolve(source: Option<SocketAddr>, server: SocketAddr, timeout: Duration) -> rdma_verbs::Result<CmId> {
    // This way avoids the local ports that TCP still holds, and the route nearly always leads from the source.
    let routed = CmId::resolved(server, timeout);
    let from = routed.as_ref().ok().and_then(CmId::local_addr).map(|address| address.ip());
    if source.is_none_or(|source| Some(source.ip()) == from) {
        return routed;
    }
    let id = CmId::new(PortSpace::TCP)?;
    source.map(|source| id.bind(source)).transpose()?;
    id.resolve(server, timeout).map(|()| id)
}
