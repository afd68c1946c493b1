//! Queue pairs that the provider does not lock.
//!
//! Those of one thread domain share a doorbell, so `&mut` on each is not enough. The domain and its queue pairs are
//! not `Send`, a queue pair is made only through the domain, and it never gives out its `Qp`. So all posting is done
//! by the thread that made the domain. What other threads can do, through a completion queue, an identifier or a
//! `&QpControl`, is to query, modify and destroy. On mlx5 that takes no lock which the thread domain has removed.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use crate::completion::Fields;
use crate::cq::Cq;
use crate::error::{Refused, Result, error};
use crate::memory::{Access, Buf, Mw, Pd};
use crate::qp::batch::Batch;
use crate::qp::builder::QpBuilder;
use crate::qp::control::QpControl;
use crate::qp::loan::Loan;
use crate::qp::pair::Qp;
use crate::qp::send::short_forms;
use crate::request::{Carries, Connected, Gather, PostError, Reliable, Request, Scatter, Transport};
use crate::sys;
use crate::util::{Object, debug_as};

/// A doorbell for the queue pairs of one thread, which the provider then posts to without locking; from
/// [`Pd::thread_domain`], for [`QpBuilder::build_local`]. Run on the mlx5 provider over a model, and not on a card.
///
/// It stays on the thread that made it:
///
/// ```compile_fail,E0277
/// fn give_away(domain: rdma_verbs::ThreadDomain) {
///     std::thread::spawn(move || drop(domain));
/// }
/// ```
#[doc(alias("ibv_td", "ibv_dealloc_td"))]
pub struct ThreadDomain {
    inner: Arc<Inner>,
    this_thread: PhantomData<*const ()>,
}

struct Inner {
    raw: Object<sys::ibv_td>,
    /// The protection domain and the thread domain as one. No `Pd` has it, or any thread could make queues in it.
    parent: Option<Object<sys::ibv_pd>>,
    pd: Pd,
}

impl Drop for Inner {
    fn drop(&mut self) {
        let context = self.pd.context();
        // SAFETY: every queue pair holds this, so none is left.
        let gone = unsafe {
            self.parent.as_ref().is_none_or(|parent| context.destroy(parent, |raw| sys::ibv_dealloc_pd(raw)))
                && context.destroy(&self.raw, |raw| sys::ibv_dealloc_td(raw))
        };
        if !gone {
            std::mem::forget(self.pd.clone());
        }
    }
}

impl Pd {
    /// Makes a thread domain for queue pairs in this protection domain. Run on the mlx5 provider over a model, and not
    /// on a card.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on all but mlx5 devices, since a queue pair is failed by
    /// whichever thread learns of the failure, which others are not known to allow;
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if the device has no more doorbells.
    #[doc(alias("ibv_alloc_td", "ibv_alloc_parent_domain"))]
    pub fn thread_domain(&self) -> Result<ThreadDomain> {
        let context = self.context();
        if !context.quirks().mlx5 {
            let name = context.name();
            return Err(error!(
                Unsupported,
                "thread domains need an mlx5 device, and {name} is none (use QpBuilder::build)"
            ));
        }
        // SAFETY: the context is open.
        let raw = Object::created(unsafe { sys::ibv_alloc_td(context.as_raw(), &mut Default::default()) })
            .map_err(|errno| context.failed(errno, "ibv_alloc_td", "allocate a thread domain"))?;
        let mut attr = sys::ibv_parent_domain_init_attr { pd: self.as_raw(), td: raw.get(), ..Default::default() };
        let mut inner = Inner { raw, parent: None, pd: self.clone() };
        // SAFETY: both domains are alive, and `inner` keeps them so.
        let parent = Object::created(unsafe { sys::ibv_alloc_parent_domain(context.as_raw(), &mut attr) })
            .map_err(|errno| context.failed(errno, "ibv_alloc_parent_domain", "allocate a parent domain"))?;
        inner.parent = Some(parent);
        Ok(ThreadDomain { inner: Arc::new(inner), this_thread: PhantomData })
    }
}

