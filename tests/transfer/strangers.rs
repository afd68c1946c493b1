//! Peers that write the wire format by hand, as `docs/transfer.md` gives it, and get it wrong.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rdma_verbs::transfer::*;
use rdma_verbs::{Access, ErrorKind};

use crate::common::*;
use crate::support::pair::{PATIENCE, eventually, fails};
use crate::support::{devices, on_model};

pub fn frame(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&(body.len() as u32 + 1).to_be_bytes()[..], &[kind], &body].concat()
}

/// The next frame, with its length and type.
pub fn read_frame(stream: &mut TcpStream) -> Option<Vec<u8>> {
    let mut len = [0; 4];
    stream.read_exact(&mut len).ok()?;
    let mut frame = [&len[..], &vec![0; u32::from_be_bytes(len) as usize]].concat();
    stream.read_exact(&mut frame[4..]).ok().map(|()| frame)
}

/// From engine 7, whose one port is of no known fabric.
fn hello(version: u8) -> Vec<u8> {
    hello_on(version, 99)
}

fn hello_on(version: u8, fabric: u8) -> Vec<u8> {
    frame(1, &[b"RVXF", &[0, version], &7u64.to_be_bytes(), &[1, fabric], &[0; 16], b"\0\x04nic0", b"\0\x02pw"])
}

fn offer(lease: u64, start: u64, len: u64) -> Vec<u8> {
    let (pool, key) = (4096u64.to_be_bytes(), [0; 13]);
    let run = [start.to_be_bytes(), len.to_be_bytes()].concat();
    frame(7, &[&lease.to_be_bytes(), &[0], &pool, b"\0\x02hi", &[1], &key, &1u32.to_be_bytes(), &run])
}

fn call(listener: &Listener, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(listener.local_addr()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

fn engine() -> Engine {
    builder(&[&devices()[0].name]).build().unwrap()
}

#[test]
fn silent_and_foreign_clients_are_turned_away_and_delay_nobody() {
    let listener = engine().listen("127.0.0.1:0").unwrap();
    let _silent = [call(&listener, b""), call(&listener, &hello(1)[..9])];
    for (bytes, reason) in
        [(&b"GET "[..], "bytes in a frame"), (&hello(2), "version 2"), (&frame(11, &[]), "no greeting")]
    {
        let mut answer = Vec::new();
        call(&listener, bytes).read_to_end(&mut answer).unwrap();
        assert!(answer[4] == 3 && String::from_utf8_lossy(&answer).contains(reason), "{answer:?}");
    }
    let mut turned_away = call(&listener, &hello(1));
    assert_eq!(listener.accept(PATIENCE).unwrap().credentials(), b"pw");
    assert_eq!(turned_away.read(&mut [0]).unwrap(), 0, "a client learns nothing before it is admitted");
}

#[test]
fn version_1_is_understood_and_a_peer_that_breaks_it_loses_only_its_session() {
    let listener = engine().listen("127.0.0.1:0").unwrap();
    let mistakes = [
        (offer(2, 4000, 97), "does not lie within"),
        (offer(2, u64::MAX, 2), "does not lie within"),
        (offer(1, 0, 1), "in use"),
        (frame(4, &[&[5, 5, 0, 0, 0, 1, 0, 0]]), "does not exist"),
        (frame(77, &[]), "type 77"),
        (frame(10, &[&[0, 0]]).repeat(4097), "more messages"),
        (vec![0xff; 4], "bytes in a frame"),
    ];
    for (mistake, reason) in mistakes {
        let mut stream = call(&listener, &hello(1));
        let peer = listener.accept(PATIENCE).unwrap().admit().unwrap();
        stream.write_all(&[frame(200, &[b"optional"]), offer(1, 96, 4000)].concat()).unwrap();
        let offer = peer.next_offer(PATIENCE).unwrap();
        assert_eq!((offer.len(), offer.message()), (4000, &b"hi"[..]));
        stream.write_all(&mistake).unwrap();
        fails(peer.next_offer(PATIENCE), ErrorKind::Protocol, &[reason]);
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).unwrap();
        assert_eq!(answer[4..11], *b"\x02RVXF\0\x01");
        drop(stream);
    }
}

/// Each Dial costs the server a queue pair.
#[test]
fn a_flood_of_frames_does_not_keep_leased_pages_from_their_owner() {
    const ATTEMPTS: u32 = 2400;
    if !on_model() {
        return;
    }
    let engine = engine();
    let (listener, pool) = (engine.listen("127.0.0.1:0").unwrap(), engine.pool(PAGE).access(Access::REMOTE_READ));
    let mut stream = call(&listener, &hello_on(1, 1));
    let peer = listener.accept(PATIENCE).unwrap().admit().unwrap();
    let lease = peer.offer(pool.alloc(1).unwrap().take(1).unwrap(), b"").unwrap();
    let attempt =
        |n: u32| [(4, 2), (6, 3)].map(|(kind, rest)| frame(kind, &[&[0, 0], &n.to_be_bytes(), &vec![0; rest]]));
    stream.write_all(&Vec::from_iter((1..=ATTEMPTS).flat_map(attempt).flatten())).unwrap();
    eventually("the server has begun to answer", || !peer.paths().is_empty());
    lease.revoke();
    assert_eq!(fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &["revoked"]).value.len(), 1);
    let kinds = std::iter::repeat_with(|| read_frame(&mut stream).unwrap()[4]);
    let answered = kinds.take_while(|&kind| kind != 9).filter(|&kind| kind == 4).count();
    assert!((1..ATTEMPTS as usize).contains(&answered), "the Revoke came after {answered} answers");
}

#[test]
fn a_server_of_another_kind_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, engine) = (listener.local_addr().unwrap(), engine());
    let server = std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(b"HTTP/1.1 400 Bad Request\r\n").map(|()| stream)
    });
    fails(engine.connect(address, b"", PATIENCE), ErrorKind::Protocol, &[&address.to_string()]);
    drop(server.join());
    fails(engine.connect(address, b"", PATIENCE), ErrorKind::ConnectionRefused, &[]);
}
