//! What an operation that has timed out leaves behind.

use std::time::Duration;

use rdma_verbs::{Connection, ErrorKind, Features, Result};

use crate::common::*;
use crate::support::devices;

#[test]
fn a_short_range_is_not_told_of_a_long_message_that_was_given_up() {
    for device in devices() {
        for (options, registered) in [(options(), false), (options(), true), (options().shared_pd(), false)] {
            let (client, server) = pair_with(&device, &options);
            let (long, sink) = (pattern(1 << 18, 1), shared(server.pd(), 20_000));
            let source = frozen(client.pd(), &long);
            client.set_send_timeout(BRIEF);
            let sent = if registered { client.send_from(&source, ..) } else { client.send(&long) };
            fails(sent, ErrorKind::TimedOut, "send to");
            client.set_send_timeout(PATIENCE);
            let send = || client.send_from(&source, ..20_000).and_then(|()| client.send(b"short")).unwrap();
            let receive = || {
                for message in [&long[..20_000], b"short"] {
                    assert_eq!(server.recv_into(&sink, ..).unwrap(), Some(message.len()));
                    assert!(contents(&sink, 0..message.len()) == message);
                }
            };
            both(send, receive);
        }
    }
}

/// Runs `operation` until a try is cut short by its timeout, each time after `reset`.
fn cut_short(connection: &Connection, reset: impl Fn(), operation: impl Fn() -> Result<()>) {
    connection.set_send_timeout(Duration::ZERO);
    let mut outcome = Ok(());
    eventually("an operation times out", || {
        reset();
        outcome = operation();
        outcome.is_err()
    });
    fails(outcome, ErrorKind::TimedOut, "within the timeout");
    connection.set_send_timeout(PATIENCE);
}

/// The transfers are short enough to be posted whole before the timeout is looked at.
#[test]
fn flush_waits_for_operations_that_have_timed_out() {
    for device in devices() {
        let len = if device.has(Features::OFFLOAD) { 6 << 20 } else { 2 << 20 };
        let (client, server) = pair_with(&device, &options().spin(Duration::ZERO));
        let (ours, theirs, tail) = (shared(client.pd(), len), shared(server.pd(), len), len - 8..len);
        let source = frozen(client.pd(), &vec![7; len]);

        let clear = |region: &rdma_verbs::Shared| region.write_at(tail.start, &[0; 8]).unwrap();
        cut_short(&client, || clear(&theirs), || client.write_from(&source, .., theirs.remote()));
        client.flush().unwrap();
        assert_eq!(contents(&theirs, tail.clone()), [7; 8]);
        source.thaw().map(drop).unwrap();

        cut_short(&client, || clear(&ours), || client.read_into(&ours, .., theirs.remote()));
        client.flush().unwrap();
        assert_eq!(contents(&ours, tail.clone()), [7; 8]);
    }
}

#[test]
fn a_flush_that_fails_has_let_go_of_the_regions_too() {
    for device in devices() {
        let (client, server) = pair_with(&device, &options().spin(Duration::ZERO));
        let (source, theirs) = (frozen(client.pd(), &vec![7; 2 << 20]), shared(server.pd(), 1 << 20));
        // The second half lies beyond the region.
        let beyond = rdma_verbs::RemoteSlice::new(theirs.remote().addr(), 2 << 20, theirs.remote().rkey()).unwrap();
        client.set_send_timeout(Duration::ZERO);
        match client.write_from(&source, .., beyond) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            outcome => refused(&device, outcome),
        }
        client.set_send_timeout(PATIENCE);
        refused(&device, client.flush());
        source.thaw().map(drop).unwrap();
    }
}