debug_as!([] ThreadDomain, "ThreadDomain", |this| device: this.inner.pd.context().name());

impl<T: Transport> QpBuilder<T> {
    /// Creates a queue pair in a thread domain. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// As [`build`](Self::build); [`InvalidInput`](crate::ErrorKind::InvalidInput) if the thread domain is of another
    /// protection domain.
    #[doc(alias = "ibv_create_qp_ex")]
    pub fn build_local<A: Fields, B: Fields>(
        &self,
        domain: &ThreadDomain,
        send_cq: &Cq<A>,
        recv_cq: &Cq<B>,
    ) -> Result<LocalQp<T>> {
        let Inner { parent, pd, .. } = &*domain.inner;
        let parent = parent.as_ref().filter(|_| pd.key() == self.pd.key());
        let parent = parent.ok_or_else(|| error!(InvalidInput, "the thread domain is of another protection domain"))?;
        let mut builder = self.clone();
        builder.pd = pd.holding(domain.inner.clone());
        builder.build_in(parent.get(), send_cq, recv_cq).map(|qp| LocalQp { qp, this_thread: PhantomData })
    }
}

/// A [`Qp`] in a [`ThreadDomain`]; from [`QpBuilder::build_local`]. Its completion queues can be anywhere. Run on the
/// mlx5 provider over a model, and not on a card.
///
/// It cannot be split, and stays on the domain's thread:
///
/// ```compile_fail,E0277
/// fn give_away(mut qp: rdma_verbs::LocalQp) {
///     std::thread::spawn(move || qp.send(b"hello", 0));
/// }
/// ```
pub struct LocalQp<T: Transport = Reliable> {
    qp: Qp<T>,
    this_thread: PhantomData<*const ()>,
}

impl<T: Transport> LocalQp<T> {
    /// See [`Qp::recv`].
    ///
    /// # Errors
    /// As there.
    #[inline(always)]
    #[doc(alias("ibv_post_recv", "rdma_post_recv", "rdma_post_recvv"))]
    pub fn recv(&mut self, into: impl Scatter, token: u64) -> Result<(), PostError> {
        self.qp.recv(into, token)
    }

    short_forms!();

    /// See [`Qp::post`].
    ///
    /// # Errors
    /// As there.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub fn post<O, S: Gather>(&mut self, request: Request<O, S>) -> Result<(), PostError>
    where
        T: Carries<O>,
    {
        self.qp.post(request)
    }

    /// See [`Qp::batch`].
    ///
    /// # Errors
    /// As there.
    #[inline(always)]
    #[doc(alias("ibv_wr_start", "ibv_wr_complete", "ibv_post_send"))]
    pub fn batch<'data, R>(
        &mut self,
        fill: impl FnOnce(&mut Batch<'_, 'data, T>) -> Result<R, PostError>,
    ) -> Result<R, PostError> {
        self.qp.batch(fill)
    }

    /// See [`Qp::reset`].
    ///
    /// # Errors
    /// As there.
    #[doc(alias = "IBV_QPS_RESET")]
    pub fn reset(&mut self) -> Result<()> {
        self.qp.reset()
    }
}

impl<T: Connected> LocalQp<T> {
    /// See [`Qp::lend`].
    ///
    /// # Errors
    /// As there.
    #[doc(alias("ibv_bind_mw", "ibv_wr_bind_mw"))]
    pub fn lend(&mut self, window: Mw, buf: Buf, access: Access, token: u64) -> Result<Loan, Refused<(Mw, Buf)>> {
        self.qp.lend(window, buf, access, token)
    }

    /// See [`Qp::recall`].
    ///
    /// # Errors
    /// As there.
    #[doc(alias = "ibv_wr_local_inv")]
    pub fn recall(&mut self, loan: &Loan, token: u64) -> Result<()> {
        self.qp.recall(loan, token)
    }
}

impl<T: Transport> Deref for LocalQp<T> {
    type Target = QpControl<T>;

    fn deref(&self) -> &QpControl<T> {
        &self.qp
    }
}

debug_as!([T: Transport] LocalQp<T>, "LocalQp", |this| number: this.number(), transport: T::NAME);
