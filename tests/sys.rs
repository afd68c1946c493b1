//! The raw layer is complete, and its inline functions and macros behave as they do in C.

mod support;

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, ptr, slice};

use rdma_verbs::sys;
use support::TestDevice;

const BINDINGS: &str = include_str!(concat!(env!("OUT_DIR"), "/bindings.rs"));
const INLINE_SHIMS: &str = include_str!(concat!(env!("OUT_DIR"), "/inlines.c"));
const MACROS: [&str; 4] = ["ibv_get_device_list", "ibv_query_port", "ibv_reg_mr", "ibv_reg_mr_iova"];

/// Every `ibv_*` or `rdma_*` name that stands before a parenthesis in the three installed headers.
fn functions_in_the_headers() -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for header in ["infiniband/verbs.h", "rdma/rdma_cma.h", "rdma/rdma_verbs.h"] {
        let text = fs::read_to_string(format!("{}/{header}", env!("RDMA_VERBS_INCLUDE_DIR"))).unwrap();
        let code: String = text.split("/*").map(|part| part.split_once("*/").map_or(part, |(_, code)| code)).collect();
        for before in code.split('(') {
            let name = before.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap();
            if name.starts_with("ibv_") || name.starts_with("rdma_") {
                names.insert(name.to_owned());
            }
        }
    }
    // Declared only for a C program that links its providers statically.
    names.remove("ibv_static_providers");
    names
}

#[test]
fn every_function_of_the_headers_is_bound_and_has_code() {
    let functions = functions_in_the_headers();
    assert!(functions.len() >= 180, "only {} functions were found", functions.len());

    for name in functions.iter().filter(|name| !MACROS.contains(&name.as_str())) {
        let declared = [format!("fn {name}("), format!("fn {name} (")].iter().any(|text| BINDINGS.contains(text));
        assert!(declared, "sys lacks {name}");
        let is_shim = INLINE_SHIMS.contains(&format!("{name}{}(", env!("RDMA_VERBS_SHIM_SUFFIX")));
        let is_exported = support::rdma_core_has(name) || support::other_rdma_core().is_some();
        assert!(is_shim || is_exported, "{name} is neither in a library nor in a shim");
    }
}

#[test]
fn every_function_like_macro_of_the_headers_has_a_shim() {
    for header in ["infiniband/verbs.h", "rdma/rdma_cma.h", "rdma/rdma_verbs.h"] {
        let text = fs::read_to_string(format!("{}/{header}", env!("RDMA_VERBS_INCLUDE_DIR"))).unwrap();
        for (name, _) in text.lines().filter_map(|line| line.strip_prefix("#define ")?.split_once('(')) {
            if (name.starts_with("ibv_") || name.starts_with("rdma_")) && !name.contains(char::is_whitespace) {
                assert!(MACROS.contains(&name), "the macro {name} needs a place in shims/macros.c");
            }
        }
    }
}

#[test]
fn the_loaded_library_belongs_to_the_headers() {
    let own = fs::canonicalize(env!("RDMA_VERBS_INCLUDE_DIR")).unwrap().parent().unwrap().to_owned();
    let prefix = support::other_rdma_core().unwrap_or(own);
    support::devices();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let mut loaded = maps.lines().filter(|line| line.contains("/libibverbs")).peekable();
    assert!(loaded.peek().is_some());
    for line in loaded {
        assert!(line.contains(&format!(" {}/", prefix.display())), "built for {}, but loaded {line}", prefix.display());
    }
}

#[test]
fn a_missing_library_or_libclang_gives_one_message_with_the_packages() {
    for (variable, cause) in [
        ("PKG_CONFIG", "Cannot run pkg-config"),
        ("PKG_CONFIG_LIBDIR", "cannot find librdmacm"),
        ("LIBCLANG_PATH", "Cannot load libclang"),
    ] {
        let mut build = Command::new(env!("RDMA_VERBS_BUILD_SCRIPT"));
        build.envs([("HOST", "same"), ("TARGET", "same"), ("OUT_DIR", "/nonexistent"), (variable, "/nonexistent")]);
        if variable == "PKG_CONFIG_LIBDIR" {
            build.env_remove("PKG_CONFIG_PATH");
        }
        let finished = support::run(&mut build, Duration::from_secs(60)).success();
        let errors: Vec<_> = finished.stdout.lines().filter(|line| line.starts_with("cargo::error=")).collect();
        let words = [cause, "apt-get install", "libibverbs-dev", "libclang-dev", "dnf install", "rdma-core-devel"];
        assert!(errors.len() == 1 && words.iter().all(|word| errors[0].contains(word)), "{variable}: {errors:?}");
        assert_eq!(finished.stderr, "");
    }
}

