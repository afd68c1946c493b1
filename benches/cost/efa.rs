//! The work of `benches/efa.c`: SRD through the safe API. Buffers are taken from a free list and put back.

use rdma_verbs::{Access, Bufs, Cq, Destination, Device, Pd, Qp, RemoteSlice, Request, Result, Scalable};

use crate::safe::reap;
use crate::{BATCH, DEPTH, ROUNDS, SIZE, builder, settle};

#[inline(never)]
fn cost_post_recv(qp: &mut Qp<Scalable>, free: &mut Bufs) -> Result<()> {
    for (buf, token) in free.zip(0..) {
        qp.recv(buf, token)?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_send(qp: &mut Qp<Scalable>, free: &mut Bufs, peer: &Destination) -> Result<()> {
    for (buf, token) in free.zip(0..) {
        qp.send_to(buf, peer, token)?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_read_batch(qp: &mut Qp<Scalable>, free: &mut Bufs, peer: &Destination, from: RemoteSlice) -> Result<()> {
    for _ in 0..DEPTH / BATCH {
        qp.batch(|batch| {
            for token in 0..BATCH as u64 {
                batch.push(Request::read(free.next().expect("a free buffer"), from).to(peer).token(token))?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Declares functions that the compiler cannot merge into one, though they do the same.
macro_rules! reapers {
    ($($name:ident),*) => {$(
        #[inline(never)]
        fn $name(cq: &mut Cq, free: &mut Bufs) -> Result<()> {
            std::hint::black_box(concat!("efa ", stringify!($name)));
            reap(cq, free, DEPTH)
        }
    )*};
}

reapers!(cost_poll_send, cost_poll_recv, cost_poll_read_batch);

fn end(pd: &Pd, direct: bool) -> Result<(Qp<Scalable>, [Cq; 2], Bufs)> {
    let cq = pd.context().cq(2 * DEPTH as u32).no_channel();
    let cq = if direct { cq.direct() } else { cq };
    let cqs = [cq.build()?, cq.build()?];
    let free = pd.alloc(DEPTH * SIZE)?.into_bufs(SIZE)?.into_iter().collect();
    Ok((builder(pd).scalable().build(&cqs[0], &cqs[1])?, cqs, free))
}

pub fn run(direct: bool) -> Result<()> {
    let pd = Device::list()?[0].open()?.alloc_pd()?;
    let (mut sender, [mut sends, _idle], mut outgoing) = end(&pd, direct)?;
    let (mut receiver, [_unused, mut receives], mut incoming) = end(&pd, direct)?;
    if direct && !sends.is_direct() {
        return Ok(());
    }
    let (peer, source) = (sender.destination_of(&receiver.endpoint()?)?, pd.alloc_shared(SIZE, Access::REMOTE_READ)?);
    for _ in 0..ROUNDS {
        cost_post_recv(&mut receiver, &mut incoming)?;
        cost_post_send(&mut sender, &mut outgoing, &peer)?;
        settle();
        cost_poll_send(&mut sends, &mut outgoing)?;
        cost_poll_recv(&mut receives, &mut incoming)?;
        cost_post_read_batch(&mut sender, &mut outgoing, &peer, source.remote())?;
        settle();
        cost_poll_read_batch(&mut sends, &mut outgoing)?;
    }
    Ok(())
}
