//! A peer that is killed or stopped at a random point of the handshake, a transfer and the close.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rdma_verbs::{ErrorKind, Result};

use crate::isolation::{isolated, seed};
use crate::layer::{Acceptor, Case, Limits, SHORT, at_once, cases};
use crate::peer::{self, FAILED, Phase, Role, STRIKING, Strike};
use crate::script::{answer, assert_lost, both, client};
use crate::support::{Child, devices, setting};

/// How a conversation ended, and how long after the signal. It has no outcome if the peer never came.
type Ending = (Case, (Option<Result<()>>, Duration));

/// Holds a conversation in each role, for every case, with a peer that gets `signal` in `phase`. `then` runs once it
/// has. Gives nothing if a short limit ran out before that, as it can on a loaded machine.
fn strike(rng: &mut Rng, signal: i32, phase: Phase, limits: Limits, then: fn(&mut Child)) -> Option<Vec<Ending>> {
    let with_role = |role| cases(&devices()).into_iter().map(move |case| (case, role));
    let parts: Vec<_> = with_role(Role::Client).chain(with_role(Role::Server)).collect();
    let (steps, delay) = (rng.usize(1..parts.len() * phase.steps()), Duration::from_micros(rng.u64(..1000)));
    let listen =
        |(case, role): &(Case, Role)| (case.clone(), (*role == Role::Client).then(|| case.listen(limits).unwrap()));
    let ours: Vec<_> = parts.iter().map(listen).collect();
    let mut peer = peer::start(&parts, Some(Strike { signal, phase, steps, delay }));

    let (messages, struck, given_up, lost) = (peer::messages(), OnceLock::new(), OnceLock::new(), OnceLock::new());
    let serve = |mut accept: Acceptor| loop {
        // A request that was made before the signal is there by the time that the signal is known.
        let is_last = given_up.get().is_some();
        match accept(Duration::from_millis(if is_last { 500 } else { 200 })) {
            Ok(mut talker) => return Some(answer(&mut talker, &messages).and_then(|()| talker.await_close())),
            Err(error) if error.kind() != ErrorKind::TimedOut => return Some(Err(error)),
            Err(_) if is_last => return None,
            Err(_) => {}
        }
    };
    let converse = |case: &Case, accept: Option<_>| {
        let outcome = accept.map_or_else(|| Some(client(case, limits, &messages)), serve);
        if let Some(Err(error)) = &outcome {
            lost.get_or_init(|| format!("{case}: {error:?}"));
        }
        (outcome, struck.get().map_or(Duration::ZERO, Instant::elapsed))
    };
    let watch = || {
        let has_news = |peer: &Child| [STRIKING, FAILED].iter().any(|news| peer.stdout().contains(news));
        // A killed peer's end can be seen before its last words are.
        let is_too_late = || signal == libc::SIGSTOP && lost.get().is_some();
        peer.wait_until("the signal", Limits::TOLERANT.call, |peer| has_news(peer) || is_too_late());
        let output = peer.stdout();
        let in_time = output.split_once(STRIKING).is_some_and(|(before, _)| !before.contains(FAILED));
        if in_time {
            struck.set(Instant::now()).unwrap();
            then(&mut peer);
        } else {
            println!("before the signal: {lost:?}\n{output}");
            peer.signal(libc::SIGKILL);
        }
        given_up.set(()).unwrap();
        in_time
    };
    let (endings, in_time) = both(|| at_once(ours, converse), watch);
    assert!(!peer.stderr().contains("panicked"), "{}", peer.stderr());
    println!("signal {signal} after {steps} steps of the {phase:?}");
    in_time.then_some(endings)
}

/// Checks that each conversation finished, or failed clearly within `stated`.
fn assert_ended(endings: &[Ending], phase: Phase, stated: Duration) {
    let errors: Vec<_> =
        endings.iter().filter_map(|(case, (end, time))| Some((case, end.as_ref()?.as_ref().err()?, time))).collect();
    errors.iter().for_each(|(case, error, time)| assert_lost(case, error, **time, stated));
    // A close can be over for this side before the peer has counted it, and so can the last message.
    assert!(!errors.is_empty() || phase != Phase::Handshake, "the signal harmed no conversation");
}

/// Every phase, as often as `RDMA_VERBS_STRIKES` says.
fn phases() -> impl Iterator<Item = Phase> {
    (0..setting("RDMA_VERBS_STRIKES").unwrap_or(1)).flat_map(|_| Phase::ALL)
}

/// No time limit helps here: the end of a process is reported at once.
#[test]
fn a_killed_peer_is_an_error_at_once() {
    isolated(|| {
        let mut rng = Rng::with_seed(seed());
        for phase in phases().chain(phases()) {
            let endings = strike(&mut rng, libc::SIGKILL, phase, Limits::TOLERANT, |_| ());
            assert_ended(&endings.expect("a conversation failed before the signal"), phase, Duration::ZERO);
        }
    });
}

/// Its device goes on answering, so only the limits on the handshake and on calls can tell.
#[test]
fn a_stopped_peer_is_an_error_within_the_timeouts() {
    isolated(|| {
        let mut rng = Rng::with_seed(!seed());
        for phase in phases() {
            // Each attempt allows twice the time of the one before.
            let (endings, limit) = (0..5)
                .map(|attempt| SHORT * (1 << attempt))
                .find_map(|limit| {
                    let limits = Limits { handshake: limit, call: limit, ..Limits::TOLERANT };
                    strike(&mut rng, libc::SIGSTOP, phase, limits, |_| ()).map(|endings| (endings, limit))
                })
                .expect("no attempt got as far as the signal");
            // The call waits once, and then the drop does.
            assert_ended(&endings, phase, 2 * limit);
        }
    });
}

#[test]
fn a_peer_that_is_stopped_and_continued_loses_nothing() {
    fn continue_later(peer: &mut Child) {
        let state = |peer: &Child| std::fs::read_to_string(format!("/proc/{}/stat", peer.id())).unwrap();
        peer.wait_until("it to stop", Limits::TOLERANT.call, |peer| state(peer).contains(") T "));
        std::thread::sleep(Duration::from_millis(300));
        peer.signal(libc::SIGCONT);
        peer.wait_for_output("test result", Limits::TOLERANT.call);
    }
    isolated(|| {
        let mut rng = Rng::with_seed(seed().rotate_left(32));
        for phase in phases() {
            for (case, (outcome, _)) in
                strike(&mut rng, libc::SIGSTOP, phase, Limits::TOLERANT, continue_later).unwrap()
            {
                assert!(matches!(outcome, Some(Ok(()))), "{case}, stopped in the {phase:?}: {outcome:?}");
            }
        }
    });
}
