//! Descriptors and locked memory that run out at each step of setting up.

use std::os::fd::AsRawFd;

use rdma_verbs::{CmId, Context, Error, ErrorKind, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::isolation::{in_a_new_process, isolated};
use crate::layer::{Case, Layer, Limits, cases};
use crate::peer::{self, Role};
use crate::script::{client, server};
use crate::support::pair::PATIENCE;
use crate::support::path::OnPath;
use crate::support::resources::pinned_kib;
use crate::support::{TestDevice, devices, named_devices};

/// A limit, the lowest value worth trying, and the next one after an error.
struct Squeeze {
    resource: Resource,
    least: fn() -> u64,
    raise: fn(u64, &Error) -> u64,
}

impl Squeeze {
    /// Tries `work` under ever higher limits. Returns what it made in the end, and how often it failed.
    fn attempts<T>(&self, case: &Case, mut work: impl FnMut() -> Result<T>, check: impl Fn(&Error)) -> (T, usize) {
        let (usual, mut limit) = (getrlimit(self.resource), (self.least)());
        for failures in 0..100 {
            setrlimit(self.resource, Rlimit { current: Some(limit), ..usual }).unwrap();
            let outcome = work();
            setrlimit(self.resource, usual).unwrap();
            match outcome {
                Ok(made) => return (made, failures),
                Err(error) => {
                    println!("{case}, limit {limit}: {error}");
                    check(&error);
                    limit = (self.raise)(limit, &error);
                }
            }
        }
        panic!("{case} never succeeded");
    }

    /// As [`attempts`](Self::attempts), each of which must give back all that it took.
    fn until<T>(&self, case: &Case, work: impl FnMut() -> Result<T>) -> (T, usize) {
        let before = held();
        self.attempts(case, work, |error| assert_eq!(held(), before, "{case} kept something after {error:?}"))
    }

    /// Listens, serves and connects, for every case. The peer is another process, with no limit.
    fn everything(&self) {
        let (messages, ours, theirs) = (peer::messages(), cases(&devices()), cases(&devices()));
        // Making these takes the most descriptors, so with them at hand the later steps get their turn to fail.
        let open = |device: &TestDevice| CmId::listening(device.fresh_address()).unwrap().context().unwrap();
        let _contexts: Vec<_> = devices().iter().map(open).collect();
        let listeners: Vec<_> = ours.iter().map(|case| self.until(case, || case.listen(Limits::TOLERANT)).0).collect();
        let with_role = |cases: &[Case], role| Vec::from_iter(cases.iter().map(|case| (case.clone(), role)));
        let _peer = peer::start(&[with_role(&ours, Role::Client), with_role(&theirs, Role::Server)].concat(), None);
        for (case, mut accept) in ours.iter().zip(listeners) {
            assert!(self.until(case, || server(&mut accept, &messages)).1 > 0, "{case} never met the limit");
        }
        for case in &theirs {
            assert!(self.until(case, || client(case, Limits::TOLERANT, &messages)).1 > 0, "{case} never met the limit");
        }
    }
}

/// Open descriptors and pinned memory.
fn held() -> (usize, u64) {
    (std::fs::read_dir("/proc/self/fd").unwrap().count(), pinned_kib())
}

const DESCRIPTORS: Squeeze = Squeeze {
    resource: Resource::Nofile,
    least: || std::fs::File::open("/dev/null").unwrap().as_raw_fd() as u64,
    raise: |limit, error| {
        assert!(error.kind() == ErrorKind::Exhausted && error.to_string().contains("ulimit -n"), "{error:?}");
        limit + 1
    },
};

#[test]
fn running_out_of_descriptors_is_a_clear_error() {
    isolated(|| DESCRIPTORS.everything());
}

/// rdma-core finds and opens the devices at its first use, and keeps what it has opened.
#[test]
fn running_out_of_descriptors_at_first_use_loses_no_device() {
    in_a_new_process(|| {
        for device in named_devices() {
            let case = &Case { layer: Layer::Verbs, address: device.fresh_address(), device: device.name };
            DESCRIPTORS.attempts(case, || CmId::resolved(case.address, PATIENCE)?.context(), |_| ());
            DESCRIPTORS.until(case, || Context::open(&case.device)?.test_cq(1).build());
        }
    });
}

/// The limit is raised by the size that each error names, so that the next registration is the one to fail.
#[test]
fn running_out_of_locked_memory_is_a_clear_error() {
    let raise = |limit, error: &Error| {
        let text = error.to_string();
        assert!(error.kind() == ErrorKind::LockedMemory && text.contains("ulimit -l"), "{error:?}");
        let size = text.split_once("cannot register ").and_then(|(_, rest)| rest.split(' ').next());
        limit + size.unwrap().parse::<u64>().unwrap().next_multiple_of(rustix::param::page_size() as u64)
    };
    isolated(|| Squeeze { resource: Resource::Memlock, least: || 0, raise }.everything());
}
