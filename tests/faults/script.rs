//! A conversation that both sides know: the client sends each message, and the server sends it back.

use std::time::Duration;

use fastrand::Rng;
use rdma_verbs::{Error, ErrorKind, Result};

use crate::isolation::seed;
use crate::layer::{Acceptor, Case, Limits, Talker};
use crate::support::pair::pattern;

pub const LONGEST: usize = 96 << 10;

/// What a report may take beyond its stated time, on a loaded machine under emulation.
pub const SLACK: Duration = Duration::from_secs(30);

/// Messages of every order of size, from a byte to [`LONGEST`].
pub fn script(count: usize) -> Vec<Vec<u8>> {
    let mut rng = Rng::with_seed(seed());
    let sizes = [1..64, 16_384..32_768, 64..4096, LONGEST / 2..LONGEST];
    sizes.into_iter().cycle().take(count).map(|sizes| pattern(rng.usize(sizes), rng.u8(..))).collect()
}

pub fn ask(talker: &mut Talker, messages: &[Vec<u8>]) -> Result<()> {
    messages.iter().try_for_each(|message| {
        talker.send(message)?;
        expect(talker, message)
    })
}

pub fn answer(talker: &mut Talker, messages: &[Vec<u8>]) -> Result<()> {
    messages.iter().try_for_each(|message| {
        expect(talker, message)?;
        talker.send(message)
    })
}

fn expect(talker: &mut Talker, message: &[u8]) -> Result<()> {
    assert!(talker.recv(message.len())? == message, "a message of {} bytes arrived changed", message.len());
    Ok(())
}

/// A client's whole life.
pub fn client(case: &Case, limits: Limits, messages: &[Vec<u8>]) -> Result<()> {
    let mut talker = case.connect(limits)?;
    ask(&mut talker, messages)?;
    talker.close()
}

/// Serves one client.
pub fn server(accept: &mut Acceptor, messages: &[Vec<u8>]) -> Result<()> {
    let mut talker = accept(Limits::TOLERANT.handshake)?;
    answer(&mut talker, messages)?;
    talker.await_close()
}

/// Runs the two sides at once. The server's thread has the caller's name.
pub fn both<C, S: Send>(client: impl FnOnce() -> C, server: impl FnOnce() -> S + Send) -> (C, S) {
    std::thread::scope(|scope| {
        let name = format!("server: {}", std::thread::current().name().unwrap_or_default());
        let server = std::thread::Builder::new().name(name).spawn_scoped(scope, server).unwrap();
        (client(), server.join().unwrap())
    })
}

/// A client and a server that have just connected.
pub fn connected(case: &Case, limits: Limits) -> Result<(Talker, Talker)> {
    let mut accept = case.listen(limits)?;
    let (client, server) = both(|| case.connect(limits), || accept(limits.handshake));
    Ok((client?, server?))
}

/// The rest of a conversation, with its close, and how it ended for each side.
pub fn finish((mut client, mut server): (Talker, Talker), messages: &[Vec<u8>]) -> [Result<()>; 2] {
    both(
        move || ask(&mut client, messages).and_then(|()| client.close()),
        move || answer(&mut server, messages).and_then(|()| server.await_close()),
    )
    .into()
}

/// A whole conversation, which must succeed.
pub fn converse(case: &Case, messages: &[Vec<u8>]) {
    let ends = finish(connected(case, Limits::TOLERANT).unwrap(), messages);
    assert!(ends.iter().all(Result::is_ok), "{ends:?}");
}

/// Checks that `error` says the connection was lost, and that the time it `took` is within the `stated` one.
#[track_caller]
pub fn assert_lost(case: &Case, error: &Error, took: Duration, stated: Duration) {
    use ErrorKind::*;
    // The last two are what a device says of a request that meets a process in the middle of its end.
    let clear =
        [ConnectionRefused, Disconnected, QpFailed, Rejected, TimedOut, Unreachable, RemoteAccess, RequestFailed];
    let is_clear = clear.contains(&error.kind());
    assert!(is_clear, "{case}: a lost connection was reported as {error:?}");
    assert!(took < stated + SLACK, "{case}: it took {took:?} to report {error:?}");
    println!("{case} after {took:.1?}: {error:?}");
}
