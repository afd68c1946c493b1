//! One client, from its greeting to its last test.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rdma_verbs::cm::CmId;
use rdma_verbs::memory::Pd;

use super::state::ServerState;
use crate::control::{Control, Message, Offer, RdmaWire, TcpWire};
use crate::cpu::Pinned;
use crate::engine::{Observer, Plan, Role, TestResources};
use crate::local_port::{GidChoice, LocalPort};
use crate::spec::{Spec, Transport};
use crate::{connect, tally, units};

/// A client that has not been admitted yet.
pub enum Incoming {
    RdmaCm(CmId),
    Tcp(TcpStream),
}

/// Returns the number of tests that it ran.
pub fn serve(server: &ServerState, incoming: Incoming, peer: SocketAddr) -> Result<u64> {
    let timeout = server.settings.timeout;
    let (mut control, local, port) = match incoming {
        Incoming::Tcp(stream) => {
            let local = stream.local_addr()?;
            (Control::new(TcpWire::accepted(stream)?, timeout), local, None)
        }
        Incoming::RdmaCm(id) => {
            let (local, pd, port) =
                (id.local_addr().context("the request has no address")?, id.context()?.alloc_pd()?, id.port());
            (Control::new(RdmaWire::accept(id, &pd, timeout)?, timeout), local, Some((pd, port)))
        }
    };
    converse(server, &mut control, peer, local.ip(), port).map_err(|error| control.fail(error))
}

/// `port` is the one that rdma_cm chose, if it did.
fn converse(
    server: &ServerState,
    control: &mut Control,
    peer: SocketAddr,
    near: IpAddr,
    port: Option<(Pd, u8)>,
) -> Result<u64> {
    let preferences = match control.recv()? {
        Message::Hello(preferences) => preferences,
        other => return Err(other.instead_of("Hello")),
    };
    let _pinned = preferences.cpu.map(Pinned::to).transpose()?;
    let choice = GidChoice { index: preferences.gid_index, like: preferences.like, near, far: peer.ip() };
    let mut local_port = match port {
        Some((pd, port)) => LocalPort::new(pd, port, choice)?,
        None => LocalPort::beside_tcp(preferences.device.as_deref(), choice)?,
    };
    local_port.choose_path(preferences.direct)?;
    let (device, mtu) = (local_port.context().name().to_owned(), local_port.port.mtu.bytes() as u32);
    let max_inline = local_port.inline_up_to(preferences.inline)?;
    control.send(&Message::Welcome(Offer { device, mtu, max_inline, direct: local_port.direct }))?;
    let mut tests = 0;
    loop {
        match control.recv_patiently()? {
            Message::Setup { spec, by_hand } => test(server, &local_port, control, peer, spec, by_hand)?,
            Message::Bye => return Ok(tests),
            other => return Err(other.instead_of("Setup")),
        }
        control.send(&Message::Finish)?;
        tests += 1;
    }
}

fn test(
    server: &ServerState,
    local_port: &LocalPort,
    control: &mut Control,
    peer: SocketAddr,
    spec: Spec,
    by_hand: Option<u32>,
) -> Result<()> {
    spec.check()?;
    ensure!(by_hand.is_some() || spec.transport == Transport::Rc, "rdma_cm connects only RC");
    let plan = Plan::new(spec, Role::Server);
    let _memory = server.memory.take(plan.memory()).map_err(|left| {
        let (need, most) = (plan.memory(), server.settings.max_memory);
        anyhow!("the test needs {need} bytes at the server, which has {left} of its {most} free (--max-memory)")
    })?;
    let mut resources = TestResources::new(local_port, plan)?;
    let queue = TicketQueue::open(server);
    control.send(&Message::Ready { ticket: queue.ticket })?;
    match control.recv_patiently()? {
        Message::Ready { .. } => {}
        other => return Err(other.instead_of("Ready")),
    }
    let _ids = match by_hand {
        Some(mtu) => connect::by_hand(local_port, &mut resources, control, mtu).map(|()| Vec::new())?,
        None => connect::through_rdma_cm(local_port, &mut resources, |qp| {
            let id = queue.next(control)?;
            id.accept(qp, &[], control.timeout)?;
            Ok(id)
        })?,
    };
    drop(queue);

    let mut engine = resources.start(control)?;
    let (nobody, mut times) = (Observer::default(), tally::times());
    let mut news = Some(format!("{peer}: running {} at {}", spec.title(), units::size(spec.size)));
    loop {
        match control.recv_patiently()? {
            Message::Start(length) => {
                news.take().into_iter().for_each(|line| server.log(line));
                control.send(&Message::Started)?;
                let (outcome, _) = engine.run(control, length, &nobody, &mut times)?;
                control.send(&Message::Outcome(outcome))?;
            }
            Message::Finish => return Ok(()),
            other => return Err(other.instead_of("Start")),
        }
    }
}

/// Receives the connection requests that carry a test's ticket.
struct TicketQueue<'a> {
    server: &'a ServerState,
    ticket: u64,
    requests: Receiver<CmId>,
}

impl<'a> TicketQueue<'a> {
    fn open(server: &'a ServerState) -> Self {
        let (sender, requests) = mpsc::sync_channel(1);
        let ticket = RandomState::new().hash_one(()) | 1;
        server.tickets().insert(ticket, sender);
        Self { server, ticket, requests }
    }

    fn next(&self, control: &mut Control) -> Result<CmId> {
        let began = Instant::now();
        loop {
            if let Ok(id) = self.requests.recv_timeout(Duration::from_millis(50)) {
                return Ok(id);
            }
            if let Some(message) = control.try_recv()? {
                return Err(message.instead_of("a connection"));
            }
            ensure!(began.elapsed() < control.timeout, "the client connected no queue pair in {:?}", control.timeout);
        }
    }
}

impl Drop for TicketQueue<'_> {
    fn drop(&mut self) {
        self.server.tickets().remove(&self.ticket);
    }
}
