//! Reading the completion queue's ring, and arming it.
//!
//! The card fills the ring in order. The lowest bit of an entry is its owner bit, which the card writes last, and flips
//! on each lap. The reader publishes how many entries it has taken, which is the card's only measure of room.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::completion::{Cqe, Extras};
use crate::datapath::direct::ids::IdTable;
use crate::sys;
use crate::sys::barrier::{flush_stores, loads_from_memory};

/// Where the ring of a completion queue is: `struct mlx5dv_cq`.
#[repr(C)]
pub(in crate::datapath) struct CqLayout {
    start: *mut u8,
    /// The doorbell records: how many entries have been taken, and the last arming.
    records: *const [AtomicU32; 2],
    entries: u32,
    stride: u32,
    /// The page of registers that arms every completion queue of the context.
    registers: *mut u8,
    number: u32,
    optional: u64,
}

impl CqLayout {
    pub(in crate::datapath) const UNKNOWN: Self = {
        let null = std::ptr::null_mut();
        Self { start: null, records: null.cast(), entries: 0, stride: 0, registers: null, number: 0, optional: 0 }
    };
}

/// The last 64 bytes of an entry, which may have 128.
#[repr(C)]
struct Entry {
    _for_datagrams: [u32; 9],
    /// The immediate value, or the invalidated rkey.
    word: u32,
    _application: u32,
    len: u32,
    /// After an error, the last two bytes are the vendor's code and the syndrome.
    timestamp: u64,
    tail: Tail,
}

/// The last word of an entry, which is read with one load. From the first byte on it has:
///
/// | Bytes | |
/// |---|---|
/// | 1 | the opcode, for an entry of a send queue |
/// | 3 | the queue pair's number |
/// | 2 | the counter of the work queue's entry |
/// | 1 | a signature, which is not used |
/// | 1 | the kind in the upper half, two bits for formats that are left off, the solicited bit and the owner bit |
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Tail(u64);

impl Tail {
    /// The bytes that entries have in common if they are of one lap, kind, opcode and queue pair.
    const SOURCE: u64 = u64::to_be(0xffff_ffff_0000_00ff);

    #[inline(always)]
    fn opcode(self) -> u8 {
        (u64::from_be(self.0) >> 56) as u8
    }

    #[inline(always)]
    fn qp_num(self) -> u32 {
        (u64::from_be(self.0) >> 32) as u32 & LOW_24
    }

    /// The counter, under other bits that a ring's mask takes away.
    #[inline(always)]
    fn counter(self) -> usize {
        (u64::from_be(self.0) >> 16) as usize
    }

    #[inline(always)]
    fn kind(self) -> u8 {
        u64::from_be(self.0) as u8
    }
}

/// # Safety
/// The entry is in a ring.
#[inline(always)]
unsafe fn tail_of(entry: *const Entry) -> Tail {
    // SAFETY: the caller's promise.
    unsafe { (&raw const (*entry).tail).read_volatile() }
}

const _: () = assert!(size_of::<Entry>() == 64);

const OWNER: u8 = 0x01;
const SOLICITED: u8 = 0x02;
const SENT: u8 = 0x00;
const WRITTEN_WITH_IMMEDIATE: u8 = 0x10;
const RECEIVED: u8 = 0x20;
const RECEIVED_WITH_IMMEDIATE: u8 = 0x30;
const RECEIVED_WITH_INVALIDATE: u8 = 0x40;
const SEND_FAILED: u8 = 0xd0;
const RECEIVE_FAILED: u8 = 0xe0;
const UNUSED: u8 = 0xf0;

/// Numbers of queue pairs, and the count of entries taken, have 24 bits.
const LOW_24: u32 = 0xff_ffff;

/// The `IBV_WC_*` value for each of the card's opcodes.
const OPCODES: [u8; 256] = {
    let mut table = [sys::IBV_WC_SEND as u8; 256];
    (table[0x08], table[0x09]) = (sys::IBV_WC_RDMA_WRITE as u8, sys::IBV_WC_RDMA_WRITE as u8);
    (table[0x10], table[0x11]) = (sys::IBV_WC_RDMA_READ as u8, sys::IBV_WC_COMP_SWAP as u8);
    table[0x12] = sys::IBV_WC_FETCH_ADD as u8;
    table
};

