//! The safe API. Buffers are taken from a free list and put back.

use rdma_verbs::{Access, Bufs, CmId, Cq, Pd, Qp, RemoteSlice, Request, Result};

use crate::{BATCH, DEPTH, ROUNDS, SIZE, builder, connect, settle};

struct End {
    qp: Qp,
    send_cq: Cq,
    recv_cq: Cq,
    free: Bufs,
}

impl End {
    fn new(pd: &Pd) -> Result<Self> {
        let cq = pd.context().cq(2 * DEPTH as u32);
        let (send_cq, recv_cq) = (cq.build()?, cq.build()?);
        let qp = builder(pd).build(&send_cq, &recv_cq)?;
        Ok(Self { qp, send_cq, recv_cq, free: pd.alloc(DEPTH * SIZE)?.into_bufs(SIZE)?.into_iter().collect() })
    }
}

#[inline(never)]
fn cost_post_recv(qp: &mut Qp, free: &mut Bufs) -> Result<()> {
    for (buf, token) in free.zip(0..) {
        qp.recv(buf, token)?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_send(qp: &mut Qp, free: &mut Bufs) -> Result<()> {
    for (buf, token) in free.zip(0..) {
        qp.send(buf, token)?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_write_batch(qp: &mut Qp, free: &mut Bufs, remote: RemoteSlice) -> Result<()> {
    let mut write = || Request::write(free.next().expect("a free buffer"), remote);
    for token in 0..(DEPTH / BATCH) as u64 {
        qp.batch(|batch| {
            for _ in 1..BATCH {
                batch.push(write().signalled(false))?;
            }
            batch.push(write().token(token))
        })?;
    }
    Ok(())
}

/// Polls for `expected` completions.
#[inline(always)]
pub fn reap(cq: &mut Cq, free: &mut Bufs, mut expected: usize) -> Result<()> {
    while expected > 0 {
        let batch = cq.poll()?;
        assert!(!batch.is_empty(), "the completions were not ready");
        for done in batch {
            done.status()?;
            free.put(done.into_bufs());
            expected -= 1;
        }
    }
    Ok(())
}

/// Declares functions that the compiler cannot merge into one, though they do the same.
macro_rules! reapers {
    ($($name:ident: $count:expr),*) => {$(
        #[inline(never)]
        fn $name(cq: &mut Cq, free: &mut Bufs) -> Result<()> {
            std::hint::black_box(stringify!($name));
            reap(cq, free, $count)
        }
    )*};
}

reapers!(cost_poll_send: DEPTH, cost_poll_recv: DEPTH, cost_poll_write_batch: DEPTH / BATCH);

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
