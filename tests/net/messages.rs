//! Messages arrive whole and in order, and a slow reader holds the sender back.

use std::io::IoSlice;

use rdma_verbs::{Access, ErrorKind};

use crate::common::*;
use crate::support::devices;

/// Each side of every threshold: inline, a slot, an offer, a piece and the window.
const SIZES: [usize; 16] =
    [0, 1, 63, 64, 65, 1007, 1008, 1009, 4097, 16_384, 16_385, 22_528, 22_529, 90_112, 90_113, 700_001];

#[test]
fn messages_of_every_size_arrive_in_both_directions() {
    for device in devices() {
        for options in [options(), options().shared_pd(), options().window(4096)] {
            let (client, server) = pair_with(&device, &options);
            let echo = move || {
                while let Some(message) = server.recv().unwrap() {
                    server.send(&message).unwrap();
                }
            };
            let ask = move || {
                for size in SIZES {
                    let message = pattern(size, size as u8);
                    client.send(&message).unwrap();
                    expect(&client, &message);
                }
                client.close().unwrap();
            };
            both(ask, echo);
        }
    }
}

#[test]
fn slices_arrive_as_one_message() {
    let cuts = [(0, 0), (8, 8), (8, 40), (8, 2000), (1008, 1009), (50_000, 50_003), (8, 300_000)];
    let bytes = pattern(300_000, 3);
    let parts = |(head, all): (usize, usize)| [&[], &bytes[..head], &[], &bytes[head..all], &[]].map(IoSlice::new);
    for device in devices() {
        for options in [options(), options().shared_pd()] {
            let (client, server) = pair_with(&device, &options);
            let send = || cuts.into_iter().for_each(|cut| client.send_vectored(&parts(cut)).unwrap());
            both(send, || cuts.into_iter().for_each(|(_, all)| expect(&server, &bytes[..all])));
        }
        #[cfg(feature = "tokio")]
        block_on(async {
            let [client, server] = task_pair(&device, &options()).await;
            let parts = parts((8, 300_000));
            let (sent, received) = tokio::join!(client.send_vectored(&parts), server.recv());
            sent.unwrap();
            assert!(*received.unwrap().unwrap() == *bytes);
        });
    }
}

#[test]
fn registered_and_plain_memory_mix_on_both_sides() {
    for device in devices() {
        for options in [options(), options().shared_pd()] {
            let (client, server) = pair_with(&device, &options);
            let bytes = pattern(700_004, 9);
            let (source, sink) = (frozen(client.pd(), &bytes), shared(server.pd(), 700_010));
            let send = || {
                for size in SIZES {
                    client.send_from(&source, 3..3 + size).unwrap();
                    client.send_from(&source, 1..1 + size).unwrap();
                    client.send(&bytes[2..2 + size]).unwrap();
                }
            };
            let receive = || {
                for size in SIZES {
                    expect(&server, &bytes[3..3 + size]);
                    for start in [1, 2] {
                        assert_eq!(server.recv_into(&sink, 5..).unwrap(), Some(size));
                        assert!(contents(&sink, 5..5 + size) == bytes[start..start + size], "{size} bytes");
                    }
                }
            };
            both(send, receive);
            assert_eq!((contents(&sink, 0..5), contents(&sink, 700_006..700_010)), (vec![0; 5], vec![0; 4]));
            // Nothing keeps the region after a flush.
            client.flush().unwrap();
            source.thaw().map(drop).unwrap();
        }
    }
}

#[test]
fn a_registered_message_lands_without_the_receivers_help() {
    for device in devices() {
        let (client, server) = pair(&device);
        let bytes = pattern(2_500_000, 4);
        let (source, sink) = (frozen(client.pd(), &bytes), shared(server.pd(), bytes.len()));
        std::thread::scope(|scope| {
            let sender = scope.spawn(|| client.send_from(&source, ..).and_then(|()| client.flush()).unwrap());
            // Each call gives up at once, so one of them answers the offer and none waits for the data.
            server.set_recv_timeout(std::time::Duration::ZERO);
            let mut early = None;
            eventually("the first bytes land", || {
                early = server.recv_into(&sink, ..).ok();
                contents(&sink, 1..9) == bytes[1..9]
            });
            sender.join().unwrap();
            assert!(contents(&sink, 0..bytes.len()) == bytes);
            server.set_recv_timeout(PATIENCE);
            if early.is_none() {
                expect(&server, &bytes);
            }
        });
    }
}

