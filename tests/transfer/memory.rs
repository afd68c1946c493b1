//! Read-only and foreign memory, and pools without the engine.

use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::Arc;

use rdma_verbs::pool::*;
use rdma_verbs::*;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::common::{PAGE, assert_filled, filled, on_two_paths, sessions};
use crate::support::pair::*;
use crate::support::{devices, on_model};

/// A shared mapping of a file that holds `bytes`.
struct Mapped(usize, usize);

impl Mapped {
    fn new(file: &std::fs::File, bytes: &[u8], protection: ProtFlags) -> Self {
        file.write_all_at(bytes, 0).unwrap();
        // SAFETY: the mapping is new, and only this test has the file.
        let start = unsafe { mmap(std::ptr::null_mut(), bytes.len(), protection, MapFlags::SHARED, file, 0) };
        Self(start.unwrap() as usize, bytes.len())
    }

    fn foreign(self: &Arc<Self>) -> Foreign {
        // SAFETY: the clone keeps the mapping, and the tests look at it only while no request is in flight.
        unsafe { Foreign::new(NonNull::new(self.0 as *mut u8).unwrap(), self.1, self.clone()) }
    }
}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the mapping lasts until the drop.
        unsafe { std::slice::from_raw_parts(self.0 as *const u8, self.1) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's.
        unsafe { munmap(self.0 as *mut _, self.1) }.unwrap();
    }
}

fn memfd() -> std::fs::File {
    rustix::fs::memfd_create("pages", rustix::fs::MemfdFlags::CLOEXEC).unwrap().into()
}

#[test]
fn read_only_bytes_are_registered_in_place_in_several_domains() {
    static CONSTANT: [u8; 5] = *b"fixed";
    for device in devices() {
        let ((mut near, far), data) = (device.pair(), pattern(3 * PAGE, 1));
        let counted: Arc<[u8]> = data.clone().into();
        let first = near.pd.register_read_only(counted.clone(), Access::empty()).unwrap();
        let regions = [
            far.pd.register_read_only(first.clone(), Access::REMOTE_READ).unwrap(),
            far.pd.register_read_only(Mapped::new(&memfd(), &data, ProtFlags::READ), Access::REMOTE_READ).unwrap(),
            far.pd.register_read_only(&CONSTANT[..], Access::REMOTE_READ).unwrap(),
            #[cfg(feature = "bytes")]
            far.pd.register_read_only(bytes::Bytes::from(data.clone()).slice(7..), Access::REMOTE_READ).unwrap(),
        ];
        assert_eq!([regions[0].as_ptr(), regions[2].as_ptr()], [counted.as_ptr(), CONSTANT.as_ptr()]);
        for region in regions {
            let sink = near.sink(region.len());
            near.qp.read(sink.span(..).unwrap(), region.remote(), 0).unwrap();
            near.succeeds();
            assert!(contents(&sink) == region[..]);
            fails(region.thaw(), ErrorKind::InvalidInput, &["read-only"]);
        }
        fails(far.pd.register_read_only(&CONSTANT[..], Access::REMOTE_WRITE), ErrorKind::InvalidInput, &["only read"]);
        drop(first);
        assert_eq!(Arc::strong_count(&counted), 1);
    }
}

#[test]
fn foreign_memory_keeps_its_owner_until_it_is_deregistered() {
    for device in devices() {
        let (mut near, far) = device.pair();
        let owner = Arc::new(Mapped::new(&memfd(), &[0; PAGE], ProtFlags::READ | ProtFlags::WRITE));
        let region =
            near.qp.attach(&near.pd.register_foreign(&owner.foreign(), Access::REMOTE_WRITE).unwrap()).unwrap();
        let source = far.shared(b"tensor", Access::REMOTE_READ);
        near.qp.read(region.span(10..16).unwrap(), source.remote(), 0).unwrap();
        near.succeeds();
        assert_eq!((&(*owner).as_ref()[10..16], Arc::strong_count(&owner)), (&b"tensor"[..], 2));
        drop(region);
        assert_eq!(Arc::strong_count(&owner), 1);

        // The kernel can pin a GPU's addresses no more than these.
        let unpinnable = Arc::new(Mapped::new(&memfd(), &[0; PAGE], ProtFlags::empty())).foreign();
        fails(near.pd.register_foreign(&unpinnable, Access::empty()), ErrorKind::InvalidInput, &["nvidia_peermem"]);
    }
}

#[test]
fn pages_have_one_owner_and_return_to_their_pool() {
    let pd = devices()[0].open().alloc_pd().unwrap();
    let pool = PoolBuilder::new([&pd, &pd], 100).register(vec![1; 6450]).unwrap();
    assert_eq!((pool.capacity(), pool.take_at([64]).unwrap()[0].len()), (65, 50));
    let (some, rest) = (pool.take_at([3, 1]).unwrap(), pool.take(3).unwrap());
    assert_eq!(Vec::from_iter(rest.iter().map(Page::index)), [0, 2, 4]);
    fails(pool.take_at([5, 3]), ErrorKind::Busy, &["page 3"]);
    fails(pool.take_at([5, 5]), ErrorKind::Busy, &["page 5"]);
    fails(pool.take_at(5..), ErrorKind::OutOfBounds, &["65"]);
    fails(pool.take(61), ErrorKind::Exhausted, &["60 of"]);

    let mut singles = Vec::from_iter(some.into_iter().chain(rest));
    singles.sort_by_key(Page::index);
    singles[4].fill(9);
    let in_flight = Pages::new(singles).unwrap().into_flight();
    assert_eq!((in_flight.runs().len(), in_flight.byte_len()), (1, 500));
    let in_flight = fails(in_flight.into_pages::<Shared>(), ErrorKind::InvalidInput, &["Shared"]).value;
    drop(in_flight);
    assert_eq!((pool.available(), pool.take_at([4]).unwrap()[0][0]), (65, 9));

    let other = PoolBuilder::new([&pd], 100).alloc(1).unwrap();
    let mixed = Vec::from_iter([&pool, &other].into_iter().flat_map(|pool| pool.take(1).unwrap()));
    fails(Pages::new(mixed), ErrorKind::InvalidInput, &["one pool"]);
    assert_eq!(fails(PoolBuilder::new([&pd], 0).register(vec![1]), ErrorKind::InvalidInput, &[]).value, Some(vec![1]));
    fails(PoolBuilder::new([&pd], usize::MAX).alloc(2), ErrorKind::InvalidInput, &[]);
    fails(PoolBuilder::new([&pd], 1).pci_address("gpu0").alloc(1), ErrorKind::InvalidInput, &["gpu0", "lspci"]);
}

