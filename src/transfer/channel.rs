//! The queue pair of one path. No other file of the engine knows its transport, or how it is connected.
//!
//! The engine assumes no order between the requests of a channel, and treats any failed request as the end of it.
//!
//! On EFA the queue pair is an SRD one with a single peer. Destroying it stops the peer's late packets as it does on a
//! connection, since the next queue pair with its number has another Q_Key.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::nic::{BEACON_LEN, Nic};
use super::settings::{Settings, random};
use super::wire::{NicInfo, unexpected};
use crate::cm::{CmId, PortSpace};
use crate::cq::Cq;
use crate::device::{Context, Features, LinkLayer, PortState, Protocol};
use crate::error::{Error, Result, error};
use crate::memory::pool::InFlight;
use crate::memory::{RemoteSlice, Shared};
use crate::qp::{Endpoint, Qp};
use crate::request::{Attached, AttachedPages, Destination, PagePart, Request, Scalable};

const INFINIBAND: u8 = 1;
const ROCE: u8 = 2;
const IWARP: u8 = 3;
const EFA: u8 = 4;

/// The most work requests in flight on a channel.
const DEPTH: u32 = 511;

/// The kind of network that a port is on. Ports of different kinds are never paired.
pub(super) fn fabric(context: &Context, port: u8) -> Result<u8> {
    let (capabilities, link_layer) = (context.capabilities(), context.port(port)?.link_layer);
    if capabilities.has(Features::SCALABLE) {
        return context.require(Features::SCALABLE_READ, "READ, which only some instance types have").map(|()| EFA);
    }
    if !capabilities.has(Features::RELIABLE) || capabilities.max_read_depth == 0 {
        return Err(error!(Unsupported, "{} has no reliable connections with READs", context.name()));
    }
    Ok(match (capabilities.protocol, link_layer) {
        (Protocol::IWARP, _) => IWARP,
        (_, LinkLayer::ETHERNET) => ROCE,
        _ => INFINIBAND,
    })
}

/// Fails unless the port has WRITE.
pub(super) fn check_writes(nic: &Nic) -> Result<()> {
    let needed = if nic.info.fabric == EFA { Features::SCALABLE_WRITE } else { Features::empty() };
    nic.pd.context().require(needed, "pushing, which needs rdma-core 46 or later and an instance type with WRITE")
}

/// Fails if the port is known not to work.
pub(super) fn check_port(nic: &Nic) -> Result<()> {
    match nic.pd.context().port(nic.port)?.state {
        PortState::ACTIVE => Ok(()),
        state => Err(error!(Unreachable, "the port of {} is {state:?}", nic.info.name)),
    }
}

/// How a queue pair gets connected. iWARP needs rdma_cm, and the others exchange endpoints.
enum Method {
    ByHand,
    Call { from: IpAddr, to: IpAddr },
    Listen { listener: CmId, token: u64 },
}

impl Method {
    /// Connects `qp` to the peer's half. An identifier must live as long as the connection.
    fn connect(self, qp: &Qp, address: &[u8], settings: &Settings) -> Result<Option<CmId>> {
        let timeout = settings.path_timeout;
        Ok(match self {
            Self::ByHand => qp.connect(&Endpoint::from_bytes(address)?).map(|()| None)?,
            Self::Call { from, to } => {
                let (port, token) = address.split_first_chunk().ok_or_else(|| unexpected("an address has no port"))?;
                let id = CmId::new(PortSpace::TCP)?;
                id.bind((from, 0))?;
                id.set_tos(settings.traffic_class)?;
                id.resolve(SocketAddr::new(to, u16::from_be_bytes(*port)), timeout)?;
                id.connect(qp, token, timeout)?;
                Some(id)
            }
            Self::Listen { listener, token } => {
                let deadline = Instant::now() + timeout;
                let id = loop {
                    let id = listener.next_request(deadline.saturating_duration_since(Instant::now()))?;
                    if id.private_data().starts_with(&token.to_be_bytes()) {
                        break id;
                    }
                    if Instant::now() > deadline {
                        return Err(error!(TimedOut, "the peer did not connect within {timeout:?}"));
                    }
                };
                id.accept(qp, &[], timeout)?;
                Some(id)
            }
        })
    }
}

/// A queue pair of either transport. Once connected, an SRD one has the [`Destination`] of its peer.
enum Queue<Peer> {
    Reliable(Qp),
    Scalable(Qp<Scalable>, Peer),
}