fn status_of(syndrome: u8) -> u32 {
    match syndrome {
        0x01 => sys::IBV_WC_LOC_LEN_ERR,
        0x02 => sys::IBV_WC_LOC_QP_OP_ERR,
        0x04 => sys::IBV_WC_LOC_PROT_ERR,
        0x05 => sys::IBV_WC_WR_FLUSH_ERR,
        0x06 => sys::IBV_WC_MW_BIND_ERR,
        0x10 => sys::IBV_WC_BAD_RESP_ERR,
        0x11 => sys::IBV_WC_LOC_ACCESS_ERR,
        0x12 => sys::IBV_WC_REM_INV_REQ_ERR,
        0x13 => sys::IBV_WC_REM_ACCESS_ERR,
        0x14 => sys::IBV_WC_REM_OP_ERR,
        0x15 => sys::IBV_WC_RETRY_EXC_ERR,
        0x16 => sys::IBV_WC_RNR_RETRY_EXC_ERR,
        0x22 => sys::IBV_WC_REM_ABORT_ERR,
        _ => sys::IBV_WC_GENERAL_ERR,
    }
}

/// A completion queue whose ring the crate reads. Whoever has it keeps the queue alive.
pub(in crate::datapath) struct Cq {
    reader: UnsafeCell<Reader>,
    records: *const [AtomicU32; 2],
    registers: *mut u8,
    number: u32,
}

// SAFETY: the `unsafe` methods ask that one thread reads at a time, and any may arm the queue.
unsafe impl Send for Cq {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cq {}
// The reader is left whole by a panic, which only a failed allocation can cause.
impl std::panic::RefUnwindSafe for Cq {}

pub(in crate::datapath) struct Reader {
    next: *const Entry,
    /// The owner bit that the card writes on this lap.
    owner: u8,
    /// How many entries have been taken, and the record that tells the card.
    taken: u32,
    record: *const AtomicU32,
    first: *const Entry,
    entries: u32,
    stride: usize,
    /// For the send queues, and for the receive queues.
    pub(in crate::datapath::direct) tables: [IdTable; 2],
}

impl Cq {
    /// # Safety
    /// `layout` is that of a new queue, to which nothing has reported yet.
    pub(in crate::datapath) unsafe fn new(layout: &CqLayout) -> Self {
        let &CqLayout { records, entries, registers, number, .. } = layout;
        let stride = layout.stride as usize;
        let first = layout.start.wrapping_add(stride - size_of::<Entry>()).cast::<Entry>();
        for at in 0..entries as usize {
            // The provider leaves the owner bit as the card will write it on the first lap, and so must test the kind
            // too. With the bit of the lap before, that alone tells.
            // SAFETY: the entry is in the ring, and the card does not write there yet.
            unsafe {
                (&raw mut (*first.byte_add(at * stride)).tail).write_volatile(Tail(u64::from(UNUSED | OWNER).to_be()))
            };
        }
        let (record, tables) = (records.cast(), Default::default());
        let reader = Reader { next: first, owner: 0, taken: 0, record, first, entries, stride, tables };
        Self { reader: UnsafeCell::new(reader), records, registers, number }
    }

    /// The reader, which one thread may use at a time.
    pub(in crate::datapath) fn reader(&self) -> *mut Reader {
        self.reader.get()
    }

    /// # Safety
    /// `reader` is a [`reader`](Self::reader) that no other thread uses, and there is `room` at `entries`.
    pub(in crate::datapath) unsafe extern "C" fn poll<Q, E>(reader: *mut Q, room: i32, entries: *mut E) -> i32 {
        // SAFETY: the caller's promise.
        unsafe {
            let reader = &mut *reader.cast::<Reader>();
            if reader.is_ready() { reader.take(room, entries.cast()) } else { 0 }
        }
    }

    pub(in crate::datapath) fn arm(&self, solicited_only: bool, events: u32) {
        // SAFETY: the records and the registers live as long as the queue. Every queue of the context has this
        // register, and the provider too writes it with one store and no lock.
        unsafe {
            let [taken, arming] = &*self.records;
            let command = (events % 4) << 28 | u32::from(solicited_only) << 24 | u32::from_be(taken.load(Relaxed));
            arming.store(command.to_be(), Relaxed);
            flush_stores();
            let doorbell = u64::from(command) << 32 | u64::from(self.number);
            self.registers.add(0x20).cast::<u64>().write_volatile(doorbell.to_be());
            flush_stores();
        }
    }
}

impl Reader {
    /// Takes some of the entries that are ready, and returns how many or an error number. With `extras`, it takes one.
    pub(in crate::datapath) fn read(&mut self, entries: &mut [Cqe], extras: &mut [Extras]) -> Result<usize, i32> {
        let room = if extras.is_empty() { entries.len() } else { entries.len().min(1) };
        // SAFETY: there is that much room, and an entry stays as it is until it is taken.
        unsafe {
            if room == 0 || !self.is_ready() {
                return Ok(0);
            }
            loads_from_memory();
            extras.iter_mut().take(1).for_each(|extras| extras.ticks = u64::from_be((*self.next).timestamp));
            let count = self.take(room as i32, entries.as_mut_ptr());
            usize::try_from(count).map_err(|_| -count)
        }
    }

