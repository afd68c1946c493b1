//! Connecting through rdma_cm.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::{TestDevice, devices, fresh_port};

/// A listener, and a client that is ready to connect to it.
fn dial(device: &TestDevice) -> (CmId, End) {
    let address = device.fresh_address();
    (CmId::listening(address).unwrap(), End::new(CmId::resolved(address, PATIENCE).unwrap(), |qp| qp))
}

fn request(listener: &CmId) -> CmId {
    listener.next_request(PATIENCE).unwrap()
}

fn next_event(channel: &EventChannel) -> CmEvent {
    assert!(readable(channel, PATIENCE));
    channel.wait(PATIENCE).unwrap().expect("no event came")
}

#[track_caller]
fn assert_padded(got: &[u8], sent: &[u8]) {
    assert_eq!(&got[..sent.len()], sent);
    assert!(got[sent.len()..].iter().all(|&byte| byte == 0), "{got:?}");
}

#[test]
fn private_data_passes_up_to_the_limit_and_is_refused_past_it() {
    for device in devices() {
        let limits = device.open().capabilities().clone();
        let (ask, answer) = (limits.max_connect_data, limits.max_accept_data);
        assert_eq!(ask, if limits.protocol == Protocol::IWARP { 251 } else { 56 });
        for (asked, answered) in [(ask, answer), (3, 5)] {
            let (listener, client) = dial(&device);
            let words = [&format!("{} bytes", ask + 1)[..], &format!("allows {ask}")];
            fails(client.id.connect(&client.qp, &vec![1; ask + 1], PATIENCE), ErrorKind::MessageTooLarge, &words);
            thread::scope(|scope| {
                let connecting = scope.spawn(|| client.id.connect(&client.qp, &pattern(asked, 1), PATIENCE).unwrap());
                let server = End::new(request(&listener), |qp| qp);
                assert_padded(server.id.private_data(), &pattern(asked, 1));
                let too_much = server.id.accept(&server.qp, &vec![1; answer + 1], PATIENCE);
                fails(too_much, ErrorKind::MessageTooLarge, &[&format!("allows {answer}")]);
                server.id.accept(&server.qp, &pattern(answered, 2), PATIENCE).unwrap();
                assert_padded(&connecting.join().unwrap().private_data, &pattern(answered, 2));
            });
        }
    }
}

#[test]
fn nobody_listening_is_a_refusal_that_returns_the_receives() {
    for device in devices() {
        let (listener, mut client) = dial(&device);
        let address = listener.local_addr().unwrap().to_string();
        drop(listener);
        client.qp.recv(client.buf(b"x"), 4).unwrap();
        fails(
            client.id.connect(&client.qp, &[], PATIENCE),
            ErrorKind::ConnectionRefused,
            &[&address, "nobody listens"],
        );
        assert_eq!(client.next().token(), 4);
    }
}

#[test]
fn a_rejection_carries_its_private_data() {
    for device in devices() {
        let most = device.open().capabilities().max_reject_data;
        let (listener, client) = dial(&device);
        thread::scope(|scope| {
            let connecting = scope.spawn(|| client.id.connect(&client.qp, &[], PATIENCE));
            let request = request(&listener);
            fails(request.reject(&vec![1; most + 1]), ErrorKind::MessageTooLarge, &[&format!("allows {most}")]);
            request.reject(&pattern(most, 3)).unwrap();
            let error = fails(connecting.join().unwrap(), ErrorKind::Rejected, &["rejected"]);
            assert_padded(error.private_data(), &pattern(most, 3));
        });
    }
}

#[test]
fn a_dropped_request_is_a_rejection() {
    for device in devices() {
        let (listener, client) = dial(&device);
        thread::scope(|scope| {
            scope.spawn(|| drop(request(&listener)));
            fails(client.id.connect(&client.qp, &[], PATIENCE), ErrorKind::Rejected, &["rejected"]);
        });
    }
}

#[test]
fn blocking_calls_time_out() {
    let brief = Duration::from_millis(30);
    for device in devices() {
        let (listener, mut client) = dial(&device);
        fails(listener.next_request(brief), ErrorKind::TimedOut, &["nobody connected"]);
        client.qp.recv(client.buf(b"x"), 4).unwrap();
        fails(client.id.connect(&client.qp, &[], brief), ErrorKind::TimedOut, &["30ms", &device.ip.to_string()]);
        assert_eq!(client.next().token(), 4);
        let (client, _server) = device.pair();
        fails(client.id.wait_disconnected(brief), ErrorKind::TimedOut, &["did not disconnect"]);
    }
}