/// Evaluates an expression that is the same for both transports. In it, `route(request)` addresses a request.
macro_rules! on_either {
    ($queue:expr, $qp:ident => $body:expr) => {
        match $queue {
            Queue::Reliable($qp) => $body,
            Queue::Scalable($qp, _) => $body,
        }
    };
    ($queue:expr, $qp:ident, $route:ident => $body:expr) => {
        match $queue {
            Queue::Reliable($qp) => {
                let $route = std::convert::identity;
                $body
            }
            Queue::Scalable($qp, peer) => {
                let $route = |request: Request<_, _>| request.to(peer);
                $body
            }
        }
    };
}

/// A queue pair that is not connected yet.
pub(super) struct Half {
    qp: Queue<()>,
    cq: Cq,
    depth: u32,
    nic: Nic,
    method: Method,
    settings: Settings,
}

impl Half {
    /// Also returns the address that the peer's half needs. This does not wait for the network.
    pub(super) fn new(nic: &Nic, remote: &NicInfo, is_client: bool, settings: &Settings) -> Result<(Self, Vec<u8>)> {
        check_port(nic)?;
        let context = nic.pd.context();
        let depth = DEPTH.min(context.capabilities().max_qp_depth);
        let cq = context.cq(depth + 1);
        let cq = if settings.direct { cq.direct() } else { cq }.build()?;
        let builder = nic.pd.qp().port(nic.port).send_depth(depth).recv_depth(1).max_inline(0);
        let builder = builder.ack_timeout(settings.path_timeout / 8).traffic_class(settings.traffic_class);
        let qp = match nic.info.fabric {
            EFA => Queue::Scalable(builder.scalable().build(&cq, &cq)?, ()),
            _ => Queue::Reliable(builder.build(&cq, &cq)?),
        };
        let mut address = nic.beacon.remote().to_bytes().to_vec();
        let ip = |of: &NicInfo| of.ip.ok_or_else(|| error!(NoDevice, "{} has no IP address", of.name));
        let method = if nic.info.fabric != IWARP {
            let own = on_either!(&qp, qp => remote.ip.map_or_else(|| qp.endpoint(), |ip| qp.endpoint_towards(ip)))?;
            address.extend(own.to_bytes());
            Method::ByHand
        } else if is_client {
            Method::Call { from: ip(&nic.info)?, to: ip(remote)? }
        } else {
            let (listener, token) = (CmId::listening((ip(&nic.info)?, 0))?, random());
            address.extend(listener.local_addr().map_or(0, |address| address.port()).to_be_bytes());
            address.extend(token.to_be_bytes());
            Method::Listen { listener, token }
        };
        Ok((Self { qp, cq, depth, nic: nic.clone(), method, settings: *settings }, address))
    }

    /// Connects to the half that has this `address`. It can block for about the path timeout.
    pub(super) fn connect(self, address: &[u8]) -> Result<Channel> {
        let Self { qp, cq, depth, nic, method, settings } = self;
        let beacon = RemoteSlice::from_bytes(address)?.slice(..BEACON_LEN)?;
        let address = &address[RemoteSlice::ENCODED_LEN..];
        let peer_ip = match (&method, nic.info.fabric) {
            (Method::Call { to, .. }, _) => Some(*to),
            (_, ROCE) => Endpoint::from_bytes(address)?.gid.map(|gid| gid.ip().to_canonical()),
            _ => None,
        };
        let (id, qp) = match qp {
            Queue::Reliable(qp) => (method.connect(&qp, address, &settings)?, Queue::Reliable(qp)),
            Queue::Scalable(qp, ()) => {
                let peer = qp.destination_of(&Endpoint::from_bytes(address)?)?;
                (None, Queue::Scalable(qp, peer))
            }
        };
        let capabilities = nic.pd.context().capabilities();
        Ok(Channel {
            scratch: on_either!(&qp, qp => qp.attach(&nic.scratch))?,
            needs_confirmation: nic.info.fabric == IWARP || !capabilities.has(Features::TRUE_READ_STATUS),
            reads_in_place: capabilities.has(Features::READ_INTO_BUF),
            depth: depth as usize,
            beacon,
            peer_ip,
            qp,
            cq,
            _id: id,
        })
    }
}

