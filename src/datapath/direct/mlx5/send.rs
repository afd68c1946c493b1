//! Writing the send queue's ring.
//!
//! The ring is made of blocks of 64 bytes. An entry takes whole blocks, and may wrap at the ring's end. It is a list of
//! segments of 16 bytes:
//!
//! ```text
//! control   the block counter and opcode, the queue pair's number and the count of segments, flags, the immediate
//! remote    for all but a SEND: the address and the rkey
//! atomic    for an atomic: what to swap in or add, and what to compare with
//! data ...  the length, lkey and address of each local segment; or the length with its top bit set, and inline bytes
//! ```

use std::ptr::{NonNull, with_exposed_provenance};
use std::sync::atomic::Ordering::Relaxed;

use crate::datapath::direct::ids::{Ids, IdsView};
use crate::request::{Header, SgList};
use crate::sys::barrier::{flush_stores, stores_to_memory};
use crate::sys::{self, ibv_sge};
use crate::util::{copy_short, rarely};

/// Sixteen bytes that one instruction stores.
#[cfg(target_arch = "x86_64")]
type Lane = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Lane = std::arch::aarch64::uint64x2_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Lane = [u64; 2];

/// A segment of an entry, in the card's byte order.
pub(super) type Segment = [u64; 2];
type Block = [Lane; 4];

/// The count of an entry's segments has six bits.
const MOST_SEGMENTS: usize = 63;
const INLINE: u32 = 1 << 31;

/// Where the rings of a queue pair are: `struct mlx5dv_qp`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(in crate::datapath) struct QpLayout {
    /// The doorbell records: how many receives have been posted, and how many blocks of the send queue.
    pub(super) records: *mut [u32; 2],
    /// The send queue's and the receive queue's.
    pub(in crate::datapath) rings: [RingLayout; 2],
    /// The doorbell register has two halves of this size, which is zero if it takes only doorbells.
    register: *mut u8,
    half: u32,
    /// A mask of the optional members that are wanted, and those.
    optional: [u64; 5],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(in crate::datapath) struct RingLayout {
    pub(super) start: *mut u8,
    pub(in crate::datapath) entries: u32,
    pub(super) stride: u32,
}

impl QpLayout {
    pub(in crate::datapath) const UNKNOWN: Self = {
        let ring = RingLayout { start: std::ptr::null_mut(), entries: 0, stride: 0 };
        Self { records: std::ptr::null_mut(), rings: [ring; 2], register: ring.start, half: 0, optional: [0; 5] }
    };

    /// Whether the rings are as this path expects, and hold as many of the largest entries as `cap` allows.
    pub(in crate::datapath) fn holds(&self, kind: u32, cap: &sys::ibv_qp_cap) -> bool {
        let [send, recv] = self.rings;
        let data = (cap.max_send_sge as usize).max(inline_segments(cap.max_inline_data));
        let segments = (2 + data).max(if kind == sys::IBV_QPT_RC { 4 } else { 0 });
        let fits =
            |ring: RingLayout, needed| ring.entries.is_power_of_two() && (needed..=1 << 16).contains(&ring.entries);
        segments <= MOST_SEGMENTS
            && send.stride as usize == size_of::<Block>()
            && fits(send, cap.max_send_wr.saturating_mul(blocks(segments) as u32))
            && recv.stride as usize >= cap.max_recv_sge as usize * size_of::<Segment>()
            && fits(recv, cap.max_recv_wr)
    }
}

#[inline(always)]
fn blocks(segments: usize) -> usize {
    // `div_ceil` takes more instructions, for the sake of sums that overflow.
    (segments + 3) >> 2
}

#[inline(always)]
fn inline_segments(len: u32) -> usize {
    (size_of::<u32>() + len as usize + size_of::<Segment>() - 1) >> size_of::<Segment>().ilog2()
}

