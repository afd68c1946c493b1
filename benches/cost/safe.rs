//! The safe API. Buffers are taken from a free list and put back.

use rdma_verbs::{Access, Buf, CmId, Cq, Pd, Qp, RemoteSlice, Request, Result};

use crate::{BATCH, DEPTH, ROUNDS, SIZE, builder, connect, settle};

struct End {
    qp: Qp,
    send_cq: Cq,
    recv_cq: Cq,
    free: Vec<Buf>,
}

impl End {
    fn new(pd: &Pd) -> Result<Self> {
        let cq = pd.context().cq(2 * DEPTH as u32);
        let (send_cq, recv_cq) = (cq.build()?, cq.build()?);
        let qp = builder(pd).build(&send_cq, &recv_cq)?;
        Ok(Self { qp, send_cq, recv_cq, free: pd.alloc(DEPTH * SIZE)?.into_bufs(SIZE)? })
    }
}

#[inline(always)]
fn take(free: &mut Vec<Buf>, count: usize) -> impl Iterator<Item = Buf> {
    free.drain(free.len() - count..)
}

#[inline(never)]
fn cost_post_recv(qp: &mut Qp, free: &mut Vec<Buf>) -> Result<()> {
    for (token, buf) in (0..).zip(take(free, DEPTH)) {
        qp.recv(buf, token)?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_send(qp: &mut Qp, free: &mut Vec<Buf>) -> Result<()> {
    for (token, buf) in (0..).zip(take(free, DEPTH)) {
        qp.send(buf, token)?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_write_batch(qp: &mut Qp, free: &mut Vec<Buf>, remote: RemoteSlice) -> Result<()> {
    for first in (0..DEPTH as u64).step_by(BATCH) {
        let last = first + BATCH as u64 - 1;
        qp.batch(|batch| {
            for (token, buf) in (first..).zip(take(free, BATCH)) {
                batch.push(Request::write(buf, remote).token(token).signalled(token == last))?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Polls until `free` has `count` buffers.
#[inline(always)]
pub fn reap(cq: &mut Cq, free: &mut Vec<Buf>, count: usize) -> Result<()> {
    while free.len() < count {
        let batch = cq.poll()?;
        assert!(!batch.is_empty(), "the completions were not ready");
        for done in batch {
            done.status()?;
            free.extend(done.into_bufs());
        }
    }
    Ok(())
}

/// Declares functions that the compiler cannot merge into one, though they do the same.
macro_rules! reapers {
    ($($name:ident)*) => {$(
        #[inline(never)]
        fn $name(cq: &mut Cq, free: &mut Vec<Buf>) -> Result<()> {
            std::hint::black_box(stringify!($name));
            reap(cq, free, DEPTH)
        }
    )*};
}

reapers!(cost_poll_send cost_poll_recv cost_poll_write_batch);

#[inline(never)]
fn cost_poll_empty(cq: &mut Cq) -> Result<()> {
    for _ in 0..DEPTH {
        assert!(cq.poll()?.is_empty());
    }
    Ok(())
}

pub fn run(listener: &CmId, pd: &Pd) -> Result<()> {
    let (mut sender, mut receiver) = (End::new(pd)?, End::new(pd)?);
    let _ids = connect(listener, &sender.qp, &receiver.qp)?;
    let target = pd.alloc_shared(SIZE, Access::REMOTE_WRITE)?;
    for _ in 0..ROUNDS {
        cost_post_recv(&mut receiver.qp, &mut receiver.free)?;
        cost_post_send(&mut sender.qp, &mut sender.free)?;
        settle();
        cost_poll_send(&mut sender.send_cq, &mut sender.free)?;
        cost_poll_recv(&mut receiver.recv_cq, &mut receiver.free)?;
        cost_post_write_batch(&mut sender.qp, &mut sender.free, target.remote())?;
        settle();
        cost_poll_write_batch(&mut sender.send_cq, &mut sender.free)?;
        cost_poll_empty(&mut sender.send_cq)?;
    }
    Ok(())
}
