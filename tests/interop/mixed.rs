//! C and Rust on the same objects: C's through `from_raw`, and Rust's through `as_raw`. The C is in `c/side.c`.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null};

use interop_c as _;
use rdma_verbs::{
    Access, Ah, CmEventKind, CmId, CompletionChannel, Context, Cq, EventChannel, Features, Mr, Op, Ownership, Pd,
    PortSpace, Qp, QpControl, RawCq, RawQp, Reliable, RemoteSlice, sys,
};

use crate::programs::devices_by;
use crate::support::pair::{End, PATIENCE, buf, eventually, next, pattern};
use crate::support::{TestDevice, devices};

#[repr(C)]
struct Side {
    context: NonNull<sys::ibv_context>,
    pd: NonNull<sys::ibv_pd>,
    channel: NonNull<sys::ibv_comp_channel>,
    cq: NonNull<sys::ibv_cq>,
    qp: NonNull<sys::ibv_qp>,
    events: NonNull<sys::rdma_event_channel>,
    id: NonNull<sys::rdma_cm_id>,
}

unsafe extern "C" {
    fn side_open(side: *mut Side, name: *const c_char) -> c_int;
    fn side_close(side: *const Side) -> c_int;
    fn side_register(pd: *mut sys::ibv_pd, bytes: *mut c_void, len: usize, readable: c_int) -> *mut sys::ibv_mr;
    fn side_deregister(mr: *mut sys::ibv_mr) -> c_int;
    fn side_create_ah(pd: *mut sys::ibv_pd, gid_index: c_int) -> *mut sys::ibv_ah;
    fn side_post_recv(qp: *mut sys::ibv_qp, mr: *mut sys::ibv_mr, wr_id: u64) -> c_int;
    fn side_post_send(qp: *mut sys::ibv_qp, mr: *mut sys::ibv_mr, to: *const sys::ibv_mr, wr_id: u64) -> c_int;
    fn side_poll(cq: *mut sys::ibv_cq) -> c_int;
}

impl Side {
    fn open(device: &TestDevice) -> Self {
        let (mut side, name) = (MaybeUninit::uninit(), CString::new(&*device.name).unwrap());
        // SAFETY: on success C has set every field to an object.
        unsafe {
            assert_eq!(side_open(side.as_mut_ptr(), name.as_ptr()), 0);
            side.assume_init()
        }
    }

    /// Wraps all but the two queues.
    ///
    /// # Safety
    /// It is called once, and `ownership` is kept to.
    unsafe fn wrap(&self, ownership: Ownership) -> (Pd, CompletionChannel, CmId) {
        // SAFETY: each object was made from the one that it is wrapped with, and has not been used.
        unsafe {
            let context = Context::from_raw(self.context, ownership).unwrap();
            let events = EventChannel::from_raw(self.events, ownership).unwrap();
            let id = CmId::from_raw(&events, self.id, ownership);
            let channel = CompletionChannel::from_raw(&context, self.channel, ownership).unwrap();
            (Pd::from_raw(&context, self.pd, ownership), channel, id)
        }
    }
}

/// Accepts the client of `connect` with an end that is all Rust.
pub fn accept_while(listener: &CmId, connect: impl FnOnce()) -> End {
    std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            let end = End::new(listener.next_request(PATIENCE).unwrap(), |qp| qp);
            end.id.accept(&end.qp, &[], PATIENCE).unwrap();
            end
        });
        connect();
        server.join().unwrap()
    })
}

