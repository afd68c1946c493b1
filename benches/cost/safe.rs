//! The safe API, on the provider's path or the direct one. Buffers are taken from a free list and put back.

use rdma_verbs::{Access, Attached, Bufs, CmId, Cq, Pd, Qp, RemoteSlice, Request, Result, Shared};

use crate::{BATCH, DEPTH, ROUNDS, SIZE, builder, connect, settle};

struct End {
    qp: Qp,
    send_cq: Cq,
    recv_cq: Cq,
    free: Bufs,
}

impl End {
    /// An end for messages of this many `segments`.
    fn new(pd: &Pd, direct: bool, segments: u32) -> Result<Self> {
        let cq = pd.context().cq(2 * DEPTH as u32);
        let cq = if direct { cq.direct() } else { cq };
        let (send_cq, recv_cq) = (cq.build()?, cq.build()?);
        let qp = builder(pd).max_send_sge(segments).max_recv_sge(segments).build(&send_cq, &recv_cq)?;
        let free = pd.alloc(DEPTH * SIZE)?.into_bufs(SIZE / segments as usize)?.into_iter().collect();
        Ok(Self { qp, send_cq, recv_cq, free })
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

#[inline(never)]
fn cost_post_span_recv(qp: &mut Qp, region: &Attached<Shared>) -> Result<()> {
    for n in 0..DEPTH {
        qp.recv(region.span(n * SIZE..(n + 1) * SIZE)?, n as u64)?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_span_send(qp: &mut Qp, region: &Attached<Shared>) -> Result<()> {
    for n in 0..DEPTH {
        qp.send(region.span(n * SIZE..(n + 1) * SIZE)?, n as u64)?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_span_batch(qp: &mut Qp, region: &Attached<Shared>, remote: RemoteSlice) -> Result<()> {
    for first in (0..DEPTH).step_by(BATCH) {
        let write = |n: usize| region.span(n * SIZE..(n + 1) * SIZE).map(|span| Request::write(span, remote));
        qp.batch(|batch| {
            for n in first + 1..first + BATCH {
                batch.push(write(n)?.signalled(false))?;
            }
            batch.push(write(first)?.token(first as u64))
        })?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_pair_recv(qp: &mut Qp, free: &mut Bufs) -> Result<()> {
    while let (Some(head), Some(body)) = (free.next(), free.next()) {
        qp.recv([head, body], 0)?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_pair_send(qp: &mut Qp, free: &mut Bufs) -> Result<()> {
    while let (Some(head), Some(body)) = (free.next(), free.next()) {
        qp.send([head, body], 0)?;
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
reapers!(cost_poll_span_send: DEPTH, cost_poll_span_recv: DEPTH, cost_poll_span_batch: DEPTH / BATCH);
reapers!(cost_poll_pair_send: DEPTH, cost_poll_pair_recv: DEPTH);

#[inline(never)]
fn cost_poll_empty(cq: &mut Cq) -> Result<()> {
    for _ in 0..DEPTH {
        assert!(cq.poll()?.is_empty());
    }
    Ok(())
}

pub fn run(listener: &CmId, pd: &Pd, direct: bool) -> Result<()> {
    let end = |segments| End::new(pd, direct, segments);
    let [mut sender, mut receiver, mut span_sender, mut span_receiver] = [end(1)?, end(1)?, end(1)?, end(1)?];
    let [mut pair_sender, mut pair_receiver] = [end(2)?, end(2)?];
    let _ids = [
        connect(listener, &sender.qp, &receiver.qp)?,
        connect(listener, &span_sender.qp, &span_receiver.qp)?,
        connect(listener, &pair_sender.qp, &pair_receiver.qp)?,
    ];
    let target = pd.alloc_shared(SIZE, Access::REMOTE_WRITE)?;
    let region = |end: &End| end.qp.attach(&pd.alloc_shared(DEPTH * SIZE, Access::empty())?);
    let (source, sink) = (region(&span_sender)?, region(&span_receiver)?);
    for _ in 0..ROUNDS {
        cost_post_recv(&mut receiver.qp, &mut receiver.free)?;
        cost_post_send(&mut sender.qp, &mut sender.free)?;
        cost_post_span_recv(&mut span_receiver.qp, &sink)?;
        cost_post_span_send(&mut span_sender.qp, &source)?;
        cost_post_pair_recv(&mut pair_receiver.qp, &mut pair_receiver.free)?;
        cost_post_pair_send(&mut pair_sender.qp, &mut pair_sender.free)?;
        settle();
        cost_poll_send(&mut sender.send_cq, &mut sender.free)?;
        cost_poll_recv(&mut receiver.recv_cq, &mut receiver.free)?;
        cost_poll_span_send(&mut span_sender.send_cq, &mut span_sender.free)?;
        cost_poll_span_recv(&mut span_receiver.recv_cq, &mut span_receiver.free)?;
        cost_poll_pair_send(&mut pair_sender.send_cq, &mut pair_sender.free)?;
        cost_poll_pair_recv(&mut pair_receiver.recv_cq, &mut pair_receiver.free)?;
        cost_post_write_batch(&mut sender.qp, &mut sender.free, target.remote())?;
        cost_post_span_batch(&mut span_sender.qp, &source, target.remote())?;
        settle();
        cost_poll_write_batch(&mut sender.send_cq, &mut sender.free)?;
        cost_poll_span_batch(&mut span_sender.send_cq, &mut span_sender.free)?;
        cost_poll_empty(&mut sender.send_cq)?;
    }
    Ok(())
}