#[test]
fn pure_inline_functions_compute_what_c_does() {
    // SAFETY: these only compute on their arguments.
    unsafe {
        assert_eq!(sys::ibv_inc_rkey(0x1234_56ff), 0x1234_5600);
        assert_eq!(sys::ibv_is_qpt_supported(1 << sys::IBV_QPT_RC, sys::IBV_QPT_RC), 1);
        assert_eq!(sys::ibv_is_qpt_supported(1 << sys::IBV_QPT_RC, sys::IBV_QPT_UD), 0);
        assert_eq!(sys::rdma_seterrno(libc::ENOSPC), -1);
    }
    assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::ENOSPC));
    assert_ne!(sys::IBV_ACCESS_OPTIONAL_RANGE & sys::IBV_ACCESS_RELAXED_ORDERING, 0);
}

/// Opens a device by its name. The caller closes it.
fn open(device: &TestDevice) -> *mut sys::ibv_context {
    let mut count = 0;
    // SAFETY: the list holds `count` devices, and an open device outlives the list.
    unsafe {
        let list = sys::ibv_get_device_list(&mut count);
        let is_wanted = |&&entry: &&_| CStr::from_ptr(sys::ibv_get_device_name(entry)).to_str() == Ok(&device.name);
        let context =
            sys::ibv_open_device(*slice::from_raw_parts(list, count as usize).iter().find(is_wanted).unwrap());
        sys::ibv_free_device_list(list);
        assert!(!context.is_null(), "{device:?}: {}", io::Error::last_os_error());
        context
    }
}

#[test]
fn queries_fill_whole_structs() {
    for device in support::devices() {
        let context = open(&device);
        // The library's own `ibv_query_port` symbol may stop short of the last fields.
        let mut port = sys::ibv_port_attr { port_cap_flags2: u16::MAX, ..Default::default() };
        let mut attr = sys::ibv_device_attr_ex::default();
        let mut gid = sys::ibv_gid_entry::default();
        // SAFETY: the context is open until the last line, and the outputs are writable.
        unsafe {
            assert_eq!(sys::ibv_query_port(context, 1, &mut port), 0);
            assert_eq!(sys::ibv_query_device_ex(context, ptr::null(), &mut attr), 0);
            assert_eq!(sys::ibv_query_gid_ex(context, 1, 0, &mut gid, 0), 0);
            assert_ne!(gid.gid.raw, [0; 16]);
            assert_eq!(sys::ibv_close_device(context), 0);
        }
        assert_eq!(port.state, sys::IBV_PORT_ACTIVE, "{device:?}");
        assert_ne!(port.port_cap_flags2, u16::MAX, "{device:?}");
        assert!(attr.orig_attr.max_qp > 0, "{device:?}");
        assert_eq!(gid.port_num, 1, "{device:?}");
    }
}

#[test]
fn registration_macros_accept_optional_flags() {
    for device in support::devices() {
        let context = open(&device);
        let mut bytes = [0_u8; 100];
        let address = bytes.as_mut_ptr().cast();
        let access = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_RELAXED_ORDERING;
        // SAFETY: each handle is checked before use and destroyed once, and `bytes` outlives its registrations.
        unsafe {
            let pd = sys::ibv_alloc_pd(context);
            assert!(!pd.is_null());
            let iova = address as u64 + (1 << 30);
            for mr in [sys::ibv_reg_mr(pd, address, 100, access), sys::ibv_reg_mr_iova(pd, address, 100, iova, access)]
            {
                assert!(!mr.is_null(), "{device:?}: {}", io::Error::last_os_error());
                assert_eq!(((*mr).addr, (*mr).length), (address, 100));
                assert_eq!(sys::ibv_dereg_mr(mr), 0);
            }
            assert_eq!(sys::ibv_dealloc_pd(pd), 0);
            assert_eq!(sys::ibv_close_device(context), 0);
        }
    }
}

