//! The owners of rdma-core's device lists and contexts, and the C calls on them. Errors are plain error numbers.

use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use super::event::{CqId, DeviceEvent, DeviceEventKind, SrqId, Subject};
use crate::provider::EfaAttr;
use crate::sys;
use crate::util::{Live, Object, Ownership, calls, check, find_loaded, string};

/// An array of pointers from rdma-core, which keeps what they point to alive.
struct List<T> {
    raw: Object<*mut T>,
    entries: Vec<Object<T>>,
    free: unsafe extern "C" fn(*mut *mut T),
}

impl<T> List<T> {
    /// # Safety
    /// `get` returns null, or a list that ends with a null pointer and that `free` frees. Its argument may be null.
    unsafe fn new(
        get: unsafe extern "C" fn(*mut i32) -> *mut *mut T,
        free: unsafe extern "C" fn(*mut *mut T),
    ) -> Result<Self, i32> {
        // SAFETY: the caller's promise. Reading stops at the null pointer.
        unsafe {
            let raw = Object::created(get(null_mut()))?;
            let entries = (0..).map_while(|at| NonNull::new(*raw.get().add(at)));
            let entries = entries.map(|entry| Object::adopt(entry, Ownership::Borrowed)).collect();
            Ok(Self { raw, entries, free })
        }
    }
}

impl<T> Drop for List<T> {
    fn drop(&mut self) {
        if !self.raw.is_inherited() {
            // SAFETY: the list is freed once, and whatever used an entry has held the list.
            unsafe { (self.free)(self.raw.get()) };
        }
    }
}

/// An `ibv_device`, kept alive by its list.
#[derive(Clone)]
pub(super) struct DeviceHandle {
    list: Arc<List<sys::ibv_device>>,
    position: usize,
}

impl DeviceHandle {
    pub(super) fn all() -> Result<Vec<Self>, i32> {
        // SAFETY: ibv_get_device_list(3) describes such a pair.
        let list = Arc::new(unsafe { List::new(sys::ibv_get_device_list, sys::ibv_free_device_list) }?);
        Ok((0..list.entries.len()).map(|position| Self { list: list.clone(), position }).collect())
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_device {
        self.list.entries[self.position].get()
    }

    pub(super) fn name(&self) -> String {
        // SAFETY: the device is alive, and its name is terminated.
        unsafe { string(sys::ibv_get_device_name(self.as_ptr())) }
    }

    pub(super) fn transport(&self) -> sys::ibv_transport_type {
        // SAFETY: the device is alive, and the field never changes.
        unsafe { (*self.as_ptr()).transport_type }
    }

    pub(super) fn guid(&self) -> u64 {
        // SAFETY: the device is alive.
        u64::from_be(unsafe { sys::ibv_get_device_guid(self.as_ptr()) })
    }

    pub(super) fn index(&self) -> Option<u32> {
        // SAFETY: the device is alive.
        u32::try_from(unsafe { sys::ibv_get_device_index(self.as_ptr()) }).ok()
    }

    pub(super) fn open(&self) -> Result<ContextHandle, i32> {
        // SAFETY: the device is alive.
        Object::created(unsafe { sys::ibv_open_device(self.as_ptr()) }).map(ContextHandle::new)
    }
}

/// An open `ibv_context`. Every object on the device holds it, so it is dropped after them.
pub(crate) struct ContextHandle {
    raw: Object<sys::ibv_context>,
    /// See [`occupy_unmappable_offset`](Self::occupy_unmappable_offset).
    placeholder: Option<IdleCq>,
    /// For a context of librdmacm's: the list whose reference keeps it open.
    _cm_devices: Option<List<sys::ibv_context>>,
}

impl ContextHandle {
    fn new(raw: Object<sys::ibv_context>) -> Self {
        Self { raw, placeholder: None, _cm_devices: None }
    }

    /// # Safety
    /// `raw` is an open context, and stays open as `ownership` says.
    pub(crate) unsafe fn from_raw(raw: NonNull<sys::ibv_context>, ownership: Ownership) -> Self {
        Self::new(Object::adopt(raw, ownership))
    }

