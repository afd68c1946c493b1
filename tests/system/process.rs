//! Limits, forks, and peers that are killed.

use std::net::SocketAddr;

use rdma_verbs::*;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::setup::{apart, child, child_argument};
use crate::support::guest::Change;
use crate::support::pair::*;
use crate::support::{Child, devices, model, on_model};

#[test]
fn registering_past_the_locked_memory_limit_names_it_and_the_way_out() {
    let test = || {
        let domains: Vec<_> = devices().iter().map(|device| device.open().alloc_pd().unwrap()).collect();
        setrlimit(Resource::Memlock, Rlimit { current: Some(8 << 20), maximum: Some(8 << 20) }).unwrap();
        // Root is exempt from the limit.
        // SAFETY: the calls take no pointer.
        assert!(unsafe { libc::geteuid() != 0 || libc::setuid(65534) == 0 });
        for pd in domains {
            let words = ["16777216 bytes", "8388608 bytes", "RLIMIT_MEMLOCK", "ulimit -l", pd.context().name()];
            assert_eq!(fails(pd.alloc(16 << 20), ErrorKind::LockedMemory, &words).errno(), Some(libc::ENOMEM));
            let refused = fails(pd.register(vec![7; 16 << 20]), ErrorKind::LockedMemory, &words);
            assert_eq!((refused.value.len(), refused.value[99]), (16 << 20, 7));
            assert_eq!(pd.alloc(1 << 20).unwrap().len(), 1 << 20);
        }
    };
    if on_model() { model::alone(test) } else { apart(|| (), test) }
}

#[test]
fn a_machine_without_rdma_is_told_so_and_pointed_to_the_lab() {
    let hide = || {
        let each = |command| format!("for at in /dev /sys/class; do {command} $at/infiniband; done");
        Change::new(&each("mount -t tmpfs none"), &each("umount"))
    };
    apart(hide, || {
        let words = ["this machine has no RDMA device", "rdma link add", "scripts/lab"];
        fails(Device::list(), ErrorKind::NoDevice, &words);
        fails(Context::open("rxe0"), ErrorKind::NoDevice, &words);
        fails(EventChannel::new(), ErrorKind::NoDevice, &words);
        fails(CmId::listening("192.0.2.1:7471"), ErrorKind::NoDevice, &words);
        fails(CmId::resolved("192.0.2.1:7471", PATIENCE), ErrorKind::NoDevice, &words);
        fails(AddrInfo::to_connect("192.0.2.1", "7471", PortSpace::TCP), ErrorKind::NoDevice, &words);
    });
}

fn accepted_mark(address: &str) -> std::path::PathBuf {
    std::env::temp_dir().join(format!("rdma-verbs-accepted-{address}"))
}

#[test]
fn a_killed_peer_is_a_disconnection_that_returns_every_buffer() {
    if let Some(address) = child_argument() {
        let mut end = End::new(CmId::resolved(address.parse::<SocketAddr>().unwrap(), PATIENCE).unwrap(), |qp| qp);
        end.id.connect(&end.qp, &[], PATIENCE).unwrap();
        // siw overlooks a message that arrives before `accept` has returned.
        eventually("the other side has accepted", || accepted_mark(&address).exists());
        end.qp.send(b"alive", 0).unwrap();
        end.id.wait_disconnected(PATIENCE).unwrap();
        return;
    }
    for device in devices() {
        let address = device.fresh_address();
        let listener = CmId::listening(address).unwrap();
        let mut peer = Child::spawn(&mut child(&address.to_string()));
        let mut server = End::new(listener.next_request(PATIENCE).unwrap(), |qp| qp);
        (0..9).for_each(|token| server.qp.recv(server.buf(&[0; 8]), token).unwrap());
        server.id.accept(&server.qp, &[], PATIENCE).unwrap();
        let mark = accepted_mark(&address.to_string());
        std::fs::write(&mark, "").unwrap();
        assert_eq!(bytes(&server.done()), b"alive");
        std::fs::remove_file(mark).unwrap();
        peer.signal(libc::SIGKILL);
        server.id.wait_disconnected(PATIENCE).unwrap();
        fails(server.qp.send(b"anyone?", 0), ErrorKind::QpFailed, &["its process ended"]);
        for token in 1..9 {
            let done = server.next();
            assert_eq!((done.token(), done.code(), done.into_bufs().count()), (token, Status::FLUSHED, 1));
        }
    }
}

#[test]
fn a_forked_child_that_drops_its_copies_leaves_the_connection_working() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        let (target, mut data) = (server.sink(4), client.buf(b"...."));
        let srq = server.pd.srq(4).build().unwrap();
        server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
        // SAFETY: no other thread holds a lock, and the child leaves by `_exit`.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            let dropping = std::panic::AssertUnwindSafe(|| drop((client, server, target, data, srq)));
            // SAFETY: the call takes no pointer.
            unsafe { libc::_exit(std::panic::catch_unwind(dropping).is_err().into()) };
        }
        // While the child may still share the page.
        data.set(b"mine").unwrap();
        let mut status = -1;
        // SAFETY: `status` is writable.
        assert_eq!((unsafe { libc::waitpid(pid, &mut status, 0) }, status), (pid, 0));
        client.qp.write(data, target.remote(), 0).unwrap();
        client.qp.send(b"after", 0).unwrap();
        assert_eq!((bytes(&server.done()), contents(&target)), (b"after".to_vec(), b"mine".to_vec()));
        assert!(!server.id.is_disconnected().unwrap());
        server.pd.qp().srq(&srq).build(&server.cq, &server.cq).unwrap();
    }
}
