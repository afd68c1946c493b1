//! A program with the feature `dlopen` starts without rdma-core, and its first call names what is missing.

use std::ffi::CStr;
use std::process::Command;
use std::{env, fs, io, ptr};

use rdma_verbs::cm::AddrInfo;
use rdma_verbs::device::Check;
use rdma_verbs::{Connection, Context, Device, ErrorKind, EventChannel, Listener, PortSpace, Result, diagnose, sys};

use crate::assert_error;
use crate::support::pair::PATIENCE;
use crate::support::{self, named_devices, run};

const DECOY: &str = "RDMA_VERBS_DECOY";

/// Runs the calling test again, in a process where the loader finds an empty file for `library`, and does `work` there.
/// A program that was linked with the library would not start.
fn without(library: &str, work: impl FnOnce()) {
    if env::var_os(DECOY).is_some() {
        return work();
    }
    let folder = tempfile::tempdir().unwrap();
    let decoy = folder.path().join(library);
    fs::write(&decoy, "").unwrap();
    let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let path = env::join_paths([folder.path().to_owned()].into_iter().chain(env::split_paths(&others))).unwrap();
    let mut again = Command::new(env::current_exe().unwrap());
    again.args([std::thread::current().name().unwrap(), "--exact"]).env("LD_LIBRARY_PATH", path).env(DECOY, decoy);
    assert!(run(&mut again, PATIENCE).success().stdout.contains("1 passed"));
}

#[track_caller]
fn assert_missing<T>(result: Result<T>, words: &[&str]) {
    assert_eq!(assert_error(result, ErrorKind::NoDevice, words).errno(), Some(libc::ELIBACC));
}

fn assert_no_rdma_cm(words: &[&str]) {
    let address = named_devices()[0].fresh_address();
    assert_missing(EventChannel::new(), words);
    assert_missing(Listener::bind(address), words);
    assert_missing(Connection::connect(address), words);
    assert_missing(AddrInfo::to_connect(&address.ip().to_string(), "1", PortSpace::TCP), words);
}

#[test]
fn each_first_call_names_libibverbs_and_its_packages() {
    without("libibverbs.so.1", || {
        let words = ["libibverbs.so.1 cannot be loaded", "libibverbs1 ibverbs-providers", "Fedora"];
        assert_missing(Device::list(), &words);
        assert_missing(Context::open(&named_devices()[0].name), &words);
        assert_no_rdma_cm(&words);
        let faults: Vec<_> = diagnose().into_iter().filter(|finding| finding.is_fault).collect();
        assert!(faults.len() == 1 && faults[0].check == Check::Library, "{faults:?}");
        assert!(faults[0].remedy[0].contains("install libibverbs"), "{faults:?}");
    });
}

#[test]
fn verbs_work_without_librdmacm() {
    without("librdmacm.so.1", || {
        assert_no_rdma_cm(&["librdmacm.so.1 cannot be loaded", "install librdmacm1 "]);
        assert!(diagnose().iter().all(|finding| finding.is_fault == (finding.check == Check::RdmaCm)));
        for device in support::devices() {
            drop(Context::open(&device.name).unwrap().alloc_pd().unwrap().alloc(4096).unwrap());
        }
    });
}

#[test]
fn raw_functions_fail_as_their_types_allow() {
    without("libibverbs.so.1", || {
        let errno = || io::Error::last_os_error().raw_os_error();
        let through_shim: unsafe extern "C" fn(*mut i32) -> *mut *mut sys::ibv_device = sys::ibv_get_device_list;
        // SAFETY: no call reaches a library, and the name is a static string.
        unsafe {
            assert_eq!((through_shim(ptr::null_mut()), errno()), (ptr::null_mut(), Some(libc::ELIBACC)));
            assert_eq!((sys::rdma_listen(ptr::null_mut(), 1), errno()), (-1, Some(libc::ELIBACC)));
            assert_eq!(sys::ibv_query_gid_table(ptr::null_mut(), ptr::null_mut(), 0, 0), -libc::ELIBACC as _);
            assert_eq!(sys::ibv_query_qp_data_in_order(ptr::null_mut(), sys::IBV_WR_SEND, 0), 0);
            assert_eq!(CStr::from_ptr(sys::ibv_wc_status_str(0)), c"unknown");
            assert_eq!(sys::ibv_inc_rkey(1), 2);
        }
    });
}

#[test]
fn a_library_that_appears_later_is_loaded() {
    without("libibverbs.so.1", || {
        assert_missing(Device::list(), &[]);
        fs::remove_file(env::var_os(DECOY).unwrap()).unwrap();
        Device::list().unwrap();
    });
}
