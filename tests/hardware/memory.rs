//! Kinds of region, and changing them.

use std::fs::File;
use std::os::fd::AsRawFd;

use rdma_verbs::{Access, ErrorKind, ForkSafety, Prefetch, sys};

use crate::assert_error;
use crate::card::{Card, OLD_KERNEL, drain};
use crate::support::pair::{buf, pattern};

fn keys(mr: *mut sys::ibv_mr) -> (u32, u32) {
    // SAFETY: the callers' regions are alive.
    unsafe { ((*mr).lkey, (*mr).rkey) }
}

#[test]
fn on_demand_and_relaxed_ordering_are_access_flags() {
    let card = Card::new();
    let pd = card.pd();
    drop(pd.mr().on_demand().alloc(16).unwrap());
    drop(pd.mr().relaxed_ordering().alloc_shared(16, Access::REMOTE_WRITE).unwrap());
    assert_eq!(card.calls("reg_mr"), ["reg_mr len=0x10 access=0x41", "reg_mr len=0x10 access=0x100003"]);
}

#[test]
fn prefetch_names_the_range_in_segments_that_fit() {
    const GIB: usize = 1 << 30;
    let card = Card::new();
    let pd = card.pd();
    let call = |advice, flags, addr: usize, len, lkey| {
        format!("advise_mr advice={advice} flags={flags} [({addr}, {len}, {lkey})]")
    };
    let shared = pd.mr().on_demand().alloc_shared(4096, Access::empty()).unwrap();
    let (start, lkey) = (shared.as_ptr().addr(), keys(shared.as_raw()).0);
    shared.prefetch(8..24, Prefetch::Write, true).unwrap();
    shared.prefetch(8..8, Prefetch::Write, true).unwrap();
    assert_error(shared.prefetch(..4097, Prefetch::Read, true), ErrorKind::OutOfBounds, &["4096"]);
    assert_eq!(card.calls("advise"), [call(1, 1, start + 8, 16, lkey)]);

    let bufs = pd.mr().on_demand().alloc(64).unwrap().into_bufs(32).unwrap();
    bufs[1].prefetch(.., Prefetch::Resident, false).unwrap();
    assert_eq!(card.calls("advise"), [call(2, 0, bufs[1].as_ptr().addr(), 32, keys(bufs[1].as_raw()).0)]);

    let large = pd.mr().on_demand().register(Sparse::new(GIB + 5)).unwrap();
    let (start, lkey) = (large.as_ptr().addr(), keys(large.as_raw()).0);
    large.prefetch(.., Prefetch::Read, false).unwrap();
    assert_eq!(card.calls("advise"), [call(0, 0, start, GIB, lkey), call(0, 0, start + GIB, 5, lkey)]);

    assert_error(pd.alloc(8).unwrap().prefetch(.., Prefetch::Read, true), ErrorKind::InvalidInput, &["on_demand"]);
}

/// Memory that may be larger than the machine's, as long as it is not touched.
struct Sparse(usize, usize);

impl Sparse {
    fn new(len: usize) -> Self {
        use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping disturbs nothing.
        Self(unsafe { mmap_anonymous(std::ptr::null_mut(), len, rights, flags) }.unwrap() as usize, len)
    }
}

// SAFETY: the mapping is zeroed, private and never removed.
unsafe impl rdma_verbs::Memory for Sparse {
    fn bytes(&mut self) -> std::ptr::NonNull<[u8]> {
        std::ptr::NonNull::new(std::ptr::slice_from_raw_parts_mut(self.0 as *mut u8, self.1)).unwrap()
    }
}

#[test]
fn implicit_regions_share_one_registration_that_peers_cannot_use() {
    let card = Card::new();
    let (pd, cq) = (card.pd(), card.cq());
    let [first, second] = [1, 2].map(|byte| pd.mr().implicit().register(vec![byte; 8]).unwrap());
    assert_eq!(card.calls("reg_mr"), [format!("reg_mr len={:#x} access=0x41", usize::MAX)]);
    let (addr, lkey) = (second.as_ptr() as u64, keys(first.as_raw()).0);
    assert_eq!(first.into_memory::<Vec<u8>>().unwrap(), [1; 8]);
    card.qp(&pd, &cq).send(second.into_buf().unwrap(), 0).unwrap();
    assert_eq!(card.posted().sges, [(addr, 8, lkey)]);

    drop(pd.mr().implicit().alloc(8).unwrap().freeze(Access::REMOTE_READ).unwrap());
    drop(pd.mr().implicit().alloc_shared(8, Access::REMOTE_WRITE).unwrap());
    pd.mr().implicit().alloc(8).unwrap().reregister(&card.pd()).unwrap();
    assert_eq!(card.calls("re"), ["0x45", "0x43", "0x41"].map(|access| format!("reg_mr len=0x8 access={access}")));
}

