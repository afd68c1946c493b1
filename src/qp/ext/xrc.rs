//! Extended reliable connections: one connection reaches every shared receive queue in the peer's XRC domain.

use std::any::Any;
use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use crate::cq::budget::Reservation;
use crate::cq::shared::CqShared;
use crate::device::{Context, Features};
use crate::error::{Result, error};
use crate::qp::builder::QpBuilder;
use crate::qp::control::QpControl;
use crate::qp::shared::{Created, DestroyQp, QpShared};
use crate::raw::RawCq;
use crate::request::XrcRecv;
use crate::sys;
use crate::util::{Object, debug_as, lock};

/// Ties receiving queue pairs to the shared receive queues that their peers can name; from [`Context::xrc_domain`].
/// Clones share it. Run on the mlx5 provider over a model, and not on a card.
#[derive(Clone)]
#[doc(alias("ibv_xrcd", "ibv_close_xrcd"))]
pub struct XrcDomain(Arc<Inner>);

struct Inner {
    raw: Object<sys::ibv_xrcd>,
    /// Stands where other queue pairs have their completion queues. Nothing reports to it.
    no_cq: RawCq,
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: every queue in the domain holds it, so none is left.
        if !self.no_cq.shared.context.destroy(&self.raw, |raw| unsafe { sys::ibv_close_xrcd(raw) }) {
            std::mem::forget(self.no_cq.shared.context.clone());
        }
    }
}

impl Context {
    /// Makes an XRC domain for this process alone. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::XRC`].
    #[doc(alias = "ibv_open_xrcd")]
    pub fn xrc_domain(&self) -> Result<XrcDomain> {
        self.open_xrc_domain(-1)
    }

    /// Opens the XRC domain of all processes that name the same `file`, and makes it if this is the first. Run on the
    /// mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// As [`xrc_domain`](Self::xrc_domain).
    #[doc(alias = "ibv_open_xrcd")]
    pub fn shared_xrc_domain(&self, file: impl AsFd) -> Result<XrcDomain> {
        self.open_xrc_domain(file.as_fd().as_raw_fd())
    }

    fn open_xrc_domain(&self, fd: i32) -> Result<XrcDomain> {
        self.require(Features::XRC, "XRC")?;
        let no_cq = self.cq(1).no_channel().build_raw()?;
        let comp_mask = sys::IBV_XRCD_INIT_ATTR_FD | sys::IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut attr = sys::ibv_xrcd_init_attr { comp_mask, fd, oflags: libc::O_CREAT };
        // SAFETY: the context is open.
        let raw = Object::created(unsafe { sys::ibv_open_xrcd(self.as_raw(), &mut attr) })
            .map_err(|errno| self.failed(errno, "ibv_open_xrcd", "open an XRC domain"))?;
        Ok(XrcDomain(Arc::new(Inner { raw, no_cq })))
    }
}

impl XrcDomain {
    /// The device that the domain is on.
    pub fn context(&self) -> &Context {
        &self.0.no_cq.shared.context
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_xrcd {
        self.0.raw.get()
    }
}

debug_as!([] XrcDomain, "XrcDomain", |this| device: this.context().name());

impl QpBuilder {
    /// Creates the receiving end of an XRC connection, to [`connect`](QpControl::connect) to a peer's
    /// [`XrcSend`](crate::XrcSend). It has no queues: messages go to the [`Srq`](crate::SrqBuilder::build_xrc) that
    /// they name. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a setting out of range, or a domain of another context.
    #[doc(alias("ibv_create_qp_ex", "IBV_QP_INIT_ATTR_XRCD"))]
    pub fn build_xrc_recv(&self, domain: &XrcDomain) -> Result<QpControl<XrcRecv>> {
        let (qp_type, comp_mask) = (sys::IBV_QPT_XRC_RECV, sys::IBV_QP_INIT_ATTR_XRCD);
        let mut attr = sys::ibv_qp_init_attr_ex { qp_type, comp_mask, xrcd: domain.as_raw(), ..Default::default() };
        let control = self.xrc_recv(domain, |context| {
            // SAFETY: the context and the domain are alive.
            Object::created(unsafe { sys::ibv_create_qp_ex(context.as_raw(), &mut attr) })
                .map(Created::plain)
                .map_err(|errno| context.failed(errno, "ibv_create_qp_ex", "create a receiving XRC queue pair"))
        })?;
        control.initialise().map(|()| control)
    }

