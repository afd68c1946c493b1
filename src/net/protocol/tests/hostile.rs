//! A peer that breaks the rules gets an error that names the rule, and can cause no panic.

use fastrand::Rng;

use super::world::{Config, End, MAX_MESSAGE, World, for_seeds};
use crate::error::ErrorKind;
use crate::memory::RemoteSlice;
use crate::net::protocol::wire::{Credit, Frame, Hello, MORE_SLOTS, Position};

fn with(credit: Credit, frame: Frame) -> Vec<u8> {
    let body = if let Frame::Carried(_, len) = frame { len } else { 0 };
    [&frame.encode(credit)[..], &vec![0; body]].concat()
}

fn bytes(frame: Frame) -> Vec<u8> {
    with(Credit::default(), frame)
}

/// Feeds `frames` to a new server, which must accept all but the last, and refuse that with `words`.
#[track_caller]
fn refuses(config: Config, has_asked: bool, frames: &[Vec<u8>], words: &str) {
    let [_, server] = &mut World::new(Rng::with_seed(1), [config; 2]).ends;
    if has_asked {
        server.protocol.session.flow.ask(MORE_SLOTS);
    }
    let (last, earlier) = frames.split_last().unwrap();
    earlier.iter().for_each(|frame| server.protocol.receive(frame.clone(), None).expect(words));
    let error = server.protocol.receive(last.clone(), None).expect_err(words);
    assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains(words), "{error:?} lacks {words:?}");
}

#[test]
fn each_broken_rule_is_named() {
    let whole = |len| Frame::Carried(Position::whole(len), len);
    let piece = |first, last, total, len| bytes(Frame::Carried(Position { first, last, total }, len));
    let placed = |len| bytes(Frame::Placed(Position::whole(len), len));
    let invite = |message| bytes(Frame::Invite(message, RemoteSlice::new(0, 8, 1).unwrap()));
    for (frames, words) in [
        (vec![vec![1; 15]], "shorter than a header"),
        (vec![vec![77; 16]], "no frame of kind 77"),
        (vec![bytes(Frame::Ready)], "out of turn"),
        (vec![bytes(Frame::Shutdown), bytes(whole(0))], "out of turn"),
        (vec![bytes(Frame::Close(0)), invite(0)], "out of turn"),
        (vec![bytes(whole(MAX_MESSAGE + 1))], "over the limit"),
        (vec![bytes(Frame::Offer(u64::MAX))], "over the limit"),
        (vec![piece(true, true, 3, 4)], "4 bytes, with 3"),
        (vec![piece(true, false, 9, 4), piece(false, true, 9, 4)], "4 bytes, with 5"),
        (vec![piece(true, false, 9, 4), piece(false, true, 8, 4)], "had not begun"),
        (vec![piece(true, false, 9, 4), bytes(whole(1)), piece(false, true, 9, 5)], "had not begun"),
        (vec![piece(true, false, 9, 0)], "a piece of 0 bytes"),
        (vec![bytes(whole(0)); 35], "more than its credit of 34"),
        (vec![placed(4096), placed(4096), placed(1)], "with 0 free"),
        (vec![placed(4096), placed(4097)], "placed 4097 bytes at 4096"),
        (vec![with(Credit { slots: 1, ..Credit::default() }, whole(0))], "credit for 1 frames"),
        (vec![with(Credit { window: 64, ..Credit::default() }, whole(0))], "and 64 bytes"),
        (vec![bytes(Frame::Credit)], "too little"),
        (vec![bytes(Frame::Offer(1)); 2], "before its last one was answered"),
        (vec![bytes(Frame::Offer(1)), bytes(Frame::Written)], "given no place"),
        (vec![bytes(Frame::Landed(0))], "not invited"),
        (vec![bytes(Frame::Answer(None))], "not made"),
        (vec![invite(1), invite(1)], "out of order"),
        ((0..5).map(invite).collect(), "beyond 4"),
        (vec![bytes(Frame::Close(1))], "1 frames, of 0 sent"),
        (vec![bytes(Frame::Grant(50, None))], "unasked"),
        (vec![bytes(Frame::Switch)], "grant that was not made"),
    ] {
        refuses(Config::DEFAULT, false, &frames, words);
    }
}

