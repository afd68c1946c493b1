//! The functions that verbs.h defines as macros, compiled from `shims/macros.c`.

use core::ffi::{c_int, c_uint, c_void};

use super::{ibv_context, ibv_device, ibv_mr, ibv_pd, ibv_port_attr};

unsafe extern "C" {
    /// Lists the devices: [`ibv_get_device_list(3)`](https://man7.org/linux/man-pages/man3/ibv_get_device_list.3.html).
    #[link_name = concat!("macro_ibv_get_device_list", env!("RDMA_VERBS_SHIM_SUFFIX"))]
    pub fn ibv_get_device_list(num_devices: *mut c_int) -> *mut *mut ibv_device;

    /// Queries a port: [`ibv_query_port(3)`](https://man7.org/linux/man-pages/man3/ibv_query_port.3.html).
    ///
    /// Like the C macro, and unlike the library's symbol of this name, it fills the whole of `port_attr`.
    #[link_name = concat!("macro_ibv_query_port", env!("RDMA_VERBS_SHIM_SUFFIX"))]
    pub fn ibv_query_port(context: *mut ibv_context, port_num: u8, port_attr: *mut ibv_port_attr) -> c_int;

    /// Registers memory: [`ibv_reg_mr(3)`](https://man7.org/linux/man-pages/man3/ibv_reg_mr.3.html).
    ///
    /// Like the C macro, it accepts the optional flags, such as `IBV_ACCESS_RELAXED_ORDERING`.
    #[link_name = concat!("macro_ibv_reg_mr", env!("RDMA_VERBS_SHIM_SUFFIX"))]
    pub fn ibv_reg_mr(pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: c_uint) -> *mut ibv_mr;

    /// Like [`ibv_reg_mr`], for a region that work requests address from `iova` on.
    #[link_name = concat!("macro_ibv_reg_mr_iova", env!("RDMA_VERBS_SHIM_SUFFIX"))]
    pub fn ibv_reg_mr_iova(pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: c_uint)
    -> *mut ibv_mr;
}