    /// Takes a share in the receiving queue pair `qp_num`, which another process may have made, and leaves its state as
    /// it is. It lives until the last share is dropped. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// On mlx5 each share leaks under a kilobyte of memory, since the provider crashes if it is asked to free that.
    ///
    /// # Errors
    /// As [`build_xrc_recv`](Self::build_xrc_recv), and if the domain has no such queue pair.
    #[doc(alias = "ibv_open_qp")]
    pub fn open_xrc_recv(&self, domain: &XrcDomain, qp_num: u32) -> Result<QpControl<XrcRecv>> {
        let mut attr = sys::ibv_qp_open_attr {
            comp_mask: sys::IBV_QP_OPEN_ATTR_NUM | sys::IBV_QP_OPEN_ATTR_XRCD | sys::IBV_QP_OPEN_ATTR_TYPE,
            qp_num,
            xrcd: domain.as_raw(),
            qp_type: sys::IBV_QPT_XRC_RECV,
            ..Default::default()
        };
        self.xrc_recv(domain, |context| {
            let destroy = closer(context)?;
            // SAFETY: the context and the domain are alive.
            let raw = Object::created(unsafe { sys::ibv_open_qp(context.as_raw(), &mut attr) }).map_err(|errno| {
                context.failed(errno, "ibv_open_qp", format_args!("find queue pair {qp_num} in an XRC domain"))
            })?;
            Ok(Created { destroy, ..Created::plain(raw) })
        })
    }

    fn xrc_recv(
        &self,
        domain: &XrcDomain,
        create: impl FnOnce(&Context) -> Result<Created>,
    ) -> Result<QpControl<XrcRecv>> {
        self.pd.context().same_as(domain.context(), "the XRC domain")?;
        let mut builder = self.clone().with_transport::<XrcRecv>();
        builder.pd = self.pd.holding(domain.clone());
        let (settings, cq) = (builder.checked()?, &domain.0.no_cq.shared);
        let (parents, books) = builder.prepare([cq.clone(), cq.clone()], [0; 2])?;
        let created = create(domain.context())?;
        // SAFETY: the queue pair has no work queues, so it neither needs its parents nor takes a request.
        Ok(QpControl::new(unsafe { QpShared::new(created, parents, settings, books) }))
    }
}

/// What gives up a queue pair from `ibv_open_qp`.
///
/// mlx5's `ibv_destroy_qp` frees a doorbell record that such a queue pair never had, and so writes to a wild address,
/// in rdma-core 44 as in 65. So there only the kernel is told, and the provider's structure is leaked.
/// `a_shared_domain_is_named_by_a_file_and_its_queue_pairs_by_number` shows it.
fn closer(context: &Context) -> Result<DestroyQp> {
    if !context.quirks().mlx5 {
        return Ok(sys::ibv_destroy_qp);
    }
    // SAFETY: the library is linked, so it stays loaded, and it gives providers this function with that type.
    let command = unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        std::mem::transmute::<*mut c_void, Option<DestroyQp>>(libc::dlsym(library, c"ibv_cmd_destroy_qp".as_ptr()))
    };
    command.ok_or_else(|| {
        error!(Unsupported, "cannot open a queue pair on {}: its provider crashes as it closes one", context.name())
    })
}

/// What must outlive a shared receive queue in an XRC domain.
#[derive(Clone)]
pub(crate) struct Membership {
    pub(crate) domain: XrcDomain,
    pub(crate) cq: Arc<CqShared>,
    pub(crate) _entries: Arc<Reservation>,
}

impl Membership {
    /// Whether anybody can still poll the completion queue.
    pub(crate) fn is_polled(&self) -> bool {
        !lock(&self.cq.inbox).closed
    }

    /// To be called before a queue that has receives is destroyed, which is only once nobody polls. Its entries may
    /// stay behind, so the queue pairs that end later must not read the completion queue either.
    pub(crate) fn seal_cq(&self) {
        self.cq.drain();
        lock(&self.cq.inbox).intake.seal();
    }

    /// Keeps `srq` alive as long as its completion queue is polled.
    ///
    /// A message can come at any moment, through another process's queue pair too, so the completion queue is never
    /// known to be rid of the queue's entries. mlx5 leaves them there as it destroys the queue, and would then read
    /// them as those of whichever queue has its index next.
    pub(crate) fn keep(&self, srq: Arc<dyn Any + Send + Sync>) {
        let mut srq = Some(srq);
        self.cq.tell(|inbox| inbox.kept.extend(srq.take_if(|_| !inbox.closed)));
    }
}