#[test]
fn the_ledger_keeps_pages_in_flight_until_their_request_has_been_polled() {
    for device in devices() {
        let (mut near, mut far) = device.pair_with(|qp| qp.max_recv_sge(2));
        let pool = PoolBuilder::new([&far.pd, &near.pd], 8).alloc(4).unwrap();
        let in_flight = pool.take_at([1, 3]).unwrap().into_flight();
        let attached = far.qp.attach_pages(&in_flight).unwrap();
        for (run, range) in [(0, 7..9), (0, 8..17), (0, 24..32), (2, 24..32)] {
            fails(attached.sink(run, range).map(drop), ErrorKind::OutOfBounds, &[]);
        }
        fails(near.qp.send(attached.source(0, 8..16).unwrap(), 0), ErrorKind::InvalidInput, &[]);
        far.qp.recv(attached.sink(1, 24..32).unwrap(), 0).unwrap();
        drop(attached);
        let in_flight = fails(in_flight.into_pages::<Buf>(), ErrorKind::Busy, &["has requests"]).value;
        near.qp.send(b"in place", 0).unwrap();
        far.succeeds();
        far.qp.destroy().unwrap();
        assert_eq!(&in_flight.into_pages::<Buf>().unwrap()[1][..], b"in place");

        let constant = PoolBuilder::new([&near.pd], 8).register_read_only([0; 8]).unwrap();
        let mut in_flight = constant.take(1).unwrap().into_flight();
        fails(
            near.qp.attach_pages(&in_flight).unwrap().sink(0, 0..8).map(drop),
            ErrorKind::InvalidInput,
            &["read-only"],
        );
        fails(in_flight.write_at(0, 0, b"x"), ErrorKind::InvalidInput, &[]);
    }
}

#[test]
fn memory_comes_from_the_numa_node_that_was_asked_for() {
    let pd = devices()[0].open().alloc_pd().unwrap();
    match pd.mr().numa_node(0).alloc(PAGE) {
        Ok(region) => {
            let start = format!("{:x} bind:0", region.as_ptr().addr());
            assert!(std::fs::read_to_string("/proc/self/numa_maps").unwrap().contains(&start));
            fails(pd.mr().numa_node(999).alloc(PAGE), ErrorKind::InvalidInput, &["node 999"]);
            fails(PoolBuilder::new([&pd], PAGE).numa_node(u32::MAX).alloc(1), ErrorKind::InvalidInput, &["NUMA"]);
        }
        // A kernel or a container can lack the call.
        Err(error) => assert!(matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::PermissionDenied), "{error}"),
    }
}

#[test]
fn foreign_pages_are_pulled_into_and_offered() {
    for [a, b] in sessions(4) {
        let owner = Arc::new(Mapped::new(&memfd(), &[0; 4 * PAGE], ProtFlags::READ | ProtFlags::WRITE));
        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE;
        there_and_back(&a, &b, &b.engine.pool(PAGE).access(rights).register_foreign(&owner.foreign()).unwrap());
        assert!((*owner).as_ref()[3 * PAGE..] == crate::common::content(1, 0, PAGE));
    }
}

#[test]
fn a_dmabuf_is_one_pool_on_two_cards() {
    if on_model() {
        on_two_paths(
            4,
            |builder| builder.slice_size(1024).window(4096),
            |[a, b]| {
                let file = memfd();
                file.set_len(5 * PAGE as u64).unwrap();
                let pool =
                    b.engine.pool(PAGE).access(Access::REMOTE_READ).register_dmabuf(&file, PAGE as u64, 4 * PAGE);
                there_and_back(&a, &b, &pool.unwrap());
                assert!(b.peer.paths().iter().all(|path| path.bytes > 0));
            },
        );
    }
}

fn there_and_back(a: &crate::common::Side, b: &crate::common::Side, pool: &Pool<DeviceRegion>) {
    let lease = a.peer.offer(filled(a.pool.take(2).unwrap(), 1), b"").unwrap();
    let pulled = b.peer.next_offer(PATIENCE).unwrap().pull(pool.take_at([3, 0]).unwrap()).unwrap().wait(PATIENCE);
    let (other, _) = lease.wait(PATIENCE).unwrap();
    let _lease = b.peer.offer(pulled.unwrap(), b"").unwrap();
    assert_filled(&a.peer.next_offer(PATIENCE).unwrap().pull(filled(other, 2)).unwrap().wait(PATIENCE).unwrap(), 1);
}
