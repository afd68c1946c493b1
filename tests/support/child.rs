//! Child processes that cannot hang a test, nor outlive it.

use std::io::Read;
use std::path::PathBuf;
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Held while a child is between fork and exec, and so has a copy of every descriptor.
pub(super) static SPAWNING: Mutex<()> = Mutex::new(());

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A command for one of this package's examples.
pub fn example(name: &str) -> Command {
    built(&format!("examples/{name}"))
}

/// A command for one of this package's binaries.
pub fn binary(name: &str) -> Command {
    built(name)
}

/// A command for `peer` or `rverbs` as `scripts/lib/released-build` makes them of the release.
pub fn released(name: &str) -> Command {
    built(&format!("examples/released-{name}"))
}

fn built(relative: &str) -> Command {
    // A test binary is target/PROFILE/deps/NAME.
    let test = std::env::current_exe().expect("the test's own path");
    let path: PathBuf = test.ancestors().nth(2).expect("the profile's folder").join(relative);
    assert!(path.is_file(), "{} is not built; scripts/test builds it", path.display());
    Command::new(path)
}

/// Runs a command to its end. Panics with its output if that takes longer than `limit`.
#[track_caller]
pub fn run(command: &mut Command, limit: Duration) -> Finished {
    Child::spawn(command).wait(limit)
}

/// A running process whose output is being collected. Dropping it kills the process.
#[derive(Debug)]
pub struct Child {
    command: String,
    process: process::Child,
    stdout: Collector,
    stderr: Collector,
}

impl Child {
    /// Starts the command with no input.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let spawned = {
            let _spawning = SPAWNING.lock();
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
        };
        let mut process = match spawned {
            Ok(process) => process,
            Err(error) => panic!("cannot start {command:?}: {error} (scripts/setup installs the C programs)"),
        };
        let stdout = Collector::new(process.stdout.take().expect("piped"));
        let stderr = Collector::new(process.stderr.take().expect("piped"));
        Self { command: format!("{command:?}"), process, stdout, stderr }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Whether it has not ended yet.
    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().expect("waiting for a child").is_none()
    }

    /// Sends a signal, such as `libc::SIGKILL`, unless it has ended.
    pub fn signal(&mut self, signal: i32) {
        if self.is_running() {
            // SAFETY: the call takes no pointer, and the child is not reaped, so the id is still its own.
            assert_eq!(unsafe { libc::kill(self.id() as libc::pid_t, signal) }, 0);
        }
    }

    /// Waits until `ready` holds. Panics with the child's output if it ends first, or after `limit`.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, limit: Duration, mut ready: impl FnMut(&Self) -> bool) {
        let deadline = Instant::now() + limit;
        loop {
            let ended = self.has_ended();
            if ready(self) {
                return;
            }
            if ended || Instant::now() > deadline {
                let cause = if ended { "it ended".to_owned() } else { format!("{limit:?} passed") };
                panic!("{}: waited for {what}, but {cause}\n{}\n{}", self.command, self.stdout(), self.stderr());
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Waits until it has printed `text`, on either output. Run a C program under `stdbuf -oL` for this.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str, limit: Duration) {
        self.wait_until(&format!("{text:?}"), limit, |child| {
            child.stdout().contains(text) || child.stderr().contains(text)
        });
    }

    /// Waits for its end. Panics with its output after `limit`.
    #[track_caller]
    pub fn wait(mut self, limit: Duration) -> Finished {
        let deadline = Instant::now() + limit;
        while !self.has_ended() {
            assert!(
                Instant::now() < deadline,
                "{} did not end within {limit:?}\n{}\n{}",
                self.command,
                self.stdout(),
                self.stderr()
            );
            thread::sleep(POLL_INTERVAL);
        }
        let status = self.process.wait().expect("waiting for a child");
        Finished { command: self.command.clone(), status, stdout: self.stdout(), stderr: self.stderr() }
    }

    fn has_ended(&mut self) -> bool {
        !self.is_running() && self.stdout.reader.is_finished() && self.stderr.reader.is_finished()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// How a process ended, and what it printed.
#[derive(Debug)]
pub struct Finished {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Panics with the output unless the process succeeded.
    #[track_caller]
    pub fn success(self) -> Self {
        let has_succeeded = self.status.success() || self.is_rpings_race();
        assert!(has_succeeded, "{}: {}\n{}\n{}", self.command, self.status, self.stdout, self.stderr);
        self
    }

    /// When it has finished, the C `rping` of rdma-core 44 closes its event channel under a thread that still reads it.
    /// Now and then that thread notices before the process has ended.
    fn is_rpings_race(&self) -> bool {
        self.command.starts_with("\"rping\" ")
            && self.status.code() == Some(255)
            && self.stderr.ends_with("DISCONNECT EVENT...\nrdma_get_cm_event: Bad file descriptor\n")
    }
}

/// Drains a pipe on a thread of its own, so that the child never blocks on it.
#[derive(Debug)]
struct Collector {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Collector {
    fn new(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut chunk = [0; 4096];
            loop {
                match pipe.read(&mut chunk) {
                    Ok(0) => return,
                    Ok(count) => sink.lock().unwrap().extend_from_slice(&chunk[..count]),
                    Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::Interrupted),
                }
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }
}
