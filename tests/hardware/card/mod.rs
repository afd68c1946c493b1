//! A stand-in provider, which records what reaches the C interface and plays back completions. It moves no data.
//!
//! The header's inline functions call through a context's tables, which `tables` fills. libibverbs's own functions use
//! a table whose layout is private, so `exported` defines those symbols in this program, and passes calls on real
//! devices on to the library.
//!
//! Every object knows its parents. Destroying one that has children, or leaving one behind, fails the test.

#![allow(clippy::undocumented_unsafe_blocks, reason = "every pointer here is one that the provider itself gave out")]

mod exported;
mod tables;

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::{Mutex, MutexGuard};

pub use exported::OLD_KERNEL;
use rdma_verbs::{Completion, Context, Cq, Fields, Ownership, Pd, Qp, sys};

pub const MELLANOX: u32 = 0x02c9;
/// Stands in a context's `cmd_fd`, to tell it from a real one.
const MARK: i32 = -1234;

/// A request as it was posted.
#[derive(Clone)]
pub struct Posted {
    pub wr: sys::ibv_send_wr,
    /// Each segment's address, length and key.
    pub sges: Vec<(u64, u32, u32)>,
    /// What a provider finds in the list's first place, even if the list is empty.
    pub first: Option<(u64, u32, u32)>,
    /// Zero for a shared receive.
    pub qp_num: u32,
}

/// An entry to play back, with what an extended queue can read of it.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub wc: sys::ibv_wc,
    pub ticks: u64,
    pub wall_clock: u64,
    pub vlan: u16,
    pub tag: u32,
}

impl Entry {
    /// The same entry, from this queue pair.
    pub fn of(mut self, qp_num: u32) -> Self {
        self.wc.qp_num = qp_num;
        self
    }
}

/// The status that stands for an entry which the provider cannot read.
const UNREADABLE: u32 = u32::MAX;

impl Posted {
    pub fn entry(&self, status: u32, opcode: u32, byte_len: u32) -> Entry {
        Entry {
            wc: sys::ibv_wc {
                wr_id: self.wr.wr_id,
                status,
                opcode,
                byte_len,
                qp_num: self.qp_num,
                ..Default::default()
            },
            ..Default::default()
        }
    }

    pub fn sent(&self) -> Entry {
        self.entry(sys::IBV_WC_SUCCESS, sys::IBV_WC_SEND, 0)
    }

    pub fn flushed(&self) -> Entry {
        self.entry(sys::IBV_WC_WR_FLUSH_ERR, sys::IBV_WC_SEND, 0)
    }

    /// Puts `bytes` in the first segment of a receive, which is host memory.
    pub fn filled(&self, bytes: &[u8]) -> Entry {
        let (addr, len, _) = self.sges[0];
        assert!(bytes.len() <= len as usize);
        unsafe { (addr as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
        self.entry(sys::IBV_WC_SUCCESS, sys::IBV_WC_RECV, bytes.len() as u32)
    }
}

/// How the next post goes wrong.
#[derive(Clone, Copy)]
pub struct BadPost {
    /// How many requests are taken first.
    pub after: usize,
    pub code: i32,
    pub sets_bad_wr: bool,
}

/// What destroying or resetting a queue pair does to its entries in a completion queue.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Leftovers {
    /// As on mlx4, mlx5, hns and bnxt_re.
    #[default]
    Deleted,
    /// As on EFA, which also flushes only now: polling fails once for each.
    Unreadable,
}

#[derive(Default)]
pub struct State {
    pub attr: sys::ibv_device_attr_ex,
    pub link_layer: u8,
    /// The bit of `active_speed_ex`, on four lanes; and the effective rate in hundreds of megabits, if it is told.
    pub speeds: (u32, Option<u64>),
    pub now: i64,
    pub bad_post: Option<BadPost>,
    pub posted: VecDeque<Posted>,
    pub events: VecDeque<u32>,
    /// The protocol, if it is not InfiniBand's.
    pub transport: Option<sys::ibv_transport_type>,
    pub leftovers: Leftovers,
    /// The state that a query reports, whatever was set.
    pub qp_state: Option<u32>,
    /// The attributes that a query may ask for.
    pub queryable: Option<u32>,
    /// Changes the capacities that a queue pair of this type was asked for, or returns an error number.
    pub grant: Option<fn(u32, &mut sys::ibv_qp_cap) -> i32>,
    /// What a queue pair on a shared queue completes between its move to the error state and the event that follows.
    pub last_receive: Option<Entry>,
    pub withholds_last_request: bool,
    /// The queue pairs whose event is waiting, each with the entry that comes just before it.
    last_requests: VecDeque<(usize, Option<Entry>)>,
    /// The bytes of the last flow's attributes and parts.
    pub flow: Vec<u8>,
    pub device_memory: Vec<u8>,
    calls: Vec<String>,
    /// Error numbers for the next call of a name, and for every one.
    refusals: HashMap<&'static str, i32>,
    standing_refusals: HashMap<&'static str, i32>,
    /// Each object's kind and parents.
    live: HashMap<usize, (&'static str, Vec<usize>)>,
    /// What each queue pair was granted.
    capacities: HashMap<usize, sys::ibv_qp_cap>,
    violations: Vec<String>,
    entries: HashMap<usize, VecDeque<Entry>>,
    /// The entry that an extended queue stands on, between `start_poll` and `end_poll`.
    current: Option<Entry>,
    last_number: u32,
}

impl State {
    /// Records a call, and returns the error number that it is to fail with, or 0.
    fn call(&mut self, name: &'static str, details: impl std::fmt::Display) -> i32 {
        self.calls.push(format!("{name} {details}").trim_end().to_owned());
        self.refusal(name)
    }

