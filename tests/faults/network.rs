//! Links that lose, delay and reorder packets, die, and come back.

use std::process::Command;
use std::time::{Duration, Instant};

use rdma_verbs::{Access, Connection, ErrorKind, Features, Listener, Result};

use crate::isolation::on_wires;
use crate::layer::{Case, Layer, Limits, SHORT, Talker, at_once, cases, each};
use crate::script::{answer, ask, assert_lost, both, connected, converse, finish, script};
use crate::support::pair::{PATIENCE, contents, fails, pattern};
use crate::support::{TestDevice, run};
use crate::wire::Wires;

/// Gives up on a silent device soon, but not so soon that a loaded machine looks like one.
const WATCHFUL: Limits = Limits { silence: Duration::from_secs(6), ..Limits::TOLERANT };

/// A connection for each case, on which some messages have gone both ways.
fn in_conversation(wires: &Wires, limits: Limits) -> Vec<(Case, (Talker, Talker))> {
    let messages = script(1);
    each(cases(&wires.far_ends()), |case| {
        let (mut client, mut server) = connected(case, limits).unwrap();
        let (asked, answered) = both(|| ask(&mut client, &messages), || answer(&mut server, &messages));
        asked.and(answered).map(|()| (client, server)).unwrap()
    })
}

/// Finishes the conversations, which start while the link is out. `mend` runs a second later.
fn finish_across_outage(
    pairs: Vec<(Case, (Talker, Talker))>,
    mend: impl FnOnce() + Send,
) -> Vec<(Case, [Result<()>; 2])> {
    let messages = script(4);
    let mend_later = || {
        std::thread::sleep(Duration::from_secs(1));
        mend();
    };
    both(|| at_once(pairs, |_, pair| finish(pair, &messages)), mend_later).0
}

#[test]
fn loss_delay_and_reordering_change_no_byte() {
    on_wires(|wires| {
        wires.netem("loss 5% delay 10ms reorder 5%");
        let (messages, limits) = (script(4), Limits { silence: Duration::from_secs(20), ..Limits::TOLERANT });
        // RoCE gives up when one packet is lost often enough. That must be a clear error, and rare.
        let succeeds = |case: &Case| {
            let (case, since) = (case.on_fresh_port(), Instant::now());
            let ends = finish(connected(&case, limits).unwrap(), &messages);
            let errors = ends.iter().filter_map(|end| end.as_ref().err());
            errors.inspect(|error| assert_lost(&case, error, since.elapsed(), limits.call)).count() == 0
        };
        each(cases(&wires.far_ends()), |case| assert!((0..4).any(|_| succeeds(case))));
        assert!(!wires.dropped().contains(&0), "netem dropped nothing on a wire");
    });
}

fn pair(device: &TestDevice) -> (Connection, Connection) {
    let listener = Listener::bind(device.fresh_address()).unwrap();
    both(|| Connection::connect(listener.local_addr()).unwrap(), || listener.accept().unwrap())
}

/// An acknowledgement that comes in the middle of a READ's answer makes rxe report the READ as done.
#[test]
fn reordering_never_passes_part_of_a_read_for_the_whole() {
    on_wires(|wires| {
        let pairs: Vec<_> = wires.far_ends().iter().flat_map(|device| [(); 6].map(|()| pair(device))).collect();
        wires.netem("delay 5ms reorder 30%");
        let bytes = pattern(5000, 1);
        let read = |client: &Connection, from, direct| -> Result<Vec<u8>> {
            let (sink, mut copy) = (client.pd().alloc_shared(bytes.len(), Access::REMOTE_WRITE)?, vec![0; bytes.len()]);
            client.send(b"to be acknowledged")?;
            match direct {
                true => client.read_into(&sink, .., from).map(|()| contents(&sink)),
                false => client.read(&mut copy, from).map(|()| copy),
            }
        };
        for (index, (client, server)) in pairs.iter().enumerate() {
            let source = server.pd().register(bytes.clone()).unwrap().freeze(Access::REMOTE_READ).unwrap();
            for _ in 0..8 {
                match read(client, source.remote(), index % 2 == 0) {
                    Ok(copy) => assert!(copy == bytes, "{client:?} passed a READ with wrong bytes"),
                    Err(error) => {
                        assert!(!client.pd().context().capabilities().has(Features::TRUE_READ_STATUS), "{error}");
                        assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
                    }
                }
            }
        }
        wires.netem("delay 0ms reorder 0%");
        // A failed end does not answer, so the other need not linger.
        pairs.into_iter().for_each(|(client, server)| _ = both(|| drop(client), || drop(server)));
    });
}

