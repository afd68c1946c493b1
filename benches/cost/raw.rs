//! `unsafe` posting and polling, with every field written as in C.

use std::mem::MaybeUninit;
use std::ptr::null_mut;

use rdma_verbs::{Access, CmId, Pd, RawCq, RawQp, Result, sys};

use crate::{BATCH, DEPTH, ROUNDS, SIZE, builder, connect, settle};

const RECV_AT: usize = 4096;
const WRITE_AT: usize = 8192;
const MEMORY: usize = 16384;

/// A region that only the device touches, and that outlives the queue pairs.
#[derive(Clone, Copy)]
struct Memory {
    addr: u64,
    lkey: u32,
    rkey: u32,
}

impl Memory {
    fn sge(self, offset: usize) -> sys::ibv_sge {
        sys::ibv_sge { addr: self.addr + offset as u64, length: SIZE as u32, lkey: self.lkey }
    }
}

#[inline(never)]
fn cost_post_recv(qp: &RawQp, memory: Memory) -> Result<()> {
    for n in 0..DEPTH {
        let mut sge = memory.sge(RECV_AT + n * SIZE);
        let mut wr = sys::ibv_recv_wr { wr_id: n as u64, next: null_mut(), sg_list: &mut sge, num_sge: 1 };
        // SAFETY: the request is whole, and names `memory`.
        unsafe { qp.post_recv(&mut wr) }?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_send(qp: &RawQp, memory: Memory) -> Result<()> {
    for n in 0..DEPTH {
        let mut sge = memory.sge(n * SIZE);
        let mut wr = sys::ibv_send_wr {
            wr_id: n as u64,
            sg_list: &mut sge,
            num_sge: 1,
            opcode: sys::IBV_WR_SEND,
            send_flags: sys::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        // SAFETY: the request is whole, and names `memory`.
        unsafe { qp.post_send(&mut wr) }?;
    }
    Ok(())
}

#[inline(never)]
fn cost_post_write_batch(qp: &RawQp, memory: Memory, wrs: &mut [sys::ibv_send_wr; BATCH]) -> Result<()> {
    let (mut sges, wrs) = ([MaybeUninit::uninit(); BATCH], wrs.as_mut_ptr());
    for first in (0..DEPTH).step_by(BATCH) {
        for (n, sge) in sges.iter_mut().enumerate() {
            // SAFETY: there are `BATCH` requests.
            let wr = unsafe { &mut *wrs.add(n) };
            (wr.wr_id, wr.sg_list) = ((first + n) as u64, sge.write(memory.sge((first + n) * SIZE)));
            (wr.num_sge, wr.opcode) = (1, sys::IBV_WR_RDMA_WRITE);
            (wr.send_flags, wr.next) = (0, wrs.wrapping_add(n + 1));
            (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) = (memory.addr + WRITE_AT as u64, memory.rkey);
        }
        // SAFETY: the list is whole once its end is marked, and names `memory`.
        unsafe {
            ((*wrs.add(BATCH - 1)).send_flags, (*wrs.add(BATCH - 1)).next) = (sys::IBV_SEND_SIGNALED, null_mut());
            qp.post_send(wrs)?;
        }
    }
    Ok(())
}

#[inline(always)]
fn reap(cq: &RawCq, mut expected: usize) -> Result<()> {
    let mut wcs = [MaybeUninit::uninit(); BATCH];
    while expected > 0 {
        // SAFETY: only the status is read, which every provider writes.
        unsafe {
            let ready = cq.poll(&mut wcs)?;
            assert!(!ready.is_empty() && ready.iter().all(|wc| (*wc.as_ptr()).status == sys::IBV_WC_SUCCESS));
            expected -= ready.len();
        }
    }
    Ok(())
}

/// Declares functions that the compiler cannot merge into one, though they do the same.
macro_rules! reapers {
    ($($name:ident: $count:expr),*) => {$(
        #[inline(never)]
        fn $name(cq: &RawCq) -> Result<()> {
            std::hint::black_box(stringify!($name));
            reap(cq, $count)
        }
    )*};
}

reapers!(cost_poll_send: DEPTH, cost_poll_recv: DEPTH, cost_poll_write_batch: DEPTH / BATCH);

#[inline(never)]
fn cost_poll_empty(cq: &RawCq) -> Result<()> {
    let mut wcs = [MaybeUninit::uninit(); BATCH];
    for _ in 0..DEPTH {
        // SAFETY: no entry is read.
        assert!(unsafe { cq.poll(&mut wcs) }?.is_empty());
    }
    Ok(())
}

pub fn run(listener: &CmId, pd: &Pd) -> Result<()> {
    let region = pd.alloc_shared(MEMORY, Access::REMOTE_WRITE)?;
    // SAFETY: the region is alive.
    let lkey = unsafe { (*region.as_raw()).lkey };
    let memory = Memory { addr: region.remote().addr(), lkey, rkey: region.remote().rkey() };
    let cq = pd.context().cq(2 * DEPTH as u32);
    let (send_cq, recv_cq) = (cq.build_raw()?, cq.build_raw()?);
    let (sender, receiver) = (builder(pd).build_raw(&send_cq, &recv_cq)?, builder(pd).build_raw(&send_cq, &recv_cq)?);
    let _ids = connect(listener, &sender, &receiver)?;
    let mut wrs = [sys::ibv_send_wr::default(); BATCH];
    for _ in 0..ROUNDS {
        cost_post_recv(&receiver, memory)?;
        cost_post_send(&sender, memory)?;
        settle();
        cost_poll_send(&send_cq)?;
        cost_poll_recv(&recv_cq)?;
        cost_post_write_batch(&sender, memory, &mut wrs)?;
        settle();
        cost_poll_write_batch(&send_cq)?;
        cost_poll_empty(&send_cq)?;
    }
    Ok(())
}