#[inline(always)]
fn pair(high: u32, low: u32) -> u64 {
    (u64::from(high) << 32 | u64::from(low)).to_be()
}

/// # Safety
/// `sge` is readable. The card must not be told of an empty one, which it would read as 2 GiB, or of one that long,
/// which it would take for inline data.
#[inline(always)]
pub(super) unsafe fn data_segment(sge: *const ibv_sge) -> Segment {
    // SAFETY: the caller's promise. The length and the lkey make up the second word, and one load takes both.
    let [addr, both] = unsafe { sge.cast::<[u64; 2]>().read() };
    [if cfg!(target_endian = "little") { both.swap_bytes().rotate_left(32) } else { both }, addr.to_be()]
}

/// The card's code for an `IBV_WR_*` value, and how many segments come before the data.
#[inline(always)]
fn operation(opcode: u32) -> (u64, usize) {
    match opcode {
        sys::IBV_WR_SEND => (0x0a, 1),
        sys::IBV_WR_SEND_WITH_IMM => (0x0b, 1),
        sys::IBV_WR_SEND_WITH_INV => (0x01, 1),
        sys::IBV_WR_RDMA_WRITE => (0x08, 2),
        sys::IBV_WR_RDMA_WRITE_WITH_IMM => (0x09, 2),
        sys::IBV_WR_RDMA_READ => (0x10, 2),
        sys::IBV_WR_ATOMIC_CMP_AND_SWP => (0x11, 3),
        sys::IBV_WR_ATOMIC_FETCH_AND_ADD => (0x12, 3),
        _ => unreachable!("no request has another opcode"),
    }
}

/// The card's flags for these `IBV_SEND_*` flags.
#[inline(always)]
fn card_flags(flags: u32) -> u8 {
    let when = |flag: u32, bit: u8| if flags & flag != 0 { bit } else { 0 };
    when(sys::IBV_SEND_FENCE, 0x80) | when(sys::IBV_SEND_SIGNALED, 0x08) | when(sys::IBV_SEND_SOLICITED, 0x02)
}

/// The start of a control segment: its first word in the card's order, and the counter that goes into that.
#[derive(Clone, Copy)]
struct Control {
    first_word: u64,
    counter: u16,
}

/// An entry in the ring, by its first block.
#[derive(Clone, Copy)]
pub(in crate::datapath) struct Entry {
    start: *mut Block,
    segments: usize,
}

/// The writer of one send queue. Whoever has it keeps the queue pair alive.
pub(in crate::datapath) struct Sq {
    ring: NonNull<Block>,
    ids: Ids,
    /// How many blocks have been written. The card counts them in 16 bits.
    counter: usize,
    /// The queue pair's number, where a control segment has it.
    number: u64,
    record: *mut u32,
    /// The half of the doorbell register to write next, and what turns its address into the other's.
    register: *mut u8,
    toggle: usize,
    /// The most blocks to write to the register, so that the card need not fetch them. mlx5 calls that BlueFlame.
    most_copied: usize,
}

impl Sq {
    /// For a queue pair that is new or has just been reset. Only one that `owns_register` copies entries there, since a
    /// doorbell from another thread could fall into the middle of the copy.
    pub(in crate::datapath) fn new(layout: &QpLayout, ids: Ids, qp_num: u32, owns_register: bool) -> Option<Self> {
        Some(Self {
            ring: NonNull::new(layout.rings[0].start.cast())?,
            ids,
            counter: 0,
            number: pair(0, qp_num << 8),
            record: layout.records.cast::<u32>().wrapping_add(1),
            register: layout.register,
            toggle: layout.half as usize,
            most_copied: if owns_register { layout.half as usize / size_of::<Block>() } else { 0 },
        })
    }