#[test]
fn growth_has_rules_too() {
    let grant = |slots, len| bytes(Frame::Grant(slots, RemoteSlice::new(0, len, 1).ok()));
    for (frames, words) in [
        (vec![grant(50, 8192); 2], "before its last one was acknowledged"),
        (vec![grant(33, 8192)], "too little"),
        (vec![grant(50, 4096)], "too little"),
        (vec![grant(50, 8200)], "impossible window"),
        (vec![grant(8193, 8192)], "no frame of kind 12"),
    ] {
        refuses(Config::DEFAULT, true, &frames, words);
    }
    refuses(Config { has_window: false, ..Config::DEFAULT }, true, &[grant(50, 8192)], "too little");
    let demand = with(Credit { demand: MORE_SLOTS, ..Credit::default() }, Frame::Carried(Position::whole(0), 0));
    refuses(Config { grows: false, ..Config::DEFAULT }, false, &[demand], "do not allow");
}

/// On iWARP a client's queue pair receives before the client has read the server's hello.
#[test]
fn a_close_that_overtakes_the_hello_still_ends_sending() {
    let protocol = &mut End::new(&mut Rng::with_seed(1), Config::DEFAULT, None).protocol;
    protocol.session.qp.max_inline = 80;
    protocol.receive(bytes(Frame::Close(0)), None).unwrap();
    protocol.start(protocol.session.flow.ours).unwrap();
    assert!(!protocol.send_short(&&b"late"[..]));
}

#[test]
fn a_later_version_of_growth_is_met_with_this_one() {
    let [client, _] = World::new(Rng::with_seed(1), [Config::DEFAULT; 2]).ends;
    let mut hello = client.protocol.session.flow.ours.to_bytes();
    // InfiniBand has room for no more in a request.
    assert_eq!(hello[48..], *b"SL\0\x0eGR\x01\0");
    for (version, grows) in [(0, false), (1, true), (2, true)] {
        hello[54] = version;
        assert_eq!(Hello::parse(&hello).unwrap().grows, grows);
    }
}

#[test]
fn damaged_frames_give_an_error_or_messages_within_the_limit() {
    let mut refused = 0;
    for_seeds(1500, |rng| {
        let mut world = World::any(rng);
        world.run(100);
        while world.deliver(0).unwrap() {}
        let (rng, victim) = (&mut world.rng, &mut world.ends[1]);
        let frames = &mut victim.qp().arrived;
        for _ in 0..rng.usize(1..4) {
            let Some(at) = rng.choice(0..frames.len()) else { break };
            match (rng.u8(..8), &mut frames[at]) {
                (0, _) => drop(frames.remove(at)),
                (1, _) => frames.insert(rng.usize(..frames.len()), frames[at].clone()),
                (2, _) => frames.swap(at, 0),
                (_, (_, Some(immediate))) => *immediate ^= 1 << rng.u32(..32),
                (3, (frame, _)) => frame.resize(rng.usize(1..60), 0),
                (_, (frame, _)) => {
                    let at = rng.usize(..frame.len().min(40));
                    frame[at] ^= 1 << rng.u32(..8);
                }
            }
        }
        if let Err(error) = victim.poll(usize::MAX) {
            assert_eq!(error.kind(), ErrorKind::Protocol);
            (victim.protocol.session.is_stopped, refused) = (true, refused + 1);
        }
        while let Some(taken) = victim.take(rng) {
            assert!(taken.len() <= MAX_MESSAGE + 1);
        }
    });
    println!("{refused} were refused");
}
