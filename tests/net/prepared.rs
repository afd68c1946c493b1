//! Messages whose places the receiver has named ahead.

use std::io::Read;
use std::ops::Range;

use rdma_verbs::{Connection, ErrorKind, Frozen, Shared};

use crate::common::*;
use crate::support::devices;

const BLOCK: usize = 100_000;

fn block(index: usize) -> Range<usize> {
    index * BLOCK..(index + 1) * BLOCK
}

/// A region with `count` blocks prepared, of which `sender` has heard.
fn prepare(receiver: &Connection, sender: &Connection, count: usize) -> Shared {
    let sink = shared(receiver.pd(), (count + 1) * BLOCK);
    (0..count).for_each(|index| receiver.prepare_recv(&sink, block(index)).unwrap());
    receiver.send(b"prepared").unwrap();
    expect(sender, b"prepared");
    sink
}

/// The peer has an offer afterwards, which is unanswered.
fn leave_an_offer(sender: &Connection, source: &Frozen) {
    sender.set_send_timeout(BRIEF);
    fails(sender.send_from(source, ..), ErrorKind::TimedOut, "send to");
    sender.set_send_timeout(PATIENCE);
    sender.flush().unwrap();
}

#[track_caller]
fn expect_in(receiver: &Connection, sink: &Shared, place: Range<usize>, expected: &[u8]) {
    assert_eq!(receiver.recv_into(sink, place.clone()).unwrap(), Some(expected.len()));
    assert!(contents(sink, place.start..place.start + expected.len()) == expected, "{place:?}");
}

#[test]
fn four_messages_land_while_the_receiver_does_nothing() {
    let bytes = pattern(BLOCK + 5, 1);
    let message = |index: usize| index..index + BLOCK;
    for device in devices() {
        let (client, server) = pair(&device);
        let (source, sink) = (frozen(client.pd(), &bytes), prepare(&server, &client, 5));
        (0..4).for_each(|index| client.send_from(&source, message(index)).unwrap());
        client.flush().unwrap();
        assert!((0..4).all(|index| contents(&sink, block(index)) == bytes[message(index)]));

        client.set_send_timeout(BRIEF);
        fails(client.send_from(&source, message(0)), ErrorKind::TimedOut, "send to");
        client.set_send_timeout(PATIENCE);
        both(
            || client.send_from(&source, message(4)).unwrap(),
            || (0..5).for_each(|index| expect_in(&server, &sink, block(index), &bytes[message(index)])),
        );
    }
}

#[test]
fn a_message_that_was_offered_before_its_place_was_prepared_does_not_wait() {
    let bytes = pattern(BLOCK, 5);
    for device in devices() {
        let (client, server) = pair(&device);
        let (source, sink) = (frozen(client.pd(), &bytes), shared(server.pd(), BLOCK));
        client.send(b"a block follows").unwrap();
        leave_an_offer(&client, &source);
        expect(&server, b"a block follows");
        server.prepare_recv(&sink, ..).unwrap();
        client.send_from(&source, ..).unwrap();
        expect_in(&server, &sink, block(0), &bytes);
    }
}

#[test]
fn the_range_of_an_unfinished_receive_cannot_be_prepared_for_a_later_message() {
    let bytes = pattern(BLOCK, 6);
    for device in devices() {
        let (client, server) = pair(&device);
        let (source, sink) = (frozen(client.pd(), &bytes), shared(server.pd(), 2 * BLOCK));
        leave_an_offer(&client, &source);
        server.set_recv_timeout(BRIEF);
        fails(server.recv_into(&sink, block(0)), ErrorKind::TimedOut, "receive from");
        server.set_recv_timeout(PATIENCE);
        server.prepare_recv(&sink, block(1)).unwrap();
        fails(server.prepare_recv(&sink, block(0)), ErrorKind::InvalidInput, "an unfinished recv_into");
        both(|| client.send_from(&source, ..).unwrap(), || expect_in(&server, &sink, block(1), &bytes));
        server.prepare_recv(&sink, block(0)).unwrap();
    }
}