/// Connects `qp` through `id`, by its events, and returns the other end.
fn connect(device: &TestDevice, id: &CmId, qp: &QpControl) -> End {
    let address = device.fresh_address();
    let event = || id.channel().wait(PATIENCE).unwrap().expect("no event came").kind;
    accept_while(&CmId::listening(address).unwrap(), || {
        id.start_resolve(address, PATIENCE).unwrap();
        assert!(matches!(event(), CmEventKind::Resolved));
        id.start_connect(qp, &[]).unwrap();
        assert!(matches!(event(), CmEventKind::Established(_)));
    })
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn rust_takes_over_what_c_made_and_destroys_it() {
    for device in devices() {
        // librdmacm keeps some descriptors from its first use on.
        let _warm = device.pair();
        let before = open_descriptors();
        let (side, mut memory) = (Side::open(&device), pattern(5000, 1));
        // SAFETY: C hands everything over unused, and the region is over exactly `memory`.
        let (id, channel, mut cq, mut qp, mr) = unsafe {
            let mr =
                NonNull::new(side_register(side.pd.as_ptr(), memory.as_mut_ptr().cast(), memory.len(), 0)).unwrap();
            let (pd, channel, id) = side.wrap(Ownership::Owned);
            let cq = Cq::from_raw(pd.context(), side.cq, Some(&channel), Ownership::Owned);
            let qp = Qp::<Reliable>::from_raw(&pd, side.qp, &cq, &cq).unwrap();
            (id, channel, cq, qp, Mr::from_raw(&pd, mr, memory, Ownership::Owned))
        };
        assert_eq!((qp.as_raw(), qp.pd().context().name()), (side.qp.as_ptr(), &*device.name));
        let mut peer = connect(&device, &id, &qp);

        peer.qp.recv(peer.buf(&[0; 5000]), 0).unwrap();
        cq.arm().unwrap();
        qp.send(mr.into_buf().unwrap(), 7).unwrap();
        assert!(*peer.done().into_bufs().next().unwrap() == pattern(5000, 1));
        assert_eq!(channel.wait(PATIENCE).unwrap(), Some(cq.id()));
        let sent = cq.poll().unwrap().next().unwrap();
        assert_eq!((sent.op(), sent.token(), sent.status().is_ok()), (Op::Send, 7, true));

        qp.recv(sent.into_bufs(), 8).unwrap();
        peer.qp.send(peer.buf(b"into C's region"), 0).unwrap();
        let mut received = None;
        eventually("the answer arrives", || {
            received = cq.poll().unwrap().next();
            received.is_some()
        });
        assert_eq!(&*received.unwrap().into_bufs().next().unwrap(), b"into C's region");

        drop((id, channel, cq, qp, peer));
        assert_eq!(open_descriptors(), before, "{}", device.name);
    }
}

#[test]
fn rust_borrows_what_c_made_and_leaves_it_whole() {
    for device in devices() {
        let side = Side::open(&device);
        {
            // SAFETY: C destroys the objects after this block, which drops every handle.
            let (id, cq, qp) = unsafe {
                let (pd, channel, id) = side.wrap(Ownership::Borrowed);
                let cq = RawCq::from_raw(pd.context(), side.cq, Some(&channel), Ownership::Borrowed);
                let qp = RawQp::<Reliable>::from_raw(&pd, side.qp, &cq, &cq, Ownership::Borrowed).unwrap();
                (id, cq, qp)
            };
            // Rust connects, allocates and polls; C posts.
            let mut peer = connect(&device, &id, &qp);
            peer.qp.recv(peer.buf(&[0; 64]), 0).unwrap();
            let message = qp.pd().register(b"posted by C".to_vec()).unwrap();
            // SAFETY: the region is left alone until the request has completed.
            assert_eq!(unsafe { side_post_send(side.qp.as_ptr(), message.as_raw(), null(), 41) }, 0);
            let mut entries = [MaybeUninit::new(sys::ibv_wc::default())];
            // SAFETY: the entry is initialised.
            eventually("the send completes", || unsafe { !cq.poll(&mut entries).unwrap().is_empty() });
            // SAFETY: likewise.
            let done = unsafe { entries[0].assume_init() };
            assert_eq!((done.wr_id, done.status), (41, sys::IBV_WC_SUCCESS));
            assert_eq!(&*peer.done().into_bufs().next().unwrap(), b"posted by C");
        }
        // SAFETY: Rust has no handle left.
        assert_eq!(unsafe { side_close(&side) }, 0, "{}", device.name);
    }
}

#[test]
fn c_posts_and_polls_on_what_rust_made() {
    for device in devices() {
        let pd = device.open().alloc_pd().unwrap();
        let cq = pd.context().cq(32).build_raw().unwrap();
        let (qp, id) = (pd.qp().build_raw(&cq, &cq).unwrap(), CmId::new(PortSpace::TCP).unwrap());
        let mut peer = connect(&device, &id, &qp);
        let (outbox, inbox) = (pd.register(pattern(3000, 2)).unwrap(), pd.alloc(3000).unwrap());
        let target = peer.pd.alloc_shared(3000, Access::REMOTE_WRITE).unwrap();
        peer.qp.recv(peer.buf(&[0; 3000]), 0).unwrap();

        // SAFETY: the queues are raw, and Rust touches neither region until its requests have completed.
        unsafe {
            assert_eq!(side_post_recv(qp.as_raw(), inbox.as_raw(), 1), 0);
            assert_eq!(side_post_send(qp.as_raw(), outbox.as_raw(), target.as_raw(), 2), 0);
            assert_eq!(side_post_send(qp.as_raw(), outbox.as_raw(), null(), 3), 0);
            assert_eq!([side_poll(cq.as_raw()), side_poll(cq.as_raw())], [2, 3]);
        }
        assert!(*peer.done().into_bufs().next().unwrap() == *outbox);
        let mut written = vec![0; 3000];
        target.read_at(0, &mut written).unwrap();
        assert!(written == *outbox);

        peer.qp.send(peer.buf(&pattern(3000, 3)), 0).unwrap();
        // SAFETY: the queue is raw.
        assert_eq!(unsafe { side_poll(cq.as_raw()) }, 1);
        assert!(*inbox == pattern(3000, 3));
    }
}

#[test]
fn a_rust_peer_reads_what_c_registered_in_a_rust_domain() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let mut memory = pattern(2000, 4);
        // SAFETY: the memory is only read until it is deregistered.
        let mr = unsafe { side_register(server.pd.as_raw(), memory.as_mut_ptr().cast(), memory.len(), 1).as_mut() };
        let mr = mr.unwrap();
        let sink = client.qp.attach(&client.pd.alloc_shared(2000, Access::REMOTE_WRITE).unwrap()).unwrap();
        client.qp.read(sink.span(..).unwrap(), RemoteSlice::new(mr.addr as u64, 2000, mr.rkey).unwrap(), 0).unwrap();
        assert_eq!(client.done().op(), Op::Read);
        // SAFETY: the READ has completed.
        assert_eq!(unsafe { side_deregister(mr) }, 0);
        let mut read = vec![0; 2000];
        sink.read_at(0, &mut read).unwrap();
        assert!(read == memory);
    }
}

#[test]
fn a_datagram_takes_an_address_handle_that_c_made() {
    for device in devices_by(Features::UNRELIABLE).0 {
        let pd = device.open().alloc_pd().unwrap();
        let gid_index = pd.context().default_gid(1).unwrap().index as c_int;
        // SAFETY: the handle is new, and of this domain.
        let ah = unsafe {
            Ah::from_raw(&pd, NonNull::new(side_create_ah(pd.as_raw(), gid_index)).unwrap(), Ownership::Owned)
        };
        let mut cq = pd.context().cq(32).build().unwrap();
        let mut qp = pd.qp().datagram().build(&cq, &cq).unwrap();
        let itself = qp.destination(&ah, qp.number(), qp.qkey()).unwrap();
        qp.recv(buf(&pd, &[0; 64]), 0).unwrap();
        qp.send_to(buf(&pd, b"by C's path"), &itself, 0).unwrap();
        let received = [next(&mut cq), next(&mut cq)].into_iter().find(|done| done.op() == Op::Recv).unwrap();
        assert_eq!(&*received.into_bufs().next().unwrap(), b"by C's path");
    }
}
