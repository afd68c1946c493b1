//! Looks at the rings of a queue pair and a completion queue, as the card would. It shares no code with the crate.

use std::ffi::c_void;
use std::ptr::null_mut;

use rdma_verbs::{Cq, Fields, QpControl, Transport};

#[repr(C)]
#[derive(Clone, Copy)]
struct Area {
    start: *mut u8,
    count: u32,
    stride: u32,
}

impl Area {
    /// `len` bytes from entry `index` on, round the end if need be.
    fn bytes(self, index: u32, len: usize) -> Vec<u8> {
        // SAFETY: that is the ring, and nobody writes to it meanwhile.
        let ring = unsafe { std::slice::from_raw_parts(self.start, (self.count * self.stride) as usize) };
        let (before, after) = ring.split_at((index % self.count * self.stride) as usize);
        [&after[..len.min(after.len())], &before[..len.saturating_sub(after.len())]].concat()
    }
}

/// `struct mlx5dv_qp`.
#[repr(C)]
pub struct QpRings {
    records: *const [u32; 2],
    send: Area,
    recv: Area,
    pub register: *mut u8,
    half: u32,
    rest: [u64; 5],
}

/// `struct mlx5dv_cq`.
#[repr(C)]
pub struct CqRing {
    start: *mut u8,
    records: *const [u32; 2],
    rest: [u64; 4],
}

fn layout<T>(position: usize, object: *mut c_void) -> T {
    // SAFETY: the function has this type, and fills a `T`, of which zeros are a value, for the object at `position`.
    unsafe {
        let library = libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let init: unsafe extern "C" fn(*mut [[*mut c_void; 2]; 8], u64) -> i32 =
            std::mem::transmute(libc::dlsym(library, c"mlx5dv_init_obj".as_ptr()));
        let (mut found, mut objects) = (std::mem::zeroed::<T>(), [[null_mut(); 2]; 8]);
        objects[position] = [object, (&raw mut found).cast()];
        assert_eq!(init(&mut objects, 1 << position), 0);
        found
    }
}

fn records(records: *const [u32; 2]) -> [u32; 2] {
    // SAFETY: the queue is alive.
    unsafe { records.read_volatile() }.map(u32::from_be)
}

impl CqRing {
    /// After this the provider deletes no entries from the queue.
    pub fn of<F: Fields>(cq: &Cq<F>) -> Self {
        layout(1, cq.as_raw().cast())
    }

    /// How many entries have been taken, and the last arming.
    pub fn records(&self) -> [u32; 2] {
        records(self.records)
    }
}

impl QpRings {
    pub fn of<T: Transport>(qp: &QpControl<T>) -> Self {
        layout(0, qp.as_raw().cast())
    }

    /// How many receives, and how many blocks of the send queue, have been posted.
    pub fn records(&self) -> [u32; 2] {
        records(self.records)
    }

    pub fn send_blocks(&self) -> u32 {
        self.send.count
    }

    /// The send queue's entry that begins at this block.
    pub fn send_entry(&self, block: u32) -> Vec<u8> {
        self.send.bytes(block, usize::from(self.send.bytes(block, 8)[7]) * 16)
    }

    /// A receive's segments, up to and with the one that ends the list.
    pub fn recv_entry(&self, index: u32) -> Vec<u8> {
        let entry = self.recv.bytes(index, self.recv.stride as usize);
        let end = entry.chunks(16).position(|segment| segment[4..8] == [0, 0, 1, 0] && segment[..4] == [0; 4]);
        entry[..end.map_or(entry.len(), |at| 16 * (at + 1))].to_vec()
    }

    /// What has been written to each half of the doorbell register since the last call. On the model it is plain
    /// memory.
    pub fn take_register(&self) -> [Vec<u8>; 2] {
        // SAFETY: the register has two halves of that size, and nobody writes to it meanwhile.
        let register = unsafe { std::slice::from_raw_parts_mut(self.register, 2 * self.half as usize) };
        let halves = [0, 1].map(|half| register[half * self.half as usize..][..self.half as usize].to_vec());
        register.fill(0);
        halves
    }
}