/// iWARP's kernel call goes on after the timeout, so the identifier cannot be changed.
#[test]
fn ece_options_are_refused_after_a_timeout_on_iwarp_with_that_as_the_cause() {
    for device in devices_without(Features::CONNECT_BY_HAND) {
        let (_listener, client) = dial(&device);
        fails(client.id.connect(&client.qp, &[], Duration::from_millis(30)), ErrorKind::TimedOut, &["30ms"]);
        fails(client.id.set_local_ece(Ece { vendor_id: 1, options: 1 }), ErrorKind::TimedOut, &["timed out"]);
    }
}

#[test]
fn accepting_a_peer_that_gave_up_ends_in_a_disconnection() {
    for device in devices() {
        let (listener, client) = dial(&device);
        client.id.start_connect(&client.qp, &[]).unwrap();
        let mut server = End::new(request(&listener), |qp| qp);
        server.qp.recv(server.buf(b"x"), 4).unwrap();
        drop((client.id, client.qp));
        match server.id.accept(&server.qp, &[], PATIENCE) {
            Ok(()) => server.id.wait_disconnected(PATIENCE).unwrap(),
            failed => drop(fails(failed, ErrorKind::Disconnected, &["gave up before"])),
        }
        assert_eq!(server.next().token(), 4);
    }
}

#[test]
fn either_side_can_disconnect_and_both_hear_of_it() {
    for device in devices() {
        for server_first in [false, true] {
            let (client, server) = device.pair();
            let (first, second) = if server_first { (server, client) } else { (client, server) };
            first.id.disconnect().unwrap();
            second.id.wait_disconnected(PATIENCE).unwrap();
            first.id.wait_disconnected(PATIENCE).unwrap();
            fails(second.qp.failure().map_or(Ok(()), Err), ErrorKind::Disconnected, &["the peer at", "disconnected"]);
            second.id.disconnect().unwrap();
        }
    }
}

#[test]
fn a_reset_queue_pair_is_stale_to_a_peer_that_still_has_its_connection() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let (mut client, server) = device.pair();
        let (listener, again) = dial(&device);
        client.qp.reset().unwrap();
        let words = [&format!("queue pair {}", client.qp.number())[..], "stale connection", "new queue pair"];
        fails(again.id.connect(&client.qp, &[], PATIENCE), ErrorKind::Rejected, &words);
        fails(listener.next_request(Duration::ZERO), ErrorKind::TimedOut, &["nobody connected"]);

        drop((client.id, server));
        let mut server = node(&device.open(), |qp| qp);
        let mut ids = None;
        eventually("the peer has forgotten the connection", || {
            client.qp.reset().unwrap();
            let id = CmId::resolved(listener.local_addr().unwrap(), PATIENCE).unwrap();
            id.start_connect(&client.qp, &[]).unwrap();
            eventually("there is an answer", || readable(&id, Duration::ZERO) || readable(&listener, Duration::ZERO));
            match listener.next_request(Duration::ZERO) {
                Ok(request) => ids = Some((id, request)),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
                    thread::sleep(Duration::from_millis(100));
                }
            }
            ids.is_some()
        });
        let (id, request) = ids.unwrap();
        server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
        request.start_accept(&server.qp, &[]).unwrap();
        assert!(matches!(next_event(id.channel()).kind, CmEventKind::Established(_)));
        client.qp.send(b"anew", 0).unwrap();
        assert_eq!(bytes(&server.done()), b"anew");
    }
}

#[test]
fn accepting_with_a_stale_queue_pair_says_so() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let (_client, mut server) = device.pair();
        let (listener, fresh) = dial(&device);
        server.qp.reset().unwrap();
        fresh.id.start_connect(&fresh.qp, &[]).unwrap();
        fails(request(&listener).accept(&server.qp, &[], PATIENCE), ErrorKind::Rejected, &["stale connection"]);
    }
}

#[test]
fn connections_run_over_ipv4_and_ipv6_and_know_their_addresses() {
    for device in devices() {
        for ip in [device.ip].into_iter().chain(device.ipv6().map(Into::into)) {
            let address = SocketAddr::new(ip, fresh_port());
            let (mut client, mut server) = connect(address, |qp| qp, |qp| qp);
            assert_eq!((client.id.peer_addr(), server.id.local_addr()), (Some(address), Some(address)));
            assert_eq!(server.id.peer_addr().unwrap().ip(), ip);
            assert_eq!((client.id.context().unwrap().name(), client.id.port()), (&device.name[..], 1));
            server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
            client.qp.send(b"over ip", 0).unwrap();
            assert_eq!(bytes(&server.done()), b"over ip");
        }
    }
}