#[test]
fn the_accepting_side_can_speak_first() {
    for device in devices() {
        let (client, server) = pair(&device);
        server.send(b"welcome").unwrap();
        expect(&client, b"welcome");
        assert_eq!((client.peer_addr(), client.local_addr()), (server.local_addr(), server.peer_addr()));
    }
}

#[test]
fn a_message_of_64_mib_is_the_default_limit() {
    // Untouched pages cost an emulated guest little, so only some are marked.
    let mut message = vec![0; (64 << 20) + 1];
    (0..message.len()).step_by(65_521).for_each(|at| message[at] = (at / 65_521) as u8 | 1);
    for device in devices() {
        let (client, server) = pair_with(&device, &options().window(1 << 20));
        both(|| client.send(&message[1..]).unwrap(), || expect(&server, &message[1..]));
        fails(client.send(&message), ErrorKind::MessageTooLarge, "at most 67108864");
    }
}

#[test]
fn the_receiver_sets_the_limit_and_the_connection_survives_it() {
    for device in devices() {
        let (client, server) = connect(&listen(&device, &options().max_message(100)), &options());
        fails(client.send(&[1; 101]), ErrorKind::MessageTooLarge, "101 bytes");
        fails(client.send_from(&frozen(client.pd(), &[1; 101]), ..), ErrorKind::MessageTooLarge, "at most 100");
        client.send(&[2; 100]).unwrap();
        server.send(&[3; 101]).unwrap();
        expect(&server, &[2; 100]);
        expect(&client, &[3; 101]);
    }
}

#[test]
fn a_message_too_long_for_its_range_stays() {
    for device in devices() {
        let (client, server) = pair(&device);
        let (bytes, sink) = (pattern(50_000, 1), shared(server.pd(), 50_000));
        let source = frozen(client.pd(), &bytes);
        let send = || {
            client.send(&bytes[..10]).unwrap();
            client.send(&bytes).unwrap();
            client.send_from(&source, ..).unwrap();
        };
        let receive = || {
            for len in [10, 50_000, 50_000] {
                fails(server.recv_into(&sink, ..len - 1), ErrorKind::MessageTooLarge, &format!("{len} bytes"));
                assert_eq!(server.recv_into(&sink, ..len).unwrap(), Some(len));
                assert!(contents(&sink, 0..len) == bytes[..len]);
            }
        };
        both(send, receive);
    }
}

#[test]
fn wrong_regions_ranges_and_settings_are_refused() {
    for device in devices() {
        let (client, server) = pair(&device);
        let (ours, theirs) = (shared(client.pd(), 100), shared(server.pd(), 100));
        fails(client.send_from(&theirs, ..), ErrorKind::InvalidInput, "connection.pd()");
        fails(client.recv_into(&theirs, ..), ErrorKind::InvalidInput, "connection.pd()");
        fails(client.send_from(&ours, 1..101), ErrorKind::OutOfBounds, "1..101");
        fails(client.recv_into(&ours, ..=usize::MAX), ErrorKind::OutOfBounds, "100 bytes");
        let private = client.pd().alloc_shared(8, Access::empty()).unwrap();
        fails(client.recv_into(&private, ..), ErrorKind::InvalidInput, "REMOTE_WRITE");
        client.send(b"still here").unwrap();
        expect(&server, b"still here");

        let address = device.fresh_address();
        fails(rdma_verbs::Listener::bind_with(address, &options().window(1)), ErrorKind::InvalidInput, "4096");
        let hasty = options().peer_timeout(BRIEF);
        fails(rdma_verbs::Connection::connect_with(address, &hasty), ErrorKind::InvalidInput, "100ms");
    }
}

