//! Safe forms of the few libc calls that neither std nor rustix offers.

use std::ffi::CString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use super::text::string;

/// Copies an IPv4 or IPv6 socket address. Null and other families give `None`.
///
/// # Safety
/// `address` is null, or points to a socket address that is whole for its family.
pub(crate) unsafe fn socket_address(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr)), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Some(SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

/// The label, address and netmask of every IP address in this thread's network namespace. The list is empty if the
/// process has no free file descriptor.
pub(crate) fn interface_addresses() -> Vec<(String, IpAddr, IpAddr)> {
    let mut list = std::ptr::null_mut();
    // SAFETY: `list` is writable. Its names are terminated, its addresses null or whole, and all are copied before it
    // is freed, once.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return Vec::new();
        }
        let copy = |entry: &libc::ifaddrs| {
            let (ip, mask) = (socket_address(entry.ifa_addr)?.ip(), socket_address(entry.ifa_netmask)?.ip());
            Some((string(entry.ifa_name), ip, mask))
        };
        let all = std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()).filter_map(copy).collect();
        libc::freeifaddrs(list);
        all
    }
}

/// The name of the interface that has this index in this thread's network namespace.
pub(crate) fn interface_name(index: u32) -> Option<String> {
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: `name` has the size that the call needs, and the result is null or `name`, terminated.
    let name = (index != 0).then(|| unsafe { string(libc::if_indextoname(index, name.as_mut_ptr())) });
    name.filter(|name| !name.is_empty())
}

/// The index of the interface that has this name in this thread's network namespace, or 0.
pub(crate) fn interface_index(name: &str) -> u32 {
    // SAFETY: the name is terminated.
    CString::new(name).map_or(0, |name| unsafe { libc::if_nametoindex(name.as_ptr()) })
}

/// Registers `handler` to run when `main` returns or `exit` is called, and returns whether that worked. Other threads
/// are still running at that point. A forked child inherits the handler.
pub(crate) fn at_exit(handler: extern "C" fn()) -> bool {
    // SAFETY: the handler is a safe function that cannot unwind, and libc calls it before it unloads this code.
    unsafe { libc::atexit(handler) == 0 }
}

/// Registers handlers to run around every `fork`. `in_child` must not allocate, or take a lock that another thread of
/// the parent could have held: it would wait forever.
pub(crate) fn at_fork(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) {
    // SAFETY: the handlers are safe functions that cannot unwind.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// Runs `call` with every signal that has a handler blocked on this thread. Signals that kill or stop the process
/// still do so at once.
pub(crate) fn with_handlers_blocked<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are valid for all three structures, which the calls fill.
    let usual = unsafe {
        let (mut handled, mut usual, mut action): (_, _, libc::sigaction) = std::mem::zeroed();
        libc::sigemptyset(&mut handled);
        for signal in 1..=libc::SIGRTMAX() {
            if libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction != libc::SIG_DFL {
                libc::sigaddset(&mut handled, signal);
            }
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &handled, &mut usual);
        usual
    };
    let result = call();
    // SAFETY: `usual` is the mask that this thread had.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &usual, std::ptr::null_mut()) };
    result
}
