//! Makes a test's queue pairs and connects them.

use anyhow::Result;
use rdma_verbs::{CmId, Connected, Endpoint, Mtu, Qp, QpBuilder, QpControl, Transport};

use crate::control::{Control, Message};
use crate::engine::{Events, Pair, Rig, Role};
use crate::site::Site;
use crate::spec::{self, Op};

fn builder(site: &Site, rig: &Rig) -> QpBuilder {
    let (plan, spec) = (rig.plan, rig.plan.spec);
    site.pd
        .qp()
        .port(site.port.number)
        .send_depth(plan.sends())
        .recv_depth(plan.receives().max(1))
        .max_send_sge(if plan.posts { spec.segments } else { 1 })
        .max_recv_sge(if plan.peer_posts && spec.op == Op::Send { spec.segments } else { 1 })
        .max_inline(if plan.posts && spec.inline { spec.size as usize } else { 0 })
        .read_depth(site.context().capabilities().max_read_depth)
}

fn build<T: Transport>(builder: &QpBuilder<T>, events: &Events) -> Result<Qp<T>> {
    Ok(match events {
        Events::Plain(cq) => builder.build(cq, cq),
        Events::Stamped(cq) => builder.build(cq, cq),
    }?)
}

/// `connect` connects one queue pair. The identifiers must outlive the test.
pub fn through_rdma_cm(site: &Site, rig: &mut Rig, mut connect: impl FnMut(&Qp) -> Result<CmId>) -> Result<Vec<CmId>> {
    let (builder, mut ids) = (builder(site, rig), Vec::new());
    for _ in 0..rig.plan.spec.qps {
        let qp = build(&builder, &rig.events)?;
        ids.push(connect(&qp)?);
        rig.add(Pair::Rc(qp))?;
    }
    Ok(ids)
}

/// Swaps each queue pair's details over the control connection.
pub fn by_hand(site: &Site, rig: &mut Rig, control: &mut Control, mtu: u32) -> Result<()> {
    let mtu = Mtu::from_bytes(mtu as usize)?;
    for _ in 0..rig.plan.spec.qps {
        let builder = builder(site, rig).mtu(mtu).gid_index(site.gid_index()?);
        let pair = match rig.plan.spec.transport {
            spec::Transport::Rc => Pair::Rc(connected(&builder, rig, control)?),
            spec::Transport::Uc => Pair::Uc(connected(&builder.unreliable(), rig, control)?),
            spec::Transport::Ud => {
                let qp = build(&builder.datagram(), &rig.events)?;
                let peer = swap(&qp, rig.plan.role, control)?;
                let to = qp.destination(&site.pd.create_ah(&qp.path_to(&peer)?)?, peer.qp_num, qp.qkey())?;
                Pair::Ud(qp, to)
            }
        };
        rig.add(pair)?;
    }
    Ok(())
}

fn connected<T: Connected>(builder: &QpBuilder<T>, rig: &Rig, control: &mut Control) -> Result<Qp<T>> {
    let qp = build(builder, &rig.events)?;
    qp.connect(&swap(&qp, rig.plan.role, control)?)?;
    Ok(qp)
}

/// The client speaks first, and the server answers.
fn swap<T: Transport>(qp: &QpControl<T>, role: Role, control: &mut Control) -> Result<Endpoint> {
    let ours = Message::Endpoint(qp.endpoint()?.to_bytes().into());
    if role == Role::Client {
        control.send(&ours)?;
    }
    let theirs = match control.recv()? {
        Message::Endpoint(bytes) => Endpoint::from_bytes(&bytes)?,
        other => return Err(other.instead_of("Endpoint")),
    };
    if role == Role::Server {
        control.send(&ours)?;
    }
    Ok(theirs)
}