    /// # Safety
    /// As for [`Writer::write`], except that the list may be that of an empty `Buf`.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post(&mut self, id: u64, header: &Header, list: &SgList) {
        // SAFETY: the caller's promise.
        unsafe {
            // Reading the length here spares the provider's path its load.
            if if list.lone { (*list.sges).length } else { list.len } == 0 {
                return self.post_empty(id, Header { ..*header });
            }
            self.post_with(
                true,
                #[inline(always)]
                |writer| writer.write(id, header, list),
            );
        }
    }

    /// Keeps the count of segments constant for any other request.
    ///
    /// # Safety
    /// As for [`Writer::write`].
    #[cold]
    #[inline(never)]
    unsafe fn post_empty(&mut self, id: u64, header: Header) {
        // SAFETY: the caller's promise.
        unsafe { self.post_with(true, |writer| writer.write(id, &header, &SgList::EMPTY)) }
    }

    /// Has `write` write some entries, and tells the card of them.
    ///
    /// # Safety
    /// `write` returns the last entry that it has written, which is the only one if it is `alone`.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post_with(&mut self, alone: bool, write: impl FnOnce(&mut Writer<'_>) -> Entry) {
        let (ring, ids, first) = (self.ring.as_ptr(), self.ids.view(), self.counter);
        let mut writer = Writer { ring, ids, counter: first, number: self.number };
        let last = write(&mut writer);
        let (register, blocks) = (self.register, blocks(last.segments));
        (self.counter, self.register) = (writer.counter, register.map_addr(|address| address ^ self.toggle));
        // SAFETY: the record and the register live as long as the queue pair, and a half of the register has room for
        // `most_copied` blocks. Others write a shared register only 8 bytes at a time, as Linux's own driver does.
        unsafe {
            stores_to_memory();
            self.record.write_volatile(u32::from(writer.counter as u16).to_be());
            flush_stores();
            if alone && last.segments > 1 && blocks <= self.most_copied {
                // In rising order, which `memcpy` does not promise.
                let copy = |from: *mut Block, block: usize| {
                    let (from, to) = (from.cast::<Lane>(), register.cast::<Block>().add(block).cast::<Lane>());
                    (0..4).for_each(|lane| to.add(lane).write_volatile(from.add(lane).read()));
                };
                copy(last.start, 0);
                // Most entries have at most two blocks, and need no loop.
                let copy_later = |block: usize| copy(ring.add(ids.at(first.wrapping_add(block)).0), block);
                if blocks > 1 {
                    copy_later(1);
                    (2..blocks).for_each(copy_later);
                }
            } else {
                register.cast::<u64>().write_volatile(last.start.cast::<u64>().read());
            }
            flush_stores();
        }
    }
}

/// Where the next entry goes. It holds plain copies, which the compiler can keep in registers.
pub(in crate::datapath) struct Writer<'a> {
    ring: *mut Block,
    ids: IdsView<'a>,
    counter: usize,
    number: u64,
}

impl Writer<'_> {
    /// As [`write`](Self::write), for a list that may be that of an empty `Buf`.
    ///
    /// # Safety
    /// As there, but for that. The entry is not posted alone.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn write_any(&mut self, id: u64, header: &Header, list: &SgList) -> Entry {
        // SAFETY: the caller's promise. An entry with one data segment takes one block, with it or without.
        unsafe {
            let entry = self.write(id, header, list);
            if list.count == 1 && (*list.sges).length == 0 {
                rarely();
                *entry.start.cast::<u8>().add(7) -= 1;
            }
            entry
        }
    }

    /// Writes an entry, which the card does not know of until the doorbell.
    ///
    /// # Safety
    /// The ledger has admitted the request, which is within the capacities that the ring [holds](QpLayout::holds). What
    /// it names stays alive until it has completed. The list has no empty segment, and is inline only with some bytes.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn write(&mut self, id: u64, header: &Header, list: &SgList) -> Entry {
        let (code, leading) = operation(header.opcode);
        let is_inline = header.flags & sys::IBV_SEND_INLINE != 0;
        let segments = leading + if is_inline { inline_segments(list.len) } else { list.count as usize };
        let first_word = self.number | (code << 32 | segments as u64).to_be();
        let control = Control { first_word, counter: self.counter as u16 };
        let (index, id_place) = self.ids.at(self.counter);
        id_place.store(id, Relaxed);
        self.counter = self.counter.wrapping_add(blocks(segments));
        // SAFETY: the caller's promise. The entry's blocks are free, and are in one piece unless they pass the end.
        unsafe {
            let entry = Entry { start: self.ring.add(index), segments };
            if segments <= 4 || index + blocks(segments) <= self.ids.len() {
                fill(entry.start.cast(), control, header, list);
            } else {
                let before_end = (self.ids.len() - index) * 4;
                fill_round_the_end((entry, before_end, self.ring), control, Header { ..*header }, SgList { ..*list });
            }
            entry
        }
    }
}

