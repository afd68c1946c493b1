//! Starting the examples, and playing their peers.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::process::Command;
use std::thread;
use std::time::Duration;

use rdma_verbs::{Connection, Listener};

use crate::support::{Child, Finished, TestDevice, devices, example, in_lab, run};

/// For any one step, on a loaded machine under emulation.
pub const LIMIT: Duration = Duration::from_secs(60);

/// Runs `test` on all devices at once, each in a thread that bears its name.
pub fn on_each_device(test: impl Fn(&TestDevice) + Sync) {
    thread::scope(|scope| {
        for device in devices() {
            let test = &test;
            thread::Builder::new().name(device.name.clone()).spawn_scoped(scope, move || test(&device)).unwrap();
        }
    });
}

/// `name VERB ADDRESS WORD...`
pub fn command(name: &str, verb: &str, address: SocketAddr, words: &[impl AsRef<OsStr>]) -> Command {
    if in_lab() {
        // The emulator translates a library anew for each address that it is loaded at.
        // SAFETY: the call takes no pointer, and changes only where this thread's children are loaded.
        unsafe { libc::personality(libc::ADDR_NO_RANDOMIZE as _) };
    }
    let mut command = example(name);
    command.args([verb, &address.to_string()]).args(words);
    command
}

/// Starts `name serve ADDRESS WORD...`, and waits until it listens.
#[track_caller]
pub fn serve(name: &str, device: &TestDevice, words: &[&OsStr]) -> (Child, SocketAddr) {
    let address = device.fresh_address();
    let mut server = Child::spawn(&mut command(name, "serve", address, words));
    server.wait_for_output(&format!("listening on {address}\n"), LIMIT);
    (server, address)
}

/// Starts a client of the test itself, and returns it with the server's end of its connection.
#[track_caller]
pub fn client_of_ours(name: &str, device: &TestDevice, verb: &str, words: &[&OsStr]) -> (Child, Connection) {
    let listener = Listener::bind(device.fresh_address()).unwrap();
    let client = Child::spawn(&mut command(name, verb, listener.local_addr(), words));
    let connection = listener.accept_timeout(LIMIT).unwrap_or_else(|error| panic!("{error}: {}", client.stderr()));
    (client, limited(connection))
}

#[track_caller]
pub fn connect(address: SocketAddr) -> Connection {
    limited(Connection::connect(address).unwrap())
}

fn limited(connection: Connection) -> Connection {
    connection.set_recv_timeout(LIMIT);
    connection.set_send_timeout(LIMIT);
    connection
}

/// The next message, as text.
#[track_caller]
pub fn answer(connection: &Connection) -> String {
    String::from_utf8(connection.recv().unwrap().expect("an answer").into()).unwrap()
}

pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// Asserts that a program ended with an error, not a panic, that has `text`.
#[track_caller]
pub fn assert_fails(finished: Finished, text: &str) -> Finished {
    assert!(finished.status.code() == Some(1) && finished.stderr.contains(text), "no {text:?} in {finished:#?}");
    finished
}

/// Runs a command to its success with a terminal for both outputs, and returns what that was sent.
#[track_caller]
pub fn on_a_terminal(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let line: Vec<_> = words.map(|word| format!("'{}'", word.to_str().unwrap().replace('\'', r"'\''"))).collect();
    let mut script = Command::new("script");
    script.args(["--quiet", "--return", "--command", &line.join(" "), "/dev/null"]);
    run(script.env("TERM", "xterm").env("SHELL", "/bin/sh").env_remove("NO_COLOR"), LIMIT).success().stdout
}
