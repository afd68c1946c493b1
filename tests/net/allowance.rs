//! How far a sender can be ahead of the reader, after any history and for any sizes.

use std::collections::VecDeque;
use std::io::{IoSlice, Read, Write};

use fastrand::Rng;
use rdma_verbs::{Connection, ConnectionOptions, ErrorKind, Features, Stream};

use crate::common::*;
use crate::support::{TestDevice, devices};

const MESSAGES: usize = 20;
const DEFAULT_WINDOW: usize = 64 << 10;

/// The default, the smallest, and one that is no multiple of anything.
fn windows() -> [(ConnectionOptions, usize); 3] {
    [(options(), DEFAULT_WINDOW), (options().window(4096), 4096), (options().window(19_968), 19_968)]
}

fn rounds(device: &TestDevice) -> usize {
    if device.has(Features::OFFLOAD) { 20 } else { 4 }
}

/// `count` lengths, none of them zero, that add up to `total`.
fn split(rng: &mut Rng, total: usize, count: usize) -> Vec<usize> {
    let (mut lens, mut left) = (vec![1; count], total - count);
    for len in lens.iter_mut().skip(1) {
        let more = if rng.bool() { any_size(rng, left) } else { rng.usize(..=left / count) };
        (*len, left) = (1 + more, left - more);
    }
    lens[0] += left;
    rng.shuffle(&mut lens);
    lens
}

/// Lengths that bring what is `unread` up to the allowance exactly.
fn fill(rng: &mut Rng, unread: &VecDeque<Vec<u8>>, window: usize) -> Vec<usize> {
    let (count, bytes) = (MESSAGES - unread.len(), window - unread.iter().map(Vec::len).sum::<usize>());
    if count.min(bytes) == 0 { Vec::new() } else { split(rng, bytes, count.min(bytes)) }
}

fn random_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

#[test]
fn twenty_messages_fit_however_many_the_reader_has_taken() {
    for device in devices() {
        for options in [options(), options().shared_pd()] {
            let ((client, server), mut read) = (pair_with(&device, &options), 0..);
            let (message, mut sent) = (|n: usize| pattern([1008, 0, 70][n % 3], n as u8), 0..);
            sent.by_ref().take(MESSAGES).for_each(|n| client.send(&message(n)).unwrap());
            for count in [9, 1, 8, 11] {
                read.by_ref().take(count).for_each(|n| expect(&server, &message(n)));
                sent.by_ref().take(count).for_each(|n| client.send(&message(n)).unwrap());
            }
        }
    }
}

/// One thread makes all calls, so a send that needs the reader times out.
#[test]
fn twenty_messages_of_a_window_in_all_fit_while_the_reader_makes_no_call() {
    for device in devices() {
        for (mut rng, (options, window)) in seeds().zip(windows().into_iter().cycle()) {
            let ((client, server), mut unread) = (pair_with(&device, &options), VecDeque::new());
            for _ in 0..rounds(&device) {
                for len in fill(&mut rng, &unread, window) {
                    let message = random_bytes(&mut rng, len);
                    let slices: Vec<_> = message.chunks(rng.usize(len / 8..=len).max(1)).map(IoSlice::new).collect();
                    if rng.bool() { client.send(&message) } else { client.send_vectored(&slices) }.unwrap();
                    unread.push_back(message);
                }
                unread.drain(..rng.usize(1..=unread.len())).for_each(|message| expect(&server, &message));
            }
        }
    }
}

#[test]
fn twenty_writes_of_a_window_in_all_fit_wherever_the_reader_has_stopped() {
    for device in devices() {
        for (mut rng, (options, window)) in seeds().zip(windows().into_iter().cycle()) {
            let ((client, server), mut unread) = (pair_with(&device, &options), VecDeque::new());
            let (mut client, mut server) = (client.into_stream(), server.into_stream());
            for _ in 0..rounds(&device) {
                for len in fill(&mut rng, &unread, window) {
                    unread.push_back(random_bytes(&mut rng, len));
                    client.write_all(unread.back().unwrap()).unwrap();
                }
                let mut expected: Vec<u8> = unread.drain(..rng.usize(..unread.len())).flatten().collect();
                let part = rng.usize(..unread[0].len());
                expected.extend(unread[0].drain(..part));
                let mut got = vec![0; expected.len()];
                server.read_exact(&mut got).unwrap();
                assert!(got == expected);
            }
        }
    }
}

