//! What the test binaries share: the devices to run on, port numbers, and child processes.

#![allow(dead_code, unused_imports, reason = "each test binary uses its own part")]

mod child;
pub mod guest;
pub mod model;
pub mod pair;
pub mod path;
pub mod resources;
#[cfg(feature = "tracing")]
pub mod traced;
pub mod watched;

use std::env;
use std::ffi::{CStr, CString};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

pub use child::{Child, Finished, binary, example, released, run};
use rdma_verbs::sys;

/// A device that the tests run on.
#[derive(Clone, Debug)]
pub struct TestDevice {
    /// Such as `rxe0`.
    pub name: String,
    /// The address of its network interface.
    pub ip: IpAddr,
}

impl TestDevice {
    /// This device's address with a [`fresh_port`].
    pub fn fresh_address(&self) -> SocketAddr {
        SocketAddr::new(self.ip, fresh_port())
    }

    /// The device's IPv6 address: its own if it has one, or else the one that the lab gives it.
    pub fn ipv6(&self) -> Option<Ipv6Addr> {
        match (self.ip, self.name.as_str()) {
            (IpAddr::V6(ip), _) => Some(ip),
            (_, "rxe0") if in_lab() => Some(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1)),
            (_, "siw0") if in_lab() => Some(Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, 1)),
            // Only rdma_cm knows these, so no socket may be given one.
            (IpAddr::V4(ip), _) if on_model() => {
                let [.., fabric, host] = ip.octets();
                Some(Ipv6Addr::new(0x2001, 0xdb8, fabric.into(), 0, 0, 0, 0, host.into()))
            }
            _ => None,
        }
    }

    /// Whether the process listens on the device through rdma_cm.
    pub fn has_listener(&self, pid: u32) -> bool {
        if on_model() {
            return model::count(&self.name, Some(pid))["listening"] > 0;
        }
        let show = ["resource", "show", "cm_id", "pid", &pid.to_string()];
        run(Command::new("rdma").args(show), pair::PATIENCE).success().stdout.contains("LISTEN")
    }
}

/// The devices in `RDMA_VERBS_DEVICES`, of which there is at least one. Panics if any is missing.
pub fn devices() -> Vec<TestDevice> {
    let (named, present) = (named_devices(), present_devices());
    for TestDevice { name, .. } in &named {
        assert!(present.contains(name), "RDMA_VERBS_DEVICES names {name:?}, but there are {present:?}");
    }
    named
}

/// As [`devices`], without a call into rdma-core.
pub fn named_devices() -> Vec<TestDevice> {
    let list = env::var("RDMA_VERBS_DEVICES").unwrap_or_default();
    assert!(
        !list.is_empty(),
        "this test needs RDMA devices: run it with scripts/test, \
         or name this machine's own in RDMA_VERBS_DEVICES=NAME=ADDRESS,..."
    );
    list.split(',')
        .map(|entry| {
            entry
                .split_once('=')
                .and_then(|(name, ip)| Some(TestDevice { name: name.to_owned(), ip: ip.parse().ok()? }))
                .unwrap_or_else(|| panic!("RDMA_VERBS_DEVICES holds {entry:?}, which is not NAME=ADDRESS"))
        })
        .collect()
}

fn present_devices() -> Vec<String> {
    let mut count = 0;
    // SAFETY: the list holds `count` devices, and their names are copied before it is freed.
    unsafe {
        let list = sys::ibv_get_device_list(&mut count);
        if list.is_null() {
            return Vec::new();
        }
        let names = (0..count as usize)
            .map(|index| CStr::from_ptr(sys::ibv_get_device_name(*list.add(index))).to_string_lossy().into_owned())
            .collect();
        sys::ibv_free_device_list(list);
        names
    }
}

/// Whether this is the lab's throw-away guest, the only place where a test may change links, devices or limits.
pub fn in_lab() -> bool {
    env::var_os("RDMA_VERBS_LAB").is_some_and(|value| value == "1")
}

/// Whether the devices are those of `scripts/lab --model`.
pub fn on_model() -> bool {
    env::var_os("RDMA_VERBS_MODEL").is_some()
}

/// How many peers a test of `full` peers has: a tenth, unless `RDMA_VERBS_FULL_SIZE` is set. `.ci/run` sets it for one
/// run on the model, and `scripts/soak` also for the guest, which needs minutes for a thousand.
pub fn crowd(full: usize) -> usize {
    if env::var_os("RDMA_VERBS_FULL_SIZE").is_none() { full / 10 } else { full }
}

/// Whether the rdma-core that this process runs on has a function. It may not be the one that the tests were built
/// with.
pub fn rdma_core_has(function: &str) -> bool {
    let name = CString::new(function).unwrap();
    // SAFETY: the name is terminated. The first two calls take any value, and see to it that both libraries are loaded.
    unsafe {
        std::hint::black_box((sys::ibv_wc_status_str(0), sys::rdma_event_str(0)));
        !libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).is_null()
    }
}

/// The folder of the libraries that `scripts/test --run-on` has put in the place of those of the build.
pub fn other_rdma_core() -> Option<PathBuf> {
    env::var_os("RDMA_VERBS_RUN_ON").map(|folder| std::fs::canonicalize(folder).unwrap())
}

/// A number from the environment.
pub fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

/// A port that this process has not been given before, and that is free for TCP, which iWARP shares ports with.
pub fn fresh_port() -> u16 {
    // Below the ports that the kernel picks, and from a place that differs between processes.
    const FIRST: u32 = 10_000;
    const COUNT: u32 = 22_000;
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    loop {
        let taken = u32::from(TAKEN.fetch_add(1, Ordering::Relaxed));
        assert!(taken < COUNT, "all {COUNT} test ports have been used");
        let port = (FIRST + (std::process::id() % COUNT * 1009 + taken) % COUNT) as u16;
        if tcp_port_is_free(port) {
            return port;
        }
    }
}

pub fn listens_on_tcp(port: u16) -> bool {
    let listens = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == "0A"
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| std::fs::read_to_string(path).unwrap_or_default());
    tables.iter().any(|table| table.lines().any(listens))
}

/// Binds without listening, with `SO_REUSEADDR` off, so that a port in `TIME_WAIT` counts as taken.
fn tcp_port_is_free(port: u16) -> bool {
    let address = libc::sockaddr_in {
        sin_family: libc::AF_INET as libc::sa_family_t,
        sin_port: port.to_be(),
        sin_addr: libc::in_addr { s_addr: libc::INADDR_ANY },
        sin_zero: [0; 8],
    };
    // A child that another thread forks just now would keep the port bound until it executes its program.
    let _no_spawn = child::SPAWNING.lock();
    // SAFETY: the address is as long as is stated, and the socket is closed once.
    unsafe {
        let socket = libc::socket(libc::AF_INET, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        assert!(socket >= 0, "cannot create a socket: {}", std::io::Error::last_os_error());
        let bound = libc::bind(socket, (&raw const address).cast(), size_of_val(&address) as libc::socklen_t);
        libc::close(socket);
        bound == 0
    }
}