#[test]
fn reregistration_in_place_moves_the_domain_and_renews_the_keys() {
    let card = Card::new();
    let (pd, cq) = (card.pd(), card.cq());
    let mut mr = card.pd().register(b"kept".to_vec()).unwrap();
    mr.reregister(&pd).unwrap();
    assert_eq!(card.calls("rereg"), ["rereg_mr what=6 access=0x1"]);
    assert_eq!((&mr[..], card.live()), (&b"kept"[..], vec!["cq", "mr", "pd"]));
    let (mut qp, lkey) = (card.qp(&pd, &cq), keys(mr.as_raw()).0);
    qp.send(mr.into_buf().unwrap(), 0).unwrap();
    assert_eq!(card.posted().sges[0].2, lkey);

    let mut shared = pd.alloc_shared(8, Access::REMOTE_WRITE).unwrap();
    let attached = qp.attach(&shared).unwrap();
    assert_error(shared.reregister(&pd, Access::REMOTE_READ), ErrorKind::Busy, &["attached"]);
    drop(attached);
    shared.reregister(&pd, Access::REMOTE_READ).unwrap();
    assert_eq!(card.calls("rereg"), ["rereg_mr what=4 access=0x5"]);
    assert_eq!((shared.access(), shared.remote().rkey()), (Access::REMOTE_READ, keys(shared.as_raw()).1));
}

#[test]
fn a_failed_reregistration_is_replaced_or_keeps_the_bytes() {
    let (card, other) = (Card::new(), Card::new());
    let pd = card.pd();
    let mut mr = pd.register(b"kept".to_vec()).unwrap();
    card.calls("");
    card.refuse("rereg_mr", libc::EINVAL);
    mr.reregister(&pd).unwrap();
    assert_eq!(card.calls(""), ["rereg_mr what=4 access=0x1", "reg_mr len=0x4 access=0x1", "dereg_mr"]);
    card.refuse("rereg_mr", libc::EINVAL);
    card.refuse("reg_mr", libc::EIO);
    assert_error(mr.reregister(&pd), ErrorKind::DeviceFailed, &["card0"]);
    card.calls("");
    mr.reregister(&other.pd()).unwrap();
    assert_eq!((&mr[..], card.calls("")), (&b"kept"[..], vec!["dereg_mr".to_owned()]));
}

#[test]
fn a_dmabuf_is_addressed_past_its_offset_and_outlives_its_requests() {
    let card = Card::new();
    let (pd, mut cq, file) = (card.pd(), card.cq(), File::open("/dev/null").unwrap());
    let offset = (5 << 32) + 24;
    let region = pd.mr().relaxed_ordering().register_dmabuf(&file, offset, 1000, Access::REMOTE_READ).unwrap();
    let (remote, fd) = (region.remote(), file.as_raw_fd());
    let (addr, len, rkey) = (remote.addr(), remote.len(), remote.rkey());
    assert_eq!(
        card.calls("reg_"),
        [format!("reg_dmabuf_mr offset={offset} len=1000 iova={addr} fd={fd} access=0x100005")]
    );
    let lkey = keys(region.as_raw()).0;
    assert_eq!((addr % rustix::param::page_size() as u64, len, rkey), (24, 1000, keys(region.as_raw()).1));

    let mut qp = card.qp(&pd, &cq);
    let attached = qp.attach(&region).unwrap();
    qp.read(attached.span(100..200).unwrap(), region.remote(), 0).unwrap();
    drop((attached, region));
    let read = card.posted();
    assert_eq!((read.sges.clone(), card.calls("dereg").len()), (vec![(addr + 100, 100, lkey)], 0));
    card.play(&cq, [read.sent()]);
    drain(&mut cq)[0].status().unwrap();
    drop(qp);
    assert_eq!(card.calls("dereg").len(), 1);

    assert_error(pd.register_dmabuf(&file, u64::MAX, 2, Access::empty()), ErrorKind::InvalidInput, &["offset"]);
    assert_error(pd.register_dmabuf(&file, 0, 0, Access::empty()), ErrorKind::InvalidInput, &["0 bytes"]);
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
fn a_null_region_takes_the_rest_of_a_message() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), card.cq());
    let mut qp = card.qp(&pd, &cq);
    let null = qp.attach(&pd.alloc_null(1 << 20).unwrap()).unwrap();
    qp.recv((buf(&pd, &[0; 4]), null.span(..).unwrap()), 0).unwrap();
    let posted = card.posted();
    assert_eq!((posted.sges[1].1, posted.sges[1].2), (1 << 20, keys(null.as_raw()).0));
    posted.filled(b"head");
    card.play(&cq, [posted.entry(sys::IBV_WC_SUCCESS, sys::IBV_WC_RECV, 5000)]);
    let done = drain(&mut cq).remove(0);
    assert_eq!((done.received(), &done.into_bufs().next().unwrap()[..]), (5000, &b"head"[..]));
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
