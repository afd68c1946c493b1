//! Connections that are open when the locked memory runs out.

use std::io::IoSlice;

use rdma_verbs::{Access, Connection, ErrorKind, Features, Listener, Shared};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::isolation::isolated;
use crate::script::both;
use crate::support::pair::{PATIENCE, contents, fails, pattern};
use crate::support::resources::pinned_kib;
use crate::support::{TestDevice, devices};

const LEN: usize = 100_000;

fn pair(device: &TestDevice) -> (Connection, Connection) {
    let listener = Listener::bind(device.fresh_address()).unwrap();
    both(|| Connection::connect(listener.local_addr()).unwrap(), || listener.accept_timeout(PATIENCE).unwrap())
}

fn write_and_read(client: &Connection, theirs: &Shared, bytes: &[u8]) {
    let mut copy = vec![0; bytes.len()];
    client.write(bytes, theirs.remote()).and_then(|()| client.read(&mut copy, theirs.remote())).unwrap();
    assert!(copy == bytes && contents(theirs) == bytes);
}

#[test]
fn an_open_connection_goes_on_without_registering_anything() {
    isolated(|| {
        for device in devices() {
            let ((client, server), usual) = (pair(&device), getrlimit(Resource::Memlock));
            let (bytes, theirs) =
                (pattern(LEN, 1), server.pd().alloc_shared(LEN, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap());
            let source = client.pd().register(bytes.clone()).unwrap().freeze(Access::empty()).unwrap();
            server.set_recv_timeout(PATIENCE);
            let has_atomics = device.has(Features::ATOMICS);
            let word = has_atomics.then(|| server.pd().alloc_shared(8, Access::REMOTE_ATOMIC).unwrap());
            setrlimit(Resource::Memlock, Rlimit { current: Some(4096), ..usual }).unwrap();
            fails(client.pd().alloc(1), ErrorKind::LockedMemory, &["ulimit -l"]);

            for len in [100, 2000, LEN] {
                let parts = [IoSlice::new(&bytes[..9]), IoSlice::new(&bytes[9..len])];
                let send = || {
                    client.send(&bytes[..len]).unwrap();
                    client.send_vectored(&parts).unwrap();
                    client.send_from(&source, ..len).unwrap();
                };
                both(send, || (0..3).for_each(|_| assert!(*server.recv().unwrap().unwrap() == bytes[..len])));
            }
            write_and_read(&client, &theirs, &bytes);
            if let Some(word) = word {
                assert_eq!([5, 1].map(|amount| client.fetch_add(word.remote(), amount).unwrap()), [0, 5]);
            }

            // It takes the memory that makes it fast once there is some again.
            setrlimit(Resource::Memlock, usual).unwrap();
            let before = pinned_kib();
            assert!((0..10).any(|round| {
                write_and_read(&client, &theirs, &pattern(LEN, round));
                pinned_kib() > before
            }));
        }
    });
}
