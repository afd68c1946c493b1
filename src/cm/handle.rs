//! Owners of librdmacm's objects. All of this folder's calls into C are here, and errors are plain error numbers.
//!
//! librdmacm rewrites an identifier while it reads an event for it. Each channel therefore has a lock, which is held
//! while an event is read and while one of the channel's identifiers is used.

use std::ffi::{CStr, c_int};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null, null_mut, without_provenance_mut};
use std::sync::{Arc, LazyLock, Mutex};

use super::address::{CAddr, DatagramPeer, Peer, PortSpace};
use crate::device::{Context, Gid};
use crate::error::Result;
use crate::qp::AhAttr;
use crate::sys;
use crate::sys::os::socket_address;
use crate::util::{Object, Ownership, check, errno, lock, string, wait};

/// What an identifier's `verbs` points to while its address is being resolved.
///
/// librdmacm leaves that field null if the device's node GUID is 0, and version 44 then reads the transport through it,
/// inside `rdma_get_cm_event`. This context has a transport to read and nothing else.
static NO_DEVICE: LazyLock<Object<sys::ibv_context>> = LazyLock::new(|| {
    let device = sys::ibv_device { transport_type: sys::IBV_TRANSPORT_UNKNOWN, ..Default::default() };
    let context = sys::ibv_context { device: Box::into_raw(Box::new(device)), ..Default::default() };
    Object::adopt(NonNull::from(Box::leak(Box::new(context))), Ownership::Borrowed)
});

/// An `rdma_event_channel`.
pub(crate) struct ChannelHandle {
    raw: Object<sys::rdma_event_channel>,
    in_use: Mutex<()>,
}

/// A copy of an `rdma_cm_event`, which has been acknowledged.
pub(super) struct Event {
    /// The `RDMA_CM_EVENT_*` value.
    pub(super) kind: u32,
    pub(super) status: i32,
    /// Set if librdmacm failed at its own part of the step. The status is then -1.
    pub(super) library_errno: Option<i32>,
    /// The address of the identifier that the event is for. For a request, that is the listener.
    pub(super) id: usize,
    /// The new identifier of a connection request.
    pub(super) request: Option<IdHandle>,
    pub(super) private_data: Vec<u8>,
    pub(super) read_depths: ReadDepths,
    pub(super) datagram_peer: Option<DatagramPeer>,
    /// For a multicast event, the cookie given to [`IdHandle::join`].
    pub(super) cookie: usize,
}

/// How many READs and atomics may be in flight in each direction, as seen from this side.
#[derive(Clone, Copy, Default)]
pub(super) struct ReadDepths {
    pub(super) initiator: u8,
    pub(super) responder: u8,
}

impl ChannelHandle {
    pub(super) fn create() -> Result<Self, i32> {
        // SAFETY: the call has no requirements.
        Object::created(unsafe { sys::rdma_create_event_channel() }).map(|raw| Self { raw, in_use: Mutex::new(()) })
    }

    /// # Safety
    /// As for [`EventChannel::from_raw`](crate::EventChannel::from_raw).
    pub(crate) unsafe fn adopt(raw: NonNull<sys::rdma_event_channel>, ownership: Ownership) -> Self {
        Self { raw: Object::adopt(raw, ownership), in_use: Mutex::new(()) }
    }

    pub(super) fn as_ptr(&self) -> *mut sys::rdma_event_channel {
        self.raw.get()
    }

    pub(super) fn create_id(self: &Arc<Self>, space: PortSpace) -> Result<IdHandle, i32> {
        let mut raw = null_mut();
        // SAFETY: the channel is alive and `raw` is writable.
        check(unsafe { sys::rdma_create_id(self.as_ptr(), &mut raw, null_mut(), space.0) })?;
        Ok(IdHandle { raw: Object::created(raw)?, channel: self.clone() })
    }