    #[inline(always)]
    fn is_ready(&self) -> bool {
        // SAFETY: `next` is in the ring.
        (unsafe { tail_of(self.next) }.kind() ^ self.owner) & OWNER == 0
    }

    /// Takes the entries that are ready, up to the ring's end. Returns how many, or the negated error number if the
    /// first is one that this path cannot have caused.
    ///
    /// # Safety
    /// The next entry is ready, and there is `room`, for at least one, at `entries`.
    #[inline(never)]
    unsafe extern "C" fn take(&mut self, room: i32, entries: *mut Cqe) -> i32 {
        let before_end = self.entries - (self.taken & (self.entries - 1));
        let end = entries.wrapping_add(before_end.min(room as u32) as usize);
        let mut walk = Walk { next: self.next, stride: self.stride, to: entries, end };
        // SAFETY: the caller's promise. The card leaves an entry alone from its owner bit until the record says that it
        // has been taken.
        unsafe {
            loop {
                let tail = tail_of(walk.next);
                let (kind, [sends, receives]) = (tail.kind() ^ self.owner, &self.tables);
                let goes_on = if kind == SENT {
                    walk.run::<SENT>(sends, tail)
                } else if kind == RECEIVED {
                    walk.run::<RECEIVED>(receives, tail)
                } else if kind & OWNER != 0 {
                    false
                } else {
                    loads_from_memory();
                    self.decode(kind & !SOLICITED, &*walk.next, &mut *walk.to) && walk.step()
                };
                if !goes_on {
                    break;
                }
            }
            let count = walk.to.offset_from_unsigned(entries) as u32;
            (self.next, self.taken) = (walk.next, self.taken.wrapping_add(count));
            if count == before_end {
                (self.next, self.owner) = (self.first, self.owner ^ OWNER);
            }
            loads_from_memory();
            (*self.record).store((self.taken & LOW_24).to_be(), Relaxed);
            if count == 0 { -libc::EPROTO } else { count as i32 }
        }
    }

    /// For the entries that [`Walk::run`] does not take. Returns false for one of an unknown kind or queue pair.
    #[inline(never)]
    fn decode(&self, kind: u8, entry: &Entry, to: &mut Cqe) -> bool {
        let received =
            |opcode, flags, word| Cqe { opcode, flags, word, len: u32::from_be(entry.len), ..Cqe::default() };
        let [.., vendor_error, syndrome] = entry.timestamp.to_ne_bytes();
        let decoded = match kind {
            SENT => Cqe { opcode: OPCODES[usize::from(entry.tail.opcode())].into(), ..Cqe::default() },
            RECEIVED => received(sys::IBV_WC_RECV, 0, 0),
            RECEIVED_WITH_IMMEDIATE => received(sys::IBV_WC_RECV, sys::IBV_WC_WITH_IMM, entry.word),
            RECEIVED_WITH_INVALIDATE => received(sys::IBV_WC_RECV, sys::IBV_WC_WITH_INV, u32::from_be(entry.word)),
            WRITTEN_WITH_IMMEDIATE => received(sys::IBV_WC_RECV_RDMA_WITH_IMM, sys::IBV_WC_WITH_IMM, entry.word),
            SEND_FAILED | RECEIVE_FAILED => {
                Cqe { status: status_of(syndrome), vendor_error: vendor_error.into(), ..Cqe::default() }
            }
            _ => return false,
        };
        let (table, qp_num) = (&self.tables[usize::from(!matches!(kind, SENT | SEND_FAILED))], entry.tail.qp_num());
        let Some(ids) = table.get(qp_num) else { return false };
        *to = Cqe { id: ids.at(entry.tail.counter()).1.load(Relaxed), qp_num, ..decoded };
        true
    }
}

/// Where a poll stands in the ring, and in the entries that it fills up to `end`.
struct Walk {
    next: *const Entry,
    stride: usize,
    to: *mut Cqe,
    end: *mut Cqe,
}

impl Walk {
    /// Returns whether there is room for another.
    #[inline(always)]
    fn step(&mut self) -> bool {
        (self.next, self.to) = (self.next.wrapping_byte_add(self.stride), self.to.wrapping_add(1));
        self.to != self.end
    }

