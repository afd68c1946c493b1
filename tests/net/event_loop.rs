//! The `try_` calls and the descriptor.

use std::time::Duration;

use rdma_verbs::{Connection, ErrorKind};

use crate::common::*;
use crate::support::devices;
use crate::support::pair::readable;

const COUNT: usize = 120;

fn message(n: usize) -> Vec<u8> {
    pattern(if n % 40 == 39 { 300_000 } else { [3, 900, 0, 5000][n % 4] }, n as u8)
}

struct Talker {
    connection: Connection,
    sent: usize,
    received: usize,
    flushed: bool,
}

impl Talker {
    fn send(&mut self) {
        while self.sent < COUNT && now(self.connection.try_send(&message(self.sent))).is_some() {
            self.sent += 1;
        }
        self.flushed = self.sent == COUNT && now(self.connection.try_flush()).is_some();
    }

    fn receive(&mut self) {
        while let Some(got) = now(self.connection.try_recv()) {
            assert!(*got.unwrap() == message(self.received), "message {}", self.received);
            self.received += 1;
        }
    }
}

#[test]
fn one_loop_runs_both_ends_in_both_directions_with_either_trigger() {
    for device in devices() {
        for edge_triggered in [false, true] {
            let (poller, ends) = (Poller::new(edge_triggered), pair_with(&device, &options().peer_timeout(None)));
            let mut ends =
                [ends.0, ends.1].map(|connection| Talker { connection, sent: 0, received: 0, flushed: false });
            ends.iter().enumerate().for_each(|(key, end)| poller.add(&end.connection, key));
            while !ends.iter().all(|end| end.flushed && end.received == COUNT) {
                for key in poller.wait() {
                    // Whichever call comes second can use up the event that the first is waiting for.
                    let calls = [Talker::send, Talker::receive];
                    calls[key](&mut ends[key]);
                    calls[1 - key](&mut ends[key]);
                }
            }
        }
    }
}

#[test]
fn the_descriptor_is_quiet_until_there_is_something_to_do() {
    for device in devices() {
        let (client, server) = pair_with(&device, &options().peer_timeout(None));
        let settle = || {
            eventually("the descriptor is quiet", || {
                assert!(now(server.try_recv()).is_none());
                !readable(&server, BRIEF)
            });
        };
        settle();
        client.send(b"wake up").unwrap();
        assert!(readable(&server, PATIENCE));
        assert_eq!(*server.try_recv().unwrap().unwrap(), *b"wake up");
        settle();

        // A message that a call for sending has come across is still told of.
        client.send(b"again").and_then(|()| client.flush()).unwrap();
        server.send(b"reply").and_then(|()| server.flush()).unwrap();
        assert!(readable(&server, Duration::ZERO));
        assert_eq!(*server.try_recv().unwrap().unwrap(), *b"again");
        settle();

        drop(client);
        assert!(readable(&server, PATIENCE) && server.try_recv().unwrap().is_none());
    }
}

#[test]
fn a_loop_that_holds_back_from_reading_does_not_spin() {
    for device in devices() {
        let (client, server) = pair_with(&device, &options().peer_timeout(None).linger(BRIEF));
        assert!(now(server.try_recv()).is_none());
        client.send(b"unread").and_then(|()| client.flush()).unwrap();
        eventually("the descriptor is quiet", || {
            while now(server.try_send(b"flood")).is_some() {}
            !readable(&server, BRIEF)
        });
        fails(server.try_send(b"flood"), ErrorKind::WouldBlock, "block");
        expect(&server, b"unread");
    }
}