#[test]
fn a_listener_learns_its_port_and_holds_it() {
    for device in devices() {
        let listener = CmId::listening((device.ip, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        assert_ne!(address.port(), 0);
        fails(CmId::listening(address), ErrorKind::AddrInUse, &[&address.to_string()]);
        drop(listener);
        CmId::listening(address.to_string()).unwrap();
    }
}

#[test]
fn different_read_depths_agree_on_the_lower() {
    for device in devices() {
        let deepest = device.open().capabilities().max_read_depth;
        for (ours, theirs) in [(8, deepest), (deepest, 8)] {
            let (mut client, server) =
                connect(device.fresh_address(), |qp| qp.read_depth(ours).send_depth(64), |qp| qp.read_depth(theirs));
            let depths = [&client, &server].map(|end| end.qp.query().unwrap());
            // siw's kernel raises what the accepting side takes to what the other asks to make.
            let forward = if device.name.starts_with("siw") { ours } else { 8 };
            let depths = depths.map(|info| (info.read_depth, info.peer_read_depth));
            assert_eq!(depths, [(forward, 8), (8, forward)], "{}", device.name);
            let (source, sink) = (server.shared(&pattern(64, 1), Access::REMOTE_READ), client.sink(64));
            for at in 0..64 {
                client.qp.read(sink.span(at..=at).unwrap(), source.remote().slice(at..).unwrap(), 0).unwrap();
            }
            (0..64).for_each(|_| client.succeeds());
            assert_eq!(contents(&sink), pattern(64, 1));
        }
    }
}

#[test]
fn a_late_receive_is_retried_after_a_short_delay() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let (mut client, mut server) = device.pair();
        for info in [client.qp.query().unwrap(), server.qp.query().unwrap()] {
            assert_eq!((info.rnr_delay, info.rnr_retries), (Duration::from_micros(640), 7));
        }
        client.qp.send(b"patient", 0).unwrap();
        assert!(client.cq.wait(Duration::from_millis(5)).unwrap().is_empty());
        server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
        assert_eq!(bytes(&server.done()), b"patient");
        client.succeeds();
    }
}

#[test]
fn one_thread_drives_both_sides_by_events() {
    for device in devices() {
        let (channel, address) = (EventChannel::new().unwrap(), device.fresh_address());
        let [listener, id] = [(); 2].map(|()| CmId::with_channel(&channel, PortSpace::TCP).unwrap());
        listener.bind(address).and_then(|()| listener.listen(1)).unwrap();
        fails(listener.next_request(PATIENCE), ErrorKind::InvalidInput, &["shared channel", "migrate"]);
        assert!(channel.wait(Duration::ZERO).unwrap().is_none());

        id.start_resolve(address, PATIENCE).unwrap();
        let event = next_event(&channel);
        assert!(event.id == id.key() && matches!(event.kind, CmEventKind::Resolved), "{event:?}");
        let mut client = End::new(id, |qp| qp);
        client.id.start_connect(&client.qp, b"hi").unwrap();

        let event = next_event(&channel);
        assert_eq!(event.id, listener.key());
        let CmEventKind::Request(id) = event.kind else { panic!("{event:?}") };
        let mut server = End::new(id, |qp| qp);
        server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
        server.id.start_accept(&server.qp, &[]).unwrap();

        let keys = [client.id.key(), server.id.key()];
        let both_hear = |expected: fn(&CmEventKind) -> bool| {
            let events = [next_event(&channel), next_event(&channel)];
            let heard = |key| events.iter().any(|event| event.id == key && expected(&event.kind));
            assert!(keys.into_iter().all(heard), "{events:?}");
        };
        both_hear(|kind| matches!(kind, CmEventKind::Established(_)));
        client.qp.send(b"events", 0).unwrap();
        assert_eq!(bytes(&server.done()), b"events");
        client.id.disconnect().unwrap();
        both_hear(|kind| matches!(kind, CmEventKind::Disconnected));
    }
}

#[test]
fn migration_takes_unread_events_along() {
    for device in devices() {
        let (client, mut server) = device.pair();
        client.id.disconnect().unwrap();
        assert!(readable(&server.id, PATIENCE));
        let channel = EventChannel::new().unwrap();
        server.id.migrate(Some(&channel)).unwrap();
        let event = next_event(&channel);
        assert!(event.id == server.id.key() && matches!(event.kind, CmEventKind::Disconnected), "{event:?}");
        fails(server.id.wait_disconnected(PATIENCE), ErrorKind::InvalidInput, &["shared channel"]);
        server.id.migrate(None).unwrap();
        assert!(server.id.is_disconnected().unwrap());
    }
}

