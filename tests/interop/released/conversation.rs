//! One side of a conversation that uses every kind of frame. It is compiled against the release and against this tree.

use std::io::{Read, Write};
use std::time::Duration;

use rdma_verbs::{Access, Connection, ErrorKind, Features, RemoteSlice, Shared};

const PATIENCE: Duration = Duration::from_secs(60);
/// Empty, inline, in a SEND, in the window, and longer than the window.
const LENGTHS: [usize; 7] = [0, 64, 65, 1008, 1009, 40_000, 300_000];
const REGISTERED: usize = 100_000;

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + at / 251 + seed) as u8).collect()
}

fn holds(region: &Shared, expected: &[u8]) -> bool {
    let mut bytes = vec![0; expected.len()];
    region.read_at(0, &mut bytes).unwrap();
    bytes == expected
}

fn speak(connection: &Connection) {
    LENGTHS.iter().for_each(|&len| connection.send(&pattern(len, len)).unwrap());
    // More than can be ahead, so credits must come back.
    (0..100).for_each(|n| connection.send(&pattern(10, n)).unwrap());
    for seed in 0..3 {
        let region = connection.pd().register(pattern(REGISTERED, seed)).unwrap().freeze(Access::empty()).unwrap();
        connection.send_from(&region, ..).unwrap();
    }

    let lent = RemoteSlice::from_bytes(&connection.recv().unwrap().unwrap()).unwrap();
    let mut found = vec![0; 5000];
    connection.read(&mut found, lent).unwrap();
    assert!(found == pattern(5000, 1));
    connection.write(&pattern(5000, 2), lent).unwrap();
    if connection.pd().context().capabilities().has(Features::ATOMICS) {
        assert_eq!(connection.fetch_add(lent, 0).unwrap().to_ne_bytes(), pattern(8, 2)[..]);
    }
    connection.send(b"written").unwrap();
}

fn listen(connection: &Connection) {
    let next = || connection.recv().unwrap().expect("the peer closed early");
    LENGTHS.iter().for_each(|&len| assert!(next()[..] == pattern(len, len)));
    (0..100).for_each(|n| assert_eq!(next()[..], pattern(10, n)));
    // A registered message goes into a place that was named late, into one that was named ahead, and into none.
    let rights = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    let atomics = connection.pd().context().capabilities().has(Features::ATOMICS);
    let rights = if atomics { rights } else { rights - Access::REMOTE_ATOMIC };
    let region = connection.pd().alloc_shared(REGISTERED, rights).unwrap();
    for seed in 0..2 {
        if seed == 1 {
            connection.prepare_recv(&region, ..).unwrap();
        }
        assert_eq!(connection.recv_into(&region, ..).unwrap(), Some(REGISTERED));
        assert!(holds(&region, &pattern(REGISTERED, seed)));
    }
    assert!(next()[..] == pattern(REGISTERED, 2));

    region.write_at(0, &pattern(5000, 1)).unwrap();
    connection.send(&region.remote().to_bytes()).unwrap();
    assert!(&next()[..] == b"written" && holds(&region, &pattern(5000, 2)));
}

fn messages(connection: Connection, first: bool) {
    let turns = if first { [speak, listen] } else { [listen, speak] };
    turns.iter().for_each(|turn| turn(&connection));
    if first {
        connection.shutdown().unwrap();
    }
    assert!(connection.recv().unwrap().is_none());
    connection.close().unwrap();
    assert_ne!(connection.send(b"after").unwrap_err().kind(), ErrorKind::TimedOut);
}

/// The side that goes first writes, and the other answers once it has read to the end.
fn bytes(connection: Connection, first: bool) {
    let (mut stream, mut arrived) = (connection.into_stream(), Vec::new());
    let (ours, theirs) = (pattern(400_000, first.into()), pattern(400_000, (!first).into()));
    if !first {
        stream.read_to_end(&mut arrived).unwrap();
    }
    let (small, large) = ours.split_at(300);
    small.chunks(3).chain(large.chunks(70_000)).for_each(|chunk| stream.write_all(chunk).unwrap());
    stream.shutdown().unwrap();
    stream.read_to_end(&mut arrived).unwrap();
    assert!(arrived == theirs);
    stream.close().unwrap();
}

/// `layer` is "messages" or "bytes". Panics unless every byte is right.
pub fn hold(layer: &str, connection: Connection, first: bool) {
    connection.set_recv_timeout(PATIENCE);
    connection.set_send_timeout(PATIENCE);
    if layer == "messages" { messages(connection, first) } else { bytes(connection, first) }
}
