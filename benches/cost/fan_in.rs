//! The cost of a completion when one queue pair reports to the queue, when 64 do, and when a thousand do.

use rdma_verbs::{Access, Bufs, CmId, Cq, Pd, Qp, Result};

use crate::safe::reap;
use crate::{DEPTH, ROUNDS, SIZE, connect, settle};

const MANY: usize = 1000;

#[inline(never)]
fn cost_poll_one_qp(cq: &mut Cq, free: &mut Bufs) -> Result<()> {
    std::hint::black_box(1);
    reap(cq, free, DEPTH)
}

#[inline(never)]
fn cost_poll_sixty_four_qps(cq: &mut Cq, free: &mut Bufs) -> Result<()> {
    std::hint::black_box(DEPTH);
    reap(cq, free, DEPTH)
}

#[inline(never)]
fn cost_poll_thousand_qps(cq: &mut Cq, free: &mut Bufs) -> Result<()> {
    std::hint::black_box(MANY);
    reap(cq, free, DEPTH)
}

/// Spreads the WRITEs of all rounds over `count` queue pairs, so that with many no two come from the same.
fn measure(
    listener: &CmId,
    pd: &Pd,
    (count, direct): (usize, bool),
    poll: fn(&mut Cq, &mut Bufs) -> Result<()>,
) -> Result<()> {
    let (depth, context) = (DEPTH.div_ceil(count) as u32, pd.context());
    let cq = context.cq((DEPTH + MANY) as u32);
    let (mut cq, idle) = (if direct { cq.direct() } else { cq }.build()?, context.cq(1).no_channel().build()?);
    let mut connections: Vec<(Qp, Qp, [CmId; 2])> = Vec::new();
    for _ in 0..count {
        let sender = pd.qp().send_depth(depth).recv_depth(0).build(&cq, &cq)?;
        let receiver = pd.qp().send_depth(0).recv_depth(0).build(&idle, &idle)?;
        let ids = connect(listener, &sender, &receiver)?;
        connections.push((sender, receiver, ids));
    }
    let (target, mut free) = (
        pd.alloc_shared(SIZE, Access::REMOTE_WRITE)?,
        pd.alloc(DEPTH * SIZE)?.into_bufs(SIZE)?.into_iter().collect::<Bufs>(),
    );
    for round in 0..ROUNDS {
        for (n, buf) in free.by_ref().enumerate() {
            connections[(round * DEPTH + n) % count].0.write(buf, target.remote(), 0)?;
        }
        settle();
        poll(&mut cq, &mut free)?;
    }
    Ok(())
}

pub fn run(listener: &CmId, pd: &Pd, direct: bool) -> Result<()> {
    measure(listener, pd, (1, direct), cost_poll_one_qp)?;
    measure(listener, pd, (DEPTH, direct), cost_poll_sixty_four_qps)?;
    measure(listener, pd, (MANY, direct), cost_poll_thousand_qps)
}
