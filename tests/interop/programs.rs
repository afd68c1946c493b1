//! Starting either version of a program, and knowing when a server is ready.

use std::process::Command;
use std::time::Duration;

use rdma_verbs::Features;

use crate::support::pair::{devices_with, devices_without};
use crate::support::{Child, Finished, TestDevice, example, in_lab, listens_on_tcp, run};
use crate::turns::Side;

/// For a whole program, on a loaded machine under emulation.
pub const LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Language {
    C,
    Rust,
}

/// The server's language, and the client's.
pub const PAIRINGS: [(Language, Language); 2] = [(Language::C, Language::Rust), (Language::Rust, Language::C)];

impl Language {
    /// The example `name`, or rdma-core's original. `flags` is split at spaces.
    pub fn command(self, name: &str, flags: &str) -> Command {
        if in_lab() {
            // The emulator translates a library anew for each address that it is loaded at.
            // SAFETY: the call takes no pointer, and changes only where this thread's children are loaded.
            unsafe { libc::personality(libc::ADDR_NO_RANDOMIZE as _) };
        }
        let mut command = match self {
            Self::Rust => example(name),
            Self::C if name.ends_with("pingpong") => Command::new(format!("ibv_{name}")),
            // Its output is read while it runs.
            Self::C if name == "mckey" => {
                let mut command = Command::new("stdbuf");
                command.args(["-oL", name]);
                command
            }
            Self::C => Command::new(name),
        };
        command.args(flags.split_whitespace());
        command
    }

    #[track_caller]
    pub fn run(self, name: &str, flags: &str) -> Finished {
        run(&mut self.command(name, flags), LIMIT)
    }

    /// Runs the client of a server that [`serve`](Self::serve) started.
    #[track_caller]
    pub fn call(self, device: &TestDevice, name: &str, flags: &str) -> Finished {
        run(&mut Side::Client.give_to(device, self.command(name, flags)), LIMIT)
    }

    /// Starts a server, and waits until it listens through rdma_cm.
    #[track_caller]
    pub fn serve(self, device: &TestDevice, name: &str, flags: &str) -> Child {
        let mut server = Child::spawn(&mut Side::Server.give_to(device, self.command(name, flags)));
        server.wait_until("its listening identifier", LIMIT, |server| device.has_listener(server.id()));
        server
    }

    /// Starts a server, and waits until it listens on a TCP port.
    #[track_caller]
    pub fn serve_tcp(self, name: &str, flags: &str, port: u16) -> Child {
        let mut server = Child::spawn(&mut self.command(name, flags));
        server.wait_until("its listening socket", LIMIT, |_| listens_on_tcp(port));
        server
    }
}

/// The devices that have all of `features`, and the others.
pub fn devices_by(features: Features) -> (Vec<TestDevice>, Vec<TestDevice>) {
    (devices_with(features), devices_without(features))
}

/// Asserts that a program ended well, having printed `text`.
#[track_caller]
pub fn assert_says(finished: Finished, text: &str) -> Finished {
    let finished = finished.success();
    assert!(finished.stdout.contains(text), "no {text:?} in {finished:#?}");
    finished
}

/// Asserts that an example ended with an error, not a panic, that has all these `parts`.
#[track_caller]
pub fn assert_fails(finished: Finished, parts: &[&str]) {
    assert_eq!(finished.status.code(), Some(1), "{finished:#?}");
    assert!(parts.iter().all(|part| finished.stderr.contains(part)), "not all of {parts:?} in {finished:#?}");
}
