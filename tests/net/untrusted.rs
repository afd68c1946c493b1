//! A peer that keeps to the specification is understood, and one that does not is cut off.

use rdma_verbs::{CmId, Connection, ErrorKind, Features, Op, RemoteSlice, Request};

use crate::common::*;
use crate::cost::allocations;
use crate::stranger::*;
use crate::support::devices;
use crate::support::pair::devices_with;

#[test]
fn a_peer_written_from_the_specification_is_understood() {
    for device in devices() {
        let (mut peer, server) = Stranger::join(&listen(&device, &options()));
        assert_eq!(peer.hello[..24], *b"RDMV\x01\0\0\x14\0\0\x04\0\0\0\0\0\x04\0\0\0\0\x01\x60\0");
        server.send(b"hi").unwrap();
        assert_eq!(peer.receive(), frame(CARRIED, WHOLE, 2, b"hi"));

        peer.end.qp.write(peer.end.buf(b"placed"), peer.window(), 0).unwrap();
        peer.send(&frame(PLACED, FIRST, 13, &6u32.to_be_bytes()));
        peer.send(&frame(CARRIED, LAST, 13, b"carried"));
        expect(&server, b"placedcarried");

        let sink = shared(server.pd(), 100);
        let offer = || {
            peer.send(&frame(OFFER, 0, 6, &[]));
            let answer = peer.receive();
            // It returns the two slots and the 64 bytes of window that the last message had.
            assert_eq!((answer[0], &answer[4..8]), (ANSWER, &[0, 0, 0, 64][..]));
            peer.end.qp.write(peer.end.buf(b"direct"), RemoteSlice::from_bytes(&answer[16..]).unwrap(), 0).unwrap();
            peer.send(&frame(WRITTEN, 0, 0, &[]));
        };
        assert_eq!(both(offer, || server.recv_into(&sink, 10..).unwrap()).1, Some(6));
        assert_eq!(contents(&sink, 10..16), b"direct");

        peer.send(&frame(CLOSE, 0, 1, &[]));
        assert!(server.recv().unwrap().is_none());
        server.close().unwrap();
        assert_eq!(peer.receive(), b"\x09\0\0\x04\0\0\0\x40\0\0\0\0\0\0\0\x04");
    }
}

#[test]
fn invitations_are_as_the_specification_says() {
    for device in devices() {
        let (mut peer, server) = Stranger::join(&listen(&device, &options()));
        let (sink, theirs) = (shared(server.pd(), 100), shared(&peer.end.pd, 30_000));
        let places = [10..30, 30..50, 50..70];
        for (message, place) in (0..).zip(places.clone()) {
            server.prepare_recv(&sink, place.clone()).unwrap();
            assert_eq!(peer.receive(), frame(INVITE, 0, message, &sink.remote().slice(place).unwrap().to_bytes()));
        }
        peer.send(&frame(INVITE, 0, 0, &theirs.remote().to_bytes()));
        peer.send(&frame(CARRIED, WHOLE, 7, b"ignored"));
        peer.end.qp.write(peer.end.buf(b"invited"), sink.remote().slice(30..).unwrap(), 0).unwrap();
        peer.send(&frame(LANDED, 0, 7, &[]));
        for (place, message) in places.clone().into_iter().zip([b"ignored", b"invited"]) {
            assert_eq!(server.recv_into(&sink, place.clone()).unwrap(), Some(7));
            assert_eq!(contents(&sink, place.start..place.start + 7), message);
        }

        let bytes = pattern(20_000, 1);
        server.send_from(&frozen(server.pd(), &bytes), ..).unwrap();
        assert_eq!(peer.receive(), b"\x0b\0\0\x02\0\0\0\0\0\0\0\0\0\0\x4e\x20");
        assert!(contents(&theirs, 0..20_000) == bytes);

        peer.send(&frame(LANDED, 0, 21, &[]));
        fails(server.recv_into(&sink, 50..70), ErrorKind::Protocol, "21 bytes that were not invited");
    }
}

