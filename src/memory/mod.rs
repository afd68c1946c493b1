//! Registered memory, and who may read and write it.
//!
//! A device can reach only memory that has been *registered* in a protection domain, a [`Pd`]. Registering pins the
//! pages and is slow, so do it at start-up and reuse the memory. It yields a *memory region* with two keys: an lkey for
//! your own work requests, which the crate fills in, and an rkey for peers, which travels in a [`RemoteSlice`].
//!
//! The device reads and writes registered memory while your code runs. To keep that safe, each type here stands for one
//! answer to the question of who may touch the bytes:
//!
//! | Type | Use it to | Your code gets | Peers get | Made by |
//! |---|---|---|---|---|
//! | [`Mr`] | Fill a region before you post it | `&mut [u8]` | nothing | [`Pd::alloc`], [`Pd::register`] |
//! | [`Buf`] | Send and receive messages | `&mut [u8]` | nothing, unless [lent] | [`Mr::into_bufs`] |
//! | [`Frozen`] | Send the same bytes many times | `&[u8]` | READ | [`Mr::freeze`], [`Pd::register_read_only`] |
//! | [`Shared`] | Take WRITEs and atomics | copies, atomic words | what you allow | [`Pd::alloc_shared`] |
//! | [`DeviceRegion`] | Use a GPU's memory, or a [`Foreign`] owner's | nothing | what you allow | [`Pd::register_dmabuf`], [`Pd::register_foreign`] |
//! | [`Pool`](pool::Pool) | Move pages through any of several devices | one of the above | one of the above | [`PoolBuilder`](pool::PoolBuilder) |
//!
//! ```
//! use rdma_verbs::{Access, Device};
//!
//! let pd = Device::list()?[0].open()?.alloc_pd()?;
//!
//! // One registration, cut into 16 buffers for messages.
//! let mut bufs = pd.alloc(16 * 4096)?.into_bufs(4096)?;
//! bufs[0].set(b"hello")?;
//!
//! // A table that peers can READ, once they have been sent its address and rkey.
//! let table = pd.register(vec![7; 1024])?.freeze(Access::REMOTE_READ)?;
//! let for_the_peer = table.remote().to_bytes();
//! # Ok::<(), rdma_verbs::Error>(())
//! ```
//!
//! Posting a `Buf` moves it into the queue, and its completion hands it back. A `Frozen`, `Shared` or device region
//! stays with you: [attach](crate::QpControl::attach) it to a queue pair once, and then post ranges of it.
//!
//! You can drop these types in any order. Memory is freed only after it has been deregistered, and is leaked if the
//! device refuses that. Registered memory counts against the process's locked-memory limit (`ulimit -l`).
//!
//! [lent]: crate::SendQueue::lend

// These files, and two of `pool`, decide who owns which bytes and C objects. The others build on their safe functions.
#[allow(unsafe_code)]
mod backing;
#[allow(unsafe_code)]
mod buf;
#[allow(unsafe_code)]
mod foreign;
#[allow(unsafe_code)]
mod handle;
#[allow(unsafe_code)]
mod region;

mod builder;
mod device_memory;
mod device_region;
mod fork;
mod frozen;
mod mr;
mod mw;
mod pd;
pub mod pool;
mod prefetch;
mod registration;
mod remote;
mod shared;

pub use backing::Memory;
pub use buf::{Buf, Bufs};
pub use builder::MrBuilder;
pub use device_memory::DeviceMemory;
pub use device_region::{DeviceRegion, NullRegion};
pub use foreign::Foreign;
pub use fork::ForkSafety;
pub use frozen::Frozen;
pub use mr::Mr;
pub use mw::{Mw, MwType};
pub use pd::Pd;
pub use prefetch::Prefetch;
pub use remote::{Access, RemoteSlice};
pub use shared::Shared;

pub(crate) use buf::GRH_LEN;
pub(crate) use region::Region;
pub(crate) use registration::Registration;
