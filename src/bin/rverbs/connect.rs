//! Makes a test's queue pairs and connects them.

use anyhow::Result;
use rdma_verbs::cm::CmId;
use rdma_verbs::device::Mtu;
use rdma_verbs::qp::{Endpoint, Qp, QpBuilder, QpControl};
use rdma_verbs::request::{Connected, Transport};

use crate::control::{Control, Message};
use crate::engine::{AnyCq, AnyQp, Role, TestResources};
use crate::local_port::LocalPort;
use crate::spec::{self, Op};

fn builder(local_port: &LocalPort, resources: &TestResources) -> QpBuilder {
    let (plan, spec) = (resources.plan, resources.plan.spec);
    local_port
        .pd
        .qp()
        .port(local_port.port.number)
        .send_depth(plan.sends())
        .recv_depth(plan.receives().max(1))
        .max_send_sge(if plan.posts { spec.segments } else { 1 })
        .max_recv_sge(if plan.peer_posts && spec.op == Op::Send { spec.segments } else { 1 })
        .max_inline(if plan.posts && spec.inline { spec.size as usize } else { 0 })
        .read_depth(local_port.context().capabilities().max_read_depth)
}

fn build<T: Transport>(builder: &QpBuilder<T>, events: &AnyCq) -> Result<Qp<T>> {
    Ok(match events {
        AnyCq::Plain(cq) => builder.build(cq, cq),
        AnyCq::Stamped(cq) => builder.build(cq, cq),
    }?)
}

/// `connect` connects one queue pair. The identifiers must outlive the test.
pub fn through_rdma_cm(
    local_port: &LocalPort,
    resources: &mut TestResources,
    mut connect: impl FnMut(&Qp) -> Result<CmId>,
) -> Result<Vec<CmId>> {
    let (builder, mut ids) = (builder(local_port, resources), Vec::new());
    for _ in 0..resources.plan.spec.qps {
        let qp = build(&builder, &resources.events)?;
        ids.push(connect(&qp)?);
        resources.add(AnyQp::Rc(qp))?;
    }
    Ok(ids)
}

/// Swaps each queue pair's details over the control connection.
pub fn by_hand(local_port: &LocalPort, resources: &mut TestResources, control: &mut Control, mtu: u32) -> Result<()> {
    let mtu = Mtu::from_bytes(mtu as usize)?;
    for _ in 0..resources.plan.spec.qps {
        let builder = builder(local_port, resources).mtu(mtu).gid_index(local_port.gid_index()?);
        let pair = match resources.plan.spec.transport {
            spec::Transport::Rc => AnyQp::Rc(connected(&builder, resources, control)?),
            spec::Transport::Uc => AnyQp::Uc(connected(&builder.unreliable(), resources, control)?),
            spec::Transport::Ud => {
                let qp = build(&builder.datagram(), &resources.events)?;
                let peer = swap(&qp, resources.plan.role, control)?;
                let to = qp.destination(&local_port.pd.create_ah(&qp.path_to(&peer)?)?, peer.qp_num, qp.qkey())?;
                AnyQp::Ud(qp, to)
            }
            spec::Transport::Srd => {
                let qp = build(&builder.scalable(), &resources.events)?;
                let to = qp.destination_of(&swap(&qp, resources.plan.role, control)?)?;
                AnyQp::Srd(qp, to)
            }
        };
        resources.add(pair)?;
    }
    Ok(())
}

fn connected<T: Connected>(builder: &QpBuilder<T>, resources: &TestResources, control: &mut Control) -> Result<Qp<T>> {
    let qp = build(builder, &resources.events)?;
    qp.connect(&swap(&qp, resources.plan.role, control)?)?;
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