/// A connected queue pair, with a completion queue of its own.
pub(super) struct Channel {
    qp: Queue<Destination>,
    cq: Cq,
    _id: Option<CmId>,
    scratch: Attached<Shared>,
    beacon: RemoteSlice,
    /// Where the packets go, which need not be the address in the peer's greeting. An iWARP server does not know.
    pub(super) peer_ip: Option<IpAddr>,
    pub(super) depth: usize,
    /// A request counts only once a probe that was posted after its completion has succeeded. An iWARP WRITE completes
    /// before it has landed, siw reads a source's pages until TCP has delivered them, and rxe can complete a READ
    /// early.
    pub(super) needs_confirmation: bool,
    /// The destination of a READ needs no remote rights.
    pub(super) reads_in_place: bool,
}

impl Channel {
    pub(super) fn attach(&self, pages: &InFlight) -> Result<AttachedPages> {
        on_either!(&self.qp, qp => qp.attach_pages(pages))
    }

    /// A buffer for [`read_through`](Self::read_through).
    pub(super) fn alloc_buffer(&self, len: usize) -> Result<Attached<Shared>> {
        on_either!(&self.qp, qp => qp.attach(&qp.pd().alloc_for_reads(len)?))
    }

    /// Posts a READ or a WRITE for each slice. `pool` is the whole of the peer's pool. After an error some of the
    /// requests may be in flight.
    pub(super) fn post(
        &mut self,
        pages: &AttachedPages,
        (slices, writes): (&[PagePart], bool),
        pool: RemoteSlice,
        token: u64,
    ) -> Result<(), Error> {
        let (qp, peer) = match &mut self.qp {
            Queue::Reliable(qp) if writes => return qp.write_pages(pages, slices, pool, token),
            Queue::Reliable(qp) => return qp.read_pages(pages, slices, pool, token),
            Queue::Scalable(qp, peer) => (qp, peer),
        };
        Ok(qp.batch(|batch| {
            slices.iter().try_for_each(|slice| {
                let (run, remote) = (slice.run as usize, pool.slice(slice.remote..)?);
                match writes {
                    true => batch.push(Request::write(pages.source(run, slice.range())?, remote).token(token).to(peer)),
                    false => batch.push(Request::read(pages.sink(run, slice.range())?, remote).token(token).to(peer)),
                }
            })
        })?)
    }

    /// Posts READs that put the slices one after another into `buffer`, from `offset` on.
    pub(super) fn read_through(
        &mut self,
        (buffer, mut offset): (&Attached<Shared>, usize),
        slices: &[PagePart],
        pool: RemoteSlice,
        token: u64,
    ) -> Result<()> {
        Ok(on_either!(&mut self.qp, qp, route => qp.batch(|batch| {
            slices.iter().try_for_each(|slice| {
                let into = buffer.span(offset..offset + slice.len as usize)?;
                offset += slice.len as usize;
                batch.push(route(Request::read(into, pool.slice(slice.remote..)?).token(token)))
            })
        }))?)
    }

    /// Posts a READ of `len` bytes of the peer's beacon.
    pub(super) fn probe(&mut self, len: usize, token: u64) -> Result<()> {
        let read = Request::read(self.scratch.span(..len)?, self.beacon).token(token);
        Ok(on_either!(&mut self.qp, qp, route => qp.post(route(read)))?)
    }

    /// Passes each successful completion's token and number of requests to `done`, and returns how many completions
    /// there were. If `arm` is set and there were none, the [descriptor](Self::fd) becomes readable with the next. A
    /// failed request's error has its token.
    #[inline]
    pub(super) fn reap(&mut self, arm: bool, mut done: impl FnMut(u64, u32)) -> Result<usize, (Error, Option<u64>)> {
        let mut count = 0;
        loop {
            let completions = if arm && count == 0 { self.cq.wait(Duration::ZERO) } else { self.cq.poll() };
            let completions = completions.map_err(|error| (error, None))?;
            if completions.is_empty() {
                return Ok(count);
            }
            for completion in completions {
                if let Err(error) = completion.status() {
                    return Err((error, Some(completion.token())));
                }
                done(completion.token(), completion.requests());
                count += 1;
            }
        }
    }

    pub(super) fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.cq.fd()
    }

    /// Ends the channel. After `Ok`, neither its own requests nor the peer's touch local memory through it.
    pub(super) fn stop(self) -> Result<()> {
        on_either!(self.qp, qp => qp.destroy())
    }
}