/// rxe takes the acknowledgement of a repeated SEND for the answer to an atomic that follows it.
#[test]
fn repeated_packets_never_pass_a_wrong_value_for_the_result_of_an_atomic() {
    const ATOMICS: u64 = 300;
    on_wires(|wires| {
        let pairs: Vec<_> = wires.far_ends().iter().map(pair).collect();
        wires.netem("delay 5ms reorder 30% duplicate 50%");
        for (client, server) in &pairs {
            let device = client.pd().context().capabilities();
            if !device.has(Features::ATOMICS) {
                let word = server.pd().alloc_shared(8, Access::REMOTE_WRITE).unwrap();
                fails(client.fetch_add(word.remote(), 1), ErrorKind::Unsupported, &["atomics"]);
                continue;
            }
            let counter = server.pd().alloc_shared(8, Access::REMOTE_ATOMIC | Access::REMOTE_READ).unwrap();
            let mut lost = 0;
            for count in 0..ATOMICS {
                client.send(b"to be acknowledged").unwrap();
                match client.fetch_add(counter.remote(), 1) {
                    Ok(old) => assert_eq!(old, count),
                    error => {
                        fails(error, ErrorKind::RequestFailed, &["without its result", "may have been applied"]);
                        lost += 1;
                    }
                }
                let mut word = [0; 8];
                client.send(b"to be acknowledged").and_then(|()| client.read(&mut word, counter.remote())).unwrap();
                assert_eq!(u64::from_ne_bytes(word), count + 1);
                (0..2).for_each(|_| assert_eq!(&*server.recv().unwrap().unwrap(), b"to be acknowledged"));
            }
            assert!(lost <= if device.has(Features::TRUE_READ_STATUS) { 0 } else { ATOMICS / 4 }, "{lost} were lost");
        }
        wires.netem("delay 0ms reorder 0% duplicate 0%");
    });
}

/// A send that has completed may still be queued below the device. Its buffer is then overwritten.
#[test]
fn delay_alone_changes_no_byte() {
    on_wires(|wires| {
        wires.netem("delay 30ms");
        let messages = script(8);
        each(cases(&wires.far_ends()), |case| converse(case, &messages));
    });
}

#[test]
fn a_dead_link_is_reported_to_both_sides_and_to_a_new_client() {
    on_wires(|wires| {
        let (pairs, messages) = (in_conversation(wires, WATCHFUL), script(4));
        wires.netem("loss 100%");
        let since = Instant::now();
        let talk = |case: &Case, pair| {
            for error in finish(pair, &messages).map(Result::unwrap_err) {
                assert_lost(case, &error, since.elapsed(), WATCHFUL.silence);
                assert!(case.layer == Layer::Verbs || error.kind() == ErrorKind::Unreachable, "{case}: {error:?}");
            }
        };
        let connect = |case: &Case| {
            let limits = Limits { handshake: SHORT, ..Limits::TOLERANT };
            let _listener = case.listen(limits).unwrap();
            // The verbs program allows that time for resolving, and again for connecting.
            assert_lost(case, &case.connect(limits).err().unwrap(), since.elapsed(), 2 * SHORT);
        };
        both(|| at_once(pairs, talk), || each(cases(&wires.far_ends()), connect));
        // So that the kernel can end its side of the connections.
        wires.netem("loss 0%");
    });
}

#[test]
fn a_short_outage_loses_nothing() {
    on_wires(|wires| {
        let pairs = in_conversation(wires, Limits::TOLERANT);
        wires.netem("loss 100%");
        let since = Instant::now();
        let mut outage = Duration::ZERO;
        let mend = || {
            wires.netem("loss 0%");
            outage = since.elapsed();
        };
        for (case, ends) in finish_across_outage(pairs, mend) {
            // On a slow machine the outage can outlast RoCE's retries.
            assert!(ends.iter().all(Result::is_ok) || outage > Duration::from_secs(3), "{case}: {ends:?}");
        }
    });
}

/// Connects anew until that works, since a device takes a moment to follow its link.
fn converse_again(case: &Case) {
    let (limits, start) = (Limits { handshake: SHORT, ..Limits::TOLERANT }, Instant::now());
    let pair = loop {
        match connected(&case.on_fresh_port(), limits) {
            Ok(pair) => break pair,
            Err(error) => assert!(start.elapsed() < 2 * PATIENCE, "the link cannot be used again: {error:?}"),
        }
        std::thread::sleep(Duration::from_millis(100));
    };
    let ends = finish(pair, &script(4));
    assert!(ends.iter().all(Result::is_ok), "{ends:?}");
}

#[test]
fn a_link_that_goes_down_in_a_transfer_ends_in_bytes_or_a_clear_error() {
    on_wires(|wires| {
        let pairs = in_conversation(wires, WATCHFUL);
        wires.take_down();
        let since = Instant::now();
        for (case, ends) in finish_across_outage(pairs, || wires.bring_up()) {
            let errors = ends.iter().filter_map(|end| end.as_ref().err());
            errors.for_each(|error| assert_lost(&case, error, since.elapsed(), 2 * WATCHFUL.silence));
        }
        each(cases(&wires.far_ends()), |case| {
            if !case.device.starts_with("rxe") {
                return converse_again(case);
            }
            // rxe fails a queue pair that sends from an address which has been down. If that was the kernel's own,
            // which carries every handshake and disconnect, the device makes no more connections.
            let since = Instant::now();
            match connected(case, Limits { handshake: SHORT, ..Limits::TOLERANT }) {
                Ok(pair) => assert!(finish(pair, &script(4)).iter().all(Result::is_ok)),
                Err(error) => assert_lost(case, &error, since.elapsed(), 2 * SHORT),
            }
        });
        // It shows that queue pair, of type GSI, in the state ERR.
        println!("{}", run(Command::new("rdma").args(["resource", "show", "qp"]), PATIENCE).stdout);
    });
}