#[test]
fn slack_counts_only_if_both_hellos_have_it() {
    for device in devices() {
        let listener = listen(&device, &options());
        for (slack, theirs, ours, batch) in [(0, 8, 20, 45_056), (3, 11, 34, 22_528u32)] {
            let hello = if slack > 0 { with_slack(hello(1, 8), slack) } else { hello(1, 8) };
            let (mut peer, server) = Stranger::join_with(&listener, &hello);
            assert_eq!(peer.hello[48..52], *b"SL\0\x0e");
            assert_eq!((0..).take_while(|_| now(server.try_send(b"")).is_some()).count(), theirs);
            (0..theirs).for_each(|_| assert_eq!(peer.receive(), frame(CARRIED, WHOLE, 0, &[])));

            // Only the second piece makes a batch of the window.
            for len in [batch - 64, 64] {
                peer.send(&frame(PLACED, WHOLE, len.into(), &len.to_be_bytes()));
                assert_eq!(server.recv().unwrap().unwrap().len(), len as usize);
            }
            assert_eq!(peer.receive()[..8], [&[CREDIT, 0, 0, 2][..], &batch.to_be_bytes()].concat());

            (0..=ours).for_each(|_| peer.send(&frame(CARRIED, WHOLE, 0, &[])));
            eventually("the peer is cut off", || server.try_send(b"").unwrap_err().kind() != ErrorKind::WouldBlock);
            (0..ours).for_each(|_| expect(&server, &[]));
            fails(server.recv(), ErrorKind::Protocol, &format!("more than its credit of {ours}"));
        }
    }
}

/// What a peer sends, and what the error says.
fn offences() -> Vec<(Vec<Vec<u8>>, &'static str)> {
    let bare = |kind, number| frame(kind, 0, number, &[]);
    let placed = |len: u32| frame(PLACED, WHOLE, len.into(), &len.to_be_bytes());
    let invite = |message| frame(INVITE, 0, message, &RemoteSlice::new(0, 8, 1).unwrap().to_bytes());
    let crediting = |at: usize| {
        let mut frame = frame(CARRIED, WHOLE, 0, &[]);
        frame[at] = 1;
        frame
    };
    vec![
        (vec![b"hello".to_vec()], "shorter than a header"),
        (vec![bare(77, 0)], "no frame of kind 77"),
        (vec![frame(CARRIED, WHOLE, 2000, &[0; 2000])], "more than 1024 bytes"),
        (vec![frame(CARRIED, FIRST, (64 << 20) + 1, b"x")], "over the limit of 67108864"),
        (vec![bare(OFFER, u64::MAX)], "over the limit"),
        (vec![frame(CARRIED, WHOLE, 3, b"four")], "4 bytes, with 3"),
        (vec![frame(CARRIED, LAST, 1, b"x")], "had not begun"),
        (vec![placed(90_113)], "placed 90113 bytes"),
        (vec![crediting(3)], "credit for 1 frames"),
        (vec![crediting(4)], "16777216 bytes"),
        (vec![bare(CREDIT, 0)], "too little"),
        (vec![frame(CARRIED, WHOLE, 0, &[]); 21], "more than its credit of 20"),
        (vec![bare(WRITTEN, 0)], "given no place"),
        (vec![bare(LANDED, 0)], "were not invited"),
        (vec![bare(INVITE, 0)], "no frame of kind 10"),
        (vec![invite(1), invite(1)], "message 1 out of order"),
        (Vec::from_iter((0..5).map(invite)), "message 4 out of order, or beyond 4"),
        (vec![bare(ANSWER, 0)], "not made"),
        (vec![bare(SHUTDOWN, 0), frame(CARRIED, WHOLE, 0, &[])], "out of turn"),
        (vec![bare(CLOSE, 5)], "5 frames, of 0 sent"),
    ]
}

#[test]
fn each_offence_ends_that_connection_alone_with_its_cause() {
    for device in devices() {
        let listener = listen(&device, &options());
        let (bystander, its_server) = connect(&listener, &options());
        for (frames, cause) in offences() {
            let (mut peer, server) = Stranger::join(&listener);
            frames.iter().for_each(|frame| peer.send(frame));
            let before = allocations();
            // Receiving would free slots, and so make up for too many frames.
            eventually(cause, || server.try_send(&[0; 1 << 20 | 1]).unwrap_err().kind() != ErrorKind::MessageTooLarge);
            let last = std::iter::repeat_with(|| server.recv()).find(|got| !matches!(got, Ok(Some(_))));
            fails(last.unwrap(), ErrorKind::Protocol, cause);
            assert!(allocations().bytes - before.bytes < 32 << 20, "{cause}");
            peer.end.id.wait_disconnected(PATIENCE).expect(cause);
        }
        bystander.send(b"unharmed").unwrap();
        expect(&its_server, b"unharmed");
    }
}

#[test]
fn an_immediate_stands_for_a_frame_and_is_checked_like_one() {
    for device in devices_with(Features::IMMEDIATES) {
        let listener = listen(&device, &options());
        for (immediate, cause) in
            [(0x4000_0002, "without telling"), (0x8000_0002, "had not begun"), (u32::MAX, "placed")]
        {
            let (mut peer, server) = Stranger::join(&listener);
            for immediate in [0xc000_0002, immediate] {
                peer.end.qp.post(Request::write(&b"hi"[..], peer.window()).immediate(immediate)).unwrap();
            }
            expect(&server, b"hi");
            fails(server.recv(), ErrorKind::Protocol, cause);
        }
    }
}