#[test]
fn in_a_shared_domain_a_message_of_a_window_fits() {
    for device in devices() {
        for (options, window) in windows() {
            let (client, server) = pair_with(&device, &options.shared_pd());
            for len in [window, 1, window, window] {
                client.send(&pattern(len, 1)).unwrap();
                expect(&server, &pattern(len, 1));
            }
        }
    }
}

/// Each end writes until it is `window` ahead, in writes of `size`, and reads only then.
fn write_then_read(end: &Stream, window: usize, rounds: &[(usize, usize)]) {
    let (mut end, mut ours, mut theirs, mut unread) = (end, Rng::with_seed(1), Rng::with_seed(1), Vec::new());
    for &(size, read) in rounds {
        let len = window - unread.len();
        random_bytes(&mut ours, len).chunks(size).for_each(|chunk| end.write_all(chunk).unwrap());
        unread.extend(random_bytes(&mut theirs, len));
        let mut got = vec![0; read];
        end.read_exact(&mut got).unwrap();
        assert!(unread.drain(..read).eq(got), "writes of {size}");
    }
}

#[test]
fn both_ends_of_a_stream_can_write_a_window_before_either_reads() {
    for device in devices() {
        for (mut rng, (options, window)) in seeds().zip(windows().into_iter().cycle()) {
            let shortest = if device.has(Features::OFFLOAD) && window == 4096 { 1 } else { window / 100 };
            let mut plan = vec![(window, window); 4];
            plan.push((shortest, window));
            let mut round = || (any_size(&mut rng, window).max(window / 100), rng.usize(1..=window));
            plan.extend((0..rounds(&device) / 4).map(|_| round()));
            plan.push((window, window));
            let (client, server) = pair_with(&device, &if rng.u8(..4) == 0 { options.shared_pd() } else { options });
            let (client, server) = (client.into_stream(), server.into_stream());
            both(|| write_then_read(&client, window, &plan), || write_then_read(&server, window, &plan));
        }
    }
}

/// Each end sends messages of these lengths, and receives only then.
fn send_then_receive(ends: &(Connection, Connection), lens: &[usize], registered: bool) {
    let talk = |end: &Connection, ours: u8, theirs: u8| {
        let total = lens.iter().sum();
        let (bytes, expected) = (pattern(total, ours), pattern(total, theirs));
        let ranges = || lens.iter().scan(0, |at, len| Some(std::mem::replace(at, *at + len)..*at));
        let source = frozen(end.pd(), &bytes);
        for range in ranges() {
            if registered { end.send_from(&source, range) } else { end.send(&bytes[range]) }.unwrap();
        }
        ranges().for_each(|range| expect(end, &expected[range]));
    };
    both(|| talk(&ends.0, 1, 2), || talk(&ends.1, 2, 1));
}

#[test]
fn both_ends_can_send_max_message_in_any_sizes_before_either_receives() {
    const LIMIT: usize = 1 << 17;
    for device in devices() {
        let ends = pair_with(&device, &options().max_message(LIMIT).window(16_384));
        for registered in [false, true] {
            send_then_receive(&ends, &[LIMIT / 2; 2], registered);
        }
        for mut rng in seeds() {
            for _ in 0..rounds(&device) / 4 {
                let count = 1 + any_size(&mut rng, 40);
                send_then_receive(&ends, &split(&mut rng, LIMIT, count), rng.bool());
            }
        }
        send_then_receive(&pair_with(&device, &options().max_message(300)), &[1; 300], false);
    }
}

#[test]
fn a_send_that_was_given_up_takes_nothing_from_that() {
    const LIMIT: usize = 100_000;
    for device in devices() {
        let ends = pair_with(&device, &options().max_message(LIMIT).window(4096));
        let (client, server) = (&ends.0, &ends.1);
        client.send(b"first").unwrap();
        client.set_send_timeout(BRIEF);
        fails(client.send(&[9; LIMIT]), ErrorKind::TimedOut, "send to");
        client.set_send_timeout(PATIENCE);
        let bytes = pattern(LIMIT - 5, 1);
        let ask = || {
            client.send(&bytes).unwrap();
            (0..2).for_each(|_| expect(client, &bytes[..LIMIT / 2]));
        };
        let answer = || {
            (0..2).for_each(|_| server.send(&bytes[..LIMIT / 2]).unwrap());
            [&b"first"[..], &bytes].into_iter().for_each(|message| expect(server, message));
        };
        both(ask, answer);
    }
}
