//! One client, from its greeting to its last test.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rdma_verbs::{CmId, Pd};

use super::{Server, Visitor};
use crate::control::{Control, Message, Offer, RdmaWire, TcpWire};
use crate::cpu::Pinned;
use crate::engine::{Observer, Plan, Rig, Role};
use crate::site::{GidChoice, Site};
use crate::spec::{Spec, Transport};
use crate::{tally, units, wiring};

/// Returns the number of tests that it ran.
pub fn serve(server: &Server, visitor: Visitor, peer: SocketAddr) -> Result<u64> {
    let timeout = server.settings.timeout;
    let (mut control, local, port) = match visitor {
        Visitor::Tcp(stream) => {
            let local = stream.local_addr()?;
            (Control::new(TcpWire::accepted(stream)?, timeout), local, None)
        }
        Visitor::RdmaCm(id) => {
            let (local, pd, port) =
                (id.local_addr().context("the request has no address")?, id.context()?.alloc_pd()?, id.port());
            (Control::new(RdmaWire::accept(id, &pd, timeout)?, timeout), local, Some((pd, port)))
        }
    };
    converse(server, &mut control, peer, local.ip(), port).map_err(|error| control.fail(error))
}

/// `port` is the one that rdma_cm chose, if it did.
fn converse(
    server: &Server,
    control: &mut Control,
    peer: SocketAddr,
    near: IpAddr,
    port: Option<(Pd, u8)>,
) -> Result<u64> {
    let wishes = match control.recv()? {
        Message::Hello(wishes) => wishes,
        other => return Err(other.instead_of("Hello")),
    };
    let _pinned = wishes.cpu.map(Pinned::to).transpose()?;
    let choice = GidChoice { index: wishes.gid_index, like: wishes.like, near, far: peer.ip() };
    let site = match port {
        Some((pd, port)) => Site::new(pd, port, choice)?,
        None => Site::beside_tcp(wishes.device.as_deref(), choice)?,
    };
    let (device, mtu) = (site.context().name().to_owned(), site.port.mtu.bytes() as u32);
    let max_inline = site.inline_up_to(wishes.inline)?;
    control.send(&Message::Welcome(Offer { device, mtu, max_inline }))?;
    let mut tests = 0;
    loop {
        match control.recv_patiently()? {
            Message::Setup { spec, by_hand } => test(server, &site, control, peer, spec, by_hand)?,
            Message::Bye => return Ok(tests),
            other => return Err(other.instead_of("Setup")),
        }
        control.send(&Message::Finish)?;
        tests += 1;
    }
}

fn test(
    server: &Server,
    site: &Site,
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
    let mut rig = Rig::new(&site.pd, plan)?;
    let door = Door::open(server);
    control.send(&Message::Ready { ticket: door.ticket })?;
    match control.recv_patiently()? {
        Message::Ready { .. } => {}
        other => return Err(other.instead_of("Ready")),
    }
    let _ids = match by_hand {
        Some(mtu) => wiring::by_hand(site, &mut rig, control, mtu).map(|()| Vec::new())?,
        None => wiring::through_rdma_cm(site, &mut rig, |qp| {
            let id = door.next(control)?;
            id.accept(qp, &[], control.timeout)?;
            Ok(id)
        })?,
    };
    drop(door);

    let mut engine = rig.start(control)?;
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
struct Door<'a> {
    server: &'a Server,
    ticket: u64,
    requests: Receiver<CmId>,
}

impl<'a> Door<'a> {
    fn open(server: &'a Server) -> Self {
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

impl Drop for Door<'_> {
    fn drop(&mut self) {
        self.server.tickets().remove(&self.ticket);
    }
}
