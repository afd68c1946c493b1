//! Choosing a connection's address, domain and traffic class, and the memory that its messages end up in.

use std::time::Duration;

use rdma_verbs::{Access, Connection, DeviceRegion, ErrorKind, Foreign, Listener, Pd, Shared};

use crate::common::*;
use crate::support::devices;

#[test]
fn a_client_connects_from_the_address_that_it_names() {
    for device in devices() {
        let (listener, ip) = (listen(&device, &options().traffic_class(0x68)), device.fresh_address().ip());
        let (client, server) = connect(&listener, &options().local_ip(ip).traffic_class(0x68));
        assert_eq!((client.local_addr().ip(), server.peer_addr().ip()), (ip, ip));
        client.send(b"hi").unwrap();
        expect(&server, b"hi");

        let loopback = options().local_ip([127, 0, 0, 1].into());
        fails(Connection::connect_with(listener.local_addr(), &loopback), ErrorKind::NoDevice, "127.0.0.1");
        fails(
            Listener::bind_with(device.fresh_address(), &options().send_depth(15)),
            ErrorKind::InvalidInput,
            "16..=4096",
        );
    }
}

#[test]
fn a_connection_uses_the_domain_that_it_is_given() {
    for device in devices() {
        let pd = device.open().alloc_pd().unwrap();
        let (bytes, options) = (pattern(50_000, 1), options().pd(&pd));
        let (source, sink, listener) = (frozen(&pd, &bytes), shared(&pd, bytes.len()), listen(&device, &options));
        let (client, server) = connect(&listener, &options);
        assert!([client.pd(), server.pd(), &listener.pd().unwrap()].iter().all(|its| its.as_raw() == pd.as_raw()));
        both(|| client.send_from(&source, ..).unwrap(), || server.recv_into(&sink, ..).unwrap());
        assert!(contents(&sink, 0..bytes.len()) == bytes);

        for other in devices().into_iter().filter(|other| other.name != device.name) {
            let elsewhere = options.clone().local_ip(other.fresh_address().ip());
            fails(Connection::connect_with(other.fresh_address(), &elsewhere), ErrorKind::InvalidInput, &device.name);
        }
    }
}

/// Stands for a GPU's memory. The test looks at it through the second value.
fn device_region(pd: &Pd, len: usize) -> (DeviceRegion, Shared) {
    let owner = shared(pd, len);
    let start = std::ptr::NonNull::new(owner.as_ptr()).unwrap();
    // SAFETY: the owner keeps the bytes mapped, and Rust reaches them only through atomics.
    let memory = unsafe { Foreign::new(start, len, owner.clone()) };
    (pd.register_foreign(&memory, Access::REMOTE_WRITE).unwrap(), owner)
}

#[test]
fn a_device_region_takes_reads_and_zero_copy_messages_and_leaves_the_others() {
    for device in devices() {
        let ((client, server), bytes) = (pair(&device), pattern(50_000, 1));
        let ((region, view), source) = (device_region(server.pd(), 60_000), frozen(client.pd(), &bytes));
        client.send(b"short").unwrap();
        fails(server.recv_into_device(&region, ..), ErrorKind::Unsupported, "it stays, for recv");
        expect(&server, b"short");

        let received =
            both(|| client.send_from(&source, ..).unwrap(), || server.recv_into_device(&region, 7..).unwrap());
        assert!(received.1 == Some(bytes.len()) && contents(&view, 7..50_007) == bytes);

        let theirs = shared(client.pd(), 8);
        theirs.write_at(0, b"by READs").unwrap();
        server.read_list(&region, &[(100..108, theirs.remote())]).unwrap();
        assert_eq!(contents(&view, 100..108), b"by READs");
    }
}

#[test]
fn a_message_that_has_landed_in_a_device_region_is_received_only_there() {
    for device in devices() {
        let ((client, server), bytes) = (pair(&device), pattern(50_000, 1));
        let ((region, view), source) = (device_region(server.pd(), 60_000), frozen(client.pd(), &bytes));
        // Each call gives up at once, so the one that answers the offer seldom sees the message through.
        server.set_recv_timeout(Duration::ZERO);
        let mut early = None;
        let answer = || {
            eventually("the first bytes land", || {
                early = server.recv_into_device(&region, ..).ok();
                contents(&view, 1..9) == bytes[1..9]
            });
        };
        both(answer, || client.send_from(&source, ..).and_then(|()| client.flush()).unwrap());
        server.set_recv_timeout(PATIENCE);
        if early.is_none() {
            fails(server.recv(), ErrorKind::InvalidInput, "recv_into_device");
            fails(server.recv_into_device(&region, 1..), ErrorKind::InvalidInput, "offset 0");
            assert_eq!(server.recv_into_device(&region, ..).unwrap(), Some(bytes.len()));
        }
        assert!(contents(&view, 0..bytes.len()) == bytes);
    }
}

#[test]
#[cfg(feature = "bytes")]
fn a_message_becomes_bytes_in_place() {
    for device in devices() {
        let (client, server) = pair(&device);
        for len in [0, 64, 500, 5000] {
            client.send(&pattern(len, 1)).unwrap();
            let message = server.recv().unwrap().unwrap();
            let (start, bytes) = (message.as_ptr(), bytes::Bytes::from(message));
            assert!(bytes == pattern(len, 1) && (len <= 64 || bytes.as_ptr() == start));
        }
    }
}
