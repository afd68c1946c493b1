//! Device memory, regions that a provider must not follow, and fork safety.

use std::fs::File;

use rdma_verbs::{Access, ErrorKind, ForkSafety, sys};

use crate::assert_error;
use crate::card::{Card, OLD_KERNEL};
use crate::support::pair::{buf, pattern};

fn keys(mr: *mut sys::ibv_mr) -> (u32, u32) {
    // SAFETY: the callers' regions are alive.
    unsafe { ((*mr).lkey, (*mr).rkey) }
}

#[test]
fn a_device_region_is_refused_where_the_provider_would_follow_its_address() {
    for vendor_id in [crate::card::MELLANOX, 0x8086] {
        let card = Card::with(|state| state.attr.orig_attr.vendor_id = vendor_id);
        let (pd, cq) = (card.pd(), card.cq());
        let region = pd.register_dmabuf(File::open("/dev/null").unwrap(), 0, 64, Access::empty()).unwrap();
        let (mut qp, mut srq) = (card.qp(&pd, &cq), pd.srq(4).build().unwrap());
        let (on_qp, on_srq) = (qp.attach(&region).unwrap(), srq.attach(&region).unwrap());
        for posted in [qp.recv((buf(&pd, b"head"), on_qp.span(..).unwrap()), 0), srq.recv(on_srq.span(..).unwrap(), 0)]
        {
            if vendor_id == 0x8086 || std::env::var("MLX5_SCATTER_TO_CQE").is_ok_and(|value| value == "0") {
                posted.unwrap();
            } else {
                assert_error(posted, ErrorKind::Unsupported, &["card0", "MLX5_SCATTER_TO_CQE=0"]);
            }
        }
        let mut raw = pd.qp().raw_packet().build(&cq, &cq).unwrap();
        let on_raw = raw.attach(&region).unwrap();
        raw.recv(on_raw.span(..).unwrap(), 0).unwrap();
        assert_error(raw.send(on_raw.span(..).unwrap(), 0), ErrorKind::Unsupported, &["raw packet", "card0"]);
    }
}

#[test]
fn device_memory_is_copied_in_aligned_words_from_any_slice() {
    let card = Card::new();
    let memory = card.context.alloc_device_memory(1024).unwrap();
    let (bytes, mut back) = (pattern(601, 3), vec![0; 601]);
    memory.write_at(8, &bytes[1..]).unwrap();
    assert_eq!(card.state().device_memory[8..608], bytes[1..]);
    memory.read_at(8, &mut back[1..]).unwrap();
    assert_eq!(back[1..], bytes[1..]);
    assert_error(memory.write_at(2, &[0; 4]), ErrorKind::InvalidInput, &["multiples of 4"]);
    assert_error(memory.read_at(0, &mut [0; 3]), ErrorKind::InvalidInput, &["multiples of 4"]);
    assert_error(memory.write_at(1024, &[0; 4]), ErrorKind::OutOfBounds, &["1024"]);
    assert_error(memory.read_at(usize::MAX - 3, &mut [0; 8]), ErrorKind::OutOfBounds, &["1024"]);
    for len in [0, 6, 4100] {
        assert_error(card.context.alloc_device_memory(len), ErrorKind::InvalidInput, &["card0", "4096"]);
    }
    card.refuse("alloc_dm", libc::ENOMEM);
    assert_error(card.context.alloc_device_memory(4096), ErrorKind::Exhausted, &["share the 4096 of card0"]);
}

#[test]
fn a_region_of_device_memory_counts_from_zero_and_keeps_it() {
    let (card, other) = (Card::new(), Card::new());
    let (pd, cq, memory) = (card.pd(), card.cq(), card.context.alloc_device_memory(256).unwrap());
    assert_error(
        other.pd().register_device_memory(&memory, Access::empty()),
        ErrorKind::InvalidInput,
        &["another Context"],
    );
    let region = pd.register_device_memory(&memory, Access::REMOTE_WRITE).unwrap();
    drop(memory);
    assert_eq!(card.calls(""), ["reg_dm_mr offset=0 len=256 access=0x23"]);
    let mut qp = card.qp(&pd, &cq);
    qp.send(qp.attach(&region).unwrap().span(16..48).unwrap(), 0).unwrap();
    assert_eq!((card.posted().sges, region.remote().addr()), (vec![(16, 32, keys(region.as_raw()).0)], 0));
}

#[test]
fn fork_safety_is_enabled_only_by_a_lone_thread() {
    std::thread::spawn(|| {
        OLD_KERNEL.set(Some(sys::IBV_FORK_DISABLED));
        assert_error(ForkSafety::enable(), ErrorKind::Busy, &["other threads", "RDMAV_FORK_SAFE"]);
        assert_eq!(ForkSafety::current(), ForkSafety::DISABLED);
        let mut status = -1;
        // SAFETY: the child has one thread, takes no lock but the allocator's, which `fork` resets, and exits.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::_exit((ForkSafety::enable().is_err() || ForkSafety::current() != ForkSafety::ENABLED).into())
                }
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(status, 0);
    })
    .join()
    .unwrap();
}