/// [`fill`], for an entry that has so many segments `before_end`, and the rest at the start of the `ring`.
///
/// # Safety
/// As there.
#[cold]
#[inline(never)]
unsafe fn fill_round_the_end(
    (entry, before_end, ring): (Entry, usize, *mut Block),
    control: Control,
    header: Header,
    list: SgList,
) {
    let mut whole = [Segment::default(); MOST_SEGMENTS];
    // SAFETY: the caller's promise. No entry is longer than `whole`, or than the ring.
    unsafe {
        fill(whole.as_mut_ptr(), control, &header, &list);
        entry.start.cast::<Segment>().copy_from_nonoverlapping(whole.as_ptr(), before_end);
        ring.cast::<Segment>().copy_from_nonoverlapping(whole.as_ptr().add(before_end), entry.segments - before_end);
    }
}

/// Writes an entry.
///
/// # Safety
/// There is room for it at `to`, and the rest is as for [`Writer::write`].
#[inline(always)]
unsafe fn fill(to: *mut Segment, control: Control, header: &Header, list: &SgList) {
    let Header { opcode, flags, word, remote, operands: [first, second], .. } = *header;
    let immediate = match opcode {
        sys::IBV_WR_SEND_WITH_IMM | sys::IBV_WR_RDMA_WRITE_WITH_IMM => u32::from_be(word),
        sys::IBV_WR_SEND_WITH_INV => word,
        _ => 0,
    };
    let (_, leading) = operation(opcode);
    // SAFETY: the caller's promise.
    unsafe {
        to.cast::<Lane>()
            .write_unaligned(std::mem::transmute::<Segment, Lane>([control.first_word, pair(0, immediate)]));
        // Most requests of a batch have no flags.
        if flags != 0 {
            to.cast::<u8>().add(11).write(card_flags(flags));
        }
        to.byte_add(1).cast::<u16>().write_unaligned(control.counter.to_be());
        if leading > 1 {
            to.add(1).write([remote.addr.to_be(), pair(remote.rkey, 0)]);
        }
        if leading > 2 {
            let swaps = opcode == sys::IBV_WR_ATOMIC_CMP_AND_SWP;
            to.add(2).write(if swaps { [second.to_be(), first.to_be()] } else { [first.to_be(), 0] });
        }
        let data = to.add(leading);
        if flags & sys::IBV_SEND_INLINE == 0 {
            return (0..list.count as usize).for_each(|at| data.add(at).write(data_segment(list.sges.add(at))));
        }
        data.cast::<u32>().write((INLINE | list.len).to_be());
        let mut bytes = data.cast::<u32>().add(1).cast::<u8>();
        for sge in std::slice::from_raw_parts(list.sges, list.count as usize) {
            let len = if list.count == 1 { list.len } else { sge.length } as usize;
            let from = std::slice::from_raw_parts(with_exposed_provenance(sge.addr as usize), len);
            copy_short(std::slice::from_raw_parts_mut(bytes, len), from);
            bytes = bytes.add(len);
        }
    }
}