#[test]
fn a_reader_that_does_not_read_holds_the_sender_back() {
    for device in devices() {
        for size in [8, 20_000] {
            let (client, server) = pair(&device);
            let message = |n: usize| pattern(size, n as u8);
            client.set_send_timeout(BRIEF);
            let sent = (0..).take_while(|&n| client.send(&message(n)).is_ok()).count();
            assert!((1..=64).contains(&sent) && sent * size <= 88 << 10, "{sent} messages of {size} bytes");
            client.set_send_timeout(PATIENCE);
            both(
                || (sent..sent + 100).for_each(|n| client.send(&message(n)).unwrap()),
                || (0..sent + 100).for_each(|n| expect(&server, &message(n))),
            );
        }
    }
}

#[test]
fn a_send_that_times_out_delivers_nothing() {
    for device in devices() {
        let (client, server) = pair(&device);
        let long = pattern(500_000, 1);
        let source = frozen(client.pd(), &long);
        client.set_send_timeout(BRIEF);
        fails(client.send(&long), ErrorKind::TimedOut, "30ms");
        fails(client.send_from(&source, ..), ErrorKind::TimedOut, "send to");
        client.set_send_timeout(PATIENCE);
        let send = || {
            client.send_from(&source, 1..).unwrap();
            client.send(b"last").unwrap();
        };
        both(send, || [&long[1..], b"last"].into_iter().for_each(|message| expect(&server, message)));
    }
}

#[test]
fn both_sides_can_send_up_to_the_limit_before_either_receives() {
    for device in devices() {
        let (client, server) = pair_with(&device, &options().max_message(1 << 20));
        for (count, size, registered) in [(1, 1 << 20, false), (1, 1 << 20, true), (3, 300_000, true), (500, 10, false)]
        {
            let talk = |end: &rdma_verbs::Connection, ours: u8, theirs: u8| {
                let message = pattern(size, ours);
                let source = frozen(end.pd(), &message);
                for _ in 0..count {
                    if registered { end.send_from(&source, ..) } else { end.send(&message) }.unwrap();
                }
                (0..count).for_each(|_| expect(end, &pattern(size, theirs)));
            };
            both(|| talk(&client, 1, 2), || talk(&server, 2, 1));
        }
    }
}

#[test]
fn a_waiting_sender_puts_aside_no_more_than_the_limit() {
    for device in devices() {
        let (client, server) = pair_with(&device, &options().max_message(200_000));
        let flood = |end: &rdma_verbs::Connection| {
            end.set_send_timeout(10 * BRIEF);
            (0..100).take_while(|_| end.send(&[7; 20_000]).is_ok()).count()
        };
        let sent = both(|| flood(&client), || flood(&server));
        assert!(sent.0.max(sent.1) * 20_000 <= 200_000 + (88 << 10), "{sent:?}");
        (0..sent.0).for_each(|_| expect(&server, &[7; 20_000]));
        (0..sent.1).for_each(|_| expect(&client, &[7; 20_000]));
    }
}

#[test]
fn threads_share_a_connection_at_full_rate_in_both_directions() {
    const SENDERS: u8 = 3;
    const EACH: usize = 150;
    let message = |sender: u8, n: usize| [&[sender][..], &pattern([5, 900, 3000, 70_000][n % 7 % 4], n as u8)].concat();
    for device in devices() {
        let (client, server) = pair(&device);
        std::thread::scope(|scope| {
            for end in [&client, &server] {
                for sender in 0..SENDERS {
                    scope.spawn(move || (0..EACH).for_each(|n| end.send(&message(sender, n)).unwrap()));
                }
                scope.spawn(move || {
                    let mut next = [0; SENDERS as usize];
                    for _ in 0..EACH * next.len() {
                        let got = end.recv().unwrap().unwrap();
                        let n = &mut next[usize::from(got[0])];
                        assert!(*got == message(got[0], *n));
                        *n += 1;
                    }
                });
            }
        });
    }
}

#[test]
fn keeping_messages_does_not_hold_the_connection_up() {
    for device in devices() {
        let (client, server) = pair(&device);
        let send = || (0..200).for_each(|n| client.send(&[n; 9]).unwrap());
        let ((), kept) = both(send, || (0..200).map(|_| server.recv().unwrap().unwrap()).collect::<Vec<_>>());
        drop((client, server));
        assert!((0..).zip(kept).all(|(n, message)| Vec::from(message) == [n; 9]));
    }
}
