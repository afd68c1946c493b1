//! Handles to and from the pointers of the [`rdma-sys`](https://docs.rs/rdma-sys) crate, for porting a program that
//! uses it. Needs the feature `rdma-sys`.
//!
//! Both crates describe the same C objects, so converting is a cast, and this module only makes sure that it is the
//! right one. What a handle's `as_raw` and `from_raw` ask of C code holds for code that uses `rdma-sys` too.
//!
//! ```no_run
//! use rdma_verbs::rdma_sys::{AsRdmaSys, to_sys};
//! use rdma_verbs::{Context, Ownership, Pd};
//!
//! let context = Context::open("rxe0")?;
//! // SAFETY: the context is open.
//! let theirs = unsafe { rdma_sys::ibv_alloc_pd(context.as_rdma_sys()) };
//! let raw = to_sys(theirs).ok_or_else(std::io::Error::last_os_error)?;
//! // SAFETY: the domain is of this context, and nothing else frees it.
//! let pd = unsafe { Pd::from_raw(&context, raw, Ownership::Owned) };
//! # Ok::<(), rdma_verbs::Error>(())
//! ```

use std::ptr::NonNull;

use ::rdma_sys as theirs;

use crate::cm::{CmId, EventChannel};
use crate::completion::Fields;
use crate::cq::{CompletionChannel, Cq};
use crate::device::{Context, Device};
use crate::memory::{Buf, Frozen, Mr, Mw, Pd, Shared};
use crate::qp::{Ah, QpControl, Srq};
use crate::raw::RawCq;
use crate::request::Transport;
use crate::sys;

/// A handle whose C object `rdma-sys` has a type for.
pub trait AsRdmaSys {
    /// That type.
    type Raw: Object;

    /// The handle's `as_raw`, as a pointer of `rdma-sys`. It is valid while `self` lives.
    fn as_rdma_sys(&self) -> *mut Self::Raw;
}

/// A C object as `rdma-sys` describes it.
pub trait Object: sealed::Object {
    /// The same object in [`sys`].
    type Sys;
}

mod sealed {
    pub trait Object {}
}

/// A pointer of `rdma-sys` as the `from_raw` functions take it; `None` if it is null.
pub fn to_sys<T: Object>(pointer: *mut T) -> Option<NonNull<T::Sys>> {
    NonNull::new(pointer.cast())
}

macro_rules! objects {
    ($($object:ident: $($handle:ident $(<$parameter:ident: $bound:ident>)?),+;)*) => {$(
        // rdma-sys writes some types by hand, and may have found other headers.
        const _: () = assert!(size_of::<theirs::$object>() == size_of::<sys::$object>());

        impl sealed::Object for theirs::$object {}

        impl Object for theirs::$object {
            type Sys = sys::$object;
        }

        $(impl $(<$parameter: $bound>)? AsRdmaSys for $handle $(<$parameter>)? {
            type Raw = theirs::$object;

            fn as_rdma_sys(&self) -> *mut theirs::$object {
                <*mut sys::$object>::cast(self.as_raw())
            }
        })+
    )*};
}

objects! {
    ibv_device: Device;
    ibv_context: Context;
    ibv_pd: Pd;
    ibv_mr: Mr, Buf, Frozen, Shared;
    ibv_mw: Mw;
    ibv_comp_channel: CompletionChannel;
    ibv_cq: Cq<F: Fields>, RawCq;
    ibv_qp: QpControl<T: Transport>;
    ibv_srq: Srq;
    ibv_ah: Ah;
    rdma_event_channel: EventChannel;
    rdma_cm_id: CmId;
}