    /// Takes a reference to librdmacm's context at this address. Gives `None` if librdmacm no longer lists it.
    pub(super) fn from_cm(address: NonNull<sys::ibv_context>) -> Result<Option<Self>, i32> {
        // SAFETY: rdma_get_devices(3) describes such a pair.
        let list = unsafe { List::new(sys::rdma_get_devices, sys::rdma_free_devices) }?;
        let found = list.entries.iter().find(|entry| entry.get() == address.as_ptr()).map(Object::borrowed);
        Ok(found.map(|raw| Self { raw, placeholder: None, _cm_devices: Some(list) }))
    }

    #[inline]
    pub(super) fn object(&self) -> &Object<sys::ibv_context> {
        &self.raw
    }

    /// The device's name, its transport and its number of completion vectors.
    pub(super) fn identity(&self) -> (String, sys::ibv_transport_type, i32) {
        let raw = self.raw.get();
        // SAFETY: an open context keeps its device alive, and these fields never change.
        unsafe {
            let device = (*raw).device;
            (string(sys::ibv_get_device_name(device)), (*device).transport_type, (*raw).num_comp_vectors)
        }
    }

    pub(super) fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).async_fd) }
    }

    pub(super) fn query_device(&self) -> Result<sys::ibv_device_attr_ex, i32> {
        let mut attr = Default::default();
        // SAFETY: the context is open, and the input is optional.
        check(unsafe { sys::ibv_query_device_ex(self.raw.get(), null(), &mut attr) }).map(|()| attr)
    }

    /// Fails unless libibverbs has loaded libefa, and the device is of that provider. Also tells whether libefa has
    /// a function that came with rdma-core 63.
    pub(super) fn query_efa(&self) -> Result<(EfaAttr, bool), i32> {
        type Query = unsafe extern "C" fn(*mut sys::ibv_context, *mut EfaAttr, u32) -> i32;
        // SAFETY: the query has this type in <infiniband/efadv.h>, the other is never called, and the context is open.
        unsafe {
            let query: Query = find_loaded(c"libefa.so.1", c"efadv_query_device").ok_or(libc::EOPNOTSUPP)?;
            let is_recent = find_loaded::<unsafe extern "C" fn()>(c"libefa.so.1", c"efadv_get_max_sq_depth").is_some();
            let mut attr = EfaAttr::default();
            check(query(self.raw.get(), &mut attr, size_of::<EfaAttr>() as u32)).map(|()| (attr, is_recent))
        }
    }

    calls! {
        pub(super) fn query_port(port: u8) -> sys::ibv_port_attr = ibv_query_port;
        /// In hundreds of megabits a second.
        #[cfg(rdma_core_has = "ibv_query_port_speed")]
        pub(super) fn query_port_speed(port: u32) -> u64 = ibv_query_port_speed;
        /// In network order.
        pub(super) fn query_pkey(port: u8, index: i32) -> u16 = ibv_query_pkey;
        fn query_values(values: &mut sys::ibv_values_ex) = ibv_query_rt_values_ex;
        fn get_event() -> sys::ibv_async_event = ibv_get_async_event;
    }

    #[cfg(not(rdma_core_has = "ibv_query_port_speed"))]
    pub(super) fn query_port_speed(&self, _port: u32) -> Result<u64, i32> {
        Err(libc::EOPNOTSUPP)
    }

    /// The device's raw clock, in ticks.
    pub(super) fn query_clock(&self) -> Result<u64, i32> {
        let mut values = sys::ibv_values_ex { comp_mask: sys::IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
        self.query_values(&mut values)?;
        // Providers put ticks where a `timespec` has nanoseconds.
        Ok((values.raw_clock.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(values.raw_clock.tv_nsec as u64))
    }

    /// The GIDs of all ports, of which there are at most `room`.
    pub(super) fn query_gids(&self, room: usize) -> Result<Vec<sys::ibv_gid_entry>, i32> {
        let mut table = vec![sys::ibv_gid_entry::default(); room.max(1)];
        // SAFETY: the context is open, and `table` has the length given.
        let count = unsafe { sys::ibv_query_gid_table(self.raw.get(), table.as_mut_ptr(), table.len(), 0) };
        table.truncate(usize::try_from(count).map_err(|_| -count as i32)?);
        Ok(table)
    }

    /// Reads one asynchronous event, passes it to `record` with the address of the C object that it is about (or 0),
    /// and acknowledges it. Destroying that object waits for the acknowledgement, so `record` must not do that.
    pub(super) fn next_event<T>(&self, record: impl FnOnce(DeviceEvent, usize) -> T) -> Result<T, i32> {
        use DeviceEventKind as Kind;
        let mut event = self.get_event()?;
        let sys::ibv_async_event { element, event_type } = event;
        // SAFETY: each arm reads the member that ibv_get_async_event(3) gives for its events. The queue pair is alive
        // until the event is acknowledged.
        let (subject, address) = unsafe {
            match Kind(event_type) {
                Kind::CQ_ERROR => (Subject::Cq(CqId(element.cq.addr())), element.cq.addr()),
                Kind::SRQ_ERROR | Kind::SRQ_LIMIT_REACHED => {
                    (Subject::Srq(SrqId(element.srq.addr())), element.srq.addr())
                }
                Kind(sys::IBV_EVENT_QP_FATAL..=sys::IBV_EVENT_PATH_MIG_ERR) | Kind::LAST_REQUEST_REACHED => {
                    (Subject::Qp((*element.qp).qp_num), element.qp.addr())
                }
                Kind(sys::IBV_EVENT_PORT_ACTIVE..=sys::IBV_EVENT_SM_CHANGE)
                | Kind::CLIENT_REREGISTER
                | Kind::GID_CHANGED => (Subject::Port(element.port_num as u8), 0),
                _ => (Subject::Device, 0),
            }
        };
        let recorded = record(DeviceEvent { kind: Kind(event_type), subject }, address);
        // SAFETY: the event is acknowledged once, and not used afterwards.
        unsafe { sys::ibv_ack_async_event(&mut event) };
        Ok(recorded)
    }

    /// Whether the kernel has taken the device away from this context.
    ///
    /// The kernel makes a completion channel without asking the driver, so an `EIO` from that is not the firmware's.
    #[cold]
    pub(super) fn is_removed(&self) -> bool {
        // SAFETY: the context is open, and nothing else knows of the channel.
        let probe = unsafe {
            Object::created(sys::ibv_create_comp_channel(self.raw.get()))
                .map(|channel| channel.destroy(|raw| sys::ibv_destroy_comp_channel(raw)))
        };
        probe == Err(libc::EIO)
    }

    /// Lays an idle completion queue across the `mmap` offset 0x90000. The context must have no queue yet.
    ///
    /// The kernel gives each queue the first free offset. siw's provider takes that one to mean "no mapping" and fails,
    /// and the next queue gets the same offset, so a context could hold only some 35 queue pairs.
    pub(super) fn occupy_unmappable_offset(&mut self) {
        const ENTRY_SIZE: i32 = 32;
        let queue = |bytes: i32| {
            // SAFETY: the context is open, and `Drop` destroys the queue first.
            let raw = unsafe { sys::ibv_create_cq(self.raw.get(), bytes / ENTRY_SIZE, null_mut(), null_mut(), 0) };
            Object::created(raw).ok().map(IdleCq)
        };
        let Some(spacer) = queue(0x8_0000) else { return };
        self.placeholder = queue(0x1_0000).or_else(|| {
            // With pages of 64 KiB the spacer ends exactly at the offset.
            drop(spacer);
            queue(0x10_0000)
        });
    }
}

// SAFETY: the context is open until the drop.
unsafe impl Live for ContextHandle {
    type Object = sys::ibv_context;

    fn with_object<R>(&self, call: impl FnOnce(*mut Self::Object) -> R) -> R {
        call(self.raw.get())
    }
}

impl Drop for ContextHandle {
    fn drop(&mut self) {
        self.placeholder = None;
        // SAFETY: no object on the device is left.
        self.raw.destroy(|raw| unsafe { sys::ibv_close_device(raw) });
    }
}

/// A completion queue that nothing uses.
struct IdleCq(Object<sys::ibv_cq>);

impl Drop for IdleCq {
    fn drop(&mut self) {
        // SAFETY: nothing uses the queue, and its context is open.
        self.0.destroy(|raw| unsafe { sys::ibv_destroy_cq(raw) });
    }
}

pub(super) fn gid_bytes(gid: sys::ibv_gid) -> [u8; 16] {
    // SAFETY: both members of the union are 16 plain bytes.
    unsafe { gid.raw }
}