    /// Reads, copies and acknowledges one event. The error is `EAGAIN` if none is waiting.
    pub(super) fn next_event(self: &Arc<Self>) -> Result<Event, i32> {
        let (_in_use, mut raw) = (lock(&self.in_use), null_mut());
        // SAFETY: `errno` is this thread's. The channel is alive, and the lock keeps other users from its identifiers.
        check(unsafe {
            *libc::__errno_location() = 0;
            sys::rdma_get_cm_event(self.as_ptr(), &mut raw)
        })?;
        let errno = errno();
        // SAFETY: the event, its private data and its identifier live until the event is acknowledged, which is done
        // last. librdmacm zeroes the event before filling it, so both members of its union can be read. Both begin with
        // the private data's pointer, which in a multicast event is the cookie and is not followed.
        unsafe {
            let sys::rdma_cm_event { id, listen_id, event: kind, status, param } = *raw;
            let (conn, ud) = (param.conn, param.ud);
            let multicast = matches!(kind, sys::RDMA_CM_EVENT_MULTICAST_JOIN | sys::RDMA_CM_EVENT_MULTICAST_ERROR);
            let data = (!multicast && !conn.private_data.is_null())
                .then(|| std::slice::from_raw_parts(conn.private_data.cast(), conn.private_data_len.into()));
            let peer = DatagramPeer { path: AhAttr::from_c(&ud.ah_attr), qp_num: ud.qp_num, qkey: ud.qkey };
            let new = NonNull::new(id).filter(|_| kind == sys::RDMA_CM_EVENT_CONNECT_REQUEST);
            if (*id).verbs == NO_DEVICE.get() {
                (*id).verbs = null_mut();
            }
            let event = Event {
                kind,
                status,
                library_errno: (status == -1 && errno != 0).then_some(errno),
                id: if new.is_some() { listen_id.addr() } else { id.addr() },
                request: new.map(|id| IdHandle::adopt(self, id, Ownership::Owned)),
                private_data: data.unwrap_or_default().to_vec(),
                read_depths: ReadDepths { initiator: conn.initiator_depth, responder: conn.responder_resources },
                datagram_peer: ((*id).qp_type == sys::IBV_QPT_UD).then_some(peer),
                cookie: conn.private_data.addr(),
            };
            sys::rdma_ack_cm_event(raw);
            Ok(event)
        }
    }
}

impl AsFd for ChannelHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }
}

impl Drop for ChannelHandle {
    fn drop(&mut self) {
        self.raw.destroy(|raw| {
            // SAFETY: every identifier holds its channel, so none is left.
            unsafe { sys::rdma_destroy_event_channel(raw) };
            0
        });
    }
}

/// An `rdma_cm_id`.
///
/// Its `qp` stays null, because librdmacm discards errors when it destroys that queue pair, and touches it while
/// reading events. The crate creates its own queue pairs and connects them by number.
pub(crate) struct IdHandle {
    raw: Object<sys::rdma_cm_id>,
    channel: Arc<ChannelHandle>,
}

/// A copy of an identifier's `rdma_route`.
pub(super) struct Route {
    pub(super) local: Option<SocketAddr>,
    pub(super) peer: Peer,
    pub(super) local_gid: Gid,
    pub(super) peer_gid: Gid,
    /// iWARP has none.
    pub(super) path: Option<sys::ibv_sa_path_rec>,
}

/// Declares methods for the C functions that take an identifier, and otherwise only numbers and Rust references.
macro_rules! calls {
    ($($runner:ident: fn $name:ident($($arg:ident: $type:ty),*) = $function:ident($($value:expr),*);)*) => {$(
        pub(super) fn $name(&self, $($arg: $type),*) -> Result<(), i32> {
            // SAFETY: the identifier is alive and locked. Each pointer is null where the man page allows that, or comes
            // from a reference to a whole value that is at least as long as stated. The function keeps none of them.
            self.$runner(|id| check(unsafe { sys::$function(id, $($value),*) }))
        }
    )*};
}

impl IdHandle {
    /// # Safety
    /// As for [`CmId::from_raw`](crate::CmId::from_raw).
    pub(crate) unsafe fn adopt(channel: &Arc<ChannelHandle>, id: NonNull<sys::rdma_cm_id>, owner: Ownership) -> Self {
        Self { raw: Object::adopt(id, owner), channel: channel.clone() }
    }

    pub(super) fn is_owned(&self) -> bool {
        self.raw.is_owned()
    }

    /// The pointer, without the duty to destroy the identifier.
    pub(super) fn borrowed(&self) -> Object<sys::rdma_cm_id> {
        Object::adopt(NonNull::new(self.raw.get()).expect("an Object is not null"), Ownership::Borrowed)
    }

    fn locked<R>(&self, call: impl FnOnce(*mut sys::rdma_cm_id) -> R) -> R {
        let _in_use = lock(&self.channel.in_use);
        call(self.raw.get())
    }

