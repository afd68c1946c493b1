//! Many connections and many messages, with memory staying flat. `scripts/soak` runs these.

use std::time::Instant;

use rdma_verbs::Result;

use crate::layer::{Case, Limits, cases};
use crate::script::{answer, ask, both, client, connected, script, server};
use crate::support::pair::pattern;
use crate::support::resources::{assert_flat, assert_restored};
use crate::support::{devices, setting};

/// The first round warms up.
const ROUNDS: u64 = 10;

/// Shares out `per_minute` things for each minute of the soak among the cases. `prepare` makes what does a number of
/// them.
fn soak<F: FnMut(u64)>(things: &str, per_minute: u64, prepare: impl Fn(Case) -> F) {
    let total = setting("RDMA_VERBS_SOAK_SECONDS").unwrap_or(60) * per_minute / 60;
    let cases = cases(&devices());
    let per_round = total.div_ceil(ROUNDS * cases.len() as u64);
    for case in cases {
        assert_restored(|| {
            let what = format!("{} {things}, {case}", per_round * ROUNDS);
            let (start, mut round, mut done) = (Instant::now(), prepare(case), 0);
            assert_flat(&what, 1, || {
                round(per_round);
                done += 1;
                done < ROUNDS
            });
            println!("  in {:.0?}", start.elapsed());
        });
    }
}

#[track_caller]
fn assert_ok((client, server): (Result<()>, Result<()>)) {
    assert!(client.is_ok() && server.is_ok(), "client: {client:?}, server: {server:?}");
}

#[test]
#[ignore = "scripts/soak runs it"]
fn connections() {
    soak("connections", 500, |case| {
        let (mut accept, messages) = (case.listen(Limits::TOLERANT).unwrap(), script(1));
        move |count| {
            assert_ok(both(
                || (0..count).try_for_each(|_| client(&case, Limits::TOLERANT, &messages)),
                || (0..count).try_for_each(|_| server(&mut accept, &messages)),
            ));
        }
    });
}

#[test]
#[ignore = "scripts/soak runs it"]
fn messages() {
    soak("messages", 50_000, |case| {
        let (mut client, mut server) = connected(&case, Limits::TOLERANT).unwrap();
        // Mostly short ones, and one of every order of size.
        let messages: Vec<_> = (0..246).map(|n| pattern(1 + usize::from(n), n)).chain(script(4)).collect();
        move |count| {
            // Each goes there and back.
            let all = || messages.chunks(1).cycle().take(count.div_ceil(2) as usize);
            assert_ok(both(
                || all().try_for_each(|message| ask(&mut client, message)),
                || all().try_for_each(|message| answer(&mut server, message)),
            ));
        }
    });
}