    fn refusal(&mut self, name: &str) -> i32 {
        let errno = self.refusals.remove(name).or(self.standing_refusals.get(name).copied()).unwrap_or(0);
        unsafe { *libc::__errno_location() = errno };
        errno
    }

    fn number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    /// Makes an object, unless `refusal` is an error number. Its memory is never used again.
    fn create<T>(&mut self, refusal: i32, kind: &'static str, parents: &[usize], object: T) -> *mut T {
        if refusal != 0 {
            return null_mut();
        }
        let object = Box::into_raw(Box::new(object));
        self.live.insert(object.addr(), (kind, parents.to_vec()));
        object
    }

    /// The queue pair has been destroyed or reset.
    fn clean_up_after(&mut self, qp: &sys::ibv_qp) {
        self.last_requests.retain(|&(about, _)| about != std::ptr::from_ref(qp).addr());
        self.entries.values_mut().for_each(|entries| match self.leftovers {
            Leftovers::Deleted => entries.retain(|entry| entry.wc.qp_num != qp.qp_num),
            Leftovers::Unreadable => {
                entries
                    .iter_mut()
                    .filter(|entry| entry.wc.qp_num == qp.qp_num)
                    .for_each(|entry| entry.wc.status = UNREADABLE);
            }
        });
        if self.leftovers == Leftovers::Unreadable {
            let outstanding = self.posted.iter().filter(|posted| posted.qp_num == qp.qp_num);
            let flushes: Vec<_> = outstanding.map(|posted| posted.entry(UNREADABLE, 0, 0)).collect();
            self.entries.entry(qp.recv_cq.addr()).or_default().extend(flushes);
        }
    }

    fn destroy<T>(&mut self, name: &'static str, object: *mut T) -> i32 {
        let errno = self.call(name, "");
        if errno == 0 {
            if let Some((child, _)) = self.live.values().find(|(_, parents)| parents.contains(&object.addr())) {
                self.violations.push(format!("{name} under a live {child}"));
            }
            if self.live.remove(&object.addr()).is_none() {
                self.violations.push(format!("{name} of something that is not alive"));
            }
        }
        errno
    }
}

#[repr(C)]
struct Provider {
    verbs: sys::verbs_context,
    device: sys::ibv_device,
    /// Where libibverbs has a device's provider, which libmlx5 looks at to know its own.
    no_provider: usize,
    state: Mutex<State>,
    async_fd: OwnedFd,
}

fn state(context: *mut sys::ibv_context) -> MutexGuard<'static, State> {
    let provider = context.wrapping_byte_sub(std::mem::offset_of!(sys::verbs_context, context)).cast::<Provider>();
    unsafe { (*provider).state.lock().unwrap() }
}

/// An open stand-in device. Declare it before what is made from it, so that it is dropped last.
pub struct Card {
    pub context: Context,
    leaks: Vec<&'static str>,
}

impl Card {
    /// A card with every feature.
    pub fn new() -> Self {
        Self::with(|_| ())
    }

