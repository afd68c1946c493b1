//! Offsets and lengths past 32 bits.

use std::ptr::{NonNull, null_mut};

use rdma_verbs::*;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::support::guest::Change;
use crate::support::pair::*;
use crate::support::{devices, in_lab, on_model};

const HUGE_PAGE: usize = 2 << 20;
const FOUR_GIB: usize = 1 << 32;

/// Many addresses over two huge pages of memory: the first repeats, and the second comes once at the end.
struct Vast(NonNull<[u8]>);

impl Vast {
    fn new(len: usize) -> Self {
        // The model pins nothing, so ordinary pages do there.
        let huge = if on_model() { MemfdFlags::empty() } else { MemfdFlags::HUGETLB };
        let file = memfd_create("vast", huge | MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&file, 2 * HUGE_PAGE as u64).unwrap();
        // SAFETY: the fixed mappings replace parts of a reservation that nothing else uses.
        unsafe {
            let room = mmap_anonymous(null_mut(), len + HUGE_PAGE, ProtFlags::empty(), MapFlags::PRIVATE).unwrap();
            let start = room.byte_add(room.cast::<u8>().align_offset(HUGE_PAGE));
            for at in (0..len).step_by(HUGE_PAGE) {
                let (rights, offset) =
                    (ProtFlags::READ | ProtFlags::WRITE, if at + HUGE_PAGE < len { 0 } else { HUGE_PAGE as u64 });
                mmap(start.byte_add(at), HUGE_PAGE, rights, MapFlags::SHARED | MapFlags::FIXED, &file, offset).unwrap();
            }
            Self(NonNull::slice_from_raw_parts(NonNull::new(start.cast()).unwrap(), len))
        }
    }
}

// SAFETY: it owns the mapping, and has no method that touches the bytes.
unsafe impl Send for Vast {}
// SAFETY: likewise.
unsafe impl Sync for Vast {}

// SAFETY: nothing else maps the file, and the test writes only to the last page, which is mapped once.
unsafe impl Memory for Vast {
    fn bytes(&mut self) -> NonNull<[u8]> {
        self.0
    }
}

impl Drop for Vast {
    fn drop(&mut self) {
        // SAFETY: the mapping is its own, and no longer registered.
        unsafe { munmap(self.0.as_ptr().cast(), self.0.len()) }.unwrap();
    }
}

fn reserve_huge_pages() -> Change {
    Change::new("echo 2 > /proc/sys/vm/nr_hugepages", "echo 0 > /proc/sys/vm/nr_hugepages")
}

#[test]
fn segment_lengths_that_sum_past_32_bits_are_refused() {
    for device in devices().into_iter().filter(|_| in_lab() || on_model()) {
        let _pages = in_lab().then(reserve_huge_pages);
        let (mut client, mut server) = device.pair_with(|qp| qp.max_send_sge(5));
        let frozen = client.pd.register(Vast::new(1 << 30)).unwrap().freeze(Access::empty()).unwrap();
        let region = client.qp.attach(&frozen).unwrap();
        // In 32 bits they add up to 4.
        let lengths = [1 << 30, 1 << 30, 1 << 30, 1 << 30, 4];
        server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
        let spans = lengths.map(|len| region.span(..len).unwrap());
        fails(client.qp.send(&spans[..], 0), ErrorKind::MessageTooLarge, &["4294967300 bytes", "at most"]);
        fails(client.qp.send(lengths.map(|len| &frozen[..len]), 0), ErrorKind::InlineTooLarge, &["4294967300 bytes"]);
        client.qp.send(b"next", 0).unwrap();
        assert_eq!(bytes(&server.done()), b"next");
    }
}

#[test]
fn offsets_past_4_gib_are_not_truncated() {
    for device in devices().into_iter().filter(|_| in_lab() || on_model()) {
        let _pages = in_lab().then(reserve_huge_pages);
        let (mut client, mut server) = device.pair();
        let registered = server.pd.register(Vast::new(FOUR_GIB + HUGE_PAGE));
        // On Linux 6.12 rxe takes no region over 1 GiB.
        if registered.is_err() && device.name.starts_with("rxe") {
            fails(registered, ErrorKind::Exhausted, &["4297064448 bytes", &device.name]);
            continue;
        }
        let region = fails(registered.unwrap().into_buf(), ErrorKind::InvalidInput, &["4297064448 bytes"]).value;
        server.qp.recv(region.into_bufs(1 << 30).unwrap().pop().unwrap(), 0).unwrap();
        client.qp.send(b"far away", 0).unwrap();
        client.succeeds();
        let region = server.done().into_bufs().next().unwrap().into_mr().unwrap();
        assert_eq!((&region[FOUR_GIB..][..8], &region[..8]), (&b"far away"[..], &[0; 8][..]));

        let frozen = region.freeze(Access::REMOTE_READ).unwrap();
        let (attached, sink) = (server.qp.attach(&frozen).unwrap(), client.sink(10));
        client.qp.read(sink.span(..).unwrap(), frozen.remote().slice(FOUR_GIB - 2..).unwrap(), 0).unwrap();
        client.succeeds();
        assert_eq!(contents(&sink), b"\0\0far away");
        client.qp.recv(client.buf(&[0; 8]), 0).unwrap();
        fails(server.qp.send(attached.span(..FOUR_GIB + 4).unwrap(), 0), ErrorKind::MessageTooLarge, &["4294967300"]);
        server.qp.send(attached.span(FOUR_GIB + 4..FOUR_GIB + 8).unwrap(), 0).unwrap();
        assert_eq!(bytes(&client.done()), b"away");
    }
}

#[test]
fn huge_pages_are_used_once_some_are_reserved() {
    for device in devices().into_iter().filter(|_| in_lab()) {
        let (mut client, mut server) = device.pair();
        fails(server.pd.mr().huge_pages().alloc(100), ErrorKind::Exhausted, &["100 bytes", "vm.nr_hugepages"]);
        let _pages = reserve_huge_pages();
        server.qp.recv(server.pd.mr().huge_pages().alloc(100).unwrap().into_buf().unwrap(), 0).unwrap();
        client.qp.send(b"huge", 0).unwrap();
        assert_eq!(bytes(&server.done()), b"huge");
    }
}