    /// For the functions that follow `verbs` without checking it. An identifier never loses its device.
    fn on_device(&self, call: impl FnOnce(*mut sys::rdma_cm_id) -> Result<(), i32>) -> Result<(), i32> {
        if self.has_device() { self.locked(call) } else { Err(libc::ENODEV) }
    }

    fn fields(&self) -> sys::rdma_cm_id {
        // SAFETY: the identifier is alive and locked.
        self.locked(|id| unsafe { id.read() })
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.fields().qp_type == sys::IBV_QPT_UD
    }

    pub(super) fn port_space(&self) -> PortSpace {
        PortSpace(self.fields().ps)
    }

    pub(super) fn port(&self) -> u8 {
        self.fields().port_num
    }

    fn verbs(&self) -> Option<NonNull<sys::ibv_context>> {
        NonNull::new(self.fields().verbs).filter(|verbs| verbs.as_ptr() != NO_DEVICE.get())
    }

    pub(super) fn has_device(&self) -> bool {
        self.verbs().is_some()
    }

    /// librdmacm's context of the identifier's device, if it has one.
    pub(super) fn context(&self) -> Option<Result<Context>> {
        self.verbs().map(Context::from_cm)
    }

    pub(super) fn route(&self) -> Route {
        // SAFETY: the identifier is alive and locked. Both addresses are in a `sockaddr_storage`, the GIDs' union has
        // one member, and `path_rec` has `num_paths` records.
        self.locked(|id| unsafe {
            let (route, gids) = (&(*id).route, (*id).route.addr.addr.ibaddr);
            Route {
                path: route.path_rec.as_ref().filter(|_| route.num_paths > 0).copied(),
                local_gid: Gid::from_c(gids.sgid),
                peer_gid: Gid::from_c(gids.dgid),
                local: socket_address(sys::rdma_get_local_addr(id)),
                peer: Peer(socket_address(sys::rdma_get_peer_addr(id))),
            }
        })
    }

    calls! {
        locked: fn bind(address: &mut CAddr) = rdma_bind_addr(address.as_ptr());
        locked: fn listen(backlog: c_int) = rdma_listen(backlog);
        on_device: fn resolve_route(timeout_ms: c_int) = rdma_resolve_route(timeout_ms);
        on_device: fn init_qp_attr(attr: &mut sys::ibv_qp_attr, mask: &mut c_int) = rdma_init_qp_attr(attr, mask);
        on_device: fn establish() = rdma_establish();
        on_device: fn notify_established() = rdma_notify(sys::IBV_EVENT_COMM_EST);
        on_device: fn disconnect() = rdma_disconnect();
        on_device: fn accept(qp: sys::rdma_conn_param, data: &[u8]) = rdma_accept(&mut with_data(qp, data));
        locked: fn reject(data: &[u8]) = rdma_reject(data.as_ptr().cast(), data.len() as u8);
        locked: fn reject_ece(data: &[u8]) = rdma_reject_ece(data.as_ptr().cast(), data.len() as u8);
        locked: fn set_local_ece(ece: &mut sys::ibv_ece) = rdma_set_local_ece(ece);
        locked: fn get_remote_ece(ece: &mut sys::ibv_ece) = rdma_get_remote_ece(ece);
        on_device: fn leave(group: &mut CAddr) = rdma_leave_multicast(group.as_ptr());
    }

    pub(super) fn set_option<V: Copy>(&self, level: u32, option: u32, mut value: V) -> Result<(), i32> {
        let value = (&raw mut value).cast();
        // SAFETY: the identifier is alive and locked, and the value has the size given.
        self.locked(|id| check(unsafe { sys::rdma_set_option(id, level as i32, option as i32, value, size_of::<V>()) }))
    }

    pub(super) fn resolve_addr(&self, peer: SocketAddr, timeout_ms: c_int) -> Result<(), i32> {
        // SAFETY: the identifier is alive and locked, and the address is whole. librdmacm keeps its own note of which
        // device it holds, so it never takes the placeholder for one.
        self.locked(|id| unsafe {
            check(sys::rdma_resolve_addr(id, null_mut(), CAddr::new(peer).as_ptr(), timeout_ms))?;
            if (*id).verbs.is_null() {
                (*id).verbs = NO_DEVICE.get();
            }
            Ok(())
        })
    }

