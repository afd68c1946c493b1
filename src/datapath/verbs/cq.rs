//! Polling through the provider.

use std::mem::offset_of;

use crate::completion::{Cqe, Extras};
use crate::datapath::handle::CqHandle;
use crate::sys::{self, ibv_wc};

/// Fills up to so many entries from a queue, and returns how many, or a negative code.
pub(in crate::datapath) type PollFn = unsafe extern "C" fn(*mut sys::ibv_cq, i32, *mut ibv_wc) -> i32;

macro_rules! same_layout {
    ($($ours:ident: $theirs:ident),*) => {
        const _: () = assert!(size_of::<Cqe>() == size_of::<ibv_wc>() && align_of::<Cqe>() == align_of::<ibv_wc>());
        $(const _: () = assert!(offset_of!(Cqe, $ours) == offset_of!(ibv_wc, $theirs));)*
    };
}

same_layout! {
    id: wr_id, status: status, opcode: opcode, vendor_error: vendor_err, len: byte_len, word: __bindgen_anon_1,
    qp_num: qp_num, source_qp: src_qp, flags: wc_flags, pkey_index: pkey_index, lid: slid, service_level: sl,
    path_bits: dlid_path_bits
}

/// A completion queue with its provider's function. Whoever has one keeps the queue alive.
#[derive(Clone, Copy)]
pub(crate) struct ProviderCq {
    pub(in crate::datapath) cq: *mut sys::ibv_cq,
    pub(in crate::datapath) poll: PollFn,
}

// SAFETY: rdma-core's objects may be used from any thread, and the pointer is followed only by `unsafe` methods.
unsafe impl Send for ProviderCq {}
// SAFETY: as for `Send`.
unsafe impl Sync for ProviderCq {}

impl ProviderCq {
    pub(crate) fn new(handle: &CqHandle) -> Self {
        // SAFETY: the table is filled when the context is opened, with a stub for what the provider lacks.
        let poll = unsafe { (*handle.context().as_raw()).ops.poll_cq }.unwrap_or(sys::ibv_poll_cq);
        Self { cq: handle.raw.get(), poll }
    }

    /// # Safety
    /// As for ibv_poll_cq(3).
    #[inline(always)]
    pub(crate) unsafe fn poll_into(&self, room: i32, entries: *mut ibv_wc) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { (self.poll)(self.cq, room, entries) }
    }

    /// Polls once, and returns the count or an error number. An extended queue fills `extras` too.
    ///
    /// # Safety
    /// `handle` is this queue's, and no other thread polls it.
    pub(in crate::datapath) unsafe fn read(
        &self,
        handle: &CqHandle,
        entries: &mut [Cqe],
        extras: &mut [Extras],
    ) -> Result<usize, i32> {
        let (cq, one_at_a_time) = (self.cq.cast::<sys::ibv_cq_ex>(), handle.context().quirks().broken_next_poll);
        let (mut count, mut started, mut code) = (0, false, 0);
        // SAFETY: the caller's promise, and a `Cqe` is laid out as an `ibv_wc`. The rest is the sequence of
        // ibv_create_cq_ex(3): `end_poll` follows exactly each `start_poll` that succeeded.
        unsafe {
            let Some(fields) = handle.extended() else {
                let found = self.poll_into(entries.len() as i32, entries.as_mut_ptr().cast());
                return usize::try_from(found).map_err(|_| found.saturating_abs());
            };
            for (entry, extras) in entries.iter_mut().zip(extras) {
                code = if started { sys::ibv_next_poll(cq) } else { sys::ibv_start_poll(cq, &mut Default::default()) };
                if code != 0 {
                    break;
                }
                (*entry, *extras) = read_extended(cq, fields);
                (count, started) = (count + 1, !one_at_a_time);
                if one_at_a_time {
                    sys::ibv_end_poll(cq);
                }
            }
            if started {
                sys::ibv_end_poll(cq);
            }
        }
        if count > 0 || code == libc::ENOENT { Ok(count) } else { Err(code.saturating_abs()) }
    }
}

/// # Safety
/// `cq` was created with these `fields`, and stands on a completion.
unsafe fn read_extended(cq: *mut sys::ibv_cq_ex, fields: u32) -> (Cqe, Extras) {
    let (has, mut extras) = (|field: u32| fields & field != 0, Extras::default());
    // SAFETY: the caller's promise. Only a successful completion is asked for more than a failed one defines.
    unsafe {
        let (id, status, qp_num) = ((*cq).wr_id, (*cq).status, sys::ibv_wc_read_qp_num(cq));
        let mut entry = Cqe { id, status, qp_num, ..Cqe::default() };
        if status != sys::IBV_WC_SUCCESS {
            return (Cqe { vendor_error: sys::ibv_wc_read_vendor_err(cq), ..entry }, extras);
        }
        entry.opcode = sys::ibv_wc_read_opcode(cq);
        if entry.opcode & sys::IBV_WC_RECV != 0 {
            (entry.len, entry.flags) = (sys::ibv_wc_read_byte_len(cq), sys::ibv_wc_read_wc_flags(cq));
            (entry.word, entry.source_qp) = (sys::ibv_wc_read_imm_data(cq), sys::ibv_wc_read_src_qp(cq));
            entry.path_bits = sys::ibv_wc_read_dlid_path_bits(cq);
            if has(sys::IBV_WC_EX_WITH_SLID) {
                (entry.lid, entry.service_level) = (sys::ibv_wc_read_slid(cq) as u16, sys::ibv_wc_read_sl(cq));
            }
        }
        macro_rules! extra {
            ($flag:ident, $reader:ident) => {
                (*cq).$reader.filter(|_| has(sys::$flag)).map_or(0, |read| read(cq))
            };
        }
        extras.ticks = extra!(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP, read_completion_ts);
        extras.wall_clock_nanos = extra!(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK, read_completion_wallclock_ns);
        (extras.vlan, extras.flow_tag) =
            (extra!(IBV_WC_EX_WITH_CVLAN, read_cvlan), extra!(IBV_WC_EX_WITH_FLOW_TAG, read_flow_tag));
        (entry, extras)
    }
}
