//! Closing, shutting down and timeouts.

use std::time::Duration;

use rdma_verbs::{Connection, ErrorKind};

use crate::common::*;
use crate::support::{devices, resources};

#[test]
fn closing_or_dropping_delivers_everything_to_a_peer_that_reads_later() {
    let ends: [fn(Connection); 2] = [|end| end.close().unwrap(), drop];
    for (device, end) in devices().iter().flat_map(|device| ends.map(|end| (device, end))) {
        let (client, server) = pair(device);
        let messages = [0, 5, 1000, 50_000, 7].map(|len| pattern(len, 1));
        messages.iter().for_each(|message| client.send(message).unwrap());
        end(client);
        messages.iter().for_each(|message| expect(&server, message));
        assert!(server.recv().unwrap().is_none() && server.try_recv().unwrap().is_none());
        fails(server.send(b"late"), ErrorKind::Disconnected, "has closed");
        server.close().unwrap();
    }
}

#[test]
fn an_answer_to_a_peer_that_has_closed_since_it_asked_fails() {
    for device in devices() {
        let (client, server) = pair(&device);
        client.send(b"question").unwrap();
        expect(&server, b"question");
        client.close().unwrap();
        fails(server.send(b"answer"), ErrorKind::Disconnected, "has closed");
    }
}

/// The first `recv` polls both messages, and leaves the second one's completion to the next call.
#[test]
fn an_answer_fails_too_if_the_peer_asked_twice_before_it_closed() {
    for (device, len) in devices().iter().flat_map(|device| [(device, 1), (device, 500)]) {
        let (client, server) = pair(device);
        client.send(b"one").and_then(|()| client.send(b"two")).and_then(|()| client.flush()).unwrap();
        expect(&server, b"one");
        client.close().unwrap();
        fails(server.send(&pattern(len, 1)), ErrorKind::Disconnected, "has closed");
        expect(&server, b"two");
    }
}

#[test]
fn closing_a_shared_connection_ends_the_calls_that_wait_on_it() {
    for device in devices() {
        let (client, server) = pair(&device);
        let close = || {
            std::thread::sleep(Duration::from_millis(50));
            client.send(b"last").unwrap();
            client.close().unwrap();
        };
        fails(both(close, || client.recv()).1, ErrorKind::Disconnected, "this side has closed");
        fails(client.send(b"late"), ErrorKind::Disconnected, "this side has closed");
        client.close().unwrap();
        expect(&server, b"last");
        assert!(server.recv().unwrap().is_none());
    }
}

#[test]
fn a_client_can_be_gone_before_it_is_accepted() {
    for device in devices() {
        let listener = listen(&device, &options());
        let visit = || Connection::connect_with(listener.local_addr(), &options()).unwrap().send(b"bye").unwrap();
        let ((), server) = both(visit, || listener.accept_timeout(PATIENCE).unwrap());
        expect(&server, b"bye");
        assert!(server.recv().unwrap().is_none());
    }
}

#[test]
fn both_sides_can_close_at_once_after_the_queues_have_wrapped() {
    for device in devices() {
        for _ in 0..5 {
            let (client, server) = pair(&device);
            let talk = |end: Connection| {
                for _ in 0..40 {
                    end.send(&[1; 200]).unwrap();
                    expect(&end, &[1; 200]);
                }
                end.close().unwrap();
            };
            both(|| talk(client), || talk(server));
        }
    }
}

#[test]
fn a_side_that_has_shut_down_still_receives() {
    for device in devices() {
        let (client, server) = pair(&device);
        client.send(b"question").unwrap();
        client.shutdown().unwrap();
        fails(client.send(b"more"), ErrorKind::Disconnected, "has shut down");
        expect(&server, b"question");
        assert!(server.recv().unwrap().is_none());
        // Longer than the window, so that credit must flow from the side that has shut down.
        let answer = pattern(300_000, 2);
        both(|| server.send(&answer).unwrap(), || expect(&client, &answer));
    }
}

#[test]
fn closing_says_so_if_the_peer_left_before_everything_arrived() {
    for device in devices() {
        let (client, server) = pair(&device);
        client.try_send(&pattern(300_000, 1)).unwrap();
        drop(server);
        fails(client.close(), ErrorKind::Disconnected, "before everything had arrived");
    }
}

#[test]
fn a_panic_delivers_what_was_sent_but_no_end() {
    for device in devices() {
        let (client, server) = pair(&device);
        let sender = std::thread::spawn(move || {
            client.send(b"first half").unwrap();
            std::panic::resume_unwind(Box::new(()));
        });
        assert!(sender.join().is_err());
        expect(&server, b"first half");
        fails(server.recv(), ErrorKind::Disconnected, "without being closed");
    }
}

#[test]
fn a_drop_gives_up_after_the_linger_time() {
    for device in devices() {
        let (client, server) = pair_with(&device, &options().linger(BRIEF));
        client.try_send(&pattern(300_000, 1)).unwrap();
        drop(client);
        fails(server.recv(), ErrorKind::Disconnected, "without being closed");
    }
}

#[test]
fn a_receive_that_times_out_loses_nothing_however_it_waits() {
    for device in devices() {
        for spin in [Duration::ZERO, Duration::from_millis(1), Duration::MAX] {
            let (client, server) = pair_with(&device, &options().spin(spin));
            server.set_recv_timeout(BRIEF);
            fails(server.recv(), ErrorKind::TimedOut, "30ms");
            server.set_recv_timeout(PATIENCE);
            both(|| client.send(b"in time").unwrap(), || expect(&server, b"in time"));
        }
    }
}

#[test]
fn a_peer_that_makes_no_call_is_not_taken_for_dead() {
    const LIMIT: Duration = Duration::from_secs(3);
    let wait = |device| {
        let (client, server) = pair_with(device, &options().peer_timeout(LIMIT));
        server.set_recv_timeout(LIMIT.mul_f32(1.2));
        fails(server.recv(), ErrorKind::TimedOut, "receive from");
        server.set_recv_timeout(PATIENCE);
        client.send(b"alive").unwrap();
        expect(&server, b"alive");
    };
    let devices = devices();
    std::thread::scope(|scope| devices.iter().for_each(|device| drop(scope.spawn(move || wait(device)))));
}

#[test]
fn a_connection_gives_everything_back() {
    resources::assert_restored(|| {
        for device in devices() {
            let (client, server) = pair(&device);
            let (source, lent) = (frozen(client.pd(), &[1; 50_000]), shared(server.pd(), 8));
            client.send(&[1; 5000]).unwrap();
            client.read(&mut [0; 8], lent.remote()).unwrap();
            client.set_send_timeout(BRIEF);
            fails(client.send_from(&source, ..), ErrorKind::TimedOut, "send to");
        }
    });
}