#[test]
fn an_identifier_with_unread_events_drops_at_once() {
    for device in devices() {
        let (listener, client) = dial(&device);
        client.id.start_connect(&client.qp, &[]).unwrap();
        assert!(readable(&listener, PATIENCE));
        drop(listener);
        assert!(matches!(next_event(client.id.channel()).kind, CmEventKind::Failed(_)));

        let (client, server) = device.pair();
        drop(client);
        assert!(readable(&server.id, PATIENCE));
        drop(server);
    }
}

#[test]
fn steps_out_of_order_are_refused() {
    for device in devices() {
        let (idle, spare) = (CmId::new(PortSpace::TCP).unwrap(), node(&device.open(), |qp| qp));
        fails(idle.context(), ErrorKind::NotConnected, &["resolve"]);
        fails(idle.connect(&spare.qp, &[], PATIENCE), ErrorKind::InvalidInput, &["resolve"]);
        fails(idle.accept(&spare.qp, &[], PATIENCE), ErrorKind::InvalidInput, &["only a request"]);
        fails(idle.reject(&[]), ErrorKind::InvalidInput, &["only a request"]);
        fails(idle.next_request(PATIENCE), ErrorKind::InvalidInput, &["does not listen"]);
        fails(idle.disconnect(), ErrorKind::InvalidInput, &["drop it"]);
        fails(CmId::resolved("without a port", PATIENCE), ErrorKind::InvalidInput, &["HOST:PORT"]);

        let ((_listener, fresh), (used, _server)) = (dial(&device), device.pair());
        fails(fresh.id.connect(&used.qp, &[], PATIENCE), ErrorKind::InvalidInput, &["connected before"]);
        for other in devices().iter().filter(|other| other.name != device.name) {
            let elsewhere = node(&other.open(), |qp| qp);
            fails(
                fresh.id.connect(&elsewhere.qp, &[], PATIENCE),
                ErrorKind::InvalidInput,
                &[&device.name, &other.name],
            );
        }
    }
}

#[test]
fn address_reuse_lets_two_identifiers_bind() {
    for device in devices() {
        let address = device.fresh_address();
        let bind = |reuse| {
            let id = CmId::new(PortSpace::TCP)?;
            id.set_reuse_addr(reuse).and_then(|()| id.bind(address)).map(|()| id)
        };
        let _both = (bind(true).unwrap(), bind(true).unwrap());
        fails(bind(false), ErrorKind::AddrInUse, &[&address.to_string()]);
    }
}

#[test]
fn the_type_of_service_reaches_the_path() {
    for device in devices() {
        let (listener, id) = (CmId::listening(device.fresh_address()).unwrap(), CmId::new(PortSpace::TCP).unwrap());
        id.set_tos(0x68).unwrap();
        id.resolve(listener.local_addr().unwrap(), PATIENCE).unwrap();
        let client = End::new(id, |qp| qp);
        thread::scope(|scope| {
            let connecting = scope.spawn(|| client.id.connect(&client.qp, &[], PATIENCE).unwrap());
            let server = End::new(request(&listener), |qp| qp);
            server.id.accept(&server.qp, &[], PATIENCE).unwrap();
            connecting.join().unwrap();
            if device.has(Features::CONNECT_BY_HAND) {
                // Within an InfiniBand subnet it is only a hint to the subnet manager.
                let routed = client.pd.context().port(1).unwrap().needs_gid;
                assert_eq!(client.qp.query().unwrap().path.traffic_class, if routed { 0x68 } else { 0 });
                server.id.notify_established().unwrap();
            } else {
                fails(server.id.notify_established(), ErrorKind::Unsupported, &[&device.name]);
            }
        });
        fails(listener.set_only_v6(true), ErrorKind::InvalidInput, &["before listening"]);
    }
}

#[test]
fn librdmacm_looks_addresses_up() {
    for device in devices() {
        let address = device.fresh_address();
        let (host, port) = (address.ip().to_string(), address.port().to_string());
        assert_eq!(AddrInfo::to_connect(&host, &port, PortSpace::TCP).unwrap()[0].destination, Some(address));
        let passive = AddrInfo::to_listen(Some(&host), &port, PortSpace::UDP).unwrap()[0];
        assert_eq!((passive.source, passive.destination), (Some(address), None));
        let unknown = AddrInfo::to_connect(&host, "no-such-service", PortSpace::TCP);
        fails(unknown, ErrorKind::InvalidInput, &["no-such-service"]);
        fails(AddrInfo::to_connect("a\0b", &port, PortSpace::TCP), ErrorKind::InvalidInput, &["zero byte"]);
    }
}