#[test]
fn places_go_round_for_messages_of_every_kind() {
    // A run of short ones leaves every invitation unused.
    let sizes = [BLOCK, 0, 20_000, 9, 9, 9, 9, 9, 16_384, BLOCK, 16_385, BLOCK, 50_000];
    let bytes = pattern(BLOCK + 40, 2);
    let messages = || (0..40).zip(sizes.into_iter().cycle()).map(|(index, size)| (index, index..index + size));
    for device in devices() {
        let (client, server) = pair(&device);
        let (still, changing) = (frozen(client.pd(), &bytes), shared(client.pd(), BLOCK));
        let sink = prepare(&server, &client, 4);
        let send = |(index, message): (usize, Range<usize>)| match index % 3 {
            0 => client.send(&bytes[message]),
            1 => client.send_from(&still, message),
            _ => changing
                .write_at(0, &bytes[message.clone()])
                .and_then(|()| client.send_from(&changing, ..message.len())),
        };
        let receive = |(index, message): (usize, Range<usize>)| {
            expect_in(&server, &sink, block(index % 4), &bytes[message]);
            server.prepare_recv(&sink, block(index % 4)).unwrap();
        };
        both(|| messages().try_for_each(send).unwrap(), || messages().for_each(receive));
    }
}

#[test]
fn a_prepared_message_can_be_received_in_any_way() {
    let bytes = pattern(2 * BLOCK, 3);
    for device in devices() {
        let (client, server) = pair(&device);
        let (source, sink) = (frozen(client.pd(), &bytes), prepare(&server, &client, 4));
        let messages = [0..BLOCK, 1..BLOCK, 2..2 * BLOCK, 3..BLOCK];
        let send = || messages.iter().for_each(|message| client.send_from(&source, message.clone()).unwrap());
        let receive = || {
            expect(&server, &bytes[..BLOCK]);
            expect_in(&server, &sink, block(4), &bytes[1..BLOCK]);
            fails(server.recv_into(&sink, block(2)), ErrorKind::MessageTooLarge, "199998 bytes");
            expect(&server, &bytes[2..]);
        };
        both(send, receive);
        let mut rest = Vec::new();
        both(|| client.close().unwrap(), || server.into_stream().read_to_end(&mut rest).unwrap());
        assert!(rest == bytes[3..BLOCK]);
    }
}

#[test]
fn places_that_overlap_or_are_too_many_are_refused() {
    for device in devices() {
        let (client, server) = pair(&device);
        let sink = shared(server.pd(), 65 * 8);
        let place = |index: usize| 8 * index..8 * index + 8;
        fails(server.prepare_recv(&shared(client.pd(), 8), ..), ErrorKind::InvalidInput, "connection.pd()");
        fails(server.prepare_recv(&sink, 520..521), ErrorKind::OutOfBounds, "520..521");
        (0..2).for_each(|index| server.prepare_recv(&sink, place(index)).unwrap());
        fails(server.prepare_recv(&sink, 7..8), ErrorKind::InvalidInput, "0..8 of that region is prepared");
        fails(server.recv_into(&sink, 0..9), ErrorKind::InvalidInput, "8..16 of that region is prepared");
        (2..64).for_each(|index| server.prepare_recv(&sink, place(index)).unwrap());
        fails(server.prepare_recv(&sink, place(64)), ErrorKind::QueueFull, "64 messages");

        client.send(b"one").unwrap();
        expect_in(&server, &sink, place(0), b"one");
        server.prepare_recv(&sink, place(64)).unwrap();
    }
}

#[cfg(feature = "tokio")]
#[test]
fn a_task_prepares_too() {
    let bytes = pattern(BLOCK, 4);
    for device in devices() {
        block_on(async {
            let [client, server] = task_pair(&device, &options()).await;
            let sink = shared(server.pd(), BLOCK);
            server.prepare_recv(&sink, ..).unwrap();
            client.send_from(&frozen(client.pd(), &bytes), ..).await.unwrap();
            assert_eq!(server.recv_into(&sink, ..).await.unwrap(), Some(BLOCK));
            assert!(contents(&sink, block(0)) == bytes);
        });
    }
}
