//! Raw queues beside safe ones, which shows what a C peer sees.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;

fn segment(region: &Shared) -> sys::ibv_sge {
    // SAFETY: the region is alive.
    let lkey = unsafe { (*region.as_raw()).lkey };
    sys::ibv_sge { addr: region.as_ptr() as u64, length: region.len() as u32, lkey }
}

fn next_raw(cq: &RawCq) -> sys::ibv_wc {
    let mut entry = [MaybeUninit::new(sys::ibv_wc::default())];
    // SAFETY: the entry is initialised, so every field can be read.
    eventually("a raw completion comes", || unsafe { cq.poll(&mut entry) }.unwrap().len() == 1);
    // SAFETY: likewise.
    let wc = unsafe { entry[0].assume_init() };
    assert_eq!(wc.status, sys::IBV_WC_SUCCESS);
    wc
}

#[test]
fn a_raw_peer_exchanges_messages_and_sees_immediates_in_network_order() {
    for device in devices() {
        let (context, immediates) = (device.open(), device.has(Features::IMMEDIATES));
        let (mut safe, cq) = (node(&context, |qp| qp), context.cq(8).build_raw().unwrap());
        let (raw, region) = (safe.pd.qp().build_raw(&cq, &cq).unwrap(), safe.shared(&[0; 4], Access::empty()));
        let _ids = device.link(&safe.qp, &raw);
        let mut sge = segment(&region);

        let mut wr = sys::ibv_recv_wr { wr_id: 11, sg_list: &mut sge, num_sge: 1, ..Default::default() };
        // SAFETY: the region is not used until the receive has completed.
        unsafe { raw.post_recv(&mut wr) }.unwrap();
        let request = Request::send(b"ping");
        safe.qp.post(if immediates { request.immediate(0x0102_0304) } else { request }).unwrap();
        let wc = next_raw(&cq);
        assert_eq!((wc.wr_id, wc.byte_len, contents(&region)), (11, 4, b"ping".to_vec()));
        // SAFETY: both members are integers.
        assert!(!immediates || unsafe { wc.__bindgen_anon_1.imm_data }.to_ne_bytes() == [1, 2, 3, 4]);
        safe.succeeds();

        safe.qp.recv(safe.buf(&[0; 8]), 0).unwrap();
        let opcode = if immediates { sys::IBV_WR_SEND_WITH_IMM } else { sys::IBV_WR_SEND };
        let send_flags = sys::IBV_SEND_SIGNALED;
        let mut wr =
            sys::ibv_send_wr { wr_id: 12, sg_list: &mut sge, num_sge: 1, opcode, send_flags, ..Default::default() };
        wr.__bindgen_anon_1.imm_data = u32::from_ne_bytes([5, 6, 7, 8]);
        // SAFETY: nothing writes to the region until the send has completed.
        unsafe { raw.post_send(&mut wr) }.unwrap();
        assert_eq!(next_raw(&cq).wr_id, 12);
        let done = safe.done();
        assert_eq!((bytes(&done), done.immediate()), (b"ping".to_vec(), immediates.then_some(0x0506_0708)));
    }
}

#[test]
fn a_raw_list_that_overfills_its_queue_names_the_first_request_left_out() {
    for device in devices() {
        let end = node(&device.open(), |qp| qp);
        let (cq, region) = (end.pd.context().cq(64).build_raw().unwrap(), end.shared(&[0; 4], Access::empty()));
        let raw = end.pd.qp().recv_depth(3).build_raw(&cq, &cq).unwrap();
        let mut sge = segment(&region);
        let mut list = [sys::ibv_recv_wr { sg_list: &mut sge, num_sge: 1, ..Default::default() }; 32];
        let first = list.as_mut_ptr();
        // SAFETY: the links stay within the list, and the queue pair is dropped before the region.
        let posted = unsafe {
            (1..32).for_each(|at| (*first.add(at - 1)).next = first.add(at));
            raw.post_recv(first)
        };
        let left_out = fails(posted, ErrorKind::QueueFull, &["receive", "depth of 3"]).value;
        assert!((3..32).any(|at| first.wrapping_add(at) == left_out));
    }
}

#[test]
fn a_raw_queue_pair_posts_through_ibv_wr_and_its_queue_wakes_a_channel() {
    for device in devices() {
        let mut safe = node(&device.open(), |qp| qp);
        let cq = safe.pd.context().cq(8).build_raw().unwrap();
        let raw = safe.pd.qp().build_raw(&cq, &cq).unwrap();
        let (_ids, ex) = (device.link(&raw, &safe.qp), raw.as_raw_ex());
        if ex.is_null() {
            assert!(!device.name.starts_with("rxe"));
            continue;
        }
        safe.qp.recv(safe.buf(&[0; 8]), 0).unwrap();
        cq.arm(false).unwrap();
        // SAFETY: the queue pair is alive, and inline data is only read, during the call.
        unsafe {
            sys::ibv_wr_start(ex);
            ((*ex).wr_id, (*ex).wr_flags) = (5, sys::IBV_SEND_SIGNALED | sys::IBV_SEND_INLINE);
            sys::ibv_wr_send(ex);
            sys::ibv_wr_set_inline_data(ex, b"built".as_ptr().cast_mut().cast(), 5);
            assert_eq!(sys::ibv_wr_complete(ex), 0);
        }
        assert_eq!(cq.channel().unwrap().wait(PATIENCE).unwrap(), Some(cq.id()));
        assert_eq!((next_raw(&cq).wr_id, bytes(&safe.done())), (5, b"built".to_vec()));
    }
}

#[test]
fn borrowed_handles_leave_the_c_objects_alive() {
    for device in devices() {
        let owner = device.open().alloc_pd().unwrap();
        let (context, pd) = (NonNull::new(owner.context().as_raw()).unwrap(), NonNull::new(owner.as_raw()).unwrap());
        // SAFETY: `owner` keeps both alive for longer.
        let borrowed =
            unsafe { Pd::from_raw(&Context::from_raw(context, Ownership::Borrowed).unwrap(), pd, Ownership::Borrowed) };
        assert_eq!((borrowed.context().name(), borrowed.alloc(8).unwrap().len()), (&device.name[..], 8));
        drop(borrowed);
        assert_eq!(owner.alloc(8).unwrap().len(), 8);
    }
}
