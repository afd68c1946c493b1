//! Kinds of region, and changing them.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rdma_verbs::*;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::across;
use crate::support::pair::*;
use crate::support::resources::pinned_kib;
use crate::support::{TestDevice, devices, model};

/// One of the numbers that the card has for a region.
fn known(device: &TestDevice, mr: *mut sys::ibv_mr, name: &str) -> u64 {
    // SAFETY: the callers' regions are alive.
    model::describe(&device.name, unsafe { (*mr).lkey })[name]
}

#[track_caller]
fn delivers(from: &mut Node, to: &mut Node, message: Buf) {
    let expected = message.to_vec();
    to.qp.recv(to.buf(&vec![0; expected.len()]), 0).unwrap();
    from.qp.send(message, 0).unwrap();
    from.succeeds();
    assert_eq!(bytes(&to.done()), expected);
}

#[test]
fn on_demand_regions_pin_nothing_and_relaxed_ordering_reaches_the_card() {
    model::alone(|| {
        for device in devices() {
            let [mut a, mut b] = across(&device, |qp| qp);
            let source = a.pd.mr().on_demand().register(pattern(100_000, 1)).unwrap();
            let target = a.pd.mr().on_demand().relaxed_ordering().alloc_shared(16, Access::REMOTE_WRITE).unwrap();
            assert_eq!([source.as_raw(), target.as_raw()].map(|mr| known(&device, mr, "access")), [0x51, 0x10_0043]);
            assert_eq!(pinned_kib(), 0);
            delivers(&mut a, &mut b, source.into_buf().unwrap());
            b.qp.write(b"sixteen bytes in", target.remote(), 0).unwrap();
            b.succeeds();
            assert_eq!(contents(&target), b"sixteen bytes in");
        }
    });
}