/// An id with a queue pair, or a listener's, from `rdma_create_ep`. The caller destroys it.
fn endpoint(device: &TestDevice, port: u16, flags: u32) -> *mut sys::rdma_cm_id {
    let (node, service) = (CString::new(device.ip.to_string()).unwrap(), CString::new(port.to_string()).unwrap());
    let hints =
        sys::rdma_addrinfo { ai_flags: flags as i32, ai_port_space: sys::RDMA_PS_TCP as i32, ..Default::default() };
    let cap = sys::ibv_qp_cap { max_send_wr: 1, max_recv_wr: 1, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
    let mut attr = sys::ibv_qp_init_attr { cap, sq_sig_all: 1, ..Default::default() };
    let (mut info, mut id) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: every pointer is to a live local, and `info` is freed once.
    unsafe {
        assert_eq!(sys::rdma_getaddrinfo(node.as_ptr(), service.as_ptr(), &hints, &mut info), 0);
        let status = sys::rdma_create_ep(&mut id, info, ptr::null_mut(), &mut attr);
        assert_eq!(status, 0, "{device:?}: {}", io::Error::last_os_error());
        sys::rdma_freeaddrinfo(info);
    }
    id
}

/// Waits for one successful completion.
///
/// # Safety
/// `cq` is a live completion queue.
unsafe fn completion(cq: *mut sys::ibv_cq) -> sys::ibv_wc {
    let deadline = Instant::now() + Duration::from_secs(60);
    let mut wc = sys::ibv_wc::default();
    // SAFETY: the caller vouches for the queue, and there is room for one entry.
    while unsafe { sys::ibv_poll_cq(cq, 1, &mut wc) } == 0 {
        assert!(Instant::now() < deadline, "no completion");
        std::thread::yield_now();
    }
    assert_eq!(wc.status, sys::IBV_WC_SUCCESS);
    wc
}

#[test]
fn inline_functions_carry_a_message() {
    const MESSAGE: [u8; 11] = *b"static shim";
    for device in support::devices() {
        let port = support::fresh_port();
        let listener = endpoint(&device, port, sys::RAI_PASSIVE);
        // SAFETY: the id is live.
        assert_eq!(unsafe { sys::rdma_listen(listener, 1) }, 0);

        // siw overlooks a message that arrives before `rdma_accept` has returned.
        let (accepted, may_send) = std::sync::mpsc::channel();
        let client = std::thread::spawn(move || {
            let id = endpoint(&device, port, 0);
            let mut bytes = MESSAGE;
            // SAFETY: `bytes` stays put until its request has completed, and each handle is destroyed once.
            unsafe {
                let address = bytes.as_mut_ptr().cast();
                let mr = sys::rdma_reg_msgs(id, address, MESSAGE.len());
                assert!(!mr.is_null());
                assert_eq!(sys::rdma_connect(id, ptr::null_mut()), 0);
                may_send.recv().unwrap();
                // The port is at the same place for IPv4 and IPv6.
                assert_eq!((*sys::rdma_get_peer_addr(id).cast::<libc::sockaddr_in>()).sin_port, port.to_be());
                let mut sge = sys::ibv_sge { addr: address as u64, length: MESSAGE.len() as u32, lkey: (*mr).lkey };
                let mut request = sys::ibv_send_wr {
                    wr_id: 7,
                    sg_list: &mut sge,
                    num_sge: 1,
                    opcode: sys::IBV_WR_SEND,
                    ..Default::default()
                };
                assert_eq!(sys::ibv_post_send((*id).qp, &mut request, &mut ptr::null_mut()), 0);
                assert_eq!(completion((*id).send_cq).wr_id, 7);
                assert_eq!(sys::rdma_dereg_mr(mr), 0);
            }
            id as usize
        });

        let mut bytes = [0_u8; 64];
        // SAFETY: as in the client, whose id is destroyed here only after its thread has ended.
        unsafe {
            let (mut id, address) = (ptr::null_mut(), bytes.as_mut_ptr().cast());
            assert_eq!(sys::rdma_get_request(listener, &mut id), 0);
            let mr = sys::rdma_reg_msgs(id, address, 64);
            assert!(!mr.is_null());
            assert_eq!(sys::rdma_post_recv(id, ptr::without_provenance_mut(9), address, 64, mr), 0);
            assert_eq!(sys::rdma_accept(id, ptr::null_mut()), 0);
            accepted.send(()).unwrap();
            let wc = completion((*id).recv_cq);
            assert_eq!((wc.wr_id, wc.opcode), (9, sys::IBV_WC_RECV));
            assert_eq!(bytes[..wc.byte_len as usize], MESSAGE);
            assert_eq!(sys::rdma_dereg_mr(mr), 0);
            for id in [client.join().unwrap() as *mut _, id, listener] {
                sys::rdma_destroy_ep(id);
            }
        }
    }
}