    /// Takes a plain success, and those after it that are of the same queue pair and opcode, with one search of the
    /// `table`. Returns whether to go on.
    ///
    /// # Safety
    /// The next entry is ready, is of this kind, and has this `tail`. The ring has an entry for each place up to `end`.
    #[inline(always)]
    unsafe fn run<const KIND: u8>(&mut self, table: &IdTable, mut tail: Tail) -> bool {
        let (source, qp_num) = (tail.0 & Tail::SOURCE, tail.qp_num());
        let opcode = if KIND == SENT { OPCODES[usize::from(tail.opcode())].into() } else { sys::IBV_WC_RECV };
        let Some(ids) = table.get(qp_num) else { return false };
        loop {
            loads_from_memory();
            // SAFETY: the caller's promise, and each further entry has the owner bit of the first.
            unsafe {
                let to = &mut *self.to;
                to.id = ids.at(tail.counter()).1.load(Relaxed);
                (to.status, to.opcode, to.qp_num) = (sys::IBV_WC_SUCCESS, opcode, qp_num);
                if KIND == RECEIVED {
                    (to.len, to.flags) = (u32::from_be((*self.next).len), 0);
                }
                if !self.step() {
                    return false;
                }
                tail = Tail(tail_of(self.next).0 ^ source);
            }
            if tail.0 & Tail::SOURCE != 0 {
                return true;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datapath::direct::ids::Ids;

    /// A ring of four entries in ordinary memory, to which queue pair 5 reports. Its `wr_id`s are 100 and up.
    struct Ring {
        memory: Vec<u64>,
        records: Box<[AtomicU32; 2]>,
        stride: usize,
        written: usize,
        cq: Cq,
    }

    impl Ring {
        fn new(stride: usize) -> Self {
            let (mut memory, records, ids) = (vec![0u64; stride / 2], Box::<[AtomicU32; 2]>::default(), Ids::new(8));
            (0..8).for_each(|at| ids.view().at(at).1.store(100 + at as u64, Relaxed));
            let (start, stride_bytes) = (memory.as_mut_ptr().cast(), stride as u32);
            let layout = CqLayout { start, records: &*records, entries: 4, stride: stride_bytes, ..CqLayout::UNKNOWN };
            // SAFETY: the ring and the records live as long as the queue, which is never armed.
            let mut cq = unsafe { Cq::new(&layout) };
            cq.reader.get_mut().tables.iter_mut().for_each(|table| table.insert(5, ids.clone()));
            Self { memory, records, stride, written: 0, cq }
        }

        fn write(&mut self, kind: u8, qp_num: u8, counter: u8) {
            let last_word = (self.written % 4 + 1) * self.stride / 8 - 1;
            let owner = (self.written / 4 % 2) as u8;
            self.memory[last_word] = u64::from_ne_bytes([0x0a, 0, 0, qp_num, 0, counter, 0, kind | owner]);
            self.written += 1;
        }

        fn read(&mut self) -> Result<Vec<u64>, i32> {
            let mut entries = [Cqe::default(); 8];
            let count = self.cq.reader.get_mut().read(&mut entries, &mut [])?;
            Ok(entries[..count].iter().map(|entry| entry.id).collect())
        }
    }

    #[test]
    fn entries_of_either_size_are_read_once_on_every_lap() {
        for mut ring in [Ring::new(64), Ring::new(128)] {
            for counter in 0..20 {
                assert_eq!(ring.read(), Ok(vec![]));
                ring.write([SENT, RECEIVED, RECEIVED | SOLICITED][counter as usize % 3], 5, counter);
                assert_eq!(ring.read(), Ok(vec![100 + u64::from(counter % 8)]));
            }
        }
    }

    #[test]
    fn the_published_count_wraps_at_24_bits() {
        let mut ring = Ring::new(64);
        ring.cq.reader.get_mut().taken = (1 << 24) - 4;
        for (counter, published) in [(0, 0xff_fffd), (1, 0xff_fffe), (2, 0xff_ffff), (3, 0), (4, 1)] {
            ring.write(SENT, 5, counter);
            assert_eq!(ring.read(), Ok(vec![100 + u64::from(counter)]));
            assert_eq!(u32::from_be(ring.records[0].load(Relaxed)), published);
        }
    }

    #[test]
    fn an_entry_that_this_path_cannot_have_caused_is_an_error_and_names_no_request() {
        // One of another queue pair, one with the message inside it, a compressed one, and one for a resize.
        for (kind, qp_num) in [(SENT, 6), (RECEIVED | 0x04, 5), (RECEIVED | 0x0c, 5), (0x50, 5)] {
            let mut ring = Ring::new(64);
            ring.write(SENT, 5, 0);
            ring.write(kind, qp_num, 1);
            assert_eq!([ring.read(), ring.read()], [Ok(vec![100]), Err(libc::EPROTO)]);
        }
    }
}