#[test]
fn prefetch_names_its_range_in_segments_that_fit() {
    // More than a segment's 32 bits. No page is ever touched.
    const LARGE: usize = (4 << 30) + 5;
    for device in devices() {
        let pd = device.open().alloc_pd().unwrap();
        let shared = pd.mr().on_demand().alloc_shared(4096, Access::empty()).unwrap();
        shared.prefetch(4080.., Prefetch::Write, true).unwrap();
        shared.prefetch(8..8, Prefetch::Write, true).unwrap();
        fails(shared.prefetch(..4097, Prefetch::Read, true), ErrorKind::OutOfBounds, &["4096"]);
        assert_eq!(known(&device, shared.as_raw(), "prefetched"), 16);

        let bufs = pd.mr().on_demand().alloc(64).unwrap().into_bufs(32).unwrap();
        bufs[1].prefetch(.., Prefetch::Resident, false).unwrap();
        assert_eq!(known(&device, bufs[1].as_raw(), "prefetched"), 32);

        let large = pd.mr().on_demand().register(Sparse::new(LARGE)).unwrap();
        large.prefetch(.., Prefetch::Read, false).unwrap();
        assert_eq!(known(&device, large.as_raw(), "prefetched"), LARGE as u64);

        fails(pd.alloc(8).unwrap().prefetch(.., Prefetch::Read, true), ErrorKind::InvalidInput, &["on_demand"]);
    }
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
unsafe impl Memory for Sparse {
    fn bytes(&mut self) -> std::ptr::NonNull<[u8]> {
        std::ptr::NonNull::new(std::ptr::slice_from_raw_parts_mut(self.0 as *mut u8, self.1)).unwrap()
    }
}

#[test]
fn implicit_regions_share_one_registration_that_peers_cannot_use() {
    for device in devices() {
        let [mut a, mut b] = across(&device, |qp| qp);
        let [first, second] = [1, 2].map(|seed| a.pd.mr().implicit().register(pattern(100, seed)).unwrap());
        assert_eq!(first.as_raw(), second.as_raw());
        assert_eq!(["access", "length"].map(|name| known(&device, first.as_raw(), name)), [0x41, u64::MAX]);
        assert_eq!(first.into_memory::<Vec<u8>>().unwrap(), pattern(100, 1));
        delivers(&mut a, &mut b, second.into_buf().unwrap());

        let implicit = || a.pd.mr().implicit();
        let frozen = implicit().alloc(8).unwrap().freeze(Access::REMOTE_READ).unwrap();
        let shared = implicit().alloc_shared(8, Access::REMOTE_WRITE).unwrap();
        let mut moved = implicit().alloc(8).unwrap();
        moved.reregister(&a.pd.context().alloc_pd().unwrap()).unwrap();
        let own = [frozen.as_raw(), shared.as_raw(), moved.as_raw()];
        let described = own.map(|mr| (known(&device, mr, "access"), known(&device, mr, "length")));
        assert_eq!(described, [(0x45, 8), (0x43, 8), (0x41, 8)]);
    }
}

#[test]
fn reregistration_in_place_moves_the_domain_and_changes_the_rights() {
    for device in devices() {
        let [mut a, mut b] = across(&device, |qp| qp);
        let mut mr = a.pd.context().alloc_pd().unwrap().register(pattern(100, 3)).unwrap();
        let raw = mr.as_raw();
        mr.reregister(&a.pd).unwrap();
        assert_eq!((mr.as_raw(), &mr[..]), (raw, &pattern(100, 3)[..]));
        delivers(&mut a, &mut b, mr.into_buf().unwrap());

        let mut shared = a.shared(b"readable", Access::REMOTE_WRITE);
        let (attached, raw) = (a.qp.attach(&shared).unwrap(), shared.as_raw());
        fails(shared.reregister(&a.pd, Access::REMOTE_READ), ErrorKind::Busy, &["attached"]);
        drop(attached);
        shared.reregister(&a.pd, Access::REMOTE_READ).unwrap();
        assert_eq!((shared.as_raw(), shared.access()), (raw, Access::REMOTE_READ));
        b.qp.read(b.buf(&[0; 8]), shared.remote(), 0).unwrap();
        assert_eq!(bytes(&b.done()), b"readable");
        b.qp.write(b"writable", shared.remote(), 0).unwrap();
        assert_eq!((b.next().code(), contents(&shared)), (Status::REMOTE_ACCESS, b"readable".to_vec()));
    }
}

#[test]
fn a_failed_reregistration_is_replaced_or_keeps_the_bytes() {
    model::alone(|| {
        let device = &devices()[0];
        let [mut a, mut b] = across(device, |qp| qp);
        let mut mr = a.pd.context().alloc_pd().unwrap().register(pattern(100, 4)).unwrap();
        model::order("fail mlx5_0 rereg_mr EINVAL 2");
        mr.reregister(&a.pd).unwrap();
        assert_eq!(model::live("mlx5_0"), ["cq", "mr", "pd", "qp"]);
        model::order("fail mlx5_0 reg_mr EIO");
        fails(mr.reregister(&a.pd), ErrorKind::DeviceFailed, &["mlx5_0"]);
        mr.reregister(&b.pd).unwrap();
        assert_eq!((&mr[..], model::count("mlx5_0", None)["mr"]), (&pattern(100, 4)[..], 0));
        delivers(&mut b, &mut a, mr.into_buf().unwrap());
    });
}

/// What the model takes for a dma-buf.
fn dmabuf(len: u64) -> File {
    let file = File::from(memfd_create("dmabuf", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(len).unwrap();
    file
}

#[test]
fn a_dmabuf_takes_short_messages_only_where_the_card_writes_them() {
    for device in devices() {
        for segments in [1, 2] {
            let ([mut a, mut b], file) = (across(&device, |qp| qp.max_recv_sge(segments)), dmabuf(64));
            let region = a.qp.attach(&a.pd.register_dmabuf(&file, 0, 64, Access::empty()).unwrap()).unwrap();
            let posted = a.qp.recv(region.span(..).unwrap(), 0);
            // On the direct path no message arrives inside its completion.
            if segments == 1 && !a.cq.is_direct() {
                fails(posted, ErrorKind::Unsupported, &["a receive into a DeviceRegion", "max_recv_sge"]);
                continue;
            }
            posted.unwrap();
            b.qp.send(b"short", 0).unwrap();
            a.succeeds();
            let mut landed = [0; 5];
            file.read_exact_at(&mut landed, 0).unwrap();
            assert_eq!(&landed, b"short");
        }
    }
}

#[test]
fn a_dmabuf_is_addressed_past_its_offset_and_outlives_its_requests() {
    model::alone(|| {
        for device in devices() {
            let ([mut a, mut b], offset) = (across(&device, |qp| qp), (5 << 32) + 24);
            let (file, name) = (dmabuf(offset + 1000), &device.name);
            file.write_all_at(b"device", offset).unwrap();
            let region =
                a.pd.mr().relaxed_ordering().register_dmabuf(&file, offset, 1000, Access::REMOTE_READ).unwrap();
            assert_eq!((known(&device, region.as_raw(), "access"), region.remote().len()), (0x10_0005, 1000));
            b.qp.read(b.buf(&[0; 6]), region.remote(), 0).unwrap();
            assert_eq!(bytes(&b.done()), b"device");

            let (attached, source) = (a.qp.attach(&region).unwrap(), b.shared(&pattern(100, 5), Access::REMOTE_READ));
            model::order(&format!("hold {name} all"));
            a.qp.read(attached.span(900..).unwrap(), source.remote(), 0).unwrap();
            drop((attached, region));
            model::order(&format!("release {name} all"));
            a.succeeds();
            let mut landed = vec![0; 100];
            file.read_exact_at(&mut landed, offset + 900).unwrap();
            assert_eq!(landed, pattern(100, 5));
            drop(a.qp);
            assert_eq!(model::count(name, None)["mr"], 0);

            let register = |offset, len| a.pd.register_dmabuf(&file, offset, len, Access::empty());
            fails(register(u64::MAX, 2), ErrorKind::InvalidInput, &["offset"]);
            fails(register(0, 0), ErrorKind::InvalidInput, &["0 bytes"]);
            fails(register(offset, 1001), ErrorKind::InvalidInput, &["1001 bytes", "dma-buf", name]);
        }
    });
}

#[test]
fn a_null_region_takes_the_rest_of_a_message() {
    for device in devices() {
        let [mut a, mut b] = across(&device, |qp| qp.max_recv_sge(2));
        let null = b.qp.attach(&b.pd.alloc_null(1 << 20).unwrap()).unwrap();
        // The shorter one travels in its completion, and the provider copies it.
        for len in [20, 5000] {
            b.qp.recv((b.buf(&[0; 4]), null.span(..).unwrap()), 0).unwrap();
            a.qp.send(a.buf(&pattern(len, 6)), 0).unwrap();
            let done = b.done();
            assert_eq!((done.received(), bytes(&done)), (len, pattern(4, 6)));
        }
    }
}
