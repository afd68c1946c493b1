//! Memory that is registered in several protection domains at once, and handed out as owned pages.
//!
//! A [`Buf`](crate::Buf) belongs to one domain, and so to one device. A [`Pool`] is for data that any of several
//! devices may move. The module `transfer` is built on it, and you can also post its pages yourself:
//!
//! ```no_run
//! # use rdma_verbs::{pool::*, *};
//! # fn demo(pds: [Pd; 2], qp: &mut Qp, cq: &mut Cq, remote: RemoteSlice) -> Result<()> {
//! let pool = PoolBuilder::new(&pds, 4096).alloc(1024)?;
//! let in_flight = pool.take_at([7, 8, 100])?.into_flight();
//! assert_eq!(in_flight.runs(), [7 * 4096..9 * 4096, 100 * 4096..101 * 4096]);
//!
//! let attached = qp.attach_pages(&in_flight)?;
//! qp.read(attached.sink(0, 7 * 4096..9 * 4096)?, remote, 0)?;
//! cq.wait_one(None)?.status()?;
//! drop(attached);
//!
//! // This fails for as long as any queue pair has the pages attached, or has a work request that names them.
//! let pages: Pages = in_flight.into_pages()?;
//! println!("{}", pages[0][0]);
//! # Ok(()) }
//! ```
//!
//! A pool's type parameter says who may touch its bytes, by naming the kind of region that has the same rules:
//!
//! | Pool | Made by | A page gives your code | Peers can get |
//! |---|---|---|---|
//! | `Pool<Buf>`, the default | [`alloc`](PoolBuilder::alloc), [`register`](PoolBuilder::register) | `&mut [u8]` | READ |
//! | `Pool<Frozen>` | [`register_read_only`](PoolBuilder::register_read_only) | `&[u8]` | READ |
//! | `Pool<Shared>` | [`alloc_shared`](PoolBuilder::alloc_shared) | copies | any right |
//! | `Pool<DeviceRegion>` | [`register_foreign`](PoolBuilder::register_foreign), [`register_dmabuf`](PoolBuilder::register_dmabuf) | its offset | any right |
//!
//! A right holds for the whole pool. A peer that may READ can see every page, including one that your code is writing.

#[allow(unsafe_code)]
mod builder;
#[allow(unsafe_code)]
mod pages;
mod store;

pub use builder::PoolBuilder;
pub use pages::{InFlight, Kind, Page, Pages, Pool};

pub(crate) use pages::List;