#[test]
fn an_answer_must_fit_the_offer() {
    for device in devices() {
        let (mut peer, server) = Stranger::join(&listen(&device, &options()));
        let source = frozen(server.pd(), &[1; 20_000]);
        let answer = || {
            assert_eq!(peer.receive(), frame(OFFER, 0, 20_000, &[]));
            peer.send(&frame(ANSWER, 0, 0, &RemoteSlice::new(0, 20_001, 1).unwrap().to_bytes()));
        };
        fails(both(answer, || server.send_from(&source, ..)).1, ErrorKind::Protocol, "offer of 20000 bytes");
    }
}

#[test]
fn the_window_cannot_be_read_or_overrun() {
    for device in devices() {
        let listener = listen(&device, &options());
        for reads in [true, false] {
            let (mut peer, server) = Stranger::join(&listener);
            let (window, sink) = (peer.window(), peer.end.sink(8));
            if reads {
                peer.end.qp.read(sink.span(..).unwrap(), window, 0).unwrap();
            } else {
                let beyond = RemoteSlice::new(window.addr() + window.len() as u64 - 4, 8, window.rkey()).unwrap();
                peer.end.qp.write(sink.span(..).unwrap(), beyond, 0).unwrap();
                // It is refused if the WRITE has ended the connection already.
                let _ = peer.end.qp.send(&frame(CARRIED, WHOLE, 0, &[])[..], 0);
            }
            fails(server.recv(), ErrorKind::Disconnected, "a device refused a READ or WRITE");
            assert!(!reads || peer.next(Op::Read).status().is_err());
        }
    }
}

/// The WRITE is unsignalled, and the receives that its failure flushes may be reported before it.
#[test]
fn a_window_that_cannot_be_written_is_named_as_the_cause() {
    for device in devices() {
        let mut hello = hello(1, 8);
        hello[20..36].copy_from_slice(&[&(1u32 << 20).to_be_bytes()[..], &[0x7f; 4], &4096u64.to_be_bytes()].concat());
        let (_peer, server) = Stranger::join_with(&listen(&device, &options()), &hello);
        refused(&device, server.send(&[1; 20_000]).and_then(|()| server.recv()));
        refused(&device, server.send(b"later"));
    }
}

#[test]
fn a_listener_turns_away_wrong_hellos_and_says_why() {
    for device in devices() {
        let listener = listen(&device, &options());
        let hellos = [
            (vec![], "use CmId"),
            (b"\x1b[2J".to_vec(), "1b, 5b"),
            (hello(2, 8), "version 2"),
            (hello(1, 0), "0 slots"),
            (with_slack(hello(1, 8), 8), "a slack of 8"),
        ];
        for (hello, cause) in hellos {
            let turn_away = || {
                let mut error = None;
                eventually(cause, || {
                    assert!(now(listener.try_accept()).is_none());
                    error = listener.take_error();
                    error.is_some()
                });
                Err::<(), _>(error.unwrap())
            };
            let (rejection, error) = both(|| Stranger::knock(listener.local_addr(), &hello).err().unwrap(), turn_away);
            fails(error, ErrorKind::Protocol, cause);
            assert_eq!((rejection.kind(), &rejection.private_data()[..6]), (ErrorKind::Rejected, &b"RDMV\x01\x01"[..]));
        }
        let (client, server) = connect(&listener, &options());
        client.send(b"welcome").unwrap();
        expect(&server, b"welcome");
    }
}

#[test]
fn a_client_says_why_it_cannot_talk_to_a_server() {
    for device in devices() {
        let listener = CmId::listening(device.fresh_address()).unwrap();
        for (accepts, answer, kind, cause) in [
            (true, vec![], ErrorKind::Protocol, "use CmId"),
            (true, hello(3, 8), ErrorKind::Protocol, "version 3"),
            (false, b"RDMV\x02\x01".to_vec(), ErrorKind::Protocol, "version 2"),
            (false, b"RDMV\x01\x02".to_vec(), ErrorKind::Rejected, "run out of"),
            (false, b"no".to_vec(), ErrorKind::Rejected, "rejected"),
        ] {
            let serve = || {
                let end = Stranger::end(listener.next_request(PATIENCE).unwrap());
                if accepts { end.id.start_accept(&end.qp, &answer) } else { end.id.reject(&answer) }.unwrap();
                end
            };
            fails(both(|| Connection::connect_with(listener.local_addr().unwrap(), &options()), serve).0, kind, cause);
        }
    }
}
