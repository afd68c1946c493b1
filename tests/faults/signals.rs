//! Signals that interrupt every system call which can be.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rdma_verbs::{CmId, Error, ErrorKind};

use crate::isolation::{isolated, on_wires};
use crate::layer::{Limits, cases, each};
use crate::script::{connected, converse, script};
use crate::support::devices;
use crate::support::pair::{End, PATIENCE};

static CAUGHT: AtomicU64 = AtomicU64::new(0);

extern "C" fn count(_: i32) {
    CAUGHT.fetch_add(1, Ordering::Relaxed);
}

/// Runs `work` while every thread gets a signal every few milliseconds, with a handler that restarts no call.
fn in_a_storm(work: impl FnOnce() + Send) {
    // SAFETY: a zeroed action has no flags and an empty mask, and the handler only counts.
    unsafe {
        let action = libc::sigaction { sa_sigaction: count as extern "C" fn(i32) as usize, ..std::mem::zeroed() };
        assert_eq!(libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()), 0);
    }
    let over = AtomicBool::new(false);
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(Ordering::Relaxed) {
                for task in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
                    let task: libc::pid_t = task.file_name().to_str().unwrap().parse().unwrap();
                    // SAFETY: the call takes no pointer, and reaches only this process's threads.
                    unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), task, libc::SIGUSR1) };
                }
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        let outcome = scope.spawn(work).join();
        over.store(true, Ordering::Relaxed);
        outcome
    });
    assert!(outcome.is_ok() && CAUGHT.load(Ordering::Relaxed) > 0);
}

/// The delay makes every step of connecting, talking and closing sleep for longer than the gap between signals.
#[test]
fn a_conversation_goes_on_through_signals() {
    on_wires(|wires| {
        wires.netem("delay 20ms");
        let (cases, messages) = (cases(&wires.far_ends()), script(4));
        in_a_storm(|| drop(each(cases, |case| converse(case, &messages))));
    });
}

#[test]
fn a_signal_neither_ends_a_wait_nor_starts_it_again() {
    const WAIT: Duration = Duration::from_millis(100);
    #[track_caller]
    fn times_out(call: impl FnOnce() -> bool) {
        let start = Instant::now();
        assert!(call() && (WAIT..PATIENCE).contains(&start.elapsed()), "it returned after {:?}", start.elapsed());
    }
    #[track_caller]
    fn is_late(error: Option<Error>) -> bool {
        assert_eq!(error.as_ref().map(Error::kind), Some(ErrorKind::TimedOut), "{error:?}");
        true
    }
    let on_every_device = || {
        for device in devices() {
            let (mut end, _peer) = device.pair();
            let (context, address) = (end.pd.context().clone(), device.fresh_address());
            times_out(|| end.cq.wait(WAIT).unwrap().is_empty());
            times_out(|| context.create_channel().unwrap().wait(WAIT).unwrap().is_none());
            times_out(|| context.events().unwrap().wait(WAIT).unwrap().is_none());
            times_out(|| end.id.channel().wait(WAIT).unwrap().is_none());
            times_out(|| is_late(end.id.wait_disconnected(WAIT).err()));

            let listener = CmId::listening(address).unwrap();
            times_out(|| is_late(listener.next_request(WAIT).err()));
            let client = End::new(CmId::resolved(address, PATIENCE).unwrap(), |builder| builder);
            times_out(|| is_late(client.id.connect(&client.qp, &[], WAIT).err()));
        }
        each(cases(&devices()), |case| {
            let (mut client, _server) = connected(case, Limits { call: WAIT, ..Limits::TOLERANT }).unwrap();
            times_out(|| is_late(client.recv(1).err()));
            let mut accept = case.on_fresh_port().listen(Limits::TOLERANT).unwrap();
            times_out(|| is_late(accept(WAIT).err()));
        });
    };
    isolated(|| in_a_storm(on_every_device));
}
