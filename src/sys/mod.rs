//! Raw bindings: every function, type and constant of `verbs.h`, `rdma_cma.h` and `rdma_verbs.h`, under its C name.
//!
//! They are generated at build time from the installed headers, so a newer rdma-core brings its newer functions.
//! The man pages are their documentation, and state what each call needs in order to be safe.
//!
//! - Static inline functions and function-like macros are here too, and behave as they do in C.
//! - An enum is an integer type and plain constants, such as [`IBV_WR_SEND`], so an unknown value is harmless.
//! - Structs and unions are `Copy`, and their `Default` is all zeros. An anonymous member is called
//!   `__bindgen_anon_1`, `__bindgen_anon_2` and so on.
//! - Socket addresses, `timespec` and the pthread types are those of the `libc` crate.
//!
//! With the feature `dlopen`, each function of the two libraries is looked up at its first call. If that fails, the
//! function sets `errno` to `ELIBACC` for a missing library, or to `EOPNOTSUPP` for a function that the installed
//! version lacks. It then returns what the table says.
//!
//! | The function returns | Its result |
//! |---|---|
//! | a pointer to an object | null |
//! | an `int` | -1, but 0 from [`ibv_query_qp_data_in_order`] |
//! | an `ssize_t` | the negated `errno` |
//! | an enum or another unsigned number | 0 |
//! | a name | `"unknown"` |
//!
//! ```
//! use rdma_verbs::sys;
//!
//! let mut count = 0;
//! // SAFETY: `count` is writable, and the list is freed once.
//! unsafe {
//!     let list = sys::ibv_get_device_list(&mut count);
//!     assert!(!list.is_null());
//!     sys::ibv_free_device_list(list);
//! }
//! assert!(count > 0);
//! ```

mod aliases;
pub(crate) mod barrier;
pub(crate) mod late;
mod macros;
pub(crate) mod os;
mod text;

#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals, unsafe_op_in_unsafe_fn, unused_imports)]
#[allow(missing_debug_implementations, missing_docs, unnecessary_transmutes)]
#[allow(clippy::all, clippy::pedantic, clippy::restriction)]
mod generated {
    use libc::{
        pthread_cond_t, pthread_mutex_t, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t, timespec,
    };

    use super::late::late;

    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

pub use aliases::*;
pub use generated::*;
pub use macros::*;

pub(crate) use text::{event_text, status_text, string};