    pub fn with(change: impl FnOnce(&mut State)) -> Self {
        let mut state =
            State { attr: tables::attributes(), link_layer: sys::IBV_LINK_LAYER_ETHERNET as u8, ..State::default() };
        change(&mut state);
        let transport_type = state.transport.unwrap_or(sys::IBV_TRANSPORT_IB);
        let mut device = sys::ibv_device { transport_type, ..Default::default() };
        device.name.iter_mut().zip(b"card0").for_each(|(to, &byte)| *to = byte as _);
        let async_fd = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC).unwrap();
        let provider = Box::into_raw(Box::new(Provider {
            verbs: tables::verbs(),
            device,
            no_provider: 0,
            state: Mutex::new(state),
            async_fd,
        }));
        let context = unsafe {
            let raw = &raw mut (*provider).verbs.context;
            ((*raw).device, (*raw).async_fd) = (&raw mut (*provider).device, (*provider).async_fd.as_raw_fd());
            Context::from_raw(NonNull::new(raw).unwrap(), Ownership::Borrowed).unwrap()
        };
        Self { context, leaks: Vec::new() }
    }

    /// A card with every feature, and this maker's number.
    pub fn of(vendor_id: u32) -> Self {
        Self::with(|state| state.attr.orig_attr.vendor_id = vendor_id)
    }

    pub fn state(&self) -> MutexGuard<'static, State> {
        state(self.context.as_raw())
    }

    pub fn pd(&self) -> Pd {
        self.context.alloc_pd().unwrap()
    }

    pub fn cq(&self) -> Cq {
        self.context.cq(256).no_channel().build().unwrap()
    }

    /// A reliable queue pair that is connected to itself.
    pub fn qp<F: Fields>(&self, pd: &Pd, cq: &Cq<F>) -> Qp {
        let qp = pd.qp().max_recv_sge(2).build(cq, cq).unwrap();
        qp.connect(&qp.endpoint().unwrap()).unwrap();
        qp
    }

    /// Takes the record of calls, and returns those that start with `prefix`.
    pub fn calls(&self, prefix: &str) -> Vec<String> {
        std::mem::take(&mut self.state().calls).into_iter().filter(|call| call.starts_with(prefix)).collect()
    }

    /// Makes the next call of this name fail.
    pub fn refuse(&self, name: &'static str, errno: i32) {
        self.state().refusals.insert(name, errno);
    }

    pub fn refuse_always(&self, name: &'static str, errno: i32) {
        self.state().standing_refusals.insert(name, errno);
    }

    /// The oldest request that has not been looked at.
    pub fn posted(&self) -> Posted {
        self.state().posted.pop_front().expect("nothing was posted")
    }

    pub fn play<F: Fields>(&self, cq: &Cq<F>, entries: impl IntoIterator<Item = Entry>) {
        // Before the lock, which making them may take.
        let entries: Vec<_> = entries.into_iter().collect();
        self.state().entries.entry(cq.as_raw().addr()).or_default().extend(entries);
    }

    /// The kinds of the objects that are alive, sorted.
    pub fn live(&self) -> Vec<&'static str> {
        let mut kinds: Vec<_> = self.state().live.values().map(|(kind, _)| *kind).collect();
        kinds.sort_unstable();
        kinds
    }

    /// Ends the test, which must have left exactly these behind.
    pub fn assert_leaked(mut self, kinds: &[&'static str]) {
        self.leaks = kinds.to_vec();
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.state().violations.join("; "), "");
            assert_eq!(self.live(), self.leaks);
        }
    }
}

/// Polls until the queue is empty.
pub fn drain<F: Fields>(cq: &mut Cq<F>) -> Vec<Completion<F>> {
    let mut all = Vec::new();
    loop {
        let batch = cq.poll().unwrap();
        if batch.is_empty() {
            return all;
        }
        all.extend(batch);
    }
}
