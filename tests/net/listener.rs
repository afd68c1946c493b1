//! Connecting and accepting.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use rdma_verbs::{Connection, ErrorKind, Listener, Protocol};

use crate::common::*;
use crate::stranger::{Stranger, hello};
use crate::support::devices;

#[test]
fn silent_clients_hold_up_nobody() {
    for device in devices() {
        let listener = listen(&device, &options().connect_timeout(100 * PATIENCE));
        let address = listener.local_addr();
        let visit = || {
            let is_iwarp = device.open().capabilities().protocol == Protocol::IWARP;
            let socket = is_iwarp.then(|| TcpStream::connect(address).unwrap());
            let silent: Vec<_> = (0..3).map(|_| Stranger::knock(address, &hello(1, 8)).unwrap()).collect();
            (Connection::connect_with(address, &options()).unwrap(), socket, silent)
        };
        let (visitors, server) = both(visit, || listener.accept_timeout(PATIENCE).unwrap());
        visitors.0.send(b"first").unwrap();
        expect(&server, b"first");
        fails(listener.accept_timeout(BRIEF), ErrorKind::TimedOut, "nobody connected");
    }
}

#[test]
fn a_silent_client_is_dropped_after_the_connect_timeout() {
    for device in devices() {
        let listener = listen(&device, &options().connect_timeout(BRIEF));
        let wait = || {
            let mut error = None;
            eventually("the client is turned away", || {
                assert!(now(listener.try_accept()).is_none());
                error = listener.take_error();
                error.is_some()
            });
            Err::<(), _>(error.unwrap())
        };
        let (stranger, error) = both(|| Stranger::knock(listener.local_addr(), &hello(1, 8)), wait);
        fails(error, ErrorKind::TimedOut, "did not finish the handshake");
        // On a slow machine it is cut off within the handshake, which is an error.
        if let Ok(stranger) = stranger {
            stranger.end.id.wait_disconnected(PATIENCE).unwrap();
        }
    }
}

#[test]
fn connecting_fails_with_the_cause() {
    fails(Connection::connect("no port"), ErrorKind::InvalidInput, "HOST:PORT");
    fails(Listener::bind("no port"), ErrorKind::InvalidInput, "HOST:PORT");
    for device in devices() {
        fails(
            Connection::connect_with(device.fresh_address(), &options()),
            ErrorKind::ConnectionRefused,
            "nobody listens",
        );
        let listener = listen(&device, &options());
        fails(Listener::bind(listener.local_addr()), ErrorKind::AddrInUse, &listener.local_addr().to_string());
        let start = std::time::Instant::now();
        let hasty = options().connect_timeout(Duration::from_millis(200));
        fails(Connection::connect_with(listener.local_addr(), &hasty), ErrorKind::TimedOut, "connect_timeout");
        // siw gives up by itself after 10 s, and until then the kernel holds whoever destroys the identifier.
        assert!(start.elapsed() < Duration::from_secs(9), "{:?}", start.elapsed());

        // The request that was given up is no obstacle.
        let (client, server) = connect(&listener, &options());
        client.send(b"second try").unwrap();
        expect(&server, b"second try");
    }
}

#[test]
fn one_listener_serves_every_device_and_each_address_is_tried() {
    let listener = Listener::bind_with((Ipv4Addr::UNSPECIFIED, crate::support::fresh_port()), &options()).unwrap();
    for device in devices().iter().filter(|device| device.ip.is_ipv4()) {
        let addresses = [device.fresh_address(), SocketAddr::new(device.ip, listener.local_addr().port())];
        let connect = || Connection::connect_with(&addresses[..], &options()).unwrap();
        let (client, server) = both(connect, || listener.accept_timeout(PATIENCE).unwrap());
        assert_eq!((client.peer_addr(), server.pd().context().name()), (addresses[1], &*device.name));
    }
}

#[test]
fn ipv6_works_and_the_system_can_pick_the_port() {
    for ip in devices().iter().filter_map(|device| device.ipv6()) {
        let (client, server) = connect(&Listener::bind_with((ip, 0), &options()).unwrap(), &options());
        client.send(b"six").unwrap();
        expect(&server, b"six");
        assert_eq!(server.peer_addr().ip(), ip);
    }
}