    /// On siw this can block for minutes, so it is the one call that does not hold the channel's lock.
    pub(super) fn connect(&self, qp: sys::rdma_conn_param, data: &[u8]) -> Result<(), i32> {
        self.on_device(|_| Ok(()))?;
        // After a signal siw starts its TCP connection over, from a port that the first attempt may still hold.
        // SAFETY: the identifier is alive and has a device, and `data` outlives the call. librdmacm lets other threads
        // read events meanwhile. `State` connects an identifier once, and neither migrates it nor sets its ECE options
        // while the call runs.
        wait::uninterrupted(|| check(unsafe { sys::rdma_connect(self.raw.get(), &mut with_data(qp, data)) }))
    }

    /// `cookie` comes back in the group's events.
    pub(super) fn join(&self, group: &mut CAddr, join_flags: u32, cookie: usize) -> Result<(), i32> {
        let comp_mask = sys::RDMA_CM_JOIN_MC_ATTR_ADDRESS | sys::RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        let mut attr = sys::rdma_cm_join_mc_attr_ex { comp_mask, join_flags, addr: group.as_ptr() };
        let cookie = without_provenance_mut(cookie);
        // SAFETY: the identifier is alive and locked, the address is whole, and the cookie is never followed.
        self.on_device(|id| check(unsafe { sys::rdma_join_multicast_ex(id, &mut attr, cookie) }))
    }

    /// Moves the identifier to a different channel. The caller keeps others from migrating in the opposite direction.
    pub(super) fn migrate(&mut self, to: &Arc<ChannelHandle>) -> Result<(), i32> {
        self.locked(|id| {
            let _in_use = lock(&to.in_use);
            // SAFETY: both channels are alive and locked, so every event read so far has been acknowledged.
            check(unsafe { sys::rdma_migrate_id(id, to.as_ptr()) })
        })?;
        self.channel = to.clone();
        Ok(())
    }
}

impl Drop for IdHandle {
    fn drop(&mut self) {
        if !self.raw.is_owned() && !self.raw.is_inherited() && !self.has_device() {
            // SAFETY: the identifier is alive and locked. It goes back to its owner without the placeholder.
            self.locked(|id| unsafe { (*id).verbs = null_mut() });
        }
        // SAFETY: nothing else uses the identifier. The call waits for a thread that is reading one of its events.
        if !self.raw.destroy(|id| unsafe { sys::rdma_destroy_id(id) }) {
            std::mem::forget(self.channel.clone());
        }
    }
}

/// `parameters`, pointing to `data` as its private data.
fn with_data(parameters: sys::rdma_conn_param, data: &[u8]) -> sys::rdma_conn_param {
    let private_data = if data.is_empty() { null() } else { data.as_ptr().cast() };
    sys::rdma_conn_param { private_data, private_data_len: data.len() as u8, ..parameters }
}

pub(super) fn event_name(kind: u32) -> String {
    // SAFETY: the function returns a static string for any value.
    unsafe { string(sys::rdma_event_str(kind)) }
}

/// Why `rdma_getaddrinfo` failed.
pub(super) enum LookupError {
    Errno(i32),
    /// The resolver's own message.
    Resolver(String),
}

/// Calls `each` with the source and the destination of each result of `rdma_getaddrinfo`.
pub(super) fn get_addr_info<T>(
    host: Option<&CStr>,
    service: &CStr,
    (space, flags): (PortSpace, u32),
    each: impl Fn(Option<SocketAddr>, Option<SocketAddr>) -> T,
) -> Result<Vec<T>, LookupError> {
    let hints = sys::rdma_addrinfo { ai_flags: flags as i32, ai_port_space: space.0 as i32, ..Default::default() };
    let mut list = null_mut();
    // SAFETY: the strings are terminated, and the list is read before it is freed, once.
    unsafe {
        match sys::rdma_getaddrinfo(host.map_or(null(), CStr::as_ptr), service.as_ptr(), &hints, &mut list) {
            0 => {}
            -1 => return Err(LookupError::Errno(errno())),
            code => return Err(LookupError::Resolver(string(libc::gai_strerror(code)))),
        }
        let found = std::iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref())
            .map(|entry| each(socket_address(entry.ai_src_addr), socket_address(entry.ai_dst_addr)))
            .collect();
        sys::rdma_freeaddrinfo(list);
        Ok(found)
    }
}
