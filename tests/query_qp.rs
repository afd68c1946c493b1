//! Connections on providers whose `ibv_query_qp` is incomplete or missing. This program defines that function itself,
//! so it has a target of its own.

mod support;

use std::ffi::c_void;
use std::sync::Mutex;

use rdma_verbs::{Access, Connection, Features, Listener, sys};
use support::devices;
use support::pair::*;

#[derive(Clone, Copy, PartialEq)]
enum Manner {
    /// As on Chelsio's cards, and on Intel's in iWARP mode.
    WithoutReadDepths,
    /// As on MANA.
    Unsupported,
}

static MANNER: Mutex<Manner> = Mutex::new(Manner::Unsupported);

/// # Safety
/// As for libibverbs's.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_qp(qp: *mut c_void, attr: *mut sys::ibv_qp_attr, mask: i32, init: *mut c_void) -> i32 {
    type Query = unsafe extern "C" fn(*mut c_void, *mut sys::ibv_qp_attr, i32, *mut c_void) -> i32;
    if *MANNER.lock().unwrap() == Manner::Unsupported {
        return libc::EOPNOTSUPP;
    }
    // SAFETY: the library's function has this type, and the arguments are the caller's.
    unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        let query = std::mem::transmute::<*mut c_void, Query>(libc::dlsym(library, c"ibv_query_qp".as_ptr()));
        let code = query(qp, attr, mask, init);
        ((*attr).max_rd_atomic, (*attr).max_dest_rd_atomic) = (0, 0);
        code
    }
}

fn reads<Id>(client: &mut End<rdma_verbs::Reliable, Id>, server: &End<rdma_verbs::Reliable, Id>) {
    let (source, sink) = (server.shared(b"far", Access::REMOTE_READ), client.sink(3));
    client.qp.read(sink.span(..).unwrap(), source.remote(), 0).unwrap();
    client.succeeds();
    assert_eq!(contents(&sink), b"far");
}

#[test]
fn connections_need_no_query_of_the_queue_pair() {
    for manner in [Manner::WithoutReadDepths, Manner::Unsupported] {
        *MANNER.lock().unwrap() = manner;
        for device in devices() {
            let (mut client, mut server) = device.pair();
            reads(&mut client, &server);
            reads(&mut server, &client);
            let depth = client.qp.query().ok().map(|info| info.read_depth);
            assert_eq!(depth, (manner == Manner::WithoutReadDepths).then_some(0));

            if device.has(Features::CONNECT_BY_HAND) {
                let [mut client, server] = [(); 2].map(|()| node(&device.open(), |qp| qp));
                by_hand(&client.qp, &server.qp);
                reads(&mut client, &server);
            }

            let (address, message) = (device.fresh_address(), pattern(300, 1));
            let listener = Listener::bind(address).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| assert_eq!(listener.accept().unwrap().recv().unwrap().unwrap()[..], message));
                Connection::connect(address).unwrap().send(&message).unwrap();
            });
        }
    }
}
